//! `$add`, `$subtract`, `$multiply`, `$divide` and `$mod`. A null or missing argument gives null.

use bson::{Bson, DateTime};

use super::Shortcut::Doubles;
use super::{Arithmetic, NULL, Operator, Syntax};
use crate::error::{Error, Result, code};
use crate::value::{Number, Value, present, type_name};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$add", Syntax::Any, add).with(Doubles(Arithmetic::Add)),
    Operator::new("$subtract", Syntax::Exactly(2), subtract).with(Doubles(Arithmetic::Subtract)),
    Operator::new("$multiply", Syntax::Any, multiply).with(Doubles(Arithmetic::Multiply)),
    Operator::new("$divide", Syntax::Exactly(2), divide).with(Doubles(Arithmetic::Divide)),
    Operator::new("$mod", Syntax::Exactly(2), remainder),
];

fn number(operator: &str, value: &Bson) -> Result<Number> {
    Number::of(value).ok_or_else(|| {
        let found = type_name(value);
        let message = format!(
            "{operator} cannot take a value of type {found} here; \
             leave such documents out with $match and $type"
        );
        Error::invalid(code::TYPE_MISMATCH, message)
    })
}

/// The date `millis` after `date`, to the nearest millisecond.
fn shift(date: DateTime, millis: Number) -> Result<DateTime> {
    let rounded = match millis {
        Number::Double(millis) => Number::Double(millis.round()),
        Number::Decimal(_) => Number::Double(millis.to_double().round_ties_even()),
        _ => millis,
    };
    let shifted = rounded.truncated().and_then(|by| date.timestamp_millis().checked_add(by));
    shifted.map(DateTime::from_millis).ok_or_else(|| {
        Error::invalid(code::OVERFLOW, "date overflow: the result is beyond the range of dates")
    })
}

fn add(arguments: &[Value]) -> Result<Value> {
    let (mut total, mut date) = (Number::Int(0), None);
    for argument in arguments {
        match (present(argument.as_ref()), date) {
            (None, _) => return NULL,
            (Some(Bson::DateTime(_)), Some(_)) => {
                return Err(Error::invalid(16612, "$add takes at most one date"));
            }
            (Some(Bson::DateTime(start)), None) => date = Some(shift(*start, total)?),
            (Some(value), Some(start)) => date = Some(shift(start, number("$add", value)?)?),
            (Some(value), None) => total = total.add(number("$add", value)?),
        }
    }
    Ok(Some(date.map_or_else(|| total.into(), Bson::DateTime)))
}

fn subtract(arguments: &[Value]) -> Result<Value> {
    let (Some(a), Some(b)) = (present(arguments[0].as_ref()), present(arguments[1].as_ref()))
    else {
        return NULL;
    };
    Ok(Some(match (a, b) {
        (Bson::DateTime(a), Bson::DateTime(b)) => {
            Bson::Int64(a.timestamp_millis().wrapping_sub(b.timestamp_millis()))
        }
        (Bson::DateTime(a), _) => {
            shift(*a, Number::Int(0).subtract(number("$subtract", b)?))?.into()
        }
        _ => number("$subtract", a)?.subtract(number("$subtract", b)?).into(),
    }))
}

fn multiply(arguments: &[Value]) -> Result<Value> {
    let mut product = Number::Int(1);
    for argument in arguments {
        let Some(value) = present(argument.as_ref()) else { return NULL };
        product = product.multiply(number("$multiply", value)?);
    }
    Ok(Some(product.into()))
}

fn divide(arguments: &[Value]) -> Result<Value> {
    let (Some(a), Some(b)) = (present(arguments[0].as_ref()), present(arguments[1].as_ref()))
    else {
        return NULL;
    };
    let (a, b) = (number("$divide", a)?, number("$divide", b)?);
    if b.is_zero() {
        let message = "can't $divide by zero; leave such documents out with $match";
        return Err(Error::invalid(code::BAD_VALUE, message));
    }
    Ok(Some(a.divide(b).into()))
}

fn remainder(arguments: &[Value]) -> Result<Value> {
    let Some([a, b]) = super::all_present(arguments) else { return NULL };
    let number = |value| super::number("$mod", 16611, value);
    let (a, b) = (number(a)?, number(b)?);
    if b.is_zero() {
        let message = "can't $mod by zero; leave such documents out with $match";
        let is_decimal = [a, b].iter().any(|number| matches!(number, Number::Decimal(_)));
        return Err(Error::invalid(if is_decimal { 5733415 } else { 16610 }, message));
    }
    Ok(Some(a.remainder(b).into()))
}
