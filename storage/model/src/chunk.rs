//! Ranges of the shard key's line, and which shard holds each.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::batch::Batch;
use crate::key;
use crate::shard_key::{Point, ShardKey};
use crate::time::Hour;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub u32);

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The points from `min` up to, but not including, `max`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRange {
    pub min: Point,
    pub max: Point,
}

impl KeyRange {
    pub fn all() -> Self {
        Self { min: Point::min(), max: Point::max() }
    }

    /// The tuples that begin with the whole keys in `prefix`.
    pub fn with_prefix(prefix: Vec<u8>) -> Self {
        let max = Point([&prefix[..], &[key::AFTER]].concat());
        Self { min: Point(prefix), max }
    }

    pub fn is_all(&self) -> bool {
        self.min.0.is_empty() && self.max.0 == [key::AFTER]
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.min <= other.min && other.max <= self.max
    }

    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let (min, max) = ((&self.min).max(&other.min), (&self.max).min(&other.max));
        (min < max).then(|| Self { min: min.clone(), max: max.clone() })
    }

    /// The same points as sorted ranges that neither overlap nor touch.
    pub fn union(mut ranges: Vec<Self>) -> Vec<Self> {
        ranges.retain(|range| range.min < range.max);
        ranges.sort_unstable_by(|a, b| a.min.cmp(&b.min));
        ranges.dedup_by(|next, kept| {
            let joins = next.min <= kept.max;
            if joins && next.max > kept.max {
                std::mem::swap(&mut kept.max, &mut next.max);
            }
            joins
        });
        ranges
    }

    /// For each row of a batch, which of the sorted, disjoint `ranges` holds it. `None` if some
    /// row is in none of them.
    pub fn locate(ranges: &[&Self], shard_key: ShardKey, batch: &Batch) -> Option<Vec<u32>> {
        let mut point = Vec::new();
        // A device's rows in one batch are nearly always in one hour.
        let mut known: Vec<Option<(Hour, u32)>> = vec![None; batch.devices.len()];
        let mut places = Vec::with_capacity(batch.len());
        for (&device, &time) in batch.device.iter().zip(&batch.time) {
            let hour = Hour::of(time);
            let place = match known[device as usize] {
                Some((known_hour, place)) if known_hour == hour => place,
                _ => {
                    shard_key.write_point(batch.devices.get(device), hour, &mut point);
                    let at = ranges.partition_point(|range| range.max.0 <= point);
                    ranges.get(at).filter(|range| range.min.0 <= point)?;
                    known[device as usize] = Some((hour, at as u32));
                    at as u32
                }
            };
            places.push(place);
        }
        Some(places)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub range: KeyRange,
    pub shard: ShardId,
}

/// A collection's chunks in order. They cover the whole line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkMap(Vec<Chunk>);

impl ChunkMap {
    /// Cuts the line at sorted points, and deals the pieces to `shards` in turn.
    pub fn new(cuts: &[Point], shards: &[ShardId]) -> Self {
        let mins = [Point::min()].into_iter().chain(cuts.iter().cloned());
        let maxes = cuts.iter().cloned().chain([Point::max()]);
        let ranges = mins.zip(maxes).map(|(min, max)| KeyRange { min, max });
        let owners = shards.iter().copied().cycle();
        Self(ranges.zip(owners).map(|(range, shard)| Chunk { range, shard }).collect())
    }

    pub fn chunks(&self) -> &[Chunk] {
        &self.0
    }

    /// The shards that hold any of the sorted, disjoint `wanted`, each with its part of them.
    pub fn target(&self, wanted: &[KeyRange]) -> Vec<(ShardId, Vec<KeyRange>)> {
        let mut parts = std::collections::BTreeMap::<ShardId, Vec<KeyRange>>::new();
        for range in wanted {
            let from = self.0.partition_point(|chunk| chunk.range.max <= range.min);
            for chunk in &self.0[from..] {
                let Some(part) = chunk.range.intersection(range) else { break };
                parts.entry(chunk.shard).or_default().push(part);
            }
        }
        parts.into_iter().map(|(shard, ranges)| (shard, KeyRange::union(ranges))).collect()
    }

    /// The rows of a batch that belong to each shard, in their order.
    pub fn route(&self, shard_key: ShardKey, batch: &Batch) -> Option<Vec<(ShardId, Vec<u32>)>> {
        let ranges: Vec<_> = self.0.iter().map(|chunk| &chunk.range).collect();
        let shards = self.0.iter().map(|chunk| chunk.shard.0 as usize + 1).max()?;
        let mut rows = vec![Vec::new(); shards];
        for (row, place) in KeyRange::locate(&ranges, shard_key, batch)?.into_iter().enumerate() {
            rows[self.0[place as usize].shard.0 as usize].push(row as u32);
        }
        Some((0..).map(ShardId).zip(rows).filter(|(_, rows)| !rows.is_empty()).collect())
    }
}
