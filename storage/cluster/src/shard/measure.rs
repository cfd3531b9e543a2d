//! How large and how busy a shard's ranges are, and where to cut one.

use crate::clock::Instant;

use serde::{Deserialize, Serialize};
use sonde_engine::{Accuracy, DataStats, RangeStats};
use sonde_model::{CollectionId, KeyRange, Point};

use super::Shard;
use crate::error::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChunkLoad {
    pub stats: RangeStats,
    /// Readings a second, over the last ten seconds and the ten before.
    pub writes: [f64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Measure {
    Bytes,
    Writes,
}

impl Shard {
    /// For sorted, disjoint ranges. One that the shard does not own weighs nothing.
    pub fn weigh(
        &self,
        collection: CollectionId,
        ranges: &[KeyRange],
        accuracy: Accuracy,
    ) -> Result<Vec<ChunkLoad>> {
        let state = self
            .collection(collection)
            .map(|it| (it.ownership.clone(), it.keyspaces.ranges_by_keyspace()));
        let Ok((ownership, keyspaces)) = state else {
            return Ok(vec![ChunkLoad::default(); ranges.len()]);
        };
        let all_stats = match ownership.shard_key {
            Some(key) => self.replica.range_stats(collection, key, ranges, accuracy)?,
            None => {
                let mut tally = DataStats::default();
                for (keyspace, ids) in keyspaces {
                    tally += self.replica.document_stats(keyspace, ids)?;
                }
                vec![RangeStats { totals: tally, steady_bytes: tally.bytes }]
            }
        };
        let rates = self.load.lock().entry(collection).or_default().rates(ranges, Instant::now());
        // A range may have been handed off, and deleted, while it was weighed.
        let is_kept = |range| self.collection(collection).is_ok_and(|it| it.ownership.owns(range));
        let weight = |(range, (stats, writes))| match ownership.owns(range) && is_kept(range) {
            true => ChunkLoad { stats, writes },
            false => ChunkLoad::default(),
        };
        Ok(ranges.iter().zip(all_stats.into_iter().zip(rates)).map(weight).collect())
    }

    /// Ascending points inside a range, with about those shares of it before them. Fewer, or none,
    /// where one point holds more than a share.
    pub fn find_split_points(
        &self,
        collection: CollectionId,
        range: &KeyRange,
        measure: Measure,
        shares: &[f64],
    ) -> Result<Vec<Point>> {
        let Some(key) = self.shard_key(collection) else { return Ok(Vec::new()) };
        let profile = match measure {
            Measure::Bytes => self
                .snapshot(collection, std::slice::from_ref(range))?
                .data
                .size_histogram(collection, key)?,
            Measure::Writes => {
                self.load.lock().entry(collection).or_default().profile(range, Instant::now())
            }
        };
        let mut cuts: Vec<_> =
            shares.iter().filter_map(|&share| key.split_point(&profile, share)).collect();
        cuts.sort();
        cuts.dedup();
        Ok(cuts)
    }
}
