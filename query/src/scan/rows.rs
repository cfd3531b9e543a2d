//! A shard's matching readings as documents.

use bson::Bson;
use sonde_engine::Blocks;
use sonde_model::{Batch, Span, value};

use super::entry::Entry;
use super::share::{SUMMARY_WORK, Share, share_out};
use super::vector::Vector;
use super::{Matches, Scan, reason, times_of};
use crate::error::Result;
use crate::stage::{Row, Rows, Sort, SortKey, Sorter};
use crate::value::date;

/// With a larger limit, joining the threads' rows would take as long as finding them.
const FEW_ROWS: usize = 10_000;

/// The first rows so far, in some order.
struct Top<'s> {
    scan: &'s Scan<'s>,
    sort: &'s Sort,
    sorter: Sorter,
}

impl Share for Top<'_> {
    fn add(&mut self, blocks: &Blocks<'_>) -> Result<usize> {
        self.scan.offer(blocks, self.sort, &mut self.sorter).map(|()| SUMMARY_WORK * blocks.len())
    }

    fn is_light(&self) -> bool {
        self.sort.limit.is_some_and(|limit| limit <= FEW_ROWS)
    }
}

impl Scan<'_> {
    /// In no particular order. It decodes no further than its reader has come.
    pub fn rows(&self) -> Result<Rows<'_>> {
        self.context.meter.note_raw(|| reason::NO_GROUP.into());
        self.matching_rows()
    }

    pub(super) fn matching_rows(&self) -> Result<Rows<'_>> {
        let batches = self.blocks(self.hours()?, &self.readings.devices).filter_map(|blocks| {
            blocks.and_then(|blocks| self.read(&blocks, &self.candidates(&blocks)?)).transpose()
        });
        Ok(Box::new(batches.flat_map(move |matches| -> Rows<'_> {
            match matches {
                Ok(Matches { batch, rows, .. }) => {
                    let checked = move |row| self.context.check().map(|()| self.row(&batch, row));
                    Box::new(rows.into_iter().map(checked))
                }
                Err(error) => Box::new([Err(error)].into_iter()),
            }
        })))
    }

    /// The rows after a sort with a limit. Once it has enough, the first key alone rules out most
    /// blocks before they are decoded, and most readings before they become documents.
    pub fn top<'r>(&self, sort: &Sort, shards: usize) -> Result<Rows<'r>> {
        self.context.meter.note_raw(|| reason::NO_GROUP.into());
        let new =
            || Top { scan: self, sort, sorter: Sorter::new(sort.limit, &self.context.budget) };
        let (mut top, key) = (new(), &sort.keys[0]);
        for hour in self.hours()? {
            top.sorter.trim();
            if key.path.as_str() == self.time_field() {
                let best = if key.descending { times_of(hour).last } else { hour.start() };
                let mut prefix = Vec::new();
                key.append(Some(&date(best).into()), &mut prefix);
                if !top.sorter.admits(&prefix) {
                    break;
                }
            }
            let blocks = self.blocks(vec![hour], &self.readings.devices);
            for other in share_out(blocks, shards, &mut top, new)? {
                other.sorter.into_rows().try_for_each(|row| top.sorter.push(row?))?;
            }
        }
        Ok(top.sorter.into_rows())
    }

    fn offer(&self, blocks: &Blocks<'_>, sort: &Sort, sorter: &mut Sorter) -> Result<()> {
        let (key, mut prefix) = (&sort.keys[0], Vec::new());
        let mut admits = |sorter: &Sorter, value: Option<&Bson>| {
            prefix.clear();
            key.append(value, &mut prefix);
            sorter.admits(&prefix)
        };
        let left = self.sift(blocks, Span::Hour, &self.stretches(blocks), |entry, _| {
            is_ruled_out(entry, key, |value| admits(sorter, value))
        })?;
        let Some(Matches { batch, layouts, rows }) = self.read(blocks, &left)? else {
            return Ok(());
        };
        let values = Vector::field(&key.path, &batch, &layouts, &rows);
        let offer = |at: usize| {
            let value = values.get(at);
            // An array may have been gathered from several, which a sort reads differently.
            if matches!(value, Some(Bson::Array(_))) || admits(sorter, value.as_ref()) {
                let row = self.row(&batch, rows[at]);
                sorter.push(Row { rank: sort.rank(&row), document: row.document })?;
            }
            Ok(())
        };
        match self.readings.newest_first {
            true => (0..rows.len()).rev().try_for_each(offer),
            false => (0..rows.len()).try_for_each(offer),
        }
    }

    fn row(&self, batch: &Batch, row: u32) -> Row {
        let (row, mut rank) = (row as usize, Vec::new());
        self.identity.write_row_rank(None, batch, row, &mut rank);
        if !self.readings.has_origins {
            return Row { rank, document: batch.document(row) };
        }
        let mut document = batch.document_with_origin(row);
        if self.readings.has_exact_times
            && let Some(field) = value::at_mut(&mut document, self.time_field())
        {
            *field = Bson::Int64(batch.time[row]);
        }
        Row { rank, document }
    }
}

/// Whether even the entry's best value of each type is not admitted.
fn is_ruled_out(
    entry: &Entry<'_>,
    key: &SortKey,
    mut admits: impl FnMut(Option<&Bson>) -> bool,
) -> bool {
    let lacking = entry.parts(&key.path, |part| {
        let best = part.value(if key.descending { part.summary.max } else { part.summary.min })?;
        (!admits(Some(&best))).then_some(())
    });
    lacking.is_some_and(|lacking| lacking == 0 || !admits(None))
}
