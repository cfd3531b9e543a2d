//! `$abs`, `$ceil`, `$floor`, `$round` and `$trunc`, which keep their argument's type.

use super::math::operand;
use super::*;
use crate::value::Number;
use crate::value::decimal::{self, Decimal, Rounding};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::strict("$abs", 1, absolute),
    Operator::strict("$ceil", 1, |call| to_integer(call, f64::ceil, Rounding::Ceiling)),
    Operator::strict("$floor", 1, |call| to_integer(call, f64::floor, Rounding::Floor)),
    Operator::new("$round", Between(1, 2), |call| to_place(call, Rounding::HalfEven)).strict_in(1),
    Operator::new("$trunc", Between(1, 2), |call| to_place(call, Rounding::Down)).strict_in(1),
];

fn absolute(call: Call<'_>) -> Result<Value> {
    answer(match operand(call)? {
        Number::Int(number) => Number::integer(i128::from(number).abs(), false),
        Number::Long(i64::MIN) => return Err(call.arg(0).mismatch(28680, "a larger long")),
        Number::Long(number) => Number::Long(number.abs()),
        Number::Double(number) => Number::Double(number.abs()),
        Number::Decimal(number) => Number::Decimal(dec::Context::<Decimal>::default().abs(number)),
    })
}

fn to_integer(call: Call<'_>, double: fn(f64) -> f64, rounding: Rounding) -> Result<Value> {
    answer(match operand(call)? {
        Number::Double(number) => Number::Double(double(number)),
        Number::Decimal(number) => Number::Decimal(decimal::quantize(number, 0, rounding)),
        integer => integer,
    })
}

fn decimal_places(argument: Argument<'_>) -> Result<i64> {
    let refuse = |code| argument.mismatch(code, "a whole place from -20 to 100");
    argument.number(16004)?.truncated().ok_or_else(|| refuse(31109))?;
    let places = i64::from(argument.int(51082)?);
    if (-20..=100).contains(&places) { Ok(places) } else { Err(refuse(51083)) }
}

fn to_place(call: Call<'_>, rounding: Rounding) -> Result<Value> {
    let number = call.arg(0).number(51081)?;
    let places = match call.args().nth(1).map(Argument::present) {
        None => 0,
        Some(None) => return NULL,
        Some(Some(places)) => decimal_places(places)?,
    };
    let quantize = |number: Decimal| {
        Some(decimal::quantize(number, places, rounding)).filter(|rounded| !rounded.is_nan())
    };
    match number {
        Number::Decimal(number) => answer(Number::Decimal(quantize(number).unwrap_or(number))),
        Number::Double(number) => {
            answer(round_quickly(number, places, rounding).unwrap_or_else(|| {
                let exact = decimal::from_text(format!("{number:.33e}"));
                quantize(exact).map_or(number, decimal::to_double)
            }))
        }
        integer if places >= 0 => answer(integer),
        integer => {
            let rounded = quantize(integer.to_decimal());
            let Some(rounded) = rounded.and_then(|it| decimal::to_long(it, rounding)) else {
                bail!(51080, "{} of {} overflows a long", call.name, call.arg(0).or_null());
            };
            answer(Number::integer(rounded.into(), matches!(integer, Number::Long(_))))
        }
    }
}

/// A double is rounded by its exact decimal value. Scaling it gives the same, unless it lands so
/// near a boundary that the error of scaling might have carried it across.
fn round_quickly(number: f64, places: i64, rounding: Rounding) -> Option<f64> {
    let scale = 10_i64.checked_pow(places.try_into().ok()?)? as f64;
    let scaled = number * scale;
    let (rounded, boundary) = match rounding {
        Rounding::Down => (scaled.trunc(), scaled.round()),
        _ => (scaled.round_ties_even(), scaled.floor() + 0.5),
    };
    let is_clear = scaled.abs() < 1e12 && (scaled - boundary).abs() > 1e-3;
    (places == 0 || is_clear).then_some(rounded / scale)
}
