//! What an export's columns do not tell about a document: the order of its fields, its nulls, and
//! the types of its numbers. `sonde_ingest`'s `import/input/parquet/shape.rs` defines the notation.

use bson::{Bson, Document};
use serde_json::{Value, json};
use sonde_ingest::StoredType;
use sonde_model::value::Decimal;

use super::column::{Column, Fields};

/// `None` if the columns alone give the document back.
pub(super) fn of_row(document: &Document, fields: &Fields) -> Option<String> {
    of_document(document, fields).map(|shape| shape.to_string())
}

fn of_document(document: &Document, fields: &Fields) -> Option<Value> {
    let mut places = Vec::with_capacity(document.len());
    let mut shapes = Vec::with_capacity(document.len());
    for (name, value) in document {
        let (place, column) = fields.get(name)?;
        places.push(place);
        shapes.push(match value {
            Bson::Null => Some(json!(StoredType::Null)),
            _ => of_value(value, column),
        });
    }
    let is_needed = !places.is_sorted() || shapes.iter().any(Option::is_some);
    is_needed.then(|| document.keys().zip(shapes).collect())
}

fn of_value(value: &Bson, column: &Column) -> Option<Value> {
    match (value, column) {
        (Bson::Document(document), Column::Struct(fields)) => of_document(document, fields),
        (Bson::Array(items), Column::List(column)) => {
            let shapes = Vec::from_iter(items.iter().map(|item| of_value(item, column)));
            shapes.iter().any(Option::is_some).then(|| shapes.into())
        }
        (Bson::Int32(_), Column::Int64 { .. } | Column::Double) => Some(json!(StoredType::Int)),
        (Bson::Int64(_), Column::Double) => Some(json!(StoredType::Long)),
        (Bson::ObjectId(_), Column::ObjectId) => Some(json!(StoredType::ObjectId)),
        (Bson::Decimal128(number), Column::Decimal { scale, .. }) => {
            let exponent = Decimal::unpack(number).ok()?.exponent;
            (exponent != -scale).then(|| exponent.into())
        }
        _ => None,
    }
}
