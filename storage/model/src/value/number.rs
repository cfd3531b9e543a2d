//! Exact comparison of numbers, and the digits of a Decimal128, which the bson crate keeps private.

use std::cmp::Ordering;

use bson::Decimal128;

/// NaN is the least number, and equal to itself.
#[inline]
pub fn compare_doubles(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| b.is_nan().cmp(&a.is_nan()))
}

/// Exact, although a double cannot hold every long.
#[inline]
pub fn compare_long_with_double(a: i64, b: f64) -> Ordering {
    compare_doubles(a as f64, b).then_with(|| i128::from(a).cmp(&(b as i128)))
}

/// A finite decimal: `coefficient * 10^exponent`, with a sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decimal {
    pub negative: bool,
    pub coefficient: u128,
    pub exponent: i32,
}

impl Decimal {
    const BIAS: i32 = 6176;

    /// The parts of a finite value, or else the infinity or NaN that it is.
    pub fn unpack(value: &Decimal128) -> Result<Self, f64> {
        let bits = u128::from_le_bytes(value.bytes());
        let negative = bits >> 127 == 1;
        let (exponent, coefficient) = match (bits >> 122) & 0x1f {
            0x1f => return Err(f64::NAN),
            0x1e => return Err(if negative { f64::NEG_INFINITY } else { f64::INFINITY }),
            0x18.. => (bits >> 111, 0),
            _ => (bits >> 113, bits & ((1 << 113) - 1)),
        };
        // IEEE 754 reads a coefficient of more than 34 digits as zero.
        let coefficient = if coefficient < 10u128.pow(34) { coefficient } else { 0 };
        Ok(Self { negative, coefficient, exponent: (exponent & 0x3fff) as i32 - Self::BIAS })
    }

    /// A finite double rounded to 34 digits, which is how MongoDB compares one with a decimal.
    pub(crate) fn from_f64(value: f64) -> Self {
        let text = format!("{:.33e}", value.abs());
        let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let digits = digits.bytes().filter(u8::is_ascii_digit);
        Self {
            negative: value < 0.0,
            coefficient: digits.fold(0, |sum, digit| sum * 10 + u128::from(digit - b'0')),
            exponent: exponent.parse().unwrap_or(0) - 33,
        }
    }

    pub(crate) fn from_i64(value: i64) -> Self {
        Self { negative: value < 0, coefficient: value.unsigned_abs().into(), exponent: 0 }
    }

    /// The nearest double.
    pub fn to_f64(self) -> f64 {
        self.to_string().parse().unwrap_or(f64::NAN)
    }

    /// The exponent and coefficient once that has exactly 34 digits. They order magnitudes.
    pub(crate) fn magnitude(self) -> (i32, u128) {
        match self.coefficient.checked_ilog10() {
            Some(log) => (self.exponent + log as i32 - 33, self.coefficient * 10u128.pow(33 - log)),
            None => (i32::MIN, 0),
        }
    }

    /// The same value with no trailing zeros.
    pub(crate) fn reduced(mut self) -> Self {
        while self.coefficient != 0 && self.coefficient.is_multiple_of(10) {
            self.coefficient /= 10;
            self.exponent += 1;
        }
        self
    }

    pub(crate) fn to_i64(self) -> Option<i64> {
        let Self { negative, coefficient, exponent } = self.reduced();
        let scale = 10i128.checked_pow(exponent.try_into().ok()?)?;
        let whole = (coefficient as i128).checked_mul(scale)?;
        (if negative { -whole } else { whole }).try_into().ok()
    }
}

impl std::fmt::Display for Decimal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}E{}", if self.negative { "-" } else { "" }, self.coefficient, self.exponent)
    }
}
