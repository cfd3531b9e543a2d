//! What a scan yields.

use std::ops::Range;

use sonde_model::{Batch, Column, ColumnSummaries, Projection, Summaries, TimeRange, Width};

use crate::error::Result;
use crate::segment::{Segment, Series, SummarySegment};

/// Blocks of one period, each of a different device, in order of device. A block's times overlap
/// those of no other block of its device in their scan, so summaries add. Nothing is decoded until it is asked for.
pub struct Blocks<'a> {
    pub(crate) segment: Segment<'a>,
    /// Which of the segment's blocks these are.
    pub(crate) selected: Vec<u32>,
    pub(super) are_whole: bool,
    pub(super) are_expired: bool,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(segment: Segment<'a>, selected: Vec<u32>, are_expired: bool) -> Self {
        Self { segment, selected, are_whole: false, are_expired }
    }

    /// The blocks of a sorted batch that is not stored.
    pub fn of_batch(batch: Batch) -> Self {
        let segment = Segment::in_memory(batch);
        let selected = segment.index.extents.all_blocks();
        Self::new(segment, selected, false)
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

    /// The narrowest width at which each block has one summary.
    pub fn width(&self) -> Width {
        self.segment.period().width()
    }

    /// Whether summaries of that width are stored. Any others are computed from the readings.
    pub fn store_summaries(&self, width: Width) -> bool {
        self.segment.stores_summaries(width)
    }

    /// Summaries whose devices are these blocks' numbers. They may have more columns than asked for.
    pub fn summaries(&self, width: Width, projection: &Projection) -> Result<Summaries> {
        self.summaries_with(width, projection, Series::Skipped)
    }

    pub fn summaries_with(
        &self,
        width: Width,
        projection: &Projection,
        series: Series,
    ) -> Result<Summaries> {
        self.segment.summaries(&self.selected, width, projection, series)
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
        let buckets = self.summaries(Width::Bucket, &Projection::NONE)?;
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

    /// Fetches their raw columns once for all later reads.
    pub fn pin_readings(&mut self) -> Result<()> {
        self.segment.pin_readings()
    }

    /// Decodes their readings within `time`, and lets go of the rest of their segment. `None` if there
    /// are none. A block that has none is left out, which renumbers those after it.
    pub fn into_decoded_within(
        self,
        time: TimeRange,
        projection: &Projection,
    ) -> Result<Option<Self>> {
        let pages = Vec::from_iter((0..self.len()).flat_map(|block| self.pages(block, time)));
        let batch = self.segment.read_pages(&pages, projection)?;
        let mut rows = batch.all_rows();
        rows.retain(|&row| time.contains(batch.time[row as usize]));
        let segment = Segment::in_memory(batch.take(&rows, &Projection::All));
        let selected = segment.index.extents.all_blocks();
        Ok((!rows.is_empty()).then_some(Self { segment, selected, ..self }))
    }

    /// The ascending `blocks` as a sorted batch, whose device `i` is that of `blocks[i]`.
    pub fn read(&self, blocks: &[u32], projection: &Projection) -> Result<Batch> {
        let blocks: Vec<u32> = blocks.iter().map(|&block| self.selected[block as usize]).collect();
        self.segment.read(&blocks, projection)
    }

    /// The pages of a block that may have readings within `time`. A page is the least that can be
    /// decoded, and those of later blocks have higher numbers.
    #[inline]
    pub fn pages(&self, block: usize, time: TimeRange) -> Range<u32> {
        self.segment.index.pages(self.selected[block], time)
    }

    #[inline]
    pub fn page_readings(&self, page: u32) -> u32 {
        self.segment.index.layout().extents.get(page as usize).len() as u32
    }

    /// The time of a page's first reading.
    pub fn page_start(&self, page: u32) -> i64 {
        self.segment.index.layout().origins[page as usize]
    }

    /// The ascending `pages` as a sorted batch.
    pub fn read_pages(&self, pages: &[u32], projection: &Projection) -> Result<Batch> {
        self.segment.read_pages(pages, projection)
    }

    /// Only the times of what [`Self::read_pages`] gives.
    pub fn read_times(&self, pages: &[u32]) -> Result<Vec<i64>> {
        self.segment.times(pages)
    }

    /// Only those of its columns that hold values.
    pub fn read_columns(&self, pages: &[u32], projection: &Projection) -> Result<Vec<Column>> {
        self.segment.columns(pages, projection)
    }
}
