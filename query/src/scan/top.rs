//! The first rows in the order of a sort with a limit.
//!
//! Once it has enough rows, one sort key rules out most blocks by their summaries, and most readings
//! by their columns. Only the rest become documents.

use std::ops::Range;
use std::rc::Rc;

use bson::Bson;
use sonde_engine::Blocks;
use sonde_model::{MILLI_NANOS, Width};

use super::Scan;
use super::parallel::Sink;
use super::rank::Ranker;

use super::stats::RawReason;
use super::summary_view::{BlockSlice, SummaryView};
use super::table::Table;
use crate::error::Result;
use crate::stage::{Row, Rows, Sort, SortKey, Sorter};
use crate::value::{Scalar, date};
use crate::vector::{Run, Vector, loops};

/// With a larger limit, merging the threads' rows would take as long as finding them.
const MAX_PARALLEL_ROWS: usize = 10_000;

struct TopK<'s> {
    scan: &'s Scan<'s>,
    sort: &'s Sort,
    /// The first key in which rows may differ.
    key: &'s SortKey,
    /// The bytes of the keys before it.
    fixed: &'s [u8],
    sorter: Sorter,
    /// A buffer for the start of a rank.
    prefix: Vec<u8>,
}

impl TopK<'_> {
    /// Whether a row with this value of the key could still be among the first.
    fn admits(&mut self, value: Option<&Bson>) -> bool {
        self.fixed.clone_into(&mut self.prefix);
        self.key.append(value, &mut self.prefix);
        self.sorter.admits(&self.prefix)
    }

    /// Whether even the entry's best value of each type is not admitted.
    fn rules_out(&mut self, entry: &SummaryView<'_>) -> bool {
        let SortKey { path, descending, .. } = self.key;
        let lacking = entry.parts(path, |part| {
            let best = part.value(if *descending { part.summary.max } else { part.summary.min })?;
            (!self.admits(Some(&best))).then_some(())
        });
        lacking.is_some_and(|lacking| lacking == 0 || !self.admits(None))
    }

    /// For a sort by time, cuts a slice whose readings all pass to the pages at its wanted end.
    fn shorten(&self, blocks: &Blocks<'_>, slice: &mut BlockSlice) {
        let Range { start, end } = self.scan.pages(blocks, slice);
        // The pages at the two ends may lie partly outside the time range, so they do not count.
        let mut inner = start + 1..end - 1;
        let mut wanted = self.sort.limit.unwrap_or(usize::MAX);
        let has_enough = |&page: &u32| {
            wanted = wanted.saturating_sub(blocks.page_readings(page) as usize);
            wanted == 0
        };
        // A sort sees only milliseconds, so the rest of one must stay too.
        if self.key.descending {
            let first = inner.rfind(has_enough).map(|page| blocks.page_start(page) - MILLI_NANOS);
            slice.time.first = slice.time.first.max(first.unwrap_or(i64::MIN));
        } else {
            let last = inner.find(has_enough).map(|page| blocks.page_start(page + 1) + MILLI_NANOS);
            slice.time.last = slice.time.last.min(last.unwrap_or(i64::MAX));
        }
    }

    /// The rows of a table that could be among the first, by their values of the key.
    fn contenders(&mut self, values: &Vector, len: usize) -> Vec<u32> {
        let mut rows = match (values, self.sort.limit) {
            (Vector::Cells(cells), Some(limit @ 1..)) => {
                let keys = loops::sort_keys(&cells.cells, cells.kind, self.key.descending);
                let least = loops::cutoff(&keys, 1);
                let best = keys.iter().position(|&key| key == least).map(|row| cells.cells[row]);
                match best
                    .is_some_and(|cell| Scalar::Cell(cells.kind, cell).with(|it| self.admits(it)))
                {
                    true => cells.contenders(
                        &[Run { end: len as u32, code: 0 }],
                        limit,
                        self.key.descending,
                    ),
                    false => cells.exceptions.iter().map(|it| it.0).collect(),
                }
            }
            _ => (0..len as u32).collect(),
        };
        rows.retain(|&row| values.get(row as usize).with(|value| self.admits(value)));
        rows
    }
}

impl Sink for TopK<'_> {
    fn add_summaries(&mut self, blocks: &Blocks<'_>) -> Result<Vec<BlockSlice>> {
        let scan = self.scan;
        self.sorter.trim();
        let mut slices =
            scan.try_summaries(blocks, scan.slices(blocks), Width::Span, |entries, candidates| {
                candidates.retain(|&(at, _)| !self.rules_out(&entries.get(at)));
                Ok(())
            })?;
        if self.key.path.as_str() == scan.time_field() {
            slices.iter_mut().filter(|it| it.passes_filter).for_each(|it| self.shorten(blocks, it));
        }
        Ok(slices)
    }

    fn add_table(&mut self, table: &Rc<Table<'_>>) -> Result<()> {
        let table = match table.field(&self.key.path)? {
            Some(values) => table.select(self.contenders(&values, table.len())),
            None => table.clone(),
        };
        self.scan.for_each_row(&table, |row| {
            self.sorter.push(Row { rank: self.sort.rank(&row), document: row.document })
        })
    }

    fn is_cheap_to_merge(&self) -> bool {
        self.sort.limit.is_some_and(|limit| limit <= MAX_PARALLEL_ROWS)
    }
}

impl Scan<'_> {
    /// The rows after a sort with a limit.
    pub fn top<'r>(&self, sort: &Sort) -> Result<Rows<'r>> {
        self.stats.note_raw(RawReason::NoGroup);
        let (count, fixed) = self.fixed_keys(sort);
        let (key, fixed) = (&sort.keys[count], &fixed[..]);
        let sorter = || Sorter::new(sort.limit, self.host.budget());
        let new = || TopK { scan: self, sort, key, fixed, sorter: sorter(), prefix: Vec::new() };
        let mut top = new();
        let is_by_time = key.path.as_str() == self.time_field()
            && self.stages.window_order.is_none()
            && self.stages.can_rank_by(key, &self.readings.spec);
        let mut periods = self.periods()?;
        if is_by_time {
            periods.sort_unstable_by(|a, b| if key.descending { b.cmp(a) } else { a.cmp(b) });
        }
        for periods in periods.chunks(if is_by_time { 1 } else { usize::MAX }) {
            top.sorter.trim();
            let time = periods[0].time().intersection(self.readings.time);
            let best = if key.descending { time.last } else { time.first };
            if is_by_time && !top.admits(Some(&date(best).into())) {
                break;
            }
            for helper in self.feed(periods.into(), &mut top, new)? {
                helper.sorter.into_rows().try_for_each(|row| top.sorter.push(row?))?;
            }
        }
        Ok(top.sorter.into_rows())
    }

    /// How many of a sort's keys, from the first, are the same for all rows since the scan is of one
    /// device; and their bytes. It leaves at least one key.
    fn fixed_keys(&self, sort: &Sort) -> (usize, Vec<u8>) {
        let spec = &self.readings.spec;
        let Some(device) = self.devices.only_device(spec.device_fields.len()) else {
            return (0, Vec::new());
        };
        let is_of_device = |key: &&SortKey| {
            key.path.as_str() != spec.time_field && self.stages.can_rank_by(key, spec)
        };
        let keys = Vec::from_iter(
            sort.keys[..sort.keys.len() - 1].iter().take_while(is_of_device).cloned(),
        );
        (keys.len(), Ranker::new(self.readings, keys).of_device(device))
    }
}
