//! The fast path for BSON, from a document's bytes to a row, with no allocation once its names are
//! known.
//!
//! Each document, nested or not, is read in two steps. The first finds its fields among the names
//! seen before, in whatever order they come. The second writes them to the row in the order in
//! which they are stored: sorted within a device, and at the top level of a collection that sorts
//! its fields. So `{m: {b: 1, a: 2}}` and `{m: {a: 2, b: 1}}` get one device key and one shape.

use bson::Bson;
use sonde_model::value::raw::{Elements, Encoded, Value};
use sonde_model::{MAX_FIELDS, Path, key};

use super::Envelope;
use super::limits::MAX_READING_BYTES;
use super::name_tree::{Level, Name};
use super::row::{Role, RowWriter, Slot};
use super::scalar::Scalar;

/// The limit for documents, and again for an array in the deepest of them. The general route
/// decides on readings that are nearer to MongoDB's limit.
const MAX_DEPTH: usize = 16;

/// It is valid for one batch only.
#[derive(Default)]
pub(super) struct BsonReader {
    top: Level,
    /// Room for the dictionary entry of an array or of a rarer type.
    entry: Vec<u8>,
}

impl BsonReader {
    /// Adds a document as a reading, unless it is unusual.
    pub(super) fn decode(
        &mut self,
        bytes: &[u8],
        row: &mut RowWriter,
        envelope: &Envelope<'_>,
    ) -> Option<()> {
        if bytes.len() > MAX_READING_BYTES / 2 {
            return None;
        }
        row.begin();
        // An envelope's key stands in for a device that is null or missing.
        let may_lack_device = row.spec.is_device_optional && envelope.key.is_none();
        let mut walker =
            Walker { row, entry: &mut self.entry, names_left: MAX_FIELDS, may_lack_device };
        walker.document(Elements::of(bytes)?, &mut self.top, Place::default())?;
        if may_lack_device {
            row.put_missing_devices()?;
        }
        row.commit(envelope)
    }
}

/// Where a document lies in its reading.
#[derive(Clone, Copy, Default)]
struct Place<'p> {
    path: Option<&'p Path>,
    depth: usize,
    /// The index of the device field that it is, or lies within.
    device: Option<u8>,
}

struct Walker<'a> {
    row: &'a mut RowWriter,
    entry: &'a mut Vec<u8>,
    /// A reading that is too wide must not leave a column for each of its names.
    names_left: usize,
    may_lack_device: bool,
}

impl Walker<'_> {
    fn document(
        &mut self,
        document: Elements<'_>,
        level: &mut Level,
        place: Place<'_>,
    ) -> Option<()> {
        let spec = &self.row.spec;
        let count = level.read(document, place.path, spec)?;
        self.names_left = self.names_left.checked_sub(count)?;
        if place.depth == 0 && spec.sorts_fields {
            level.sort(|name| spec.field_order(name));
        } else if place.device.is_some() && !spec.keeps_key_order {
            level.sort(|name| (0, name));
        }
        for index in 0..count {
            let (name, encoded) = level.field(index, document);
            let value = encoded.value()?;
            if let Some(device) = place.device {
                key::append_raw(Some(name.text.as_bytes()), value, self.row.device_key(device))?;
            }
            match (value, name.slot.role) {
                (Value::Document(inner), _) => self.nested(inner, encoded, name, place)?,
                (_, Role::Value) => self.value(value, encoded, &mut name.slot)?,
                (_, Role::Device(device)) => self.device(value, encoded, &mut name.slot, device)?,
                _ => self.row.put(&mut name.slot, scalar(value)?)?,
            }
        }
        Some(())
    }

    /// Writes a field of the document at `above`, whose value is itself a document.
    fn nested(
        &mut self,
        document: Elements<'_>,
        encoded: Encoded<'_>,
        name: &mut Name,
        above: Place<'_>,
    ) -> Option<()> {
        let device = match name.slot.role {
            Role::Value if above.depth < MAX_DEPTH => above.device,
            Role::Device(device) => {
                key::append_raw(None, Value::Document(document), self.row.device_key(device))?;
                Some(device)
            }
            _ => return None,
        };
        if document.is_empty() {
            self.other(encoded, &mut name.slot)?;
        } else {
            let place = Place { path: Some(name.slot.path()), depth: above.depth + 1, device };
            self.document(document, name.children.get_or_insert_default(), place)?;
        }
        if let Some(device) = device {
            key::end_document(self.row.device_key(device));
        }
        Some(())
    }

    #[inline(always)]
    fn value(&mut self, value: Value<'_>, encoded: Encoded<'_>, slot: &mut Slot) -> Option<()> {
        let Some(scalar) = scalar(value) else { return self.other(encoded, slot) };
        self.row.put_value(slot, scalar);
        Some(())
    }

    fn other(&mut self, encoded: Encoded<'_>, slot: &mut Slot) -> Option<()> {
        encoded.to_bytes(MAX_DEPTH, self.entry)?;
        self.row.put_other(slot, self.entry);
        Some(())
    }

    /// Writes a device field that is no document. A number that its key would give back as another
    /// type, such as `512.0`, is also written as a value.
    fn device(
        &mut self,
        value: Value<'_>,
        encoded: Encoded<'_>,
        slot: &mut Slot,
        index: u8,
    ) -> Option<()> {
        let key = self.row.device_key(index);
        key::append_raw(None, value, key)?;
        let is_exact_in_key = match value {
            Value::Array(_) => return None,
            Value::Null if !self.may_lack_device => return None,
            Value::Double(number) if number.is_nan() => return None,
            Value::Double(_) => matches!(key::value_at(key, 0), Some(Bson::Double(_))),
            Value::Int64(number) => i32::try_from(number).is_err(),
            _ => true,
        };
        if !is_exact_in_key {
            return self.value(value, encoded, slot);
        }
        self.row.put_device_field(slot, index);
        Some(())
    }
}

#[inline(always)]
fn scalar(value: Value<'_>) -> Option<Scalar<'_>> {
    Some(match value {
        Value::Double(number) => Scalar::Double(number),
        Value::Int32(number) => Scalar::Int32(number),
        Value::Int64(number) => Scalar::Int64(number),
        Value::Bool(flag) => Scalar::Bool(flag),
        Value::Date(millis) => Scalar::Date(millis),
        Value::Null => Scalar::Null,
        Value::String(text) => Scalar::Text(text),
        _ => return None,
    })
}
