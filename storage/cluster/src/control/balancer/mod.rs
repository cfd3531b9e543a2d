//! Decides what to split, merge and move. It does no I/O and reads no clock.
//!
//! [`Balancer::plan`] takes a [`ClusterState`] and returns one round's [`Plan`]. The shards that a
//! zone's chunks belong on are a **pool**, and a chunk's **load** is its bytes and its writes. A
//! round:
//!
//! 1. moves chunks off draining shards, and into their pool (`level::evacuate`);
//! 2. splits chunks that are too large (`split_merge`);
//! 3. levels each pool's writes, and then its bytes: `level` pairs the most and the least loaded
//!    shard, and `candidate` chooses the chunks that go from one to the other;
//! 4. splits a chunk that takes most of the writes, and merges small neighbours (`split_merge`).
//!
//! Each step records its decisions in one `builder`, and so sees the effect of the steps before it.
//!
//! - **It moves little.** Data goes only from a shard above the pool's mean to one below it, and
//!   takes neither far past it.
//! - **It comes to rest.** Levelling starts when a shard is well off the mean, and goes on until
//!   all are close to it. Each move must lower the sum of the squares of the shards' relative bytes
//!   and writes, so that the two cannot undo each other for ever.
//! - **It moves only what has been weighed.** Where part of a chunk is wanted, it asks for a split,
//!   and a later round sees what the pieces really hold.
//!
//! With 100 MB in one chunk and three new shards, one round cuts the chunk into quarters, the next
//! moves three of them, and the third does nothing. `tests/balancer/decisions.txt` in this crate
//! has more examples.

mod builder;
mod candidate;
mod level;
mod load;
#[cfg(test)]
mod model;
mod split_merge;
mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use self::builder::PlanBuilder;
use self::level::Targets;
pub(crate) use self::load::steady_bytes;
pub use self::state::{ChunkState, ClusterState, Pool, ShardState};
use crate::shard::LOAD_WINDOW;
pub use crate::shard::Measure;

/// Shards that are added within this long of each other are filled by one plan.
const SHARD_CHANGE_DELAY: Duration = Duration::from_secs(5);

/// Chunks and shards are named by their indexes in the [`ClusterState`].
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub splits: Vec<Split>,
    /// Runs of neighbours on one shard.
    pub merges: Vec<Range<usize>>,
    /// The most urgent first. No chunk is in two, nor in a split or a merge.
    pub moves: Vec<PlannedMove>,
}

#[derive(Debug, PartialEq)]
pub struct Split {
    pub chunk: usize,
    pub measure: Measure,
    /// How much of the chunk should lie before each cut.
    pub shares: Vec<f64>,
}

#[derive(Debug, PartialEq)]
pub struct PlannedMove {
    /// Neighbours on one shard.
    pub chunks: Range<usize>,
    pub to: usize,
    pub reason: String,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.splits.is_empty() && self.merges.is_empty() && self.moves.is_empty()
    }
}

/// The only state between rounds: the zones whose bytes or writes are being levelled.
#[derive(Default)]
pub struct Balancer {
    levelling: BTreeSet<(Option<String>, Measure)>,
}

impl Balancer {
    pub fn plan(&mut self, cluster: &ClusterState) -> Plan {
        let mut plan = PlanBuilder::new(cluster);
        if !cluster.is_moving {
            (0..cluster.pools.len()).for_each(|pool| level::evacuate(&mut plan, pool));
        }
        split_merge::split_large(&mut plan);
        let is_free = cluster.is_on
            && !cluster.is_moving
            && cluster.shards_unchanged_for >= SHARD_CHANGE_DELAY;
        let is_load_known = cluster.owners_unchanged_for >= LOAD_WINDOW;
        if is_free {
            (0..cluster.pools.len()).for_each(|pool| self.level(&mut plan, pool, is_load_known));
        } else if !cluster.is_on {
            self.levelling.clear();
        }
        if is_load_known {
            split_merge::split_hot(&mut plan);
        }
        let merges = if is_free { split_merge::merges(&plan) } else { Vec::new() };
        plan.finish(merges)
    }

    /// Levels one pool. Writes come first, since the bytes that move with them may have had to move
    /// anyway.
    fn level(&mut self, plan: &mut PlanBuilder, pool: usize, is_load_known: bool) {
        let targets = Targets::new(plan, pool);
        let zone = &plan.cluster.pools[pool].zone;
        let mut measures = vec![Measure::Writes, Measure::Bytes];
        let is_due = |plan: &PlanBuilder, levelling: &BTreeSet<_>, measure| {
            targets.is_uneven(plan, measure) || levelling.contains(&(zone.clone(), measure))
        };
        if measures.iter().any(|&measure| is_due(plan, &self.levelling, measure)) {
            targets.mark_donors(plan);
        }
        measures.retain(|&measure| measure == Measure::Bytes || is_load_known);
        for measure in measures {
            if !is_due(plan, &self.levelling, measure) {
                continue;
            }
            let task = (zone.clone(), measure);
            let (moves, cuts) = (plan.moves.len(), plan.cuts.len());
            match targets.level(plan, measure) {
                true => self.levelling.insert(task),
                false => self.levelling.remove(&task),
            };
            // Any move hides the load for a while, so all wait until the pieces have been weighed.
            if measure == Measure::Writes && plan.cuts.len() > cuts {
                return plan.moves.truncate(moves);
            }
        }
    }
}
