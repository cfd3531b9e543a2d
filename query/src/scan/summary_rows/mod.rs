//! Summaries as documents: the `.buckets` view, and a job's default rows.
//!
//! A device's readings may lie in several blocks, which arrive in no order. So each summary becomes a
//! record under its document's key, and sorting the records brings each document's together. A
//! record's value is a count of readings, and a [`FieldStats`] for each field and numeric type.
//!
//! `document` makes one document of such records. `partial` carries them to the merger instead, for
//! a device whose readings lie on several shards.

mod document;
mod partial;

use bson::Bson;
use foldhash::HashMap;
use itertools::Itertools;
use sonde_engine::Blocks;
use sonde_model::{Batch, ColumnSummaries, Field, Kind, Path, Projection, Sum};
use sonde_model::{Period, Summaries, Summary, TimeRange, Width, key};

pub use partial::merge_partial_summaries;

use super::Scan;
use super::rank::Ranker;
use super::stats::{Counter, RawReason};
use super::summary_view::{BlockSlice, BlockSummaries};
use crate::error::Result;
use crate::plan::{Grain, SplitDevices, whole_buckets};
use crate::spill::ExternalSorter;
use crate::stage::{Row, Rows};
use crate::value::date;
use document::{FieldStats, device_paths, summary};

struct Collector<'a> {
    scan: &'a Scan<'a>,
    grain: Grain,
    /// The times that it collects.
    time: TimeRange,
    ranker: Ranker<'a>,
    records: ExternalSorter,
    device_paths: Vec<Path>,
    /// The number by which a [`FieldStats`] names each field.
    fields: HashMap<Field, usize>,
}

impl Scan<'_> {
    /// One row for each device and grain, in order of time and then device. The row of a `split`
    /// device is partial.
    pub fn summary_rows<'r>(
        &'r self,
        grain: Grain,
        split: Option<&'r SplitDevices>,
    ) -> Result<Rows<'r>> {
        let periods = self.periods()?;
        let rows_of = move |periods, time| Collector::new(self, grain, time).rows(periods, split);
        if grain == Grain::Whole {
            return rows_of(periods, self.readings.time);
        }
        // A day at a time at most, so that a reader who wants few rows waits for few.
        let parts = periods.into_iter().flat_map(|period| match period.width() {
            Width::Span => Vec::from_iter(period.parts().map(|day| (period, day))),
            _ => vec![(period, period)],
        });
        let parts =
            parts.map(|(period, part)| (period, part.time().intersection(self.readings.time)));
        let by_part = parts
            .filter(|it| !it.1.is_empty())
            .map(move |(period, time)| rows_of(vec![period], time));
        Ok(Box::new(by_part.flatten_ok().map(Result::flatten)))
    }
}

impl<'a> Collector<'a> {
    fn new(scan: &'a Scan<'a>, grain: Grain, time: TimeRange) -> Self {
        let records = ExternalSorter::new("summarising", scan.host.budget());
        let device_paths = device_paths(&scan.readings.spec);
        let ranker = Ranker::new(scan.readings, Vec::new());
        Self { scan, grain, time, ranker, records, device_paths, fields: HashMap::default() }
    }

    fn rows(mut self, periods: Vec<Period>, split: Option<&'a SplitDevices>) -> Result<Rows<'a>> {
        let scan = self.scan;
        for blocks in scan.blocks(periods, &scan.devices) {
            let mut blocks = blocks?;
            // Summaries that are computed on read would otherwise be of the whole of each block.
            if blocks.width() > Width::Hour
                && !(0..blocks.len()).all(|at| self.time.covers(blocks.time(at)))
            {
                let Some(within) = blocks
                    .into_decoded_within(whole_buckets(self.time), &scan.context.projection)?
                else {
                    continue;
                };
                blocks = within;
            }
            let mut left = scan.slices(&blocks);
            if self.grain == Grain::Whole {
                left = self.add_summaries(&blocks, blocks.width(), &left)?;
            }
            left = self.add_summaries(&blocks, Width::Bucket, &left)?;
            self.add_slices(&blocks, &left)?;
        }

        let Self { grain, records, device_paths, fields, .. } = self;
        let fields = fields.into_iter().sorted_by_key(|&(_, number)| number);
        let fields: Vec<Field> = fields.map(|(field, _)| field).collect();
        let mut records = records.into_sorted().peekable();
        let mut next_row = move || {
            let Some((rank, first)) = records.next().transpose()? else { return Ok(None) };
            let mut count = 0;
            let mut stats = Vec::new();
            let mut next = Some(first);
            while let Some((readings, rest)) = next.as_deref().and_then(<[u8]>::split_first_chunk) {
                count += i64::from(u32::from_le_bytes(*readings));
                stats.extend(rest.as_chunks().0.iter().map(|it| FieldStats::read(it, &fields)));
                let same =
                    records.next_if(|record| !matches!(record, Ok((key, _)) if *key != rank));
                next = same.transpose()?.map(|(_, value)| value);
            }
            let document = match split.is_some_and(|devices| devices.contains(&rank)) {
                true => partial::encode(count, &stats, &fields),
                false => summary(grain, &rank, &device_paths, count, &mut stats, &fields)?,
            };
            Ok(Some(Row { rank, document }))
        };
        Ok(Box::new(std::iter::from_fn(move || {
            scan.host.check().and_then(|()| next_row()).transpose()
        })))
    }

    /// Adds the summaries of `slices`. Returns the slices that they cannot answer for.
    fn add_summaries(
        &mut self,
        blocks: &Blocks<'_>,
        width: Width,
        slices: &[BlockSlice],
    ) -> Result<Vec<BlockSlice>> {
        let Some(earliest) = slices.iter().map(|it| it.time.first).min() else {
            return Ok(Vec::new());
        };
        let scan = self.scan;
        let entries = BlockSummaries::read(
            blocks,
            width,
            (&scan.context.projection, sonde_engine::Series::Skipped),
            &scan.paths,
        )?;
        // Expired blocks answer alike whether or not compaction has dropped their readings yet.
        let is_expired = scan.readings.spec.retention.expiry.refuses(earliest);
        let mut columns = Vec::new();
        for (number, column) in self.numbered(&entries.summaries) {
            if !is_expired || column.field.kind != Kind::Other || blocks.has_decimals(column)? {
                columns.push((number, column));
            }
        }
        let mut left = Vec::new();
        for (at, slice) in entries.within(slices, self.time, scan.stats) {
            // A summary does not tell whether rarer values that vary are decimals.
            let varies = |(_, column): &&(_, &ColumnSummaries)| {
                column.field.kind == Kind::Other
                    && column.get(at).is_some_and(|summary| !summary.is_constant())
            };
            let reason = if !self.time.covers(slice.time) {
                RawReason::UnalignedRange
            } else if let Some((_, column)) = columns.iter().find(varies) {
                RawReason::UnsummarisedValues(&column.field.path.to_string())
            } else {
                self.add(entries.get(at).device(), &entries.summaries, at, &columns, &[])?;
                continue;
            };
            left.push(slice);
            if width == Width::Bucket {
                scan.stats.note_raw(reason);
            }
        }
        Ok(left)
    }

    /// Adds the readings of slices, which are in order of block and time.
    fn add_slices(&mut self, blocks: &Blocks<'_>, slices: &[BlockSlice]) -> Result<()> {
        let scan = self.scan;
        scan.check_raw(slices)?;
        let by_block = Vec::from_iter(slices.chunk_by(|a, b| a.block == b.block));
        if by_block.is_empty() {
            return Ok(());
        }
        let batch = blocks.read(
            &Vec::from_iter(by_block.iter().map(|it| it[0].block)),
            &scan.context.projection,
        )?;
        let mut rows = Vec::new();
        for (block, same) in batch.blocks().zip(&by_block) {
            for time in same.iter().map(|slice| slice.time.intersection(self.time)) {
                let from = batch.time[block.clone()].partition_point(|&it| it < time.first);
                let to = batch.time[block.clone()].partition_point(|&it| it <= time.last);
                rows.extend((block.start + from) as u32..(block.start + to) as u32);
            }
        }
        scan.stats.add(Counter::BlocksDecoded, by_block.len());
        scan.stats.add(Counter::Readings, rows.len());
        self.add_readings(&batch.take(&rows, &Projection::All))
    }

    fn add_readings(&mut self, batch: &Batch) -> Result<()> {
        let summaries = Summaries::of(batch, Width::Bucket);
        let mut columns = self.numbered(&summaries);
        let rare: Vec<_> = (columns.extract_if(.., |(_, c)| c.field.kind == Kind::Other))
            .filter_map(|(field, of)| {
                Some((field, batch.columns.iter().find(|c| c.field == of.field)?))
            })
            .collect();
        for (entry, rows) in Summaries::entries(batch, Width::Bucket).into_iter().enumerate() {
            let mut decimals = Vec::new();
            for (&(field, column), row) in
                rare.iter().flat_map(|c| rows.clone().map(move |r| (c, r)))
            {
                let first_at = (summaries.first_time[entry], (row - rows.start) as i64);
                let last_at = (summaries.last_time[entry], -((rows.end - 1 - row) as i64));
                let summary = column.value(row).and_then(|value| repeated_decimal(&value, 1));
                decimals.extend(summary.map(|summary| FieldStats {
                    field,
                    summary,
                    first_at,
                    last_at,
                }));
            }
            self.add(batch.identity(rows.start).0, &summaries, entry, &columns, &decimals)?;
        }
        Ok(())
    }

    /// The columns that may hold numbers, each with its field's number.
    fn numbered<'s>(&mut self, summaries: &'s Summaries) -> Vec<(usize, &'s ColumnSummaries)> {
        let is_wanted = |Field { path, kind }: &Field| {
            (kind.is_number() || *kind == Kind::Other)
                && self.scan.context.projection.wants(path)
                && !self.device_paths.iter().any(|device| device.holds(path))
        };
        let number = |column: &'s ColumnSummaries| {
            let next = self.fields.len();
            (*self.fields.entry(column.field.clone()).or_insert(next), column)
        };
        summaries.columns.iter().filter(|column| is_wanted(&column.field)).map(number).collect()
    }

    /// Adds the record of one summary, with `more` statistics than its columns have.
    fn add(
        &mut self,
        device: &[u8],
        summaries: &Summaries,
        entry: usize,
        columns: &[(usize, &ColumnSummaries)],
        more: &[FieldStats],
    ) -> Result<()> {
        let (first_time, last_time) = (summaries.first_time[entry], summaries.last_time[entry]);
        let stats_of = |&(field, column): &(usize, &ColumnSummaries)| {
            let mut summary = column.get(entry)?;
            let first_at = (first_time, i64::from(summary.before));
            let last_at = (last_time, -i64::from(summary.after));
            if column.field.kind == Kind::Other {
                let value = Kind::Other.value(summary.min, &column.dictionary)?;
                summary = repeated_decimal(&value, summary.count)?;
            }
            Some(FieldStats { field, summary, first_at, last_at })
        };
        let mut value = Vec::with_capacity(4 + FieldStats::LEN * columns.len());
        value.extend(summaries.readings[entry].to_le_bytes());
        for stats in columns.iter().filter_map(stats_of).chain(more.iter().copied()) {
            stats.write(&mut value);
        }
        let mut key = Vec::with_capacity(16 + device.len());
        if self.grain == Grain::Bucket {
            key::append(&date(Width::Bucket.start(first_time)).into(), &mut key);
        }
        key.extend(self.ranker.tuple(device));
        self.records.push(&key, &value)
    }
}

/// A summary of `count` equal decimals. `None` for any other value.
fn repeated_decimal(value: &Bson, count: u32) -> Option<Summary> {
    let Bson::Decimal128(decimal) = value else { return None };
    let sum = Sum::Whole(i128::from_le_bytes(decimal.bytes()));
    Some(Summary { count, before: 0, after: 0, first: 0, last: 0, min: 0, max: 0, sum })
}
