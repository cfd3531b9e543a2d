//! How a readings collection identifies and places its readings.

use std::borrow::Cow;
use std::str::FromStr;

use bson::{Bson, Document};
use serde::{Deserialize, Serialize};

use super::{InvalidSpec, Retention};
use crate::keyspace::{DeviceSet, KeyRange, ShardKey};
use crate::time::{Hour, Precision, TimeRange};
use crate::value::order::compare_documents;
use crate::value::{self, key};

const MAX_DEVICE_FIELDS: usize = 16;

/// What becomes of readings that have the same device and time, but other values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnConflict {
    /// All are kept, so the collection is a set.
    #[default]
    Keep,
    /// They become one reading, in which the later write wins, field by field.
    Merge,
}

impl OnConflict {
    /// The rule of a collection whose record states none.
    pub fn of_format_2() -> Self {
        Self::Merge
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Keep => "keep",
            Self::Merge => "merge",
        }
    }
}

impl FromStr for OnConflict {
    type Err = InvalidSpec;

    fn from_str(name: &str) -> Result<Self, InvalidSpec> {
        let known = [Self::Keep, Self::Merge].into_iter().find(|rule| rule.name() == name);
        known.ok_or_else(|| InvalidSpec(format!("{name:?} is no conflict rule; use keep or merge")))
    }
}

/// How a readings collection identifies, places and keeps its readings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadingsSpec {
    /// Dotted paths. The device is the tuple of their values. With none, all readings are of
    /// one device, which is null.
    pub device_fields: Vec<String>,
    pub time_field: String,
    pub shard_key: ShardKey,
    pub precision: Precision,
    #[serde(default)]
    pub retention: Retention,
    #[serde(default = "OnConflict::of_format_2")]
    pub on_conflict: OnConflict,
    /// Whether a top-level device field may be null or missing, as MongoDB's `metaField` may.
    #[serde(default)]
    pub is_device_optional: bool,
    /// Whether a device that is a document is stored with its keys as they were sent. Only
    /// collections of format 2 do that: sorting would separate a device's new readings from its old.
    #[serde(default = "is_format_2")]
    pub keeps_key_order: bool,
    /// Whether a reading's top-level fields are put in [`Self::field_order`] as it arrives. A sender
    /// that builds readings from hash maps would otherwise give each one a shape of its own.
    #[serde(default)]
    pub sorts_fields: bool,
}

fn is_format_2() -> bool {
    true
}

impl Default for ReadingsSpec {
    fn default() -> Self {
        Self {
            device_fields: vec!["deviceId".into()],
            time_field: "timestamp".into(),
            shard_key: ShardKey::DeviceAndTime,
            precision: Precision::default(),
            retention: Retention::default(),
            on_conflict: OnConflict::default(),
            is_device_optional: false,
            keeps_key_order: false,
            sorts_fields: false,
        }
    }
}

impl ReadingsSpec {
    /// The device's fields, and then the time.
    pub fn identity(&self) -> impl Iterator<Item = &String> {
        self.device_fields.iter().chain([&self.time_field])
    }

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
        if device_fields.len() > MAX_DEVICE_FIELDS {
            let message = format!("a collection has at most {MAX_DEVICE_FIELDS} device fields");
            return Err(InvalidSpec(message));
        }
        check_paths(device_fields.iter().chain([&time_field]))?;
        let shard_key = match shard_key {
            Some(key) => parse_shard_key(key, &device_fields, &time_field)?,
            None => default.shard_key,
        };
        Ok(Self { device_fields, time_field, shard_key, precision, ..Self::default() })
    }

    /// As [`Self::new`], but readings may lack the device fields, and there may be none.
    pub fn with_optional_device(
        device_fields: Vec<String>,
        time_field: Option<String>,
        shard_key: Option<&Document>,
        precision: Precision,
    ) -> Result<Self, InvalidSpec> {
        let usual = Self { precision, is_device_optional: true, ..Self::default() };
        if !device_fields.is_empty() {
            let spec = Self::new(device_fields, time_field, shard_key, precision)?;
            return Ok(Self { is_device_optional: true, ..spec });
        }
        let time_field = time_field.unwrap_or(usual.time_field);
        check_paths([&time_field].into_iter())?;
        let by_time = [ShardKey::Time, ShardKey::HashedTime];
        let is_asked = |known: &ShardKey| {
            shard_key.is_none_or(|key| {
                compare_documents(&known.to_document(&[], &time_field), key).is_eq()
            })
        };
        let shard_key = by_time.into_iter().find(is_asked).ok_or_else(|| {
            InvalidSpec(format!(
                "a collection with no device field is sharded by its time; use {{{time_field:?}: 1}} \
                 or {{{time_field:?}: \"hashed\"}}"
            ))
        })?;
        Ok(Self { device_fields, time_field, shard_key, ..usual })
    }

    /// A reading as it is stored: the keys of a device that is a document are sorted.
    pub fn with_sorted_device<'d>(&self, reading: &'d Document) -> Cow<'d, Document> {
        let mut reading = Cow::Borrowed(reading);
        for field in self.device_fields.iter().filter(|_| !self.keeps_key_order) {
            if value::at(&reading, field).is_some_and(|device| !value::has_sorted_keys(device)) {
                value::at_mut(reading.to_mut(), field).into_iter().for_each(value::sort_keys);
            }
        }
        reading
    }

    /// The sort key of a top-level field: the time is first, then the device, then the rest by name.
    pub fn field_order<'n>(&self, name: &'n str) -> (usize, &'n str) {
        let mut leading = [&self.time_field].into_iter().chain(&self.device_fields);
        let place = leading.position(|path| path.split('.').next() == Some(name));
        (place.unwrap_or(usize::MAX), name)
    }

    /// The concatenated keys of a stored reading's device fields. A missing one is null.
    pub fn device_tuple(&self, reading: &Document) -> Vec<u8> {
        let mut tuple = Vec::new();
        for field in &self.device_fields {
            key::append(value::at(reading, field).unwrap_or(&Bson::Null), &mut tuple);
        }
        if tuple.is_empty() { key::of(&Bson::Null) } else { tuple }
    }

    /// The shard key as MongoDB spells it.
    pub fn shard_key_document(&self) -> Document {
        self.shard_key.to_document(&self.device_fields, &self.time_field)
    }

    /// The keys of the devices whose leading fields equal `leading`.
    pub fn devices_with(&self, leading: &[Bson]) -> KeyRange {
        if leading.is_empty() || self.is_unordered(leading.len()) {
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

    /// Sorted, disjoint ranges of the key space that hold every reading of `devices` within `time`.
    pub fn ranges(&self, devices: &DeviceSet, time: TimeRange) -> Vec<KeyRange> {
        /// Beyond this many device-hours, naming each costs more than asking every shard.
        const MAX_POINTS: usize = 10_000;
        let key = self.shard_key;
        let (first, last) = time.hours();
        let is_one_device = |range: &KeyRange| range.is_one_device(self.device_fields.len().max(1));
        let at = |device: &KeyRange, hour| KeyRange::with_prefix(key.point(&device.min.0, hour).0);
        let devices = devices.ranges();
        let hours = (first.0..=last.0).map(Hour);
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

fn parse_shard_key(
    key: &Document,
    devices: &[String],
    time: &str,
) -> Result<ShardKey, InvalidSpec> {
    let spell = |known: ShardKey| known.to_document(devices, time);
    let is_key = |spelled: Document| compare_documents(&spelled, key).is_eq();
    // The time key may also be spelled with the device that it implies.
    let time_in_full = spell(ShardKey::Time).into_iter().chain(spell(ShardKey::Device)).collect();
    let known = ShardKey::ALL.into_iter().find(|&known| is_key(spell(known)));
    known.or(is_key(time_in_full).then_some(ShardKey::Time)).ok_or_else(|| {
        InvalidSpec(format!(
            "the shard key {key} is not supported with time field {time:?}; use one of {}",
            ShardKey::ALL.map(|known| spell(known).to_string()).join(", ")
        ))
    })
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
