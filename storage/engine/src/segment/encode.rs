//! Encodes a segment, and decides which of its summaries are worth storing.

use sonde_model::{Batch, Period, Summaries, Width};

use super::{BlockIndex, Scales, Values, summaries};
use crate::codec::bytes::FORMAT;
use crate::codec::rows;
use crate::store::keys::Table;

/// A summary is five numbers a field. With fewer readings each than this, the summaries of blocks
/// or of buckets would add over a fifth to the size and save little work.
const MIN_READINGS_PER_SUMMARY: usize = 24;
/// The same for the hours and days within a block, which only make some queries faster.
const MIN_READINGS_PER_HOUR_OR_DAY: usize = 64;
/// Squares take eight bytes a field, since no decimal scale suits them.
const MIN_READINGS_FOR_SQUARES: usize = 256;
/// A summary of a series takes about as much as the rest of a summary.
const MIN_READINGS_FOR_SERIES: usize = 128;
/// The numbers of this many readings take no more room than their summary.
const READINGS_AS_LARGE_AS_A_SUMMARY: usize = 6;

/// The byte of a segment's index that says which summaries are stored.
///
/// Its low bits are 0 for none, 1 for those of blocks, and 2 for those of buckets too. A segment
/// with no readings has both, and a higher number.
#[derive(Clone, Copy)]
pub(super) struct StoredSummaries(pub u8);

impl StoredSummaries {
    const HOURS: u8 = 0x10;
    const DAYS: u8 = 0x20;

    pub fn level(self) -> u8 {
        self.0 & 0x0f
    }

    pub fn has_blocks(self) -> bool {
        self.level() >= 1
    }

    /// For a width that is less than the segment's own.
    pub fn has(self, width: Width) -> bool {
        match width {
            Width::Bucket => self.level() >= 2,
            Width::Hour => self.0 & Self::HOURS != 0,
            Width::Day | Width::Span => self.0 & Self::DAYS != 0,
        }
    }
}

/// Where summaries are kept whose width is less than their segment's.
pub(super) fn table_of(width: Width) -> Table {
    match width {
        Width::Bucket => Table::Buckets,
        Width::Hour => Table::Hours,
        Width::Day | Width::Span => Table::Days,
    }
}

pub(crate) struct EncodedSegment {
    pub values: Values,
    pub(super) scales: Scales,
    /// Whether its five-minute summaries would be no smaller than it is, so that expiring its raw
    /// readings would free nothing.
    pub is_sparse: bool,
}

/// Encodes a sorted batch within one span.
pub(crate) fn encode(batch: &Batch, index: &BlockIndex) -> EncodedSegment {
    let mut readings = Vec::with_capacity(4 * batch.len());
    readings.push(FORMAT);
    let scales =
        rows::encode(batch, &index.layout(), &mut readings).into_iter().zip(&batch.columns);
    let scales: Scales = scales.filter(|it| it.1.is_summarised()).map(|it| it.0).collect();

    let buckets = count_entries(batch, index, Width::Bucket);
    // Summaries leave out text that varies.
    let text: usize =
        batch.columns.iter().flat_map(|it| it.dictionary.iter()).map(<[u8]>::len).sum();
    let is_sparse =
        batch.len() <= READINGS_AS_LARGE_AS_A_SUMMARY * buckets && 4 * text <= readings.len();

    let own_width = Period::around(index.whole_time).width();
    let has_blocks = batch.len() >= MIN_READINGS_PER_SUMMARY * index.len();
    let mut stored = u8::from(has_blocks);
    let mut values = vec![(Table::Readings, readings)];
    let widths = [
        (Width::Bucket, MIN_READINGS_PER_SUMMARY, 1),
        (Width::Hour, MIN_READINGS_PER_HOUR_OR_DAY, StoredSummaries::HOURS),
        (Width::Day, MIN_READINGS_PER_HOUR_OR_DAY, StoredSummaries::DAYS),
    ];
    for (width, least, flag) in widths.into_iter().filter(|it| has_blocks && it.0 < own_width) {
        let entries =
            if width == Width::Bucket { buckets } else { count_entries(batch, index, width) };
        if batch.len() >= least * entries {
            stored += flag;
            let encoded = summaries::encode(&summarise(batch, width, entries), &scales);
            values.push((table_of(width), encoded));
        }
    }

    let mut header = vec![FORMAT, stored];
    index.encode(&mut header);
    if has_blocks {
        summaries::encode_columns(&summarise(batch, own_width, index.len()), &scales, &mut header);
    }
    values.push((Table::Index, header));
    EncodedSegment { values, scales, is_sparse }
}

fn summarise(batch: &Batch, width: Width, entries: usize) -> Summaries {
    let mut all = match batch.len() >= MIN_READINGS_FOR_SQUARES * entries {
        true => Summaries::with_squares(batch, width),
        false => Summaries::of(batch, width),
    };
    if batch.len() >= MIN_READINGS_FOR_SERIES * entries {
        all.add_series(batch);
    }
    all
}

/// How many summaries of a width there would be.
fn count_entries(batch: &Batch, index: &BlockIndex, width: Width) -> usize {
    let mut count = 0;
    for rows in index.extents.iter() {
        let mut end = i64::MIN;
        for &time in &batch.time[rows] {
            if time >= end {
                end = width.start(time).saturating_add(width.nanos());
                count += 1;
            }
        }
    }
    count
}
