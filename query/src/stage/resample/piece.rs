//! What is kept of some consecutive readings of one device.

use bson::{Bson, bson};
use sonde_model::{Kind, cell_to_f64};

use super::Resample;
use crate::value::{Number, Scalar};

#[derive(Clone, Debug, Default)]
pub struct Piece {
    /// The time of its first reading, in nanoseconds.
    pub time: i64,
    /// As [`super::Grid::locate`] gives it.
    pub interval: i32,
    /// The millisecond that it could not have reached: an edge, now, or the end of a chunk. Neighbours
    /// with the same one may be joined.
    pub limit: i64,
    /// For each series, unless none of the readings has a value of it.
    pub parts: Vec<Option<Part>>,
}

/// One series in one piece. Its totals are of the time from its first value to its last, and only
/// those that the series needs are kept.
#[derive(Clone, Debug, Default)]
pub struct Part {
    pub first: Sample,
    pub last: Sample,
    /// Whether `first` and `last` are of different readings.
    pub has_pair: bool,
    /// The milliseconds in which a value held, and each value times its share of them.
    pub held: i64,
    pub area: f64,
    pub increase: f64,
    pub resets: u32,
    /// The times of the neighbours that [`super::Method::lists`].
    pub pairs: Vec<[i64; 2]>,
}

#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub millis: i64,
    pub value: Scalar,
}

impl Sample {
    /// NaN unless it is a number.
    #[inline]
    pub fn number(&self) -> f64 {
        match &self.value {
            Scalar::Cell(Kind::Double, cell) => cell_to_f64(*cell),
            other => {
                other.with(|value| value.and_then(Number::of)).map_or(f64::NAN, Number::to_double)
            }
        }
    }
}

impl Piece {
    /// Extends it with the piece that follows it.
    pub fn append(&mut self, next: Self, stage: &Resample) {
        for ((own, next), series) in self.parts.iter_mut().zip(next.parts).zip(&stage.series) {
            match (&mut *own, next) {
                (Some(own), Some(next)) => series.append(own, next, stage.max_gap),
                (None, next) => *own = next,
                (_, None) => {}
            }
        }
    }

    /// Roughly its memory.
    pub fn bytes(&self) -> usize {
        let boxed = |it: &Part| {
            size_of_val(&it.pairs[..]) + it.first.value.heap_bytes() + it.last.value.heap_bytes()
        };
        size_of::<Self>()
            + size_of_val(&self.parts[..])
            + self.parts.iter().flatten().map(boxed).sum::<usize>()
    }

    pub(super) fn to_bson(&self) -> Bson {
        let parts = self.parts.iter().map(|part| part.as_ref().map(Part::to_bson));
        bson!([self.time, self.interval, self.limit, Bson::from_iter(parts)])
    }

    pub(super) fn from_bson(source: &Bson) -> Option<Self> {
        let [time, interval, limit, parts] = &source.as_array()?[..] else { return None };
        let parts = parts.as_array()?.iter().map(Part::from_bson).collect();
        Some(Self {
            time: time.as_i64()?,
            interval: interval.as_i32()?,
            limit: limit.as_i64()?,
            parts,
        })
    }
}

impl Part {
    fn to_bson(&self) -> Bson {
        let Self { first, last, has_pair, held, area, increase, resets, pairs } = self;
        let integers = [first.millis, last.millis, (*has_pair).into(), *held, (*resets).into()];
        let integers = Bson::from_iter(integers.iter().chain(pairs.as_flattened()).copied());
        bson!([first.value.value(), last.value.value(), *area, *increase, integers])
    }

    fn from_bson(source: &Bson) -> Option<Self> {
        let [first, last, area, increase, integers] = &source.as_array()?[..] else { return None };
        let integers = integers.as_array()?.iter().map(Bson::as_i64).collect::<Option<Vec<_>>>()?;
        let (&[first_millis, last_millis, has_pair, held, resets], pairs) =
            integers.split_first_chunk()?;
        Some(Self {
            first: Sample { millis: first_millis, value: Some(first.clone()).into() },
            last: Sample { millis: last_millis, value: Some(last.clone()).into() },
            has_pair: has_pair != 0,
            held,
            area: area.as_f64()?,
            increase: increase.as_f64()?,
            resets: resets as u32,
            pairs: pairs.as_chunks().0.to_vec(),
        })
    }
}
