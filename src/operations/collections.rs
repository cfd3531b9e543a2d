//! Creating, finding, changing and dropping collections.

use std::collections::HashMap;
use std::sync::Arc;

use sonde_cluster::{ClusterStatus, Collection, DataStats, admin, data};
use sonde_model::{FieldTypes, Namespace, RetentionChange, ShardId};

use super::Context;
use super::chunks::chunks_of;
use crate::access::Right;
use crate::error::{Kind, Result};
use crate::v1::{
    self, CreateCollectionRequest, DropCollectionRequest, GetCollectionRequest,
    ListCollectionsResponse, SetRetentionRequest,
};

pub struct CollectionStatus {
    pub collection: Arc<Collection>,
    pub tally: DataStats,
    /// Why the tally may be too low.
    pub uncounted: Option<String>,
}

impl From<CollectionStatus> for v1::CollectionStatus {
    fn from(CollectionStatus { collection, tally, uncounted }: CollectionStatus) -> Self {
        Self { collection: Some(collection.as_ref().into()), tally: Some(tally.into()), uncounted }
    }
}

pub async fn get(cx: &Context, request: GetCollectionRequest) -> Result<v1::Collection> {
    Ok(cx.collection(&request.collection.parse()?).await?.as_ref().into())
}

/// The paths and types that a collection has had.
pub async fn fields(cx: &Context, name: &Namespace) -> Result<FieldTypes> {
    let collection = cx.collection(name).await?;
    Ok(data::field_types(&cx.router, &collection).await?)
}

pub async fn create(cx: &Context, request: CreateCollectionRequest) -> Result<v1::Collection> {
    let name = request.collection.parse()?;
    let options = request.options.unwrap_or_default();
    cx.rights.allow(Right::Write, &name)?;
    let collection = match request.if_missing {
        true => ensure(cx, &name, &options).await?,
        false => admin::create_collection(&cx.router, &name, options.spec()?).await?,
    };
    Ok(collection.as_ref().into())
}

/// Creates a collection, or returns the existing one if it agrees with `options`.
pub async fn ensure(
    cx: &Context,
    name: &Namespace,
    options: &v1::CollectionOptions,
) -> Result<Arc<Collection>> {
    cx.rights.allow(Right::Write, name)?;
    let collection = match cx.catalog().await.collection(name) {
        Some(collection) => collection.clone(),
        None => admin::ensure_collection(&cx.router, name, options.spec()?).await?,
    };
    options.check(&collection)?;
    Ok(collection)
}

pub async fn set_retention(cx: &Context, request: SetRetentionRequest) -> Result<v1::Collection> {
    let name = request.collection.parse()?;
    cx.rights.allow(Right::Admin, &name)?;
    let keep =
        RetentionChange { raw: request.keep_raw_millis, summaries: request.keep_summaries_millis };
    admin::retain(&cx.router, cx.collection(&name).await?.id, keep).await?;
    Ok(cx.router.catalog().existing(&name)?.as_ref().into())
}

pub async fn accept_loss(
    cx: &Context,
    request: v1::AcceptLossRequest,
) -> Result<v1::AcceptLossResponse> {
    let name = request.collection.parse()?;
    cx.rights.allow(Right::Admin, &name)?;
    Ok(v1::AcceptLossResponse { accepted: data::accept_loss(&cx.router, &name).await? })
}

pub async fn remove(cx: &Context, request: DropCollectionRequest) -> Result<()> {
    let name = request.collection.parse()?;
    cx.rights.allow(Right::Admin, &name)?;
    Ok(admin::drop_collection(&cx.router, &name).await?)
}

pub async fn drop_database(cx: &Context, database: &str) -> Result<()> {
    let catalog = cx.router.latest_catalog().await?;
    let names = catalog.collections.iter().map(|collection| &collection.name);
    let mut names: Vec<_> = names.filter(|name| name.database() == database).collect();
    // A collection that is in use is refused, so it goes first, before any other is dropped.
    names.sort_by_key(|&name| catalog.check_unused(name).is_ok());
    for name in names {
        match remove(cx, DropCollectionRequest { collection: name.to_string() }).await {
            // Dead letters go with their collection.
            Err(gone) if gone.kind == Kind::NotFound => {}
            dropped => dropped?,
        }
    }
    Ok(())
}

/// The collections that the caller may read, and their sizes.
pub async fn tallies(cx: &Context) -> Vec<CollectionStatus> {
    let all = by_collection(&admin::status(&cx.router).await).into_iter();
    all.filter(|status| cx.rights.may_read(&status.collection.name)).collect()
}

/// A collection's size on each shard that has a chunk of it. With no chunks yet, that is the first.
pub async fn by_shard(cx: &Context, collection: &Collection) -> Result<Vec<(ShardId, DataStats)>> {
    cx.rights.allow(Right::Read, &collection.name)?;
    let chunks = Vec::from_iter(collection.chunks.iter().flat_map(|map| map.chunks()));
    let shards = admin::status(&cx.router).await.shards.into_iter();
    let mut tallies = Vec::from_iter(shards.map(|shard| {
        let found = shard.collections.iter().find(|(id, _)| *id == collection.id);
        (shard.id, found.map(|&(_, tally)| tally).unwrap_or_default())
    }));
    let first = tallies.first().map(|it| it.0).filter(|_| chunks.is_empty());
    tallies.retain(|(id, _)| first == Some(*id) || chunks.iter().any(|chunk| chunk.shard == *id));
    Ok(tallies)
}

pub async fn list(cx: &Context) -> Result<ListCollectionsResponse> {
    let collections = tallies(cx).await.into_iter().map(Into::into).collect();
    Ok(ListCollectionsResponse { collections })
}

pub(super) fn by_collection(
    ClusterStatus { catalog, shards, .. }: &ClusterStatus,
) -> Vec<CollectionStatus> {
    let mut tallies: HashMap<_, DataStats> = HashMap::new();
    for &(id, tally) in shards.iter().flat_map(|shard| &shard.collections) {
        *tallies.entry(id).or_default() += tally;
    }
    let mut collections: Vec<_> = (catalog.collections.iter().cloned())
        .map(|collection| {
            let tally = tallies.remove(&collection.id).unwrap_or_default();
            let holds_part = |id| chunks_of(&collection).any(|chunk| chunk.shard == id);
            let mut failures = shards.iter().filter(|it| it.uncounted.is_some());
            let uncounted =
                failures.find(|it| holds_part(it.id)).and_then(|it| it.uncounted.clone());
            CollectionStatus { collection, tally, uncounted }
        })
        .collect();
    collections.sort_by(|a, b| a.collection.name.cmp(&b.collection.name));
    collections
}
