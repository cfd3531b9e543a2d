//! Merges runs, so that reads find few, large blocks and no overlaps. `policy` says which.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use rocksdb::WriteBatch;
use sonde_model::{CollectionId, Hour, Period, Width};

use super::damage::LostSegment;
use super::merge::Output;
use super::policy::{self, Effort};
use super::{Replica, expiry};
use crate::directory::Run;
use crate::error::Result;
use crate::store::keys::Table;
use crate::store::{Store, View};

/// A period that has gained no run for this long is probably complete.
const COMPLETE_AFTER: Duration = Duration::from_secs(120);
/// One call starts no more merges after so many readings, so that a long backlog of old periods does
/// not keep the newest from being merged.
const READINGS_PER_CALL: u64 = 32_000_000;

/// The time at which a compaction runs.
#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    /// The wall clock's hour. A day or a span is not widened before it has ended.
    pub hour: Hour,
}

impl Replica {
    /// Applies expiry and tombstones, and merges runs, until `should_stop`, which is asked often,
    /// says so. Returns whether it has left work for another call.
    pub fn compact(
        &self,
        effort: Effort,
        now: Now,
        should_stop: &dyn Fn() -> bool,
    ) -> Result<bool> {
        let _alone = self.compacting.lock();
        self.drop_rewritten_segments()?;
        let compaction = Compaction {
            lost: LostSegment::list(&self.store.view())?,
            replica: self,
            store: &self.store,
            effort,
            should_stop,
            has_committed: Cell::new(false),
            has_split: Cell::new(false),
            readings_merged: Cell::new(0),
            emptied: RefCell::new(
                self.unreclaimed.lock().drain(..).map(|it| (it, Hour::ALL)).collect(),
            ),
        };
        compaction.apply_expiries()?;
        compaction.apply_tombstones()?;
        if effort == Effort::Full {
            self.backlog.add_stored(&self.store)?;
        }
        let mut has_more = compaction.merge_backlog(now)?;
        while !has_more && compaction.has_split.take() {
            has_more = compaction.merge_backlog(now)?;
        }
        if effort == Effort::Full {
            compaction.prune_device_indexes()?;
            return self.store.reclaim(None).map(|()| false);
        }
        compaction.reclaim_emptied()?;
        if compaction.has_committed.get() {
            self.store.sync()?;
        }
        Ok(has_more)
    }
}

/// One call of [`Replica::compact`]. Only it changes or deletes runs, while flushes may add more.
pub(super) struct Compaction<'a> {
    pub replica: &'a Replica,
    pub store: &'a Store,
    pub effort: Effort,
    /// The runs of these stay as they are, and so do their collections' tombstones and expired hours.
    lost: Vec<LostSegment>,
    pub should_stop: &'a dyn Fn() -> bool,
    pub has_committed: Cell<bool>,
    /// Whether a split has added periods to the backlog.
    has_split: Cell<bool>,
    pub readings_merged: Cell<u64>,
    /// Ranges of hours with deleted segments, for [`Self::reclaim_emptied`].
    pub emptied: RefCell<Vec<(CollectionId, (Hour, Hour))>>,
}

impl Compaction<'_> {
    pub fn is_damaged(&self, collection: CollectionId) -> bool {
        self.lost.iter().any(|lost| lost.run.key.collection == collection)
    }

    /// Returns whether it left any of the backlog untried.
    fn merge_backlog(&self, now: Now) -> Result<bool> {
        for (collection, period, seen) in self.replica.backlog.list(now.instant) {
            let has_done_enough = self.readings_merged.get() >= READINGS_PER_CALL;
            if (self.should_stop)() || (has_done_enough && self.effort < Effort::Full) {
                return Ok(true);
            }
            let is_open = period.width() > Width::Hour && period.last() >= now.hour;
            let effort = match self.effort {
                Effort::Full => Effort::Full,
                _ if is_open => Effort::Busy,
                _ if now.instant - seen > COMPLETE_AFTER => Effort::Idle,
                given => given,
            };
            if self.merge_period(collection, period, effort)? {
                self.replica.backlog.remove(collection, period, seen);
            }
        }
        Ok(false)
    }

    /// Returns whether the period needs no more merging until it gains another run. That is also so
    /// if a merge gives up unasked, since its collection is gone or a tie is too large for a segment.
    fn merge_period(
        &self,
        collection: CollectionId,
        period: Period,
        effort: Effort,
    ) -> Result<bool> {
        let is_hour = period.width() == Width::Hour;
        let lost = self.lost.iter().filter(|it| it.overlaps(collection, period));
        let salvaged_at = lost.map(|it| it.salvaged_at).max();
        if effort == Effort::Busy && !is_hour {
            let first = (period.first(), period.first());
            if !Run::periods(&self.store.view(), collection, first)?.contains(&period) {
                return Ok(false);
            }
        }
        let mut is_widening = false;
        while !(self.should_stop)() {
            let view = self.store.view().uncached();
            let (mut runs, has_expired) = mergeable_runs(&view, collection, period)?;
            runs.retain(|run| salvaged_at.is_none_or(|it| run.sequence > it));
            // Once begun, widening goes on. What it has yet to take may look dense by itself.
            if !is_hour && !is_widening && self.stays_narrow(&view, &runs, period, has_expired)? {
                let wide = runs.iter().find(|run| run.period == period);
                let Some(wide) = wide else {
                    return self.rewrite_format_2(&view, &runs, effort);
                };
                if !self.split(&view, wide)? {
                    return Ok(!(self.should_stop)());
                }
                period.parts().for_each(|part| self.replica.backlog.add(collection, part));
                self.has_split.set(true);
                continue;
            }
            is_widening |= runs.iter().all(|run| run.period != period) && effort > Effort::Busy;
            let wanted = match is_widening {
                true => runs.len(),
                false => effort.runs_to_merge(&Vec::from_iter(runs.iter().map(Run::readings))),
            };
            let count = wanted.min(policy::runs_that_fit(&runs, period, self.store.merge_bytes));
            if count < 2 && period.width() == Width::Span {
                return self.rewrite_format_2(&view, &runs, effort);
            } else if count < 2 {
                return Ok(effort > Effort::Busy || (is_hour && runs.len() < 2));
            } else if !self.merge(
                &view,
                &runs[runs.len() - count..],
                Output::Raw(period.width()),
            )? {
                return Ok(!(self.should_stop)());
            }
        }
        Ok(false)
    }

    /// As [`policy::stays_narrow`], and also if expiry would only split a wide run again.
    fn stays_narrow(
        &self,
        view: &View,
        runs: &[Run],
        period: Period,
        has_expired: bool,
    ) -> Result<bool> {
        let Some(collection) = runs.first().map(|run| run.key.collection) else { return Ok(false) };
        let is_expiring = period.first() < expiry::stored(view, collection)?.raw;
        let has_wide = runs.iter().any(|run| run.period == period);
        if is_expiring && !has_wide && (has_expired || !policy::are_sparse(runs)) {
            return Ok(true);
        }
        // Format 2 did not count blocks, so a run's first segment stands for the rest.
        let mut runs = runs.to_vec();
        for run in runs.iter_mut().filter(|run| run.is_format_2) {
            let index = run.open_segment(view, 0)?.index;
            let block_rows = (index.extents.total() / index.len().max(1)).max(1) as u32;
            run.segments.iter_mut().for_each(|it| it.blocks = it.readings.div_ceil(block_rows));
        }
        Ok(policy::stays_narrow(&runs, period))
    }

    /// Rewrites the runs of format 2 among `runs`, which gives them format 3's summaries. Returns
    /// whether their period is then settled.
    fn rewrite_format_2(&self, view: &View, runs: &[Run], effort: Effort) -> Result<bool> {
        if effort == Effort::Busy {
            return Ok(false);
        }
        for run in runs.iter().filter(|run| run.is_format_2) {
            if self.merge(view, std::slice::from_ref(run), Output::Raw(Width::Hour))? {
                self.emptied.borrow_mut().push((run.key.collection, run.period.hours()));
            }
        }
        Ok(!(self.should_stop)())
    }

    /// Replaces a span's run with one for each day, or a day's with one for each hour.
    pub fn split(&self, view: &View, run: &Run) -> Result<bool> {
        self.merge(view, std::slice::from_ref(run), Output::Raw(run.period.part_width()))
    }

    /// Commits a change to `period`, which holds `old`. Returns false, and does not, if that run has
    /// gone from the directory: its collection has been dropped.
    pub fn commit(&self, old: &Run, period: Period, commit: WriteBatch) -> Result<bool> {
        let mut heads = self.replica.heads.write();
        if self.store.view().get(&old.directory_key())?.is_none() {
            return Ok(false);
        }
        heads.changes(old.key.collection).periods.insert(period);
        self.has_committed.set(true);
        self.store.write(commit).map(|()| true)
    }

    /// Has RocksDB free the space of deleted segments. It would seldom get to their files by
    /// itself, since nothing new lands on them.
    pub fn reclaim_emptied(&self) -> Result<()> {
        let mut emptied = self.emptied.take();
        emptied.sort_unstable();
        // Ranges that lie close together are mostly in the same files.
        emptied.dedup_by(|(id, next), (kept_id, kept)| {
            let joins = id == kept_id && next.0.0 <= kept.1.0.saturating_add(24);
            kept.1 = if joins { kept.1.max(next.1) } else { kept.1 };
            joins
        });
        for (collection, hours) in emptied {
            let reclaim =
                |table: Table| self.store.reclaim(Some(table.hour_bounds(collection, hours)));
            Table::SEGMENT.into_iter().try_for_each(reclaim)?;
        }
        Ok(())
    }
}

/// The raw runs within a period that may be merged with each other, oldest first, and whether the
/// period has expired runs too. A merged run takes its newest input's sequence, so no input may be
/// older than a wider run over the period.
fn mergeable_runs(
    view: &View,
    collection: CollectionId,
    period: Period,
) -> Result<(Vec<Run>, bool)> {
    let mut runs = Run::list(view, collection, period.hours())?;
    let has_expired = runs.iter().any(|run| run.is_expired);
    let wider = runs.iter().filter(|run| !period.contains(run.period));
    let newest_wider = wider.map(|run| run.sequence).max().unwrap_or(0);
    runs.retain(|run| {
        !run.is_expired && period.contains(run.period) && run.sequence >= newest_wider
    });
    Ok((runs, has_expired))
}
