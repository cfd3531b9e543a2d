//! Restores what an export's columns do not tell about a document.
//!
//! A column has one type and one place, and its null stands for both a null and a missing field.
//! So a row that differs from its columns has a *shape*: JSON that mirrors the document, with its
//! fields in their order. In place of each value it has one of these:
//!
//! | Shape | The stored value |
//! |---|---|
//! | `null` | Is as its column gives it |
//! | A [`StoredType`] | Has that type |
//! | A number | Is a decimal with that exponent |
//! | An object, an array | Has these shapes within it |
//!
//! With a column `v` of doubles, `{n: null, v: 21}` has the shape `{"n":"null","v":"int"}`.
//!
//! A shape holds no values, and is ignored where it no longer fits. So a file whose values were
//! changed with another tool imports with those changes.

use bson::oid::ObjectId;
use bson::{Bson, Document};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sonde_model::value::Decimal;

/// The column that holds each row's shape. It is null in the rows that need none.
pub const SHAPE_COLUMN: &str = "$sondeShape";

/// The types that an export writes in a column of another type.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum StoredType {
    Null,
    Int,
    Long,
    ObjectId,
}

/// Takes a row's shape out of it, if it has one, and applies that.
pub(super) fn restore(mut row: Document) -> Document {
    let shape = row.remove(SHAPE_COLUMN);
    match shape.and_then(|shape| serde_json::from_str(shape.as_str()?).ok()) {
        Some(shapes) => restore_fields(row, &shapes),
        None => row,
    }
}

fn restore_fields(mut fields: Document, shapes: &Map<String, Value>) -> Document {
    let mut restored = Document::new();
    for (name, shape) in shapes {
        if let Some(value) = fields.remove(name) {
            restored.insert(name, restore_value(value, shape));
        } else if let Ok(StoredType::Null) = StoredType::deserialize(shape) {
            restored.insert(name, Bson::Null);
        }
    }
    restored.extend(fields);
    restored
}

fn restore_value(value: Bson, shape: &Value) -> Bson {
    match (value, shape) {
        (Bson::Document(fields), Value::Object(shapes)) => restore_fields(fields, shapes).into(),
        (Bson::Array(items), Value::Array(shapes)) if items.len() == shapes.len() => {
            items.into_iter().zip(shapes).map(|(item, shape)| restore_value(item, shape)).collect()
        }
        (value, Value::Null) => value,
        (value, _) => retyped(&value, shape).unwrap_or(value),
    }
}

/// The same value in the type that `shape` names, if that type can hold it.
fn retyped(value: &Bson, shape: &Value) -> Option<Bson> {
    if let (Bson::Decimal128(number), Some(exponent)) = (value, shape.as_i64()) {
        let number = Decimal::unpack(number).ok()?;
        let zeros = u32::try_from(exponent.checked_sub(number.exponent.into())?).ok()?;
        let unit = 10u128.checked_pow(zeros).filter(|&it| number.coefficient.is_multiple_of(it))?;
        let sign = if number.negative { "-" } else { "" };
        let text = format!("{sign}{}E{exponent}", number.coefficient / unit);
        return text.parse().ok().map(Bson::Decimal128);
    }
    let whole = || match *value {
        Bson::Int64(number) => Some(number),
        Bson::Double(number) if number.fract() == 0.0 => i64::try_from(number as i128).ok(),
        _ => None,
    };
    match StoredType::deserialize(shape).ok()? {
        StoredType::Null => None,
        StoredType::Int => i32::try_from(whole()?).ok().map(Bson::Int32),
        StoredType::Long => whole().map(Bson::Int64),
        StoredType::ObjectId => ObjectId::parse_str(value.as_str()?).ok().map(Bson::ObjectId),
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    #[test]
    fn a_shape_yields_to_values_that_were_changed() {
        let shape = r#"{"gone":null,"n":"null","v":"int","a":["int"],"id":"objectId"}"#;
        let changed = doc! { "n": 1, "v": 21.5, "a": [1.0, 2.0], "id": "x", "new": true };
        let mut row = changed.clone();
        row.insert(SHAPE_COLUMN, shape);
        assert_eq!(restore(row), changed);
    }
}
