//! MongoDB's total order on values. The bson crate's own equality is not it.

use std::cmp::Ordering;

use bson::{Bson, Document};

use super::key;
pub use super::key::type_rank;
pub use super::number::{compare_doubles, compare_long_with_double};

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
