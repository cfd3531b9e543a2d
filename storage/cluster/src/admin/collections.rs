//! Creating, dropping and compacting collections.

use super::retention;
use crate::clock::Instant;
use crate::router::delivery;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Namespace, ReadingsSpec};

use crate::catalog::{Change, Collection};
use crate::error::{Error, Result};
use crate::record;
use crate::router::Router;
use crate::rpc::Method;
use crate::shard::Command;

/// How long a drop waits for a shard's election. A later primary finishes it in any case.
const DROP_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Compact;

impl Method for Compact {
    const NAME: &str = "compact";
    type Response = ();
}

impl Compact {
    pub(crate) async fn handle(self, router: Router) -> Result<()> {
        router.host.flush_scheduler.compact_fully().await
    }
}

/// A plain collection has no `spec`.
pub async fn create_collection(
    router: &Router,
    name: &Namespace,
    spec: Option<ReadingsSpec>,
) -> Result<Arc<Collection>> {
    let spec = spec.map(|spec| retention::with_first_expiry(router, spec));
    router.change(Change::CreateCollection { name: name.clone(), spec }).await?;
    router.catalog().existing(name).cloned()
}

/// Creates a collection with no chunks yet, whose fields [`respecify`] can still change.
pub async fn create_without_chunks(
    router: &Router,
    name: &Namespace,
    spec: ReadingsSpec,
) -> Result<Arc<Collection>> {
    let spec = retention::with_first_expiry(router, spec);
    router.change(Change::CreateWithoutChunks { name: name.clone(), spec }).await?;
    router.catalog().existing(name).cloned()
}

/// Gives a collection another spec and id, unless it has chunks or is in use.
pub async fn respecify(
    router: &Router,
    collection: CollectionId,
    spec: ReadingsSpec,
) -> Result<()> {
    let spec = retention::with_first_expiry(router, spec);
    router.change(Change::Respecify { collection, spec }).await
}

/// Puts a readings collection in the place of an empty one. A write that races with this either
/// makes it fail or is refused, since the shard finds it empty and drops it in one log entry.
pub async fn replace_empty(
    router: &Router,
    old: &Collection,
    spec: ReadingsSpec,
    is_uncut: bool,
) -> Result<Arc<Collection>> {
    router.catalog().check_unused(&old.name)?;
    let collection = old.id;
    if let Some(map) = &old.chunks {
        let only = map.chunks()[0].shard;
        if map.chunks().iter().any(|chunk| chunk.shard != only) {
            return Err(Error::Conflict(format!(
                "{} is already spread over shards by another key; drop it first, or shard a \
                 new one and copy into it with $merge",
                old.name
            )));
        }
        let entry = record::encode(&Command::DropIfEmpty { collection }, &[])?;
        delivery::deliver(router, old, (only, vec![entry.into()])).await?;
    }
    let is_vacated = old.chunks.is_some();
    let spec = retention::with_first_expiry(router, spec);
    router.change(Change::Replace { collection, is_vacated, spec, is_uncut }).await?;
    router.catalog().existing(&old.name).cloned()
}

/// The collection of that name, whatever its spec, or else a new one.
pub async fn ensure_collection(
    router: &Router,
    name: &Namespace,
    spec: Option<ReadingsSpec>,
) -> Result<Arc<Collection>> {
    if let Some(existing) = router.catalog().collection(name) {
        return Ok(existing.clone());
    }
    match create_collection(router, name, spec).await {
        Err(Error::AlreadyExists(_)) => router.catalog().existing(name).cloned(),
        created => created,
    }
}

/// Its dead letters go too.
pub async fn drop_collection(router: &Router, name: &Namespace) -> Result<()> {
    let before = router.latest_catalog().await?;
    router.change(Change::DropCollection { name: name.clone() }).await?;
    // Every shard is told, so that none serves a router that has not heard yet.
    let (after, router) = (router.catalog(), router.until(Some(Instant::now() + DROP_TIMEOUT)));
    for dropped in before.collections.iter().filter(|known| after.has_dropped(known.id)) {
        let command = Command::Drop { collection: dropped.id };
        join_all(after.shards.iter().map(|shard| router.command(shard.id, &command))).await;
    }
    Ok(())
}

/// Expires what is due. Then, on every node that is up: flushes, merges each hour into one
/// run, and trims the log.
pub async fn compact(router: &Router) -> Result<()> {
    retention::expire(router).await?;
    let catalog = router.catalog();
    let up = catalog.nodes.iter().filter(|node| router.is_up(node.id));
    try_join_all(up.map(|node| router.call(node.id, Compact))).await.map(drop)
}
