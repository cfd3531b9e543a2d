//! Decimal128 arithmetic, by libdecnumber. Its encoding is not BSON's, so values cross as text.

use bson::Bson;
pub use dec::Decimal128 as Decimal;

pub fn from_text(text: impl ToString) -> Decimal {
    dec::Context::<Decimal>::default().parse(text.to_string()).unwrap_or(Decimal::NAN)
}

/// A double to so many significant digits. MongoDB keeps 15 in arithmetic, and 34 in sums.
pub fn from_double(number: f64, digits: usize) -> Decimal {
    if number == 0.0 || !number.is_finite() {
        return from_text(number);
    }
    from_text(format!("{number:.*e}", digits - 1))
}

pub fn to_double(number: Decimal) -> f64 {
    number.to_string().parse().unwrap_or(f64::NAN)
}

pub fn to_bson(number: Decimal) -> Bson {
    number.to_string().parse().map_or(Bson::Double(f64::NAN), Bson::Decimal128)
}
