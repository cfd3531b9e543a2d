//! Collections' names, and what makes a document a reading.

use std::fmt;
use std::str::FromStr;

use bson::{Bson, Document};
use serde::{Deserialize, Serialize};

use crate::key;
use crate::range::KeyRange;
use crate::retention::Retention;
use crate::selection::{DeviceSet, TimeRange};
use crate::shard_key::ShardKey;
use crate::time::{Hour, Precision};

/// A name or a setting that cannot be used, with the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSpec(pub(crate) String);

/// Never reused, so a dropped collection's data cannot reappear under its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CollectionId(pub u32);

/// `database.collection`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Namespace(String);

impl Namespace {
    /// MongoDB's limit for a sharded collection, which leaves room for a suffix.
    const MAX_LEN: usize = 235;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn database(&self) -> &str {
        self.0.split_once('.').map_or(&self.0, |(database, _)| database)
    }

    /// Where this collection's dead letters go.
    pub fn rejected(&self) -> Self {
        Self(format!("{}.rejected", self.0))
    }
}

impl FromStr for Namespace {
    type Err = InvalidSpec;

    fn from_str(name: &str) -> Result<Self, InvalidSpec> {
        let refuse = |why: &str| {
            Err(InvalidSpec(format!(
                "{name:?} is not a collection name: {why}; write it like plant.readings"
            )))
        };
        let Some((database, collection)) = name.split_once('.') else {
            return refuse("it needs a database, a dot and a collection");
        };
        if database.is_empty() || collection.split('.').any(str::is_empty) {
            refuse("a part of it is empty")
        } else if name.strip_suffix(".rejected").unwrap_or(name).len() > Self::MAX_LEN {
            refuse(&format!("it is longer than {} bytes", Self::MAX_LEN))
        } else if name.contains(|c: char| c == '$' || c.is_control()) {
            refuse("it has a $ or a control character")
        } else if database.contains(['/', '\\', ' ', '"']) {
            refuse("the database has a slash, a space or a quote")
        } else {
            Ok(Self(name.to_owned()))
        }
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// How a readings collection identifies, places and keeps its readings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadingsSpec {
    /// Dotted paths. The device is the tuple of their values.
    pub device_fields: Vec<String>,
    pub time_field: String,
    pub shard_key: ShardKey,
    pub precision: Precision,
    #[serde(default)]
    pub retention: Retention,
}

impl Default for ReadingsSpec {
    fn default() -> Self {
        Self {
            device_fields: vec!["deviceId".into()],
            time_field: "timestamp".into(),
            shard_key: ShardKey::DeviceAndTime,
            precision: Precision::default(),
            retention: Retention::default(),
        }
    }
}

impl ReadingsSpec {
    /// The fields that tell one reading from another: the device's, and then the time.
    pub fn identity(&self) -> impl Iterator<Item = &String> {
        self.device_fields.iter().chain([&self.time_field])
    }

    const MAX_DEVICE_FIELDS: usize = 16;

    /// Checks a user's choices and fills in the rest. A shard key alone names the device fields.
    pub fn new(
        mut device_fields: Vec<String>,
        time_field: Option<String>,
        shard_key: Option<&Document>,
        precision: Precision,
    ) -> Result<Self, InvalidSpec> {
        let default = Self::default();
        let time_field = time_field.unwrap_or(default.time_field);
        if let (true, Some(key)) = (device_fields.is_empty(), shard_key) {
            device_fields = key.keys().filter(|name| **name != time_field).cloned().collect();
        }
        if device_fields.is_empty() {
            device_fields = default.device_fields;
        }
        if device_fields.len() > Self::MAX_DEVICE_FIELDS {
            let most = Self::MAX_DEVICE_FIELDS;
            return Err(InvalidSpec(format!("a collection has at most {most} device fields")));
        }
        check_paths(device_fields.iter().chain([&time_field]))?;
        let shard_key = match shard_key {
            Some(key) => ShardKey::parse(key, &device_fields, &time_field)?,
            None => default.shard_key,
        };
        Ok(Self { device_fields, time_field, shard_key, precision, retention: default.retention })
    }

    /// The shard key as MongoDB spells it.
    pub fn shard_key_document(&self) -> Document {
        self.shard_key.to_document(&self.device_fields, &self.time_field)
    }

    /// The keys of the devices whose leading fields equal `leading`.
    pub fn devices_with(&self, leading: &[Bson]) -> KeyRange {
        if self.is_unordered(leading.len()) {
            return KeyRange::all();
        }
        let mut prefix = Vec::new();
        leading.iter().for_each(|value| key::append(value, &mut prefix));
        KeyRange::with_prefix(self.shard_key.device_key(&prefix))
    }

    /// The keys of the devices whose leading fields equal `leading`, and whose next field lies
    /// from `low` to `high`, both included. A hash keeps no order, so its range is everything.
    pub fn devices_between(&self, leading: &[Bson], low: &Bson, high: &Bson) -> KeyRange {
        if self.is_unordered(leading.len()) {
            return KeyRange::all();
        }
        let with = |next: &Bson| self.devices_with(&[leading, std::slice::from_ref(next)].concat());
        KeyRange { min: with(low).min, max: with(high).max }
    }

    /// Whether a hash scatters the devices that share so many leading values.
    fn is_unordered(&self, leading: usize) -> bool {
        match self.shard_key {
            ShardKey::HashedDevice => leading == 0,
            ShardKey::HashedTime => leading < self.device_fields.len(),
            _ => false,
        }
    }

    /// Sorted, disjoint ranges of the line that hold every reading of `devices` within `time`.
    pub fn ranges(&self, devices: &DeviceSet, time: TimeRange) -> Vec<KeyRange> {
        /// Beyond this many device-hours, naming each costs more than asking every shard.
        const MAX_POINTS: usize = 10_000;
        let (key, (first, last)) = (self.shard_key, time.hours());
        let is_one_device = |range: &KeyRange| range.is_one_device(self.device_fields.len());
        let at = |device: &KeyRange, hour| KeyRange::with_prefix(key.point(&device.min.0, hour).0);
        let (devices, hours) = (devices.ranges(), (first.0..=last.0).map(Hour));
        let is_few = || {
            devices.len().saturating_mul(hours.size_hint().0) <= MAX_POINTS
                && devices.iter().all(is_one_device)
        };
        match key {
            _ if time.is_empty() || devices.is_empty() => Vec::new(),
            ShardKey::DeviceAndTime if time != TimeRange::ALL => {
                let narrow = |range: &KeyRange| match is_one_device(range) {
                    true => KeyRange { min: at(range, first).min, max: at(range, last).max },
                    false => range.clone(),
                };
                devices.iter().map(narrow).collect()
            }
            ShardKey::DeviceAndTime | ShardKey::Device | ShardKey::HashedDevice => devices.to_vec(),
            ShardKey::Time | ShardKey::HashedTime if is_few() => {
                let points =
                    hours.flat_map(|hour| devices.iter().map(move |device| at(device, hour)));
                KeyRange::union(points.collect())
            }
            ShardKey::Time => {
                vec![KeyRange { min: key.point(&[], first), max: key.point(&[key::AFTER], last) }]
            }
            ShardKey::HashedTime => vec![KeyRange::all()],
        }
    }
}

fn check_paths<'a>(paths: impl Iterator<Item = &'a String>) -> Result<(), InvalidSpec> {
    let mut seen: Vec<String> = Vec::new();
    for path in paths {
        let is_bad = |name: &str| name.is_empty() || name.starts_with('$') || name.contains('\0');
        if path.split('.').any(is_bad) {
            return Err(InvalidSpec(format!(
                "{path:?} is not a field path; write it like deviceId or meta.sensor"
            )));
        }
        let dotted = format!("{path}.");
        if seen.iter().any(|other| other.starts_with(&dotted) || dotted.starts_with(other)) {
            return Err(InvalidSpec(format!(
                "{path:?} repeats or overlaps another device or time field; name distinct fields"
            )));
        }
        seen.push(dotted);
    }
    Ok(())
}
