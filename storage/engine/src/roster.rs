//! The directory's other half: each device's first and last hour.
//!
//! It is stored in pages of neighbouring devices, each under its last device's key, and the final
//! one under the end of the line. A flush rewrites only the pages that it changes, which for a
//! steady fleet is once an hour. A device that has nothing left stays until a full compaction.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::Included;

use rocksdb::WriteBatch;
use sonde_model::{CollectionId, DeviceSet, Dictionary, Hour, Point, TimeRange};

use crate::codec::bytes::{FORMAT, Reader};
use crate::codec::{integers, names};
use crate::directory::Run;
use crate::error::Result;
use crate::keys::{self, Space};
use crate::replica::Replica;
use crate::segment::Segment;
use crate::store::View;

const PAGE_DEVICES: usize = 4096;

/// Devices with the first and last hour in which each has readings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    devices: Dictionary,
    hours: Vec<(Hour, Hour)>,
}

/// A device's key, first hour and last hour.
type Entry<'a> = (&'a [u8], Hour, Hour);

impl<'a> FromIterator<Entry<'a>> for Roster {
    /// Sorts the entries, and joins those of one device.
    fn from_iter<I: IntoIterator<Item = Entry<'a>>>(entries: I) -> Self {
        let mut entries: Vec<Entry> = entries.into_iter().collect();
        // They come as a few sorted stretches, which a stable sort merely merges.
        entries.sort_by_key(|entry| entry.0);
        let mut roster = Self::default();
        for same in entries.chunk_by(|a, b| a.0 == b.0) {
            let join = |a: Entry<'a>, b: &Entry| (a.0, a.1.min(b.1), a.2.max(b.2));
            roster.push(same.iter().fold(same[0], join));
        }
        roster
    }
}

impl Roster {
    pub fn len(&self) -> usize {
        self.hours.len()
    }

    pub fn is_empty(&self) -> bool {
        self.hours.is_empty()
    }

    /// In order of device key.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        self.devices.iter().zip(&self.hours).map(|(device, &(first, last))| (device, first, last))
    }

    /// Keeps no order; collecting the entries restores it.
    #[inline]
    pub(crate) fn push(&mut self, (device, first, last): Entry) {
        self.devices.push(device);
        self.hours.push((first, last));
    }

    /// The stored entries of `devices`.
    pub(crate) fn read(view: &View, collection: CollectionId, devices: &DeviceSet) -> Result<Self> {
        let mut roster = Self::default();
        let Some(first) = devices.ranges().first() else { return Ok(roster) };
        let end = Space::Roster.collection_bounds(collection).1;
        let mut pages = view.range((Space::Roster.key(collection, first.min.as_bytes()), end));
        let mut previous = Vec::new();
        while let Some((key, page)) = pages.peek()? {
            if devices.touches(&previous, keys::suffix(key)) {
                let page = Self::decode(page)?;
                for code in devices.among(&page.devices) {
                    let (first, last) = page.hours[code as usize];
                    roster.push((page.devices.get(code), first, last));
                }
            }
            previous = keys::suffix(key).to_vec();
            pages.advance();
        }
        Ok(roster)
    }

    /// Adds to `commit` what merges these entries into the stored ones.
    pub(crate) fn store(
        &self,
        view: &View,
        id: CollectionId,
        commit: &mut WriteBatch,
    ) -> Result<()> {
        let (sorted, end): (Self, _) = (self.iter().collect(), Point::max());
        let mut news = sorted.iter().peekable();
        let mut pages = view.range(Space::Roster.collection_bounds(id));
        while news.peek().is_some() {
            let page = pages.peek()?;
            let bound = page.map_or(end.as_bytes(), |(key, _)| keys::suffix(key));
            let is_final = bound == end.as_bytes();
            let fits = |entry: &Entry| is_final || entry.0 <= bound;
            if news.peek().is_some_and(fits) {
                let old = page.map(|(_, page)| Self::decode(page)).transpose()?.unwrap_or_default();
                let mut entries: Vec<Entry> = old.iter().collect();
                while let Some(entry) = news.next_if(fits) {
                    entries.push(entry);
                }
                let new: Self = entries.into_iter().collect();
                if new != old {
                    new.write_pages(id, bound, commit);
                }
            }
            if !is_final {
                pages.advance();
            }
        }
        Ok(())
    }

    /// Writes even pages, the last of them under `bound`.
    fn write_pages(&self, collection: CollectionId, bound: &[u8], commit: &mut WriteBatch) {
        let entries: Vec<Entry> = self.iter().collect();
        let count = entries.len().div_ceil(PAGE_DEVICES);
        let mut pages = entries.chunks(entries.len().div_ceil(count)).peekable();
        while let Some(page) = pages.next() {
            let last = if pages.peek().is_some() { page[page.len() - 1].0 } else { bound };
            let (page, mut out): (Self, _) = (page.iter().copied().collect(), vec![FORMAT]);
            names::encode_dictionary(&page.devices, &mut out);
            integers::encode_all(page.hours.iter().map(|hours| hours.0.0), &mut out);
            integers::encode_all(page.hours.iter().map(|hours| hours.1.0), &mut out);
            commit.put(Space::Roster.key(collection, last), out);
        }
    }

    fn decode(page: &[u8]) -> Result<Self> {
        let mut reader = Reader::tagged(page)?;
        let devices = names::decode_dictionary(&mut reader)?;
        let first = integers::decode(&mut reader, devices.len())?;
        let last = integers::decode(&mut reader, devices.len())?;
        let hours = first.into_iter().zip(last).map(|(a, b)| (Hour(a as i32), Hour(b as i32)));
        Ok(Self { devices, hours: hours.collect() })
    }
}

impl Replica {
    /// Removes from the rosters the devices that no segment has, so that a deleted device leaves not
    /// even its name. Only a compaction may call it, since no run may change meanwhile.
    pub(crate) fn prune_rosters(&self, should_stop: &dyn Fn() -> bool) -> Result<()> {
        let pages = Space::Roster.bounds();
        let collections = self.store.view().range(pages).map_all(|key, _| keys::collection(key))?;
        for collection in BTreeSet::from_iter(collections) {
            if should_stop() {
                break;
            }
            self.prune_roster(collection)?;
        }
        Ok(())
    }

    fn prune_roster(&self, collection: CollectionId) -> Result<()> {
        let (first, last) = TimeRange::ALL.hours();
        let view = self.store.view().uncached();
        let roster = Roster::read(&view, collection, &DeviceSet::all())?;
        let mut absent = Absent(roster.iter().map(|entry| (entry.0, (entry.1, entry.2))).collect());
        let searched = Run::list(&view, collection, first, last)?;
        absent.remove_those_in(&view, &searched)?;
        if absent.0.is_empty() {
            return Ok(());
        }

        // Flushes have gone on during that search, and wait only for the search of their own runs.
        let _no_flush = self.flushing.lock();
        let view = self.store.view();
        let searched = BTreeSet::from_iter(searched.iter().map(|run| run.key.number));
        let mut flushed = Run::list(&view, collection, first, last)?;
        flushed.retain(|run| !searched.contains(&run.key.number));
        absent.0.values_mut().for_each(|hours| *hours = (first, last));
        absent.remove_those_in(&view, &flushed)?;

        let current = Roster::read(&view, collection, &DeviceSet::all())?;
        let left: Roster = current.iter().filter(|it| !absent.0.contains_key(it.0)).collect();
        let mut commit = WriteBatch::default();
        let pages = Space::Roster.collection_bounds(collection);
        for key in view.range(pages).map_all(|key, _| Ok(key.to_vec()))? {
            commit.delete(key);
        }
        if !left.is_empty() {
            left.write_pages(collection, Point::max().as_bytes(), &mut commit);
        }
        self.store.write(commit)
    }
}

/// Devices that are yet to be found in a segment, each with the first and last hour to look in.
struct Absent<'a>(BTreeMap<&'a [u8], (Hour, Hour)>);

impl Absent<'_> {
    /// It goes from the newest run, which has most of a steady fleet.
    fn remove_those_in(&mut self, view: &View, runs: &[Run]) -> Result<()> {
        for run in runs.iter().rev() {
            for at in 0..run.segments() {
                let (first, last) = run.devices(at);
                let mut within = self.0.range::<[u8], _>((Included(first), Included(last)));
                if within.any(|(_, hours)| (hours.0..=hours.1).contains(&run.key.hour)) {
                    for device in
                        Segment::open(view, run.key, run.ordinal(at))?.index.devices.iter()
                    {
                        self.0.remove(device);
                    }
                }
            }
        }
        Ok(())
    }
}
