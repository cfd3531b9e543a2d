//! `$add`, `$subtract`, `$multiply`, `$divide` and `$mod`. A null or missing argument gives null.

use bson::DateTime;

use super::*;
use crate::error::code;

use crate::value::{Number, type_name};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$add", Any, add),
    Operator::strict("$subtract", 2, subtract),
    Operator::new("$multiply", Any, multiply),
    Operator::strict("$divide", 2, divide),
    Operator::strict("$mod", 2, remainder),
];

fn number(call: Call<'_>, value: &Bson) -> Result<Number> {
    Number::of(value).ok_or_else(|| {
        let problem = format!("cannot take a value of type {} here", type_name(value));
        let remedy = "leave such documents out with $match and $type";
        invalid!(code::TYPE_MISMATCH, "{} {problem}; {remedy}", call.name)
    })
}

/// The date `millis` after `date`, to the nearest millisecond.
fn shift(date: DateTime, millis: Number) -> Result<DateTime> {
    let rounded = match millis {
        Number::Double(millis) => Number::Double(millis.round()),
        Number::Decimal(_) => Number::Double(millis.to_double().round_ties_even()),
        _ => millis,
    };
    match rounded.truncated().and_then(|by| date.timestamp_millis().checked_add(by)) {
        Some(shifted) => Ok(DateTime::from_millis(shifted)),
        None => bail!(code::OVERFLOW, "date overflow: the result is beyond the range of dates"),
    }
}

fn add(call: Call<'_>) -> Result<Value> {
    let mut total = Number::Int(0);
    let mut date = None;
    for value in call.values {
        match (present(value.as_ref()), date) {
            (None, _) => return NULL,
            (Some(Bson::DateTime(_)), Some(_)) => bail!(16612, "$add takes at most one date"),
            (Some(Bson::DateTime(start)), None) => date = Some(shift(*start, total)?),
            (Some(value), Some(start)) => date = Some(shift(start, number(call, value)?)?),
            (Some(value), None) => total = total.add(number(call, value)?),
        }
    }
    answer(date.map_or_else(|| total.into(), Bson::DateTime))
}

fn subtract(call: Call<'_>) -> Result<Value> {
    match (call.arg(0).or_null(), call.arg(1).or_null()) {
        (Bson::DateTime(a), Bson::DateTime(b)) => {
            answer(a.timestamp_millis().wrapping_sub(b.timestamp_millis()))
        }
        (Bson::DateTime(a), b) => answer(shift(*a, Number::Int(0).subtract(number(call, b)?))?),
        (a, b) => answer(number(call, a)?.subtract(number(call, b)?)),
    }
}

fn multiply(call: Call<'_>) -> Result<Value> {
    let mut product = Number::Int(1);
    for value in call.values {
        let Some(value) = present(value.as_ref()) else { return NULL };
        product = product.multiply(number(call, value)?);
    }
    answer(product)
}

const ZERO_REMEDY: &str = "leave such documents out with $match";

fn divide(call: Call<'_>) -> Result<Value> {
    let (a, b) = (number(call, call.arg(0).or_null())?, number(call, call.arg(1).or_null())?);
    ensure!(!b.is_zero(), code::BAD_VALUE, "can't $divide by zero; {ZERO_REMEDY}");
    answer(a.divide(b))
}

fn remainder(call: Call<'_>) -> Result<Value> {
    let (a, b) = (call.arg(0).number(16611)?, call.arg(1).number(16611)?);
    let code = if a.is_decimal() || b.is_decimal() { 5733415 } else { 16610 };
    ensure!(!b.is_zero(), code, "can't $mod by zero; {ZERO_REMEDY}");
    answer(a.remainder(b))
}
