//! MongoDB's total order on values. The bson crate's own equality is not it.

use std::cmp::Ordering;

use bson::{Bson, Document};

use crate::key;

/// A value's place among the types. Numbers share one, as do strings and symbols.
#[inline]
pub fn type_rank(value: &Bson) -> u8 {
    match value {
        Bson::MinKey => 10,
        Bson::Undefined => 15,
        Bson::Null => 20,
        Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_) | Bson::Decimal128(_) => 30,
        Bson::String(_) | Bson::Symbol(_) => 40,
        Bson::Document(_) => 50,
        Bson::Array(_) => 60,
        Bson::Binary(_) => 70,
        Bson::ObjectId(_) => 80,
        Bson::Boolean(_) => 90,
        Bson::DateTime(_) => 100,
        Bson::Timestamp(_) => 110,
        Bson::RegularExpression(_) => 120,
        Bson::DbPointer(_) => 130,
        Bson::JavaScriptCode(_) => 140,
        Bson::JavaScriptCodeWithScope(_) => 150,
        Bson::MaxKey => 240,
    }
}

/// Orders any two values; `512` equals `512.0`, and NaN is the least number.
pub fn compare(a: &Bson, b: &Bson) -> Ordering {
    match (a, b) {
        (Bson::Double(a), Bson::Double(b)) => compare_doubles(*a, *b),
        (Bson::Int32(a), Bson::Int32(b)) => a.cmp(b),
        (Bson::Int64(a), Bson::Int64(b)) => a.cmp(b),
        (Bson::Int32(a), Bson::Int64(b)) => i64::from(*a).cmp(b),
        (Bson::Int64(a), Bson::Int32(b)) => a.cmp(&i64::from(*b)),
        (Bson::Int32(a), Bson::Double(b)) => compare_doubles(f64::from(*a), *b),
        (Bson::Double(a), Bson::Int32(b)) => compare_doubles(*a, f64::from(*b)),
        (Bson::Int64(a), Bson::Double(b)) => compare_long_with_double(*a, *b),
        (Bson::Double(a), Bson::Int64(b)) => compare_long_with_double(*b, *a).reverse(),
        (Bson::String(a), Bson::String(b)) => a.cmp(b),
        (Bson::DateTime(a), Bson::DateTime(b)) => a.cmp(b),
        (Bson::Boolean(a), Bson::Boolean(b)) => a.cmp(b),
        (Bson::Null, Bson::Null) => Ordering::Equal,
        (Bson::Document(a), Bson::Document(b)) => compare_documents(a, b),
        (Bson::Array(a), Bson::Array(b)) => {
            let differing = a.iter().zip(b).map(|(a, b)| compare(a, b)).find(|o| o.is_ne());
            differing.unwrap_or_else(|| a.len().cmp(&b.len()))
        }
        _ => type_rank(a).cmp(&type_rank(b)).then_with(|| key::of(a).cmp(&key::of(b))),
    }
}

/// Orders documents field by field: by type, then name, then value.
pub fn compare_documents(a: &Document, b: &Document) -> Ordering {
    let mut fields = a.iter().zip(b).map(|((a_name, a), (b_name, b))| {
        let by_type = type_rank(a).cmp(&type_rank(b));
        by_type.then_with(|| a_name.cmp(b_name)).then_with(|| compare(a, b))
    });
    fields.find(|order| order.is_ne()).unwrap_or_else(|| a.len().cmp(&b.len()))
}

#[inline]
pub fn compare_doubles(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan()))
}

/// Exact, although a double cannot hold every long.
#[inline]
pub fn compare_long_with_double(a: i64, b: f64) -> Ordering {
    compare_doubles(a as f64, b).then_with(|| i128::from(a).cmp(&(b as i128)))
}
