//! An expression of a pipeline, with what is known about its values.

use bson::{Bson, DateTime, doc};
use sonde_model::Types;

use crate::value::{DAY, Interval, MILLI, Type, Value};

/// A chain of subqueries that each read a column twice would double a term at every step.
const MAX_OPERATORS: usize = 500;
/// A double holds every integer of so many bits.
const EXACT_BITS: u32 = 53;

/// How a term spells SQL's null. A `$group` tells a missing part of its key from a null one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Nulls {
    Never,
    Missing,
    MissingOrNull,
}

/// Dates and local times are BSON dates, as if their clock were UTC's. An interval is milliseconds.
/// A double may be stored as an integer.
#[derive(Clone, Debug)]
pub struct Term {
    pub expr: Bson,
    pub kind: Type,
    pub nulls: Nulls,
    /// Whether its values must first be converted to its type, which happens only as they are read.
    pub is_converted: bool,
    /// NaN is the least number in a pipeline, and the greatest in SQL.
    pub may_be_nan: bool,
    /// An integer has at most this many.
    pub bits: u32,
    /// How many operators it has.
    pub operators: usize,
}

impl Term {
    /// A field that has only values of that type, and none that needs care.
    pub fn field(path: &str, kind: Type, nulls: Nulls) -> Self {
        Self {
            expr: format!("${path}").into(),
            kind,
            nulls,
            is_converted: false,
            may_be_nan: false,
            bits: Types::INTEGER_BITS,
            operators: 0,
        }
    }

    /// The same values, once a stage has put them in a field.
    pub fn moved_to(&self, path: &str) -> Self {
        let nulls = if self.nulls == Nulls::Never { Nulls::Never } else { Nulls::MissingOrNull };
        Self { expr: format!("${path}").into(), nulls, operators: 0, ..self.clone() }
    }

    pub(super) fn constant(value: &Value, kind: Type) -> Option<Self> {
        let date =
            |micros: i64| (micros % MILLI == 0).then(|| DateTime::from_millis(micros / MILLI));
        let mut term = Self::field("", kind, Nulls::Never);
        let value: Bson = match *value {
            Value::Null => {
                term.nulls = Nulls::MissingOrNull;
                Bson::Null
            }
            Value::Bool(truth) => truth.into(),
            Value::Integer(number) => {
                term.bits = u64::BITS - number.unsigned_abs().leading_zeros();
                i32::try_from(number).map_or(number.into(), Bson::Int32)
            }
            Value::Double(number) => {
                term.may_be_nan = !number.is_finite();
                number.into()
            }
            Value::Text(ref text) => text.into(),
            Value::Date(day) => date(i64::from(day).checked_mul(DAY)?)?.into(),
            Value::Timestamp(micros) | Value::TimestampTz(micros) => date(micros)?.into(),
            Value::Interval(own) if Interval::between(own.length(), 0).ok()? == own => {
                date(own.length())?.timestamp_millis().into()
            }
            Value::Interval(_) | Value::Time(_) => return None,
        };
        Some(Self { expr: doc! { "$literal": value }.into(), ..term })
    }

    /// An expression that is null only where one of its operands is.
    pub(super) fn of(expr: impl Into<Bson>, kind: Type, operands: &[&Self]) -> Option<Self> {
        let operators = 1 + operands.iter().map(|it| it.operators).sum::<usize>();
        let is_nullable = operands.iter().any(|it| it.nulls != Nulls::Never);
        (operators <= MAX_OPERATORS).then(|| Self {
            expr: expr.into(),
            kind,
            nulls: if is_nullable { Nulls::MissingOrNull } else { Nulls::Never },
            is_converted: false,
            may_be_nan: kind == Type::Double && operands.iter().any(|it| it.may_be_nan),
            bits: operands.iter().map(|it| it.bits).max().unwrap_or(0),
            operators,
        })
    }

    /// The same for one operator on the operands.
    pub(super) fn call(operator: &str, kind: Type, operands: &[&Self]) -> Option<Self> {
        let arguments = Vec::from_iter(operands.iter().map(|it| it.expr.clone()));
        Self::of(doc! { operator: arguments }, kind, operands)
    }

    pub fn nullable(self) -> Self {
        Self { nulls: Nulls::MissingOrNull, ..self }
    }

    pub(super) fn fits_a_double(&self) -> bool {
        self.bits <= EXACT_BITS
    }

    /// Its dotted path, if it is just a field.
    pub(super) fn path(&self) -> Option<&str> {
        self.expr.as_str()?.strip_prefix('$').filter(|path| !path.starts_with('$'))
    }

    pub fn as_constant(&self) -> Option<&Bson> {
        self.expr.as_document()?.get("$literal")
    }

    /// An expression for `IS NOT NULL`.
    pub(super) fn is_present(&self) -> Bson {
        doc! { "$gt": [&self.expr, null] }.into()
    }

    /// An expression in which a missing value and a null one are alike.
    pub(super) fn as_key(&self) -> Bson {
        match self.nulls {
            Nulls::MissingOrNull => doc! { "$ifNull": [&self.expr, null] }.into(),
            Nulls::Never | Nulls::Missing => self.expr.clone(),
        }
    }
}
