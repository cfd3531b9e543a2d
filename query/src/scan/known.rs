//! What an expression gives for many readings, from the least and greatest value of each field.

use std::cell::Cell;
use std::cmp::Ordering;

use bson::{Bson, Document};
use sonde_model::order::compare;
use sonde_model::{BUCKET_NANOS, Span, TimeRange};

use crate::error::Error;
use crate::expression::{Expr, Operator, Shortcut};
use crate::value::{FieldPath, Scalar, Value, date, whole};

pub(super) enum Known {
    Always(Value),
    /// Finite numbers or dates, from one to the other.
    Between([Bson; 2]),
}

type Fields<'a> = &'a dyn Fn(&FieldPath) -> Option<Known>;

impl Known {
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
            Ordering::Equal => Self::Always(Some(a)),
            Ordering::Less => Self::Between([a, b]),
            Ordering::Greater => Self::Between([b, a]),
        })
    }

    pub fn constant(self) -> Option<Value> {
        if let Self::Always(value) = self { Some(value) } else { None }
    }

    /// `None` if nothing is known, or some reading may fail.
    pub fn of(expr: &Expr, fields: Fields<'_>) -> Option<Self> {
        match expr {
            Expr::Constant(value) => Some(Self::Always(value.clone())),
            Expr::Field(path) => fields(path),
            Expr::Call(operator, arguments) => {
                let known: Vec<_> = arguments.iter().map(|a| Self::of(a, fields)).collect();
                let whole = || Self::of_call(operator, &known);
                let lazily = || Self::of_lazy_call(operator, &known);
                whole().or_else(lazily).or_else(|| Self::of_rounding_down(expr, &known, fields))
            }
            _ => assemble(expr, |inner| Self::of(inner, fields)?.constant()).map(Self::Always),
        }
    }

    /// For a call whose arguments are all known, and constant but for one at most.
    fn of_call(operator: &Operator, arguments: &[Option<Self>]) -> Option<Self> {
        let (mut values, mut varying) = (Vec::with_capacity(arguments.len()), None);
        for (at, argument) in arguments.iter().enumerate() {
            values.push(match argument.as_ref()? {
                Self::Always(value) => value.clone(),
                Self::Between(_) if varying.is_some() => return None,
                Self::Between([low, high]) => {
                    varying = Some((at, low, high));
                    Some(low.clone())
                }
            });
        }
        let at_low = operator.apply(&values).ok()?;
        let Some((at, low, high)) = varying else { return Some(Self::Always(at_low)) };
        if let (0, Bson::DateTime(latest)) = (at, high)
            && operator.is_constant_between(&values, *latest)
        {
            return Some(Self::Always(at_low));
        }
        values[at] = Some(high.clone());
        let at_high = || operator.apply(&values).ok().flatten();
        let is_level = match (operator.name, at) {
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
        is_level.then_some(Self::Always(at_low))
    }

    /// For a call such as `$cond`, which is known if the arguments that it looks at are.
    fn of_lazy_call(operator: &Operator, arguments: &[Option<Self>]) -> Option<Self> {
        let is_unknown = Cell::new(false);
        let value = operator.lazy()?(arguments.len(), &|at| match &arguments[at] {
            Some(Self::Always(value)) => Ok(value.clone()),
            _ => {
                is_unknown.set(true);
                Err(Error::internal("an argument varies"))
            }
        });
        value.ok().filter(|_| !is_unknown.get()).map(Self::Always)
    }

    /// For `x - x mod n`. The remainder is known only within one step, where that stays the same.
    fn of_rounding_down(expr: &Expr, known: &[Option<Self>], fields: Fields<'_>) -> Option<Self> {
        let (Expr::Call(subtract, _), [x, remainder]) = (expr, arguments_of("$subtract", expr)?)
        else {
            return None;
        };
        let [Some(Self::Between([least, _])), Some(Self::Between([rest, _]))] = known else {
            return None;
        };
        let path = counted(x).filter(|&path| {
            arguments_of("$mod", remainder).and_then(|both| counted(both.first()?)) == Some(path)
        })?;
        let is_whole = !matches!(fields(path)?, Self::Between([Bson::Double(_), _]));
        let difference = subtract.apply(&[Some(least.clone()), Some(rest.clone())]);
        difference.ok().filter(|_| is_whole).map(Self::Always)
    }
}

/// The field whose whole number or milliseconds the expression gives.
fn counted(expr: &Expr) -> Option<&FieldPath> {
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
pub(super) fn assemble(expr: &Expr, value: impl Fn(&Expr) -> Option<Value>) -> Option<Value> {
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

/// The 5-minute buckets that a range touches.
pub(super) fn whole_buckets(time: TimeRange) -> TimeRange {
    let [first, last] = [time.first, time.last].map(|time| Span::Bucket.start(time));
    TimeRange { first, last: last + (BUCKET_NANOS - 1) }
}

/// An expression's value throughout a range, if it is constant there and reads only the time.
pub(super) fn throughout(
    expr: &Expr,
    time: TimeRange,
    is_time: impl Fn(&FieldPath) -> bool,
) -> Option<Scalar> {
    let dates = |path: &FieldPath| {
        is_time(path).then(|| Known::between(date(time.first).into(), date(time.last).into()))?
    };
    Known::of(expr, &dates)?.constant().map(Scalar::from)
}
