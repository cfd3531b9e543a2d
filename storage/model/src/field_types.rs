//! The paths and types that a collection has had, from which SQL knows its columns with no scan.
//!
//! ```text
//! {t: 25, tags: {site: "a"}}     t: INTEGER, tags.site: TEXT
//! {t: 24.6, tags: null}          t: INTEGER | DOUBLE, tags.site: TEXT, tags: NULL
//! ```
//!
//! The set only grows: deleting the last value of a type does not remove that type.

use std::collections::BTreeMap;
use std::ops::BitOr;

use bson::{Bson, Document};
use serde::{Deserialize, Serialize};

use crate::batch::{Batch, Column, Kind, MAX_FIELDS, Path, cell_to_f64};
use crate::value::{self, key};

/// The paths that are kept take at most this much, which a shard saves with every flush.
const MAX_BYTES: usize = 1 << 20;

/// A set of types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Types(i32);

impl Types {
    /// Enough for a time in milliseconds, and few enough for sums and products to fit a double.
    pub const INTEGER_BITS: u32 = 42;

    pub const NULL: Self = Self(1);
    pub const BOOL: Self = Self(1 << 1);
    pub const INTEGER: Self = Self(1 << 2);
    /// An integer of more than [`Self::INTEGER_BITS`].
    pub const LARGE_INTEGER: Self = Self(1 << 3);
    pub const DOUBLE: Self = Self(1 << 4);
    /// NaN or an infinity.
    pub const NOT_FINITE: Self = Self(1 << 5);
    pub const DECIMAL: Self = Self(1 << 6);
    pub const DATE: Self = Self(1 << 7);
    pub const TEXT: Self = Self(1 << 8);
    pub const ARRAY: Self = Self(1 << 9);
    /// One with fields is known by those.
    pub const EMPTY_DOCUMENT: Self = Self(1 << 10);
    /// Any rarer type, such as an ObjectId.
    pub const OTHER: Self = Self(1 << 11);

    pub fn has_any(self, others: Self) -> bool {
        self.0 & others.0 != 0
    }

    pub fn is_within(self, others: Self) -> bool {
        self.0 & !others.0 == 0
    }

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub fn of(value: &Bson) -> Self {
        match *value {
            Bson::Null => Self::NULL,
            Bson::Boolean(_) => Self::BOOL,
            Bson::Int64(number) if is_large(number) => Self::LARGE_INTEGER,
            Bson::Int32(_) | Bson::Int64(_) => Self::INTEGER,
            Bson::Double(number) if number.is_finite() => Self::DOUBLE,
            Bson::Double(_) => Self::NOT_FINITE,
            Bson::Decimal128(_) => Self::DECIMAL,
            Bson::DateTime(_) => Self::DATE,
            Bson::String(_) => Self::TEXT,
            Bson::Array(_) => Self::ARRAY,
            Bson::Document(_) => Self::EMPTY_DOCUMENT,
            _ => Self::OTHER,
        }
    }

    /// Of a column of a batch or of summaries, given its cells or the extremes among them.
    fn of_cells<'a>(kind: Kind, cells: &[i64], values: impl Iterator<Item = &'a [u8]>) -> Self {
        // Without an early exit, these loops are vectorised.
        let has = |is_it: fn(i64) -> bool| cells.iter().fold(false, |any, &cell| any | is_it(cell));
        match kind {
            Kind::Double if has(|cell| !cell_to_f64(cell).is_finite()) => Self::NOT_FINITE,
            Kind::Double => Self::DOUBLE,
            Kind::Int64 if has(is_large) => Self::LARGE_INTEGER,
            Kind::Int32 | Kind::Int64 => Self::INTEGER,
            Kind::Bool => Self::BOOL,
            Kind::Date | Kind::Time => Self::DATE,
            Kind::Null => Self::NULL,
            Kind::String => Self::TEXT,
            Kind::Other => values.map(Self::of_encoded).fold(Self::default(), Self::bitor),
            Kind::Device(_) | Kind::ReplacedScalar | Kind::Missing | Kind::Mark(_) => {
                Self::default()
            }
        }
    }

    /// Of what [`value::to_bytes`] made.
    fn of_encoded(bytes: &[u8]) -> Self {
        // The type follows the four bytes of a document's length.
        match bytes.get(4).copied().and_then(bson::spec::ElementType::from) {
            Some(bson::spec::ElementType::Array) => Self::ARRAY,
            Some(bson::spec::ElementType::ObjectId) => Self::OTHER,
            _ => value::from_bytes(bytes).as_ref().map_or(Self::OTHER, Self::of),
        }
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

fn is_large(number: i64) -> bool {
    number.unsigned_abs() >= 1 << Types::INTEGER_BITS
}

/// Each path's types, in the order in which the paths were first seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct FieldTypes {
    fields: Vec<(Path, Types)>,
    positions: BTreeMap<Path, usize>,
    bytes: usize,
    is_truncated: bool,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    fields: Vec<(Path, Types)>,
    is_truncated: bool,
}

impl From<Stored> for FieldTypes {
    fn from(Stored { fields, is_truncated }: Stored) -> Self {
        let mut all = Self { is_truncated, ..Self::default() };
        fields.iter().for_each(|(path, types)| all.add(path, *types));
        all
    }
}

impl From<FieldTypes> for Stored {
    fn from(FieldTypes { fields, is_truncated, .. }: FieldTypes) -> Self {
        Self { fields, is_truncated }
    }
}

impl FieldTypes {
    pub fn iter(&self) -> impl Iterator<Item = &(Path, Types)> {
        self.fields.iter()
    }

    /// Whether some paths were left out, because there are too many.
    pub fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    pub fn add(&mut self, path: &Path, types: Types) {
        if let Some(&at) = self.positions.get(path) {
            self.fields[at].1 = self.fields[at].1 | types;
        } else if self.fields.len() >= MAX_FIELDS || self.bytes >= MAX_BYTES {
            self.is_truncated = true;
        } else if types != Types::default() {
            self.bytes += path.joined().len();
            self.positions.insert(path.clone(), self.fields.len());
            self.fields.push((path.clone(), types));
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        other.iter().for_each(|(path, types)| self.add(path, *types));
        self.is_truncated |= other.is_truncated;
    }

    pub fn add_document(&mut self, document: &Document) {
        document.iter().for_each(|(name, value)| self.add_value(name, value));
    }

    /// `joined` is as in [`Path::joined`].
    pub fn add_value(&mut self, joined: &str, value: &Bson) {
        match value {
            Bson::Document(fields) if !fields.is_empty() => {
                for (name, inner) in fields {
                    self.add_value(&format!("{joined}\0{name}"), inner);
                }
            }
            _ => self.add(&Path::from_joined(joined), Types::of(value)),
        }
    }

    /// `is_new` is asked about each device that would have to be decoded, and may spare that.
    pub fn add_batch(&mut self, batch: &Batch, mut is_new: impl FnMut(&[u8]) -> bool) {
        let mut device_fields = Vec::new();
        for Column { field, cells, dictionary, .. } in &batch.columns {
            if let Kind::Device(index) = field.kind {
                device_fields.push((&field.path, usize::from(index)));
            } else if !cells.is_empty() || field.kind == Kind::Time {
                self.add(&field.path, Types::of_cells(field.kind, cells, dictionary.iter()));
            }
        }
        if let [(path, 0)] = device_fields[..]
            && batch.devices.iter().all(key::starts_with_text)
        {
            return self.add(path, Types::TEXT);
        }
        for device in batch.devices.iter().filter(|device| is_new(device)) {
            let values = key::values(device).unwrap_or_default();
            for &(path, index) in &device_fields {
                values.get(index).into_iter().for_each(|it| self.add_value(path.joined(), it));
            }
        }
    }

    /// For readings of which only summaries are left. Those do not name the device fields.
    pub fn add_summaries(&mut self, summaries: &crate::Summaries) {
        for column in &summaries.columns {
            let extremes = [&column.min[..], &column.max[..]].concat();
            let types = Types::of_cells(column.field.kind, &extremes, column.dictionary.iter());
            // Values that vary are not kept.
            let is_unknown = column.field.kind == Kind::Other && types == Types::default();
            self.add(&column.field.path, if is_unknown { Types::OTHER } else { types });
        }
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    #[test]
    fn paths_keep_their_order_and_gather_types_through_a_restart() {
        let mut fields = FieldTypes::default();
        fields.add_document(&doc! { "t": 25, "tags": { "site": "a" } });
        fields.add_document(&doc! { "tags": null, "t": f64::NAN, "n": 1i64 << 60 });
        let saved = bson::serialize_to_vec(&fields).unwrap();
        let restored: FieldTypes = bson::deserialize_from_slice(&saved).unwrap();
        assert_eq!(
            Vec::from_iter(restored.iter().map(|(path, types)| (path.to_string(), *types))),
            [
                ("t".into(), Types::INTEGER | Types::NOT_FINITE),
                ("tags.site".into(), Types::TEXT),
                ("tags".into(), Types::NULL),
                ("n".into(), Types::LARGE_INTEGER),
            ]
        );
    }

    #[test]
    fn endless_names_are_cut_off_and_reported() {
        let mut fields = FieldTypes::default();
        (0..=MAX_FIELDS).for_each(|name| fields.add_value(&name.to_string(), &Bson::Null));
        assert_eq!((fields.iter().count(), fields.is_truncated()), (MAX_FIELDS, true));
    }
}
