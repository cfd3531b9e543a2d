//! What is left of a segment whose readings have expired: its index and all its summaries.

use sonde_model::{Batch, ColumnSummaries, DeviceSet, Hour, Projection, Span, Summaries};

use super::{BlockIndex, Body, Segment, encode_rows, summaries};
use crate::codec::bytes::{FORMAT, Reader, put_section};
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
    /// The two values as they are stored.
    hourly: Vec<u8>,
    buckets: Vec<u8>,
}

impl Remnant {
    /// From a settled batch within one hour.
    pub(crate) fn of(batch: &Batch) -> Self {
        let index = BlockIndex::of(batch);
        let grids = encode_rows(batch, &index, &mut Vec::new());
        let mut spans = [Span::Hour, Span::Bucket].map(|span| Summaries::of(batch, span));
        let mut kind = WITHOUT_DECIMALS;
        for column in &batch.columns {
            let Some(decimal) = column.field.kind.decimal(&column.dictionary) else { continue };
            kind = WITH_DECIMALS_SHOWN;
            let summaries = spans.iter_mut().flat_map(|span| &mut span.columns);
            for own in summaries.filter(|it| it.field == column.field && !shows_decimal(it)) {
                own.dictionary.push(decimal);
            }
        }
        Self::new(kind, index, spans.each_ref(), &grids)
    }

    fn new(kind: u8, index: BlockIndex, spans: [&Summaries; 2], grids: &[Option<Grid>]) -> Self {
        let (mut hourly, mut buckets) = (vec![FORMAT, kind], vec![FORMAT]);
        index.encode(&mut hourly);
        summaries::encode_columns(spans[0], grids, &mut hourly);
        summaries::encode_buckets(spans[1], &mut buckets);
        summaries::encode_columns(spans[1], grids, &mut buckets);
        Self { index, hourly, buckets }
    }

    pub fn hour(&self) -> Hour {
        Hour::of(self.index.first_time[0])
    }

    /// Roughly the memory in use.
    pub(crate) fn bytes(&self) -> usize {
        self.hourly.len()
            + self.buckets.len()
            + self.index.devices.heap_bytes()
            + 24 * self.index.len()
    }

    pub(crate) fn values(&self) -> [(Space, &[u8]); 2] {
        [(Space::Index, &self.hourly[..]), (Space::Buckets, &self.buckets[..])]
    }

    /// Adds its hour to a roster for those of `devices` that it has, in no order.
    pub(crate) fn enrol(&self, devices: &DeviceSet, roster: &mut Roster) {
        for device in self.index.devices.iter().filter(|device| devices.contains(device)) {
            roster.push((device, self.hour(), self.hour()));
        }
    }

    /// Appends it, for another replica.
    pub fn encode(&self, out: &mut Vec<u8>) {
        for (_, value) in self.values() {
            put_section(out, |out| out.extend(value));
        }
    }

    /// Reads any number that lie end to end.
    pub fn decode_all(bytes: &[u8]) -> Result<Vec<Self>> {
        let (mut reader, mut all) = (Reader::new(bytes), Vec::new());
        while !reader.rest().is_empty() {
            let (hourly, buckets) = (reader.section()?.rest(), reader.section()?.rest());
            let mut start = Reader::tagged(hourly)?;
            let (kind, index) = (start.byte()?, BlockIndex::decode(&mut start)?);
            ensure(kind >= WITHOUT_DECIMALS && !index.devices.is_empty(), "a malformed remnant")?;
            all.push(Self { index, hourly: hourly.to_vec(), buckets: buckets.to_vec() });
        }
        Ok(all)
    }
}

impl Segment<'_> {
    /// What expiry leaves of the ascending `blocks`, of which there are some.
    pub fn remnant(&self, blocks: &[u32]) -> Result<Remnant> {
        let stored = match &self.body {
            Body::Stored(stored) if stored.spans >= WITHOUT_DECIMALS => stored,
            _ => return Ok(Remnant::of(&self.extract(blocks)?)),
        };
        let index = self.index.select(blocks);
        if blocks.len() == self.index.len() {
            let copy = |space| stored.place.read(space, |it| Ok([&[FORMAT], it.rest()].concat()));
            return Ok(Remnant {
                index,
                hourly: copy(Space::Index)?,
                buckets: copy(Space::Buckets)?,
            });
        }
        let select = |span| {
            self.summaries(blocks, span, &Projection::All).map(|mut chosen| {
                chosen.columns.retain(|column| !column.is_empty());
                chosen
            })
        };
        let (hours, buckets) = (select(Span::Hour)?, select(Span::Bucket)?);
        // Only the readings showed which grid they were on. Without one, nothing is rounded.
        let grids = vec![None; hours.columns.len()];
        Ok(Remnant::new(stored.spans, index, [&hours, &buckets], &grids))
    }

    /// Whether a column of its summaries stands for any decimal. Only a remnant tells without
    /// decoding the `blocks`.
    pub fn has_decimals(&self, blocks: &[u32], column: &ColumnSummaries) -> Result<bool> {
        Ok(match &self.body {
            Body::Stored(stored) if stored.spans >= WITHOUT_DECIMALS => {
                stored.spans == WITH_DECIMALS || shows_decimal(column)
            }
            _ => {
                let batch =
                    self.read(blocks, &Projection::Only(vec![column.field.path.clone()]))?;
                let mut same = batch.columns.iter().filter(|it| it.field == column.field);
                same.any(|it| it.field.kind.decimal(&it.dictionary).is_some())
            }
        })
    }
}

fn shows_decimal(column: &ColumnSummaries) -> bool {
    column.field.kind.decimal(&column.dictionary).is_some()
}
