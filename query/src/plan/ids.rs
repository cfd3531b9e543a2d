//! The `_id`s of a plain collection outside which a filter matches nothing.
//!
//! A job's rows have `_id: {window, key}`. So a range of windows is a range of `_id`s, and a key is
//! one seek in each window. So is the first field of a compound key.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, bson};
use sonde_model::{KeyRange, MILLI_NANOS, TimeRange, key};

use super::selection::{Interval, intervals, times};
use crate::error::Result;
use crate::filter::{Comparison, Filter, Predicate};
use crate::value::{FieldSet, date};

const WINDOW: &str = "_id.window";

/// The documents to read.
pub struct IdScan {
    pub filter: Filter,
    /// Sorted and disjoint.
    ranges: Vec<KeyRange>,
    /// The keys to seek in each window of those ranges. `None` to read the ranges whole.
    keys: Option<Vec<Interval>>,
    names_key_field: bool,
}

impl IdScan {
    pub(super) fn new(filter: Filter, is_job_output: bool) -> Self {
        let ranges = vec![KeyRange::all()];
        let mut scan = Self { filter, ranges, keys: None, names_key_field: false };
        if let Some(ids) = intervals(&scan.filter, "_id") {
            let ranges = ids.iter().map(|(low, high)| between(low, high));
            scan.ranges =
                KeyRange::union(ranges.map(|it| without_open_ends(it, &scan.filter)).collect());
        } else if is_job_output {
            scan.select_job_rows();
        }
        scan
    }

    fn select_job_rows(&mut self) {
        self.keys = intervals(&self.filter, "_id.key");
        if let Some(keys) = &mut self.keys {
            // A key that is an array matches by its elements.
            let after_arrays = Binary { subtype: BinarySubtype::Generic, bytes: Vec::new() };
            keys.push((bson!([]), after_arrays.into()));
        }
        let mut fields = FieldSet::default();
        self.filter.add_fields_read(&mut fields);
        self.names_key_field = fields.paths().iter().any(|it| it.as_str().starts_with("_id.key."));
        let windows = times(&self.filter, WINDOW, TimeRange::ALL);
        if windows != TimeRange::ALL {
            let first = row_id(date(windows.first), &Bson::MinKey);
            let last = row_id(date(windows.last), &Bson::MaxKey);
            self.ranges = KeyRange::union(vec![between(&first, &last)]);
        }
        if self.names_key_field || windows != TimeRange::ALL {
            self.keys.get_or_insert_with(|| vec![EVERY_KEY]);
        }
    }

    pub(super) fn is_all(&self) -> bool {
        self.keys.is_none() && self.ranges.iter().any(KeyRange::is_all)
    }

    /// The sorted ranges to read. `first_id` gives the least stored key in a range.
    pub fn ranges(
        &self,
        first_id: impl Fn(&KeyRange) -> Result<Option<Vec<u8>>>,
    ) -> Result<Vec<KeyRange>> {
        let Some(keys) = &self.keys else { return Ok(self.ranges.clone()) };
        let filter = &self.filter;
        let mut ranges = Vec::new();
        for mut rest in self.ranges.iter().cloned() {
            while rest.min < rest.max
                && let Some(id) = first_id(&rest)?
            {
                let Some(window) = window_of(&id) else {
                    let stray = KeyRange::with_prefix(id);
                    rest.min = stray.max.clone();
                    ranges.push(stray);
                    continue;
                };
                let within =
                    |(low, high): &Interval| between(&row_id(window, low), &row_id(window, high));
                let time = window.timestamp_millis().saturating_mul(MILLI_NANOS);
                if !times(filter, WINDOW, TimeRange { first: time, last: time }).is_empty() {
                    match self.names_key_field && keys[..] == [EVERY_KEY] {
                        true => narrow(within(&EVERY_KEY), window, filter, &first_id, &mut ranges)?,
                        false => ranges.extend(keys.iter().map(within)),
                    }
                }
                rest.min = within(&EVERY_KEY).max;
            }
        }
        Ok(KeyRange::union(ranges))
    }
}

const EVERY_KEY: Interval = (Bson::MinKey, Bson::MaxKey);

fn row_id(window: DateTime, key: &Bson) -> Bson {
    bson!({ "window": window, "key": key })
}

/// Adds the parts of `rest`, a range of one window, that conditions on a key's first field allow.
fn narrow(
    mut rest: KeyRange,
    window: DateTime,
    filter: &Filter,
    first_id: impl Fn(&KeyRange) -> Result<Option<Vec<u8>>>,
    ranges: &mut Vec<KeyRange>,
) -> Result<()> {
    while rest.min < rest.max
        && let Some((name, value)) = first_id(&rest)?.and_then(|id| first_field_of_key(&id))
        && let Some(wanted) = intervals(filter, &format!("_id.key.{name}"))
    {
        // Less the bytes that end the key and the `_id`, and `cut` more.
        let starting_with = |value: &Bson, cut: usize| {
            let mut prefix = key::of(&row_id(window, &bson!({ &name: value })));
            prefix.truncate(prefix.len() - 2 - cut);
            KeyRange::with_prefix(prefix)
        };
        // Documents sort by their first field's type, then its name, then its value.
        let alike = starting_with(&value, key::of(&value).len() - 1);
        let (min, max) = (alike.min.max(rest.min), alike.max.min(rest.max.clone()));
        let parts = wanted.iter().map(|(low, high)| KeyRange {
            min: starting_with(low, 0).min.max(min.clone()),
            max: starting_with(high, 0).max.min(max.clone()),
        });
        ranges.extend(parts.filter(|part| part.min < part.max));
        rest.min = max;
    }
    ranges.extend((rest.min < rest.max).then_some(rest));
    Ok(())
}

/// `None` unless a filter can match it only by comparing it whole.
fn first_field_of_key(id: &[u8]) -> Option<(String, Bson)> {
    let Bson::Document(mut id) = key::value_at(id, 0)? else { return None };
    let Bson::Document(key) = id.remove("key")? else { return None };
    let (name, value) = key.into_iter().next()?;
    let is_plain = !matches!(value, Bson::Array(_) | Bson::Undefined) && !name.contains('.');
    is_plain.then_some((name, value))
}

/// `None` unless the key is that of a job's row.
fn window_of(id: &[u8]) -> Option<DateTime> {
    let Bson::Document(id) = key::value_at(id, 0)? else { return None };
    id.get_datetime("window").ok().copied().filter(|_| id.keys().eq(["window", "key"]))
}

fn between(low: &Bson, high: &Bson) -> KeyRange {
    let at = |value| KeyRange::with_prefix(key::of(value));
    KeyRange { min: at(low).min, max: at(high).max }
}

/// Intervals include their ends, which `$gt` and `$lt` do not.
fn without_open_ends(mut range: KeyRange, filter: &Filter) -> KeyRange {
    let Filter::And(conjuncts) = filter else { return range };
    for conjunct in conjuncts {
        if let Filter::Field(path, Predicate::Compare(comparison, value)) = conjunct
            && path.as_str() == "_id"
        {
            match comparison {
                Comparison::Gt => range.min = range.min.max(between(value, value).max),
                Comparison::Lt => range.max = range.max.min(between(value, value).min),
                _ => {}
            }
        }
    }
    range
}
