//! Walks a period's runs side by side, merging only the blocks that overlap.
//!
//! Every run is in order of position, that is of device and then time. The scan advances in
//! *windows*: a window ends where the first of the runs' current segments does, so it holds at most
//! a segment of each run however dense a device is, and less if there are many runs.
//!
//! Within a window, a block that overlaps no other and is wholly visible passes through untouched.
//! The rest are decoded, oldest run first, and merged. If any two of their readings share a device
//! and time, that takes all their columns, whatever the reader wants.
//! Summary segments overlap nothing, and follow one at a time.

use std::collections::VecDeque;
use std::ops::Range;

use sonde_model::{Batch, BatchBuilder, DeviceSet, OnConflict, Projection, TimeRange};

use super::{Blocks, Source};
use crate::error::Result;
use crate::segment::Segment;

/// About the most readings in a window, which a merge holds a few decoded copies of.
const WINDOW_ROWS: usize = 1 << 17;

/// A device's key and a time.
type Position = (Vec<u8>, i64);

/// A run's current segment.
struct Cursor<'a> {
    source: Source<'a>,
    blocks: Blocks<'a>,
    /// From the blocks' earliest time to their latest.
    time: TimeRange,
    /// The blocks of which only some hours are visible, ascending.
    partly_visible: Vec<usize>,
    /// How many of the blocks are dealt with.
    done: usize,
    /// Whether the last window ended inside block `done`.
    is_cut: bool,
    /// The segment's blocks that were found to overlap nothing.
    untouched: Vec<u32>,
}

/// What one cursor gives to a window's merge.
struct Overlap {
    blocks: Vec<u32>,
    /// Whether the first or last of them goes on outside the window.
    is_cut: bool,
}

impl Cursor<'_> {
    /// The end of the last block, or of an earlier one that completes `rows` more readings.
    fn end(&self, rows: usize) -> (&[u8], i64) {
        let Blocks { segment, selected, .. } = &self.blocks;
        let extents = &segment.index.extents;
        let limit = extents.get(selected[self.done] as usize).start + rows;
        let within = selected.partition_point(|&block| extents.get(block as usize).end < limit);
        let last = within.min(selected.len() - 1);
        (self.blocks.device(last), self.blocks.time(last).last)
    }

    /// The blocks not dealt with that begin no later than `end`.
    fn window(&self, end: (&[u8], i64)) -> Range<usize> {
        let index = &self.blocks.segment.index;
        let begins = |&at: &u32| (index.devices.get(at), index.first_time[at as usize]) <= end;
        self.done..self.done + self.blocks.selected[self.done..].partition_point(begins)
    }

    /// Moves on to `end`. `overlapping` says which of the blocks on the way must be merged.
    fn pass(&mut self, end: &Position, overlapping: Vec<bool>) -> Overlap {
        let window = self.done..self.done + overlapping.len();
        let mut blocks = Vec::new();
        for (block, overlaps) in window.clone().zip(overlapping) {
            let list = if overlaps { &mut blocks } else { &mut self.untouched };
            list.push(self.blocks.selected[block]);
        }
        let was_cut = self.is_cut;
        if let Some(last) = window.clone().next_back() {
            self.is_cut = (self.blocks.device(last), self.blocks.time(last).last) > (&end.0, end.1);
            self.done = window.end - usize::from(self.is_cut);
        }
        Overlap { blocks, is_cut: was_cut || self.is_cut }
    }

    /// Gives a head's segment all its columns. A stored segment always has them.
    fn load_all_columns(&mut self) {
        if let Source::Head(head) = &mut self.source
            && let Some(sorted) = head.reread_all_columns()
        {
            self.blocks.segment = Segment::in_memory(sorted.batch);
        }
    }
}

/// Yields each selected reading of a period in exactly one [`Blocks`], in no promised order.
pub struct Scan<'a> {
    devices: &'a DeviceSet,
    time: TimeRange,
    projection: Projection,
    rule: OnConflict,
    /// Oldest run first.
    cursors: Vec<Cursor<'a>>,
    /// The sources of summary segments, which are read once the cursors have ended.
    expired: Vec<Source<'a>>,
    /// Whether no two sources have segments, so that a device's blocks all come from one run.
    has_one_run: bool,
    /// Where the last window ended.
    reached: Position,
    ready: VecDeque<Blocks<'a>>,
    /// How many values the merges so far have changed.
    pub(crate) overwrites: u64,
}

impl<'a> Scan<'a> {
    /// `sources` are oldest first.
    pub(crate) fn new(
        sources: Vec<Source<'a>>,
        devices: &'a DeviceSet,
        time: TimeRange,
        projection: Projection,
    ) -> Result<Self> {
        let (expired, raw): (Vec<_>, _) = sources.into_iter().partition(|it| it.rule().is_none());
        let mut scan = Self {
            devices,
            time,
            projection,
            rule: raw.iter().find_map(Source::rule).unwrap_or_default(),
            cursors: Vec::new(),
            expired,
            has_one_run: false,
            reached: Position::default(),
            ready: VecDeque::new(),
            overwrites: 0,
        };
        raw.into_iter().try_for_each(|source| scan.resume(source))?;
        scan.has_one_run = scan.cursors.len() == 1 && scan.expired.is_empty();
        Ok(scan)
    }

    /// Adds a cursor on the source's next segment that has a selected block, if there is one.
    fn resume(&mut self, mut source: Source<'a>) -> Result<()> {
        while let Some(segment) = self.next_segment(&mut source)? {
            let index = &segment.index;
            let filter = source.filter();
            let device = |block: u32| (index.devices.get(block), index.devices.get(block));
            let is_selected = |&block: &u32| {
                let time = index.time(block as usize);
                self.time.overlaps(time) && filter.is_none_or(|it| it.touches(device(block), time))
            };
            let mut selected = self.devices.matching_codes(&index.devices);
            let time = index.whole_time;
            if filter.is_some() || !self.time.covers(time) {
                selected.retain(is_selected);
            }
            if selected.is_empty() {
                continue;
            }
            let mut partly_visible = Vec::new();
            if let Some(visible) = filter {
                let is_whole =
                    |block: u32| visible.covers(device(block), index.time(block as usize));
                partly_visible.extend((0..selected.len()).filter(|&at| !is_whole(selected[at])));
            }
            let blocks = Blocks::new(segment, selected, source.rule().is_none());
            let untouched = Vec::new();
            self.cursors.push(Cursor {
                source,
                blocks,
                time,
                partly_visible,
                done: 0,
                is_cut: false,
                untouched,
            });
            break;
        }
        Ok(())
    }

    fn next_segment(&mut self, source: &mut Source<'a>) -> Result<Option<Segment<'a>>> {
        match source {
            Source::Stored(run) => run.advance(self.devices, self.time),
            Source::Expired { segment, .. } => segment.take().map(Segment::in_head).transpose(),
            Source::Head(head) => Ok(head.next().map(|sorted| {
                self.overwrites += sorted.overwrites;
                Segment::in_memory(sorted.batch)
            })),
        }
    }

    /// The next window with every block merged, so that the batches come in order of position.
    pub(crate) fn next_merged(&mut self) -> Result<Option<Batch>> {
        let Some(end) = self.window_end() else { return Ok(None) };
        let everything = |cursor: &Cursor| vec![true; cursor.window((&end.0, end.1)).len()];
        let overlapping = self.cursors.iter().map(everything).collect();
        self.close_window(end, overlapping).map(Some)
    }

    fn window_end(&self) -> Option<Position> {
        let rows = WINDOW_ROWS / self.cursors.len().max(1);
        let (device, time) = self.cursors.iter().map(|cursor| cursor.end(rows)).min()?;
        Some((device.to_vec(), time))
    }

    fn step(&mut self) -> Result<()> {
        let is_intact = |it: &Cursor| it.done == 0 && !it.is_cut && it.partly_visible.is_empty();
        if matches!(&self.cursors[..], [only] if is_intact(only)) {
            let Cursor { source, blocks, .. } = self.cursors.remove(0);
            let are_whole = self.has_one_run && source.has_whole_devices();
            self.ready.push_back(Blocks { are_whole, ..blocks });
            return self.resume(source);
        }
        let Some(end) = self.window_end() else { return Ok(()) };
        let mut overlapping = self.find_overlaps((&end.0, end.1));
        self.include_enclosed(&mut overlapping);
        let merged = self.close_window(end, overlapping)?;
        if !merged.is_empty() {
            self.ready.push_back(Blocks::of_batch(merged));
        }
        Ok(())
    }

    /// For each cursor and each of its blocks in the window, whether it must be merged.
    fn find_overlaps(&self, end: (&[u8], i64)) -> Vec<Vec<bool>> {
        // The blocks that may overlap: device, time, cursor, and position in its window.
        let mut suspects = Vec::new();
        let mut overlapping = Vec::new();
        for (at, cursor) in self.cursors.iter().enumerate() {
            let window = cursor.window(end);
            // Runs mostly follow each other in time, which rules out nearly every block unsorted.
            let others = self.cursors.iter().enumerate().filter(|(other, _)| *other != at);
            let near = others.map(|(_, other)| other.time).filter(|it| it.overlaps(cursor.time));
            let near: Vec<TimeRange> = near.collect();
            let mut flags = Vec::from_iter((0..window.len()).map(|nth| nth == 0 && cursor.is_cut));
            for block in cursor.partly_visible.iter().filter(|block| window.contains(block)) {
                flags[block - window.start] = true;
            }
            overlapping.push(flags);
            if near.is_empty() {
                continue;
            }
            let suspect =
                |(nth, block)| (cursor.blocks.device(block), cursor.blocks.time(block), at, nth);
            let may_overlap = |(_, block): &(usize, usize)| {
                near.iter().any(|other| other.overlaps(cursor.blocks.time(*block)))
            };
            suspects.extend(window.enumerate().filter(may_overlap).map(suspect));
        }
        suspects.sort_by_key(|&(device, time, ..)| (device, time.first));
        let mut longest: Option<(&[u8], TimeRange, usize, usize)> = None;
        for suspect @ (device, time, at, nth) in suspects {
            match longest.filter(|other| other.1.last >= time.first && other.0 == device) {
                Some((_, other, other_at, other_nth)) => {
                    (overlapping[at][nth], overlapping[other_at][other_nth]) = (true, true);
                    longest = if time.last > other.last { Some(suspect) } else { longest };
                }
                None => longest = Some(suspect),
            }
        }
        overlapping
    }

    /// Flags the blocks that lie between two flagged ones of their device. Those two become one block,
    /// and no block may have another inside it.
    fn include_enclosed(&self, overlapping: &mut [Vec<bool>]) {
        let mut merged = Vec::new();
        for (Cursor { blocks, done, .. }, flags) in self.cursors.iter().zip(&*overlapping) {
            let flagged = (*done..).zip(flags).filter(|it| *it.1);
            merged.extend(flagged.map(|(block, _)| (blocks.device(block), blocks.time(block))));
        }
        if merged.len() < 2 {
            return;
        }
        merged.sort_by_key(|&(device, time)| (device, time.first));
        merged.dedup_by(|next, kept| {
            kept.1.last = if next.0 == kept.0 { kept.1.last.max(next.1.last) } else { kept.1.last };
            next.0 == kept.0
        });
        for (Cursor { blocks, done, .. }, flags) in self.cursors.iter().zip(overlapping) {
            for (block, flag) in (*done..).zip(flags).filter(|it| !*it.1) {
                let same = merged.binary_search_by_key(&blocks.device(block), |it| it.0);
                *flag = same.is_ok_and(|at| merged[at].1.overlaps(blocks.time(block)));
            }
        }
    }

    /// Merges the overlapping blocks up to `end`, and moves every cursor there.
    fn close_window(&mut self, end: Position, overlapping: Vec<Vec<bool>>) -> Result<Batch> {
        let cursors = self.cursors.iter_mut().zip(overlapping);
        let overlaps = Vec::from_iter(cursors.map(|(cursor, flags)| cursor.pass(&end, flags)));
        let mut copies = self.read_overlaps(&overlaps, &end, &self.projection.clone())?;
        if self.projection != Projection::All && copies.has_ties() {
            self.cursors.iter_mut().for_each(Cursor::load_all_columns);
            copies = self.read_overlaps(&overlaps, &end, &Projection::All)?;
        }
        self.reached = end;
        std::mem::take(&mut self.cursors).into_iter().try_for_each(|it| self.advance(it))?;
        let merged = copies.deduplicate(self.rule);
        self.overwrites += merged.overwrites;
        Ok(merged.batch)
    }

    /// The readings of each cursor's overlap within the window, by device and then oldest run first.
    fn read_overlaps(
        &mut self,
        overlaps: &[Overlap],
        end: &Position,
        projection: &Projection,
    ) -> Result<Batch> {
        let mut copies = BatchBuilder::default();
        for (cursor, overlap) in self.cursors.iter_mut().zip(overlaps) {
            if overlap.blocks.is_empty() {
                continue;
            }
            // The segment is read again for each window that ends inside it.
            cursor.blocks.segment.pin_readings()?;
            let mut batch = cursor.blocks.segment.read(&overlap.blocks, projection)?;
            let mut rows = match overlap.is_cut {
                true => rows_between(&batch, &self.reached, end),
                false => batch.all_rows(),
            };
            if let Some(visible) =
                cursor.source.filter().filter(|_| !cursor.partly_visible.is_empty())
            {
                rows.retain(|&row| {
                    let (device, time) = batch.identity(row as usize);
                    visible.contains(device, time)
                });
            }
            // The dictionaries are the whole segment's, and a builder would look up every entry.
            let has_foreign_text = batch.columns.iter().any(|it| it.dictionary.len() > rows.len());
            if rows.len() < batch.len() || has_foreign_text {
                batch = batch.take(&rows, &Projection::All);
            }

            copies.append(&batch);
        }
        let copies = copies.into_batch();
        if copies.is_empty() {
            return Ok(copies);
        }
        let (sorted, _) = copies.sort_by_device(&copies.all_rows());
        Ok(copies.take(&sorted, &Projection::All))
    }

    /// Puts a cursor back, on its next segment if it has finished this one.
    fn advance(&mut self, cursor: Cursor<'a>) -> Result<()> {
        if cursor.done < cursor.blocks.len() {
            self.cursors.push(cursor);
            return Ok(());
        }
        if !cursor.untouched.is_empty() {
            self.ready.push_back(Blocks { selected: cursor.untouched, ..cursor.blocks });
        }
        self.resume(cursor.source)
    }
}

/// The rows of a sorted batch after one position, and up to another.
fn rows_between(batch: &Batch, after: &Position, up_to: &Position) -> Vec<u32> {
    let mut rows = batch.all_rows();
    let reach = |rows: &[u32], (device, time): &Position| {
        rows.partition_point(|&row| batch.identity(row as usize) <= (device, *time))
    };
    rows.truncate(reach(&rows, up_to));
    rows.split_off(reach(&rows, after))
}

impl<'a> Iterator for Scan<'a> {
    type Item = Result<Blocks<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            let stepped = if self.cursors.is_empty() {
                let source = self.expired.pop()?;
                self.resume(source)
            } else {
                self.step()
            };
            if let Err(error) = stepped {
                self.cursors.clear();
                self.expired.clear();
                return Some(Err(error));
            }
        }
        self.ready.pop_front().map(Ok)
    }
}
