//! Decimal128 arithmetic, by libdecnumber. Its encoding is not BSON's, so values cross as text.

use bson::Bson;
pub use dec::Decimal128 as Decimal;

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
