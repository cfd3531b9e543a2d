//! The devices and times outside which a filter matches nothing.
//!
//! None of these fields can hold an array, so two conditions on one of them intersect. A comparison
//! with a constant inside `$expr` counts too, though it orders values of all types.

use std::cmp::{max_by, min_by};

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document};
use sonde_model::order::{compare, type_rank};
use sonde_model::{DeviceSet, MAX_TIME, MILLI_NANOS, MIN_TIME, ReadingsSpec, TimeRange};

use crate::expression::Expr;
use crate::filter::{Comparison, Filter, Predicate};

/// Lists of values for several device fields multiply. Beyond this, later fields narrow nothing.
const MAX_PREFIXES: usize = 100_000;
const NEVER: TimeRange = TimeRange { first: MAX_TIME, last: MIN_TIME };

/// From one value to another, both included.
pub(super) type Interval = (Bson, Bson);

pub(super) fn devices(filter: &Filter, spec: &ReadingsSpec) -> DeviceSet {
    let mut ranges = Vec::new();
    let mut prefixes = vec![Vec::new()];
    for (index, field) in spec.device_fields.iter().enumerate() {
        let fits = |found: &Vec<_>| index == 0 || found.len() * prefixes.len() <= MAX_PREFIXES;
        let Some(intervals) = intervals(filter, field).filter(fits) else {
            if index == 0 {
                return DeviceSet::all();
            }
            break;
        };
        for prefix in std::mem::take(&mut prefixes) {
            for (low, high) in &intervals {
                if compare(low, high).is_eq() {
                    prefixes.push([&prefix[..], std::slice::from_ref(low)].concat());
                } else {
                    ranges.push(spec.devices_between(&prefix, low, high));
                }
            }
        }
    }
    ranges.extend(prefixes.iter().map(|prefix| spec.devices_with(prefix)));
    DeviceSet::new(ranges)
}

/// The part of a filter or an `$expr` that says something of one field.
enum Condition<'a> {
    All(Vec<Self>),
    Any(Vec<Self>),
    In(&'a [Bson]),
    /// If `is_bracketed`, only values of the operand's type can pass.
    Compare {
        comparison: Comparison,
        operand: &'a Bson,
        is_bracketed: bool,
    },
    Unknown,
}

impl<'a> Condition<'a> {
    fn of(filter: &'a Filter, field: &str) -> Self {
        let each = |filters: &'a [Filter]| filters.iter().map(|f| Self::of(f, field)).collect();
        match filter {
            Filter::And(filters) => Self::All(each(filters)),
            Filter::Or(filters) => Self::Any(each(filters)),
            Filter::Field(path, _) if path.as_str() != field => Self::Unknown,
            Filter::Field(_, Predicate::In(values)) => Self::In(values),
            Filter::Field(_, Predicate::Compare(comparison, operand)) => {
                Self::Compare { comparison: *comparison, operand, is_bracketed: true }
            }
            Filter::Expr(expr) => Self::of_expr(expr, field),
            _ => Self::Unknown,
        }
    }

    fn of_expr(expr: &'a Expr, field: &str) -> Self {
        use Comparison::{Eq, Gt, Gte, Lt, Lte};
        let Expr::Call(operator, arguments) = expr else { return Self::Unknown };
        let each = || arguments.iter().map(|argument| Self::of_expr(argument, field)).collect();
        let (forward, backward) = match (operator.name, &arguments[..]) {
            ("$and", _) => return Self::All(each()),
            ("$or", _) => return Self::Any(each()),
            ("$in", [value, Expr::Constant(Some(Bson::Array(list)))]) if value.is_field(field) => {
                return Self::In(list);
            }
            ("$eq", _) => (Eq, Eq),
            ("$gt", _) => (Gt, Lt),
            ("$gte", _) => (Gte, Lte),
            ("$lt", _) => (Lt, Gt),
            ("$lte", _) => (Lte, Gte),
            _ => return Self::Unknown,
        };
        let (comparison, operand) = match &arguments[..] {
            [value, Expr::Constant(Some(operand))] if value.is_field(field) => (forward, operand),
            [Expr::Constant(Some(operand)), value] if value.is_field(field) => (backward, operand),
            _ => return Self::Unknown,
        };
        Self::Compare { comparison, operand, is_bracketed: false }
    }

    fn intervals(&self) -> Option<Vec<Interval>> {
        match self {
            Self::All(conditions) => {
                conditions.iter().filter_map(Self::intervals).reduce(intersect)
            }
            Self::Any(conditions) => {
                let branches: Option<Vec<_>> = conditions.iter().map(Self::intervals).collect();
                Some(union(branches?.into_iter().flatten().collect()))
            }
            Self::In(values) => {
                Some(union(values.iter().map(|value| (value.clone(), value.clone())).collect()))
            }
            &Self::Compare { comparison, operand, is_bracketed } => {
                let (least, greatest) =
                    if is_bracketed { bracket(operand) } else { (Bson::MinKey, Bson::MaxKey) };
                Some(vec![match comparison {
                    Comparison::Eq => (operand.clone(), operand.clone()),
                    Comparison::Gt | Comparison::Gte => (operand.clone(), greatest),
                    Comparison::Lt | Comparison::Lte => (least, operand.clone()),
                }])
            }
            Self::Unknown => None,
        }
    }

    /// A range around the times in `within` that pass.
    fn times(&self, within: TimeRange) -> TimeRange {
        let hull = |a: TimeRange, b: TimeRange| match b.is_empty() {
            true => a,
            false => TimeRange { first: a.first.min(b.first), last: a.last.max(b.last) },
        };
        match self {
            Self::All(conditions) => conditions.iter().fold(within, |left, one| one.times(left)),
            Self::Any(conditions) => conditions.iter().map(|c| c.times(within)).fold(NEVER, hull),
            Self::In(values) => {
                let instants = values.iter().filter_map(|value| compared(Comparison::Eq, value));
                instants.map(|instant| instant.intersection(within)).fold(NEVER, hull)
            }
            &Self::Compare { comparison, operand, .. } => {
                compared(comparison, operand).map_or(within, |passing| passing.intersection(within))
            }
            Self::Unknown => within,
        }
    }

    /// Whether every time in [`Self::times`] passes.
    fn is_time_range(&self) -> bool {
        match self {
            Self::All(conditions) => conditions.iter().all(Self::is_time_range),
            Self::Compare { operand, .. } => operand.as_datetime().is_some(),
            _ => false,
        }
    }
}

/// Sorted, disjoint intervals that hold every matching value of `field`. `None` for all values.
pub(super) fn intervals(filter: &Filter, field: &str) -> Option<Vec<Interval>> {
    Condition::of(filter, field).intervals()
}

/// An interval around all that a filter can compare with `value`.
fn bracket(value: &Bson) -> Interval {
    match value {
        Bson::String(_) => ("".into(), Document::new().into()),
        Bson::DateTime(_) => (DateTime::MIN.into(), DateTime::MAX.into()),
        Bson::ObjectId(_) => [0, 0xff].map(|byte| ObjectId::from_bytes([byte; 12]).into()).into(),
        _ if type_rank(value) == type_rank(&Bson::Int32(0)) => {
            (f64::NAN.into(), f64::INFINITY.into())
        }
        _ => (Bson::MinKey, Bson::MaxKey),
    }
}

fn union(mut intervals: Vec<Interval>) -> Vec<Interval> {
    intervals.sort_by(|a, b| compare(&a.0, &b.0));
    intervals.dedup_by(|next, kept| {
        let joins = compare(&next.0, &kept.1).is_le();
        if joins && compare(&next.1, &kept.1).is_gt() {
            std::mem::swap(&mut next.1, &mut kept.1);
        }
        joins
    });
    intervals
}

fn intersect(a: Vec<Interval>, b: Vec<Interval>) -> Vec<Interval> {
    let mut both = Vec::new();
    for (low, high) in &a {
        let from = b.partition_point(|other| compare(&other.1, low).is_lt());
        for other in b[from..].iter().take_while(|other| compare(&other.0, high).is_le()) {
            let low = max_by(low, &other.0, |a, b| compare(a, b));
            both.push((low.clone(), min_by(high, &other.1, |a, b| compare(a, b)).clone()));
        }
    }
    both
}

/// The times that can match. Removes from a flat `And` the comparisons that say no more than that.
pub(super) fn take_time(filter: &mut Filter, field: &str) -> TimeRange {
    let time = times(filter, field, TimeRange::ALL);
    if let Filter::And(conjuncts) = filter {
        conjuncts.retain(|conjunct| !Condition::of(conjunct, field).is_time_range());
        for conjunct in conjuncts {
            if let Filter::Expr(expr) = conjunct {
                drop_time_range(expr, field);
            }
        }
    }
    time
}

/// The same within an `$and` that also says other things.
fn drop_time_range(expr: &mut Expr, field: &str) {
    if let Expr::Call(operator, arguments) = expr
        && operator.name == "$and"
    {
        arguments.retain(|argument| !Condition::of_expr(argument, field).is_time_range());
        arguments.iter_mut().for_each(|argument| drop_time_range(argument, field));
    }
}

/// A range around the times in `within` that can match, for a field that is always a date.
pub fn times(filter: &Filter, field: &str, within: TimeRange) -> TimeRange {
    Condition::of(filter, field).times(within)
}

/// The nanoseconds that pass a comparison with a date, once floored to the millisecond.
fn compared(comparison: Comparison, value: &Bson) -> Option<TimeRange> {
    let millis = value.as_datetime()?.timestamp_millis();
    let start = millis.clamp(MIN_TIME / MILLI_NANOS - 1, MAX_TIME / MILLI_NANOS + 1) * MILLI_NANOS;
    let end = start + MILLI_NANOS;
    let (first, last) = match comparison {
        Comparison::Eq => (start, end - 1),
        Comparison::Gt => (end, MAX_TIME),
        Comparison::Gte => (start, MAX_TIME),
        Comparison::Lt => (MIN_TIME, start - 1),
        Comparison::Lte => (MIN_TIME, end - 1),
    };
    Some(TimeRange { first, last }.intersection(TimeRange::ALL))
}
