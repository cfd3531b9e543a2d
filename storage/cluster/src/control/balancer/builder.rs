//! A plan being made, and the cluster as it would be afterwards.

use std::collections::BTreeMap;
use std::ops::Range;

use super::candidate::Candidate;
use super::load::{self, Load};
use super::{ClusterState, Measure, Plan, PlannedMove, Split};

/// A shard's moves come one after another, and more would be made on stale weights.
const MAX_MOVES_PER_SHARD: usize = 16;

/// What the plan so far does with a chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Decision {
    /// Nothing is planned for it yet.
    Open,
    /// A part of it is to be split off and moved, and more parts may follow.
    Cut(Measure),
    Decided,
}

#[derive(Clone, Default)]
pub(super) struct ShardLoad {
    /// Its load, without the chunks that must leave.
    pub size: Load,
    /// The chunks that may stay, ascending.
    pub chunks: Vec<usize>,
    pub moves: usize,
    /// It is above the mean of an uneven pool.
    pub is_donor: bool,
}

impl ShardLoad {
    pub fn can_move(&self) -> bool {
        self.moves < MAX_MOVES_PER_SHARD
    }
}

pub(super) struct PlanBuilder<'a> {
    pub cluster: &'a ClusterState,
    /// Each chunk's load, less any part that is to be split off.
    pub sizes: Vec<Load>,
    pub decisions: Vec<Decision>,
    pub shards: Vec<ShardLoad>,
    /// For each pool, its chunks on each shard that they must leave.
    pub misplaced: Vec<BTreeMap<usize, Vec<usize>>>,
    /// For each pool, the load of the misplaced chunks that have no move yet.
    pub incoming: Vec<Load>,
    /// For each chunk to split, the measure and the share of it before each cut.
    pub cuts: BTreeMap<usize, (Measure, Vec<f64>)>,
    pub moves: Vec<PlannedMove>,
}

impl<'a> PlanBuilder<'a> {
    pub fn new(cluster: &'a ClusterState) -> Self {
        let mut plan = Self {
            cluster,
            sizes: load::sustained(cluster),
            decisions: vec![Decision::Open; cluster.chunks.len()],
            shards: vec![ShardLoad::default(); cluster.shards.len()],
            misplaced: vec![BTreeMap::new(); cluster.pools.len()],
            incoming: vec![Load::default(); cluster.pools.len()],
            cuts: BTreeMap::new(),
            moves: Vec::new(),
        };
        for (at, chunk) in cluster.chunks.iter().enumerate() {
            let shard = &cluster.shards[chunk.shard];
            let is_in_place =
                || cluster.pools[chunk.pool].shards.binary_search(&chunk.shard).is_ok();
            if !shard.is_available {
                plan.decisions[at] = Decision::Decided;
            } else if shard.is_draining || (cluster.is_on && !is_in_place()) {
                plan.misplaced[chunk.pool].entry(chunk.shard).or_default().push(at);
                plan.incoming[chunk.pool] += plan.sizes[at];
            } else {
                plan.shards[chunk.shard].chunks.push(at);
                plan.shards[chunk.shard].size += plan.sizes[at];
            }
        }
        plan
    }

    /// Plans a move, and adds its load to the recipient. The caller takes that from the donor. A
    /// part of a chunk is only split off, and moves in a later round.
    pub fn accept(&mut self, candidate: &Candidate, to: usize, measure: Measure, reason: String) {
        let first = candidate.chunks.start;
        self.shards[self.cluster.chunks[first].shard].moves += 1;
        self.shards[to].moves += 1;
        self.shards[to].size += candidate.size;
        if candidate.is_part {
            // Cuts at the first and last writes leave the cold ends of a chunk where they are.
            let ends = if measure == Measure::Writes { vec![1.0, 0.0] } else { Vec::new() };
            let shares = &mut self.cuts.entry(first).or_insert((measure, ends)).1;
            let before = shares.last().copied().unwrap_or(0.0);
            shares.push(
                before + (1.0 - before) * candidate.size[measure] / self.sizes[first][measure],
            );
            self.sizes[first] -= candidate.size;
            self.decisions[first] = Decision::Cut(measure);
            return;
        } else if self.decisions[first] == Decision::Open {
            self.moves.push(PlannedMove { chunks: candidate.chunks.clone(), to, reason });
        }
        self.decisions[candidate.chunks.clone()].fill(Decision::Decided);
    }

    pub fn split(&mut self, chunk: usize, measure: Measure, shares: Vec<f64>) {
        self.cuts.insert(chunk, (measure, shares));
        self.decisions[chunk] = Decision::Decided;
    }

    pub fn finish(self, merges: Vec<Range<usize>>) -> Plan {
        let split = |(chunk, (measure, shares))| Split { chunk, measure, shares };
        Plan { splits: self.cuts.into_iter().map(split).collect(), merges, moves: self.moves }
    }
}
