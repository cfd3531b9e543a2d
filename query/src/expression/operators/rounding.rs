//! `$abs`, `$ceil`, `$floor`, `$round` and `$trunc`, which keep their argument's type.

use super::{NULL, Operator, Syntax, all_present, answer, int, mismatch, number};
use crate::error::{Error, Result};
use crate::value::decimal::{self, Decimal, Rounding};
use crate::value::{Number, Value};

const ONE: Syntax = Syntax::Exactly(1);
const TO_PLACE: Syntax = Syntax::Between(1, 2);

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$abs", ONE, absolute),
    Operator::new("$ceil", ONE, |all| integral("$ceil", all, f64::ceil, Rounding::Ceiling)),
    Operator::new("$floor", ONE, |all| integral("$floor", all, f64::floor, Rounding::Floor)),
    Operator::new("$round", TO_PLACE, |all| to_place("$round", all, Rounding::HalfEven)),
    Operator::new("$trunc", TO_PLACE, |all| to_place("$trunc", all, Rounding::Down)),
];

fn absolute(arguments: &[Value]) -> Result<Value> {
    let Some([value]) = all_present(arguments) else { return NULL };
    answer(match number("$abs", 28765, value)? {
        Number::Int(number) => Number::integer(i128::from(number).abs(), false),
        Number::Long(i64::MIN) => return Err(mismatch("$abs", 28680, "a larger long", value)),
        Number::Long(number) => Number::Long(number.abs()),
        Number::Double(number) => Number::Double(number.abs()),
        Number::Decimal(number) => Number::Decimal(dec::Context::<Decimal>::default().abs(number)),
    })
}

fn integral(
    name: &str,
    arguments: &[Value],
    double: fn(f64) -> f64,
    rounding: Rounding,
) -> Result<Value> {
    let Some([value]) = all_present(arguments) else { return NULL };
    answer(match number(name, 28765, value)? {
        Number::Double(number) => Number::Double(double(number)),
        Number::Decimal(number) => Number::Decimal(decimal::quantize(number, 0, rounding)),
        integer => integer,
    })
}

fn to_place(name: &str, arguments: &[Value], rounding: Rounding) -> Result<Value> {
    let Some([value]) = all_present(arguments) else { return NULL };
    let number = number(name, 51081, value)?;
    let places = match arguments {
        [_] => 0,
        _ => {
            let Some([_, places]) = all_present(arguments) else { return NULL };
            let refuse = |code| mismatch(name, code, "a whole place from -20 to 100", places);
            super::number(name, 16004, places)?.truncated().ok_or_else(|| refuse(31109))?;
            let places = i64::from(int(name, 51082, places)?);
            (-20..=100).contains(&places).then_some(places).ok_or_else(|| refuse(51083))?
        }
    };
    let quantize = |number: Decimal| {
        Some(decimal::quantize(number, places, rounding)).filter(|rounded| !rounded.is_nan())
    };
    answer(match number {
        Number::Decimal(number) => Number::Decimal(quantize(number).unwrap_or(number)),
        Number::Double(number) => {
            Number::Double(round_quickly(number, places, rounding).unwrap_or_else(|| {
                quantize(decimal::from_text(format!("{number:.33e}")))
                    .map_or(number, decimal::to_double)
            }))
        }
        integer if places >= 0 => integer,
        integer => {
            let rounded = quantize(integer.to_decimal());
            let Some(rounded) = rounded.and_then(|it| decimal::to_long(it, rounding)) else {
                return Err(Error::invalid(51080, format!("{name} of {value} overflows a long")));
            };
            Number::integer(rounded.into(), matches!(integer, Number::Long(_)))
        }
    })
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
