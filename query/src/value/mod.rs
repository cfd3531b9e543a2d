//! BSON values as the query language sees them, with no knowledge of expressions or stages.
//!
//! A [`Value`] may be *missing*, which is not null: `"$a"` is missing for `{}` and null for
//! `{a: null}`. Values that are equal may differ in *representation*, as `25` and `25.0` do. Where
//! one must stand for both, [`compare_representations`] picks the same whatever their order.

mod argument;
mod bson_writer;
pub mod calendar;
pub mod civil;
pub mod decimal;
mod number;
mod path;
mod pattern;
mod pcre;
mod scalar;
mod sort_key;
mod statistics;

use std::cmp::Ordering;

use bson::{Bson, DateTime, Document};
use sonde_model::{MILLI_NANOS, order};

pub use argument::{Argument, Options, Signature};
pub use bson_writer::BsonWriter;
pub use number::{Number, natural, whole};
pub use path::{FieldPath, FieldSet, Reached, is_operator};
pub use pattern::Pattern;
pub use scalar::Scalar;
pub use sort_key::{SortKey, invert};
pub use statistics::{Moments, Percentiles, Subtotal, Total};

/// `None` is a missing field, which is not null.
pub type Value = Option<Bson>;

/// MongoDB's names for the types, and their numbers.
const TYPES: [(&str, u8); 21] = [
    ("double", 1),
    ("string", 2),
    ("object", 3),
    ("array", 4),
    ("binData", 5),
    ("undefined", 6),
    ("objectId", 7),
    ("bool", 8),
    ("date", 9),
    ("null", 10),
    ("regex", 11),
    ("dbPointer", 12),
    ("javascript", 13),
    ("symbol", 14),
    ("javascriptWithScope", 15),
    ("int", 16),
    ("timestamp", 17),
    ("long", 18),
    ("decimal", 19),
    ("maxKey", 127),
    ("minKey", 255),
];

pub fn type_name(value: &Bson) -> &'static str {
    let number = value.element_type() as u8;
    TYPES.iter().find(|known| known.1 == number).map_or("unknown", |known| known.0)
}

/// The name and number of the type that a name or a number stands for.
pub fn find_type(given: &Bson) -> Option<(&'static str, u8)> {
    let is_named = |(name, number): &(&str, u8)| {
        given.as_str() == Some(name) || whole(given) == Some((*number as i8).into())
    };
    TYPES.into_iter().find(is_named)
}

/// An array's elements. Any other value counts as an array of one.
pub fn elements_or_self(value: &Bson) -> &[Bson] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// A reading's time as a pipeline sees it: floored to the millisecond.
#[inline]
pub fn date(nanos: i64) -> DateTime {
    DateTime::from_millis(millis(nanos))
}

#[inline]
pub fn millis(nanos: i64) -> i64 {
    nanos.div_euclid(MILLI_NANOS)
}

/// The value, unless it is missing, null or undefined.
pub fn present(value: Option<&Bson>) -> Option<&Bson> {
    value.filter(|value| !matches!(value, Bson::Null | Bson::Undefined))
}

pub fn is_true(value: Option<&Bson>) -> bool {
    present(value).is_some_and(|value| match value {
        Bson::Boolean(flag) => *flag,
        _ => order::compare(value, &Bson::Int32(0)).is_ne(),
    })
}

/// Orders values that MongoDB holds equal, the narrowest types first.
pub fn compare_representations(a: &Bson, b: &Bson) -> Ordering {
    fn first<'a>(pairs: impl Iterator<Item = (&'a Bson, &'a Bson)>) -> Ordering {
        let mut orders = pairs.map(|(a, b)| compare_representations(a, b));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }
    let width = |value: &Bson| match value {
        Bson::Int32(_) | Bson::String(_) => 0,
        Bson::Int64(_) => 1,
        Bson::Double(_) => 2,
        _ => 3,
    };
    match (a, b) {
        (Bson::Document(a), Bson::Document(b)) => first(a.values().zip(b.values())),
        (Bson::Array(a), Bson::Array(b)) => first(a.iter().zip(b)),
        (Bson::Double(a), Bson::Double(b)) => a.is_sign_negative().cmp(&b.is_sign_negative()),
        (Bson::Decimal128(a), Bson::Decimal128(b)) => a.bytes().cmp(&b.bytes()),
        _ => width(a).cmp(&width(b)),
    }
}

/// Roughly the memory that a value takes.
pub fn footprint(value: &Bson) -> usize {
    size_of::<Bson>()
        + match value {
            Bson::String(text) | Bson::Symbol(text) | Bson::JavaScriptCode(text) => text.len(),
            Bson::Binary(binary) => binary.bytes.len(),
            Bson::Array(items) => items.iter().map(footprint).sum(),
            Bson::Document(document) => document_footprint(document),
            _ => 0,
        }
}

pub fn document_footprint(document: &Document) -> usize {
    use sonde_model::value::parsed_bytes::FIELD;
    document.iter().map(|(name, value)| FIELD + name.len() + footprint(value)).sum()
}
