//! A value in 16 bytes, for arrays that hold one for each row or group. A `Bson` takes over 100.

use bson::Bson;
use sonde_model::{Dictionary, Kind};

use super::{Value, compare_representations, footprint};

#[derive(Clone, Debug, Default)]
pub enum Scalar {
    #[default]
    Missing,
    /// Of a kind that needs no dictionary.
    Cell(Kind, i64),
    Boxed(Box<Bson>),
}

impl Scalar {
    pub const NULL: Self = Self::Cell(Kind::Null, 0);

    #[inline]
    pub fn value(&self) -> Value {
        match self {
            Self::Missing => None,
            Self::Cell(kind, cell) => kind.value(*cell, &Dictionary::default()),
            Self::Boxed(value) => Some((**value).clone()),
        }
    }

    #[inline]
    pub fn double(number: f64) -> Self {
        Self::Cell(Kind::Double, number.to_bits() as i64)
    }

    /// Calls a function on the value without cloning it.
    #[inline]
    pub fn with<T>(&self, function: impl FnOnce(Option<&Bson>) -> T) -> T {
        match self {
            Self::Boxed(value) => function(Some(value)),
            _ => function(self.value().as_ref()),
        }
    }

    /// Applies a test to the value without cloning it. `None` if it is missing.
    #[inline]
    pub fn test(&self, test: impl FnOnce(&Bson) -> bool) -> Option<bool> {
        self.with(|value| value.map(test))
    }

    /// Whether the two have one value, in one representation: `1` and `1.0` differ.
    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Missing, Self::Missing) => true,
            (Self::Cell(a_kind, a), Self::Cell(b_kind, b)) => a_kind == b_kind && a == b,
            (Self::Boxed(a), Self::Boxed(b)) => {
                sonde_model::order::compare(a, b).is_eq() && compare_representations(a, b).is_eq()
            }
            _ => false,
        }
    }

    pub fn heap_bytes(&self) -> usize {
        if let Self::Boxed(value) = self { footprint(value) } else { 0 }
    }
}

impl From<Value> for Scalar {
    #[inline]
    fn from(value: Value) -> Self {
        match value {
            None => Self::Missing,
            Some(Bson::Double(number)) => Self::Cell(Kind::Double, number.to_bits() as i64),
            Some(Bson::Int32(number)) => Self::Cell(Kind::Int32, number.into()),
            Some(Bson::Int64(number)) => Self::Cell(Kind::Int64, number),
            Some(Bson::Boolean(flag)) => Self::Cell(Kind::Bool, flag.into()),
            Some(Bson::DateTime(date)) => Self::Cell(Kind::Date, date.timestamp_millis()),
            Some(Bson::Null) => Self::Cell(Kind::Null, 0),
            Some(other) => Self::Boxed(Box::new(other)),
        }
    }
}
