//! Values to and from Arrow's arrays.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Date32Array, Float64Array, Int64Array,
    IntervalMonthDayNanoArray, StringArray, Time64MicrosecondArray, TimestampMicrosecondArray,
};
use datafusion::arrow::compute::{CastOptions, cast_with_options};
use datafusion::arrow::datatypes::{
    Date32Type, Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
    Time64MicrosecondType, TimestampMicrosecondType,
};
use datafusion::common::ScalarValue;

use super::{Interval, Type, Value};
use crate::error::{Error, Result, refuse};

impl Type {
    /// The array in this type's own representation.
    pub fn normalise(self, array: &ArrayRef) -> Result<ArrayRef> {
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        Ok(cast_with_options(array, &self.arrow(), &strict)?)
    }

    /// `array` is [normalised](Self::normalise).
    #[inline]
    pub fn value_at(self, array: &dyn Array, row: usize) -> Value {
        let micros = || array.as_primitive::<TimestampMicrosecondType>().value(row);
        match self {
            _ if array.is_null(row) => Value::Null,
            Self::Bool => Value::Bool(array.as_boolean().value(row)),
            Self::Integer => Value::Integer(array.as_primitive::<Int64Type>().value(row)),
            Self::Double => Value::Double(array.as_primitive::<Float64Type>().value(row)),
            Self::Text => Value::Text(array.as_string::<i32>().value(row).into()),
            Self::Date => Value::Date(array.as_primitive::<Date32Type>().value(row)),
            Self::Time => Value::Time(array.as_primitive::<Time64MicrosecondType>().value(row)),
            Self::Timestamp => Value::Timestamp(micros()),
            Self::TimestampTz => Value::TimestampTz(micros()),
            Self::Interval => {
                let IntervalMonthDayNano { months, days, nanoseconds } =
                    array.as_primitive::<IntervalMonthDayNanoType>().value(row);
                Value::Interval(Interval { months, days, micros: nanoseconds / 1000 })
            }
        }
    }

    /// Each value is of this type, or null.
    pub(crate) fn array(self, values: &[Value]) -> Result<ArrayRef> {
        macro_rules! collect {
            ($array:ident, $pattern:pat => $cell:expr) => {
                $array::from_iter(values.iter().map(|value| match value {
                    $pattern => Some($cell),
                    _ => None,
                }))
            };
        }
        Ok(match self {
            Self::Bool => Arc::new(collect!(BooleanArray, Value::Bool(it) => *it)),
            Self::Integer => Arc::new(collect!(Int64Array, Value::Integer(it) => *it)),
            // Arrow orders doubles by their bits, so all NaNs must be the same one.
            Self::Double => Arc::new(
                collect!(Float64Array, Value::Double(it) => if it.is_nan() { f64::NAN } else { *it }),
            ),
            Self::Text => Arc::new(collect!(StringArray, Value::Text(it) => it)),
            Self::Date => Arc::new(collect!(Date32Array, Value::Date(it) => *it)),
            Self::Time => Arc::new(collect!(Time64MicrosecondArray, Value::Time(it) => *it)),
            Self::Timestamp => {
                Arc::new(collect!(TimestampMicrosecondArray, Value::Timestamp(it) => *it))
            }
            Self::TimestampTz => Arc::new(
                collect!(TimestampMicrosecondArray, Value::TimestampTz(it) => *it)
                    .with_timezone("UTC"),
            ),
            Self::Interval => {
                let cell = |value: &Value| {
                    let &Value::Interval(Interval { months, days, micros }) = value else {
                        return Ok(None);
                    };
                    let nanos = micros.checked_mul(1000).ok_or(Error::out_of_range("interval"))?;
                    Ok(Some(IntervalMonthDayNano::new(months, days, nanos)))
                };
                Arc::new(values.iter().map(cell).collect::<Result<IntervalMonthDayNanoArray>>()?)
            }
        })
    }

    pub(crate) fn scalar(self, value: Value) -> Result<ScalarValue> {
        Ok(ScalarValue::try_from_array(&self.array(&[value])?, 0)?)
    }
}

impl Value {
    /// Every value of an array. A list is its text, as in `{1,2}`.
    pub fn all_of(array: &ArrayRef, zone: &super::Zone) -> Result<Vec<Self>> {
        if let Some(kind) = Type::of(array.data_type()) {
            let array = kind.normalise(array)?;
            return Ok((0..array.len()).map(|row| kind.value_at(&array, row)).collect());
        } else if array.data_type().is_null() {
            return Ok(vec![Self::Null; array.len()]);
        }
        let Some(lists) = array.as_list_opt::<i32>() else {
            refuse!(
                FEATURE_NOT_SUPPORTED,
                "values of type {} are not supported",
                array.data_type()
            );
        };
        let text = |items: ArrayRef| Ok(Self::list_text(&Self::all_of(&items, zone)?, zone));
        lists
            .iter()
            .map(|list| list.map_or(Ok(Self::Null), |it| text(it).map(Self::Text)))
            .collect()
    }

    pub(crate) fn of_scalar(scalar: &ScalarValue) -> Option<Self> {
        if scalar.is_null() {
            return Some(Self::Null);
        }
        let kind = Type::of(&scalar.data_type())?;
        Some(kind.value_at(&kind.normalise(&scalar.to_array().ok()?).ok()?, 0))
    }
}
