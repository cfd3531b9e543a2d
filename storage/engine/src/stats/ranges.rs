//! Keeps each range's totals up to date, at a cost in the number of periods that have changed.

use std::collections::{BTreeMap, BTreeSet};

use sonde_model::{Hour, KeyRange, Period, Region, TimeRange};

use super::period::{Merged, PeriodCounter, RunStats, StatsRequest};
use super::{Accuracy, DataStats, RangeStats, guess_bytes_per_reading, measure_bytes_per_reading};
use crate::directory::{RangeTombstone, Run, Visibility};
use crate::error::Result;
use crate::read::Snapshot;

/// For one call. Each takes a few milliseconds, and its result is cached.
const MAX_TRIAL_ENCODINGS: u32 = 64;

/// What has happened to a collection's stored readings since the last count's snapshot.
#[derive(Default)]
pub(crate) struct ReadingChanges {
    /// The periods whose runs have changed.
    pub periods: BTreeSet<Period>,
    pub has_deletes: bool,
}

/// One collection's counts. Each reading is in one of the disjoint periods of `counted` and `stale`.
#[derive(Default)]
pub(crate) struct RangeStatsCache {
    ranges: Vec<KeyRange>,
    /// For each range, the sum over `counted`.
    totals: Vec<Sums>,
    counted: BTreeMap<Period, PeriodStats>,
    /// Periods to count again, each with what can be reused of its last count.
    stale: BTreeMap<Period, PeriodStats>,
    /// The counted periods that may have duplicates, and have not been scanned for them.
    unmerged: BTreeSet<Period>,
}

#[derive(Default)]
struct PeriodStats {
    runs: Vec<RunStats>,
    /// Each range's readings in the heads. Empty if the heads have nothing of the period.
    buffered: Vec<u64>,
    merged: Option<Merged>,
}

/// One range's counts, for one period or for all.
#[derive(Clone, Copy, Default)]
struct Sums {
    stored: u64,
    bytes: u64,
    steady_bytes: u64,
    buffered: u64,
    /// The overwrites that flushes and compactions have recorded.
    overwrites: u64,
    /// What scans have found besides: readings that count twice above, and more overwrites.
    duplicates: u64,
    merge_overwrites: u64,
}

impl Sums {
    fn combine(&mut self, other: Self, operator: fn(u64, u64) -> u64) {
        self.stored = operator(self.stored, other.stored);
        self.bytes = operator(self.bytes, other.bytes);
        self.steady_bytes = operator(self.steady_bytes, other.steady_bytes);
        self.buffered = operator(self.buffered, other.buffered);
        self.overwrites = operator(self.overwrites, other.overwrites);
        self.duplicates = operator(self.duplicates, other.duplicates);
        self.merge_overwrites = operator(self.merge_overwrites, other.merge_overwrites);
    }

    /// `usual_bytes` is the size of a reading, for a range that has too few stored to measure.
    fn report(&self, accuracy: Accuracy, usual_bytes: f64) -> RangeStats {
        let bytes_each = measure_bytes_per_reading(self.stored, self.steady_bytes, self.buffered);
        let buffered_bytes =
            (self.buffered as f64 * bytes_each.unwrap_or(usual_bytes)).ceil() as u64;
        let if_exact = |count| if accuracy == Accuracy::Exact { count } else { 0 };
        let totals = DataStats {
            readings: self.stored + self.buffered - if_exact(self.duplicates),
            bytes: self.bytes + buffered_bytes,
            overwrites: self.overwrites + if_exact(self.merge_overwrites),
            ..DataStats::default()
        };
        RangeStats { totals, steady_bytes: self.steady_bytes + buffered_bytes }
    }
}

impl PeriodStats {
    fn sums(&self, range: usize) -> Sums {
        let sizes = || self.runs.iter().map(|run| run.size(range));
        let stored: u64 = sizes().map(|(readings, _)| readings).sum();
        let buffered = self.buffered.get(range).copied().unwrap_or(0);
        let distinct = self.merged.as_ref().map_or(u64::MAX, |merged| merged.readings[range]);
        // The largest run is packed best, so it predicts the size of the compacted period.
        let (most, their_bytes) = sizes().max().unwrap_or_default();
        // Overwrites are not recorded by range, so the first range is given all.
        let if_first = |count| if range == 0 { count } else { 0 };
        Sums {
            stored,
            bytes: sizes().map(|(_, bytes)| bytes).sum(),
            steady_bytes: (stored as f64 * their_bytes as f64 / most.max(1) as f64).round() as u64,
            buffered,
            overwrites: if_first(self.runs.iter().map(|run| run.overwrites).sum()),
            duplicates: (stored + buffered).saturating_sub(distinct),
            merge_overwrites: if_first(self.merged.as_ref().map_or(0, |it| it.overwrites)),
        }
    }

    fn needs_merge(&self) -> bool {
        self.merged.is_none() && (self.runs.len() > 1 || !self.buffered.is_empty())
    }
}

impl RangeStatsCache {
    /// The stats of some sorted, disjoint ranges. After an error, the cache must not be used again.
    pub fn update(
        &mut self,
        snapshot: Snapshot,
        counted: StatsRequest,
        changes: ReadingChanges,
        accuracy: Accuracy,
    ) -> Result<Vec<RangeStats>> {
        let StatsRequest { collection, key, ranges, .. } = counted;
        let tombstones = RangeTombstone::list(&snapshot.view, collection)?;
        let mut changed = changes.periods;
        if changes.has_deletes {
            // A tombstone that is in neither place has been applied, which changed its periods' runs.
            let buffered = snapshot.writes(collection).flat_map(|writes| &writes.tombstone);
            let regions = Vec::from_iter(buffered.chain(tombstones.iter().map(|it| &it.region)));
            let is_covered = |period: &&Period| {
                let left = Visibility::new(period.hours(), None, regions.iter().copied());
                left.during(period.time()).iter().any(|it| !it.1.is_all())
            };
            changed.extend(self.counted.keys().filter(is_covered));
        }
        if self.ranges != ranges {
            self.set_ranges(ranges);
            changed.extend(snapshot.periods(collection, TimeRange::ALL)?);
        }
        for period in changed {
            self.mark_stale(&snapshot, counted, period)?;
        }

        let snapshot = snapshot.within(Region::new(key, ranges.to_vec()));
        let guessed_bytes = guess_bytes_per_reading(&snapshot, collection);
        let mut counter =
            PeriodCounter { snapshot, counted, tombstones, trial_encodings: MAX_TRIAL_ENCODINGS };
        self.count_heads(&counter);
        match accuracy {
            Accuracy::Estimate => counter.snapshot.release_buffers(),
            Accuracy::Exact => {
                for period in self.unmerged.clone() {
                    self.invalidate(period);
                }
            }
        }
        while let Some((period, stats)) = self.stale.pop_first() {
            self.recount(&mut counter, period, stats, accuracy)?;
        }

        let mut all = Sums::default();
        self.totals.iter().for_each(|&sums| all.combine(sums, u64::wrapping_add));
        let usual_bytes = measure_bytes_per_reading(all.stored, all.bytes, all.buffered);
        let report = |sums: &Sums| sums.report(accuracy, usual_bytes.unwrap_or(guessed_bytes));
        Ok(self.totals.iter().map(report).collect())
    }

    /// The counted or stale period that holds `period`, if there is one.
    fn holder_of(&self, period: Period) -> Option<Period> {
        period.outward().find(|it| self.counted.contains_key(it) || self.stale.contains_key(it))
    }

    /// Replaces what is known around a changed period with stale periods that fit its runs now.
    fn mark_stale(
        &mut self,
        snapshot: &Snapshot,
        counted: StatsRequest,
        changed: Period,
    ) -> Result<()> {
        let around = self.holder_of(changed).unwrap_or(changed);
        let mut periods = snapshot.periods(counted.collection, around.time())?;
        // A wider run over it is either counted in parts, or among the changes itself.
        periods.iter_mut().filter(|it| it.contains(around)).for_each(|it| *it = around);
        let within = around..=Period::from(around.last());
        let mut known = Vec::from_iter(self.counted.range(within.clone()).map(|it| *it.0));
        known.extend(self.stale.range(within).map(|it| *it.0));
        for period in known {
            self.invalidate(period).merged = None;
            if !periods.contains(&period) {
                self.stale.remove(&period);
            }
        }
        for period in periods {
            self.invalidate(period);
        }
        Ok(())
    }

    /// Makes stale the periods whose readings in the heads have changed, and gives them their counts.
    fn count_heads(&mut self, counter: &PeriodCounter) {
        self.stale.values_mut().for_each(|stats| stats.buffered.clear());
        let mut all = BTreeMap::new();
        for hour in counter.snapshot.head_hours(counter.counted.collection, Hour::ALL) {
            let period = self.holder_of(hour.into()).unwrap_or(hour.into());
            counter.count_buffered(
                hour,
                all.entry(period).or_insert_with(|| vec![0; self.ranges.len()]),
            );
        }
        for (period, buffered) in all {
            // A head only grows, so the same counts mean the same readings.
            if self.counted.get(&period).is_none_or(|stats| stats.buffered != buffered) {
                let stats = self.invalidate(period);
                stats.buffered = buffered;
                stats.merged = None;
            }
        }
    }

    /// Makes every period stale, but keeps the runs' sizes for the ranges that have not changed.
    fn set_ranges(&mut self, ranges: &[KeyRange]) {
        let old = Vec::from_iter(ranges.iter().map(|new| self.ranges.binary_search(new).ok()));
        let mut stale = std::mem::take(&mut self.counted);
        for stats in stale.values_mut() {
            stats.merged = None;
            for run in &mut stats.runs {
                run.sizes = old.iter().map(|&at| *run.sizes.get(at?)?).collect();
            }
        }
        let totals = vec![Sums::default(); ranges.len()];
        *self = Self { ranges: ranges.to_vec(), totals, stale, ..Self::default() };
    }

    /// Takes a period out of the totals.
    fn invalidate(&mut self, period: Period) -> &mut PeriodStats {
        if let Some(stats) = self.counted.remove(&period) {
            self.change_totals(&stats, u64::wrapping_sub);
            self.unmerged.remove(&period);
            self.stale.insert(period, stats);
        }
        self.stale.entry(period).or_default()
    }

    fn recount(
        &mut self,
        counter: &mut PeriodCounter,
        period: Period,
        mut stats: PeriodStats,
        accuracy: Accuracy,
    ) -> Result<()> {
        let runs = Run::list(&counter.snapshot.view, counter.counted.collection, period.hours())?;
        if runs.is_empty() && stats.buffered.is_empty() {
            return Ok(());
        }
        let counts = runs.iter().map(|run| counter.count_run(run, period, &stats.runs));
        stats.runs = counts.collect::<Result<_>>()?;
        if stats.needs_merge() && accuracy == Accuracy::Exact {
            stats.merged = Some(counter.count_distinct(period)?);
        }
        self.unmerged.extend(stats.needs_merge().then_some(period));
        self.change_totals(&stats, u64::wrapping_add);
        self.counted.insert(period, stats);
        Ok(())
    }

    fn change_totals(&mut self, stats: &PeriodStats, operator: fn(u64, u64) -> u64) {
        for (range, total) in self.totals.iter_mut().enumerate() {
            total.combine(stats.sums(range), operator);
        }
    }
}
