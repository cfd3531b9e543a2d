//! Bytes and writes, as figures that stay put while nothing of substance changes.

use std::ops::{Add, AddAssign, Index, Mul, Sub, SubAssign};

use sonde_engine::Census;

use super::{Measure, Survey};

/// Readings a second that are not worth a move or a split.
pub(super) const FEW_WRITES: f64 = 50.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Size {
    pub bytes: f64,
    pub writes: f64,
}

impl Size {
    pub fn from_fn(mut of: impl FnMut(Measure) -> f64) -> Self {
        Self { bytes: of(Measure::Bytes), writes: of(Measure::Writes) }
    }

    pub fn dot(self, other: Self) -> f64 {
        self.bytes * other.bytes + self.writes * other.writes
    }

    pub fn over(self, unit: Self) -> Self {
        Self::from_fn(|measure| self[measure] / unit[measure])
    }
}

impl Index<Measure> for Size {
    type Output = f64;

    fn index(&self, measure: Measure) -> &f64 {
        match measure {
            Measure::Bytes => &self.bytes,
            Measure::Writes => &self.writes,
        }
    }
}

impl Add for Size {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, writes: self.writes + other.writes }
    }
}

impl Sub for Size {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { bytes: self.bytes - other.bytes, writes: self.writes - other.writes }
    }
}

impl Mul<f64> for Size {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { bytes: self.bytes * factor, writes: self.writes * factor }
    }
}

impl AddAssign for Size {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Size {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

/// The bytes of one collection's chunks. What an hour takes swings with flushes and compactions
/// until it has settled, and a move unsettles it, so such readings all count at one rate.
pub(crate) fn steady_bytes(chunks: &[Census]) -> impl Iterator<Item = f64> {
    let mut all = Census::default();
    for chunk in chunks {
        all.tally += chunk.tally;
        all.settled += chunk.settled;
    }
    // A few settled hours say little about the rest, and would count at another rate than it.
    let is_mostly_settled = 2 * all.settled.readings >= all.tally.readings;
    let sample = if is_mostly_settled { all.settled } else { all.tally };
    let rate = sample.bytes as f64 / sample.readings.max(1) as f64;
    chunks.iter().map(move |Census { tally, settled }| match is_mostly_settled {
        true => settled.bytes as f64 + (tally.readings - settled.readings) as f64 * rate,
        false => tally.readings as f64 * rate,
    })
}

/// Each chunk's bytes and sustained writes: those of the window's lesser half.
pub(super) fn sustained(survey: &Survey) -> Vec<Size> {
    let lesser = |[later, earlier]: [f64; 2]| later.min(earlier);
    let mut shards = vec![([0.0; 2], 0.0); survey.shards.len()];
    for chunk in &survey.chunks {
        let (halves, lessers) = &mut shards[chunk.shard];
        *halves = [halves[0] + chunk.writes[0], halves[1] + chunk.writes[1]];
        *lessers += lesser(chunk.writes);
    }
    // Writes are sampled, so the lesser halves of many small chunks add up to too little. A larger
    // shortfall is load that wanders from chunk to chunk, which no move would catch.
    let scale = |&(halves, lessers): &([f64; 2], f64)| (lesser(halves) / lessers).min(2.0);
    let scales: Vec<_> = shards.iter().map(scale).collect();
    let sizes = survey.chunks.iter();
    sizes.map(|it| Size { bytes: it.bytes, writes: lesser(it.writes) * scales[it.shard] }).collect()
}
