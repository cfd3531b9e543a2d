//! Interval arithmetic: bounds an expression's values from the least and greatest of each field.
//!
//! If a summary's `t` lies from 21 to 24, then `t / 10` lies from 2.1 to 2.4, and `floor(t / 10)`
//! is constant. So the summary belongs whole to one group of that key.

use std::cell::Cell;
use std::cmp::Ordering;

use bson::{Bson, Document};
use sonde_model::TimeRange;
use sonde_model::order::compare;

use crate::error::Error;
use crate::expression::{Expr, Operator, Shortcut};
use crate::value::{FieldPath, Scalar, Value, date, whole};

pub(super) enum Bounds {
    Constant(Value),
    /// Finite numbers or dates, from one to the other.
    Between([Bson; 2]),
}

type Fields<'a> = &'a dyn Fn(&FieldPath) -> Option<Bounds>;

impl Bounds {
    /// For values that lie between these two, in either order, and share their type.
    pub fn between(a: Bson, b: Bson) -> Option<Self> {
        let ends = match (&a, &b) {
            (Bson::Double(a), Bson::Double(b)) if a.is_finite() && b.is_finite() => a.total_cmp(b),
            (Bson::Int32(_), Bson::Int32(_))
            | (Bson::Int64(_), Bson::Int64(_))
            | (Bson::DateTime(_), Bson::DateTime(_)) => compare(&a, &b),
            _ => return None,
        };
        Some(match ends {
            Ordering::Equal => Self::Constant(Some(a)),
            Ordering::Less => Self::Between([a, b]),
            Ordering::Greater => Self::Between([b, a]),
        })
    }

    pub fn constant(self) -> Option<Value> {
        if let Self::Constant(value) = self { Some(value) } else { None }
    }

    /// `None` if nothing is known, or some reading may fail.
    pub fn of(expr: &Expr, fields: Fields<'_>) -> Option<Self> {
        match expr {
            Expr::Constant(value) => Some(Self::Constant(value.clone())),
            Expr::Field(path) => fields(path),
            Expr::Call(operator, arguments) => {
                let bounds: Vec<_> = arguments.iter().map(|a| Self::of(a, fields)).collect();
                let whole = || Self::of_call(operator, &bounds);
                let lazily = || Self::of_lazy_call(operator, &bounds);
                whole().or_else(lazily).or_else(|| Self::of_rounding_down(expr, &bounds, fields))
            }
            _ => assemble(expr, |inner| Self::of(inner, fields)?.constant()).map(Self::Constant),
        }
    }

    /// For a call whose arguments are all known, and constant but for one at most.
    fn of_call(operator: &Operator, arguments: &[Option<Self>]) -> Option<Self> {
        let mut values = Vec::with_capacity(arguments.len());
        let mut varying = None;
        for (at, argument) in arguments.iter().enumerate() {
            values.push(match argument.as_ref()? {
                Self::Constant(value) => value.clone(),
                Self::Between(_) if varying.is_some() => return None,
                Self::Between([low, high]) => {
                    varying = Some((at, low, high));
                    Some(low.clone())
                }
            });
        }
        let at_low = operator.apply(&values).ok()?;
        let Some((at, low, high)) = varying else { return Some(Self::Constant(at_low)) };
        if let (0, Bson::DateTime(latest)) = (at, high)
            && operator.is_constant_between(&values, *latest)
        {
            return Some(Self::Constant(at_low));
        }
        values[at] = Some(high.clone());
        let at_high = || operator.apply(&values).ok().flatten();
        let is_constant = match (operator.name, at) {
            ("$gt" | "$gte" | "$lt" | "$lte" | "$cmp", _) => at_low == at_high(),
            (_, 0) if operator.shortcut == Shortcut::Stepwise => at_low == at_high(),
            ("$eq" | "$ne", _) => {
                let other = values[1 - at].as_ref()?;
                compare(low, other) == compare(high, other)
            }
            ("$isNumber", _) => true,
            _ if is_monotonic(operator, at, &values, low) => {
                return Self::between(at_low?, at_high()?);
            }
            _ => false,
        };
        is_constant.then_some(Self::Constant(at_low))
    }

    /// For a call such as `$cond`, which is known if the arguments that it looks at are.
    fn of_lazy_call(operator: &Operator, arguments: &[Option<Self>]) -> Option<Self> {
        let is_unknown = Cell::new(false);
        let value = operator.lazy()?(arguments.len(), &|at| match &arguments[at] {
            Some(Self::Constant(value)) => Ok(value.clone()),
            _ => {
                is_unknown.set(true);
                Err(Error::internal("an argument varies"))
            }
        });
        value.ok().filter(|_| !is_unknown.get()).map(Self::Constant)
    }

    /// For `x - x mod n`. The remainder is known only within one step, where that stays the same.
    fn of_rounding_down(expr: &Expr, bounds: &[Option<Self>], fields: Fields<'_>) -> Option<Self> {
        let (Expr::Call(subtract, _), [x, remainder]) = (expr, arguments_of("$subtract", expr)?)
        else {
            return None;
        };
        let [Some(Self::Between([least, _])), Some(Self::Between([rest, _]))] = bounds else {
            return None;
        };
        let path = integer_field(x).filter(|&path| {
            arguments_of("$mod", remainder).and_then(|both| integer_field(both.first()?))
                == Some(path)
        })?;
        let is_whole = !matches!(fields(path)?, Self::Between([Bson::Double(_), _]));
        let difference = subtract.apply(&[Some(least.clone()), Some(rest.clone())]);
        difference.ok().filter(|_| is_whole).map(Self::Constant)
    }
}

/// The field whose whole number or milliseconds the expression gives.
fn integer_field(expr: &Expr) -> Option<&FieldPath> {
    match (expr, arguments_of("$toLong", expr), arguments_of("$subtract", expr)) {
        (Expr::Field(path), ..) | (_, Some([Expr::Field(path)]), _) => Some(path),
        (.., Some([Expr::Field(path), Expr::Constant(Some(Bson::DateTime(origin)))])) => {
            (origin.timestamp_millis() == 0).then_some(path)
        }
        _ => None,
    }
}

fn arguments_of<'e>(name: &str, expr: &'e Expr) -> Option<&'e [Expr]> {
    let Expr::Call(operator, arguments) = expr else { return None };
    (operator.name == name).then_some(arguments)
}

/// Whether the result only rises, or only falls, as argument `at` goes from `low` to its value.
fn is_monotonic(operator: &Operator, at: usize, values: &[Value], low: &Bson) -> bool {
    match (operator.name, at) {
        ("$add" | "$subtract" | "$multiply", _) => true,
        ("$divide" | "$floor" | "$ceil" | "$trunc" | "$round", 0) => true,
        ("$toLong" | "$toInt" | "$toDouble" | "$toDate", 0) => true,
        // Months differ in length, and so do a zone's days.
        ("$dateAdd" | "$dateSubtract", 0) => {
            let unit = values[1].as_ref().and_then(Bson::as_str);
            values[3].is_none() && !matches!(unit, Some("month" | "quarter" | "year"))
        }
        ("$mod", 0) => {
            let quotient = |value: &Bson| {
                let number = whole(value).filter(|_| !matches!(value, Bson::Double(_)))?;
                // Beyond this, a divisor that is a double would round it.
                (number.unsigned_abs() < 1 << 53).then_some(())?;
                number.checked_div(whole(values[1].as_ref()?)?)
            };
            quotient(low).is_some() && quotient(low) == values[0].as_ref().and_then(quotient)
        }
        _ => false,
    }
}

/// The value of an object or an array, given those of its parts.
pub(super) fn assemble(
    expr: &Expr,
    mut value: impl FnMut(&Expr) -> Option<Value>,
) -> Option<Value> {
    match expr {
        Expr::Object(fields) => {
            let mut document = Document::new();
            for (name, field) in fields {
                document.extend(value(field)?.map(|value| (name.clone(), value)));
            }
            Some(Some(document.into()))
        }
        Expr::Array(items) => {
            let values = items.iter().map(|item| Some(value(item)?.unwrap_or(Bson::Null)));
            Some(Some(Bson::Array(values.collect::<Option<_>>()?)))
        }
        _ => None,
    }
}

/// The value throughout a range of an expression that reads only the time, if it is constant there.
pub(super) fn throughout(expr: &Expr, time: TimeRange) -> Option<Scalar> {
    let dates = |_: &FieldPath| Bounds::between(date(time.first).into(), date(time.last).into());
    Bounds::of(expr, &dates)?.constant().map(Scalar::from)
}
