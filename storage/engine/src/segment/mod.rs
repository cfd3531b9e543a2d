//! A segment: one hour of neighbouring devices, in columns. Each device's part is a *block*.
//!
//! It is stored as up to three values, so that a query fetches only what it needs. With 100 devices
//! that report every second, they are:
//!
//! ```text
//! Table::Index       each block's device, readings and times, and 100 hourly summaries
//! Table::Buckets     1,200 five-minute summaries
//! Table::Readings    360,000 readings
//! ```
//!
//! Readings that are not flushed yet, or were merged on read, take the same form in memory. Expiry
//! leaves a [`SummarySegment`].

mod expired;
mod index;
mod splitter;
mod summaries;

use rocksdb::DBPinnableSlice;
use sonde_model::{Batch, Projection, Span, Summaries};

pub use self::expired::SummarySegment;
pub(crate) use self::index::BlockIndex;
pub(crate) use self::splitter::{SegmentSplitter, max_segment_rows, row_bytes};
use crate::codec::bytes::{FORMAT, Reader};
use crate::codec::cells::DecimalScale;
use crate::codec::rows;
use crate::error::{Error, Result};
use crate::store::keys::{RunKey, Table};
use crate::store::{RangeIterator, View};

/// A summary is five numbers a field. With fewer readings each than this, summaries would add over
/// a fifth to the size and save little work, so they are computed on read.
const MIN_READINGS_PER_SUMMARY: usize = 24;

const MISSING: Error = Error::Corrupt("a segment in the directory is missing");

/// What is stored of one segment, in each table.
pub(crate) type Values = Vec<(Table, Vec<u8>)>;
/// For each column that has summaries, the decimal scale that is lossless for all its readings.
type Scales = Vec<Option<DecimalScale>>;

pub(crate) fn size(values: &Values) -> usize {
    values.iter().map(|(_, value)| value.len()).sum()
}

/// Encodes a sorted batch within one hour.
pub(crate) fn encode(batch: &Batch, index: &BlockIndex) -> (Values, Scales) {
    let mut readings = Vec::with_capacity(4 * batch.len());
    readings.push(FORMAT);
    let scales =
        rows::encode(batch, &index.layout(), &mut readings).into_iter().zip(&batch.columns);
    let scales: Scales = scales.filter(|it| it.1.is_summarised()).map(|it| it.0).collect();

    let is_worth = |entries: usize| batch.len() >= MIN_READINGS_PER_SUMMARY * entries;
    let has_hourly = is_worth(index.len());
    let has_buckets = has_hourly && is_worth(Summaries::entries(batch, Span::Bucket).len());
    let mut hourly = vec![FORMAT, u8::from(has_hourly) + u8::from(has_buckets)];
    index.encode(&mut hourly);
    if has_hourly {
        summaries::encode_columns(&Summaries::of(batch, Span::Hour), &scales, &mut hourly);
    }
    let mut values = vec![(Table::Index, hourly), (Table::Readings, readings)];
    if has_buckets {
        let buckets = Summaries::of(batch, Span::Bucket);
        values.push((Table::Buckets, summaries::encode_buckets(&buckets, &scales)));
    }
    (values, scales)
}

pub(crate) struct Segment<'a> {
    pub index: BlockIndex,
    body: Body<'a>,
}

enum Body<'a> {
    Decoded(Batch),
    Encoded(Encoded<'a>),
}

struct Encoded<'a> {
    location: Location<'a>,
    /// How many spans have stored summaries: none, hours, or hours and buckets. A segment with no
    /// readings has both, and a higher number.
    spans: u8,
    /// The hourly summaries, still encoded.
    hourly: Vec<u8>,
}

enum Location<'a> {
    Run {
        view: &'a View<'a>,
        run: RunKey,
        ordinal: u32,
        /// Its raw columns, if they are to be read more than once.
        readings: Option<DBPinnableSlice<'a>>,
    },
    Head(&'a SummarySegment),
}

impl Location<'_> {
    fn read<T>(&self, table: Table, read: impl FnOnce(&mut Reader<'_>) -> Result<T>) -> Result<T> {
        let value: &[u8] = match self {
            Self::Run { readings: Some(pinned), .. } if table == Table::Readings => pinned,
            Self::Run { view, run, ordinal, .. } => {
                &view.get(&run.segment(table, *ordinal))?.ok_or(MISSING)?
            }
            Self::Head(segment) => segment.value(table).ok_or(MISSING)?,
        };
        read(&mut Reader::tagged(value)?)
    }
}

impl<'a> Segment<'a> {
    /// From a sorted batch within one hour, whose devices are numbered in order.
    pub fn in_memory(batch: Batch) -> Self {
        Self { index: BlockIndex::of(&batch), body: Body::Decoded(batch) }
    }

    pub fn open(view: &'a View<'a>, run: RunKey, ordinal: u32) -> Result<Self> {
        let index = view.get(&run.segment(Table::Index, ordinal))?;
        Self::decode(Location::Run { view, run, ordinal, readings: None }, index.as_deref())
    }

    /// Opens it through an iterator over the run's indexes, which is faster for one after another.
    pub fn open_next(
        view: &'a View<'a>,
        run: RunKey,
        ordinal: u32,
        indexes: &mut RangeIterator<'_>,
    ) -> Result<Self> {
        let index = indexes.seek_exact(&run.segment(Table::Index, ordinal))?;
        Self::decode(Location::Run { view, run, ordinal, readings: None }, index)
    }

    pub fn in_head(segment: &'a SummarySegment) -> Result<Self> {
        Self::decode(Location::Head(segment), segment.value(Table::Index))
    }

    fn decode(location: Location<'a>, index_value: Option<&[u8]>) -> Result<Self> {
        let mut reader = Reader::tagged(index_value.ok_or(MISSING)?)?;
        let spans = reader.byte()?;
        let index = BlockIndex::decode(&mut reader)?;
        let hourly = reader.rest().to_vec();
        Ok(Self { index, body: Body::Encoded(Encoded { location, spans, hourly }) })
    }

    /// Fetches its raw columns once for all later reads.
    pub fn pin_readings(&mut self) -> Result<()> {
        if let Body::Encoded(Encoded { location, .. }) = &mut self.body
            && let Location::Run { view, run, ordinal, readings: readings @ None } = location
        {
            *readings = View::get(view, &run.segment(Table::Readings, *ordinal))?;
        }
        Ok(())
    }

    pub fn is_stored(&self) -> bool {
        matches!(self.body, Body::Encoded(_))
    }

    /// The ascending `blocks` whole, with none of the other blocks' text in their dictionaries.
    pub fn extract(&self, blocks: &[u32]) -> Result<Batch> {
        self.extract_where(blocks, |_, _| true)
    }

    /// The same with only the readings whose device and time are kept.
    pub fn extract_where(
        &self,
        blocks: &[u32],
        is_kept: impl Fn(&[u8], i64) -> bool,
    ) -> Result<Batch> {
        let batch = self.read(blocks, &Projection::All)?;
        let mut rows = batch.all_rows();
        rows.retain(|&row| {
            let (device, time) = batch.identity(row as usize);
            is_kept(device, time)
        });
        Ok(batch.take(&rows, &Projection::All))
    }

    /// The ascending `blocks` as a sorted batch.
    pub fn read(&self, blocks: &[u32], projection: &Projection) -> Result<Batch> {
        let location = match &self.body {
            Body::Encoded(encoded) => &encoded.location,
            Body::Decoded(batch) => {
                let rows = self.index.extents.ranges_of(blocks).flatten().map(|row| row as u32);
                return Ok(batch.take(&rows.collect::<Vec<_>>(), projection));
            }
        };
        let mut batch = location.read(Table::Readings, |reader| {
            rows::decode(reader, &self.index.layout(), blocks, projection)
        })?;
        batch.device.reserve(batch.len());
        for &block in blocks {
            let device = batch.devices.push(self.index.devices.get(block));
            let end = batch.device.len() + self.index.extents.get(block as usize).len();
            batch.device.resize(end, device);
        }
        Ok(batch)
    }

    /// Summaries of the ascending `blocks`, whose devices they number from 0.
    pub fn summaries(&self, blocks: &[u32], span: Span, wanted: &Projection) -> Result<Summaries> {
        let is_whole = blocks.len() == self.index.len();
        let all = match (&self.body, span) {
            (Body::Decoded(batch), _) if is_whole => return Ok(Summaries::of(batch, span)),
            (_, Span::Hour) if *wanted == Projection::NONE => self.index.entries(),
            (Body::Encoded(encoded), Span::Hour) if encoded.spans >= 1 => {
                let mut all = self.index.entries();
                summaries::decode_columns(&mut Reader::new(&encoded.hourly), &mut all, wanted)?;
                all
            }
            (Body::Encoded(encoded), Span::Bucket) if encoded.spans >= 2 => {
                self.stored_buckets(encoded, wanted)?.0
            }
            _ => return Ok(Summaries::of(&self.read(blocks, wanted)?, span)),
        };
        Ok(if is_whole { all } else { all.select(blocks) })
    }

    fn stored_buckets(
        &self,
        encoded: &Encoded,
        wanted: &Projection,
    ) -> Result<(Summaries, Scales)> {
        let decode = |reader: &mut Reader| summaries::decode_buckets(reader, &self.index, wanted);
        encoded.location.read(Table::Buckets, decode)
    }
}
