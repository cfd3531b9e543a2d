//! Decimal128 arithmetic, by libdecnumber. Its encoding is not BSON's, so values cross as text.

use bson::Bson;
pub use dec::{Decimal128 as Decimal, Rounding};

/// With digits to spare, for the functions that libdecnumber has only at arbitrary precision.
pub type Wide = dec::Decimal<15>;

pub fn from_text(text: impl ToString) -> Decimal {
    dec::Context::<Decimal>::default().parse(text.to_string()).unwrap_or(Decimal::NAN)
}

/// A double as MongoDB's arithmetic takes it: to 15 significant digits, zeros included.
pub fn from_double(number: f64) -> Decimal {
    if number == 0.0 { from_text(number) } else { from_text(format!("{number:.14e}")) }
}

/// A double as MongoDB's sums take it: as exactly as 34 digits allow, with no zeros added.
pub fn from_double_exactly(number: f64) -> Decimal {
    // Every double's fraction ends within this many places.
    let digits = format!("{number:.1074}");
    from_text(digits.trim_end_matches('0').trim_end_matches('.'))
}

pub fn to_double(number: Decimal) -> f64 {
    number.to_string().parse().unwrap_or(f64::NAN)
}

pub fn to_bson(number: Decimal) -> Bson {
    number.to_string().parse().map_or(Bson::Double(f64::NAN), Bson::Decimal128)
}

/// `None` if the rounded number is not a long.
pub fn to_long(number: Decimal, rounding: Rounding) -> Option<i64> {
    let whole = quantize(number, 0, rounding);
    whole.is_finite().then(|| whole.coefficient().try_into().ok())?
}

/// With exactly `places` digits after the point. NaN if that takes more than 34 in all.
pub fn quantize(number: Decimal, places: i64, rounding: Rounding) -> Decimal {
    let mut context = dec::Context::<Decimal>::default();
    context.set_rounding(rounding);
    context.quantize(number, from_text(format!("1E{}", -places)))
}

/// Applies a function at a higher precision, and rounds its result.
pub fn widely(number: Decimal, apply: impl FnOnce(&mut dec::Context<Wide>, &mut Wide)) -> Decimal {
    // libdecnumber's logarithms and powers refuse a context with exponents past 999,999.
    const MAX_EXPONENT: isize = 99_999;
    let mut context = dec::Context::<Wide>::default();
    if context.set_max_exponent(MAX_EXPONENT).and(context.set_min_exponent(-MAX_EXPONENT)).is_err()
    {
        return Decimal::NAN;
    }
    let mut wide = Wide::from(number);
    apply(&mut context, &mut wide);
    from_text(wide)
}
