//! How a collection's key space is divided into chunks, and which shard holds each.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::batch::Batch;
use crate::keyspace::{KeyRange, Point, ShardKey};
use crate::time::Hour;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub u32);

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub range: KeyRange,
    pub shard: ShardId,
    /// The version of the map that last changed it.
    pub stamp: u32,
}

/// A collection's chunks in order. They cover the whole key space.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChunkMap(Vec<Chunk>);

impl ChunkMap {
    /// Splits the key space at sorted points, and gives each chunk to its `owner`.
    pub fn new(cuts: &[Point], stamp: u32, mut owner: impl FnMut(&KeyRange) -> ShardId) -> Self {
        let mins = [Point::min()].into_iter().chain(cuts.iter().cloned());
        let maxes = cuts.iter().cloned().chain([Point::max()]);
        let ranges = mins.zip(maxes).map(|(min, max)| KeyRange { min, max });
        Self(ranges.map(|range| Chunk { shard: owner(&range), range, stamp }).collect())
    }

    pub fn chunks(&self) -> &[Chunk] {
        &self.0
    }

    /// The end of the key space counts as part of the last chunk.
    pub fn containing(&self, point: &Point) -> &Chunk {
        &self.0[self.0.partition_point(|chunk| chunk.range.max <= *point).min(self.0.len() - 1)]
    }

    fn span(&self, range: &KeyRange) -> Range<usize> {
        let from = self.0.partition_point(|chunk| chunk.range.max <= range.min);
        from..from + self.0[from..].partition_point(|chunk| chunk.range.min < range.max)
    }

    pub fn overlapping(&self, range: &KeyRange) -> &[Chunk] {
        &self.0[self.span(range)]
    }

    pub fn on(&self, shard: ShardId) -> impl Iterator<Item = &KeyRange> {
        self.0.iter().filter(move |chunk| chunk.shard == shard).map(|chunk| &chunk.range)
    }

    /// Makes a chunk begin at `point`, unless one does.
    pub fn split(&mut self, point: &Point, stamp: u32) {
        let at = self.0.partition_point(|chunk| chunk.range.max <= *point);
        let Some(left) = self.0.get_mut(at).filter(|chunk| chunk.range.min < *point) else {
            return;
        };
        left.stamp = stamp;
        let max = std::mem::replace(&mut left.range.max, point.clone());
        let right = Chunk { range: KeyRange { min: point.clone(), max }, shard: left.shard, stamp };
        self.0.insert(at + 1, right);
    }

    /// Puts one chunk in place of whatever covers its range.
    pub fn replace(&mut self, chunk: Chunk) {
        self.split(&chunk.range.min, chunk.stamp);
        self.split(&chunk.range.max, chunk.stamp);
        self.0.splice(self.span(&chunk.range), [chunk]);
    }

    pub fn reassign(&mut self, range: &KeyRange, shard: ShardId, stamp: u32) {
        let span = self.span(range);
        self.0[span].iter_mut().for_each(|chunk| (chunk.shard, chunk.stamp) = (shard, stamp));
    }

    /// The shards that hold any of the sorted, disjoint `wanted`, each with the chunks that do.
    pub fn target(&self, wanted: &[KeyRange]) -> Vec<(ShardId, Vec<KeyRange>)> {
        let mut parts = BTreeMap::<ShardId, Vec<KeyRange>>::new();
        let mut next = 0;
        for span in wanted.iter().map(|range| self.span(range)) {
            for chunk in &self.0[span.start.max(next).min(span.end)..span.end] {
                parts.entry(chunk.shard).or_default().push(chunk.range.clone());
            }
            next = span.end;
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

impl KeyRange {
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
