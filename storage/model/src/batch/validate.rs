//! Checks a batch that another process built, before it reaches a log.

use std::hash::Hash;

use bson::Bson;
use foldhash::HashSet;

use super::{Batch, FieldId, Kind, MAX_FIELDS, Path};
use crate::collection::ReadingsSpec;
use crate::time::{MAX_TIME, MIN_TIME};
use crate::value::{self, key};

/// Why readings cannot be stored.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct MalformedBatch(pub(super) String);

impl From<value::InvalidBson> for MalformedBatch {
    fn from(error: value::InvalidBson) -> Self {
        Self(error.to_string())
    }
}

fn ensure(holds: bool, problem: &str) -> Result<(), MalformedBatch> {
    if holds { Ok(()) } else { Err(MalformedBatch(format!("the batch has {problem}"))) }
}

fn is_distinct(items: impl ExactSizeIterator<Item: Hash + Eq>) -> bool {
    items.len() == items.collect::<HashSet<_>>().len()
}

impl Batch {
    /// Checks the values against a collection. Decoding has checked the structure.
    pub fn validate(&self, spec: &ReadingsSpec) -> Result<(), MalformedBatch> {
        let fits = |&t: &i64| (MIN_TIME..=MAX_TIME).contains(&t) && spec.precision.floor(t) == t;
        ensure(self.time.iter().all(fits), "a time that does not fit the collection")?;
        let is_device = |device: &[u8]| is_device_key(device, spec);
        ensure(self.devices.iter().all(is_device), "a device that does not fit the collection")?;
        let fields = self.columns.iter().map(|column| &column.field);
        let is_sound = is_distinct(fields) && self.shapes.iter().all(|s| is_distinct(s.iter()));
        ensure(is_sound, "a field twice")?;
        let is_long = |&id: &FieldId| self.columns[id as usize].field.path.is_too_long();
        let width =
            |shape: &[FieldId]| shape.iter().filter(|&&id| !self.field(id).kind.is_mark()).count();
        let fits = |shape: &Vec<FieldId>| width(shape) <= MAX_FIELDS && !shape.iter().any(is_long);
        ensure(self.shapes.iter().all(fits), "a reading with too many fields, or too long a name")?;
        for column in &self.columns {
            let named = |name: &String| Path::dotted(name) == column.field.path;
            let mut entries = column.dictionary.iter();
            let is_sound = match column.field.kind {
                Kind::Time => named(&spec.time_field),
                Kind::Device(index) => spec.device_fields.get(index as usize).is_some_and(named),
                Kind::Missing => spec.is_device_optional && spec.device_fields.iter().any(named),
                Kind::Int32 => column.cells.iter().all(|&cell| i32::try_from(cell).is_ok()),
                Kind::String => entries.all(|text| str::from_utf8(text).is_ok()),
                Kind::Other => entries.all(|bytes| value::check(bytes).is_ok()),
                _ => true,
            };
            let is_shallow = column.field.path.names().count() <= value::MAX_DEPTH;
            let is_valid = is_sound && is_shallow && is_distinct(column.dictionary.iter());
            ensure(is_valid, "a field that does not fit the collection")?;
        }
        Ok(())
    }
}

fn is_device_key(device: &[u8], spec: &ReadingsSpec) -> bool {
    let is_hashed = spec.shard_key.is_hashed();
    if !is_hashed && spec.device_fields.len() == 1 && key::is_plain_string(device) {
        return true;
    }
    if spec.device_fields.is_empty() {
        return device == spec.shard_key.device_key(&key::of(&Bson::Null));
    }
    key::values(device).is_some_and(|values| {
        values.len() == spec.device_fields.len()
            && (spec.keeps_key_order || values.iter().all(value::has_sorted_keys))
            && spec.devices_with(&values).min.as_bytes() == device
    })
}
