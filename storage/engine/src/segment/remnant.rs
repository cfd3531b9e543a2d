//! What is left of a segment whose readings have expired.
//!
//! That is its index and all its summaries, unless those would take more room than the segment
//! does, as they do where devices report every few minutes or less often. Such a remnant is the
//! segment as it was, and its summaries are computed on read. Readers go by the watermarks and not
//! by what is stored, so they use only the summaries of either form.

use sonde_model::{Batch, ColumnSummaries, DeviceSet, Field, Hour, Projection, Span, Summaries};

use super::{BlockIndex, Body, Segment, Stored, Values, encode_with_grids, summaries};
use crate::codec::bytes::{FORMAT, MAX_VALUES, Reader, put_section};
use crate::codec::cells::Grid;
use crate::error::{Result, ensure};
use crate::keys::Space;
use crate::roster::Roster;

/// In place of a segment's number of spans. Summaries do not show whether rarer values that vary
/// are decimals, which would count as numbers, and there are no readings left to look at.
const WITHOUT_DECIMALS: u8 = 3;
/// Any column may have had some. It is read, and never written anew.
const WITH_DECIMALS: u8 = 4;
/// Each column that had some has one in its dictionary.
const WITH_DECIMALS_SHOWN: u8 = 5;

pub struct Remnant {
    pub(crate) index: BlockIndex,
    pub(crate) values: Values,
}

impl Remnant {
    /// From a settled batch within one hour.
    pub(crate) fn of(batch: &Batch) -> Self {
        let index = BlockIndex::of(batch);
        let (with_readings, grids) = encode_with_grids(batch, &index);
        let decimals = Vec::from_iter(batch.columns.iter().filter_map(|column| {
            Some((&column.field, column.field.kind.decimal(&column.dictionary)?))
        }));
        let kind = if decimals.is_empty() { WITHOUT_DECIMALS } else { WITH_DECIMALS_SHOWN };
        let spans = [Span::Hour, Span::Bucket].map(|span| Summaries::of(batch, span));
        let summarised = Self::of_summaries(kind, index, spans, &decimals, &grids);
        // Very many readings of one device and time make a segment that cannot be decoded.
        let is_decodable = batch.heap_bytes() / 8 <= MAX_VALUES / 2;
        match is_decodable && size(&with_readings) < size(&summarised.values) {
            true => Self { values: with_readings, ..summarised },
            false => summarised,
        }
    }

    /// `decimals` has one for each column whose readings had any.
    fn of_summaries(
        kind: u8,
        index: BlockIndex,
        mut spans: [Summaries; 2],
        decimals: &[(&Field, &[u8])],
        grids: &[Option<Grid>],
    ) -> Self {
        for &(field, decimal) in decimals {
            let columns = spans.iter_mut().flat_map(|span| &mut span.columns);
            for column in columns.filter(|it| it.field == *field && !shows_decimal(it)) {
                column.dictionary.push(decimal);
            }
        }
        let (mut hourly, mut buckets) = (vec![FORMAT, kind], vec![FORMAT]);
        index.encode(&mut hourly);
        summaries::encode_columns(&spans[0], grids, &mut hourly);
        summaries::encode_buckets(&spans[1], &mut buckets);
        summaries::encode_columns(&spans[1], grids, &mut buckets);
        Self { index, values: vec![(Space::Index, hourly), (Space::Buckets, buckets)] }
    }

    pub fn hour(&self) -> Hour {
        Hour::of(self.index.first_time[0])
    }

    /// Roughly the memory in use.
    pub(crate) fn bytes(&self) -> usize {
        size(&self.values) + self.index.devices.heap_bytes() + 24 * self.index.len()
    }

    pub(crate) fn value(&self, space: Space) -> Option<&[u8]> {
        self.values.iter().find(|value| value.0 == space).map(|value| &value.1[..])
    }

    /// Adds its hour to a roster for those of `devices` that it has, in no order.
    pub(crate) fn enrol(&self, devices: &DeviceSet, roster: &mut Roster) {
        for device in self.index.devices.iter().filter(|device| devices.contains(device)) {
            roster.push((device, self.hour(), self.hour()));
        }
    }

    /// Appends it, for another replica.
    pub fn encode(&self, out: &mut Vec<u8>) {
        for space in Space::SEGMENT {
            let value = self.value(space);
            if value.is_some() || space == Space::Buckets {
                put_section(out, |out| out.extend(value.unwrap_or_default()));
            }
        }
    }

    /// Reads any number that lie end to end.
    pub fn decode_all(bytes: &[u8]) -> Result<Vec<Self>> {
        let (mut reader, mut all) = (Reader::new(bytes), Vec::new());
        while !reader.rest().is_empty() {
            let (hourly, buckets) = (reader.section()?.rest(), reader.section()?.rest());
            let mut start = Reader::tagged(hourly)?;
            let (kind, index) = (start.byte()?, BlockIndex::decode(&mut start)?);
            ensure(!index.devices.is_empty(), "a malformed remnant")?;
            let readings = if kind < WITHOUT_DECIMALS { reader.section()?.rest() } else { &[] };
            let values = Space::SEGMENT.into_iter().zip([hourly, buckets, readings]);
            let values = values.filter(|it| !it.1.is_empty()).map(|it| (it.0, it.1.to_vec()));
            all.push(Self { index, values: values.collect() });
        }
        Ok(all)
    }
}

fn size(values: &Values) -> usize {
    values.iter().map(|(_, value)| value.len()).sum()
}

impl<'a> Segment<'a> {
    /// Its stored form, if that is summaries alone.
    fn without_readings(&self) -> Option<&Stored<'a>> {
        match &self.body {
            Body::Stored(stored) if stored.spans >= WITHOUT_DECIMALS => Some(stored),
            _ => None,
        }
    }

    /// What expiry leaves of the ascending `blocks`, of which there are some.
    pub fn remnant(&self, blocks: &[u32]) -> Result<Remnant> {
        self.remnant_of_buckets(blocks, |_, _| true)
    }

    /// The same of those buckets that are kept, of which there are some. `is_kept` is given a device
    /// and any time in a bucket.
    pub fn remnant_of_buckets(
        &self,
        blocks: &[u32],
        is_kept: impl Fn(&[u8], i64) -> bool,
    ) -> Result<Remnant> {
        let Some(stored) = self.without_readings() else {
            return Ok(Remnant::of(&self.extract_where(blocks, is_kept)?));
        };
        let (mut all, columns) = stored.place.read(Space::Buckets, |mut reader| {
            let all = summaries::decode_buckets(&mut reader, &self.index)?;
            let columns = summaries::decode_with_grids(&mut reader, &all, &Projection::All)?;
            Ok((all, columns))
        })?;
        let grids: Vec<_>;
        (all.columns, grids) = columns.into_iter().unzip();
        let entries = Vec::from_iter((0..all.len()).filter(|&entry| {
            let block = all.device[entry];
            blocks.binary_search(&block).is_ok()
                && is_kept(self.index.devices.get(block), all.first_time[entry])
        }));
        let mut buckets = all.take(&entries);
        let left = buckets.columns.drain(..).zip(grids).filter(|(column, _)| !column.is_empty());
        let (columns, grids): (Vec<_>, Vec<_>) = left.unzip();
        buckets.columns = columns;
        let hours = buckets.by_device();
        let decimals = Vec::from_iter(all.columns.iter().filter_map(|column| {
            Some((&column.field, column.field.kind.decimal(&column.dictionary)?))
        }));
        let index = self.index.narrowed_to(&hours);
        Ok(Remnant::of_summaries(stored.spans, index, [hours, buckets], &decimals, &grids))
    }

    /// Whether a column of its summaries stands for any decimal. That is of all its blocks, since
    /// summaries alone tell no more, and both forms must answer alike.
    pub fn has_decimals(&self, column: &ColumnSummaries) -> Result<bool> {
        Ok(match self.without_readings() {
            Some(stored) => stored.spans == WITH_DECIMALS || shows_decimal(column),
            None => {
                let only = Projection::Only(vec![column.field.path.clone()]);
                let batch = self.read(&self.index.extents.every_block(), &only)?;
                let mut same = batch.columns.iter().filter(|it| it.field == column.field);
                same.any(|it| it.field.kind.decimal(&it.dictionary).is_some())
            }
        })
    }
}

fn shows_decimal(column: &ColumnSummaries) -> bool {
    column.field.kind.decimal(&column.dictionary).is_some()
}
