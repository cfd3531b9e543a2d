//! Rounding, roots and logarithms.

use super::arithmetic::{finite, whole};
use super::forms;
use crate::error::{Error, Result, refuse};

forms! {
    "abs" (Double(x)) -> Double = x.abs();
    "abs" (Integer(x)) -> Integer = whole(x.checked_abs())?;
    "sign" (Double(x)) -> Double = f64::from(i8::from(x > 0.0) - i8::from(x < 0.0));
    "floor" (Double(x)) -> Double = x.floor();
    "ceil" | "ceiling" (Double(x)) -> Double = x.ceil();
    "round" (Double(x)) -> Double = x.round_ties_even();
    "trunc" (Double(x)) -> Double = x.trunc();
    "round" (Double(x), Integer(places)) -> Double = to_places(x, places, f64::round);
    "trunc" (Double(x), Integer(places)) -> Double = to_places(x, places, f64::trunc);
    "sqrt" (Double(x)) -> Double = power(x, 0.5).map(|_| x.sqrt())?;
    "power" | "pow" (Double(x), Double(y)) -> Double = power(x, y)?;
    "exp" (Double(x)) -> Double = finite(x.exp(), [x])?;
    "ln" (Double(x)) -> Double = positive(x)?.ln();
    "log" | "log10" (Double(x)) -> Double = positive(x)?.log10();
    "log" (Double(base), Double(x)) -> Double = finite(positive(x)?.ln() / positive(base)?.ln(), [x])?;
    "asin" (Double(x)) -> Double = within_one(x)?.asin();
    "acos" (Double(x)) -> Double = within_one(x)?.acos();
    "width_bucket" (Double(x), Double(low), Double(high), Integer(count)) -> Integer =
        bucket(x, low, high, count)?;

    // The casts to types that Sonde holds as another.
    "numeric" (Double(x)) -> Double = to_numeric(x);
    "numeric" (Double(x), Integer(digits), Integer(places)) -> Double = {
        let rounded = to_places(x, places, f64::round);
        if rounded.abs() >= 10f64.powf(digits as f64 - places as f64) {
            refuse!(NUMERIC_VALUE_OUT_OF_RANGE, "numeric field overflow: {x} does not fit numeric({digits}, {places})");
        }
        rounded
    };
    "as_numeric" (Double(x)) -> Double = x;
    "float4" (Double(x)) -> Double = finite(f64::from(x as f32), [x])?;
    "int4" (Integer(x)) -> Integer = i32::try_from(x).map_err(|_| Error::out_of_range("integer"))?.into();
    "int2" (Integer(x)) -> Integer = i16::try_from(x).map_err(|_| Error::out_of_range("smallint"))?.into();
}

pub fn to_numeric(x: f64) -> f64 {
    shifted(x, 0)
}

/// Moves the point of the 15 digits that PostgreSQL keeps when it makes a `numeric` of a double.
fn shifted(x: f64, places: i64) -> f64 {
    let digits = format!("{x:.14e}");
    let moved = |(digits, exponent): (&str, &str)| {
        format!("{digits}e{}", exponent.parse::<i64>().ok()? + places).parse().ok()
    };
    // A `numeric` has no negative zero.
    digits.split_once('e').and_then(moved).unwrap_or(x) + 0.0
}

/// Works on the decimal digits, so that 2.675 rounds to 2.68 although the double is below it.
fn to_places(x: f64, places: i64, to_whole: fn(f64) -> f64) -> f64 {
    let places = places.clamp(-400, 400);
    match shifted(x, places) {
        whole if whole.abs() >= 1e15 => x,
        scaled => shifted(to_whole(scaled), -places),
    }
}

fn power(x: f64, y: f64) -> Result<f64> {
    if x == 0.0 && y < 0.0 {
        refuse!(
            INVALID_ARGUMENT_FOR_POWER_FUNCTION,
            "zero raised to a negative power is undefined"
        );
    } else if x < 0.0 && y.is_finite() && y.fract() != 0.0 {
        refuse!(INVALID_ARGUMENT_FOR_POWER_FUNCTION, "cannot take a root of a negative number");
    }
    finite(x.powf(y), [x, y])
}

fn positive(x: f64) -> Result<f64> {
    if x <= 0.0 {
        refuse!(
            INVALID_ARGUMENT_FOR_LOGARITHM,
            "cannot take logarithm of zero or a negative number"
        );
    }
    Ok(x)
}

fn within_one(x: f64) -> Result<f64> {
    if x.abs() > 1.0 { Err(Error::out_of_range("input is")) } else { Ok(x) }
}

fn bucket(x: f64, low: f64, high: f64, count: i64) -> Result<i64> {
    if !(1..1 << 31).contains(&count) || x.is_nan() || !(high - low).is_normal() {
        refuse!(
            INVALID_PARAMETER_VALUE,
            "width_bucket needs a number, two different finite bounds and a count above zero"
        );
    }
    Ok(match (x - low) / (high - low) {
        ..0.0 => 0,
        1.0.. => count + 1,
        share => ((share * count as f64) as i64).min(count - 1) + 1,
    })
}
