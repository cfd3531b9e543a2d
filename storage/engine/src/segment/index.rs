//! A segment's blocks: whose they are, how many readings they have, and when.

use sonde_model::{Batch, Dictionary, Summaries, TimeRange};

use crate::codec::bytes::{MAX_VALUES, Reader};
use crate::codec::rows::Layout;
use crate::codec::series::Extents;
use crate::codec::{cells, names};
use crate::error::{Result, ensure};

pub(crate) struct BlockIndex {
    /// One for each block, ascending.
    pub devices: Dictionary,
    pub extents: Extents,
    pub first_time: Vec<i64>,
    pub last_time: Vec<i64>,
}

impl BlockIndex {
    /// Indexes a sorted batch within one hour.
    pub fn of(batch: &Batch) -> Self {
        let extents = Extents::new(batch.blocks().map(|rows| rows.len()));
        let devices = extents.iter().map(|rows| batch.identity(rows.start).0).collect();
        let first_time = extents.iter().map(|rows| batch.time[rows.start]).collect();
        let last_time = extents.iter().map(|rows| batch.time[rows.end - 1]).collect();
        Self { devices, extents, first_time, last_time }
    }

    /// The index of what is left of its blocks, given an entry for each that has anything left.
    pub fn narrowed_to(&self, hours: &Summaries) -> Self {
        Self {
            devices: hours.device.iter().map(|&block| self.devices.get(block)).collect(),
            extents: Extents::new(hours.readings.iter().map(|&count| count as usize)),
            first_time: hours.first_time.clone(),
            last_time: hours.last_time.clone(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.extents.len()
    }

    #[inline]
    pub fn time(&self, block: usize) -> TimeRange {
        TimeRange { first: self.first_time[block], last: self.last_time[block] }
    }

    /// From its earliest time to its latest.
    pub fn whole_time(&self) -> TimeRange {
        let first = self.first_time.iter().fold(i64::MAX, |least, &time| least.min(time));
        let last = self.last_time.iter().fold(i64::MIN, |most, &time| most.max(time));
        TimeRange { first, last }
    }

    /// Each block's device and number of readings.
    pub fn blocks(&self) -> impl Iterator<Item = (&[u8], u32)> {
        self.devices.iter().zip(self.extents.iter().map(|rows| rows.len() as u32))
    }

    pub fn layout(&self) -> Layout<'_> {
        Layout { extents: &self.extents, origins: &self.first_time }
    }

    /// Hourly summaries with no columns yet: an entry for each block.
    pub fn entries(&self) -> Summaries {
        Summaries {
            device: self.extents.all_blocks(),
            readings: self.extents.iter().map(|rows| rows.len() as u32).collect(),
            first_time: self.first_time.clone(),
            last_time: self.last_time.clone(),
            columns: Vec::new(),
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        names::encode_dictionary(&self.devices, out);
        self.extents.encode(out);
        cells::encode_time_list(self.first_time.clone(), out);
        cells::encode_time_list(durations(&self.first_time, &self.last_time), out);
    }

    pub fn decode(reader: &mut Reader) -> Result<Self> {
        let devices = names::decode_dictionary(reader)?;
        let extents = Extents::decode(reader, devices.len(), MAX_VALUES)?;
        ensure(extents.total() <= MAX_VALUES, "a bad block size")?;
        let first_time = cells::decode_time_list(reader, devices.len())?;
        let last_time = ends(&first_time, cells::decode_time_list(reader, devices.len())?);
        Ok(Self { devices, extents, first_time, last_time })
    }
}

pub(super) fn durations(first: &[i64], last: &[i64]) -> Vec<i64> {
    first.iter().zip(last).map(|(first, last)| last - first).collect()
}

/// The inverse of [`durations`].
pub(super) fn ends(first: &[i64], mut durations: Vec<i64>) -> Vec<i64> {
    durations.iter_mut().zip(first).for_each(|(time, first)| *time = time.wrapping_add(*first));
    durations
}
