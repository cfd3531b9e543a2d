//! A replica at one instant.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use sonde_model::{
    CollectionId, DeviceSet, Hour, KeyRange, Point, Projection, Region, ShardKey, TimeRange,
};

use crate::directory::Run;
use crate::documents::{self, Documents, Overlay};
use crate::erasure::{self, Erasure, spared};
use crate::error::Result;
use crate::head::{Arrivals, Head};
use crate::keys::{self, RunKey, Space};
use crate::roster::Roster;
use crate::scan::{Scan, Source};
use crate::segment::Remnant;
use crate::store::{Entries, View};

pub struct Snapshot<'a> {
    pub(crate) view: View<'a>,
    /// Oldest first.
    pub(crate) heads: Vec<Head>,
    pub(crate) head_rows_scanned: &'a AtomicUsize,
    pub(crate) region: Option<Region>,
}

impl Snapshot<'_> {
    /// The same with no readings outside a region.
    pub fn within(self, region: Region) -> Self {
        Self { region: Some(region), ..self }
    }

    /// Lets go of other collections' unflushed readings, which it would keep in memory after their flush.
    pub fn of_collection(mut self, collection: CollectionId) -> Self {
        self.heads.iter_mut().for_each(|head| head.readings.retain(|&id, _| id == collection));
        self
    }

    /// Lets go of the heads' readings, so that a long walk through what is stored keeps none of
    /// them in memory after their flush.
    pub(crate) fn release_arrivals(&mut self) {
        self.heads.iter_mut().for_each(|head| head.readings.clear());
    }

    /// The devices that can be seen in an hour, in what is older than the head at `newer`.
    fn visible(&self, collection: CollectionId, hour: Hour, newer: usize) -> DeviceSet {
        let within =
            self.region.as_ref().map_or_else(DeviceSet::all, |region| region.devices(hour));
        spared(within, hour, self.heads[newer..].iter().filter_map(|it| it.erased.get(&collection)))
    }

    pub(crate) fn visible_in(&self, run: &Run, erasures: &[Erasure]) -> DeviceSet {
        let RunKey { collection, hour, .. } = run.key;
        spared(self.visible(collection, hour, 0), hour, erasure::over(erasures, run))
    }

    /// Each head's generation and readings, with the devices that can be seen in an hour of them.
    pub(crate) fn arrivals(
        &self,
        collection: CollectionId,
        hour: Hour,
    ) -> impl Iterator<Item = (u64, &Arrivals, DeviceSet)> {
        self.heads.iter().zip(1..).filter_map(move |(head, newer)| {
            let arrivals = head.readings.get(&collection)?;
            Some((head.generation, arrivals, self.visible(collection, hour, newer)))
        })
    }

    /// The heads' remnants of some hours, each with its head's generation and the devices that can
    /// be seen in it.
    pub(crate) fn remnants(
        &self,
        collection: CollectionId,
        (first, last): (Hour, Hour),
    ) -> impl Iterator<Item = (u64, &Remnant, DeviceSet)> {
        self.heads.iter().zip(1..).flat_map(move |(head, newer)| {
            let within = head.remnants.range((collection, first)..=(collection, last));
            within.flat_map(|(_, remnants)| remnants).map(move |remnant| {
                (head.generation, &**remnant, self.visible(collection, remnant.hour(), newer))
            })
        })
    }

    /// The hours within `time` that may hold readings, ascending.
    pub fn hours(&self, collection: CollectionId, time: TimeRange) -> Result<Vec<Hour>> {
        if time.is_empty() {
            return Ok(Vec::new());
        }
        let (first, last) = time.hours();
        let stored = self.view.range(keys::hours(collection, first, last));
        let mut hours =
            BTreeSet::from_iter(stored.map_all(|key, _| Ok(RunKey::decode(key)?.hour))?);
        for arrivals in self.heads.iter().filter_map(|head| head.readings.get(&collection)) {
            hours.extend(arrivals.hours(first, last).into_iter().map(|(hour, _)| hour));
        }
        hours.extend(self.remnants(collection, (first, last)).map(|it| it.1.hour()));
        if let Some(region) = self.region.as_ref().filter(|it| it.key() == ShardKey::Time) {
            hours.retain(|&hour| !region.devices(hour).is_empty());
        }
        Ok(hours.into_iter().collect())
    }

    /// Those of `devices` that have readings. It may also name devices and hours that were erased.
    pub fn roster(&self, collection: CollectionId, devices: &DeviceSet) -> Result<Roster> {
        let within = self.region.as_ref().map(|it| it.devices_ever().intersection(devices));
        let devices = within.as_ref().unwrap_or(devices);
        let mut roster = Roster::read(&self.view, collection, devices)?;
        let mut heads =
            self.heads.iter().filter_map(|head| head.readings.get(&collection)).peekable();
        let mut remnants = self.remnants(collection, TimeRange::ALL.hours()).peekable();
        if heads.peek().is_none() && remnants.peek().is_none() {
            return Ok(roster);
        }
        remnants.for_each(|(_, remnant, _)| remnant.enrol(devices, &mut roster));
        heads.for_each(|arrivals| arrivals.enrol(devices, &mut roster));
        Ok(roster.iter().collect())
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
        let runs = Run::list(&self.view, collection, hour, hour)?;
        let erasures = Erasure::list(&self.view, collection)?;
        let stored = |run| Source::stored(&self.view, self.visible_in(&run, &erasures), run);
        let mut sources: Vec<_> = runs.into_iter().map(stored).collect();
        for (_, arrivals, visible) in self.arrivals(collection, hour) {
            let run = arrivals.run(hour, &[devices, &visible], projection);
            self.head_rows_scanned.fetch_add(run.rows_examined, Ordering::Relaxed);
            sources.push(Source::Head(run));
        }
        for (_, remnant, visible) in self.remnants(collection, (hour, hour)) {
            sources.push(Source::Remnant { remnant: Some(remnant), visible });
        }
        Scan::new(sources, devices, time, projection.clone())
    }

    /// A plain collection's documents as BSON, in order of `_id`, for a range of their keys.
    pub fn documents<'s>(
        &'s self,
        collection: CollectionId,
        ids: &KeyRange,
    ) -> impl Iterator<Item = Result<Vec<u8>>> + use<'s> {
        let mut unflushed = BTreeMap::new();
        self.overlays(collection).for_each(|overlay| unflushed.extend(overlay.range(ids)));
        let stored = self.stored_documents(collection, ids);
        Documents { stored, unflushed: unflushed.into_iter().peekable() }
    }

    /// The least key of an `_id` within `ids`.
    pub fn first_id(&self, collection: CollectionId, ids: &KeyRange) -> Result<Option<Vec<u8>>> {
        let (mut stored, mut rest) = (self.stored_documents(collection, ids), ids.clone());
        loop {
            let on_disk = stored.peek()?.map(|(key, _)| keys::suffix(key));
            let in_heads = self.overlays(collection).filter_map(|overlay| overlay.first_id(&rest));
            let Some(least) = in_heads.chain(on_disk).min() else { return Ok(None) };
            if self.unflushed(collection, least) != Some(None) {
                return Ok(Some(least.to_vec()));
            }
            rest.min = Point::from_bytes(&[least, &[0]].concat());
            if on_disk == Some(least) {
                stored.advance();
            }
        }
    }

    /// The document with that key of an `_id`.
    pub fn document(&self, collection: CollectionId, id: &[u8]) -> Result<Option<Vec<u8>>> {
        if let Some(document) = self.unflushed(collection, id) {
            return Ok(document.map(<[u8]>::to_vec));
        }
        let stored = self.view.get(&Space::Documents.key(collection, id))?;
        stored.map(|value| documents::decode(&value)).transpose()
    }

    /// The last write to an `_id`, if the heads have one.
    fn unflushed(&self, collection: CollectionId, id: &[u8]) -> Option<Option<&[u8]>> {
        self.overlays(collection).rev().find_map(|overlay| overlay.get(id))
    }

    fn overlays(&self, collection: CollectionId) -> impl DoubleEndedIterator<Item = &Overlay> {
        self.heads.iter().filter_map(move |head| head.documents.get(&collection))
    }

    fn stored_documents(&self, collection: CollectionId, ids: &KeyRange) -> Entries<'_> {
        let key = |id: &[u8]| Space::Documents.key(collection, id);
        self.view.range((key(ids.min.as_bytes()), key(ids.max.as_bytes())))
    }
}
