//! Tests of one field's value.

use std::cmp::Ordering;

use bson::{Bson, Document};
use sonde_model::Decimal;
use sonde_model::order::{compare, type_rank};

use super::Filter;
use crate::value::{FieldPath, Number, Pattern, Reached, whole};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Eq,
    Gt,
    Gte,
    Lt,
    Lte,
}

#[derive(Clone, Debug)]
pub enum Predicate {
    Compare(Comparison, Bson),
    /// Equal to one of these, which are sorted.
    In(Vec<Bson>),
    Regex(Pattern),
    Exists,
    /// BSON's numbers for the types.
    Type(Vec<u8>),
    Mod {
        divisor: i64,
        remainder: i64,
    },
    /// Whether `all` or any of the bits at `positions` are `set`, or else clear.
    Bits {
        positions: Vec<usize>,
        all: bool,
        set: bool,
    },
    Size(usize),
    /// `$elemMatch` with operators.
    Element(Box<Filter>),
    /// `$elemMatch` with fields.
    ElementFields(Box<Filter>),
}

impl Comparison {
    pub fn holds(self, order: Ordering) -> bool {
        match self {
            Self::Eq => order.is_eq(),
            Self::Gt => order.is_gt(),
            Self::Gte => order.is_ge(),
            Self::Lt => order.is_lt(),
            Self::Lte => order.is_le(),
        }
    }

    /// Values compare only within their type, and NaN only with itself.
    fn accepts(self, value: &Bson, operand: &Bson) -> bool {
        let comparable = type_rank(value) == type_rank(operand) && is_nan(value) == is_nan(operand);
        (comparable || matches!(operand, Bson::MinKey | Bson::MaxKey))
            && self.holds(compare(value, operand))
    }
}

fn is_nan(value: &Bson) -> bool {
    match value {
        Bson::Double(number) => number.is_nan(),
        Bson::Decimal128(number) => Decimal::unpack(number).is_err_and(f64::is_nan),
        _ => false,
    }
}

impl Predicate {
    /// The comparison, if it is with a number that a double holds exactly.
    pub fn threshold(&self) -> Option<(Comparison, f64)> {
        match self {
            Self::Compare(how, Bson::Int32(bound)) => Some((*how, f64::from(*bound))),
            Self::Compare(how, Bson::Double(bound)) if !bound.is_nan() => Some((*how, *bound)),
            _ => None,
        }
    }

    /// Whether any value that the path reaches passes.
    pub fn accepts_at(&self, path: &FieldPath, document: &Document) -> bool {
        path.any(document, &mut |reached| match reached {
            Reached::Field(value) => self.accepts(value),
            Reached::Element(element) => self.accepts_whole(element),
            Reached::DeadEnd => false,
        })
    }

    /// Whether a field passes. An array does if it, or one of its elements, does.
    pub fn accepts(&self, value: Option<&Bson>) -> bool {
        match (self, value) {
            (Self::Compare(..) | Self::In(_), None) => self.accepts_whole(&Bson::Null),
            (_, None) => false,
            (Self::Size(_) | Self::Element(_) | Self::ElementFields(_), Some(value)) => {
                self.accepts_whole(value)
            }
            (_, Some(value @ Bson::Array(items))) => {
                items.iter().chain([value]).any(|item| self.accepts_whole(item))
            }
            (_, Some(value)) => self.accepts_whole(value),
        }
    }

    pub(super) fn accepts_whole(&self, value: &Bson) -> bool {
        let elements = || value.as_array().into_iter().flatten();
        match self {
            Self::Compare(comparison, operand) => comparison.accepts(value, operand),
            Self::In(values) => values.binary_search_by(|known| compare(known, value)).is_ok(),
            Self::Regex(pattern) => pattern.accepts(value),
            Self::Exists => true,
            Self::Type(types) => types.contains(&(value.element_type() as u8)),
            Self::Mod { divisor, remainder } => Number::of(value)
                .and_then(Number::truncated)
                .is_some_and(|number| number.wrapping_rem(*divisor) == *remainder),
            Self::Bits { positions, all, set } => {
                let mut passes = positions.iter().map(|&at| bit(value, at) == Some(*set));
                bit(value, 0).is_some() && if *all { passes.all(|p| p) } else { passes.any(|p| p) }
            }
            Self::Size(size) => value.as_array().is_some_and(|items| items.len() == *size),
            Self::Element(filter) => elements().any(|item| filter.matches_element(item)),
            // Only `$expr` can fail, and it is not allowed in here.
            Self::ElementFields(filter) => elements().any(|item| match item {
                Bson::Document(fields) => filter.matches(fields).unwrap_or(false),
                Bson::Array(items) => filter.matches(&by_position(items)).unwrap_or(false),
                _ => false,
            }),
        }
    }

    /// The answer for all values of one type from `min` to `max`, if it is the same for all. The
    /// type is a number's, a date's or a boolean's.
    pub fn accepts_range(&self, min: &Bson, max: &Bson) -> Option<bool> {
        let none_within = |values: &[Bson]| {
            let next = values.get(values.partition_point(|value| compare(value, min).is_lt()));
            next.is_none_or(|next| compare(next, max).is_gt()).then_some(false)
        };
        match self {
            Self::Compare(Comparison::Eq, operand) => none_within(std::slice::from_ref(operand)),
            Self::In(values) => none_within(values),
            Self::Compare(..) if is_nan(min) => None,
            Self::Mod { .. } | Self::Bits { .. } => None,
            _ => Some(self.accepts_whole(min)).filter(|&low| low == self.accepts_whole(max)),
        }
    }
}

fn by_position(items: &[Bson]) -> Document {
    items.iter().enumerate().map(|(at, item)| (at.to_string(), item.clone())).collect()
}

/// A number's sign extends without end, and binary data is followed by zeros.
fn bit(value: &Bson, at: usize) -> Option<bool> {
    match value {
        Bson::Binary(data) => Some(data.bytes.get(at / 8).is_some_and(|b| b >> (at % 8) & 1 == 1)),
        _ => whole(value).map(|number| number >> at.min(63) & 1 == 1),
    }
}
