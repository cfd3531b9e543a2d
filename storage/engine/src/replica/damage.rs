//! Finds damage, and keeps account of the segments that salvage could not read.
//!
//! A lost segment stays in the directory, so a query that needs it fails and no other does. It goes
//! once its readings have been written again, or its owner accepts the loss.

use std::collections::HashMap;

use rocksdb::WriteBatch;
use sonde_model::{Batch, CollectionId, Path, Period, Projection};

use super::Replica;
use crate::codec::bytes::{FORMAT, Reader, put_varint};
use crate::directory::{RangeTombstone, Run, Visibility};
use crate::error::{Damage, Result};
use crate::read::{Scan, Source};
use crate::segment::Series;
use crate::store::View;
use crate::store::keys::{RunKey, Table};

pub(super) struct LostSegment {
    pub run: Run,
    /// Its position in the run.
    at: usize,
    /// Runs of a higher sequence were written after the salvage.
    pub salvaged_at: u64,
}

/// What readings must have among them to stand for a lost block, or for a whole segment.
struct Expected {
    extent: Damage,
    readings: u64,
    /// The times of the first and last reading, until they are met.
    times: Vec<i64>,
    /// How many readings have each field.
    values: HashMap<Path, u64>,
}

pub(super) fn list(view: &View) -> Result<Vec<Damage>> {
    Ok(LostSegment::list(view)?.iter().map(|lost| lost.run.damage(lost.at)).collect())
}

pub(super) fn mark_lost(run: &Run, ordinal: u32, salvaged_at: u64, commit: &mut WriteBatch) {
    let mut value = vec![FORMAT];
    put_varint(&mut value, salvaged_at);
    commit.put(run.key.segment(Table::Damaged, ordinal), value);
}

impl LostSegment {
    pub fn list(view: &View) -> Result<Vec<Self>> {
        let found = view.range(Table::Damaged.bounds()).map_all(|key, value| {
            let (RunKey { collection, hour, .. }, salvaged_at) =
                (RunKey::decode(key)?, Reader::tagged(value)?.varint()?);
            Ok(Run::list(view, collection, (hour, hour))?.into_iter().find_map(|run| {
                let mut keys =
                    run.segments.iter().map(|it| run.key.segment(Table::Damaged, it.ordinal));
                let at = keys.position(|it| it == key)?;
                Some(Self { run, at, salvaged_at })
            }))
        })?;
        Ok(found.into_iter().flatten().collect())
    }

    pub fn overlaps(&self, collection: CollectionId, period: Period) -> bool {
        self.run.key.collection == collection && self.run.period.touches(period.hours())
    }

    /// One for each block if the segment's index is left, and otherwise one for all of it.
    fn expected(&self, view: &View) -> Vec<Expected> {
        let expect = |extent: Damage, readings: u64| {
            let times = vec![extent.time.first, extent.time.last];
            Expected { extent, readings, times, values: HashMap::new() }
        };
        let Ok(segment) = self.run.open_segment(view, self.at) else {
            return vec![expect(
                self.run.damage(self.at),
                self.run.segments[self.at].readings.into(),
            )];
        };
        let index = &segment.index;
        let mut all = Vec::from_iter(index.blocks().enumerate().map(|(at, (device, readings))| {
            expect(
                Damage::new(self.run.key.collection, (device, device), index.time(at)),
                readings.into(),
            )
        }));
        let (blocks, width) = (index.extents.all_blocks(), segment.period().width());
        let summaries = segment.summaries(&blocks, width, &Projection::All, Series::Skipped);
        for column in summaries.iter().flat_map(|it| &it.columns) {
            for (block, &count) in column.entries.iter().zip(&column.count) {
                *all[block as usize].values.entry(column.field.path.clone()).or_default() +=
                    u64::from(count);
            }
        }
        all
    }

    /// Whether the runs since the salvage have at least its readings' times and fields.
    fn is_rewritten(&self, view: &View) -> Result<bool> {
        let extent = self.run.damage(self.at);
        let (collection, devices, time) = (extent.collection, extent.device_set(), extent.time);
        let mut runs = Run::list(view, collection, time.hours())?;
        runs.retain(|run| run.sequence > self.salvaged_at && !run.is_expired);
        if runs.is_empty() || self.run.is_expired {
            return Ok(false);
        }
        let tombstones = RangeTombstone::list(view, collection)?;
        let source = |run: Run| {
            let hidden = RangeTombstone::hiding(&tombstones, &run);
            Source::stored(view, Visibility::new(run.period.hours(), None, hidden), run)
        };
        let mut expected = self.expected(view);
        for blocks in
            Scan::new(runs.into_iter().map(source).collect(), &devices, time, Projection::All)?
        {
            subtract(&blocks?.extract()?, &mut expected);
        }
        let is_met = |it: &Expected| {
            it.readings == 0 && it.times.is_empty() && it.values.values().all(|&left| left == 0)
        };
        Ok(expected.iter().all(is_met))
    }
}

/// Takes readings off what is expected of their blocks, which are in order of device.
fn subtract(batch: &Batch, expected: &mut [Expected]) {
    for row in 0..batch.len() {
        let (device, time) = batch.identity(row);
        let at = expected.partition_point(|it| it.extent.devices[1].as_bytes() < device);
        let Some(block) = expected.get_mut(at).filter(|it| it.extent.contains(device, time)) else {
            continue;
        };
        block.readings = block.readings.saturating_sub(1);
        block.times.retain(|&wanted| wanted != time);
        for &field in &batch.shapes[batch.shape[row] as usize] {
            if let Some(left) = block.values.get_mut(&batch.columns[field as usize].field.path) {
                *left = left.saturating_sub(1);
            }
        }
    }
}

impl Replica {
    /// Why a read of its files has failed, if one has. It should then be replaced, or salvaged.
    pub fn read_failure(&self) -> Option<&str> {
        self.store.fault()
    }

    /// Records a failure in a checkpoint, which shares this replica's files.
    pub fn note_read_failure(&self, failure: String) {
        self.store.note_fault(failure);
    }

    pub fn lost_segments(&self) -> Vec<Damage> {
        self.lost_segments.lock().clone()
    }

    pub fn is_damaged(&self) -> bool {
        self.read_failure().is_some() || !self.lost_segments.lock().is_empty()
    }

    /// Checks every stored block against its checksum.
    pub fn verify(&self) -> Result<()> {
        self.store.verify()
    }

    /// The same for about so many bytes on the disk itself. Returns where to go on from, or `None` at
    /// the end. The start is empty.
    pub fn scrub(&self, from: &[u8], bytes: usize) -> Result<Option<Vec<u8>>> {
        self.store.scrub(from, bytes)
    }

    /// Gives up a collection's lost segments, so that queries answer without them.
    pub fn accept_loss(&self, collection: CollectionId) -> Result<()> {
        let _alone = self.compacting.lock();
        self.drop_lost_segments(|lost, _| Ok(lost.run.key.collection == collection))
    }

    pub(super) fn drop_rewritten_segments(&self) -> Result<()> {
        self.drop_lost_segments(LostSegment::is_rewritten)
    }

    fn drop_lost_segments(
        &self,
        should_go: impl Fn(&LostSegment, &View) -> Result<bool>,
    ) -> Result<()> {
        if self.lost_segments.lock().is_empty() {
            return Ok(());
        }
        // From the last, so that the others keep their places in the list, which is read again since
        // several may share a run.
        for nth in (0..LostSegment::list(&self.store.view())?.len()).rev() {
            let view = self.store.view();
            let all = LostSegment::list(&view)?;
            match all.get(nth) {
                Some(lost) if should_go(lost, &view)? => self.drop_lost_segment(lost)?,
                _ => {}
            }
        }
        self.store.sync()?;
        *self.lost_segments.lock() = list(&self.store.view())?;
        Ok(())
    }

    fn drop_lost_segment(&self, LostSegment { run, at, .. }: &LostSegment) -> Result<()> {
        let (mut left, mut commit) = (run.emptied(), WriteBatch::default());
        for other in (0..run.segments.len()).filter(|other| other != at) {
            left.push(run.segments[other], run.devices(other));
        }
        left.store(&mut commit);
        run.delete_segment(run.segments[*at].ordinal, &mut commit);
        commit.delete(run.key.segment(Table::Damaged, run.segments[*at].ordinal));
        let mut heads = self.heads.write();
        // Its collection may have just been dropped.
        if self.store.view().get(&run.directory_key())?.is_some() {
            heads.changes(run.key.collection).periods.insert(run.period);
            self.store.write(commit)?;
        }
        self.backlog.add_stored(&self.store)
    }
}
