//! The log index that last changed each five minutes of a collection, by which jobs find late data.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_model::{BUCKET_NANOS, Batch, HOUR_NANOS, Hour};

const BUCKETS_PER_HOUR: i32 = (HOUR_NANOS / BUCKET_NANOS) as i32;

/// Saved as packed pairs, since a year has a hundred thousand of them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Bytes", into = "Bytes")]
pub(super) struct Changes(BTreeMap<i32, u64>);

impl Changes {
    pub fn record(&mut self, batch: &Batch, index: u64) {
        // Late readings take turns among hundreds of buckets.
        let mut recent = [i32::MIN; 512];
        for bucket in batch.time.iter().map(|time| time.div_euclid(BUCKET_NANOS) as i32) {
            if std::mem::replace(&mut recent[bucket as usize % 512], bucket) != bucket {
                self.0.insert(bucket, index);
            }
        }
    }

    pub fn record_hour(&mut self, hour: Hour, index: u64) {
        self.0.extend((0..BUCKETS_PER_HOUR).map(|nth| (hour.0 * BUCKETS_PER_HOUR + nth, index)));
    }

    pub fn forget_before(&mut self, hour: Hour) {
        self.0 = self.0.split_off(&hour.0.saturating_mul(BUCKETS_PER_HOUR));
    }

    /// Counts all that `other` has as changed at `index`.
    pub fn absorb(&mut self, other: &Self, index: u64) {
        self.0.extend(other.0.keys().map(|&bucket| (bucket, index)));
    }

    /// The index of the last change, or 0.
    pub fn latest(&self) -> u64 {
        self.0.values().copied().max().unwrap_or(0)
    }

    /// The start of each bucket that changed after log index `seen`, ascending, with its index.
    pub fn since(&self, seen: u64) -> Vec<(i64, u64)> {
        let changed = self.0.iter().filter(|(_, index)| **index > seen);
        changed.map(|(&bucket, &index)| (i64::from(bucket) * BUCKET_NANOS, index)).collect()
    }
}

impl From<Changes> for Bytes {
    fn from(changes: Changes) -> Self {
        let pack = |(bucket, index): (i32, u64)| {
            bucket.to_le_bytes().into_iter().chain(index.to_le_bytes())
        };
        changes.0.into_iter().flat_map(pack).collect()
    }
}

impl From<Bytes> for Changes {
    fn from(bytes: Bytes) -> Self {
        let unpack = |&[a, b, c, d, index @ ..]: &[u8; 12]| {
            (i32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(index))
        };
        Self(bytes.as_chunks().0.iter().map(unpack).collect())
    }
}
