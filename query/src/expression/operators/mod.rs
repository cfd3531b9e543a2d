//! The expression operators. Each family has a file with a table of them, listed in [`FAMILIES`].

mod arithmetic;
mod array;
mod bucket;
mod comparison;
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

use bson::{Bson, DateTime};

use super::Expr;
use super::syntax::Syntax;
use crate::error::{Error, Result};
use crate::value::{Number, Value, present, type_name, whole};

const FAMILIES: &[&[Operator]] = &[
    arithmetic::OPERATORS,
    array::OPERATORS,
    comparison::OPERATORS,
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

pub(super) use logic::IF_NULL;
pub(super) use object::GET_FIELD;

pub(super) fn find(name: &str) -> Option<&'static Operator> {
    FAMILIES.iter().copied().flatten().find(|operator| operator.name == name)
}

/// Evaluates the argument at a position.
type Argument<'a> = &'a dyn Fn(usize) -> Result<Value>;
/// Gets the number of arguments, and evaluates those that it needs.
type Lazy = fn(usize, Argument<'_>) -> Result<Value>;
/// Whether the result holds still while the first argument runs from one date to another.
type Stillness = fn(&[Value], i64, i64) -> Option<bool>;

#[derive(Debug)]
pub struct Operator {
    pub name: &'static str,
    pub(super) syntax: Syntax,
    /// Refuses bad constant arguments before any document is read.
    pub(super) check: fn(&[Expr]) -> Result<()>,
    /// Gets as many values as `syntax` allows, and depends on nothing else.
    apply: fn(&[Value]) -> Result<Value>,
    pub lazy: Option<Lazy>,
    holds_still: Option<Stillness>,
    pub shortcut: Shortcut,
}

/// An operator that evaluates only the arguments that it needs.
macro_rules! lazy {
    ($name:literal, $syntax:expr, $apply:expr) => {
        Operator {
            lazy: Some($apply),
            ..Operator::new($name, $syntax, |all| $apply(all.len(), &|at| Ok(all[at].clone())))
        }
    };
}
use lazy;

impl Operator {
    const fn new(name: &'static str, syntax: Syntax, apply: fn(&[Value]) -> Result<Value>) -> Self {
        let shortcut = Shortcut::None;
        Self { name, syntax, check: |_| Ok(()), apply, lazy: None, holds_still: None, shortcut }
    }

    const fn with(self, shortcut: Shortcut) -> Self {
        Self { shortcut, ..self }
    }

    const fn checked(self, check: fn(&[Expr]) -> Result<()>) -> Self {
        Self { check, ..self }
    }

    const fn still_if(self, test: Stillness) -> Self {
        Self { holds_still: Some(test), ..self }
    }

    pub fn apply(&self, arguments: &[Value]) -> Result<Value> {
        (self.apply)(arguments)
    }

    /// Whether it may leave an argument unevaluated, so that an argument's error need not be the
    /// call's. If none fails, `apply` gives the right answer all the same.
    pub fn is_lazy(&self) -> bool {
        self.lazy.is_some()
    }

    /// Whether every date from the first argument to `latest`, put in its place, gives one result.
    /// This holds for results that come round again, such as `$hour`, and when clocks change.
    pub fn is_constant_between(&self, arguments: &[Value], latest: DateTime) -> bool {
        let (Some(test), Some(Some(Bson::DateTime(first)))) = (self.holds_still, arguments.first())
        else {
            return false;
        };
        test(arguments, first.timestamp_millis(), latest.timestamp_millis()) == Some(true)
    }
}

/// What a scan may assume about an operator, to avoid applying it to every reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortcut {
    None,
    /// On doubles it folds its arguments from the left with this operation.
    Doubles(Arithmetic),
    /// If two values as its first argument give one result, so does every value between them.
    Stepwise,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
}

const NULL: Result<Value> = Ok(Some(Bson::Null));

fn answer(value: impl Into<Bson>) -> Result<Value> {
    Ok(Some(value.into()))
}

/// The first `N` arguments, unless one of them is null or missing.
fn all_present<const N: usize>(arguments: &[Value]) -> Option<[&Bson; N]> {
    let mut values = [&Bson::Null; N];
    for (value, argument) in values.iter_mut().zip(arguments) {
        *value = present(argument.as_ref())?;
    }
    Some(values)
}

/// Whether an optional argument is null, as opposed to given or left out.
fn is_null(argument: &Value) -> bool {
    matches!(argument, Some(Bson::Null | Bson::Undefined))
}

/// An argument's value, if it is a constant other than null.
fn constant(argument: &Expr) -> Option<&Bson> {
    match argument {
        Expr::Constant(value) => present(value.as_ref()),
        _ => None,
    }
}

/// Says what `subject` must be, and what it is.
pub(super) fn mismatch<'a>(
    subject: &str,
    code: i32,
    wanted: &str,
    found: impl Into<Option<&'a Bson>>,
) -> Error {
    let found = match found.into() {
        None => "a missing value".into(),
        Some(value @ Bson::String(text)) if text.len() <= 64 => format!("the string {value}"),
        Some(value) if Number::of(value).is_some() => format!("the {} {value}", type_name(value)),
        Some(value) => format!("a value of type {}", type_name(value)),
    };
    Error::invalid(code, format!("{subject} needs {wanted}, not {found}"))
}

fn number(subject: &str, code: i32, value: &Bson) -> Result<Number> {
    Number::of(value).ok_or_else(|| mismatch(subject, code, "a number", value))
}

/// A number of any type that is exactly an int.
pub(super) fn int<'a>(subject: &str, code: i32, value: impl Into<Option<&'a Bson>>) -> Result<i32> {
    let value = value.into();
    let int = value.and_then(whole).and_then(|whole| whole.try_into().ok());
    int.ok_or_else(|| mismatch(subject, code, "a whole number that fits 32 bits", value))
}

fn string<'a>(subject: &str, code: i32, value: impl Into<Option<&'a Bson>>) -> Result<&'a str> {
    let value = value.into();
    value.and_then(Bson::as_str).ok_or_else(|| mismatch(subject, code, "a string", value))
}

fn array<'a>(subject: &str, code: i32, value: impl Into<Option<&'a Bson>>) -> Result<&'a [Bson]> {
    match value.into() {
        Some(Bson::Array(items)) => Ok(items),
        other => Err(mismatch(subject, code, "an array", other)),
    }
}

/// The bounds of a search by `$indexOfArray` and its kin, which are its third and fourth arguments.
fn search_bounds(name: &str, codes: [i32; 2], arguments: &[Value]) -> Result<(usize, usize)> {
    let bound = |at: usize, default: usize| {
        let Some(value) = arguments.get(at).map(Option::as_ref) else { return Ok(default) };
        let refuse = |_| mismatch(name, codes[1], "a position that is not negative", value);
        usize::try_from(int(name, codes[0], value)?).map_err(refuse)
    };
    Ok((bound(2, 0)?, bound(3, usize::MAX)?))
}

/// A position as the language gives it, which is -1 for none.
fn position(found: Option<usize>) -> Result<Value> {
    answer(found.map_or(-1, |at| at as i32))
}
