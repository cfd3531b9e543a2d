//! Arithmetic across the four numeric types. A result has the wider type of its operands, and
//! widens further rather than overflow.

use bson::Bson;

use super::decimal::{self, Decimal};

#[derive(Clone, Copy, Debug)]
pub enum Number {
    Int(i32),
    Long(i64),
    Double(f64),
    Decimal(Decimal),
}

/// A number of any type that has no fraction and fits a long.
pub fn whole(value: &Bson) -> Option<i64> {
    let number = Number::of(value)?;
    let near = match number {
        Number::Double(number) => number as i64,
        _ => number.truncated()?,
    };
    sonde_model::order::compare(value, &Bson::Int64(near)).is_eq().then_some(near)
}

/// A whole number that is not negative.
pub fn natural(value: &Bson) -> Option<usize> {
    whole(value)?.try_into().ok()
}

impl Number {
    pub fn of(value: &Bson) -> Option<Self> {
        Some(match value {
            Bson::Int32(number) => Self::Int(*number),
            Bson::Int64(number) => Self::Long(*number),
            Bson::Double(number) => Self::Double(*number),
            Bson::Decimal128(number) => Self::Decimal(decimal::from_text(number)),
            _ => return None,
        })
    }

    /// The narrowest type that holds `number`, and no narrower than a long if `long`.
    pub fn integer(number: i128, long: bool) -> Self {
        match (i32::try_from(number), i64::try_from(number)) {
            (Ok(int), _) if !long => Self::Int(int),
            (_, Ok(long)) => Self::Long(long),
            _ => Self::Double(number as f64),
        }
    }

    pub fn to_double(self) -> f64 {
        match self {
            Self::Int(number) => number.into(),
            Self::Long(number) => number as f64,
            Self::Double(number) => number,
            Self::Decimal(number) => decimal::to_double(number),
        }
    }

    /// `None` unless the type is an integer's.
    pub fn to_long(self) -> Option<i64> {
        match self {
            Self::Int(number) => Some(number.into()),
            Self::Long(number) => Some(number),
            _ => None,
        }
    }

    /// Rounded toward zero. `None` if that is not a long.
    pub fn truncated(self) -> Option<i64> {
        match self {
            Self::Double(number) => whole(&Bson::Double(number.trunc())),
            Self::Decimal(number) => decimal::to_long(number, decimal::Rounding::Down),
            _ => self.to_long(),
        }
    }

    pub fn to_decimal(self) -> Decimal {
        match self {
            Self::Int(number) => number.into(),
            Self::Long(number) => number.into(),
            Self::Double(number) => decimal::from_double(number),
            Self::Decimal(number) => number,
        }
    }

    pub fn is_decimal(self) -> bool {
        matches!(self, Self::Decimal(_))
    }

    pub fn is_zero(self) -> bool {
        match self {
            Self::Decimal(number) => number.is_zero(),
            _ => self.to_double() == 0.0,
        }
    }

    pub fn add(self, other: Self) -> Self {
        self.combine(other, Some(|a, b| a + b), |a, b| a + b, |a, b| a + b)
    }

    pub fn subtract(self, other: Self) -> Self {
        self.combine(other, Some(|a, b| a - b), |a, b| a - b, |a, b| a - b)
    }

    pub fn multiply(self, other: Self) -> Self {
        self.combine(other, Some(|a, b| a * b), |a, b| a * b, |a, b| a * b)
    }

    pub fn divide(self, other: Self) -> Self {
        self.combine(other, None, |a, b| a / b, |a, b| a / b)
    }

    /// Has the sign of `self`. `other` is not zero.
    pub fn remainder(self, other: Self) -> Self {
        self.combine(other, Some(|a, b| a % b), |a, b| a % b, |a, b| a % b)
    }

    #[inline]
    fn combine(
        self,
        other: Self,
        integers: Option<fn(i128, i128) -> i128>,
        doubles: fn(f64, f64) -> f64,
        decimals: fn(Decimal, Decimal) -> Decimal,
    ) -> Self {
        if let (Some(integers), Some(a), Some(b)) = (integers, self.to_long(), other.to_long()) {
            let long = !matches!((self, other), (Self::Int(_), Self::Int(_)));
            Self::integer(integers(a.into(), b.into()), long)
        } else if self.is_decimal() || other.is_decimal() {
            Self::Decimal(decimals(self.to_decimal(), other.to_decimal()))
        } else {
            Self::Double(doubles(self.to_double(), other.to_double()))
        }
    }
}

impl From<Number> for Bson {
    fn from(number: Number) -> Self {
        match number {
            Number::Int(number) => Self::Int32(number),
            Number::Long(number) => Self::Int64(number),
            Number::Double(number) => Self::Double(number),
            Number::Decimal(number) => decimal::to_bson(number),
        }
    }
}
