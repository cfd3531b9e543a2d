//! What a scan yields.

use sonde_model::{Batch, ColumnSummaries, Projection, Span, Summaries, TimeRange};

use crate::error::Result;
use crate::segment::{Remnant, Segment};

/// Blocks of one hour, each of a different device, in order of device. They share no device and
/// time with any others of their scan, so summaries add. Nothing is decoded until it is asked for.
pub struct Blocks<'a> {
    pub(crate) segment: Segment<'a>,
    /// Which of the segment's blocks these are.
    pub(crate) selected: Vec<u32>,
    pub(crate) are_whole: bool,
    pub(crate) are_remnants: bool,
}

impl Blocks<'_> {
    /// False if their readings are held decoded.
    pub fn are_stored(&self) -> bool {
        self.segment.is_stored()
    }

    /// Whether expiry has rewritten them, here or on the replica that they came from.
    pub fn are_remnants(&self) -> bool {
        self.are_remnants
    }

    /// Whether it is known that the scan has no other block of any of these devices.
    pub fn are_whole(&self) -> bool {
        self.are_whole
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.selected.len()
    }

    pub fn is_empty(&self) -> bool {
        self.selected.is_empty()
    }

    #[inline(always)]
    pub fn device(&self, block: usize) -> &[u8] {
        self.segment.index.devices.get(self.selected[block])
    }

    #[inline]
    pub fn readings(&self, block: usize) -> u32 {
        self.segment.index.extents.get(self.selected[block] as usize).len() as u32
    }

    /// The times of a block's first and last reading.
    #[inline]
    pub fn time(&self, block: usize) -> TimeRange {
        self.segment.index.time(self.selected[block] as usize)
    }

    /// Summaries whose devices are these blocks' numbers. They may have more columns than asked for.
    pub fn summaries(&self, span: Span, projection: &Projection) -> Result<Summaries> {
        self.segment.summaries(&self.selected, span, projection)
    }

    /// All of them as a settled batch, which holds nothing of any other block.
    pub fn extract(&self) -> Result<Batch> {
        self.segment.extract(&self.selected)
    }

    /// The same with only the readings whose device and time are kept.
    pub fn extract_where(&self, is_kept: impl Fn(&[u8], i64) -> bool) -> Result<Batch> {
        self.segment.extract_where(&self.selected, is_kept)
    }

    /// The remnant of the buckets that are kept, if any is. `is_kept` is given a device and any
    /// time in a bucket.
    pub fn remnant_where(&self, is_kept: impl Fn(&[u8], i64) -> bool) -> Result<Option<Remnant>> {
        let buckets = self.summaries(Span::Bucket, &Projection::NONE)?;
        let mut entries = buckets.device.iter().zip(&buckets.first_time);
        if !entries.any(|(&block, &time)| is_kept(self.device(block as usize), time)) {
            return Ok(None);
        }
        self.segment.remnant_of_buckets(&self.selected, is_kept).map(Some)
    }

    /// All of them as they are once their readings have expired.
    pub fn remnant(&self) -> Result<Remnant> {
        self.segment.remnant(&self.selected)
    }

    /// Whether a column of their summaries may stand for a decimal. It may decode that column.
    pub fn has_decimals(&self, column: &ColumnSummaries) -> Result<bool> {
        self.segment.has_decimals(column)
    }

    /// The ascending `blocks` as a settled batch, whose device `i` is that of `blocks[i]`.
    pub fn read(&self, blocks: &[u32], projection: &Projection) -> Result<Batch> {
        let blocks: Vec<u32> = blocks.iter().map(|&block| self.selected[block as usize]).collect();
        self.segment.read(&blocks, projection)
    }
}
