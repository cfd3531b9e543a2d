//! Merges an hour's runs, so that reads find few blocks and no overlaps.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fail::fail_point;
use rocksdb::WriteBatch;
use sonde_model::{Batch, BatchBuilder, CollectionId, DeviceSet, Hour, Projection, TimeRange};

use super::Replica;
use crate::codec::bytes::MAX_VALUES;
use crate::directory::{RangeTombstone, Run, RunWriter};
use crate::error::Result;
use crate::read::{Scan, Source};
use crate::segment::{SegmentSplitter, max_segment_rows, row_bytes};
use crate::store::keys::{RunKey, Table};
use crate::store::{Store, View};

/// An hour that has gained no run for this long is probably complete.
const COMPLETE_AFTER: Duration = Duration::from_secs(120);
/// A run of so many readings is read efficiently as it is, so it can wait for its hour to end.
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

impl Replica {
    /// Applies expiry and tombstones, and merges runs, until there is no more to do or
    /// `should_stop`, which is asked often, says so.
    pub fn compact(
        &self,
        effort: Effort,
        now: Instant,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<()> {
        let _alone = self.compacting.lock();
        let has_committed = Cell::new(false);
        let compaction =
            Compaction { replica: self, store: &self.store, should_stop, has_committed };
        let dropped = std::mem::take(&mut *self.unreclaimed.lock());
        for collection in dropped {
            compaction.reclaim_hours(collection, Hour::ALL)?;
        }
        compaction.apply_expiries()?;
        compaction.apply_tombstones()?;
        if effort == Effort::Full {
            let hours = find_fragmented_hours(&self.store)?;
            self.fragmented.lock().extend(hours);
        }
        compaction.merge_fragmented_hours(effort, now)?;
        if effort == Effort::Full {
            compaction.prune_device_indexes()?;
            self.store.reclaim(None)?;
        } else if compaction.has_committed.get() {
            self.store.sync()?;
        }
        Ok(())
    }
}

/// The hours that have several runs, from the keys of the whole directory.
pub(super) fn find_fragmented_hours(
    store: &Store,
) -> Result<BTreeMap<(CollectionId, Hour), Option<Instant>>> {
    let hour_of = |key: &[u8]| RunKey::decode(key).map(|run| (run.collection, run.hour));
    let hours = store.view().range(Table::Directory.bounds()).map_keys(hour_of)?;
    Ok(hours.array_windows().filter(|[a, b]| a == b).map(|[hour, _]| (*hour, None)).collect())
}

/// One call of [`Replica::compact`]. Only it changes or deletes runs, while flushes may add more.
pub(super) struct Compaction<'a> {
    pub replica: &'a Replica,
    pub store: &'a Store,
    pub should_stop: &'a dyn Fn() -> bool,
    pub has_committed: Cell<bool>,
}

impl Compaction<'_> {
    fn merge_fragmented_hours(&self, effort: Effort, now: Instant) -> Result<()> {
        let fragmented = &self.replica.fragmented;
        let hours = Vec::from_iter(
            fragmented.lock().iter_mut().map(|(&at, seen)| (at, *seen.get_or_insert(now))),
        );
        for (at, seen) in hours.into_iter().take_while(|_| !(self.should_stop)()) {
            let is_complete = now - seen > COMPLETE_AFTER;
            if self.merge_hour(at, if is_complete { effort.max(Effort::Idle) } else { effort })? {
                let mut fragmented = fragmented.lock();
                // A flush that has added a run meanwhile has also reset the time.
                if fragmented.get(&at) == Some(&Some(seen)) {
                    fragmented.remove(&at);
                }
            }
        }
        Ok(())
    }

    /// Returns whether the hour needs no more merging until it gains another run.
    fn merge_hour(&self, (collection, hour): (CollectionId, Hour), effort: Effort) -> Result<bool> {
        loop {
            let view = self.store.view().uncached();
            let mut runs = Run::list(&view, collection, (hour, hour))?;
            runs.retain(|run| !run.is_expired);
            let wanted = effort.runs_to_merge(&Vec::from_iter(runs.iter().map(Run::readings)));
            let fitting = runs_that_fit(&runs, self.store.merge_bytes);
            let inputs = &runs[runs.len() - wanted.min(fitting)..];
            if wanted > 0 && !self.merge(&view, inputs, false)? {
                return Ok(!(self.should_stop)());
            } else if inputs.len() == wanted {
                return Ok(effort > Effort::Busy || runs.len() <= wanted.max(1));
            }
        }
    }

    /// Replaces an hour's consecutive raw runs with one, which has summary segments if
    /// `is_expired`. Returns whether it got that far.
    pub fn merge(&self, view: &View, inputs: &[Run], is_expired: bool) -> Result<bool> {
        let Some(newest) = inputs.last() else { return Ok(false) };
        let key = RunKey { number: self.store.take_run_id()?, ..newest.key };
        let mut output = Run::new(key, newest.rule);
        output.sequence = newest.sequence;
        output.is_expired = is_expired;
        let mut writer = RunWriter::new(self.store, output);
        let abandon = || RunWriter::discard(self.store, key).map(|()| false);

        let tombstones = RangeTombstone::list(view, key.collection)?;
        let source = |run: &Run| {
            let visible = RangeTombstone::apply(&tombstones, run, DeviceSet::all());
            Source::stored(view, visible, run.clone())
        };
        let all = DeviceSet::all();
        let sources = inputs.iter().map(source).collect();
        let mut scan = Scan::new(sources, &all, TimeRange::ALL, Projection::All)?;
        let mut pending = BatchBuilder::default();
        while let Some(window) = scan.next_merged()? {
            if (self.should_stop)() || !(is_expired || fits_a_segment(&window)) {
                return abandon();
            }
            pending.append(&window);
            if pending.batch().len() > max_segment_rows(row_bytes(pending.batch())) {
                pending = write_segments(pending, 1, &mut writer)?;
            }
        }
        write_segments(pending, 0, &mut writer)?;
        writer.run.overwrites =
            scan.overwrites + inputs.iter().map(|run| run.overwrites).sum::<u64>();

        let mut commit = WriteBatch::default();
        inputs.iter().for_each(|input| input.delete(&mut commit));
        writer.finish(&mut commit)?;
        fail_point!("compaction-before-commit");
        if self.commit(newest, commit)? { Ok(true) } else { abandon() }
    }

    /// Commits a change to the hour of `old`. Returns false, and does not, if that run has gone
    /// from the directory: its collection has been dropped.
    pub fn commit(&self, old: &Run, commit: WriteBatch) -> Result<bool> {
        let mut heads = self.replica.heads.write();
        if self.store.view().get(&old.directory_key())?.is_none() {
            return Ok(false);
        }
        heads.changes(old.key.collection).hours.insert(old.key.hour);
        self.has_committed.set(true);
        self.store.write(commit).map(|()| true)
    }

    /// Has RocksDB free the space of deleted segments. It would seldom get to their files by
    /// itself, since nothing new lands on them.
    pub fn reclaim_hours(&self, collection: CollectionId, hours: (Hour, Hour)) -> Result<()> {
        let reclaim = |table: Table| self.store.reclaim(Some(table.hour_bounds(collection, hours)));
        Table::SEGMENT.into_iter().try_for_each(reclaim)
    }
}

/// How many of the newest runs one merge has memory for. It is at least two.
fn runs_that_fit(runs: &[Run], max_bytes: u64) -> usize {
    let totals = runs.iter().rev().scan(0, |total, run| {
        *total += run.segments.iter().map(|segment| segment.bytes).max().unwrap_or(0);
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

/// Writes sorted rows as segments, but for the last `keep` segments' worth, which it returns.
fn write_segments(rows: BatchBuilder, keep: usize, writer: &mut RunWriter) -> Result<BatchBuilder> {
    let batch = rows.into_batch();
    let mut splitter = SegmentSplitter::new(&batch, &batch.all_rows(), row_bytes(&batch));
    let mut rest = BatchBuilder::default();
    while let Some(rows) = splitter.advance() {
        let segment = batch.take(rows, &Projection::All);
        if splitter.remaining() < keep {
            rest.append(&segment);
        } else {
            writer.add(&segment)?;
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
