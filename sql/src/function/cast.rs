//! The casts that Arrow makes otherwise than PostgreSQL: it truncates doubles, has other spellings,
//! and knows nothing of the session's zone.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DataFusionError;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::{Clock, each_row};
use crate::error::{Error, Result, refuse};
use crate::value::{DAY, Type, Value, Zone};

/// A call of the function that is named like `::date`.
pub fn cast(value: Expr, from: Type, to: Type, clock: &Arc<Clock>) -> Result<Expr> {
    let is_possible = match (from, to) {
        (Type::Text, _) | (_, Type::Text) => true,
        (Type::Double | Type::Bool, Type::Integer) | (Type::Integer, Type::Bool) => true,
        (Type::Timestamp | Type::TimestampTz, Type::Time) => true,
        _ => from.is_datetime() && to.is_datetime(),
    };
    if !is_possible {
        let is_epoch =
            from.is_number() != to.is_number() && (from.is_datetime() || to.is_datetime());
        let remedy = if is_epoch { "; use to_timestamp(x) or extract(epoch FROM x)" } else { "" };
        refuse!(CANNOT_COERCE, "cannot cast type {} to {}{remedy}", from.name(), to.name());
    }
    let (name, signature) =
        (format!("::{}", to.short_name()), Signature::any(1, Volatility::Immutable));
    Ok(ScalarUDF::new_from_impl(Cast { name, to, signature, clock: clock.clone() })
        .call(vec![value]))
}

#[derive(Debug, PartialEq, Eq)]
struct Cast {
    name: String,
    to: Type,
    signature: Signature,
    clock: Arc<Clock>,
}

impl Hash for Cast {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.to.hash(state);
    }
}

impl ScalarUDFImpl for Cast {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType, DataFusionError> {
        Ok(self.to.arrow())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue, DataFusionError> {
        let zone = &self.clock.zone;
        Ok(each_row(&call, self.to, zone, |row| match (&row[0], self.to) {
            (Value::Text(word), to) if to.is_datetime() => self.parse_datetime(word),
            (value, to) => convert(value, to, zone),
        })?)
    }
}

impl Cast {
    fn parse_datetime(&self, text: &str) -> Result<Value> {
        let Clock { zone, now } = &*self.clock;
        let days = match text.trim().to_ascii_lowercase().as_str() {
            "now" => return convert(&Value::TimestampTz(*now), self.to, zone),
            "yesterday" => -1,
            "today" => 0,
            "tomorrow" => 1,
            _ => return self.to.parse(text, zone),
        };
        convert(&Value::Date(zone.local(*now)?.div_euclid(DAY) as i32 + days), self.to, zone)
    }
}

fn convert(value: &Value, to: Type, zone: &Zone) -> Result<Value> {
    let local = match (value, to) {
        (Value::Null, _) => return Ok(Value::Null),
        (Value::Text(text), _) => return to.parse(text, zone),
        (Value::Bool(truth), Type::Text) => return Ok(Value::Text(truth.to_string())),
        (_, Type::Text) => return Ok(Value::Text(value.to_text(zone))),
        (&Value::Bool(truth), _) => return Ok(Value::Integer(truth.into())),
        (&Value::Integer(number), _) => return Ok(Value::Bool(number != 0)),
        (&Value::Double(number), _) => {
            let whole = Some(number.round_ties_even()).filter(|it| it.abs() < 2f64.powi(63));
            return Ok(Value::Integer(whole.ok_or(Error::out_of_range("bigint"))? as i64));
        }
        (Value::TimestampTz(_), Type::TimestampTz) | (Value::Time(_) | Value::Interval(_), _) => {
            return Ok(value.clone());
        }
        (&Value::TimestampTz(instant), _) => zone.local(instant)?,
        (&Value::Timestamp(local), _) => local,
        (&Value::Date(day), _) => i64::from(day).saturating_mul(DAY),
    };
    Ok(match to {
        Type::Date => Value::Date(local.div_euclid(DAY) as i32),
        Type::Time => Value::Time(local.rem_euclid(DAY)),
        Type::Timestamp => Value::Timestamp(local),
        _ => Value::TimestampTz(zone.instant(local)?),
    })
}
