//! Part of a collection's key space, seen as storage sees it: the devices that it has in each hour.

use super::shard_key::{hash_of, split_hour};
use super::{DeviceSet, KeyRange, Point, ShardKey};
use crate::time::{Hour, TimeRange};
use crate::value::key::{self, AFTER};

const HASHES: u64 = 1 << 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    key: ShardKey,
    ranges: DeviceSet,
    /// Whether the ranges are also its devices, in every hour.
    is_same_each_hour: bool,
}

impl Region {
    pub fn new(key: ShardKey, ranges: Vec<KeyRange>) -> Self {
        let ranges = DeviceSet::new(ranges);
        let bounds = || ranges.ranges().iter().flat_map(|range| [&range.min, &range.max]);
        let is_same_each_hour = match key {
            ShardKey::Device | ShardKey::HashedDevice => true,
            ShardKey::DeviceAndTime => bounds().all(|bound| split_hour(&bound.0).is_none()),
            ShardKey::Time | ShardKey::HashedTime => ranges.is_all() || ranges.is_empty(),
        };
        Self { key, ranges, is_same_each_hour }
    }

    pub fn key(&self) -> ShardKey {
        self.key
    }

    /// Sorted, and not touching.
    pub fn ranges(&self) -> &[KeyRange] {
        self.ranges.ranges()
    }

    pub fn is_all(&self) -> bool {
        self.ranges.is_all()
    }

    /// Exactly the devices whose readings of that hour it holds.
    pub fn devices(&self, hour: Hour) -> DeviceSet {
        if self.key != ShardKey::Time {
            return self.map_ranges(|range| self.devices_of(range, hour));
        }
        // A correction's tombstone has thousands of ranges, and most hours have none of them.
        let [start, end] = [hour, Hour(hour.0.saturating_add(1))].map(Hour::to_key);
        let rest = &self.ranges()[self.ranges().partition_point(|it| it.max.0[..] <= start[..])..];
        let within = rest.iter().take_while(|range| range.min.0[..] < end[..]);
        DeviceSet::new(within.flat_map(|range| self.devices_of(range, hour)).collect())
    }

    /// The hours after `first` and up to `last` whose devices may differ from those of the hour
    /// before, in any order.
    pub fn changes(&self, (first, last): (Hour, Hour)) -> Vec<Hour> {
        if self.is_same_each_hour || first == last {
            return Vec::new();
        }
        let bounds = self.ranges().iter().flat_map(|range| [&range.min.0, &range.max.0]);
        let mut hours: Vec<Hour> = match self.key {
            ShardKey::HashedTime => (first.0..=last.0).map(Hour).collect(),
            ShardKey::Time => {
                let named = bounds.filter_map(|bound| bound.first_chunk().copied());
                named
                    .map(Hour::from_key)
                    .flat_map(|it| [it, Hour(it.0.saturating_add(1))])
                    .collect()
            }
            _ => bounds.filter_map(|bound| Some(split_hour(bound)?.1)).collect(),
        };
        hours.retain(|&hour| first < hour && hour <= last);
        hours
    }

    /// A superset of the devices that it holds in any hour.
    pub fn devices_ever(&self) -> DeviceSet {
        let (first, last) = TimeRange::ALL.hours();
        self.map_ranges(|range| match self.key {
            ShardKey::DeviceAndTime => self.devices_between(range, last, first),
            _ => vec![KeyRange::all()],
        })
    }

    /// A subset of the devices whose every reading within `time` it holds.
    pub fn devices_throughout(&self, time: TimeRange) -> DeviceSet {
        let (first, last) = time.hours();
        self.map_ranges(|range| match self.key {
            ShardKey::HashedTime if first != last => Vec::new(),
            _ if first == last => self.devices_of(range, first),
            _ => KeyRange::common(&self.devices_of(range, first), &self.devices_of(range, last)),
        })
    }

    fn map_ranges(&self, devices: impl Fn(&KeyRange) -> Vec<KeyRange>) -> DeviceSet {
        match self.is_same_each_hour {
            true => self.ranges.clone(),
            false => DeviceSet::new(self.ranges().iter().flat_map(devices).collect()),
        }
    }

    fn devices_of(&self, range: &KeyRange, hour: Hour) -> Vec<KeyRange> {
        if self.key != ShardKey::HashedTime {
            return self.devices_between(range, hour, hour);
        }
        let start = (hash_position(&range.min) + HASHES - u64::from(hash_of(hour))) % HASHES;
        let end = start + hash_position(&range.max) - hash_position(&range.min);
        let between = |from, to| KeyRange { min: point_at(from), max: point_at(to) };
        vec![between(start, end), between(0, end.saturating_sub(HASHES))]
    }

    /// The devices from where `range` begins in one hour to where it ends in another.
    fn devices_between(&self, range: &KeyRange, from: Hour, to: Hour) -> Vec<KeyRange> {
        let min = self.device_bound(&range.min, from);
        vec![KeyRange { min, max: self.device_bound(&range.max, to) }]
    }

    /// The place among one hour's devices where a bound falls.
    fn device_bound(&self, bound: &Point, hour: Hour) -> Point {
        let start = hour.to_key();
        match (self.key, bound.0.strip_prefix(&start)) {
            (ShardKey::Time, Some(device)) => Point(device.to_vec()),
            (ShardKey::Time, None) if bound.0[..] < start[..] => Point::min(),
            (ShardKey::Time, None) => Point::max(),
            _ => match split_hour(&bound.0) {
                Some((device, from)) if from <= hour => Point(device.to_vec()),
                Some((device, _)) => Point([device, &[AFTER]].concat()),
                None => bound.clone(),
            },
        }
    }
}

/// The first hash at or after a bound.
fn hash_position(bound: &Point) -> u64 {
    match key::split_hash(&bound.0) {
        Some((hash, rest)) => u64::from(hash) + u64::from(!rest.is_empty()),
        None if bound.0.is_empty() => 0,
        None => HASHES,
    }
}

fn point_at(position: u64) -> Point {
    match u32::try_from(position) {
        Ok(0) => Point::min(),
        Ok(hash) => Point(key::hash_at(hash).into()),
        Err(_) => Point::max(),
    }
}
