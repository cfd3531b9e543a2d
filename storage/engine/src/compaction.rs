//! Merges an hour's runs, so that reads find few blocks and no overlaps.

use std::time::Duration;

use fail::fail_point;
use rocksdb::WriteBatch;
use sonde_model::{Batch, BatchBuilder, DeviceSet, Projection, TimeRange};

use crate::codec::bytes::MAX_VALUES;
use crate::directory::Run;
use crate::erasure::{self, Erasure, spared};
use crate::error::Result;
use crate::keys::Space;
use crate::pieces::{Pieces, row_bytes, segment_rows};
use crate::replica::Replica;
use crate::scan::{Scan, Source};
use crate::staging::{self, Staging};
use crate::store::View;

/// An hour that has gained nothing for this long is probably complete.
const QUIET: Duration = Duration::from_secs(120);
/// A run of so many readings is read efficiently as it is, and its hour will be merged once quiet.
const LARGE_RUN: u64 = 500_000;

/// How much rewriting a compaction may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// Only enough to bound the number of runs, since writers need the processor.
    Busy,
    /// One run an hour, but a few late readings do not rewrite a large hour.
    Idle,
    /// One run an hour, with the freed space given back.
    Full,
}

impl Effort {
    /// How many of the newest runs to merge, given their sizes from oldest to newest.
    ///
    /// A run joins only if it is not much larger than the newer ones together, so a reading is
    /// rewritten a logarithmic number of times.
    fn runs_to_merge(self, sizes: &[u64]) -> usize {
        let (ratio, fewest, below) = match self {
            Self::Busy if sizes.len() < 24 => (2, 8, LARGE_RUN),
            Self::Busy if sizes.len() < 32 => (2, 8, u64::MAX),
            Self::Busy | Self::Idle => (32, 2, u64::MAX),
            Self::Full => (u64::MAX, 2, u64::MAX),
        };
        let (mut newer, mut count) = (0u64, 0);
        for (nth, &size) in sizes.iter().rev().take_while(|&&size| size < below).enumerate() {
            if size <= newer.saturating_mul(ratio) {
                count = nth + 1;
            }
            newer += size;
        }
        if count >= fewest { count } else { 0 }
    }
}

impl Replica {
    /// Merges runs until there is no more to do, or `should_stop`, which is asked often, says so.
    pub fn compact(&self, effort: Effort, should_stop: &dyn Fn() -> bool) -> Result<()> {
        let _alone = self.compacting.lock();
        let dropped = std::mem::take(&mut *self.unreclaimed.lock());
        for (collection, space) in dropped.iter().flat_map(|&id| Space::SEGMENT.map(|it| (id, it)))
        {
            self.store.reclaim_range(space.collection_bounds(collection))?;
        }
        self.apply_expiries(should_stop)?;
        let fragmented = self.fragmented.lock().clone();
        let mut has_merged = self.purge(should_stop)?;
        for (at @ (collection, hour), since) in fragmented {
            if should_stop() {
                break;
            }
            let effort = if since.elapsed() > QUIET { effort.max(Effort::Idle) } else { effort };
            let is_finished = loop {
                let view = self.store.view().uncached();
                let mut runs = Run::list(&view, collection, hour, hour)?;
                runs.retain(|run| !run.is_remnant);
                let sizes: Vec<u64> = runs.iter().map(|run| run.readings).collect();
                let wanted = effort.runs_to_merge(&sizes);
                let inputs = runs.split_off(
                    runs.len() - wanted.min(runs_that_fit(&runs, self.store.merge_bytes)),
                );
                let is_merged = self.merge(&view, &inputs, false, should_stop)?;
                has_merged |= is_merged;
                if !is_merged || inputs.len() == wanted {
                    let is_one_run = sizes.len() <= 1 || (is_merged && runs.is_empty());
                    let cannot_merge = !is_merged && !inputs.is_empty() && !should_stop();
                    break is_one_run || cannot_merge;
                }
            };
            let mut fragmented = self.fragmented.lock();
            if is_finished && fragmented.get(&at) == Some(&since) {
                fragmented.remove(&at);
            }
        }
        match effort {
            Effort::Full => {
                self.prune_rosters(should_stop)?;
                self.store.reclaim()
            }
            _ if has_merged => self.store.sync(),
            _ => Ok(()),
        }
    }

    /// Replaces raw runs of consecutive ages with one. Returns whether it got that far.
    pub(crate) fn merge(
        &self,
        view: &View,
        inputs: &[Run],
        is_expired: bool,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<bool> {
        let Some(newest) = inputs.last() else { return Ok(false) };
        let mut staging = Staging::new(&self.store, &self.run_ids)?;
        let mut run = staging.begin(newest.key.collection, newest.key.hour, newest.rule);
        (run.age, run.is_remnant) = (newest.age, is_expired);

        let erasures = Erasure::list(view, newest.key.collection)?;
        let visible =
            |run: &Run| spared(DeviceSet::all(), run.key.hour, erasure::over(&erasures, run));
        let sources =
            inputs.iter().map(|run| Source::stored(view, visible(run), run.clone())).collect();
        let devices = DeviceSet::all();
        let mut scan = Scan::new(sources, &devices, TimeRange::ALL, Projection::All)?;
        let mut pending = BatchBuilder::default();
        while let Some(window) = scan.next_merged()? {
            if should_stop() || !(is_expired || fits_a_segment(&window)) {
                return staging::discard(&self.store, run.key).map(|()| false);
            }
            pending.append(&window);
            if pending.batch().len() > segment_rows(row_bytes(pending.batch())) {
                pending = write_segments(pending, 1, &mut staging, &mut run)?;
            }
        }
        write_segments(pending, 0, &mut staging, &mut run)?;
        run.overwrites = scan.overwrites() + inputs.iter().map(|run| run.overwrites).sum::<u64>();

        let mut commit = WriteBatch::default();
        inputs.iter().for_each(|input| input.delete(&mut commit));
        staging.finish(std::slice::from_ref(&run), &mut commit)?;
        if run.segments() == 0 {
            commit.delete(run.directory_key());
        }
        fail_point!("compaction-before-commit");
        match self.replace_runs(newest, commit)? {
            true => Ok(true),
            false => staging::discard(&self.store, run.key).map(|()| false),
        }
    }

    /// Changes the directory, unless `old` has gone from it: its collection has been dropped.
    pub(crate) fn replace_runs(&self, old: &Run, commit: WriteBatch) -> Result<bool> {
        let _heads = self.heads.write();
        if self.store.view().get(&old.directory_key())?.is_none() {
            return Ok(false);
        }
        self.store.write(commit).map(|()| true)
    }
}

/// How many of the newest runs one merge has memory for. It is at least two.
fn runs_that_fit(runs: &[Run], max_bytes: u64) -> usize {
    let largest = |run: &Run| (0..run.segments()).map(|at| run.size(at)).max().unwrap_or(0);
    let totals = runs.iter().rev().scan(0, |total, run| {
        *total += largest(run);
        Some(*total)
    });
    totals.take_while(|&total| total <= max_bytes).count().max(2)
}

/// Whether segments can be made of a window. Readings that share a device and time are never
/// divided, so a device whose clock is stuck could otherwise make one that is too large to decode.
fn fits_a_segment(window: &Batch) -> bool {
    let words = window.heap_bytes() / 8;
    let has_large_tie = || {
        let most = window.len() * (MAX_VALUES / 2) / words;
        (0..window.len()).step_by(most / 2 + 1).any(|row| window.tie(row).len() > most / 2)
    };
    words <= MAX_VALUES / 2 || !has_large_tie()
}

/// Adds settled rows to a run, all but the last `keep` segments' worth, which it returns.
fn write_segments(
    pending: BatchBuilder,
    keep: usize,
    staging: &mut Staging,
    run: &mut Run,
) -> Result<BatchBuilder> {
    let (batch, mut rest) = (pending.into_batch(), BatchBuilder::default());
    let mut pieces =
        Pieces::new(&batch, &(0..batch.len() as u32).collect::<Vec<_>>(), row_bytes(&batch));
    while let Some(rows) = pieces.next_rows() {
        let piece = batch.take(rows, &Projection::All);
        if pieces.remaining() < keep {
            rest.append(&piece);
        } else {
            staging.add(run, &piece)?;
        }
    }
    Ok(rest)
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
