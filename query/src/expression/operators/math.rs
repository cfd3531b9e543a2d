//! Powers, logarithms, trigonometry and bitwise operators. A null or missing argument gives null.

use std::f64::consts::{LN_10, PI};
use std::ops::RangeInclusive;

use bson::Bson;

use super::{NULL, Operator, Syntax, all_present, answer, mismatch, number};
use crate::error::{Error, Result, code};
use crate::value::decimal::{self, Decimal, Wide, widely};
use crate::value::{Number, Value, present};

const ONE: Syntax = Syntax::Exactly(1);
const TWO: Syntax = Syntax::Exactly(2);

const ALL: RangeInclusive<f64> = f64::NEG_INFINITY..=f64::INFINITY;
const FINITE: RangeInclusive<f64> = f64::MIN..=f64::MAX;

macro_rules! trigonometric {
    ($name:literal, $function:expr, $domain:expr) => {
        Operator::new($name, ONE, |all| trigonometric($name, all, $function, $domain))
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$sqrt", ONE, square_root),
    Operator::new("$exp", ONE, |all| unary("$exp", all, |x| Ok(exponential(x)))),
    Operator::new("$sigmoid", ONE, sigmoid),
    Operator::new("$pow", TWO, power),
    Operator::new("$ln", ONE, |all| unary("$ln", all, |x| positive("$ln", 28766, x).map(ln))),
    Operator::new("$log10", ONE, |all| unary("$log10", all, log10)),
    Operator::new("$log", TWO, logarithm),
    trigonometric!("$sin", f64::sin, FINITE),
    trigonometric!("$cos", f64::cos, FINITE),
    trigonometric!("$tan", f64::tan, FINITE),
    trigonometric!("$asin", f64::asin, -1.0..=1.0),
    trigonometric!("$acos", f64::acos, -1.0..=1.0),
    trigonometric!("$atan", f64::atan, ALL),
    trigonometric!("$sinh", f64::sinh, ALL),
    trigonometric!("$cosh", f64::cosh, ALL),
    trigonometric!("$tanh", f64::tanh, ALL),
    trigonometric!("$asinh", f64::asinh, ALL),
    trigonometric!("$acosh", f64::acosh, 1.0..=f64::INFINITY),
    trigonometric!("$atanh", f64::atanh, -1.0..=1.0),
    Operator::new("$atan2", TWO, arctangent),
    Operator::new("$degreesToRadians", ONE, |all| {
        scale("$degreesToRadians", all, PI / 180.0, "0.01745329251994329576923690768488613")
    }),
    Operator::new("$radiansToDegrees", ONE, |all| {
        scale("$radiansToDegrees", all, 180.0 / PI, "57.29577951308232087679815481410517")
    }),
    Operator::new("$bitAnd", Syntax::Any, |all| bitwise("$bitAnd", all, -1, |a, b| a & b)),
    Operator::new("$bitOr", Syntax::Any, |all| bitwise("$bitOr", all, 0, |a, b| a | b)),
    Operator::new("$bitXor", Syntax::Any, |all| bitwise("$bitXor", all, 0, |a, b| a ^ b)),
    Operator::new("$bitNot", ONE, |all| {
        present(all[0].as_ref()).map(|value| number("$bitNot", 28765, value)).transpose()?;
        bitwise("$bitNot", all, -1, |a, b| a ^ b)
    }),
];

fn unary(name: &str, all: &[Value], apply: impl Fn(Number) -> Result<Number>) -> Result<Value> {
    let Some([value]) = all_present(all) else { return NULL };
    answer(apply(number(name, 28765, value)?)?)
}

/// A decimal gives a decimal, and any other number a double.
fn real(x: Number, double: fn(f64) -> f64, wide: fn(&mut dec::Context<Wide>, &mut Wide)) -> Number {
    match x {
        Number::Decimal(x) => Number::Decimal(widely(x, wide)),
        _ => Number::Double(double(x.to_double())),
    }
}

fn is_decimal(x: Number) -> bool {
    matches!(x, Number::Decimal(_))
}

fn is_negative(x: Number) -> bool {
    if let Number::Decimal(x) = x { x.is_negative() } else { x.to_double() < 0.0 }
}

fn positive(name: &str, code: i32, x: Number) -> Result<Number> {
    if x.is_zero() || is_negative(x) {
        return Err(mismatch(name, code, "a number above 0", &Bson::from(x)));
    }
    Ok(x)
}

fn square_root(arguments: &[Value]) -> Result<Value> {
    unary("$sqrt", arguments, |x| match is_negative(x) {
        true => Err(mismatch("$sqrt", 28714, "a number that is not negative", &Bson::from(x))),
        false => Ok(real(x, f64::sqrt, |context, x| context.sqrt(x))),
    })
}

fn exponential(x: Number) -> Number {
    real(x, f64::exp, |context, x| context.exp(x))
}

fn sigmoid(arguments: &[Value]) -> Result<Value> {
    let Some([value]) = all_present(arguments) else { return NULL };
    let (one, x) = (Number::Int(1), number("$sigmoid", code::TYPE_MISMATCH, value)?);
    answer(one.divide(one.add(exponential(x.multiply(Number::Int(-1))))))
}

fn ln(x: Number) -> Number {
    real(x, f64::ln, |context, x| context.ln(x))
}

fn log10(x: Number) -> Result<Number> {
    Ok(real(positive("$log10", 28761, x)?, |x| x.ln() / LN_10, |context, x| context.log10(x)))
}

fn logarithm(arguments: &[Value]) -> Result<Value> {
    let Some([x, given]) = all_present(arguments) else { return NULL };
    let (x, base) = (number("$log", 28756, x)?, number("the base of $log", 28757, given)?);
    let (x, base) = (positive("$log", 28758, x)?, positive("the base of $log", 28759, base)?);
    if base.subtract(Number::Int(1)).is_zero() {
        return Err(mismatch("$log", 28759, "a base other than 1", given));
    }
    let decimals = is_decimal(x) || is_decimal(base);
    let widen = |x: Number| if decimals { Number::Decimal(x.to_decimal()) } else { x };
    answer(ln(widen(x)).divide(ln(widen(base))))
}

fn power(arguments: &[Value]) -> Result<Value> {
    let Some([base, exponent]) = all_present(arguments) else { return NULL };
    let base = number("the base of $pow", 28762, base)?;
    let exponent = number("the exponent of $pow", 28763, exponent)?;
    if base.is_zero() && is_negative(exponent) {
        return Err(Error::invalid(28764, "$pow cannot raise 0 to a negative power"));
    }
    if is_decimal(base) || is_decimal(exponent) {
        let raise = |context: &mut dec::Context<Wide>, x: &mut Wide| {
            context.pow(x, &Wide::from(exponent.to_decimal()));
        };
        let power =
            if exponent.is_zero() { Decimal::ONE } else { widely(base.to_decimal(), raise) };
        return answer(Number::Decimal(power));
    }
    let exact = base.to_long().zip(exponent.to_long()).and_then(|pair| match pair {
        (0, 1..) => Some(0),
        (unit @ (1 | -1), exponent) => Some(if exponent % 2 == 0 { 1 } else { unit }),
        (base, exponent) => base.checked_pow(exponent.try_into().ok()?),
    });
    let long = !matches!((base, exponent), (Number::Int(_), Number::Int(_)));
    answer(match exact {
        Some(power) => Number::integer(power.into(), long),
        None => Number::Double(base.to_double().powf(exponent.to_double())),
    })
}

/// libdecnumber has no trigonometry, so a decimal result has only a double's precision.
fn typed(result: f64, is_decimal: bool) -> Number {
    if is_decimal { Number::Decimal(decimal::from_text(result)) } else { Number::Double(result) }
}

fn trigonometric(
    name: &str,
    arguments: &[Value],
    function: fn(f64) -> f64,
    domain: RangeInclusive<f64>,
) -> Result<Value> {
    unary(name, arguments, |x| {
        let double = x.to_double();
        if double.is_nan() || domain.contains(&double) {
            return Ok(typed(function(double), is_decimal(x)));
        }
        let wanted = match domain == FINITE {
            true => "a finite number".into(),
            false => format!("a number from {} to {}", domain.start(), domain.end()),
        };
        Err(mismatch(name, 50989, &wanted, &Bson::from(x)))
    })
}

fn arctangent(arguments: &[Value]) -> Result<Value> {
    let Some([y, x]) = all_present(arguments) else { return NULL };
    let (y, x) = (number("$atan2", 51044, y)?, number("$atan2", 51045, x)?);
    answer(typed(y.to_double().atan2(x.to_double()), is_decimal(y) || is_decimal(x)))
}

fn scale(name: &str, arguments: &[Value], factor: f64, digits: &str) -> Result<Value> {
    unary(name, arguments, |x| match x {
        Number::Decimal(x) => Ok(Number::Decimal(x * decimal::from_text(digits))),
        _ => Ok(Number::Double(x.to_double() * factor)),
    })
}

fn bitwise(name: &str, all: &[Value], start: i64, apply: fn(i64, i64) -> i64) -> Result<Value> {
    let (mut bits, mut long) = (start, false);
    for argument in all {
        let Some(value) = present(argument.as_ref()) else { return NULL };
        let refuse = || mismatch(name, code::TYPE_MISMATCH, "an int or a long", value);
        bits = apply(bits, Number::of(value).and_then(Number::to_long).ok_or_else(refuse)?);
        long |= matches!(value, Bson::Int64(_));
    }
    answer(Number::integer(bits.into(), long))
}
