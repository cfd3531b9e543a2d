//! A shard's matching readings as documents.

use bson::Bson;
use itertools::Itertools;
use sonde_engine::Blocks;
use sonde_model::{Batch, Span, value};

use super::parallel::{SUMMARY_COST, Sink};
use super::stats::RawReason;
use super::summary_view::SummaryView;
use super::{Matches, Scan, times_of};
use crate::error::Result;
use crate::plan::QueryKind;
use crate::stage::{Row, Rows, Sort, SortKey, Sorter};
use crate::value::date;

/// With a larger limit, merging the threads' rows would take as long as finding them.
const MAX_PARALLEL_ROWS: usize = 10_000;

/// The first rows so far, in the order of a sort with a limit.
struct TopK<'s> {
    scan: &'s Scan<'s>,
    sort: &'s Sort,
    sorter: Sorter,
    /// A buffer for the start of a rank.
    prefix: Vec<u8>,
}

impl TopK<'_> {
    /// Whether a row with this value of the first sort key could still be among the first.
    fn admits(&mut self, value: Option<&Bson>) -> bool {
        self.prefix.clear();
        self.sort.keys[0].append(value, &mut self.prefix);
        self.sorter.admits(&self.prefix)
    }

    /// Whether even the entry's best value of each type is not admitted.
    fn rules_out(&mut self, entry: &SummaryView<'_>) -> bool {
        let SortKey { path, descending, .. } = &self.sort.keys[0];
        let lacking = entry.parts(path, |part| {
            let best = part.value(if *descending { part.summary.max } else { part.summary.min })?;
            (!self.admits(Some(&best))).then_some(())
        });
        lacking.is_some_and(|lacking| lacking == 0 || !self.admits(None))
    }
}

impl Sink for TopK<'_> {
    fn add(&mut self, blocks: &Blocks<'_>) -> Result<usize> {
        let Self { scan, sort, .. } = *self;
        let slices = scan.slices(blocks);
        let left = scan.try_summaries(blocks, Span::Hour, &slices, |it, _| self.rules_out(it))?;
        if let Some(Matches { columns, mut rows }) = scan.decode(blocks, &left)? {
            if scan.readings.newest_first {
                rows.reverse();
            }
            let values = columns.field(&sort.keys[0].path, &rows);
            for (at, &row) in rows.iter().enumerate() {
                let value = values.get(at);
                // An array may have been gathered from several, which a sort reads differently.
                if matches!(value, Some(Bson::Array(_))) || self.admits(value.as_ref()) {
                    let row = scan.row(&columns.batch, row);
                    self.sorter.push(Row { rank: sort.rank(&row), document: row.document })?;
                }
            }
        }
        Ok(SUMMARY_COST * blocks.len())
    }

    fn is_cheap_to_merge(&self) -> bool {
        self.sort.limit.is_some_and(|limit| limit <= MAX_PARALLEL_ROWS)
    }
}

impl Scan<'_> {
    /// The rows in no particular order. It decodes no further than its reader has come.
    pub fn rows(&self) -> Result<Rows<'_>> {
        self.stats.note_raw(RawReason::NoGroup);
        self.matching_rows()
    }

    pub(super) fn matching_rows(&self) -> Result<Rows<'_>> {
        let decode = |blocks: Blocks<'_>| {
            let mut slices = self.slices(&blocks);
            if !self.filter().accepts_everything() {
                slices = self.try_summaries(&blocks, Span::Hour, &slices, |_, _| false)?;
            }
            self.decode(&blocks, &slices)
        };
        let blocks = self.blocks(self.hours()?, &self.readings.devices);
        let batches = blocks.filter_map(move |blocks| blocks.and_then(decode).transpose());
        let rows = batches.map_ok(move |Matches { columns, rows }| {
            rows.into_iter().map(move |row| self.row(&columns.batch, row))
        });
        Ok(Box::new(rows.flatten_ok().map(|row| self.host.check().and(row))))
    }

    /// The rows after a sort with a limit. Once it has enough, the first key alone rules out most
    /// blocks before they are decoded, and most readings before they become documents.
    pub fn top<'r>(&self, sort: &Sort) -> Result<Rows<'r>> {
        self.stats.note_raw(RawReason::NoGroup);
        let sorter = || Sorter::new(sort.limit, self.host.budget());
        let new = || TopK { scan: self, sort, sorter: sorter(), prefix: Vec::new() };
        let mut top = new();
        let key = &sort.keys[0];
        for hour in self.hours()? {
            top.sorter.trim();
            let best = if key.descending { times_of(hour).last } else { hour.start() };
            if key.path.as_str() == self.time_field() && !top.admits(Some(&date(best).into())) {
                break;
            }
            let blocks = self.blocks(vec![hour], &self.readings.devices);
            for helper in self.in_parallel(blocks, &mut top, new)? {
                helper.sorter.into_rows().try_for_each(|row| top.sorter.push(row?))?;
            }
        }
        Ok(top.sorter.into_rows())
    }

    fn row(&self, batch: &Batch, row: u32) -> Row {
        let row = row as usize;
        let mut rank = Vec::new();
        self.keys.write_row_rank(None, batch, row, &mut rank);
        if self.readings.kind == QueryKind::Pipeline {
            return Row { rank, document: batch.document(row) };
        }
        let mut document = batch.document_with_origin(row);
        if self.readings.kind == QueryKind::Export
            && let Some(field) = value::at_mut(&mut document, self.time_field())
        {
            *field = Bson::Int64(batch.time[row]);
        }
        Row { rank, document }
    }
}
