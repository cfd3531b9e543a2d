//! Points and ranges of a key space.

use serde::{Deserialize, Serialize};

use crate::value::key;

/// A key of a key space. Points sort as their bytes do.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Point(#[serde(with = "serde_bytes")] pub(crate) Vec<u8>);

impl Point {
    pub fn min() -> Self {
        Self(Vec::new())
    }

    pub fn max() -> Self {
        Self(vec![key::AFTER])
    }

    /// The inverse of [`Self::as_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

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
}
