//! Asking shards how large and how busy their chunks are.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_engine::Rigour;
use sonde_model::{CollectionId, KeyRange, Point, ShardId};

use super::{Call, Router};
use crate::error::{Result, blocking};
use crate::ids::GroupId;
use crate::shard::{Measure, Weight};

/// One chunk of a shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChunkWeight {
    pub collection: CollectionId,
    pub range: KeyRange,
    pub weight: Weight,
}

/// Weighs a shard's chunks, by a map that is at least as new as `layout`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Weigh {
    pub shard: ShardId,
    pub layout: u32,
    pub is_exact: bool,
}

impl Call for Weigh {
    const TOPIC: &str = "weigh";
    type Answer = Vec<ChunkWeight>;

    async fn answer(self, router: &Router, _: Bytes) -> Result<Self::Answer> {
        if router.catalog().layout < self.layout {
            router.refresh().await;
        }
        // A chunk that has just arrived has only a guessed size until it is flushed.
        let group = router.node.members.group(GroupId::Shard(self.shard))?;
        if group.machine().replica().head_load().is_urgent {
            group.flush().await?;
        }
        // A secondary's count is better than none.
        let current =
            if self.is_exact { router.current_shard(self.shard).await.ok() } else { None };
        let shard =
            current.map_or_else(|| router.node.members.shard(self.shard).map(|it| it.1), Ok)?;
        let (catalog, rigour) =
            (router.catalog(), if self.is_exact { Rigour::Exact } else { Rigour::Rough });
        blocking(move || {
            let mut chunks = Vec::new();
            for collection in &catalog.collections {
                let ranges = collection.chunks.iter().flat_map(|map| map.on(self.shard));
                let (collection, ranges) = (collection.id, Vec::from_iter(ranges.cloned()));
                let mut weights = shard.weigh(collection, &ranges, rigour)?;
                // Files do not divide by chunk, so the first is given all.
                if let Some(first) = weights.first_mut().filter(|_| self.is_exact) {
                    first.census.tally.disk_bytes = shard.disk_bytes(collection);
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

impl Call for FindCuts {
    const TOPIC: &str = "find-cuts";
    type Answer = Vec<Point>;

    async fn answer(self, router: &Router, _: Bytes) -> Result<Vec<Point>> {
        let shard = router.current_shard(self.shard).await?;
        blocking(move || shard.find_cuts(self.collection, &self.range, self.measure, &self.shares))
            .await
    }
}

impl Router {
    /// A shard's chunks, exactly, from its primary.
    pub async fn weigh(&self, shard: ShardId) -> Result<Vec<ChunkWeight>> {
        let call = Weigh { shard, layout: self.catalog().layout, is_exact: true };
        self.ask_primary(GroupId::Shard(shard), call, Bytes::new()).await
    }

    pub(crate) async fn find_cuts(&self, call: FindCuts) -> Result<Vec<Point>> {
        self.ask_primary(GroupId::Shard(call.shard), call, Bytes::new()).await
    }
}
