//! Ranges of a line of byte strings.

use serde::{Deserialize, Serialize};

use crate::batch::Batch;
use crate::key;
use crate::shard_key::{Point, ShardKey};
use crate::time::Hour;

/// The points from `min` up to, but not including, `max`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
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

    /// Whether it is exactly one device, of a collection with that many device fields.
    pub(crate) fn is_one_device(&self, fields: usize) -> bool {
        self.max.0.strip_suffix(&[key::AFTER]) == Some(&self.min.0[..])
            && key::values(&self.min.0).is_some_and(|values| values.len() == fields)
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.min <= other.min && other.max <= self.max
    }

    pub fn contains(&self, point: &Point) -> bool {
        self.min <= *point && *point < self.max
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.min < other.max && other.min < self.max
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

    /// The points in both of two sorted, disjoint lists.
    pub fn common(mut a: &[Self], mut b: &[Self]) -> Vec<Self> {
        let mut common = Vec::new();
        while let ([one, rest_of_a @ ..], [other, rest_of_b @ ..]) = (a, b) {
            common.extend(one.intersection(other));
            if one.max <= other.max { a = rest_of_a } else { b = rest_of_b }
        }
        common
    }

    /// The points of one sorted, disjoint list that are not in another.
    pub fn without(ranges: &[Self], removed: &[Self]) -> Vec<Self> {
        let mins = [Point::min()].into_iter().chain(removed.iter().map(|range| range.max.clone()));
        let maxes = removed.iter().map(|range| range.min.clone()).chain([Point::max()]);
        Self::common(ranges, &Vec::from_iter(mins.zip(maxes).map(|(min, max)| Self { min, max })))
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
