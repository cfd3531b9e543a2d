//! Asking shards how large and how busy their chunks are.

use serde::{Deserialize, Serialize};
use sonde_engine::Accuracy;
use sonde_model::{CollectionId, KeyRange, Point, ShardId};

use super::Router;
use super::read;
use crate::error::{Result, blocking};
use crate::ids::GroupId;
use crate::rpc::Method;
use crate::shard::{ChunkLoad, Measure};

/// One chunk of a shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChunkStats {
    pub collection: CollectionId,
    pub range: KeyRange,
    pub weight: ChunkLoad,
}

/// Asks for the size and write rate of a shard's chunks, by a map that is at least as new as
/// `generation`. It may flush first. If the read index fails, it uses the local replica as it is.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FetchChunkStats {
    pub shard: ShardId,
    pub generation: u32,
    pub is_exact: bool,
}

impl Method for FetchChunkStats {
    const NAME: &str = "chunk-stats";
    type Response = Vec<ChunkStats>;
}

impl FetchChunkStats {
    pub(crate) async fn handle(self, router: Router) -> Result<Vec<ChunkStats>> {
        if router.catalog().generation < self.generation {
            router.latest_or_cached_catalog().await;
        }
        // A chunk that has just arrived has only a guessed size until it is flushed.
        let group = router.host.replicas.group(GroupId::Shard(self.shard))?;
        if group.machine().replica().head_load().is_urgent {
            group.flush().await?;
        }
        // A secondary's count is better than none.
        let current = if self.is_exact {
            read::caught_up_primary(&router, self.shard).await.ok()
        } else {
            None
        };
        let shard =
            current.map_or_else(|| router.host.replicas.shard(self.shard).map(|it| it.1), Ok)?;
        let (catalog, accuracy) =
            (router.catalog(), if self.is_exact { Accuracy::Exact } else { Accuracy::Estimate });
        blocking(move || {
            let mut chunks = Vec::new();
            for collection in catalog.collections.iter() {
                let ranges = collection.chunks.iter().flat_map(|map| map.on(self.shard));
                let (collection, ranges) = (collection.id, Vec::from_iter(ranges.cloned()));
                let mut weights = shard.weigh(collection, &ranges, accuracy)?;
                // Files do not divide by chunk, so the first is given all.
                if let Some(first) = weights.first_mut().filter(|_| self.is_exact) {
                    first.stats.totals.disk_bytes = shard.disk_bytes(collection);
                }
                let chunk = |(range, weight)| ChunkStats { collection, range, weight };
                chunks.extend(ranges.into_iter().zip(weights).map(chunk));
            }
            Ok(chunks)
        })
        .await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindSplitPoints {
    pub shard: ShardId,
    pub collection: CollectionId,
    pub range: KeyRange,
    pub measure: Measure,
    pub shares: Vec<f64>,
}

impl Method for FindSplitPoints {
    const NAME: &str = "find-split-points";
    type Response = Vec<Point>;
}

impl FindSplitPoints {
    pub(crate) async fn handle(self, router: Router) -> Result<Vec<Point>> {
        let shard = read::caught_up_primary(&router, self.shard).await?;
        blocking(move || {
            shard.find_split_points(self.collection, &self.range, self.measure, &self.shares)
        })
        .await
    }
}

/// A shard's chunks, exactly, from its primary.
pub async fn weigh(router: &Router, shard: ShardId) -> Result<Vec<ChunkStats>> {
    let call = FetchChunkStats { shard, generation: router.catalog().generation, is_exact: true };
    router.call_primary(GroupId::Shard(shard), call).await
}
