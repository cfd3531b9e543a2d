//! A segment's blocks: whose they are, how many readings they have, and when.
//!
//! A *page* is the least that can be decoded. It is a whole block, except that the long blocks of a
//! day or a span have several, so that a query of one hour need not decode them all.

use std::ops::Range;

use sonde_model::{Batch, Dictionary, Summaries, TimeRange};

use crate::codec::bytes::{MAX_VALUES, Reader};
use crate::codec::rows::Layout;
use crate::codec::series::Extents;
use crate::codec::{cells, names};
use crate::error::{Result, ensure};

/// Each page stores its first value of each column apart, which adds about 2% to typical readings.
const PAGE_ROWS: usize = 512;

pub(crate) struct BlockIndex {
    /// One for each block, ascending.
    pub devices: Dictionary,
    pub extents: Extents,
    pub first_time: Vec<i64>,
    pub last_time: Vec<i64>,
    /// From its earliest time to its latest.
    pub whole_time: TimeRange,
    /// `None` if each block is one page.
    pages: Option<Pages>,
}

struct Pages {
    extents: Extents,
    first_time: Vec<i64>,
}

impl BlockIndex {
    fn new(
        devices: Dictionary,
        extents: Extents,
        first_time: Vec<i64>,
        last_time: Vec<i64>,
    ) -> Self {
        let first = first_time.iter().fold(i64::MAX, |least, &time| least.min(time));
        let last = last_time.iter().fold(i64::MIN, |most, &time| most.max(time));
        Self {
            devices,
            extents,
            first_time,
            last_time,
            whole_time: TimeRange { first, last },
            pages: None,
        }
    }

    /// The pages' rows, if any block is divided.
    fn page_extents(&self) -> Option<Extents> {
        let (first, last) = self.whole_time.hours();
        let lengths = |rows: Range<usize>| {
            rows.clone().step_by(PAGE_ROWS).map(move |it| PAGE_ROWS.min(rows.end - it))
        };
        let is_divided = first != last && self.extents.iter().any(|rows| rows.len() > PAGE_ROWS);
        is_divided.then(|| Extents::new(self.extents.iter().flat_map(lengths)))
    }

    /// Indexes a sorted batch.
    pub fn of(batch: &Batch) -> Self {
        let extents = Extents::new(batch.blocks().map(|rows| rows.len()));
        let devices = extents.iter().map(|rows| batch.identity(rows.start).0).collect();
        let first_time = extents.iter().map(|rows| batch.time[rows.start]).collect();
        let last_time = extents.iter().map(|rows| batch.time[rows.end - 1]).collect();
        let mut index = Self::new(devices, extents, first_time, last_time);
        index.pages = index.page_extents().map(|extents| Pages {
            first_time: extents.iter().map(|rows| batch.time[rows.start]).collect(),
            extents,
        });
        index
    }

    /// The index of what is left of its blocks, given an entry for each that has anything left.
    pub fn narrowed_to(&self, left: &Summaries) -> Self {
        let devices = left.device.iter().map(|&block| self.devices.get(block)).collect();
        let extents = Extents::new(left.readings.iter().map(|&count| count as usize));
        Self::new(devices, extents, left.first_time.clone(), left.last_time.clone())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.extents.len()
    }

    #[inline]
    pub fn time(&self, block: usize) -> TimeRange {
        TimeRange { first: self.first_time[block], last: self.last_time[block] }
    }

    /// Its first and last device.
    pub fn ends(&self) -> (&[u8], &[u8]) {
        (self.devices.get(0), self.devices.get(self.len() as u32 - 1))
    }

    /// Each block's device and number of readings.
    pub fn blocks(&self) -> impl Iterator<Item = (&[u8], u32)> {
        self.devices.iter().zip(self.extents.iter().map(|rows| rows.len() as u32))
    }

    /// How the rows divide into pages.
    pub fn layout(&self) -> Layout<'_> {
        match &self.pages {
            Some(Pages { extents, first_time }) => Layout { extents, origins: first_time },
            None => Layout { extents: &self.extents, origins: &self.first_time },
        }
    }

    /// The pages of a block that may have readings within `time`. There is at least one.
    #[inline]
    pub fn pages(&self, block: u32, time: TimeRange) -> Range<u32> {
        let Some(Pages { extents, first_time }) = &self.pages else { return block..block + 1 };
        let rows = self.extents.get(block as usize);
        let first = extents.block_of(rows.start);
        let later = &first_time[first + 1..first + rows.len().div_ceil(PAGE_ROWS)];
        // Readings of one time may lie on both sides of a page's start.
        let start = first + later.partition_point(|&it| it < time.first);
        let last = first + later.partition_point(|&it| it <= time.last);
        start as u32..last.max(start) as u32 + 1
    }

    pub fn all_pages(&self, blocks: &[u32]) -> Vec<u32> {
        let always = TimeRange { first: i64::MIN, last: i64::MAX };
        blocks.iter().flat_map(|&block| self.pages(block, always)).collect()
    }

    pub fn block_of(&self, page: u32) -> u32 {
        self.pages
            .as_ref()
            .map_or(page, |it| self.extents.block_of(it.extents.get(page as usize).start) as u32)
    }

    /// Summaries with no columns yet: an entry for each block.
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
        if let Some(pages) = &self.pages {
            cells::encode_time_list(pages.first_time.clone(), out);
        }
    }

    pub fn decode(reader: &mut Reader) -> Result<Self> {
        let devices = names::decode_dictionary(reader)?;
        let extents = Extents::decode(reader, devices.len(), MAX_VALUES)?;
        ensure(extents.total() <= MAX_VALUES, "a bad block size")?;
        let first_time = cells::decode_time_list(reader, devices.len())?;
        let last_time = ends(&first_time, cells::decode_time_list(reader, devices.len())?);
        let mut index = Self::new(devices, extents, first_time, last_time);
        if let Some(extents) = index.page_extents() {
            index.pages = Some(Pages {
                first_time: cells::decode_time_list(reader, extents.len())?,
                extents,
            });
        }
        Ok(index)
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
