//! The balancer's input: the shards and chunks, as last measured.

use std::time::Duration;

use sonde_model::ShardId;

use super::Measure;

#[derive(Clone, Debug)]
pub struct ClusterState {
    pub is_on: bool,
    /// A migration is under way, so some weights are about to change.
    pub is_moving: bool,
    pub chunk_size: u64,
    /// How long ago a shard last came, went or began to drain.
    pub shards_unchanged_for: Duration,
    /// How long every shard has seen all the writes to the chunks that it has now.
    pub owners_unchanged_for: Duration,
    pub shards: Vec<ShardState>,
    /// One for each zone.
    pub pools: Vec<Pool>,
    /// Each collection's in order, and then the next one's.
    pub chunks: Vec<ChunkState>,
}

#[derive(Clone, Debug)]
pub struct ShardState {
    pub id: ShardId,
    pub is_draining: bool,
    /// An unavailable shard's chunks have no weights, and take no part in any plan.
    pub is_available: bool,
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub zone: Option<String>,
    /// Indexes into [`ClusterState::shards`], ascending.
    pub shards: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ChunkState {
    pub collection: u32,
    /// Indexes into the cluster's shards and pools.
    pub shard: usize,
    pub pool: usize,
    pub bytes: f64,
    /// Readings a second, in the later and the earlier half of `LOAD_WINDOW`. Always zero under a
    /// time shard key, where moving a chunk would not spread the writes.
    pub writes: [f64; 2],
    /// It was split, merged or moved too recently to be merged.
    pub is_recently_changed: bool,
    /// All of its bytes are at one point.
    pub is_indivisible: bool,
    pub has_writes_at_one_point: bool,
}

impl ChunkState {
    pub(super) fn can_split(&self, measure: Measure) -> bool {
        !self.is_indivisible && (measure == Measure::Bytes || !self.has_writes_at_one_point)
    }
}

impl ClusterState {
    /// Whether a chunk could be one range with the chunk before it.
    pub(super) fn continues_previous(&self, chunk: usize) -> bool {
        let place = |at: usize| self.chunks.get(at).map(|it| (it.collection, it.shard, it.pool));
        chunk > 0 && place(chunk - 1) == place(chunk)
    }
}
