//! The devices, times and `_id`s outside which a filter matches nothing.
//!
//! None of these fields can hold an array, so two conditions on one of them intersect.

use std::cmp::{max_by, min_by};

use bson::{Bson, Document};
use sonde_model::order::{compare, type_rank};
use sonde_model::{
    DeviceSet, KeyRange, MAX_TIME, MILLI_NANOS, MIN_TIME, ReadingsSpec, TimeRange, key,
};

use crate::filter::{Comparison, Filter, Predicate};

/// Lists of values for several device fields multiply. Beyond this, later fields narrow nothing.
const MAX_PREFIXES: usize = 100_000;
const NEVER: TimeRange = TimeRange { first: MAX_TIME, last: MIN_TIME };

/// From one value to another, both included.
type Interval = (Bson, Bson);

pub(super) fn devices(filter: &Filter, spec: &ReadingsSpec) -> DeviceSet {
    let (mut ranges, mut prefixes) = (Vec::new(), vec![Vec::new()]);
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

pub(super) fn ids(filter: &Filter) -> Vec<KeyRange> {
    let Some(intervals) = intervals(filter, "_id") else { return vec![KeyRange::all()] };
    let at = |value| KeyRange::with_prefix(key::of(value));
    let ranges =
        intervals.iter().map(|(low, high)| KeyRange { min: at(low).min, max: at(high).max });
    KeyRange::union(ranges.collect())
}

/// Sorted, disjoint intervals that hold every matching value of `field`. `None` for all values.
fn intervals(filter: &Filter, field: &str) -> Option<Vec<Interval>> {
    match filter {
        Filter::And(filters) => {
            filters.iter().filter_map(|f| intervals(f, field)).reduce(intersect)
        }
        Filter::Or(filters) => {
            let branches: Option<Vec<_>> = filters.iter().map(|f| intervals(f, field)).collect();
            Some(union(branches?.into_iter().flatten().collect()))
        }
        Filter::Field(path, Predicate::In(values)) if path.as_str() == field => {
            Some(union(values.iter().map(|value| (value.clone(), value.clone())).collect()))
        }
        Filter::Field(path, Predicate::Compare(comparison, value)) if path.as_str() == field => {
            let (least, greatest) = bracket(value);
            Some(vec![match comparison {
                Comparison::Eq => (value.clone(), value.clone()),
                Comparison::Gt | Comparison::Gte => (value.clone(), greatest),
                Comparison::Lt | Comparison::Lte => (least, value.clone()),
            }])
        }
        _ => None,
    }
}

/// An interval around all that a filter can compare with `value`.
fn bracket(value: &Bson) -> Interval {
    match value {
        Bson::String(_) => ("".into(), Document::new().into()),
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
    let time = time(filter, field);
    if let Filter::And(conjuncts) = filter {
        conjuncts.retain(|conjunct| exact_time(conjunct, field).is_none());
    }
    time
}

fn time(filter: &Filter, field: &str) -> TimeRange {
    let hull = |a: TimeRange, b: TimeRange| match b.is_empty() {
        true => a,
        false => TimeRange { first: a.first.min(b.first), last: a.last.max(b.last) },
    };
    match filter {
        Filter::And(filters) => {
            filters.iter().map(|f| time(f, field)).fold(TimeRange::ALL, overlap)
        }
        Filter::Or(filters) => filters.iter().map(|f| time(f, field)).fold(NEVER, hull),
        Filter::Field(path, Predicate::In(values)) if path.as_str() == field => {
            values.iter().filter_map(|value| compared(Comparison::Eq, value)).fold(NEVER, hull)
        }
        _ => exact_time(filter, field).unwrap_or(TimeRange::ALL),
    }
}

fn overlap(a: TimeRange, b: TimeRange) -> TimeRange {
    TimeRange { first: a.first.max(b.first), last: a.last.min(b.last) }
}

fn exact_time(filter: &Filter, field: &str) -> Option<TimeRange> {
    match filter {
        Filter::Field(path, Predicate::Compare(comparison, value)) if path.as_str() == field => {
            compared(*comparison, value)
        }
        _ => None,
    }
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
    Some(overlap(TimeRange { first, last }, TimeRange::ALL))
}
