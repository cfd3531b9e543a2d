//! A directory entry: one run, and where each of its segments begins and ends.

use rocksdb::WriteBatch;
use sonde_model::{
    Batch, CollectionId, DeviceSet, Dictionary, Hour, OnConflict, Period, TimeRange,
};

use crate::codec::bytes::{FORMAT, Reader, put_varint};
use crate::codec::{cells, names};
use crate::error::{Damage, Result, ensure};
use crate::segment::{self, BlockIndex, EncodedSegment, Segment, SummarySegment, Values};
use crate::store::View;
use crate::store::keys::{self, RunKey, Table};

/// The flags of a directory entry.
const EXPIRED: u8 = 1;
const KEEPS_TIES: u8 = 2;

/// Segments of one period, in order of device and time. Readings that share both are in one segment.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    /// Its `number` is the run's id.
    pub key: RunKey,
    pub period: Period,
    /// Orders the runs that overlap in time, oldest first. A merged run takes that of its newest input.
    pub sequence: u64,
    pub overwrites: u64,
    /// The collection's rule, repeated here so that compaction needs no catalog.
    pub rule: OnConflict,
    /// Whether its segments are [`SummarySegment`]s. Those overlap nothing, and are in no order.
    pub is_expired: bool,
    /// Whether format 2 stored it. Its key is then shorter, and it has no counts of blocks.
    pub is_format_2: bool,
    pub segments: Vec<SegmentEntry>,
    /// Each segment's first device, then its last.
    devices: Dictionary,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentEntry {
    /// The segment's number in its keys. A tombstone may have left gaps.
    pub ordinal: u32,
    pub readings: u32,
    pub blocks: u32,
    pub bytes: u64,
    /// As [`EncodedSegment::is_sparse`].
    pub is_sparse: bool,
    pub time: TimeRange,
}

impl Run {
    /// An empty run, whose sequence is its id.
    pub fn new(collection: CollectionId, period: Period, id: u64, rule: OnConflict) -> Self {
        Self {
            key: RunKey { collection, hour: period.first(), number: id },
            period,
            sequence: id,
            overwrites: 0,
            rule,
            is_expired: false,
            is_format_2: false,
            segments: Vec::new(),
            devices: Dictionary::default(),
        }
    }

    /// A collection's runs whose periods have any of some hours, oldest first.
    pub fn list(view: &View, collection: CollectionId, hours: (Hour, Hour)) -> Result<Vec<Self>> {
        let mut runs = map_entries(view, collection, hours, Self::decode)?;
        runs.sort_by_key(|run| run.sequence);
        Ok(runs)
    }

    /// Only the period of each of those runs, in no order.
    pub fn periods(
        view: &View,
        collection: CollectionId,
        hours: (Hour, Hour),
    ) -> Result<Vec<Period>> {
        map_entries(view, collection, hours, |key, _| keys::period(key))
    }

    /// From its earliest reading's time to its latest.
    pub fn time(&self) -> TimeRange {
        let times = || self.segments.iter().map(|segment| segment.time);
        let first = times().map(|time| time.first).min().unwrap_or(i64::MAX);
        TimeRange { first, last: times().map(|time| time.last).max().unwrap_or(i64::MIN) }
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
        let segment = Segment::open(view, self.key, self.segments[at].ordinal);
        segment.map_err(|cause| self.damage(at).because(cause))
    }

    /// What is lost if the segment at that position cannot be read.
    pub fn damage(&self, at: usize) -> Damage {
        Damage::new(self.key.collection, self.devices(at), self.segments[at].time)
    }

    /// Adds a sorted batch, which follows the run's earlier ones, as its next segment.
    pub fn put_segment(&mut self, ordinal: u32, batch: &Batch, writes: &mut WriteBatch) {
        if self.is_expired {
            return self.put_expired(ordinal, &SummarySegment::of(batch), writes);
        }
        let index = BlockIndex::of(batch);
        let EncodedSegment { values, is_sparse, .. } = segment::encode(batch, &index);
        let entry = self.put_values(ordinal, &index, &values, writes);
        self.push(SegmentEntry { is_sparse, ..entry }, index.ends());
    }

    pub fn put_expired(&mut self, ordinal: u32, segment: &SummarySegment, writes: &mut WriteBatch) {
        let entry = self.put_values(ordinal, &segment.index, &segment.values, writes);
        self.push(entry, segment.index.ends());
    }

    fn put_values(
        &self,
        ordinal: u32,
        index: &BlockIndex,
        values: &Values,
        writes: &mut WriteBatch,
    ) -> SegmentEntry {
        let before = writes.size_in_bytes();
        for (table, value) in values {
            writes.put(self.key.segment(*table, ordinal), value);
        }
        SegmentEntry {
            ordinal,
            readings: index.extents.total() as u32,
            blocks: index.len() as u32,
            bytes: (writes.size_in_bytes() - before) as u64,
            is_sparse: false,
            time: index.whole_time,
        }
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
        let mut key = keys::directory(self.key, self.period, self.sequence);
        if self.is_format_2 {
            key.truncate(keys::RUN_KEY_LEN);
        }
        key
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
        for segment in self.segments.iter().filter(|_| !self.is_format_2) {
            put_varint(&mut out, u64::from(segment.blocks) << 1 | u64::from(segment.is_sparse));
        }
        commit.put(self.directory_key(), out);
    }

    pub fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        let by_sequence = RunKey::decode(key)?;
        let period = keys::period(key)?;
        let is_format_2 = key.len() == keys::RUN_KEY_LEN;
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
            let bytes = reader.varint()?;
            segments.push(SegmentEntry {
                ordinal,
                readings,
                blocks: 0,
                bytes,
                is_sparse: false,
                time,
            });
        }
        let flags = if is_format_2 && reader.rest().is_empty() { 0 } else { reader.byte()? };
        for segment in segments.iter_mut().filter(|_| !is_format_2) {
            let both = reader.varint()?;
            (segment.blocks, segment.is_sparse) = ((both >> 1) as u32, both & 1 == 1);
        }
        let rule = if flags & KEEPS_TIES != 0 { OnConflict::Keep } else { OnConflict::Merge };
        let is_expired = flags & EXPIRED != 0;
        Ok(Self {
            key,
            period,
            sequence: by_sequence.number,
            overwrites,
            rule,
            is_expired,
            is_format_2,
            segments,
            devices,
        })
    }
}

/// Maps the key and value of each directory entry whose period has any hour from `first` to `last`.
fn map_entries<T>(
    view: &View,
    collection: CollectionId,
    (first, last): (Hour, Hour),
    map: impl Fn(&[u8], &[u8]) -> Result<T>,
) -> Result<Vec<T>> {
    // A run that begins before `first` is filed under the start of that hour's day or span.
    let starts = Vec::from_iter(Period::from(first).outward().map(Period::first));
    let bounds = |from| Table::Directory.hour_bounds(collection, (from, last));
    let mut entries = view.range(bounds(starts[starts.len() - 1]));
    let mut all = Vec::new();
    while let Some((key, value)) = entries.peek()? {
        let period = keys::period(key)?;
        if period.last() >= first {
            all.push(map(key, value)?);
        }
        match starts.iter().rfind(|&&start| start >= period.first()) {
            Some(&start) if start > period.first() => entries.skip_to(&bounds(start).0),
            _ => entries.advance(),
        }
    }
    Ok(all)
}
