//! Listing, splitting and moving chunks.

use std::collections::{BTreeSet, HashMap};

use bson::Document;
use futures::future::try_join_all;
use sonde_cluster::Change;
use sonde_cluster::admin;
use sonde_cluster::{Catalog, ChunkWeight, Collection, Weight};
use sonde_model::{Chunk, KeyRange, Namespace, Point, ShardId};

use super::{Kind, Operations, Result};

/// A range as users write it.
pub struct Bounds {
    pub min: Document,
    pub max: Document,
}

impl Bounds {
    pub(super) fn of(collection: &Collection, range: &KeyRange) -> Self {
        Self { min: collection.bound(&range.min), max: collection.bound(&range.max) }
    }
}

pub struct ChunkStatus {
    pub start: Point,
    pub bounds: Bounds,
    pub shard: ShardId,
    pub zone: Option<String>,
    pub weight: Weight,
}

pub struct Split {
    /// Where it fell.
    pub at: Document,
    pub is_new: bool,
}

impl Operations {
    /// The chunks of one version of the map, each as a shard weighed it while it owned it. Only
    /// those that changed meanwhile are asked for again, so a busy balancer cannot starve it.
    pub async fn chunks(&self, name: &Namespace) -> Result<Vec<ChunkStatus>> {
        let id = self.collection(name).await?.id;
        let (mut before, mut retries) = (self.router.sync().await?, self.router.retries());
        let mut weights = HashMap::<KeyRange, Weight>::new();
        loop {
            let unweighed = chunks_of(before.collection_with(id)?)
                .filter(|chunk| !weights.contains_key(&chunk.range));
            let shards: BTreeSet<_> = unweighed.map(|chunk| chunk.shard).collect();
            let weigh = async |shard| match sonde_cluster::weigh(&self.router, shard).await {
                // It has been drained since.
                Err(_) if self.router.catalog().shard(shard).is_err() => Ok((shard, Vec::new())),
                weighed => weighed.map(|weighed| (shard, weighed)),
            };
            let answers = try_join_all(shards.into_iter().map(weigh)).await?;
            let after = self.router.sync().await?;
            for (shard, weighed) in answers {
                let is_sound =
                    |it: &ChunkWeight| it.collection == id && held(shard, it, &before, &after);
                weights
                    .extend(weighed.into_iter().filter(is_sound).map(|it| (it.range, it.weight)));
            }
            for catalog in [&after, &before] {
                if let Some(chunks) = describe(catalog.collection_with(id)?, &weights) {
                    return Ok(chunks);
                }
            }
            let why = format!(
                "a chunk of {name} is changing hands; try again, or see `sonde balancer status`"
            );
            retries.after(sonde_cluster::Error::Unavailable(why)).await?;
            before = after;
        }
    }

    pub async fn split_chunk(&self, name: &Namespace, at: &Document) -> Result<Split> {
        let collection = self.collection(name).await?;
        let point = locate(&collection, at)?;
        if collection.spec.is_some() && [Point::min(), Point::max()].contains(&point) {
            let message = format!("that is an end of {name}; split at a value between its ends");
            return Err(Kind::Invalid.error(message));
        }
        let is_new = chunks_of(&collection).all(|chunk| chunk.range.min != point);
        let at = collection.bound(&point);
        self.router
            .change(Change::Split { collection: collection.id, points: vec![point] })
            .await?;
        Ok(Split { at, is_new })
    }

    /// Returns the chunk that has moved, and where it was.
    pub async fn move_chunk(
        &self,
        name: &Namespace,
        containing: &Document,
        to: ShardId,
    ) -> Result<(Bounds, ShardId)> {
        let collection = self.collection(name).await?;
        let point = locate(&collection, containing)?;
        let chunk = admin::move_chunk(&self.router, name, &point, to).await?;
        Ok((Bounds::of(&collection, &chunk.range), chunk.shard))
    }

    /// Splits at the ends of a range, and moves the chunks between. With no `max`, that is one.
    pub async fn move_range(
        &self,
        name: &Namespace,
        min: &Document,
        max: Option<&Document>,
        to: ShardId,
    ) -> Result<()> {
        let collection = self.collection(name).await?;
        let mut start = locate(&collection, min)?;
        let max = max.filter(|_| collection.spec.is_some());
        let end = max.map(|max| locate(&collection, max)).transpose()?;
        if start >= end.clone().unwrap_or_else(Point::max) {
            return Err(Kind::Invalid.error("min must be below max, which is not included"));
        }
        let mut ends: Vec<_> = [start.clone()].into_iter().chain(end.clone()).collect();
        ends.retain(|point| Point::min() < *point && *point < Point::max());
        if !ends.is_empty() {
            self.router.change(Change::Split { collection: collection.id, points: ends }).await?;
        }
        loop {
            start = admin::move_chunk(&self.router, name, &start, to).await?.range.max;
            if end.as_ref().is_none_or(|end| start >= *end) {
                return Ok(());
            }
        }
    }
}

/// A plain collection is one chunk, which any bound names.
fn locate(collection: &Collection, bound: &Document) -> Result<Point> {
    Ok(collection.spec.as_ref().map_or(Ok(Point::min()), |spec| spec.point(bound))?)
}

fn chunks_of(collection: &Collection) -> impl Iterator<Item = &Chunk> {
    collection.chunks.iter().flat_map(|map| map.chunks())
}

/// Whether a shard had a chunk when it weighed it, between two versions of the catalog. A donor
/// that has let go of a range finds it empty before the catalog says so.
fn held(shard: ShardId, weighed: &ChunkWeight, before: &Catalog, after: &Catalog) -> bool {
    let ChunkWeight { collection, range, weight } = weighed;
    let is_owner = |catalog: &Catalog| {
        let map = catalog.collection_with(*collection).ok().and_then(|it| it.chunks.as_ref());
        map.is_some_and(|map| map.overlapping(range).iter().all(|chunk| chunk.shard == shard))
    };
    let is_old = |id| before.balancing.history.iter().any(|ended| ended.migration.id == id);
    let ended = after.balancing.history.iter().map(|it| &it.migration).filter(|it| !is_old(it.id));
    let mut moving = after.balancing.migrations.iter().chain(ended);
    is_owner(before)
        && is_owner(after)
        && (*weight != Weight::default()
            || !moving.any(|it| it.collection == *collection && it.range.overlaps(range)))
}

/// `None` unless every chunk has been weighed.
fn describe(
    collection: &Collection,
    weights: &HashMap<KeyRange, Weight>,
) -> Option<Vec<ChunkStatus>> {
    let status = |Chunk { range, shard, .. }: &Chunk| {
        Some(ChunkStatus {
            weight: *weights.get(range)?,
            start: range.min.clone(),
            bounds: Bounds::of(collection, range),
            shard: *shard,
            zone: collection.zone_of(range).map(String::from),
        })
    };
    chunks_of(collection).map(status).collect()
}
