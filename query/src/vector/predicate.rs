//! Tests a vector with a filter's predicate.

use bson::Bson;
use sonde_model::{Kind, cell_to_f64};

use super::{Cells, Vector};
use crate::filter::{Comparison, Predicate};
use crate::value::Scalar;

impl Vector {
    /// Whether a field with each of the `len` values passes.
    pub fn passes(&self, predicate: &Predicate, len: usize) -> Vec<bool> {
        let accepts = |value: &Scalar| value.with(|value| predicate.accepts(value));
        let Self::Cells(cells) = self else { return self.flags(len, accepts) };
        match (cells.kind, predicate, predicate.threshold()) {
            (Kind::Double, _, Some((how, bound))) => {
                compare(cells, how, bound, cell_to_f64, accepts)
            }
            // AVX2 has no instruction that turns longs into doubles.
            (Kind::Int32 | Kind::Int64, _, Some((how, bound)))
                if bound.abs() < 1e15 && bound.fract() == 0.0 =>
            {
                compare(cells, how, bound as i64, |cell| cell, accepts)
            }
            // A long that no double holds exactly is still on the same side of a small bound.
            (Kind::Int32 | Kind::Int64, _, Some((how, bound))) if bound.abs() < 1e15 => {
                compare(cells, how, bound, |cell| cell as f64, accepts)
            }
            (Kind::Date, Predicate::Compare(how, Bson::DateTime(bound)), _) => {
                compare(cells, *how, bound.timestamp_millis(), |cell| cell, accepts)
            }
            (_, Predicate::Exists, _) => cells.flags(|_| true, accepts),
            (kind, Predicate::Compare(Comparison::Eq, Bson::Null), _) => {
                cells.flags(|_| kind == Kind::Null, accepts)
            }
            _ => self.flags(len, accepts),
        }
    }
}

/// One loop for each comparison, so that each compiles to vector instructions.
fn compare<T: PartialOrd + Copy>(
    cells: &Cells,
    comparison: Comparison,
    bound: T,
    value: impl Fn(i64) -> T,
    accepts: impl Fn(&Scalar) -> bool,
) -> Vec<bool> {
    match comparison {
        Comparison::Eq => cells.flags(|cell| value(cell) == bound, accepts),
        Comparison::Gt => cells.flags(|cell| value(cell) > bound, accepts),
        Comparison::Gte => cells.flags(|cell| value(cell) >= bound, accepts),
        Comparison::Lt => cells.flags(|cell| value(cell) < bound, accepts),
        Comparison::Lte => cells.flags(|cell| value(cell) <= bound, accepts),
    }
}
