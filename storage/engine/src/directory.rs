//! The directory: which hours hold data, in which runs, and where each run's segments begin and end.

use sonde_model::{CollectionId, Dictionary, Hour, TimeRange};

use crate::codec::bytes::{FORMAT, Reader, put_varint};
use crate::codec::{cells, names};
use crate::error::{Result, ensure};
use crate::keys::{self, RunKey, Space};
use crate::segment::BlockIndex;
use crate::store::View;

/// Segments of one hour, in order of device and time, with no identity twice.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    /// Its number is the run's id.
    pub key: RunKey,
    /// Orders an hour's runs, oldest first. A merged run takes its newest input's.
    pub age: u64,
    pub readings: u64,
    pub bytes: u64,
    pub overwrites: u64,
    /// Each segment's first device, then its last.
    devices: Dictionary,
    /// Each segment's earliest time, then its latest.
    times: Vec<i64>,
}

impl Run {
    pub fn new(key: RunKey, age: u64) -> Self {
        let (devices, times) = Default::default();
        Self { key, age, readings: 0, bytes: 0, overwrites: 0, devices, times }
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
        self.times.len() as u32 / 2
    }

    pub fn add_segment(&mut self, index: &BlockIndex, bytes: usize) {
        self.devices.push(index.devices.get(0));
        self.devices.push(index.devices.get(index.len() as u32 - 1));
        self.times.extend(index.first_time.iter().min());
        self.times.extend(index.last_time.iter().max());
        self.readings += index.extents.total() as u64;
        self.bytes += bytes as u64;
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

    pub fn encode(&self) -> Vec<u8> {
        let mut out = vec![FORMAT];
        for number in [self.key.number, self.readings, self.bytes, self.overwrites] {
            put_varint(&mut out, number);
        }
        names::encode_dictionary(&self.devices, &mut out);
        cells::encode_time_list(self.times.clone(), &mut out);
        out
    }

    fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        let (by_age, mut reader) = (RunKey::decode(key)?, Reader::tagged(value)?);
        let mut run = Self::new(RunKey { number: reader.varint()?, ..by_age }, by_age.number);
        (run.readings, run.bytes) = (reader.varint()?, reader.varint()?);
        run.overwrites = reader.varint()?;
        run.devices = names::decode_dictionary(&mut reader)?;
        ensure(run.devices.len() % 2 == 0, "half a segment in the directory")?;
        run.times = cells::decode_time_list(&mut reader, run.devices.len())?;
        Ok(run)
    }
}
