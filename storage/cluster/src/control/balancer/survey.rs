//! What the balancer is told.

use std::time::Duration;

use sonde_model::ShardId;

use super::Measure;

#[derive(Clone, Debug)]
pub struct Survey {
    pub is_on: bool,
    /// A migration is under way, so some weights are about to change.
    pub is_moving: bool,
    pub chunk_size: u64,
    /// How long ago a shard last came, went or began to drain.
    pub same_shards_for: Duration,
    /// How long every shard has seen all the writes to the chunks that it has now.
    pub same_owners_for: Duration,
    pub shards: Vec<ShardFacts>,
    /// One for each zone.
    pub pools: Vec<Pool>,
    /// Each collection's in order, and then the next one's.
    pub chunks: Vec<ChunkFacts>,
}

#[derive(Clone, Debug)]
pub struct ShardFacts {
    pub id: ShardId,
    pub is_draining: bool,
    /// If not, its chunks have no weights, and it is left out of everything.
    pub is_available: bool,
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub zone: Option<String>,
    /// Places in [`Survey::shards`], ascending.
    pub shards: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ChunkFacts {
    pub collection: u32,
    /// Places in the survey.
    pub shard: usize,
    pub pool: usize,
    pub bytes: f64,
    /// Readings a second, in each half of the window. None where they are not worth following.
    pub writes: [f64; 2],
    /// It was split, merged or moved too lately to be merged.
    pub is_fresh: bool,
    /// All of its bytes are at one point.
    pub is_indivisible: bool,
    pub has_writes_at_one_point: bool,
}

impl ChunkFacts {
    pub(super) fn can_cut(&self, measure: Measure) -> bool {
        !self.is_indivisible && (measure == Measure::Bytes || !self.has_writes_at_one_point)
    }
}

impl Survey {
    /// Whether a chunk could be one range with the chunk before it.
    pub(super) fn follows_on(&self, chunk: usize) -> bool {
        let place = |at: usize| self.chunks.get(at).map(|it| (it.collection, it.shard, it.pool));
        chunk > 0 && place(chunk - 1) == place(chunk)
    }
}
