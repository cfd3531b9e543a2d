//! Shard keys: where each device-hour lies on the line that chunks divide.

use bson::{Binary, Bson, Document, spec::BinarySubtype};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::chunk::KeyRange;
use crate::collection::InvalidSpec;
use crate::key;
use crate::selection::{DeviceSet, TimeRange};
use crate::time::Hour;

/// A place on a line of byte strings.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Point(pub(crate) Vec<u8>);

impl Point {
    pub fn min() -> Self {
        Self(Vec::new())
    }

    pub fn max() -> Self {
        Self(vec![key::AFTER])
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Serialize for Point {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Point {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Bson::deserialize(deserializer)? {
            Bson::Binary(Binary { subtype: BinarySubtype::Generic, bytes }) => Ok(Self(bytes)),
            _ => Err(serde::de::Error::custom("a point must be binary")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ShardKey {
    /// `{deviceId: 1, timestamp: 1}`: the point is the device, then the hour.
    DeviceAndTime,
    /// `{deviceId: 1}`: the point is the device.
    Device,
    /// `{deviceId: "hashed"}`: the point is the device, whose key leads with an MD5.
    HashedDevice,
}

impl ShardKey {
    pub(crate) fn parse(
        key: &Document,
        device_fields: &[String],
        time_field: &str,
    ) -> Result<Self, InvalidSpec> {
        let known = [Self::DeviceAndTime, Self::Device, Self::HashedDevice];
        let spelled = known.map(|known| known.to_document(device_fields, time_field));
        match spelled.iter().position(|known| crate::order::compare_documents(known, key).is_eq()) {
            Some(at) => Ok(known[at]),
            None => Err(InvalidSpec(format!(
                "the shard key {key} is not supported with time field {time_field:?}; \
                 use {}, {} or {}",
                spelled[0], spelled[1], spelled[2]
            ))),
        }
    }

    pub(crate) fn to_document(self, device_fields: &[String], time_field: &str) -> Document {
        let devices = device_fields.iter().map(String::as_str);
        let ascending = |name: &str| (name.to_owned(), Bson::Int32(1));
        match self {
            Self::DeviceAndTime => devices.chain([time_field]).map(ascending).collect(),
            Self::Device => devices.map(ascending).collect(),
            Self::HashedDevice => {
                devices.take(1).map(|name| (name.into(), "hashed".into())).collect()
            }
        }
    }

    /// A device's key, from the concatenated keys of its values.
    pub(crate) fn device_key(self, tuple: &[u8]) -> Vec<u8> {
        match (self, key::first_len(tuple)) {
            (Self::HashedDevice, Some(first)) => {
                [&key::hash_prefix(&tuple[..first]), tuple].concat()
            }
            _ => tuple.to_vec(),
        }
    }

    /// Writes a device-hour's point over `out`.
    #[inline]
    pub(crate) fn write_point(self, device: &[u8], hour: Hour, out: &mut Vec<u8>) {
        out.clear();
        out.extend_from_slice(device);
        if self == Self::DeviceAndTime {
            out.extend_from_slice(&hour.to_key());
        }
    }

    /// Ranges of the line that hold every reading of `devices` within `time`.
    pub fn ranges(self, devices: &DeviceSet, time: TimeRange) -> Vec<KeyRange> {
        // Chunks begin at whole devices, so time narrows nothing further.
        if time.is_empty() { Vec::new() } else { devices.ranges().to_vec() }
    }

    /// Where to cut a new collection into at most `parts`: a hash evenly, and a ranged key at the
    /// quantiles of a sample of distinct devices.
    pub fn first_cuts(self, mut sample: Vec<&[u8]>, parts: usize) -> Vec<Point> {
        if self == Self::HashedDevice {
            return (1..parts).map(|part| Point(key::hash_quantile(part, parts))).collect();
        }
        sample.sort_unstable();
        sample.dedup();
        let parts = parts.min(sample.len());
        (1..parts).map(|part| Point(sample[part * sample.len() / parts].to_vec())).collect()
    }
}
