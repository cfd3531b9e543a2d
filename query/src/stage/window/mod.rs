//! Stages that look at a row's neighbours: `$setWindowFields`, `$densify` and `$fill`.
//!
//! `$setWindowFields` sorts its rows by partition and then by `sortBy`, and holds one partition at
//! a time: the rows, which may spill, and in memory a column with each function's input. Every
//! function becomes a [`Cursor`] over its column, which gives the rows' results one after another.
//!
//! A window's two ends only move forward. So a cursor takes in each row once and lets it go once,
//! and a row costs O(1) or O(log n) however wide the window is, plus the size of its result.
//!
//! A window by device and time needs no sort, since readings are stored in that order. A scan then
//! gives whole partitions to `vector`, which runs the commonest functions on cells.

mod aggregate;
mod densify;
mod fields;
mod fill;
mod frame;
mod ordered;
mod output;
mod series;
mod sliding;
mod vector;

use std::ops::Range;
use std::rc::Rc;

use bson::{Bson, DateTime};

pub use fields::WindowFields;

use super::{Parser, bounds};
use crate::error::Result;
use crate::value::calendar::{Unit, Zone};
use crate::value::{FieldPath, Options, Scalar};

pub(super) const STAGES: &[(&str, Parser)] =
    &[("$setWindowFields", fields::parse), ("$densify", densify::parse), ("$fill", fill::parse)];

/// A value for each row of a partition.
type Column = Rc<Vec<Scalar>>;

/// Gives a function's result for a row. It is asked for each row of one partition, in order.
type Cursor<'a> = Box<dyn FnMut(usize) -> Result<Bson> + 'a>;

/// Gives a function's result for a window. Neither end of the next window may be earlier.
type Aggregate<'a> = Box<dyn FnMut(Range<usize>) -> Result<Bson> + 'a>;

/// A column's value, with missing as null.
fn value_at(column: &[Scalar], row: usize) -> Bson {
    column[row].value().unwrap_or(Bson::Null)
}

/// Windows and `$densify` count time in UTC.
fn add_time(date: DateTime, amount: i64, unit: Unit) -> Result<Bson> {
    let sum = Zone::UTC.add(date.timestamp_millis(), unit, amount);
    let refuse = || invalid!(5166406, "a date overflowed; use a smaller step or window");
    Ok(DateTime::from_millis(sum.ok_or_else(refuse)?).into())
}

/// Whether one dotted path is the other, or lies inside it.
fn is_within(inner: &str, outer: &str) -> bool {
    inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn partition_fields<'a>(options: &Options<'a>) -> Result<Vec<FieldPath>> {
    let names = |value: &'a Bson| value.as_array()?.iter().map(Bson::as_str).collect();
    let names: Option<Vec<_>> = options.optional("partitionByFields", "field names", names)?;
    names.into_iter().flatten().map(bounds::output_path).collect()
}
