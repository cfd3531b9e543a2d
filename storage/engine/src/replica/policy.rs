//! Decides which runs to merge. It does no I/O.
//!
//! Two rules bound how often a reading is rewritten:
//!
//! - **Widening.** Once a day or a span is over, its narrower runs become one, unless their blocks
//!   are large already. That rewrites a reading once for each width.
//! - **Size tiers.** Otherwise a run is merged only with newer ones that together are not much
//!   smaller. So a late reading lies over its span as a small run, until enough have come.

use std::collections::BTreeMap;

use sonde_model::{Period, Width};

use crate::directory::Run;
use crate::segment::FULL_BLOCK_ROWS;

/// A run of so many readings is read efficiently as it is, so it can wait for its period to end.
const LARGE_RUN: u64 = 500_000;
/// No day or span is merged into a larger run than this. A merge needs that much free disk, and
/// holds up the replica's other compactions.
const MAX_WIDE_RUN_BYTES: u64 = 1 << 30;
/// A merge compares each input with every other.
const MAX_INPUTS: usize = 64;

/// How much rewriting a compaction may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Only enough to bound the number of runs, since writers need the processor.
    Busy,
    /// One run a period, but a few late readings do not rewrite a large one.
    Idle,
    /// One run a period, even of one that is not over, with the freed space given back.
    Full,
}

impl Effort {
    /// How many of the newest runs to merge, given their sizes from oldest to newest.
    pub(super) fn runs_to_merge(self, sizes: &[u64]) -> usize {
        let (ratio, fewest, below) = match self {
            Self::Busy if sizes.len() < 24 => (2, 8, LARGE_RUN),
            Self::Busy if sizes.len() < 32 => (2, 8, u64::MAX),
            Self::Busy | Self::Idle => (32, 2, u64::MAX),
            Self::Full => (u64::MAX, 2, u64::MAX),
        };
        let mut newer = 0u64;
        let mut count = 0;
        for (nth, &size) in sizes.iter().rev().take_while(|&&size| size < below).enumerate() {
            if size <= newer.saturating_mul(ratio) {
                count = nth + 1;
            }
            newer += size;
        }
        if count >= fewest { count } else { 0 }
    }
}

/// How many of the newest `runs` one merge into `period` can take, with `memory` for their segments.
pub(super) fn runs_that_fit(runs: &[Run], period: Period, memory: u64) -> usize {
    let max_bytes = if period.width() == Width::Hour { u64::MAX } else { MAX_WIDE_RUN_BYTES };
    let (mut open, mut bytes) = (0, 0);
    let fits = |(nth, run): &(usize, &Run)| {
        open += run.segments.iter().map(|segment| segment.bytes).max().unwrap_or(0);
        bytes += run.bytes();
        (*nth < 2 || open <= memory) && bytes <= max_bytes
    };
    runs.iter().rev().take(MAX_INPUTS).enumerate().take_while(fits).count()
}

/// Whether the runs within a day or a span are best kept narrower than it.
pub(super) fn stays_narrow(runs: &[Run], period: Period) -> bool {
    let (wide, narrow): (Vec<&Run>, Vec<&Run>) = runs.iter().partition(|run| run.period == period);
    let total = |runs: &[&Run], of: fn(&Run) -> u64| runs.iter().map(|run| of(run)).sum::<u64>();
    // The small runs of late readings say nothing of how often devices report.
    let mut largest = BTreeMap::<Period, &Run>::new();
    for &run in &narrow {
        let held = largest.entry(run.period).or_insert(run);
        if run.readings() > held.readings() {
            *held = run;
        }
    }
    let largest = Vec::from_iter(largest.into_values());
    let blocks = total(&largest, |run| run.segments.iter().map(|it| u64::from(it.blocks)).sum());
    let has_full_blocks = total(&largest, Run::readings) >= FULL_BLOCK_ROWS as u64 * blocks;
    (has_full_blocks || total(&narrow, Run::bytes) > MAX_WIDE_RUN_BYTES)
        && total(&narrow, Run::readings) > total(&wide, Run::readings)
}

/// Whether the five-minute summaries of some runs would take about as much room as they do.
pub(super) fn are_sparse(runs: &[Run]) -> bool {
    let segments = || runs.iter().flat_map(|run| &run.segments);
    let dense: u64 = segments().filter(|it| !it.is_sparse).map(|it| it.bytes).sum();
    8 * dense <= segments().map(|it| it.bytes).sum()
}

#[cfg(test)]
mod tests {
    use super::Effort;

    #[test]
    fn a_busy_replica_merges_only_many_runs_of_like_size() {
        assert_eq!(Effort::Busy.runs_to_merge(&[10; 7]), 0);
        assert_eq!(Effort::Busy.runs_to_merge(&[10; 8]), 8);
        assert_eq!(Effort::Busy.runs_to_merge(&[9000, 10, 10, 10, 10, 10, 10, 10, 10]), 8);
    }

    #[test]
    fn a_busy_replica_leaves_large_runs_until_they_are_very_many() {
        assert_eq!(Effort::Busy.runs_to_merge(&[1_000_000; 23]), 0);
        assert_eq!(Effort::Busy.runs_to_merge(&[1_000_000; 24]), 24);
        let after_two_merges = [&[47_000_000][..], &[1_000_000; 23]].concat();
        assert_eq!(Effort::Busy.runs_to_merge(&after_two_merges), 23);
        assert_eq!(Effort::Idle.runs_to_merge(&[1_000_000; 2]), 2);
    }

    #[test]
    fn a_few_late_readings_rewrite_a_large_hour_only_on_request() {
        assert_eq!(Effort::Idle.runs_to_merge(&[9000, 5000, 10]), 3);
        assert_eq!(Effort::Idle.runs_to_merge(&[9000, 3, 2]), 2);
        assert_eq!(Effort::Idle.runs_to_merge(&[9000, 5]), 0);
        assert_eq!(Effort::Full.runs_to_merge(&[9000, 5]), 2);
    }
}
