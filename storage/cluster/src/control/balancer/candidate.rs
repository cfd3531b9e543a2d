//! Chooses the chunks of one shard that best make up what another lacks.

use std::ops::Range;

use super::Measure;
use super::builder::{Decision, PlanBuilder};
use super::load::Load;

/// Each move has a fixed cost, so tiny chunks travel together: up to so many, or so many bytes.
const MAX_RUN_CHUNKS: u64 = 64;
const MAX_RUN_BYTES: u64 = 16 << 20;
/// A chunk with fewer writes for its bytes than this, relative to its pool, is not moved for them.
const MIN_WRITE_DENSITY: f64 = 0.25;
/// A split costs a round and leaves one more chunk, so whole chunks win unless they are far worse.
const PART_DISCOUNT: f64 = 0.5;
/// Favours chunks that adjoin the recipient's, which keeps ranges whole and queries on few shards.
const NEIGHBOUR_BONUS: f64 = 1.1;

/// A run of neighbouring chunks that could move.
pub(super) struct Candidate {
    pub chunks: Range<usize>,
    pub size: Load,
    /// It is the next part of one chunk.
    pub is_part: bool,
}

/// What a recipient shard lacks. Its loads are multiples of `unit`.
pub(super) struct Demand {
    pub pool: usize,
    pub to: usize,
    pub measure: Measure,
    pub unit: Load,
    /// What would bring the donor or the recipient to the mean.
    pub wanted: Load,
    /// By how much of `measure` that may be exceeded.
    pub slack: f64,
    /// How much more the donor has than the recipient. `None` if the chunks must go regardless.
    pub gap: Option<Load>,
    /// Whether a chunk that is too large, and cannot be cut, is better than nothing.
    pub is_urgent: bool,
}

impl Demand {
    /// Moving `size` lowers the sum of squares if this is above 1, and by most if it is 2.
    fn benefit(&self, size: Load) -> f64 {
        self.gap.map_or(f64::INFINITY, |gap| gap.dot(size) / size.dot(size))
    }

    /// With a margin, so that noise cannot send a chunk back and forth.
    fn is_helped_by(&self, size: Load) -> bool {
        self.benefit(size) >= 1.1
    }

    fn fits(&self, size: Load) -> bool {
        size[self.measure] <= self.wanted[self.measure] + self.slack && self.is_helped_by(size)
    }

    /// How much of `size` is wanted, times the share of `size` that this is.
    fn score(&self, size: Load) -> f64 {
        let useful = size.bytes.min(self.wanted.bytes) + size.writes.min(self.wanted.writes);
        useful * useful / (size.bytes + size.writes).max(f64::MIN_POSITIVE)
    }

    /// The best of `chunks`, which are ascending and on one shard.
    pub fn choose(&self, plan: &PlanBuilder, chunks: &[usize]) -> Option<Candidate> {
        let cluster = plan.cluster;
        let measure = self.measure;
        let longest = cluster.chunk_size.saturating_mul(MAX_RUN_CHUNKS).min(MAX_RUN_BYTES);
        let longest = longest.max(cluster.chunk_size) as f64 / self.unit.bytes;
        let size_of = |chunk: usize| plan.sizes[chunk].over(self.unit);
        let is_suitable = |chunk: usize| {
            let size = size_of(chunk);
            cluster.chunks[chunk].pool == self.pool
                && (measure == Measure::Bytes || size.writes > MIN_WRITE_DENSITY * size.bytes)
        };
        let is_recipients = |chunk: usize, beside: usize| {
            let collection = cluster.chunks[beside].collection;
            cluster
                .chunks
                .get(chunk)
                .is_some_and(|it| (it.collection, it.shard) == (collection, self.to))
        };
        let mut best = None::<(f64, Candidate)>;
        let mut next = 0;
        for &first in chunks {
            let decision = plan.decisions[first];
            if first < next || decision == Decision::Decided || !is_suitable(first) {
                continue;
            }
            let mut size = size_of(first);
            let mut is_part = false;
            next = first + 1;
            if self.fits(size) {
                while decision == Decision::Open
                    && cluster.continues_previous(next)
                    && plan.decisions[next] == Decision::Open
                    && is_suitable(next)
                    && (size[measure] < self.wanted[measure] || size_of(next) == Load::default())
                    && size.bytes + size_of(next).bytes <= longest
                    && self.fits(size + size_of(next))
                {
                    (size, next) = (size + size_of(next), next + 1);
                }
            } else if cluster.chunks[first].can_split(measure)
                && [Decision::Open, Decision::Cut(measure)].contains(&decision)
            {
                // Past the best share for this move alone, since others will follow it.
                let share = (self.wanted[measure] / size[measure]).min(0.75 * self.benefit(size));
                (size, is_part) = (size * share, true);
                if size[measure] < self.slack / 4.0 {
                    continue;
                }
            } else if !(self.is_urgent && self.is_helped_by(size)) {
                continue;
            }
            // Tiny chunks are not worth a move each, unless they are all that a shard has.
            let is_tiny = size[measure] < self.slack / 16.0 && size.bytes < longest / 64.0;
            if self.gap.is_some() && (size[measure] <= 0.0 || (is_tiny && !self.is_urgent)) {
                continue;
            }
            let adjoins = is_recipients(first.wrapping_sub(1), first) || is_recipients(next, first);
            let score = self.score(size)
                * if is_part { PART_DISCOUNT } else { 1.0 }
                * if adjoins { NEIGHBOUR_BONUS } else { 1.0 };
            if best.as_ref().is_none_or(|best| score > best.0) {
                let size = Load::from_fn(|measure| size[measure] * self.unit[measure]);
                best = Some((score, Candidate { chunks: first..next, size, is_part }));
            }
        }
        best.map(|best| best.1)
    }
}
