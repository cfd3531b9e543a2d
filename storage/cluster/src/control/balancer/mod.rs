//! Decides what to split, merge and move. It does no I/O and reads no clock.
//!
//! The shards that a zone's chunks belong on are a **pool**. A round first sends home the chunks
//! that are outside their pool, then levels each pool's writes, then its bytes.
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
//! moves three of them, and the third does nothing.

mod draft;
mod level;
mod offer;
mod reshape;
#[cfg(test)]
mod simulation;
mod size;
mod survey;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use self::draft::Draft;
use self::level::Levels;
pub(crate) use self::size::steady_bytes;
pub use self::survey::{ChunkFacts, Pool, ShardFacts, Survey};
use crate::shard::LOAD_WINDOW;
pub use crate::shard::Measure;

/// Shards that are added within this long of each other are filled by one plan.
const SETTLING: Duration = Duration::from_secs(5);

/// Chunks and shards are named by their places in the [`Survey`].
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub splits: Vec<Split>,
    /// Runs of neighbours on one shard.
    pub merges: Vec<Range<usize>>,
    /// The most pressing first. No chunk is in two, nor in a split or a merge.
    pub moves: Vec<Transfer>,
}

#[derive(Debug, PartialEq)]
pub struct Split {
    pub chunk: usize,
    pub measure: Measure,
    /// How much of the chunk should lie before each cut.
    pub shares: Vec<f64>,
}

#[derive(Debug, PartialEq)]
pub struct Transfer {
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

/// All that one round leaves to the next: the zones whose bytes or writes are being levelled.
#[derive(Default)]
pub struct Balancer {
    levelling: BTreeSet<(Option<String>, Measure)>,
}

impl Balancer {
    pub fn plan(&mut self, survey: &Survey) -> Plan {
        let mut draft = Draft::new(survey);
        if !survey.is_moving {
            (0..survey.pools.len()).for_each(|pool| level::send_home(&mut draft, pool));
        }
        reshape::split_large(&mut draft);
        let is_free = survey.is_on && !survey.is_moving && survey.same_shards_for >= SETTLING;
        let is_load_known = survey.same_owners_for >= LOAD_WINDOW;
        if is_free {
            (0..survey.pools.len()).for_each(|pool| self.level(&mut draft, pool, is_load_known));
        } else if !survey.is_on {
            self.levelling.clear();
        }
        if is_load_known {
            reshape::split_hot(&mut draft);
        }
        let merges = if is_free { reshape::merges(&draft) } else { Vec::new() };
        draft.finish(merges)
    }

    /// Writes come first, since the bytes that go with them may be bytes that had to go anyway.
    fn level(&mut self, draft: &mut Draft, pool: usize, is_load_known: bool) {
        let levels = Levels::new(draft, pool);
        let zone = &draft.survey.pools[pool].zone;
        let mut measures = vec![Measure::Writes, Measure::Bytes];
        let is_due = |draft: &Draft, levelling: &BTreeSet<_>, measure| {
            levels.is_uneven(draft, measure) || levelling.contains(&(zone.clone(), measure))
        };
        if measures.iter().any(|&measure| is_due(draft, &self.levelling, measure)) {
            levels.mark_donors(draft);
        }
        measures.retain(|&measure| measure == Measure::Bytes || is_load_known);
        for measure in measures {
            if !is_due(draft, &self.levelling, measure) {
                continue;
            }
            let task = (zone.clone(), measure);
            let (moves, cuts) = (draft.moves.len(), draft.cuts.len());
            match levels.level(draft, measure) {
                true => self.levelling.insert(task),
                false => self.levelling.remove(&task),
            };
            // Any move hides the load for a while, so all wait until the pieces have been weighed.
            if measure == Measure::Writes && draft.cuts.len() > cuts {
                return draft.moves.truncate(moves);
            }
        }
    }
}
