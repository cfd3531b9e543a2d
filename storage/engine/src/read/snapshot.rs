//! A replica's readings at one instant.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use sonde_model::{CollectionId, DeviceSet, Hour, Projection, Region, ShardKey, TimeRange};

use super::{Scan, Source};
use crate::directory::{DeviceIndex, RangeTombstone, Run};
use crate::error::Result;
use crate::head::{Head, Writes};
use crate::store::View;
use crate::store::keys::{RunKey, Table};

pub struct Snapshot<'a> {
    pub(crate) view: View<'a>,
    /// Oldest first.
    pub(crate) heads: Vec<Head>,
    pub(crate) head_rows_scanned: &'a AtomicUsize,
    pub(crate) region: Option<Region>,
}

impl Snapshot<'_> {
    /// The same snapshot with no readings outside a region.
    pub fn within(self, region: Region) -> Self {
        Self { region: Some(region), ..self }
    }

    /// Lets go of other collections' unflushed readings, which it would keep in memory after their flush.
    pub fn of_collection(mut self, collection: CollectionId) -> Self {
        let all = self.heads.iter_mut().flat_map(|head| &mut head.collections);
        all.filter(|(id, _)| **id != collection).for_each(|(_, writes)| writes.readings = None);
        self
    }

    /// Lets go of the heads' readings, so that a long walk through stored data keeps none of them
    /// in memory after their flush.
    pub(crate) fn release_buffers(&mut self) {
        let all = self.heads.iter_mut().flat_map(|head| head.collections.values_mut());
        all.for_each(|writes| writes.readings = None);
    }

    /// A collection's part of each head, oldest first.
    pub(crate) fn writes(&self, id: CollectionId) -> impl DoubleEndedIterator<Item = &Writes> {
        self.heads.iter().filter_map(move |head| head.collections.get(&id))
    }

    /// The devices that the snapshot's region has in an hour.
    pub(crate) fn region_devices(&self, hour: Hour) -> DeviceSet {
        self.region.as_ref().map_or_else(DeviceSet::all, |region| region.devices(hour))
    }

    /// Those of `devices` that no tombstone hides in a run, given the `stored` tombstones.
    pub(crate) fn undeleted(
        &self,
        devices: DeviceSet,
        run: &Run,
        stored: &[RangeTombstone],
    ) -> DeviceSet {
        let devices = apply_tombstones(self.writes(run.key.collection), run.key.hour, devices);
        RangeTombstone::apply(stored, run, devices)
    }

    /// A collection's part of each head, with the devices that are visible in an hour of it.
    pub(crate) fn visible_writes(
        &self,
        collection: CollectionId,
        hour: Hour,
    ) -> impl Iterator<Item = (&Writes, DeviceSet)> {
        self.writes(collection).enumerate().map(move |(at, writes)| {
            let newer = self.writes(collection).skip(at + 1);
            (writes, apply_tombstones(newer, hour, self.region_devices(hour)))
        })
    }

    /// The hours from `first` to `last` of which the heads have anything.
    pub(crate) fn head_hours(
        &self,
        id: CollectionId,
        (first, last): (Hour, Hour),
    ) -> BTreeSet<Hour> {
        let mut hours = BTreeSet::new();
        for writes in self.writes(id) {
            hours.extend(writes.readings.iter().flat_map(|buffer| buffer.hours((first, last))));
            hours.extend(writes.expired.range(first..=last).map(|(hour, _)| hour));
        }
        hours
    }

    /// The hours within `time` that may hold readings, ascending.
    pub fn hours(&self, collection: CollectionId, time: TimeRange) -> Result<Vec<Hour>> {
        if time.is_empty() {
            return Ok(Vec::new());
        }
        let stored = self.view.range(Table::Directory.hour_bounds(collection, time.hours()));
        let mut hours = BTreeSet::from_iter(stored.map_keys(|key| Ok(RunKey::decode(key)?.hour))?);
        hours.extend(self.head_hours(collection, time.hours()));
        if let Some(region) = self.region.as_ref().filter(|it| it.key() == ShardKey::Time) {
            hours.retain(|&hour| !region.devices(hour).is_empty());
        }
        Ok(hours.into_iter().collect())
    }

    /// Those of `devices` that have readings. It may also name devices and hours that were deleted.
    pub fn device_index(&self, id: CollectionId, devices: &DeviceSet) -> Result<DeviceIndex> {
        let within = self.region.as_ref().map(|it| it.devices_ever().intersection(devices));
        let devices = within.as_ref().unwrap_or(devices);
        let mut index = DeviceIndex::read(&self.view, id, devices)?;
        let stored = index.iter().len();
        for writes in self.writes(id) {
            writes.readings.iter().for_each(|buffer| buffer.index_devices(devices, &mut index));
            for segment in writes.expired.values().flatten() {
                let wanted = segment.index.devices.iter().filter(|it| devices.contains(it));
                wanted.for_each(|device| index.push((device, segment.hour(), segment.hour())));
            }
        }
        Ok(if index.iter().len() == stored { index } else { index.iter().collect() })
    }

    /// The blocks of `devices` in an hour that touch `time`. They come whole, and their readings
    /// outside `time` may be out of date. `projection` bounds what may be asked of them.
    pub fn scan<'s>(
        &'s self,
        collection: CollectionId,
        hour: Hour,
        devices: &'s DeviceSet,
        time: TimeRange,
        projection: &Projection,
    ) -> Result<Scan<'s>> {
        let tombstones = RangeTombstone::list(&self.view, collection)?;
        let mut sources = Vec::new();
        for run in Run::list(&self.view, collection, (hour, hour))? {
            let visible = self.undeleted(self.region_devices(hour), &run, &tombstones);
            sources.push(Source::stored(&self.view, visible, run));
        }
        for (writes, visible) in self.visible_writes(collection, hour) {
            if let Some(buffer) = &writes.readings {
                let run = buffer.run(hour, &[devices, &visible], projection);
                self.head_rows_scanned.fetch_add(run.rows_examined, Ordering::Relaxed);
                sources.push(Source::Head(run));
            }
            for segment in writes.expired.get(&hour).into_iter().flatten() {
                sources.push(Source::Expired { segment: Some(segment), visible: visible.clone() });
            }
        }
        Scan::new(sources, devices, time, projection.clone())
    }
}

/// Those of `devices` that the tombstones of some heads leave in an hour.
fn apply_tombstones<'w>(
    heads: impl Iterator<Item = &'w Writes>,
    hour: Hour,
    devices: DeviceSet,
) -> DeviceSet {
    let regions = heads.flat_map(|writes| &writes.tombstone);
    regions.fold(devices, |left, region| left.without(&region.devices(hour)))
}
