//! A segment: one hour of neighbouring devices.
//!
//! It is stored as up to three values, so that a query fetches only what it needs: the block index
//! with the hourly summaries, the five-minute summaries, and the raw columns. Readings that are not
//! stored yet, or were merged on read, take the same form in memory. Expiry leaves a remnant, which
//! has the first two, unless the segment is smaller as it is.

mod index;
mod remnant;
mod summaries;

use rocksdb::DBPinnableSlice;
use sonde_model::{Batch, Projection, Span, Summaries};

pub(crate) use self::index::BlockIndex;
pub use self::remnant::Remnant;
use crate::codec::bytes::{FORMAT, Reader};
use crate::codec::cells::Grid;
use crate::codec::rows;
use crate::error::{Error, Result};
use crate::keys::{RunKey, Space};
use crate::store::{Entries, View};

/// A summary is five numbers a field. With fewer readings each than this, summaries would add over
/// a fifth to the size and save little work, so they are computed on read.
const MIN_READINGS_PER_SUMMARY: usize = 24;

/// What is stored of one segment, in each key space.
type Values = Vec<(Space, Vec<u8>)>;

/// The values to store for a settled batch within one hour.
pub(crate) fn encode(batch: &Batch, index: &BlockIndex) -> Values {
    encode_with_grids(batch, index).0
}

/// Also returns the grid of each column that has summaries.
fn encode_with_grids(batch: &Batch, index: &BlockIndex) -> (Values, Vec<Option<Grid>>) {
    let mut readings = Vec::with_capacity(4 * batch.len());
    readings.push(FORMAT);
    let grids = encode_rows(batch, index, &mut readings);

    let is_worth = |entries: usize| batch.len() >= MIN_READINGS_PER_SUMMARY * entries;
    let has_hourly = is_worth(index.len());
    let has_buckets = has_hourly && is_worth(Summaries::entries(batch, Span::Bucket).len());
    let mut hourly = vec![FORMAT, u8::from(has_hourly) + u8::from(has_buckets)];
    index.encode(&mut hourly);
    if has_hourly {
        summaries::encode_columns(&Summaries::of(batch, Span::Hour), &grids, &mut hourly);
    }
    let mut values = vec![(Space::Index, hourly), (Space::Readings, readings)];
    if has_buckets {
        let (buckets, mut out) = (Summaries::of(batch, Span::Bucket), vec![FORMAT]);
        summaries::encode_buckets(&buckets, &mut out);
        summaries::encode_columns(&buckets, &grids, &mut out);
        values.push((Space::Buckets, out));
    }
    (values, grids)
}

/// Returns the grid of each column that has summaries.
fn encode_rows(batch: &Batch, index: &BlockIndex, out: &mut Vec<u8>) -> Vec<Option<Grid>> {
    let grids = rows::encode(batch, &index.layout(), out);
    let summarised = grids.into_iter().zip(&batch.columns).filter(|(_, c)| c.is_summarised());
    summarised.map(|(grid, _)| grid).collect()
}

pub(crate) struct Segment<'a> {
    pub index: BlockIndex,
    body: Body<'a>,
}

enum Body<'a> {
    Memory(Batch),
    Stored(Stored<'a>),
}

struct Stored<'a> {
    place: Place<'a>,
    /// How many spans have stored summaries: none, hours, or hours and buckets. A remnant with no
    /// readings has both, and says so with a number of its own.
    spans: u8,
    hourly: Vec<u8>,
}

const MISSING: Error = Error::Corrupt("a segment in the directory is missing");

enum Place<'a> {
    Run {
        view: &'a View<'a>,
        run: RunKey,
        ordinal: u32,
        /// Its raw columns, if they are to be read more than once.
        readings: Option<DBPinnableSlice<'a>>,
    },
    Head(&'a Remnant),
}

impl<'a> Place<'a> {
    fn in_run(view: &'a View<'a>, run: RunKey, ordinal: u32) -> Self {
        Self::Run { view, run, ordinal, readings: None }
    }

    fn read<T>(&self, space: Space, read: impl FnOnce(Reader<'_>) -> Result<T>) -> Result<T> {
        match self {
            Self::Run { readings: Some(kept), .. } if space == Space::Readings => {
                read(Reader::tagged(kept)?)
            }
            Self::Run { view, run, ordinal, .. } => {
                let value = view.get(&run.segment(space, *ordinal))?.ok_or(MISSING)?;
                read(Reader::tagged(&value)?)
            }
            Self::Head(remnant) => read(Reader::tagged(remnant.value(space).ok_or(MISSING)?)?),
        }
    }
}

/// How many spans have summaries, the blocks, and the hourly summaries still encoded.
fn read_index(mut reader: Reader<'_>) -> Result<(u8, BlockIndex, Vec<u8>)> {
    Ok((reader.byte()?, BlockIndex::decode(&mut reader)?, reader.rest().to_vec()))
}

impl<'a> Segment<'a> {
    /// From a settled batch within one hour, whose devices are numbered in order.
    pub fn in_memory(batch: Batch) -> Self {
        Self { index: BlockIndex::of(&batch), body: Body::Memory(batch) }
    }

    pub fn open(view: &'a View<'a>, run: RunKey, ordinal: u32) -> Result<Self> {
        Self::at(Place::in_run(view, run, ordinal))
    }

    /// The same by a cursor over the run's indexes, which is faster for one after another.
    pub fn open_next(
        view: &'a View<'a>,
        run: RunKey,
        ordinal: u32,
        indexes: &mut Entries<'_>,
    ) -> Result<Self> {
        let value = indexes.reach(&run.segment(Space::Index, ordinal))?.ok_or(MISSING)?;
        Ok(Self::stored(Place::in_run(view, run, ordinal), read_index(Reader::tagged(value)?)?))
    }

    pub fn of_remnant(remnant: &'a Remnant) -> Result<Self> {
        Self::at(Place::Head(remnant))
    }

    fn at(place: Place<'a>) -> Result<Self> {
        place.read(Space::Index, read_index).map(|value| Self::stored(place, value))
    }

    fn stored(place: Place<'a>, (spans, index, hourly): (u8, BlockIndex, Vec<u8>)) -> Self {
        Self { index, body: Body::Stored(Stored { place, spans, hourly }) }
    }

    /// Fetches its raw columns once for all later reads.
    pub fn keep_readings(&mut self) -> Result<()> {
        if let Body::Stored(Stored { place, .. }) = &mut self.body
            && let Place::Run { view, run, ordinal, readings: readings @ None } = place
        {
            *readings = View::get(view, &run.segment(Space::Readings, *ordinal))?;
        }
        Ok(())
    }

    pub fn is_stored(&self) -> bool {
        matches!(self.body, Body::Stored(_))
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
        let rows = (0..batch.len() as u32).filter(|&row| {
            let (device, time) = batch.identity(row as usize);
            is_kept(device, time)
        });
        Ok(batch.take(&rows.collect::<Vec<_>>(), &Projection::All))
    }

    /// The ascending `blocks` as a settled batch.
    pub fn read(&self, blocks: &[u32], projection: &Projection) -> Result<Batch> {
        let stored = match &self.body {
            Body::Stored(stored) => stored,
            Body::Memory(batch) => {
                let rows = self.index.extents.stretches(blocks).flatten().map(|row| row as u32);
                return Ok(batch.take(&rows.collect::<Vec<_>>(), projection));
            }
        };
        let mut batch = stored.place.read(Space::Readings, |mut reader| {
            rows::decode(&mut reader, &self.index.layout(), blocks, projection)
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
            (Body::Memory(batch), _) if is_whole => return Ok(Summaries::of(batch, span)),
            (_, Span::Hour) if *wanted == Projection::NONE => self.index.entries(),
            (Body::Stored(stored), Span::Hour) if stored.spans >= 1 => {
                let mut all = self.index.entries();
                let mut reader = Reader::new(&stored.hourly);
                all.columns = summaries::decode_columns(&mut reader, &all, wanted)?;
                all
            }
            (Body::Stored(stored), Span::Bucket) if stored.spans >= 2 => {
                stored.place.read(Space::Buckets, |mut reader| {
                    let mut all = summaries::decode_buckets(&mut reader, &self.index)?;
                    all.columns = summaries::decode_columns(&mut reader, &all, wanted)?;
                    Ok(all)
                })?
            }
            _ => return Ok(Summaries::of(&self.read(blocks, wanted)?, span)),
        };
        Ok(if is_whole { all } else { all.select(blocks) })
    }
}
