//! Powers, logarithms, trigonometry and bitwise operators. A null or missing argument gives null.

use std::f64::consts::{LN_10, PI};
use std::ops::RangeInclusive;

use super::*;
use crate::error::code;
use crate::value::Number;
use crate::value::decimal::{self, Decimal, Wide, widely};

const ALL: RangeInclusive<f64> = f64::NEG_INFINITY..=f64::INFINITY;
const FINITE: RangeInclusive<f64> = f64::MIN..=f64::MAX;
const RADIANS_IN_DEGREE: &str = "0.01745329251994329576923690768488613";
const DEGREES_IN_RADIAN: &str = "57.29577951308232087679815481410517";

pub(super) const OPERATORS: &[Operator] = &[
    Operator::strict("$sqrt", 1, square_root),
    Operator::strict("$exp", 1, |call| answer(exponential(operand(call)?))),
    Operator::strict("$sigmoid", 1, sigmoid),
    Operator::strict("$pow", 2, power),
    Operator::strict("$ln", 1, |call| answer(ln(positive(call.arg(0), operand(call)?, 28766)?))),
    Operator::strict("$log10", 1, log10),
    Operator::strict("$log", 2, logarithm),
    Operator::strict("$sin", 1, |call| trigonometric(call, f64::sin, FINITE)),
    Operator::strict("$cos", 1, |call| trigonometric(call, f64::cos, FINITE)),
    Operator::strict("$tan", 1, |call| trigonometric(call, f64::tan, FINITE)),
    Operator::strict("$asin", 1, |call| trigonometric(call, f64::asin, -1.0..=1.0)),
    Operator::strict("$acos", 1, |call| trigonometric(call, f64::acos, -1.0..=1.0)),
    Operator::strict("$atan", 1, |call| trigonometric(call, f64::atan, ALL)),
    Operator::strict("$sinh", 1, |call| trigonometric(call, f64::sinh, ALL)),
    Operator::strict("$cosh", 1, |call| trigonometric(call, f64::cosh, ALL)),
    Operator::strict("$tanh", 1, |call| trigonometric(call, f64::tanh, ALL)),
    Operator::strict("$asinh", 1, |call| trigonometric(call, f64::asinh, ALL)),
    Operator::strict("$acosh", 1, |call| trigonometric(call, f64::acosh, 1.0..=f64::INFINITY)),
    Operator::strict("$atanh", 1, |call| trigonometric(call, f64::atanh, -1.0..=1.0)),
    Operator::strict("$atan2", 2, arctangent),
    Operator::strict("$degreesToRadians", 1, |call| scale(call, PI / 180.0, RADIANS_IN_DEGREE)),
    Operator::strict("$radiansToDegrees", 1, |call| scale(call, 180.0 / PI, DEGREES_IN_RADIAN)),
    Operator::new("$bitAnd", Any, |call| bitwise(call, -1, |a, b| a & b)),
    Operator::new("$bitOr", Any, |call| bitwise(call, 0, |a, b| a | b)),
    Operator::new("$bitXor", Any, |call| bitwise(call, 0, |a, b| a ^ b)),
    Operator::strict("$bitNot", 1, |call| operand(call).and(bitwise(call, -1, |a, b| a ^ b))),
];

/// The argument of an operator that takes one number.
pub(super) fn operand(call: Call<'_>) -> Result<Number> {
    call.arg(0).number(28765)
}

/// Applies a real function. A decimal gives a decimal, and any other number a double.
fn real(x: Number, double: fn(f64) -> f64, wide: fn(&mut dec::Context<Wide>, &mut Wide)) -> Number {
    match x {
        Number::Decimal(x) => Number::Decimal(widely(x, wide)),
        _ => Number::Double(double(x.to_double())),
    }
}

fn is_negative(x: Number) -> bool {
    if let Number::Decimal(x) = x { x.is_negative() } else { x.to_double() < 0.0 }
}

/// Checks `x`, which is the value of `argument`.
fn positive(argument: Argument<'_>, x: Number, code: i32) -> Result<Number> {
    argument.read(code, "a number above 0", |_| (!x.is_zero() && !is_negative(x)).then_some(x))
}

fn square_root(call: Call<'_>) -> Result<Value> {
    match operand(call)? {
        x if is_negative(x) => Err(call.arg(0).mismatch(28714, "a number that is not negative")),
        x => answer(real(x, f64::sqrt, |context, x| context.sqrt(x))),
    }
}

fn exponential(x: Number) -> Number {
    real(x, f64::exp, |context, x| context.exp(x))
}

fn sigmoid(call: Call<'_>) -> Result<Value> {
    let x = call.arg(0).number(code::TYPE_MISMATCH)?;
    let one = Number::Int(1);
    answer(one.divide(one.add(exponential(x.multiply(Number::Int(-1))))))
}

fn ln(x: Number) -> Number {
    real(x, f64::ln, |context, x| context.ln(x))
}

fn log10(call: Call<'_>) -> Result<Value> {
    let x = positive(call.arg(0), operand(call)?, 28761)?;
    answer(real(x, |x| x.ln() / LN_10, |context, x| context.log10(x)))
}

fn logarithm(call: Call<'_>) -> Result<Value> {
    let given = [call.arg(0), call.arg(1).named("base")];
    let (x, base) = (given[0].number(28756)?, given[1].number(28757)?);
    let (x, base) = (positive(given[0], x, 28758)?, positive(given[1], base, 28759)?);
    if base.subtract(Number::Int(1)).is_zero() {
        return Err(call.arg(1).mismatch(28759, "a base other than 1"));
    }
    let decimals = x.is_decimal() || base.is_decimal();
    let widen = |x: Number| if decimals { Number::Decimal(x.to_decimal()) } else { x };
    answer(ln(widen(x)).divide(ln(widen(base))))
}

fn power(call: Call<'_>) -> Result<Value> {
    let base = call.arg(0).named("base").number(28762)?;
    let exponent = call.arg(1).named("exponent").number(28763)?;
    if base.is_zero() && is_negative(exponent) {
        bail!(28764, "$pow cannot raise 0 to a negative power");
    }
    if base.is_decimal() || exponent.is_decimal() {
        let exponent = Wide::from(exponent.to_decimal());
        let power = match exponent.is_zero() {
            true => Decimal::ONE,
            false => widely(base.to_decimal(), |context, x| context.pow(x, &exponent)),
        };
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

fn trigonometric(call: Call<'_>, f: fn(f64) -> f64, domain: RangeInclusive<f64>) -> Result<Value> {
    let x = operand(call)?;
    let double = x.to_double();
    if double.is_nan() || domain.contains(&double) {
        return answer(typed(f(double), x.is_decimal()));
    }
    let wanted = match domain == FINITE {
        true => "a finite number".into(),
        false => format!("a number from {} to {}", domain.start(), domain.end()),
    };
    Err(call.arg(0).mismatch(50989, &wanted))
}

fn arctangent(call: Call<'_>) -> Result<Value> {
    let (y, x) = (call.arg(0).number(51044)?, call.arg(1).number(51045)?);
    answer(typed(y.to_double().atan2(x.to_double()), y.is_decimal() || x.is_decimal()))
}

fn scale(call: Call<'_>, factor: f64, decimal_factor: &str) -> Result<Value> {
    match operand(call)? {
        Number::Decimal(x) => answer(Number::Decimal(x * decimal::from_text(decimal_factor))),
        x => answer(x.to_double() * factor),
    }
}

fn bitwise(call: Call<'_>, mut bits: i64, apply: fn(i64, i64) -> i64) -> Result<Value> {
    let mut long = false;
    for argument in call.args() {
        let Some(argument) = argument.present() else { return NULL };
        let integer = |value| Number::of(value)?.to_long();
        bits = apply(bits, argument.read(code::TYPE_MISMATCH, "an int or a long", integer)?);
        long |= matches!(argument.value, Some(Bson::Int64(_)));
    }
    answer(Number::integer(bits.into(), long))
}
