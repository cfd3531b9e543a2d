//! The accumulators of `$group`.
//!
//! One [`States`] holds an accumulator's state for every group, in a flat array. No result depends
//! on the order in which values arrive, so states merge across threads and shards in any order.
//! For `{$avg: "$t"}`, with one group:
//!
//! ```text
//! shard 1: add(20), add(22)  ->  partial: sum 42, count 2  -+->  merge, merge  ->  finish: 24
//! shard 2: add(30)           ->  partial: sum 30, count 1  -+
//! ```
//!
//! To add one, list it in `function.rs`, implement [`States`], and add arms to `Function::states`,
//! `Accumulator::reads` and stage/window/aggregate.rs.

mod deviation;
mod extreme;
mod function;
mod objects;
mod percentile;
mod pick;
mod set;
mod total;

use std::any::Any;
use std::cmp::Ordering::{Greater, Less};

use bson::Bson;
use sonde_model::{ColumnSummaries, Dictionary, Kind, Summary};

pub use function::Function;
pub use pick::{By, Pick, Size};
pub use total::is_counted;

use crate::error::{Error, Result, code};
use crate::expression::{Expr, Variables};
use crate::value::Argument;
use crate::vector::Run;
use deviation::Deviations;
pub use deviation::can_use_squares;

/// What an accumulator needs of its values, which tells a scan when a summary will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    /// How many there are, of each type.
    Presence,
    /// The count and sum of the numbers.
    Total,
    Extremes,
    /// The value of least rank.
    First,
    Last,
    /// Every value but missing ones, in any order. A summary serves where they are all the same.
    Values,
    /// Every value, each with its rank. No summary serves.
    Sequence,
}

/// One output field of a `$group`.
#[derive(Clone, Debug)]
pub struct Accumulator {
    pub field: String,
    pub argument: Expr,
    pub function: Function,
}

impl Accumulator {
    pub fn parse(field: &str, source: &Bson, variables: &Variables) -> Result<Self> {
        let subject = format!("{field:?} in $group");
        let mut call = source.as_document().into_iter().flatten().peekable();
        let Some((name, operand)) = call.next_if(|(name, _)| name.starts_with('$')) else {
            bail!(40234, r#"{subject} must be an accumulator, such as {{"$first": "$field"}}"#);
        };
        ensure!(!field.contains('.'), 40235, "{subject} cannot have a dot in its name");
        ensure!(!field.starts_with('$'), 40236, "{subject} cannot have a name that starts with $");
        ensure!(call.next().is_none(), 40238, "{subject} must have exactly one accumulator");
        if operand.as_array().is_some() {
            bail!(40237, "{subject} gives {name} an array, but it takes one argument");
        }
        let Some(parsed) = Function::parse(name, operand, variables) else {
            return Err(Error::unsupported(15952, "accumulator", name, Function::names()));
        };
        let (function, argument) = parsed?;
        Ok(Self { field: field.into(), argument, function })
    }

    pub fn count(field: &str) -> Self {
        Self { field: field.into(), argument: Expr::Constant(None), function: Function::Count }
    }

    /// Tells the accumulator its group's `_id`, from which an `n` may be computed.
    pub fn with_id(mut self, id: &Expr) -> Self {
        if let (Function::Pick(Pick { size: Size::ByGroup(_), .. }), Expr::Array(parts)) =
            (&self.function, &mut self.argument)
        {
            parts.push(id.clone());
        }
        self
    }

    pub fn reads(&self) -> Reads {
        match &self.function {
            Function::Count | Function::Sum | Function::Average => Reads::Total,
            Function::CountValues => Reads::Presence,
            Function::Min | Function::Max => Reads::Extremes,
            Function::First => Reads::First,
            Function::Last => Reads::Last,
            Function::Set { .. } | Function::Deviation { .. } | Function::Percentiles(_) => {
                Reads::Values
            }
            Function::Pick(Pick { by: By::Value, .. }) => Reads::Values,
            Function::Pick(_) | Function::Push { .. } | Function::MergeObjects => Reads::Sequence,
        }
    }

    pub fn needs_rank(&self) -> bool {
        matches!(self.reads(), Reads::First | Reads::Last | Reads::Sequence)
    }

    /// The `$first` or `$last` that gives the same answer on rows whose ranks start with `field`,
    /// if this is a `$top` or `$bottom` sorted by it alone.
    pub fn as_first_or_last(&self, field: &str) -> Option<Self> {
        let (Function::Pick(pick), Expr::Array(parts)) = (&self.function, &self.argument) else {
            return None;
        };
        let (By::Sort(keys), Size::One) = (&pick.by, &pick.size) else { return None };
        let [key] = &keys[..] else { return None };
        let function =
            if key.descending == pick.greatest { Function::First } else { Function::Last };
        let argument =
            parts.first().filter(|_| parts.get(1).is_some_and(|by| by.is_field(field)))?.clone();
        Some(Self { field: self.field.clone(), argument, function })
    }

    pub fn states(&self) -> Box<dyn States> {
        self.function.states()
    }
}

impl Function {
    pub fn states(&self) -> Box<dyn States> {
        match self {
            Self::Count => Box::<total::Counts>::default(),
            Self::CountValues => Box::<total::ValueCounts>::default(),
            Self::Sum => Box::<total::Totals>::default(),
            Self::Average => Box::new(total::Totals::averages()),
            Self::Min => Box::new(extreme::MinOrMax::new(Less)),
            Self::Max => Box::new(extreme::MinOrMax::new(Greater)),
            Self::First => Box::new(extreme::FirstOrLast::new(Less)),
            Self::Last => Box::new(extreme::FirstOrLast::new(Greater)),
            Self::Push { flatten } => Box::new(pick::Picks::all(*flatten)),
            Self::Pick(pick) => Box::new(pick::Picks::new(pick.clone())),
            Self::Set { flatten } => Box::new(set::Sets::new(*flatten)),
            Self::MergeObjects => Box::<objects::Objects>::default(),
            &Self::Deviation { sample } => Box::new(Deviations { sample, moments: Vec::new() }),
            Self::Percentiles(wanted) => Box::new(percentile::Histograms::new(wanted.clone())),
        }
    }
}

/// One accumulator's state for each of the groups `0..n`.
///
/// The bulk methods carry no ranks, so they are not for accumulators that need those.
pub trait States: Send + Any {
    /// Adds empty groups until there are `groups` in all.
    fn grow_to(&mut self, groups: usize);

    fn add(&mut self, group: usize, value: Option<&Bson>, rank: &[u8]);

    fn add_repeated(&mut self, group: usize, value: Option<&Bson>, times: u32) {
        (0..times).for_each(|_| self.add(group, value, &[]));
    }

    /// Adds cells of a kind that needs no dictionary.
    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        for &cell in cells {
            self.add(group, kind.value(cell, &Dictionary::default()).as_ref(), &[]);
        }
    }

    /// Adds each run of cells to the group that is its code.
    fn add_runs(&mut self, runs: &[Run], kind: Kind, cells: &[i64]) {
        Run::ranges(runs).for_each(|(group, rows)| self.add_cells(group, kind, &cells[rows]));
    }

    /// Adds a value once for each row of some runs, to the group that is the run's code.
    fn add_constant(&mut self, runs: &[Run], value: Option<&Bson>) {
        Run::ranges(runs)
            .for_each(|(group, rows)| self.add_repeated(group, value, rows.len() as u32));
    }

    /// Adds the cells that a summary stands for, if the accumulator reads totals or extremes.
    /// The default adds only the minimum and the maximum, so a `Reads::Total` must override it.
    #[inline(always)]
    fn add_summary(&mut self, group: usize, kind: Kind, summary: &Summary) {
        self.add_cells(group, kind, &[summary.min, summary.max]);
    }

    /// Adds each `chosen` summary of a column to the one of `groups` beside it.
    fn add_summaries(&mut self, groups: &[u32], column: &ColumnSummaries, chosen: &[u32]) {
        for (&group, &at) in groups.iter().zip(chosen) {
            self.add_summary(group as usize, column.field.kind, &column.nth(at as usize));
        }
    }

    /// A group's state, for [`Self::merge`] on another thread or node.
    fn partial(&self, group: usize) -> Bson {
        self.finish(group)
    }

    /// `None` if `partial` is not a state of this accumulator.
    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()>;

    /// Merges each group of the same accumulator on another thread into the one of `groups` at its place.
    fn merge_all(&mut self, other: Box<dyn States>, groups: &[u32]) -> Option<()> {
        let mut pairs = groups.iter().enumerate();
        pairs.try_for_each(|(from, &into)| self.merge(into as usize, &other.partial(from)))
    }

    fn finish(&self, group: usize) -> Bson;

    /// Approximates the results of groups `0..count` as doubles, which may tie but never reorder.
    /// `None` unless each result is an integer, a double or null.
    fn estimates(&self, count: usize) -> Option<Vec<f64>> {
        let mut estimates = Vec::with_capacity(count);
        for group in 0..count {
            estimates.push(self.estimate(group)?.max(f64::NEG_INFINITY));
        }
        Some(estimates)
    }

    /// One group's estimate. NaN stands for null, which sorts first.
    #[inline(always)]
    fn estimate(&self, group: usize) -> Option<f64> {
        estimate(&self.finish(group))
    }

    fn heap_bytes(&self) -> usize;

    /// Fails if a value was one that the accumulator refuses. Ask after adding, before finishing.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// The elements of a value given to an operator that joins arrays.
pub fn elements<'a>(operator: &'a str, value: &'a Bson) -> Result<&'a [Bson]> {
    Argument::new(operator, value).array(code::TYPE_MISMATCH)
}

fn downcast<T: States>(states: Box<dyn States>) -> Option<Box<T>> {
    (states as Box<dyn Any>).downcast().ok()
}

fn binary(bytes: &[u8]) -> Bson {
    Bson::Binary(bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: bytes.into() })
}

#[inline(always)]
fn estimate(result: &Bson) -> Option<f64> {
    match *result {
        Bson::Double(number) => Some(number),
        Bson::Int32(number) => Some(number.into()),
        Bson::Int64(number) => Some(number as f64),
        Bson::Null => Some(f64::NAN),
        _ => None,
    }
}
