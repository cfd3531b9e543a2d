//! What a scan yields.

use sonde_model::{Batch, ColumnSummaries, Projection, Span, Summaries, TimeRange};

use crate::error::Result;
use crate::segment::{Segment, SummarySegment};

/// Blocks of one hour, each of a different device, in order of device. They share no device and
/// time with any others of their scan, so summaries add. Nothing is decoded until it is asked for.
pub struct Blocks<'a> {
    pub(super) segment: Segment<'a>,
    /// Which of the segment's blocks these are.
    pub(super) selected: Vec<u32>,
    pub(super) are_whole: bool,
    pub(super) are_expired: bool,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(segment: Segment<'a>, selected: Vec<u32>, are_expired: bool) -> Self {
        Self { segment, selected, are_whole: false, are_expired }
    }

    /// Whether they are encoded. Those from the head or from a merge are not.
    pub fn are_stored(&self) -> bool {
        self.segment.is_stored()
    }

    /// Whether expiry has rewritten them, here or on the replica that they came from.
    pub fn are_expired(&self) -> bool {
        self.are_expired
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

    /// All of them as a sorted batch, which holds nothing of any other block.
    pub fn extract(&self) -> Result<Batch> {
        self.segment.extract(&self.selected)
    }

    /// The same with only the readings whose device and time are kept.
    pub fn extract_where(&self, is_kept: impl Fn(&[u8], i64) -> bool) -> Result<Batch> {
        self.segment.extract_where(&self.selected, is_kept)
    }

    /// What expiry leaves of the buckets that are kept, if any is. `is_kept` is given a device and
    /// any time in a bucket.
    pub fn summary_segment_where(
        &self,
        is_kept: impl Fn(&[u8], i64) -> bool,
    ) -> Result<Option<SummarySegment>> {
        let buckets = self.summaries(Span::Bucket, &Projection::NONE)?;
        let mut entries = buckets.device.iter().zip(&buckets.first_time);
        if !entries.any(|(&block, &time)| is_kept(self.device(block as usize), time)) {
            return Ok(None);
        }
        self.segment.summary_segment(&self.selected, is_kept).map(Some)
    }

    /// What expiry leaves of them.
    pub fn summary_segment(&self) -> Result<SummarySegment> {
        self.segment.summary_segment(&self.selected, |_, _| true)
    }

    /// Whether a column of their summaries may stand for a decimal. It may decode that column.
    pub fn has_decimals(&self, column: &ColumnSummaries) -> Result<bool> {
        self.segment.has_decimals(column)
    }

    /// The ascending `blocks` as a sorted batch, whose device `i` is that of `blocks[i]`.
    pub fn read(&self, blocks: &[u32], projection: &Projection) -> Result<Batch> {
        let blocks: Vec<u32> = blocks.iter().map(|&block| self.selected[block as usize]).collect();
        self.segment.read(&blocks, projection)
    }
}
