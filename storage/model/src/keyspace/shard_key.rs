//! Shard keys: where each device-hour lies in the key space that chunks divide.

use bson::{Bson, Document};
use serde::{Deserialize, Serialize};

use super::Point;
use crate::time::Hour;
use crate::value::key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShardKey {
    /// `{deviceId: 1, timestamp: 1}`: the point is the device, then the hour.
    DeviceAndTime,
    /// `{deviceId: 1}`: the point is the device.
    Device,
    /// `{deviceId: "hashed"}`: the point is the device, whose key leads with an MD5.
    HashedDevice,
    /// `{timestamp: 1}`: the point is the hour, then the device.
    Time,
    /// `{timestamp: "hashed"}`: the point is the device's MD5 plus the hour's, wrapping round. So
    /// within one hour a range of the key space is still one or two ranges of stored devices.
    HashedTime,
}

impl ShardKey {
    pub const ALL: [Self; 5] =
        [Self::DeviceAndTime, Self::Device, Self::HashedDevice, Self::Time, Self::HashedTime];

    /// The key as MongoDB spells it.
    pub(crate) fn to_document(self, device_fields: &[String], time_field: &str) -> Document {
        let devices = device_fields.iter().map(String::as_str);
        let ascending = |name: &str| (name.to_owned(), Bson::Int32(1));
        let hashed = |name: &str| (name.to_owned(), "hashed".into());
        match self {
            Self::DeviceAndTime => devices.chain([time_field]).map(ascending).collect(),
            Self::Device => devices.map(ascending).collect(),
            Self::HashedDevice => devices.take(1).map(hashed).collect(),
            Self::Time => [ascending(time_field)].into_iter().collect(),
            Self::HashedTime => [hashed(time_field)].into_iter().collect(),
        }
    }

    /// Whether a device's key leads with a hash.
    pub fn is_hashed(self) -> bool {
        matches!(self, Self::HashedDevice | Self::HashedTime)
    }

    /// A device's key, from the concatenated keys of its values.
    pub fn device_key(self, tuple: &[u8]) -> Vec<u8> {
        let hashed_len = match self {
            Self::HashedDevice => key::first_len(tuple),
            Self::HashedTime => Some(tuple.len()),
            _ => None,
        };
        let Some(len) = hashed_len else { return tuple.to_vec() };
        [&key::hash_prefix(&tuple[..len]), tuple].concat()
    }

    pub fn point(self, device: &[u8], hour: Hour) -> Point {
        let mut point = Vec::new();
        self.write_point(device, hour, &mut point);
        Point(point)
    }

    /// Writes a device-hour's point over `out`.
    #[inline]
    pub(crate) fn write_point(self, device: &[u8], hour: Hour, out: &mut Vec<u8>) {
        out.clear();
        let parts: [&[u8]; 2] = match self {
            Self::Device | Self::HashedDevice => [device, &[]],
            Self::DeviceAndTime => [device, &hour.to_key()],
            Self::Time => [&hour.to_key(), device],
            Self::HashedTime => {
                let hash = key::split_hash(device).map_or(0, |(hash, _)| hash);
                [&key::hash_at(hash.wrapping_add(hash_of(hour))), &[]]
            }
        };
        parts.into_iter().for_each(|part| out.extend_from_slice(part));
    }

    /// Where to split a new collection into at most `parts`. A hash is divided evenly, and a key
    /// that leads with the device at the quantiles of a sample of devices.
    pub fn initial_split_points(self, mut sample: Vec<&[u8]>, parts: usize) -> Vec<Point> {
        if self.is_hashed() {
            let position = |part| (((part as u64) << 32) / parts as u64) as u32;
            return (1..parts).map(|part| Point(key::hash_at(position(part)).into())).collect();
        }
        sample.sort_unstable();
        sample.dedup();
        let parts = if self == Self::Time { 1 } else { parts.min(sample.len()) };
        (1..parts).map(|part| Point(sample[part * sample.len() / parts].to_vec())).collect()
    }

    /// Where to split sorted, weighted points so that about `share` of the weight lies before.
    /// The split falls between devices, hashes or hours where that is nearly as good. `None` if all the
    /// weight is at one point.
    pub fn split_point(self, points: &[(Point, u64)], share: f64) -> Option<Point> {
        let total: u64 = points.iter().map(|point| point.1).sum();
        let best = |shorten: &dyn Fn(&[u8]) -> usize| {
            let mut before = 0;
            let candidates = points.windows(2).filter_map(|pair| {
                let [left, right] = [&pair[0].0.0, &pair[1].0.0].map(|all| &all[..shorten(all)]);
                before += pair[0].1;
                let miss = (before as f64 / total as f64 - share).abs();
                (left != right).then_some((miss, right))
            });
            candidates.min_by(|a, b| a.0.total_cmp(&b.0))
        };
        let fine = best(&<[u8]>::len)?;
        let coarse = best(&|point| match self {
            Self::DeviceAndTime => point.len().saturating_sub(HOUR_LEN),
            Self::Time => HOUR_LEN.min(point.len()),
            Self::HashedDevice => key::HASH_LEN.min(point.len()),
            Self::Device | Self::HashedTime => point.len(),
        });
        let coarse = coarse.filter(|coarse| coarse.0 <= fine.0 + share.min(1.0 - share) / 10.0);
        Some(Point(coarse.unwrap_or(fine).1.to_vec()))
    }
}

pub(crate) const HOUR_LEN: usize = 4;

pub(crate) fn hash_of(hour: Hour) -> u32 {
    key::split_hash(&key::hash_prefix(&hour.to_key())).map_or(0, |(hash, _)| hash)
}

/// The device and the hour of a point that is inside one device's history. No key begins as an
/// hour does, so no tuple of keys ends in one.
pub(crate) fn split_hour(point: &[u8]) -> Option<(&[u8], Hour)> {
    let (device, hour) = point.split_last_chunk::<HOUR_LEN>()?;
    let is_hour = matches!(hour[0], 0x7f | 0x80) && key::values(device).is_some();
    is_hour.then(|| (device, Hour::from_key(*hour)))
}
