//! Each device's first and last hour.
//!
//! The index is stored in pages of neighbouring devices, each under its last device's key, and the
//! final page under [`Point::max`]. A flush rewrites only the pages that it changes, which for a
//! steady fleet is once an hour. A device with no data left stays until a full compaction.

use rocksdb::WriteBatch;
use sonde_model::{Batch, CollectionId, DeviceSet, Dictionary, Hour, Point};

use crate::codec::bytes::{FORMAT, Reader};
use crate::codec::{integers, names};
use crate::error::Result;
use crate::store::View;
use crate::store::keys::{self, Table};

const PAGE_DEVICES: usize = 4096;

/// Devices with the first and last hour in which each has readings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceIndex {
    devices: Dictionary,
    hours: Vec<(Hour, Hour)>,
}

/// A device's key, first hour and last hour.
type Entry<'a> = (&'a [u8], Hour, Hour);

impl<'a> FromIterator<Entry<'a>> for DeviceIndex {
    /// Sorts the entries, and joins those of one device.
    fn from_iter<I: IntoIterator<Item = Entry<'a>>>(entries: I) -> Self {
        let mut entries = Vec::from_iter(entries);
        // The entries come as a few sorted lists, which a stable sort merely merges.
        entries.sort_by_key(|entry| entry.0);
        let mut index = Self::default();
        for same in entries.chunk_by(|a, b| a.0 == b.0) {
            let join = |a: Entry<'a>, b: &Entry| (a.0, a.1.min(b.1), a.2.max(b.2));
            index.push(same.iter().fold(same[0], join));
        }
        index
    }
}

impl DeviceIndex {
    /// The entries, in order of device key.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Entry<'_>> {
        self.devices.iter().zip(&self.hours).map(|(device, &(first, last))| (device, first, last))
    }

    /// Appends an entry, in any order. Collecting [`Self::iter`] sorts them again.
    #[inline]
    pub(crate) fn push(&mut self, (device, first, last): Entry) {
        self.devices.push(device);
        self.hours.push((first, last));
    }

    /// Appends an entry for each block of a sorted batch.
    pub(crate) fn push_blocks(&mut self, batch: &Batch) {
        for rows in batch.blocks() {
            let (device, first) = batch.identity(rows.start);
            self.push((device, Hour::of(first), Hour::of(batch.time[rows.end - 1])));
        }
    }

    /// The stored entries of `devices`.
    pub(crate) fn read(view: &View, collection: CollectionId, devices: &DeviceSet) -> Result<Self> {
        let mut index = Self::default();
        let Some(first) = devices.ranges().first() else { return Ok(index) };
        let end = Table::DeviceIndex.collection_bounds(collection).1;
        let mut pages = view.range((Table::DeviceIndex.key(collection, first.min.as_bytes()), end));
        let mut previous = Vec::new();
        while let Some((key, page)) = pages.peek()? {
            if devices.touches(&previous, keys::suffix(key)) {
                let page = Self::decode(page)?;
                for code in devices.matching_codes(&page.devices) {
                    let (first, last) = page.hours[code as usize];
                    index.push((page.devices.get(code), first, last));
                }
            }
            previous = keys::suffix(key).to_vec();
            pages.advance();
        }
        Ok(index)
    }

    /// Adds to `commit` the pages that change when these entries are merged into the stored ones.
    pub(crate) fn store(
        &self,
        view: &View,
        id: CollectionId,
        commit: &mut WriteBatch,
    ) -> Result<()> {
        let sorted = Self::from_iter(self.iter());
        let mut added = sorted.iter().peekable();
        let mut pages = view.range(Table::DeviceIndex.collection_bounds(id));
        let end = Point::max();
        while added.peek().is_some() {
            let page = pages.peek()?;
            let bound = page.map_or(end.as_bytes(), |(key, _)| keys::suffix(key));
            let is_final = bound == end.as_bytes();
            let fits = |entry: &Entry| is_final || entry.0 <= bound;
            if added.peek().is_some_and(fits) {
                let old = page.map(|(_, page)| Self::decode(page)).transpose()?.unwrap_or_default();
                let mut entries = Vec::from_iter(old.iter());
                while let Some(entry) = added.next_if(fits) {
                    entries.push(entry);
                }
                let new = Self::from_iter(entries);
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

    /// Adds the entries to `commit` as pages of equal size, the last of them under `bound`.
    pub(crate) fn write_pages(&self, id: CollectionId, bound: &[u8], commit: &mut WriteBatch) {
        let entries = Vec::from_iter(self.iter());
        let count = entries.len().div_ceil(PAGE_DEVICES);
        let mut pages = entries.chunks(entries.len().div_ceil(count)).peekable();
        while let Some(page) = pages.next() {
            let last = if pages.peek().is_some() { page[page.len() - 1].0 } else { bound };
            let mut out = vec![FORMAT];
            names::encode_dictionary(&page.iter().map(|entry| entry.0).collect(), &mut out);
            integers::encode_all(page.iter().map(|(_, first, _)| first.0), &mut out);
            integers::encode_all(page.iter().map(|(_, _, last)| last.0), &mut out);
            commit.put(Table::DeviceIndex.key(id, last), out);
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
