//! Bytes and writes, as figures that noise and flushes do not change.

use std::ops::{Add, AddAssign, Index, Mul, Sub, SubAssign};

use super::{ClusterState, Measure};
use crate::shard::ChunkLoad;

/// Readings a second that are not worth a move or a split.
pub(super) const MIN_WRITES: f64 = 50.0;
/// How far the size of readings that are still being written may be from what it will be.
const YOUNG_SIZE_ERROR: f64 = 0.35;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Load {
    pub bytes: f64,
    pub writes: f64,
}

impl Load {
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

impl Index<Measure> for Load {
    type Output = f64;

    fn index(&self, measure: Measure) -> &f64 {
        match measure {
            Measure::Bytes => &self.bytes,
            Measure::Writes => &self.writes,
        }
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, writes: self.writes + other.writes }
    }
}

impl Sub for Load {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self { bytes: self.bytes - other.bytes, writes: self.writes - other.writes }
    }
}

impl Mul<f64> for Load {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { bytes: self.bytes * factor, writes: self.writes * factor }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

/// The bytes of one collection's chunks. How densely a young hour is packed depends on when it was
/// last flushed, so the more of the collection is young, the larger a difference in density it
/// takes to count. No move changes that share, so none changes what is being levelled.
pub(crate) fn steady_bytes(chunks: &[ChunkLoad]) -> impl Iterator<Item = f64> {
    let sum = |of: fn(&ChunkLoad) -> f64| chunks.iter().map(of).sum::<f64>();
    let readings = sum(|it| it.stats.totals.readings as f64).max(1.0);
    let rate = sum(|it| it.stats.steady_bytes as f64) / readings;
    let young = (3600.0 * sum(|it| it.writes[0].max(it.writes[1])) / readings).min(1.0);
    let tolerance = 1.0 + YOUNG_SIZE_ERROR * young;
    chunks.iter().map(move |ChunkLoad { stats, .. }| {
        let bytes = stats.steady_bytes as f64;
        (stats.totals.readings as f64 * rate).clamp(bytes / tolerance, bytes * tolerance)
    })
}

/// Each chunk's bytes and sustained writes: those of the window's lesser half.
pub(super) fn sustained(cluster: &ClusterState) -> Vec<Load> {
    let lesser = |[later, earlier]: [f64; 2]| later.min(earlier);
    let mut shards = vec![([0.0; 2], 0.0); cluster.shards.len()];
    for chunk in &cluster.chunks {
        let (halves, lessers) = &mut shards[chunk.shard];
        *halves = [halves[0] + chunk.writes[0], halves[1] + chunk.writes[1]];
        *lessers += lesser(chunk.writes);
    }
    // Writes are sampled, so the lesser halves of many small chunks add up to too little. A larger
    // shortfall is load that wanders from chunk to chunk, which no move would catch.
    let scale = |&(halves, lessers): &([f64; 2], f64)| (lesser(halves) / lessers).min(2.0);
    let scales: Vec<_> = shards.iter().map(scale).collect();
    let sizes = cluster.chunks.iter();
    sizes.map(|it| Load { bytes: it.bytes, writes: lesser(it.writes) * scales[it.shard] }).collect()
}
