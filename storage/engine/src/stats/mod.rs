//! How much a replica holds, for `status`, `/metrics` and the balancer.
//!
//! [`RangeStatsCache`] keeps each period's counts and their totals, so a call counts again only the
//! periods that have changed: after a flush to hour 12, it subtracts hour 12's old counts from the
//! totals and adds the new ones. `histogram` finds where to split a chunk.

mod histogram;
mod period;
mod ranges;

use std::ops::AddAssign;

pub(crate) use period::StatsRequest;
pub(crate) use ranges::{RangeStatsCache, ReadingChanges};
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Hour};

use crate::read::Snapshot;

/// Typical readings take about this many times more room in the head than in a segment.
const TYPICAL_COMPRESSION: f64 = 16.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DataStats {
    /// Distinct readings.
    pub readings: u64,
    pub documents: u64,
    /// Encoded bytes before RocksDB compresses them, plus an estimate for what is not flushed yet.
    pub bytes: u64,
    /// [`crate::Replica::disk_bytes`], if the caller has filled it in.
    pub disk_bytes: u64,
    /// Writes that changed a value of a reading.
    pub overwrites: u64,
}

impl AddAssign for DataStats {
    fn add_assign(&mut self, other: Self) {
        self.readings += other.readings;
        self.documents += other.documents;
        self.bytes += other.bytes;
        self.disk_bytes += other.disk_bytes;
        self.overwrites += other.overwrites;
    }
}

/// What one range of the shard key holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeStats {
    pub totals: DataStats,
    /// About its bytes once it is flushed and compacted, so neither of those changes it much.
    pub steady_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accuracy {
    /// Merges and sorts nothing, so a reading that is in several runs counts several times.
    Estimate,
    Exact,
}

/// Calls `visit` with devices and counts that add up to the heads' visible readings in an hour.
fn count_heads(
    snapshot: &Snapshot,
    collection: CollectionId,
    hour: Hour,
    mut visit: impl FnMut(&[u8], u32),
) {
    for (writes, visible) in snapshot.visible_writes(collection, (hour, hour)) {
        let mut visit = |device: &[u8], readings| {
            if visible.contains(device, hour.start()) {
                visit(device, readings);
            }
        };
        writes.readings.iter().for_each(|buffer| buffer.count_by_device(hour, &mut visit));
        for segment in writes.expired.get(&hour).into_iter().flatten() {
            segment.index.blocks().for_each(|(device, readings)| visit(device, readings));
        }
    }
}

/// A guess at the bytes that a reading in the heads will take once stored, from its memory.
fn guess_bytes_per_reading(snapshot: &Snapshot, collection: CollectionId) -> f64 {
    let buffers = || snapshot.writes(collection).flat_map(|writes| &writes.readings);
    let memory: usize = buffers().map(|buffer| buffer.bytes).sum();
    let readings: usize = buffers().map(|buffer| buffer.len).sum();
    memory as f64 / TYPICAL_COMPRESSION / readings.max(1) as f64
}

/// The bytes of a stored reading, if enough are stored to predict the size of the `buffered` ones.
fn measure_bytes_per_reading(stored: u64, bytes: u64, buffered: u64) -> Option<f64> {
    const SAMPLE: u64 = 1000;
    (stored > SAMPLE.min(buffered / 4)).then(|| bytes as f64 / stored as f64)
}
