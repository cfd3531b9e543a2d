//! Makes a batch of Arrow's from a pipeline's results, whose fields are named by their positions.

use bson::{Bson, RawBsonRef, RawDocument};
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::SchemaRef;
use sonde_query::ResultRow;

use crate::error::{Error, Result, refuse, state};
use crate::pipeline::Term;
use crate::value::{DAY, Interval, MILLI, Type, Value, Zone};

fn damaged(why: impl ToString) -> Error {
    Error::new(state::INTERNAL_ERROR, why)
}

pub(super) fn batch(
    rows: Vec<ResultRow>,
    terms: &[Term],
    schema: &SchemaRef,
) -> Result<RecordBatch> {
    let count = rows.len();
    let mut columns = vec![vec![Value::Null; count]; terms.len()];
    for (row, found) in rows.into_iter().enumerate() {
        let bytes = match found {
            ResultRow::Encoded(bytes) => bytes,
            ResultRow::Document(document) => document.to_vec().map_err(damaged)?,
        };
        for field in RawDocument::from_bytes(&bytes).map_err(damaged)? {
            let (name, stored) = field.map_err(damaged)?;
            if let Some(at) =
                name.as_str().strip_prefix('c').and_then(|it| it.parse::<usize>().ok())
            {
                columns[at][row] = value(stored, &terms[at], schema.field(at).name())?;
            }
        }
    }
    let mut arrays = Vec::new();
    for ((values, term), field) in columns.iter().zip(terms).zip(schema.fields()) {
        arrays.push(cast(&term.kind.array(values)?, field.data_type())?);
    }
    let options = RecordBatchOptions::new().with_row_count(Some(count));
    Ok(RecordBatch::try_new_with_options(schema.clone(), arrays, &options)?)
}

fn value(stored: RawBsonRef<'_>, term: &Term, name: &str) -> Result<Value> {
    let micros = |date: bson::DateTime| date.timestamp_millis().saturating_mul(MILLI);
    let length =
        |millis: f64| Interval::between((millis * 1e3).round() as i64, 0).map(Value::Interval);
    Ok(match (term.kind, stored) {
        (_, RawBsonRef::Null | RawBsonRef::Undefined) => Value::Null,
        (Type::Double, RawBsonRef::Double(number)) if !number.is_finite() && !term.may_be_nan => {
            return Err(Error::out_of_range("double precision"));
        }
        (Type::Double, RawBsonRef::Double(number)) => Value::Double(number),
        (Type::Double, RawBsonRef::Int32(number)) => Value::Double(number.into()),
        (Type::Double, RawBsonRef::Int64(number)) => Value::Double(number as f64),
        (Type::Double, RawBsonRef::Decimal128(number)) => {
            Type::Double.parse(&number.to_string(), &Zone::default())?
        }
        (Type::Integer, RawBsonRef::Int32(number)) => Value::Integer(number.into()),
        (Type::Integer, RawBsonRef::Int64(number)) => Value::Integer(number),
        // A pipeline's integers become doubles where they overflow.
        (Type::Integer, RawBsonRef::Double(number)) if number.abs() >= 2f64.powi(53) => {
            return Err(Error::out_of_range("bigint"));
        }
        (Type::Integer, RawBsonRef::Double(number)) if number.fract() == 0.0 => {
            Value::Integer(number as i64)
        }
        (Type::Bool, RawBsonRef::Boolean(truth)) => Value::Bool(truth),
        (Type::Text, RawBsonRef::String(text)) => Value::Text(text.into()),
        (Type::Text, other) if term.is_converted => {
            Value::Text(text(other.try_into().map_err(damaged)?))
        }
        (Type::TimestampTz, RawBsonRef::DateTime(date)) => Value::TimestampTz(micros(date)),
        (Type::Timestamp, RawBsonRef::DateTime(date)) => Value::Timestamp(micros(date)),
        (Type::Date, RawBsonRef::DateTime(date)) => {
            Value::Date(micros(date).div_euclid(DAY) as i32)
        }
        (Type::Interval, RawBsonRef::Int32(millis)) => length(millis.into())?,
        (Type::Interval, RawBsonRef::Int64(millis)) => length(millis as f64)?,
        (Type::Interval, RawBsonRef::Double(millis)) => length(millis)?,
        _ => refuse!(
            SERIALIZATION_FAILURE,
            "a value of a new type was written to {name:?} while the statement ran; run it again"
        ),
    })
}

/// A value of a column that has several types. Each but an array casts back to its own type.
fn text(stored: Bson) -> String {
    let value = match stored {
        Bson::Double(number) => Value::Double(number),
        Bson::DateTime(date) => Value::TimestampTz(date.timestamp_millis().saturating_mul(MILLI)),
        Bson::ObjectId(id) => return id.to_hex(),
        Bson::Decimal128(number) => return number.to_string(),
        other => return other.into_relaxed_extjson().to_string(),
    };
    value.to_text(&Zone::default())
}
