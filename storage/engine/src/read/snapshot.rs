//! A replica's readings at one instant.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use sonde_model::{
    CollectionId, DeviceSet, Hour, Period, Projection, Region, ShardKey, TimeRange, Width,
};

use super::{Scan, Source};
use crate::directory::{DeviceIndex, RangeTombstone, Run, Visibility};
use crate::error::Result;
use crate::head::{Head, Writes};
use crate::store::View;
/// A scan has a segment of each run open, and compares them all. A period with more narrower runs
/// than this is scanned in parts, each of which decodes its share of the wider runs anew.
const MAX_INNER_RUNS: usize = 64;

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

    /// The regions that the `stored` tombstones and those of the heads hide in a run.
    pub(crate) fn hidden_in<'s>(
        &'s self,
        run: &Run,
        stored: &'s [RangeTombstone],
    ) -> impl Iterator<Item = &'s Region> + use<'s> {
        let in_heads = Vec::from_iter(self.writes(run.key.collection).flat_map(|it| &it.tombstone));
        RangeTombstone::hiding(stored, run).chain(in_heads)
    }

    /// What may be read of a run within a period.
    pub(crate) fn visibility(
        &self,
        run: &Run,
        period: Period,
        stored: &[RangeTombstone],
    ) -> Visibility {
        let narrower = if period.contains(run.period) { run.period } else { period };
        Visibility::new(narrower.hours(), self.region.as_ref(), self.hidden_in(run, stored))
    }

    /// A collection's part of each head, with what may be read of it in some hours.
    pub(crate) fn visible_writes(
        &self,
        collection: CollectionId,
        hours: (Hour, Hour),
    ) -> impl Iterator<Item = (&Writes, Visibility)> {
        let all = self.writes(collection).enumerate();
        let filled = all.filter(|(_, it)| it.readings.is_some() || !it.expired.is_empty());
        filled.map(move |(at, writes)| {
            let newer = self.writes(collection).skip(at + 1).flat_map(|it| &it.tombstone);
            (writes, Visibility::new(hours, self.region.as_ref(), newer))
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

    /// Disjoint periods that hold all readings within `time`, ascending. Each is as wide as its
    /// widest run, as a rule.
    pub fn periods(&self, collection: CollectionId, time: TimeRange) -> Result<Vec<Period>> {
        if time.is_empty() {
            return Ok(Vec::new());
        }
        let (first, last) = time.hours();
        let mut runs = Run::periods(&self.view, collection, (first, last))?;
        for writes in self.writes(collection) {
            runs.extend(writes.readings.iter().flat_map(|buffer| buffer.periods((first, last))));
            runs.extend(writes.expired.range(first..=last).map(|(&hour, _)| Period::from(hour)));
        }
        runs.sort_unstable();
        let mut periods = Vec::new();
        add_scanned(&runs, (first, last), &mut periods);
        if let Some(region) = self.region.as_ref().filter(|it| it.key() == ShardKey::Time) {
            periods.retain(|it| it.width() > Width::Hour || !region.devices(it.first()).is_empty());
        }
        Ok(periods)
    }

    /// The hours of a period at which a chunk of its region may begin or end within a device, ascending.
    pub fn chunk_edges(&self, period: Period) -> Vec<Hour> {
        let mut hours = self.region.as_ref().map_or_else(Vec::new, |it| it.changes(period.hours()));
        hours.sort_unstable();
        hours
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

    /// The blocks of `devices` in any period that touch `time`. They come whole, and their readings
    /// outside `time` may be out of date. `projection` bounds what may be asked of them.
    pub fn scan<'s>(
        &'s self,
        collection: CollectionId,
        period: Period,
        devices: &'s DeviceSet,
        time: TimeRange,
        projection: &Projection,
    ) -> Result<Scan<'s>> {
        let mut sources = Vec::new();
        let time = time.intersection(period.time());
        if time.is_empty() {
            return Scan::new(sources, devices, time, projection.clone());
        }
        let (first, last) = time.hours();
        let tombstones = RangeTombstone::list(&self.view, collection)?;
        for run in Run::list(&self.view, collection, (first, last))? {
            let visible = self.visibility(&run, period, &tombstones);
            sources.push(Source::stored(&self.view, visible, run));
        }
        for (writes, visible) in self.visible_writes(collection, (first, last)) {
            if let Some(buffer) = &writes.readings {
                let run = buffer.run(&visible, devices, time, projection);
                self.head_rows_scanned.fetch_add(run.rows_examined, Ordering::Relaxed);
                sources.push(Source::Head(run));
            }
            for segment in writes.expired.range(first..=last).flat_map(|it| it.1) {
                sources.push(Source::Expired { segment: Some(segment), visible: visible.clone() });
            }
        }
        Scan::new(sources, devices, time, projection.clone())
    }
}

/// Adds the periods in which to scan some hours of runs, given the runs' sorted periods.
fn add_scanned(mut runs: &[Period], hours: (Hour, Hour), periods: &mut Vec<Period>) {
    while let Some(&outer) = runs.first() {
        let (within, rest) = runs.split_at(runs.partition_point(|&it| outer.contains(it)));
        let inner = &within[within.partition_point(|&it| it == outer)..];
        runs = rest;
        if inner.len() <= MAX_INNER_RUNS {
            periods.push(outer);
            continue;
        }
        let mut parts = Vec::from_iter(outer.parts().filter(|part| part.touches(hours)));
        parts.extend(inner);
        parts.sort_unstable();
        add_scanned(&parts, hours, periods);
    }
}
