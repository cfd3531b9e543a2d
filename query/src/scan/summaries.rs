//! Narrows blocks to the slices that no summary decides, and decodes those.

use std::ops::Range;
use std::rc::Rc;

use sonde_engine::{Blocks, Series};
use sonde_model::{TimeRange, Width};

use super::stats::Counter;
use super::summary_view::{BlockSlice, BlockSummaries};
use super::table::Table;
use super::{Scan, prune};
use crate::error::Result;

/// A table has about this many readings, so that a few of its columns fit a core's own cache.
pub(super) const TABLE_ROWS: usize = 1 << 14;

/// A summary's index among others, and the readings that it stands for.
pub(super) type Candidate = (usize, BlockSlice);

impl Scan<'_> {
    /// A whole slice for every block that touches the time range.
    pub(super) fn slices(&self, blocks: &Blocks<'_>) -> Vec<BlockSlice> {
        let passes_filter = self.filter().accepts_everything();
        let all = (0..blocks.len()).map(|at| BlockSlice {
            block: at as u32,
            time: blocks.time(at),
            passes_filter,
        });
        let mut slices: Vec<BlockSlice> = all.collect();
        slices.retain(|slice| slice.time.overlaps(self.readings.time));
        slices
    }

    /// The pages that hold a slice's readings within the time range.
    #[inline]
    pub(super) fn pages(&self, blocks: &Blocks<'_>, slice: &BlockSlice) -> Range<u32> {
        blocks.pages(slice.block as usize, self.context.wanted(slice))
    }

    /// About how many readings the pages of some slices of one block have.
    pub(super) fn rows_to_decode(&self, blocks: &Blocks<'_>, slices: &[BlockSlice]) -> usize {
        let (first, last) =
            (self.pages(blocks, &slices[0]), self.pages(blocks, &slices[slices.len() - 1]));
        (first.start..last.end).map(|page| blocks.page_readings(page) as usize).sum()
    }

    /// Whether every reading of a slice is known to match.
    #[inline]
    pub(super) fn all_match(&self, slice: &BlockSlice) -> bool {
        slice.passes_filter && self.readings.time.covers(slice.time)
    }

    /// Offers `answer` the summaries of `slices` that may have matches, from the widest down to those
    /// of `finest`. It leaves in the list those that it cannot use, which the next width divides.
    /// Returns what is left in the end, in order of block and time.
    pub(super) fn try_summaries(
        &self,
        blocks: &Blocks<'_>,
        mut slices: Vec<BlockSlice>,
        finest: Width,
        mut answer: impl FnMut(&BlockSummaries<'_>, &mut Vec<Candidate>) -> Result<()>,
    ) -> Result<Vec<BlockSlice>> {
        let mut try_width = |width: Width, slices: &[BlockSlice]| -> Result<Vec<BlockSlice>> {
            let has_expired = || {
                slices.iter().any(|it| self.readings.spec.retention.expiry.refuses(it.time.first))
            };
            let series = match self.stages.resample() {
                None => Series::Skipped,
                // Expiry will keep them, whether or not it has come to these readings yet.
                Some(_) if width == Width::Bucket && has_expired() => Series::Computed,
                Some(_) => Series::IfAtHand,
            };
            let entries = BlockSummaries::read(blocks, width, (&self.named, series), &self.paths)?;
            let mut candidates = entries.within(slices, self.readings.time, self.stats);
            prune::retain_matches(self.filter(), &entries, &mut candidates);
            answer(&entries, &mut candidates)?;
            // Neighbours are joined again, so that a block which is left whole needs no cutting.
            let are_neighbours = |a: &Candidate, b: &Candidate| {
                (a.0 + 1, a.1.block, a.1.passes_filter) == (b.0, b.1.block, b.1.passes_filter)
            };
            let join = |all: &[Candidate]| {
                let (first, last) = (all[0].1, all[all.len() - 1].1);
                BlockSlice { time: TimeRange { last: last.time.last, ..first.time }, ..first }
            };
            Ok(candidates.chunk_by(are_neighbours).map(join).collect())
        };
        let widths = [Width::Span, Width::Day, Width::Hour, Width::Bucket].into_iter();
        let mut tried = None;
        for width in widths.filter(|&it| finest.min(blocks.width()) <= it && it <= blocks.width()) {
            // Computing a summary takes longer than using its readings. Explain does so all the same,
            // to tell which readings a query needs once they have expired.
            let is_computed =
                self.stats.is_explained && (width <= Width::Hour || width == blocks.width());
            if !slices.is_empty() && (is_computed || blocks.store_summaries(width)) {
                slices = try_width(width, &slices)?;
                tried = Some(width);
            }
        }
        let first_raw = self.readings.spec.retention.expiry.raw.start();
        if tried == Some(Width::Bucket) || self.readings.time.first >= first_raw {
            return Ok(slices);
        }
        // Expired readings may still be stored, but must answer only as their buckets would.
        let part = |first, last| {
            let clip = move |it: &BlockSlice| BlockSlice {
                time: it.time.intersection(TimeRange { first, last }),
                ..*it
            };
            Vec::from_iter(slices.iter().map(clip).filter(|it| !it.time.is_empty()))
        };
        let (expired, mut left) = (part(i64::MIN, first_raw - 1), part(first_raw, i64::MAX));
        if !expired.is_empty() {
            left.extend(try_width(Width::Bucket, &expired)?);
            left.sort_by_key(|slice| (slice.block, slice.time.first));
        }
        Ok(left)
    }

    /// The slices of some blocks in which the blocks' summaries show that readings may match.
    pub(super) fn matching_slices(&self, blocks: &Blocks<'_>) -> Result<Vec<BlockSlice>> {
        match self.filter().accepts_everything() {
            true => Ok(self.slices(blocks)),
            false => self.try_summaries(blocks, self.slices(blocks), Width::Span, |_, _| Ok(())),
        }
    }
}

impl<'a> Scan<'a> {
    /// The matching readings of `slices`, which are in order of block and time. No table is empty.
    pub(super) fn tables(
        &'a self,
        mut blocks: Blocks<'a>,
        slices: Vec<BlockSlice>,
    ) -> Result<impl Iterator<Item = Result<Rc<Table<'a>>>> + use<'a>> {
        self.check_raw(&slices)?;
        if !slices.is_empty() {
            blocks.pin_readings()?;
        }
        let blocks = Rc::new(blocks);
        let mut done = 0;
        let tables = std::iter::from_fn(move || {
            let start = done;
            done += self.slices_in_a_table(&blocks, &slices[start..]);
            (done > start).then(|| self.table(&blocks, &slices[start..done]))
        });
        Ok(tables.filter(|table| !table.as_ref().is_ok_and(|it| it.len() == 0)))
    }

    /// How many of some slices, from the first, make a table.
    pub(super) fn slices_in_a_table(&self, blocks: &Blocks<'_>, slices: &[BlockSlice]) -> usize {
        let mut rows = 0;
        let has_room = |same: &&[BlockSlice]| {
            let before = rows;
            rows += self.rows_to_decode(blocks, same);
            before < TABLE_ROWS
        };
        slices.chunk_by(|a, b| a.block == b.block).take_while(has_room).map(<[_]>::len).sum()
    }

    /// Refuses slices that have expired.
    pub(super) fn check_raw(&self, slices: &[BlockSlice]) -> Result<()> {
        let earliest = slices.iter().map(|slice| slice.time.first).min();
        earliest.map_or(Ok(()), |time| self.readings.check_raw(time.max(self.readings.time.first)))
    }

    /// The same as one table.
    pub(super) fn table(
        &'a self,
        blocks: &Rc<Blocks<'a>>,
        slices: &[BlockSlice],
    ) -> Result<Rc<Table<'a>>> {
        self.host.check()?;

        let mut table = Table::of_blocks(&self.context, blocks, slices);
        self.stats.add(Counter::BlocksDecoded, table.runs.len());

        if !slices
            .iter()
            .all(|slice| self.context.wanted(slice).covers(blocks.time(slice.block as usize)))
        {
            table = table.select(table.rows_within(blocks, slices)?);
        }
        self.stats.add(Counter::Readings, table.len());
        if slices.iter().all(|slice| slice.passes_filter) {
            Ok(table)
        } else {
            table.filter(self.filter())
        }
    }
}
