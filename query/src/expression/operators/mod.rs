//! The expression operators. Each family has a file with a table of them, listed in [`FAMILIES`].

mod arithmetic;
mod bucket;
mod comparison;
mod date;

use super::Expr;
use crate::error::Result;
use crate::value::Value;

const FAMILIES: &[&[Operator]] = &[arithmetic::OPERATORS, comparison::OPERATORS, date::OPERATORS];

pub(super) fn all() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.iter().copied().flatten()
}

#[derive(Debug)]
pub struct Operator {
    pub name: &'static str,
    pub(super) syntax: Syntax,
    /// Refuses bad constant arguments before any document is read.
    pub(super) check: fn(&[Expr]) -> Result<()>,
    /// Gets as many values as `syntax` allows, and depends on nothing else.
    pub apply: fn(&[Value]) -> Result<Value>,
    pub shortcut: Shortcut,
}

impl Operator {
    const fn new(name: &'static str, syntax: Syntax, apply: fn(&[Value]) -> Result<Value>) -> Self {
        Self { name, syntax, check: |_| Ok(()), apply, shortcut: Shortcut::None }
    }

    const fn with(self, shortcut: Shortcut) -> Self {
        Self { shortcut, ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Syntax {
    Any,
    Exactly(usize),
    /// An object. The numbers are error codes, and a parameter that has one is required.
    Named {
        parameters: &'static [(&'static str, Option<i32>)],
        not_object: i32,
        unknown: i32,
    },
}

/// What a scan may assume about an operator, to avoid applying it to every reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    None,
    /// On doubles it folds its arguments from the left with this operation.
    Doubles(Arithmetic),
    /// If two dates as its first argument give one result, so does every date between them.
    Stepwise,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
}
