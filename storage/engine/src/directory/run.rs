//! A directory entry: one run, and where each of its segments begins and ends.

use rocksdb::WriteBatch;
use sonde_model::{Batch, CollectionId, DeviceSet, Dictionary, Hour, OnConflict, TimeRange};

use crate::codec::bytes::{FORMAT, Reader, put_varint};
use crate::codec::{cells, names};
use crate::error::{Result, ensure};
use crate::segment::{self, BlockIndex, Segment, SummarySegment, Values};
use crate::store::View;
use crate::store::keys::{RunKey, Table};

/// The flags in the last byte of a directory entry.
const EXPIRED: u8 = 1;
const KEEPS_TIES: u8 = 2;

/// Segments of one hour, in order of device and time. Readings that share both are in one segment.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    /// Its `number` is the run's id.
    pub key: RunKey,
    /// Orders an hour's runs, oldest first. A merged run takes that of its newest input.
    pub sequence: u64,
    pub overwrites: u64,
    /// The collection's rule, repeated here so that compaction needs no catalog.
    pub rule: OnConflict,
    /// Whether its segments are [`SummarySegment`]s. Those overlap nothing, and are in no order.
    pub is_expired: bool,
    pub segments: Vec<SegmentEntry>,
    /// Each segment's first device, then its last.
    devices: Dictionary,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentEntry {
    /// The segment's number in its keys. A tombstone may have left gaps.
    pub ordinal: u32,
    pub readings: u32,
    pub bytes: u64,
    pub time: TimeRange,
}

impl Run {
    /// An empty run, whose sequence is its id.
    pub fn new(key: RunKey, rule: OnConflict) -> Self {
        let (segments, devices) = Default::default();
        Self {
            key,
            sequence: key.number,
            overwrites: 0,
            rule,
            is_expired: false,
            segments,
            devices,
        }
    }

    /// A collection's runs from one hour to another, by hour and then sequence.
    pub fn list(view: &View, collection: CollectionId, hours: (Hour, Hour)) -> Result<Vec<Self>> {
        view.range(Table::Directory.hour_bounds(collection, hours)).map_all(Self::decode)
    }

    pub fn readings(&self) -> u64 {
        self.segments.iter().map(|segment| u64::from(segment.readings)).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.bytes).sum()
    }

    /// The first and last device of the segment at that position.
    pub fn devices(&self, at: usize) -> (&[u8], &[u8]) {
        (self.devices.get(2 * at as u32), self.devices.get(2 * at as u32 + 1))
    }

    /// Whether the segment at that position may have any of `devices`.
    pub fn may_have(&self, at: usize, devices: &DeviceSet) -> bool {
        let (first, last) = self.devices(at);
        devices.touches(first, last)
    }

    pub fn open_segment<'v>(&self, view: &'v View, at: usize) -> Result<Segment<'v>> {
        Segment::open(view, self.key, self.segments[at].ordinal)
    }

    /// Adds a sorted batch, which follows the run's earlier ones, as its next segment.
    pub fn put_segment(&mut self, ordinal: u32, batch: &Batch, writes: &mut WriteBatch) {
        if self.is_expired {
            let SummarySegment { index, values } = SummarySegment::of(batch);
            return self.put_encoded(ordinal, &index, &values, writes);
        }
        let index = BlockIndex::of(batch);
        self.put_encoded(ordinal, &index, &segment::encode(batch, &index).0, writes);
    }

    pub fn put_encoded(
        &mut self,
        ordinal: u32,
        index: &BlockIndex,
        values: &Values,
        writes: &mut WriteBatch,
    ) {
        let before = writes.size_in_bytes();
        for (table, value) in values {
            writes.put(self.key.segment(*table, ordinal), value);
        }
        let bytes = (writes.size_in_bytes() - before) as u64;
        let readings = index.extents.total() as u32;
        let devices = (index.devices.get(0), index.devices.get(index.len() as u32 - 1));
        self.push(SegmentEntry { ordinal, readings, bytes, time: index.whole_time() }, devices);
    }

    /// Lists a segment that is stored already, given its first and last device.
    pub fn push(&mut self, segment: SegmentEntry, (first, last): (&[u8], &[u8])) {
        self.devices.push(first);
        self.devices.push(last);
        self.segments.push(segment);
    }

    /// The same run with no segments.
    pub fn emptied(&self) -> Self {
        Self { segments: Vec::new(), devices: Dictionary::default(), ..*self }
    }

    pub fn directory_key(&self) -> Vec<u8> {
        RunKey { number: self.sequence, ..self.key }.encode(Table::Directory)
    }

    /// Adds to `commit` the deletion of the run and its segments.
    pub fn delete(&self, commit: &mut WriteBatch) {
        commit.delete(self.directory_key());
        self.segments.iter().for_each(|segment| self.delete_segment(segment.ordinal, commit));
    }

    pub fn delete_segment(&self, ordinal: u32, commit: &mut WriteBatch) {
        Table::SEGMENT.iter().for_each(|&table| commit.delete(self.key.segment(table, ordinal)));
    }

    /// Adds the directory entry to `commit`. A run with no segments has its entry deleted.
    pub fn store(&self, commit: &mut WriteBatch) {
        if self.segments.is_empty() {
            return commit.delete(self.directory_key());
        }
        let mut out = vec![FORMAT];
        put_varint(&mut out, self.key.number);
        put_varint(&mut out, self.overwrites);
        names::encode_dictionary(&self.devices, &mut out);
        let times = self.segments.iter().flat_map(|it| [it.time.first, it.time.last]);
        cells::encode_time_list(times.collect(), &mut out);
        for segment in &self.segments {
            put_varint(&mut out, segment.ordinal.into());
            put_varint(&mut out, segment.readings.into());
            put_varint(&mut out, segment.bytes);
        }
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        out.push(flag(self.is_expired, EXPIRED) | flag(self.rule == OnConflict::Keep, KEEPS_TIES));
        commit.put(self.directory_key(), out);
    }

    pub fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        let by_sequence = RunKey::decode(key)?;
        let mut reader = Reader::tagged(value)?;
        let key = RunKey { number: reader.varint()?, ..by_sequence };
        let overwrites = reader.varint()?;
        let devices = names::decode_dictionary(&mut reader)?;
        ensure(devices.len() % 2 == 0, "half a segment in the directory")?;
        let mut segments = Vec::new();
        for &[first, last] in cells::decode_time_list(&mut reader, devices.len())?.as_chunks().0 {
            let ordinal = reader.varint()? as u32;
            let readings = reader.varint()? as u32;
            let time = TimeRange { first, last };
            segments.push(SegmentEntry { ordinal, readings, bytes: reader.varint()?, time });
        }
        let flags = reader.rest().first().copied().unwrap_or(0);
        let rule = if flags & KEEPS_TIES != 0 { OnConflict::Keep } else { OnConflict::Merge };
        let is_expired = flags & EXPIRED != 0;
        Ok(Self {
            key,
            sequence: by_sequence.number,
            overwrites,
            rule,
            is_expired,
            segments,
            devices,
        })
    }
}
