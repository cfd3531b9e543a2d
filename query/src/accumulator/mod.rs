//! The accumulators of `$group`.
//!
//! One [`States`] holds an accumulator's state for every group, in a flat array. No result depends
//! on the order in which values arrive, so states merge across threads and shards in any order.

mod count;
mod edge;
mod extreme;
mod total;

use bson::{Bson, Document};
use sonde_model::{Dictionary, Kind, Summary};

use crate::error::{Error, Result, code};
use crate::expression::{Expr, Variables};

const OPERATORS: &[Operator] = &[
    Operator { name: "$sum", reads: Reads::Total, states: total::sums },
    Operator { name: "$avg", reads: Reads::Total, states: total::averages },
    Operator { name: "$min", reads: Reads::Extremes, states: extreme::minima },
    Operator { name: "$max", reads: Reads::Extremes, states: extreme::maxima },
    Operator { name: "$first", reads: Reads::First, states: edge::firsts },
    Operator { name: "$last", reads: Reads::Last, states: edge::lasts },
    COUNT,
];
const COUNT: Operator = Operator { name: "$count", reads: Reads::Total, states: count::counts };

#[derive(Debug)]
struct Operator {
    name: &'static str,
    reads: Reads,
    states: fn() -> Box<dyn States>,
}

/// What an accumulator needs of its values, which tells a scan when a summary will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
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
    operator: &'static Operator,
}

impl Accumulator {
    pub fn parse(field: &str, source: &Bson, variables: &Variables) -> Result<Self> {
        let refuse =
            |code, why: &str| Err(Error::invalid(code, format!("{field:?} in $group {why}")));
        let call = source.as_document().and_then(|call| call.iter().next());
        let Some((name, operand)) = call.filter(|(name, _)| name.starts_with('$')) else {
            return refuse(40234, "must be an accumulator, such as {\"$first\": \"$field\"}");
        };
        if field.contains('.') {
            return refuse(40235, "cannot have a dot in its name");
        } else if field.starts_with('$') {
            return refuse(40236, "cannot have a name that starts with $");
        } else if source.as_document().is_some_and(|call| call.len() > 1) {
            return refuse(40238, "must have exactly one accumulator");
        } else if operand.as_array().is_some() {
            return refuse(40237, &format!("gives {name} an array, but it takes one argument"));
        }
        let Some(operator) = OPERATORS.iter().find(|operator| operator.name == name) else {
            let known = OPERATORS.iter().map(|operator| operator.name);
            return Err(Error::unsupported(15952, "accumulator", name, known));
        };
        match (operator.name, operand) {
            ("$sum", Bson::Int32(1)) => Ok(Self::count(field)),
            ("$count", _) if operand.as_document().is_some_and(Document::is_empty) => {
                Ok(Self::count(field))
            }
            ("$count", _) => refuse(code::TYPE_MISMATCH, "must be written {\"$count\": {}}"),
            _ => Ok(Self {
                field: field.into(),
                argument: Expr::parse(operand, variables)?,
                operator,
            }),
        }
    }

    pub fn count(field: &str) -> Self {
        Self { field: field.into(), argument: Expr::Constant(None), operator: &COUNT }
    }

    pub fn reads(&self) -> Reads {
        self.operator.reads
    }

    pub fn needs_rank(&self) -> bool {
        matches!(self.reads(), Reads::First | Reads::Last | Reads::Sequence)
    }

    /// The `$first` or `$last` that gives the same answer on rows whose ranks start with `field`,
    /// if this is a `$top` or `$bottom` sorted by it alone.
    pub fn as_edge(&self, _field: &str) -> Option<Self> {
        None
    }

    pub fn states(&self) -> Box<dyn States> {
        (self.operator.states)()
    }
}

/// One accumulator's state for each of the groups `0..n`.
///
/// The three bulk methods carry no ranks, so they are not for accumulators that need those.
pub trait States: Send {
    /// Adds a group that has seen nothing.
    fn push(&mut self);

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

    /// Adds the cells that a summary stands for, if the accumulator reads totals or extremes.
    fn add_summary(&mut self, group: usize, kind: Kind, summary: &Summary) {
        self.add_cells(group, kind, &[summary.min, summary.max]);
    }

    /// A group's state, for [`Self::merge`] on another thread or node.
    fn partial(&self, group: usize) -> Bson;

    /// `None` if `partial` is not a state of this accumulator.
    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()>;

    fn finish(&self, group: usize) -> Bson;

    fn heap_bytes(&self) -> usize;

    /// Fails if a value was one that the accumulator refuses. Ask after adding, before finishing.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

fn binary(bytes: &[u8]) -> Bson {
    Bson::Binary(bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: bytes.into() })
}
