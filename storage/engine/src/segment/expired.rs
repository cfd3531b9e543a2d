//! What is left of an hour's segment whose readings have expired.
//!
//! That is its index and all its summaries. Where devices report every few minutes or less often,
//! the summaries would be larger than the readings, so the segment stays as it was and they are
//! computed on read. Readers go by the watermarks, so they use only the summaries of either form.

use sonde_model::{Batch, ColumnSummaries, Field, Hour, Projection, Summaries, Width};

use super::{
    BlockIndex, Body, Encoded, EncodedSegment, Scales, Segment, Series, Values, encode, size,
    summaries,
};
use crate::codec::bytes::{FORMAT, MAX_VALUES, Reader, put_bytes};
use crate::error::{Result, ensure};
use crate::store::keys::Table;

// A segment with no readings has one of these as its level of stored summaries. A query must know
// whether a column of rarer types held decimals, which count as numbers, and summaries do not say.
const WITHOUT_DECIMALS: u8 = 3;
/// Any column may have had decimals. Only format 2 chose this.
const WITH_DECIMALS: u8 = 4;
/// Each column that had decimals has one of them in its dictionary.
const WITH_DECIMALS_SHOWN: u8 = 5;

pub struct SummarySegment {
    pub(crate) index: BlockIndex,
    pub(crate) values: Values,
}

impl SummarySegment {
    /// From a sorted batch within one hour.
    pub(crate) fn of(batch: &Batch) -> Self {
        let index = BlockIndex::of(batch);
        let EncodedSegment { values: with_readings, scales, .. } = encode(batch, &index);
        let decimals = Vec::from_iter(batch.columns.iter().filter_map(|column| {
            Some((&column.field, column.field.kind.find_decimal(&column.dictionary)?))
        }));
        let kind = if decimals.is_empty() { WITHOUT_DECIMALS } else { WITH_DECIMALS_SHOWN };
        let mut both = [Width::Hour, Width::Bucket].map(|width| Summaries::of(batch, width));
        both[1].add_series(batch);
        let summarised = Self::of_summaries(kind, index, both, &decimals, &scales);
        // Very many readings of one device and time make a segment that cannot be decoded.
        let is_decodable = batch.heap_bytes() / 8 <= MAX_VALUES / 2;
        match is_decodable && size(&with_readings) < size(&summarised.values) {
            true => Self { values: with_readings, ..summarised },
            false => summarised,
        }
    }

    /// `decimals` has an example for each column whose readings had any.
    fn of_summaries(
        kind: u8,
        index: BlockIndex,
        [mut hours, mut buckets]: [Summaries; 2],
        decimals: &[(&Field, &[u8])],
        scales: &Scales,
    ) -> Self {
        for &(field, decimal) in decimals {
            let columns = hours.columns.iter_mut().chain(&mut buckets.columns);
            for column in columns.filter(|it| it.field == *field && find_decimal(it).is_none()) {
                column.dictionary.push(decimal);
            }
        }
        let mut hourly = vec![FORMAT, kind];
        index.encode(&mut hourly);
        summaries::encode_columns(&hours, scales, &mut hourly);
        let buckets = summaries::encode(&buckets, scales);
        Self { index, values: vec![(Table::Index, hourly), (Table::Buckets, buckets)] }
    }

    pub fn hour(&self) -> Hour {
        Hour::of(self.index.first_time[0])
    }

    /// How many readings it stands for.
    pub fn readings(&self) -> u64 {
        self.index.extents.total() as u64
    }

    /// The keys of its blocks' devices.
    pub fn devices(&self) -> impl Iterator<Item = &[u8]> {
        self.index.devices.iter()
    }

    /// The blocks of some devices, if it has any.
    pub fn select(&self, is_kept: impl Fn(&[u8]) -> bool) -> Result<Option<Self>> {
        let mut blocks = self.index.extents.all_blocks();
        blocks.retain(|&block| is_kept(self.index.devices.get(block)));
        let select = || Segment::in_head(self)?.summary_segment(&blocks, |_, _| true);
        (!blocks.is_empty()).then(select).transpose()
    }

    /// Roughly the memory in use.
    pub(crate) fn bytes(&self) -> usize {
        size(&self.values) + self.index.devices.heap_bytes() + 24 * self.index.len()
    }

    pub(super) fn value(&self, table: Table) -> Option<&[u8]> {
        self.values.iter().find(|value| value.0 == table).map(|value| &value.1[..])
    }

    /// Appends it, for another replica.
    pub fn encode(&self, out: &mut Vec<u8>) {
        for table in [Table::Index, Table::Buckets] {
            put_bytes(out, self.value(table).unwrap_or_default());
        }
        self.value(Table::Readings).into_iter().for_each(|readings| put_bytes(out, readings));
    }

    /// Reads any number that lie end to end.
    pub fn decode_all(bytes: &[u8]) -> Result<Vec<Self>> {
        let mut reader = Reader::new(bytes);
        let mut all = Vec::new();
        while !reader.rest().is_empty() {
            let (hourly, buckets) = (reader.bytes()?, reader.bytes()?);
            let mut header = Reader::tagged(hourly)?;
            let readings = if header.byte()? < WITHOUT_DECIMALS { reader.bytes()? } else { &[] };
            let index = BlockIndex::decode(&mut header)?;
            ensure(!index.devices.is_empty(), "a summary segment with no blocks")?;
            let values = Table::SEGMENT.into_iter().zip([hourly, buckets, readings]);
            let values = values.filter(|it| !it.1.is_empty()).map(|it| (it.0, it.1.to_vec()));
            all.push(Self { index, values: values.collect() });
        }
        Ok(all)
    }
}

impl<'a> Segment<'a> {
    /// Its stored form, if that is summaries alone.
    pub(super) fn without_readings(&self) -> Option<&Encoded<'a>> {
        match &self.body {
            Body::Encoded(encoded) if encoded.stored.level() >= WITHOUT_DECIMALS => Some(encoded),
            _ => None,
        }
    }

    /// What expiry leaves of the kept buckets of the ascending `blocks`, of which there must be
    /// some. `is_kept` is given a device and any time in a bucket.
    pub fn summary_segment(
        &self,
        blocks: &[u32],
        is_kept: impl Fn(&[u8], i64) -> bool,
    ) -> Result<SummarySegment> {
        let Some(encoded) = self.without_readings() else {
            return Ok(SummarySegment::of(&self.extract_where(blocks, is_kept)?));
        };
        let (all, scales) =
            self.stored_summaries(encoded, Width::Bucket, &Projection::All, Series::IfAtHand)?;
        let entries = Vec::from_iter((0..all.len()).filter(|&entry| {
            let block = all.device[entry];
            blocks.binary_search(&block).is_ok()
                && is_kept(self.index.devices.get(block), all.first_time[entry])
        }));
        let mut buckets = all.take(&entries);
        let left = buckets.columns.drain(..).zip(scales).filter(|(column, _)| !column.is_empty());
        let (columns, scales) = left.unzip();
        buckets.columns = columns;
        let hours = buckets.by_device();
        let decimals = all.columns.iter().filter_map(|it| Some((&it.field, find_decimal(it)?)));
        let decimals = Vec::from_iter(decimals);
        let index = self.index.narrowed_to(&hours);
        Ok(SummarySegment::of_summaries(
            encoded.stored.level(),
            index,
            [hours, buckets],
            &decimals,
            &scales,
        ))
    }

    /// Whether a column of its summaries stands for any decimal, in any block. Summaries alone
    /// cannot tell which block, and both forms must answer alike.
    pub fn has_decimals(&self, column: &ColumnSummaries) -> Result<bool> {
        if let Some(encoded) = self.without_readings() {
            return Ok(encoded.stored.level() == WITH_DECIMALS || find_decimal(column).is_some());
        }
        let only = Projection::Only(vec![column.field.path.clone()]);
        let batch = self.read(&self.index.extents.all_blocks(), &only)?;
        let mut same = batch.columns.iter().filter(|it| it.field == column.field);
        Ok(same.any(|it| it.field.kind.find_decimal(&it.dictionary).is_some()))
    }
}

fn find_decimal(column: &ColumnSummaries) -> Option<&[u8]> {
    column.field.kind.find_decimal(&column.dictionary)
}
