//! A segment: neighbouring devices' readings of one hour, day or span, in columns. Each device's
//! part is a *block*.
//!
//! It is stored as several values, so that a query fetches only what it needs. For 14 devices that
//! report every ten minutes, a span's are:
//!
//! ```text
//! Table::Index       each block's device, readings and times, and its summary
//! Table::Days        448 daily summaries
//! Table::Readings    64,512 readings
//! ```
//!
//! Denser readings have [`Table::Hours`] and [`Table::Buckets`] too. A summary that is not stored is
//! computed on read.
//!
//! Readings that are not flushed yet, or were merged on read, take the same form in memory. Expiry
//! leaves a [`SummarySegment`].

mod encode;
mod expired;
mod index;
mod series;
mod splitter;
mod summaries;

use rocksdb::DBPinnableSlice;
use sonde_model::{Batch, Column, Hour, Period, Presence, Projection, Summaries, Width};

use self::encode::StoredSummaries;
pub(crate) use self::encode::{EncodedSegment, encode};
pub use self::expired::SummarySegment;
pub(crate) use self::index::BlockIndex;
pub(crate) use self::splitter::{FULL_BLOCK_ROWS, SegmentSplitter, max_segment_rows, row_bytes};
pub use self::summaries::Series;
use crate::codec::bytes::Reader;
use crate::codec::cells::DecimalScale;
use crate::codec::rows;
use crate::error::{Damage, Error, Result};
use crate::store::keys::{RunKey, Table};
use crate::store::{RangeIterator, View};

const MISSING: Error = Error::Corrupt("a block is missing");

/// What is stored of one segment, in each table.
pub(crate) type Values = Vec<(Table, Vec<u8>)>;
/// For each column that has summaries, the decimal scale that is lossless for all its readings.
type Scales = Vec<Option<DecimalScale>>;

pub(crate) fn size(values: &Values) -> usize {
    values.iter().map(|(_, value)| value.len()).sum()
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
    stored: StoredSummaries,
    /// The summaries of whole blocks, still encoded.
    block_summaries: Vec<u8>,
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

impl<'a> Location<'a> {
    fn in_run(view: &'a View<'a>, run: RunKey, ordinal: u32) -> Self {
        Self::Run { view, run, ordinal, readings: None }
    }

    /// `index` is the segment's, and says what is lost if the value cannot be read.
    fn read<T>(
        &self,
        table: Table,
        index: &BlockIndex,
        read: impl FnOnce(&mut Reader<'_>) -> Result<T>,
    ) -> Result<T> {
        let value: &[u8] = match self {
            Self::Run { readings: Some(pinned), .. } if table == Table::Readings => pinned,
            Self::Run { view, run, ordinal, .. } => {
                let value =
                    view.get(&run.segment(table, *ordinal)).and_then(|it| it.ok_or(MISSING));
                &value.map_err(|cause| damage(*run, index).because(cause))?
            }
            Self::Head(segment) => segment.value(table).ok_or(MISSING)?,
        };
        read(&mut Reader::tagged(value)?)
    }
}

fn damage(run: RunKey, index: &BlockIndex) -> Damage {
    Damage::new(run.collection, index.ends(), index.whole_time)
}

impl<'a> Segment<'a> {
    /// From a sorted batch within one period, whose devices are numbered in order.
    pub fn in_memory(batch: Batch) -> Self {
        Self { index: BlockIndex::of(&batch), body: Body::Decoded(batch) }
    }

    pub fn open(view: &'a View<'a>, run: RunKey, ordinal: u32) -> Result<Self> {
        let index = view.get(&run.segment(Table::Index, ordinal))?;
        Self::decode(Location::in_run(view, run, ordinal), index.as_deref())
    }

    /// Opens it through an iterator over the run's indexes, which is faster for one after another.
    pub fn open_next(
        view: &'a View<'a>,
        run: RunKey,
        ordinal: u32,
        indexes: &mut RangeIterator<'_>,
    ) -> Result<Self> {
        let index = indexes.seek_exact(&run.segment(Table::Index, ordinal))?;
        Self::decode(Location::in_run(view, run, ordinal), index)
    }

    pub fn in_head(segment: &'a SummarySegment) -> Result<Self> {
        Self::decode(Location::Head(segment), segment.value(Table::Index))
    }

    fn decode(location: Location<'a>, index_value: Option<&[u8]>) -> Result<Self> {
        let mut reader = Reader::tagged(index_value.ok_or(MISSING)?)?;
        let stored = StoredSummaries(reader.byte()?);
        let index = BlockIndex::decode(&mut reader)?;
        let block_summaries = reader.rest().to_vec();
        Ok(Self { index, body: Body::Encoded(Encoded { location, stored, block_summaries }) })
    }

    /// Fetches its raw columns once for all later reads.
    pub fn pin_readings(&mut self) -> Result<()> {
        if let Body::Encoded(Encoded { location, .. }) = &mut self.body
            && let Location::Run { view, run, ordinal, readings: readings @ None } = location
        {
            let value = View::get(view, &run.segment(Table::Readings, *ordinal));
            *readings = value.map_err(|cause| damage(*run, &self.index).because(cause))?;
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
        self.read_pages(&self.index.all_pages(blocks), projection)
    }

    /// The ascending `pages` as a sorted batch.
    pub fn read_pages(&self, pages: &[u32], projection: &Projection) -> Result<Batch> {
        let layout = self.index.layout();
        let location = match &self.body {
            Body::Encoded(encoded) => &encoded.location,
            Body::Decoded(batch) => {
                let rows = layout.extents.ranges_of(pages).flatten().map(|row| row as u32);
                return Ok(batch.take(&rows.collect::<Vec<_>>(), projection));
            }
        };
        let mut batch = location.read(Table::Readings, &self.index, |reader| {
            rows::decode(reader, &layout, pages, projection)
        })?;
        batch.device.reserve(batch.len());
        let mut last_block = None;
        for &page in pages {
            let block = self.index.block_of(page);
            if last_block.replace(block) != Some(block) {
                batch.devices.push(self.index.devices.get(block));
            }
            let end = batch.device.len() + layout.extents.get(page as usize).len();
            batch.device.resize(end, batch.devices.len() as u32 - 1);
        }
        Ok(batch)
    }

    /// Only the times of what [`Self::read_pages`] gives.
    pub fn times(&self, pages: &[u32]) -> Result<Vec<i64>> {
        match &self.body {
            Body::Decoded(batch) => Ok(self.copy(&batch.time, pages)),
            Body::Encoded(Encoded { location, .. }) => {
                location.read(Table::Readings, &self.index, |reader| {
                    rows::decode_times(reader, &self.index.layout(), pages)
                })
            }
        }
    }

    /// Only those of its columns that hold values.
    pub fn columns(&self, pages: &[u32], projection: &Projection) -> Result<Vec<Column>> {
        let batch = match &self.body {
            Body::Decoded(batch) => batch,
            Body::Encoded(Encoded { location, .. }) => {
                return location.read(Table::Readings, &self.index, |reader| {
                    rows::decode_columns(reader, self.index.layout().extents, pages, projection)
                });
            }
        };
        let is_wanted = |it: &&Column| it.is_summarised() && projection.wants(&it.field.path);
        let copy = |column: &Column| {
            (column.cells.len() == batch.len()).then_some(())?;
            let cells = self.copy(&column.cells, pages);
            let (field, dictionary) = (column.field.clone(), column.dictionary.clone());
            Some(Column { rows: Presence::all(cells.len()), field, cells, dictionary })
        };
        if let Some(copies) = batch.columns.iter().filter(is_wanted).map(copy).collect() {
            return Ok(copies);
        }
        let columns = self.read_pages(pages, projection)?.columns;
        Ok(columns.into_iter().filter(Column::is_summarised).collect())
    }

    /// The pages' part of a list that has a value for each row.
    fn copy(&self, all: &[i64], pages: &[u32]) -> Vec<i64> {
        Vec::from_iter(self.index.layout().extents.ranges_of(pages).map(|rows| &all[rows])).concat()
    }

    /// Each hour in which a block has readings, ascending, with their number.
    pub fn hours_of(&self, block: u32) -> Result<Vec<(Hour, u32)>> {
        let (first, last) = self.index.time(block as usize).hours();
        if first == last {
            return Ok(vec![(first, self.index.extents.get(block as usize).len() as u32)]);
        }
        let times = self.times(&self.index.all_pages(&[block]))?;
        let hours = times.chunk_by(|a, b| Hour::of(*a) == Hour::of(*b));
        Ok(hours.map(|same| (Hour::of(same[0]), same.len() as u32)).collect())
    }

    /// The narrowest period that holds it. Its summaries of that width are of whole blocks.
    pub fn period(&self) -> Period {
        Period::around(self.index.whole_time)
    }

    /// Whether [`Self::summaries`] of that width need no raw readings.
    pub fn stores_summaries(&self, width: Width) -> bool {
        let Body::Encoded(Encoded { stored, .. }) = &self.body else { return false };
        if width >= self.period().width() { stored.has_blocks() } else { stored.has(width) }
    }

    /// Summaries of the ascending `blocks`, whose devices they number from 0.
    pub fn summaries(
        &self,
        blocks: &[u32],
        width: Width,
        wanted: &Projection,
        series: Series,
    ) -> Result<Summaries> {
        let has_all = blocks.len() == self.index.len();
        let is_of_blocks = width >= self.period().width();
        let compute = |batch: &Batch| {
            let mut all = Summaries::of(batch, width);
            if series != Series::Skipped {
                all.add_series(batch);
            }
            all
        };
        let uses_stored = series != Series::Computed || self.without_readings().is_some();
        let all = match &self.body {
            _ if is_of_blocks && *wanted == Projection::NONE => self.index.entries(),
            Body::Decoded(batch) if has_all => return Ok(compute(batch)),
            Body::Encoded(encoded)
                if uses_stored && is_of_blocks && encoded.stored.has_blocks() =>
            {
                let mut all = self.index.entries();
                let mut reader = Reader::new(&encoded.block_summaries);
                summaries::decode_columns(&mut reader, &mut all, wanted, series)?;
                all
            }
            Body::Encoded(encoded) if uses_stored && !is_of_blocks && encoded.stored.has(width) => {
                self.stored_summaries(encoded, width, wanted, series)?.0
            }
            _ => return Ok(compute(&self.read(blocks, wanted)?)),
        };
        Ok(if has_all { all } else { all.select(blocks) })
    }

    /// For a width that is less than the segment's own.
    fn stored_summaries(
        &self,
        encoded: &Encoded,
        width: Width,
        wanted: &Projection,
        series: Series,
    ) -> Result<(Summaries, Scales)> {
        let decode = |reader: &mut Reader| summaries::decode(reader, &self.index, wanted, series);
        encoded.location.read(encode::table_of(width), &self.index, decode)
    }
}
