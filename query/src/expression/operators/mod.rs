//! The expression operators. Each family has a file with a table of them, listed in [`FAMILIES`].
//!
//! To add an operator, add a row to its family's table and to docs/expressions.md. This row takes
//! one argument, gives null for null, and fails with MongoDB's code 34435 unless it gets an array:
//!
//! ```text
//! Operator::strict("$reverseArray", 1, |call| list(call.arg(0).array(34435)?.iter().rev()))
//! ```
//!
//! `vector/kernel.rs` has faster forms of the commonest, which is optional.
//!
//! The families import this file whole, for the operator types and the readers that they share.

mod arithmetic;
mod array;
mod bucket;
mod convert;
mod date;
mod logic;
mod math;
mod object;
mod ordering;
mod rounding;
mod search;
mod set;
mod statistics;
mod string;

use bson::Bson;

use super::operator::Syntax::{Any, Between, Custom, Exactly, Named};
use super::operator::{Call, Evaluate, NULL, Operator, answer, parse_named};
use super::{Expr, Variables};
use crate::error::Result;
use crate::value::{Argument, Signature, Value, present};

pub(super) use object::GET_FIELD;
pub use ordering::{FIRST_N, MIN_N};
pub use statistics::parse_percentiles;

const FAMILIES: &[&[Operator]] = &[
    arithmetic::OPERATORS,
    array::OPERATORS,
    convert::OPERATORS,
    date::OPERATORS,
    date::parts::OPERATORS,
    date::format::OPERATORS,
    date::parse::OPERATORS,
    logic::OPERATORS,
    math::OPERATORS,
    object::OPERATORS,
    ordering::OPERATORS,
    rounding::OPERATORS,
    search::OPERATORS,
    set::OPERATORS,
    statistics::OPERATORS,
    string::OPERATORS,
];

pub(super) fn find(name: &str) -> Option<&'static Operator> {
    FAMILIES.iter().copied().flatten().find(|operator| operator.name == name)
}

/// Gives an array of copies of the items.
fn list<'a>(items: impl IntoIterator<Item = &'a Bson>) -> Result<Value> {
    Ok(Some(items.into_iter().cloned().collect()))
}

/// Gives a position as the language does, with -1 for none.
fn position(found: Option<usize>) -> Result<Value> {
    answer(found.map_or(-1, |at| at as i32))
}

/// An argument's value, if it is a constant other than null.
fn constant(argument: &Expr) -> Option<&Bson> {
    match argument {
        Expr::Constant(value) => present(value.as_ref()),
        _ => None,
    }
}

/// Reads an int. A value that is no number fails with `code`, and any other with the next code.
fn index(argument: Argument<'_>, code: i32) -> Result<i64> {
    argument.number(code)?;
    argument.int(code + 1).map(i64::from)
}

/// The start and end of a search by `$indexOfArray` and its relatives, from arguments 2 and 3.
fn search_bounds(call: Call<'_>, [not_int, negative]: [i32; 2]) -> Result<(usize, usize)> {
    let bound = |at: usize, default: usize| {
        let Some(given) = call.args().nth(at) else { return Ok(default) };
        let refuse = |_| given.mismatch(negative, "a position that is not negative");
        usize::try_from(given.int(not_int)?).map_err(refuse)
    };
    Ok((bound(2, 0)?, bound(3, usize::MAX)?))
}

/// The values that an accumulator such as `$sum` reads when it is used as an expression: the
/// elements of a lone array, or else the arguments.
fn operands(values: &[Value]) -> impl Iterator<Item = &Bson> {
    let (elements, values) = match values {
        [Some(Bson::Array(elements))] => (&elements[..], &[][..]),
        _ => (&[][..], values),
    };
    elements.iter().chain(values.iter().flatten())
}
