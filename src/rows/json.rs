//! Rows as plain JSON, for programs that know nothing of Extended JSON.

use bson::{Bson, Document};
use serde_json::{Map, Value};

use super::{Columns, cell};

/// An object of numbers, strings, booleans and nulls.
pub fn flat_json(document: &Document) -> String {
    let mut columns = Columns::default();
    let values = columns.place(document);
    let mut row = Map::new();
    for (name, value) in columns.names().zip(values.into_iter().flatten()) {
        let mut name = name.to_owned();
        // A document may hold both `"a.b"` and `{a: {b}}`.
        while row.contains_key(&name) {
            name.push('_');
        }
        row.insert(name, scalar(value));
    }
    Value::Object(row).to_string()
}

fn scalar(value: &Bson) -> Value {
    match *value {
        Bson::Null | Bson::Undefined => Value::Null,
        Bson::Boolean(truth) => truth.into(),
        Bson::Int32(number) => number.into(),
        Bson::Int64(number) => number.into(),
        Bson::Double(number) if number.is_finite() => number.into(),
        _ => cell::text(value, false).into(),
    }
}
