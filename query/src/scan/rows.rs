//! A shard's matching readings as documents.

use std::rc::Rc;

use itertools::Itertools;
use sonde_engine::Blocks;

use super::Scan;
use super::parallel::Sink;
use super::rank::Ranker;
use super::stats::RawReason;
use super::summaries::TABLE_ROWS;
use super::summary_view::BlockSlice;
use super::table::Table;
use crate::error::Result;
use crate::stage::{Row, Rows, Sorter};

/// Gathers the rows after a window, which must come in order.
struct SortedRows<'s> {
    scan: &'s Scan<'s>,
    sorter: Sorter,
}

impl Sink for SortedRows<'_> {
    fn add_summaries(&mut self, blocks: &Blocks<'_>) -> Result<Vec<BlockSlice>> {
        self.scan.matching_slices(blocks)
    }

    fn add_table(&mut self, table: &Rc<Table<'_>>) -> Result<()> {
        self.scan.for_each_row(table, |row| self.sorter.push(row))
    }

    fn add_unfinished(&mut self, row: Row) -> Result<()> {
        self.sorter.push(row)
    }

    fn is_cheap_to_merge(&self) -> bool {
        true
    }
}

impl Scan<'_> {
    /// The rows in order of rank after a window, and otherwise in no particular order. Then it decodes
    /// no further than its reader has come.
    pub fn rows(&self) -> Result<Rows<'_>> {
        if self.stages.resample().is_none() {
            self.stats.note_raw(RawReason::NoGroup);
        }
        self.matching_rows()
    }

    pub(super) fn matching_rows(&self) -> Result<Rows<'_>> {
        if self.stages.window_order.is_some() {
            let new = || SortedRows { scan: self, sorter: Sorter::new(None, self.host.budget()) };
            let mut own = new();
            let helpers = self.feed(self.periods()?, &mut own, new)?;
            let streams = helpers.into_iter().chain([own]).map(|sink| sink.sorter.into_rows());
            return Ok(Box::new(streams.kmerge_by(|a, b| rank(a) < rank(b))));
        }
        let rows =
            self.matching_tables()?.map(move |table| rows_of(self, &self.stages.apply(table?)?));
        Ok(Box::new(rows.flatten_ok().map(|row| self.host.check().and(row?))))
    }

    /// The matching readings, before any stage.
    pub(super) fn matching_tables(&self) -> Result<impl Iterator<Item = Result<Rc<Table<'_>>>>> {
        let tables = self.blocks(self.periods()?, &self.devices).map(move |blocks| {
            let blocks = blocks?;
            let slices = self.matching_slices(&blocks)?;
            self.tables(blocks, slices)
        });
        Ok(tables.flatten_ok().map(Result::flatten))
    }
}

impl Scan<'_> {
    /// As [`rows_of`], for a table that may hold a device's whole history, and so be too large to decode
    /// at once.
    pub(super) fn for_each_row(
        &self,
        table: &Rc<Table<'_>>,
        mut each: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        table
            .chunks(TABLE_ROWS)
            .try_for_each(|chunk| rows_of(self, &chunk)?.try_for_each(|row| each(row?)))
    }
}

/// A table's rows, ranked as the scan's stages leave them.
fn rows_of<'a>(
    scan: &'a Scan<'a>,
    table: &Rc<Table<'a>>,
) -> Result<impl Iterator<Item = Result<Row>> + use<'a>> {
    let table = table.clone();
    let documents = table.documents(&Vec::from_iter(0..table.len() as u32))?;
    let times = if table.len() == 0 { Rc::default() } else { table.times()?.clone() };
    let mut ranker = Ranker::new(scan.readings, scan.stages.order_after(&[]));
    let mut run = 0;
    Ok((0..table.len()).map(move |row| {
        run += usize::from(row == table.runs[run].end as usize);
        let device = table.devices.get(table.runs[run].code);
        let rank = ranker.of_reading(device, times[row], table.place(row)).to_vec();
        Ok(Row { rank, document: documents(row)? })
    }))
}

/// An error comes before any row.
fn rank(row: &Result<Row>) -> Option<&[u8]> {
    row.as_ref().ok().map(|row| &row.rank[..])
}
