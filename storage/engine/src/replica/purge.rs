//! Removes deleted data from the disk.
//!
//! Applying a tombstone drops the segments inside it and rewrites those at its edges, so it writes
//! in proportion to the region and not to the replica. A full compaction also removes from the
//! device index the devices that have no data left, so that not even their names remain.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::Included;

use rocksdb::WriteBatch;
use sonde_model::{CollectionId, DeviceSet, Hour, Point};

use super::compaction::Compaction;
use crate::directory::{DeviceIndex, RangeTombstone, Run, Visibility};
use crate::error::Result;
use crate::store::View;
use crate::store::keys::{self, Table};

/// A cut by time rewrites every segment of a wide run, which must not all wait in memory.
const COMMIT_BYTES: usize = 2 << 20;

impl Compaction<'_> {
    /// Deletes what the stored tombstones hide, and then them.
    pub fn apply_tombstones(&self) -> Result<()> {
        let view = self.store.view();
        let collections = collections_in(&view, Table::Tombstones)?.into_iter();
        for collection in collections.filter(|&it| !self.is_damaged(it)) {
            let tombstones = RangeTombstone::list(&view, collection)?;
            for run in Run::list(&view, collection, Hour::ALL)? {
                if (self.should_stop)() {
                    return Ok(());
                }
                let hidden = RangeTombstone::hiding(&tombstones, &run);
                if !self.retain(&view, &run, &Visibility::new(run.period.hours(), None, hidden))? {
                    return Ok(());
                }
            }

            self.store.delete(tombstones.iter().map(|tombstone| tombstone.key(collection)))?;
            self.has_committed.set(true);
        }
        Ok(())
    }

    /// Rewrites the segments of a run that have anything but what is `kept`, a few in each commit.
    /// Returns false if it was told to stop first.
    pub fn retain(&self, view: &View, run: &Run, kept: &Visibility) -> Result<bool> {
        let mut left = run.emptied();
        let mut commit = WriteBatch::default();
        for (at, &entry) in run.segments.iter().enumerate() {
            if commit.size_in_bytes() >= COMMIT_BYTES {
                let mut so_far = left.clone();
                (at..run.segments.len())
                    .for_each(|at| so_far.push(run.segments[at], run.devices(at)));
                so_far.store(&mut commit);
                if !self.commit(run, run.period, std::mem::take(&mut commit))?
                    || (self.should_stop)()
                {
                    return Ok(!(self.should_stop)());
                }
            }
            let devices = run.devices(at);
            if kept.covers(devices, entry.time) {
                left.push(entry, devices);
                continue;
            } else if !kept.touches(devices, entry.time) {
                run.delete_segment(entry.ordinal, &mut commit);
                continue;
            }
            let segment = run.open_segment(view, at)?;
            let index = &segment.index;
            let device = |block: u32| (index.devices.get(block), index.devices.get(block));
            let mut blocks = index.extents.all_blocks();
            if blocks.iter().all(|&block| kept.covers(device(block), index.time(block as usize))) {
                left.push(entry, devices);
                continue;
            }
            blocks.retain(|&block| kept.touches(device(block), index.time(block as usize)));
            run.delete_segment(entry.ordinal, &mut commit);
            if blocks.is_empty() {
                continue;
            } else if run.is_expired {
                let rest = segment.summary_segment(&blocks, |_, _| true)?;
                left.put_expired(entry.ordinal, &rest, &mut commit);
            } else {
                let rest =
                    segment.extract_where(&blocks, |device, time| kept.contains(device, time))?;
                if !rest.is_empty() {
                    left.put_segment(entry.ordinal, &rest, &mut commit);
                }
            }
        }

        if !commit.is_empty() {
            left.store(&mut commit);
            self.commit(run, run.period, commit)?;
        }
        Ok(true)
    }

    pub fn prune_device_indexes(&self) -> Result<()> {
        let collections = collections_in(&self.store.view(), Table::DeviceIndex)?;
        let collections = collections.into_iter().filter(|&it| !self.is_damaged(it));
        let mut collections = collections.take_while(|_| !(self.should_stop)());
        collections.try_for_each(|collection| self.prune_device_index(collection))
    }

    fn prune_device_index(&self, collection: CollectionId) -> Result<()> {
        let view = self.store.view().uncached();
        let index = DeviceIndex::read(&view, collection, &DeviceSet::all())?;
        let mut unseen =
            index.iter().map(|(device, first, last)| (device, (first, last))).collect();
        let searched = Run::list(&view, collection, Hour::ALL)?;
        remove_present(&mut unseen, &view, &searched)?;
        if unseen.is_empty() {
            return Ok(());
        }

        // Flushes went on during that search. They wait now, while their own runs are searched.
        let _no_flush = self.replica.flushing.lock();
        let view = self.store.view();
        let searched = BTreeSet::from_iter(searched.iter().map(|run| run.key.number));
        let mut flushed = Run::list(&view, collection, Hour::ALL)?;
        flushed.retain(|run| !searched.contains(&run.key.number));
        unseen.values_mut().for_each(|hours| *hours = Hour::ALL);
        remove_present(&mut unseen, &view, &flushed)?;

        let current = DeviceIndex::read(&view, collection, &DeviceSet::all())?;
        let left = DeviceIndex::from_iter(current.iter().filter(|it| !unseen.contains_key(it.0)));
        let mut commit = WriteBatch::default();
        let pages = view.range(Table::DeviceIndex.collection_bounds(collection));
        pages.map_keys(|key| Ok(key.to_vec()))?.into_iter().for_each(|key| commit.delete(key));
        if left.iter().next().is_some() {
            left.write_pages(collection, Point::max().as_bytes(), &mut commit);
        }
        self.store.write(commit)
    }
}

pub(super) fn collections_in(view: &View, table: Table) -> Result<BTreeSet<CollectionId>> {
    view.range(table.bounds()).map_keys(keys::collection).map(BTreeSet::from_iter)
}

/// Removes the devices that `runs` have. Each device comes with the first and last hour to look in.
fn remove_present(
    devices: &mut BTreeMap<&[u8], (Hour, Hour)>,
    view: &View,
    runs: &[Run],
) -> Result<()> {
    // The newest run has most of a steady fleet, so few older segments need opening.
    for run in runs.iter().rev() {
        for at in 0..run.segments.len() {
            let (first, last) = run.devices(at);
            let mut within = devices.range::<[u8], _>((Included(first), Included(last)));
            if within.any(|(_, &hours)| run.period.touches(hours)) {
                for device in run.open_segment(view, at)?.index.devices.iter() {
                    devices.remove(device);
                }
            }
        }
    }
    Ok(())
}
