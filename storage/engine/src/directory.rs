//! The directory: which hours hold data, in which runs, and where each run's segments begin and end.

use rocksdb::WriteBatch;
use sonde_model::{Batch, CollectionId, Dictionary, Hour, OnConflict, TimeRange};

use crate::codec::bytes::{FORMAT, Reader, put_varint};
use crate::codec::{cells, names};
use crate::error::{Result, ensure};
use crate::keys::{self, RunKey, Space};
use crate::segment::{self, BlockIndex, Remnant};
use crate::store::View;

/// The flags in the last byte of a directory entry.
const REMNANT: u8 = 1;
const KEEPS_TIES: u8 = 2;

/// Segments of one hour, in order of device and time. Readings that share both are in one segment.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    /// Its number is the run's id.
    pub key: RunKey,
    /// Orders an hour's runs, oldest first. A merged run takes its newest input's.
    pub age: u64,
    pub readings: u64,
    pub overwrites: u64,
    /// Its collection's, so that a compaction needs no other record of it.
    pub rule: OnConflict,
    /// Its segments are [`Remnant`]s. They overlap nothing, so they need be in no order.
    pub is_remnant: bool,
    /// Each segment's first device, then its last.
    devices: Dictionary,
    /// Each segment's earliest time, then its latest.
    times: Vec<i64>,
    segments: Vec<Stored>,
}

#[derive(Clone, Copy, Debug)]
struct Stored {
    /// Its place in the keys, where an erasure may have left gaps.
    ordinal: u32,
    readings: u32,
    bytes: u64,
}

impl Run {
    pub fn new(key: RunKey, age: u64, rule: OnConflict) -> Self {
        let (readings, overwrites, is_remnant, devices, times, segments) = Default::default();
        Self { key, age, readings, overwrites, rule, is_remnant, devices, times, segments }
    }

    /// The runs of a collection from hour `first` to hour `last`, by hour and then age.
    pub fn list(
        view: &View,
        collection: CollectionId,
        first: Hour,
        last: Hour,
    ) -> Result<Vec<Self>> {
        view.range(keys::hours(collection, first, last)).map_all(Self::decode)
    }

    pub fn segments(&self) -> u32 {
        self.segments.len() as u32
    }

    pub fn ordinal(&self, segment: u32) -> u32 {
        self.segments[segment as usize].ordinal
    }

    pub fn size(&self, segment: u32) -> u64 {
        self.segments[segment as usize].bytes
    }

    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.bytes).sum()
    }

    /// Adds a settled batch, which follows the run's earlier ones, as its next segment.
    pub fn put_segment(&mut self, ordinal: u32, batch: &Batch, writes: &mut WriteBatch) {
        if self.is_remnant {
            return self.put_remnant(ordinal, &Remnant::of(batch), writes);
        }
        let index = BlockIndex::of(batch);
        self.put(ordinal, &index, &segment::encode(batch, &index), writes);
    }

    pub fn put_remnant(&mut self, ordinal: u32, remnant: &Remnant, writes: &mut WriteBatch) {
        self.put(ordinal, &remnant.index, &remnant.values, writes);
    }

    fn put(
        &mut self,
        ordinal: u32,
        index: &BlockIndex,
        values: &[(Space, Vec<u8>)],
        writes: &mut WriteBatch,
    ) {
        let before = writes.size_in_bytes();
        for (space, value) in values {
            writes.put(self.key.segment(*space, ordinal), value);
        }
        self.devices.push(index.devices.get(0));
        self.devices.push(index.devices.get(index.len() as u32 - 1));
        self.times.extend(index.first_time.iter().min());
        self.times.extend(index.last_time.iter().max());
        let bytes = (writes.size_in_bytes() - before) as u64;
        self.push(Stored { ordinal, readings: index.extents.total() as u32, bytes });
    }

    /// Adds a segment of the same run's older entry, as it is.
    pub fn keep_segment(&mut self, older: &Self, segment: u32) {
        let ((first, last), time) = (older.devices(segment), older.time(segment));
        self.devices.push(first);
        self.devices.push(last);
        self.times.extend([time.first, time.last]);
        self.push(older.segments[segment as usize]);
    }

    fn push(&mut self, segment: Stored) {
        self.readings += u64::from(segment.readings);
        self.segments.push(segment);
    }

    /// A segment's first and last device.
    pub fn devices(&self, segment: u32) -> (&[u8], &[u8]) {
        (self.devices.get(2 * segment), self.devices.get(2 * segment + 1))
    }

    pub fn time(&self, segment: u32) -> TimeRange {
        let at = 2 * segment as usize;
        TimeRange { first: self.times[at], last: self.times[at + 1] }
    }

    pub fn directory_key(&self) -> Vec<u8> {
        RunKey { number: self.age, ..self.key }.encode(Space::Directory)
    }

    /// Adds to `commit` what removes it and its segments.
    pub fn delete(&self, commit: &mut WriteBatch) {
        commit.delete(self.directory_key());
        self.segments.iter().for_each(|segment| self.delete_segment(segment.ordinal, commit));
    }

    pub fn delete_segment(&self, ordinal: u32, commit: &mut WriteBatch) {
        Space::SEGMENT.iter().for_each(|&space| commit.delete(self.key.segment(space, ordinal)));
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![FORMAT];
        for number in [self.key.number, self.overwrites] {
            put_varint(&mut out, number);
        }
        names::encode_dictionary(&self.devices, &mut out);
        cells::encode_time_list(self.times.clone(), &mut out);
        for Stored { ordinal, readings, bytes } in self.segments.iter().copied() {
            [ordinal.into(), readings.into(), bytes]
                .into_iter()
                .for_each(|n| put_varint(&mut out, n));
        }
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        out.push(flag(self.is_remnant, REMNANT) | flag(self.rule == OnConflict::Keep, KEEPS_TIES));
        out
    }

    fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        let (by_age, mut reader) = (RunKey::decode(key)?, Reader::tagged(value)?);
        let key = RunKey { number: reader.varint()?, ..by_age };
        let mut run = Self::new(key, by_age.number, OnConflict::Merge);
        run.overwrites = reader.varint()?;
        run.devices = names::decode_dictionary(&mut reader)?;
        ensure(run.devices.len() % 2 == 0, "half a segment in the directory")?;
        run.times = cells::decode_time_list(&mut reader, run.devices.len())?;
        for _ in 0..run.devices.len() / 2 {
            let (ordinal, readings) = (reader.varint()? as u32, reader.varint()? as u32);
            run.push(Stored { ordinal, readings, bytes: reader.varint()? });
        }
        let flags = reader.rest().first().copied().unwrap_or(0);
        run.is_remnant = flags & REMNANT != 0;
        if flags & KEEPS_TIES != 0 {
            run.rule = OnConflict::Keep;
        }
        Ok(run)
    }
}
