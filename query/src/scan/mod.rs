//! Reads one shard's readings by the cheapest route that is exact.
//!
//! A [`Scan`] tries three sources for each block, and passes on only what a source cannot decide:
//!
//! 1. The block's hourly summary may show that no reading matches, or may answer for them all.
//! 2. Each of its 5-minute summaries gets the same chance.
//! 3. The rest is decoded, then filtered and accumulated a column at a time. A value that columns
//!    cannot express, such as one inside an array, goes to the row-wise evaluator.
//!
//! Take a device's average from 10:00 until 11:12. The hourly summary answers for 10:00 to 11:00,
//! two 5-minute summaries answer until 11:10, and only the last two minutes use raw readings.
//!
//! | Entry point | Gives |
//! |---|---|
//! | [`Scan::group`] in `aggregate/` | The groups of a leading `$group` |
//! | [`Scan::rows`] and [`Scan::top`] in `rows` | Documents, or the first k in some order |
//! | [`Scan::summary_rows`] in `summary_rows/` | Summaries as documents |
//! | [`documents()`] | A plain collection's documents, which have no summaries |
//!
//! | Evaluates | On summaries (`summary_view`) | On decoded columns |
//! |---|---|---|
//! | A filter | `prune` | `mask` |
//! | An expression | `bounds` | `vector` |
//!
//! `layout` finds a field's columns, `parallel` spreads a long scan over threads, and `stats`
//! counts what was read.

mod aggregate;
mod bounds;
mod documents;
mod layout;
mod mask;
mod parallel;
mod prune;
mod rows;
mod stats;
mod summary_rows;
mod summary_view;
mod vector;

use itertools::Itertools;
use sonde_engine::{Blocks, Snapshot};
use sonde_model::{CollectionId, DeviceSet, HOUR_NANOS, Hour, Projection, Span, TimeRange};

pub use documents::documents;
pub use stats::{Counter, QueryStats, StatsDelta};
pub use summary_rows::merge_partial_summaries;

use crate::error::Result;
use crate::filter::Filter;
use crate::plan::{self, ScanSpec};
use crate::stage::StageContext;
use layout::{KeyEncoder, Paths};
use summary_view::{BlockSlice, BlockSummaries, SummaryView};
use vector::Columns;

/// Trying this many hours costs less than asking the device index which of them to try.
const FEW_HOURS: usize = 4;

pub struct Scan<'a> {
    snapshot: &'a Snapshot<'a>,
    collection: CollectionId,
    readings: &'a ScanSpec,
    host: &'a dyn StageContext,
    stats: &'a QueryStats,
    /// How many threads a long scan may use.
    threads: usize,
    keys: KeyEncoder<'a>,
    paths: Paths<'a>,
    /// The columns that the pipeline names, which are all that is read of a summary.
    named: Projection,
    /// The columns to decode. They are more than `named` if whole documents are needed.
    projection: Projection,
}

/// Decoded readings, and the rows of them that pass the filter.
struct Matches<'a> {
    columns: Columns<'a>,
    rows: Vec<u32>,
}

impl<'a> Scan<'a> {
    pub fn new(
        snapshot: &'a Snapshot<'a>,
        collection: CollectionId,
        readings: &'a ScanSpec,
        host: &'a dyn StageContext,
        stats: &'a QueryStats,
        threads: usize,
    ) -> Self {
        let keys = KeyEncoder::new(readings);
        let paths = Paths::new(readings);
        let (named, projection) = (readings.fields.named(), readings.fields.projection());
        Self {
            snapshot,
            collection,
            readings,
            host,
            stats,
            threads,
            keys,
            paths,
            named,
            projection,
        }
    }

    fn filter(&self) -> &'a Filter {
        &self.readings.filter
    }

    fn time_field(&self) -> &'a str {
        &self.readings.spec.time_field
    }

    /// The hours that hold readings and whose times the filter allows, ascending.
    fn stored_hours(&self) -> Result<Vec<Hour>> {
        let mut hours = self.snapshot.hours(self.collection, self.readings.time)?;
        let allowed = |hour| plan::times(self.filter(), self.time_field(), times_of(hour));
        hours.retain(|&hour| !allowed(hour).is_empty());
        Ok(hours)
    }

    /// The stored hours in which the selected devices may have readings, in order of rank.
    fn hours(&self) -> Result<Vec<Hour>> {
        let mut hours = self.stored_hours()?;
        if hours.len() > FEW_HOURS && !self.readings.devices.is_all() {
            let index = self.snapshot.device_index(self.collection, &self.readings.devices)?;
            hours.retain(|hour| index.iter().any(|(_, from, to)| (from..=to).contains(hour)));
        }
        if self.readings.newest_first {
            hours.reverse();
        }
        Ok(hours)
    }

    /// The blocks of `devices` in `hours`, a segment or a part of the head at a time.
    fn blocks<'s>(
        &'s self,
        hours: Vec<Hour>,
        devices: &'s DeviceSet,
    ) -> impl Iterator<Item = Result<Blocks<'s>>> + Send {
        let Self { snapshot, collection, readings, host, projection, .. } = self;
        let scan_hour = move |hour| -> Result<_> {
            self.stats.add(Counter::Hours, 1);
            host.check()?;
            Ok(snapshot.scan(*collection, hour, devices, readings.time, projection)?)
        };
        hours.into_iter().map(scan_hour).flatten_ok().map(|blocks| host.check().and(Ok(blocks??)))
    }

    /// A whole slice for every block that touches the time range.
    fn slices(&self, blocks: &Blocks<'_>) -> Vec<BlockSlice> {
        let all =
            (0..blocks.len()).map(|at| BlockSlice { block: at as u32, time: blocks.time(at) });
        let mut slices: Vec<BlockSlice> = all.collect();
        slices.retain(|slice| slice.time.overlaps(self.readings.time));
        slices
    }

    fn entries<'e>(&'e self, blocks: &'e Blocks<'e>, span: Span) -> Result<BlockSummaries<'e>> {
        BlockSummaries::read(blocks, span, &self.named, &self.paths)
    }

    /// Reads the summaries of `slices`, and then does as [`Self::try_entries`].
    fn try_summaries(
        &self,
        blocks: &Blocks<'_>,
        span: Span,
        slices: &[BlockSlice],
        answer: impl FnMut(&SummaryView<'_>, bool) -> bool,
    ) -> Result<Vec<BlockSlice>> {
        if slices.is_empty() {
            return Ok(Vec::new());
        }
        Ok(self.try_entries(&self.entries(blocks, span)?, slices, answer))
    }

    /// Calls `answer` with each summary of `slices` that may have matches, and with whether all its
    /// readings match. Returns the slices for which `answer` gave false, which need a finer source.
    fn try_entries(
        &self,
        entries: &BlockSummaries<'_>,
        slices: &[BlockSlice],
        mut answer: impl FnMut(&SummaryView<'_>, bool) -> bool,
    ) -> Vec<BlockSlice> {
        let mut candidates = entries.within(slices, self.readings.time, self.stats);
        prune::by_thresholds(self.filter(), entries, &mut candidates);
        let mut unanswered = Vec::new();
        for (at, slice) in candidates {
            let entry = entries.get(at);
            let matches = prune::evaluate(self.filter(), &entry);
            let all_match = matches == Some(true) && self.readings.time.covers(slice.time);
            if matches != Some(false) && !answer(&entry, all_match) {
                unanswered.push(slice);
            }
        }
        unanswered
    }

    /// Decodes slices, which are in order of block and time, and filters their readings.
    fn decode(&self, blocks: &Blocks<'_>, slices: &[BlockSlice]) -> Result<Option<Matches<'a>>> {
        let Some(first) = slices.first() else { return Ok(None) };
        self.readings.check_raw(first.time.first)?;
        let by_block = || slices.chunk_by(|a, b| a.block == b.block);
        let chosen: Vec<u32> = by_block().map(|same| same[0].block).collect();
        self.stats.add(Counter::BlocksDecoded, chosen.len());
        let batch = blocks.read(&chosen, &self.projection)?;
        let wanted = self.readings.time;
        let mut live = vec![false; batch.len()];
        let mut start = 0;
        for (device, same) in (0..).zip(by_block()) {
            let end = batch.device.partition_point(|&other| other <= device);
            let times = &batch.time[start..end];
            for BlockSlice { time, .. } in same {
                let from = times.partition_point(|&t| t < time.first.max(wanted.first));
                let to = times.partition_point(|&t| t <= time.last.min(wanted.last)).max(from);
                live[start + from..start + to].fill(true);
                self.stats.add(Counter::Readings, to - from);
            }
            start = end;
        }
        let columns = Columns::new(batch, &self.paths, self.host);
        let rows = mask::rows(&mask::evaluate(self.filter(), &columns, live)?);
        Ok(Some(Matches { columns, rows }))
    }
}

fn times_of(hour: Hour) -> TimeRange {
    TimeRange { first: hour.start(), last: hour.start() + (HOUR_NANOS - 1) }
}
