//! The devices that a scan asks for.

use serde::{Deserialize, Serialize};

use super::KeyRange;
use crate::dictionary::Dictionary;
use crate::value::key;

/// Devices, as sorted and disjoint ranges of their keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceSet(Vec<KeyRange>);

impl DeviceSet {
    pub fn all() -> Self {
        Self(vec![KeyRange::all()])
    }

    /// The union of any ranges.
    pub fn new(ranges: Vec<KeyRange>) -> Self {
        Self(KeyRange::union(ranges))
    }

    pub fn ranges(&self) -> &[KeyRange] {
        &self.0
    }

    pub fn is_all(&self) -> bool {
        matches!(&self.0[..], [only] if only.is_all())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(KeyRange::common(&self.0, &other.0))
    }

    pub fn without(&self, other: &Self) -> Self {
        Self(KeyRange::without(&self.0, &other.0))
    }

    pub fn contains(&self, device: &[u8]) -> bool {
        self.touches(device, device)
    }

    /// Its devices, if each range is exactly one device. `sample` is any device of their collection.
    pub fn single_devices(&self, sample: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
        let fields = key::values(sample)?.len();
        let is_listed = self.0.iter().all(|range| range.is_one_device(fields));
        is_listed.then(|| self.0.iter().map(|range| range.min.as_bytes()))
    }

    /// Its device, if it has exactly one, in a collection with that many device fields.
    pub fn only_device(&self, fields: usize) -> Option<&[u8]> {
        let [only] = &self.0[..] else { return None };
        only.is_one_device(fields).then(|| only.min.as_bytes())
    }

    /// The codes of the devices that it holds, in a dictionary that is sorted by key.
    pub fn matching_codes(&self, sorted: &Dictionary) -> Vec<u32> {
        let all = 0..sorted.len() as u32;
        if self.is_all() {
            return all.collect();
        } else if self.0.len() > sorted.len() {
            return all.filter(|&code| self.contains(sorted.get(code))).collect();
        }
        let codes = |range: &KeyRange| {
            sorted.lower_bound(range.min.as_bytes())..sorted.lower_bound(range.max.as_bytes())
        };
        self.0.iter().flat_map(codes).collect()
    }

    /// Whether the set holds every device from `first` to `last`, both included.
    pub fn covers(&self, first: &[u8], last: &[u8]) -> bool {
        let at = self.0.partition_point(|range| range.max.as_bytes() <= last);
        self.0.get(at).is_some_and(|range| range.min.as_bytes() <= first)
    }

    /// Whether the set may hold a device from `first` to `last`, both included.
    pub fn touches(&self, first: &[u8], last: &[u8]) -> bool {
        let at = self.0.partition_point(|range| range.max.as_bytes() <= first);
        self.0.get(at).is_some_and(|range| range.min.as_bytes() <= last)
    }
}
