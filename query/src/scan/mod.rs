//! One shard's readings, by the cheapest route that is exact.
//!
//! Blocks pass through a sieve. A block's hourly summary may show that none of its readings match,
//! or may answer for all of them. If not, each of its 5-minute summaries gets the same chance. The
//! stretches that remain are decoded, and filtered and accumulated a column at a time. A value that
//! columns cannot express, such as one inside an array, goes to the row-wise evaluator.
//!
//! | File | Works on | Gives |
//! |---|---|---|
//! | `layout` | field names | the columns that hold a path |
//! | `entry`, `verdict` | a summary | values and filters that are the same for all its readings |
//! | `known` | least and greatest values | expressions that are constant between them |
//! | `mask`, `vector` | columns | filters and expressions for many readings |
//! | `fold`, `grouping` | both | groups |
//! | `sweep` | a segment's hourly summaries | groups, where all of them answer alike |
//! | `latest` | both | groups that need only each device's first or last reading |
//! | `digest`, `statistics` | both | summaries as documents |
//! | `fragment` | several shards' parts of such a document | the whole |
//! | `rows` | both | documents, or the first k in some order |
//! | `share` | blocks | a share of them to each thread |
//! | `reason` | what summaries left | words for explain |

mod digest;
mod entry;
mod fold;
mod fragment;
mod grouping;
mod known;
mod latest;
mod layout;
mod mask;
mod reason;
mod rows;
mod share;
mod statistics;
mod sweep;
mod vector;
mod verdict;

use sonde_engine::{Blocks, Snapshot};
use sonde_model::{
    Batch, CollectionId, DeviceSet, HOUR_NANOS, Hour, Projection, Span, Summaries, TimeRange,
};

use crate::error::Result;
use crate::filter::Filter;
use crate::plan::{self, Readings};
use crate::run::Context;
use entry::{Entries, Entry};
pub use fragment::join_fragments;
use layout::{Identity, Layouts, Paths};

/// Trying so few hours costs less than asking the device index which of them to try.
const FEW_HOURS: usize = 4;

pub struct Scan<'a> {
    snapshot: &'a Snapshot<'a>,
    collection: CollectionId,
    readings: &'a Readings,
    filter: &'a Filter,
    context: &'a Context,
    identity: Identity<'a>,
    paths: Paths<'a>,
    /// The columns of `paths`, and those that rows need.
    named: Projection,
    projection: Projection,
}

/// The readings of one block within a time range.
#[derive(Clone, Copy)]
struct Stretch {
    block: u32,
    time: TimeRange,
}

/// Decoded readings, and those of them that match.
struct Matches<'a> {
    batch: Batch,
    layouts: Layouts<'a>,
    rows: Vec<u32>,
}

impl<'a> Scan<'a> {
    pub fn new(
        snapshot: &'a Snapshot<'a>,
        collection: CollectionId,
        readings: &'a Readings,
        filter: &'a Filter,
        context: &'a Context,
    ) -> Self {
        let (identity, projection) = (Identity::new(readings), readings.needs.projection());
        let (paths, named) = (Paths::new(readings), readings.needs.named());
        Self { snapshot, collection, readings, filter, context, identity, paths, named, projection }
    }

    fn time_field(&self) -> &'a str {
        &self.readings.spec.time_field
    }

    /// The hours that hold readings and whose times the filter allows, ascending.
    fn stored_hours(&self) -> Result<Vec<Hour>> {
        let mut hours = self.snapshot.hours(self.collection, self.readings.time)?;
        hours.retain(|hour| {
            !plan::times(self.filter, self.time_field(), times_of(*hour)).is_empty()
        });
        Ok(hours)
    }

    /// Those in which the selected devices may have readings, in order of rank.
    fn hours(&self) -> Result<Vec<Hour>> {
        let mut hours = self.stored_hours()?;
        if hours.len() > FEW_HOURS && !self.readings.devices.is_all() {
            let device_index =
                self.snapshot.device_index(self.collection, &self.readings.devices)?;
            hours
                .retain(|hour| device_index.iter().any(|(_, from, to)| (from..=to).contains(hour)));
        }
        if self.readings.newest_first {
            hours.reverse();
        }
        Ok(hours)
    }

    fn blocks<'s>(
        &'s self,
        hours: Vec<Hour>,
        devices: &'s DeviceSet,
    ) -> impl Iterator<Item = Result<Blocks<'s>>> + Send {
        let Self { snapshot, collection, readings, context, projection, .. } = self;
        let scans = hours.into_iter().flat_map(move |hour| {
            context.meter.hours.add(1);
            let scan = context.check().and_then(|()| {
                Ok(snapshot.scan(*collection, hour, devices, readings.time, projection)?)
            });
            let (scan, failure) = scan.map_or_else(|e| (None, Some(Err(e))), |s| (Some(s), None));
            scan.into_iter().flatten().map(|blocks| Ok(blocks?)).chain(failure)
        });
        scans.map(|blocks| context.check().and(blocks))
    }

    /// Every block that touches the time range, whole.
    fn stretches(&self, blocks: &Blocks<'_>) -> Vec<Stretch> {
        let all = (0..blocks.len()).map(|at| Stretch { block: at as u32, time: blocks.time(at) });
        let mut all: Vec<Stretch> = all.collect();
        all.retain(|stretch| stretch.time.overlaps(self.readings.time));
        all
    }

    /// Offers `settle` each summary of the given blocks that may have matches, and whether all its
    /// readings do. Returns the stretches that it did not settle.
    fn sift(
        &self,
        blocks: &Blocks<'_>,
        span: Span,
        of: &[Stretch],
        settle: impl FnMut(&Entry<'_>, bool) -> bool,
    ) -> Result<Vec<Stretch>> {
        if of.is_empty() {
            return Ok(Vec::new());
        }
        let summaries = blocks.summaries(span, &self.named)?;
        Ok(self.sift_entries(&Entries::new(&summaries, blocks, &self.paths), span, of, settle))
    }

    fn sift_entries(
        &self,
        entries: &Entries<'_>,
        span: Span,
        of: &[Stretch],
        mut settle: impl FnMut(&Entry<'_>, bool) -> bool,
    ) -> Vec<Stretch> {
        let mut within = self.entries_within(entries.summaries, span, entries.blocks, of);
        verdict::narrow(self.filter, entries, &mut within);
        let mut left = Vec::new();
        for (at, stretch) in within {
            let entry = entries.get(at);
            let verdict = verdict::of(self.filter, &entry);
            let all_match = verdict == Some(true) && self.readings.time.covers(stretch.time);
            if verdict != Some(false) && !settle(&entry, all_match) {
                left.push(stretch);
            }
        }
        left
    }

    /// The entries of the given blocks that touch the time range. They count as read.
    fn entries_within(
        &self,
        summaries: &Summaries,
        span: Span,
        blocks: &Blocks<'_>,
        of: &[Stretch],
    ) -> Vec<(usize, Stretch)> {
        let mut wanted = vec![false; blocks.len()];
        of.iter().for_each(|stretch| wanted[stretch.block as usize] = true);
        let mut entries = Vec::with_capacity(of.len());
        for (at, &block) in summaries.device.iter().enumerate() {
            let time = TimeRange { first: summaries.first_time[at], last: summaries.last_time[at] };
            if wanted[block as usize] && time.overlaps(self.readings.time) {
                entries.push((at, Stretch { block, time }));
            }
        }
        match span {
            Span::Hour => self.context.meter.hourly_summaries.add(entries.len()),
            Span::Bucket => self.context.meter.bucket_summaries.add(entries.len()),
        }
        entries
    }

    /// The stretches that the filter's verdict on their hourly summaries does not rule out.
    fn candidates(&self, blocks: &Blocks<'_>) -> Result<Vec<Stretch>> {
        let all = self.stretches(blocks);
        if self.filter.accepts_everything() {
            return Ok(all);
        }
        self.sift(blocks, Span::Hour, &all, |_, _| false)
    }

    /// Decodes stretches, which are in order of block and time, and filters their readings.
    fn read(&self, blocks: &Blocks<'_>, stretches: &[Stretch]) -> Result<Option<Matches<'a>>> {
        let Some(first) = stretches.first() else { return Ok(None) };
        self.readings.check_raw(first.time.first)?;
        let by_block = || stretches.chunk_by(|a, b| a.block == b.block);
        let chosen: Vec<u32> = by_block().map(|same| same[0].block).collect();
        self.context.meter.blocks_decoded.add(chosen.len());
        let batch = blocks.read(&chosen, &self.projection)?;
        let (mut live, mut start, wanted) = (vec![false; batch.len()], 0, self.readings.time);
        for (device, same) in (0..).zip(by_block()) {
            let end = batch.device.partition_point(|&other| other <= device);
            let times = &batch.time[start..end];
            for Stretch { time, .. } in same {
                let from = times.partition_point(|&t| t < time.first.max(wanted.first));
                let to = times.partition_point(|&t| t <= time.last.min(wanted.last)).max(from);
                live[start + from..start + to].fill(true);
                self.context.meter.readings.add(to - from);
            }
            start = end;
        }
        let filled = batch.columns.iter().enumerate().filter(|(_, c)| c.is_summarised());
        let layouts = Layouts::new(&self.paths, filled.map(|(at, column)| (at, &column.field)));
        let rows =
            mask::rows(&mask::of(self.filter, &batch, &layouts, live, &|| self.context.check())?);
        Ok(Some(Matches { batch, layouts, rows }))
    }
}

fn times_of(hour: Hour) -> TimeRange {
    TimeRange { first: hour.start(), last: hour.start() + (HOUR_NANOS - 1) }
}
