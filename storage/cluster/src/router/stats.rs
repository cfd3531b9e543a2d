//! Asking shards how large and how busy their chunks are.

use serde::{Deserialize, Serialize};
use sonde_engine::Accuracy;
use sonde_model::{CollectionId, KeyRange, Point, ShardId};

use super::Router;
use super::read;
use crate::error::{Result, blocking};
use crate::ids::GroupId;
use crate::rpc::Method;
use crate::shard::{Measure, Weight};

/// One chunk of a shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChunkWeight {
    pub collection: CollectionId,
    pub range: KeyRange,
    pub weight: Weight,
}

/// Weighs a shard's chunks, by a map that is at least as new as `generation`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Weigh {
    pub shard: ShardId,
    pub generation: u32,
    pub is_exact: bool,
}

impl Method for Weigh {
    const NAME: &str = "weigh";
    type Response = Vec<ChunkWeight>;
}

impl Weigh {
    pub(crate) async fn handle(self, router: Router) -> Result<Vec<ChunkWeight>> {
        if router.catalog().generation < self.generation {
            router.refresh().await;
        }
        // A chunk that has just arrived has only a guessed size until it is flushed.
        let group = router.host.replicas.group(GroupId::Shard(self.shard))?;
        if group.machine().replica().head_load().is_urgent {
            group.flush().await?;
        }
        // A secondary's count is better than none.
        let current =
            if self.is_exact { read::current_shard(&router, self.shard).await.ok() } else { None };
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
                let chunk = |(range, weight)| ChunkWeight { collection, range, weight };
                chunks.extend(ranges.into_iter().zip(weights).map(chunk));
            }
            Ok(chunks)
        })
        .await
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct FindCuts {
    pub shard: ShardId,
    pub collection: CollectionId,
    pub range: KeyRange,
    pub measure: Measure,
    pub shares: Vec<f64>,
}

impl Method for FindCuts {
    const NAME: &str = "find-cuts";
    type Response = Vec<Point>;
}

impl FindCuts {
    pub(crate) async fn handle(self, router: Router) -> Result<Vec<Point>> {
        let shard = read::current_shard(&router, self.shard).await?;
        blocking(move || shard.find_cuts(self.collection, &self.range, self.measure, &self.shares))
            .await
    }
}

/// A shard's chunks, exactly, from its primary.
pub async fn weigh(router: &Router, shard: ShardId) -> Result<Vec<ChunkWeight>> {
    let call = Weigh { shard, generation: router.catalog().generation, is_exact: true };
    router.call_primary(GroupId::Shard(shard), call).await
}
