//! Which of a shard's chunks best meet another's need.

use std::ops::Range;

use super::Measure;
use super::draft::{Draft, Fate};
use super::size::Size;

/// Each move has a fixed cost, so tiny chunks travel together: up to so many, or so many bytes.
const RUN_CHUNKS: u64 = 64;
const RUN_BYTES: u64 = 16 << 20;
/// A chunk with fewer writes for its bytes than this, relative to its pool, is not moved for them.
const COLD: f64 = 0.25;
/// A split costs a round and leaves one more chunk, so whole chunks win unless they are far worse.
const PART_DISCOUNT: f64 = 0.5;
/// For chunks that adjoin the recipient's, which keeps ranges whole and queries on few shards.
const NEIGHBOUR_BONUS: f64 = 1.1;

pub(super) struct Offer {
    pub chunks: Range<usize>,
    pub size: Size,
    /// It is the next part of one chunk.
    pub is_part: bool,
}

/// Its sizes are in `unit`s.
pub(super) struct Need {
    pub pool: usize,
    pub to: usize,
    pub measure: Measure,
    pub unit: Size,
    /// What would bring the donor or the recipient to the mean.
    pub wanted: Size,
    /// By how much of `measure` that may be exceeded.
    pub slack: f64,
    /// How much more the donor has than the recipient. `None` if the chunks must go regardless.
    pub gap: Option<Size>,
    /// Whether a chunk that is too large, and cannot be cut, is better than nothing.
    pub is_pressing: bool,
}

impl Need {
    /// Moving `size` lowers the sum of squares if this is above 1, and by most if it is 2.
    fn benefit(&self, size: Size) -> f64 {
        self.gap.map_or(f64::INFINITY, |gap| gap.dot(size) / size.dot(size))
    }

    /// With a margin, so that noise cannot send a chunk back and forth.
    fn is_helped_by(&self, size: Size) -> bool {
        self.benefit(size) >= 1.1
    }

    fn fits(&self, size: Size) -> bool {
        size[self.measure] <= self.wanted[self.measure] + self.slack && self.is_helped_by(size)
    }

    /// How much of it is wanted, times the share of it that is.
    fn worth(&self, size: Size) -> f64 {
        let useful = size.bytes.min(self.wanted.bytes) + size.writes.min(self.wanted.writes);
        useful * useful / (size.bytes + size.writes).max(f64::MIN_POSITIVE)
    }

    /// The best of `chunks`, which are ascending and on one shard.
    pub fn choose(&self, draft: &Draft, chunks: &[usize]) -> Option<Offer> {
        let (survey, measure) = (draft.survey, self.measure);
        let longest = survey.chunk_size.saturating_mul(RUN_CHUNKS).min(RUN_BYTES);
        let longest = longest.max(survey.chunk_size) as f64 / self.unit.bytes;
        let size_of = |chunk: usize| draft.sizes[chunk].over(self.unit);
        let is_suitable = |chunk: usize| {
            let size = size_of(chunk);
            survey.chunks[chunk].pool == self.pool
                && (measure == Measure::Bytes || size.writes > COLD * size.bytes)
        };
        let is_recipients = |chunk: usize, beside: usize| {
            let collection = survey.chunks[beside].collection;
            survey
                .chunks
                .get(chunk)
                .is_some_and(|it| (it.collection, it.shard) == (collection, self.to))
        };
        let (mut best, mut next) = (None::<(f64, Offer)>, 0);
        for &first in chunks {
            let fate = draft.fates[first];
            if first < next || fate == Fate::Decided || !is_suitable(first) {
                continue;
            }
            let (mut size, mut is_part) = (size_of(first), false);
            next = first + 1;
            if self.fits(size) {
                while fate == Fate::Stays
                    && survey.follows_on(next)
                    && draft.fates[next] == Fate::Stays
                    && is_suitable(next)
                    && (size[measure] < self.wanted[measure] || size_of(next) == Size::default())
                    && size.bytes + size_of(next).bytes <= longest
                    && self.fits(size + size_of(next))
                {
                    (size, next) = (size + size_of(next), next + 1);
                }
            } else if survey.chunks[first].can_cut(measure)
                && [Fate::Stays, Fate::Cut(measure)].contains(&fate)
            {
                // Past the best share for this move alone, since others will follow it.
                let share = (self.wanted[measure] / size[measure]).min(0.75 * self.benefit(size));
                (size, is_part) = (size * share, true);
                if size[measure] < self.slack / 4.0 {
                    continue;
                }
            } else if !(self.is_pressing && self.is_helped_by(size)) {
                continue;
            }
            // Crumbs are not worth a move each, unless they are all that a shard has.
            let is_crumb = size[measure] < self.slack / 16.0 && size.bytes < longest / 64.0;
            if self.gap.is_some() && (size[measure] <= 0.0 || (is_crumb && !self.is_pressing)) {
                continue;
            }
            let adjoins = is_recipients(first.wrapping_sub(1), first) || is_recipients(next, first);
            let worth = self.worth(size)
                * if is_part { PART_DISCOUNT } else { 1.0 }
                * if adjoins { NEIGHBOUR_BONUS } else { 1.0 };
            if best.as_ref().is_none_or(|best| worth > best.0) {
                let size = Size::from_fn(|measure| size[measure] * self.unit[measure]);
                best = Some((worth, Offer { chunks: first..next, size, is_part }));
            }
        }
        best.map(|best| best.1)
    }
}
