//! What each update operator does to one field.

use std::cmp::Ordering;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bson::{Bson, Timestamp, doc};
use sonde_cluster::clock;
use sonde_model::order::compare;

use super::arrays::ArrayChange;
use super::path::Path;
use super::positions::is_positional;
use crate::error::{Error, Result, bad, code};
use crate::expression::Variables;
use crate::value::{Number, type_name};

type Parser = fn(&Bson, &Variables) -> Result<Operator>;
type Bitwise = fn(i64, i64) -> i64;

pub const OPERATORS: [(&str, Parser); 15] = [
    ("$set", |value, _| Ok(Operator::Set(value.clone()))),
    ("$setOnInsert", |value, _| Ok(Operator::SetOnInsert(value.clone()))),
    ("$unset", |_, _| Ok(Operator::Unset)),
    ("$inc", |by, _| Ok(Operator::Arithmetic(Number::add, number("$inc", by)?))),
    ("$mul", |by, _| Ok(Operator::Arithmetic(Number::multiply, number("$mul", by)?))),
    ("$min", |value, _| Ok(Operator::Extreme(Ordering::Less, value.clone()))),
    ("$max", |value, _| Ok(Operator::Extreme(Ordering::Greater, value.clone()))),
    ("$rename", |operand, _| rename(operand)),
    ("$currentDate", |operand, _| current_date(operand)),
    ("$bit", |operand, _| bit(operand)),
    ("$push", |operand, _| ArrayChange::push(operand).map(Operator::Array)),
    ("$addToSet", |operand, _| ArrayChange::add_to_set(operand).map(Operator::Array)),
    ("$pop", |operand, _| ArrayChange::pop(operand).map(Operator::Array)),
    ("$pull", |operand, variables| ArrayChange::pull(operand, variables).map(Operator::Array)),
    ("$pullAll", |operand, _| ArrayChange::pull_all(operand).map(Operator::Array)),
];

pub enum Operator {
    Set(Bson),
    SetOnInsert(Bson),
    Unset,
    Arithmetic(fn(Number, Number) -> Number, Number),
    /// Sets the value if it compares so with the field's.
    Extreme(Ordering, Bson),
    /// At a `$rename`'s source, where it only keeps other operators away.
    RenameTo(Path),
    /// At its target, where it does the work.
    RenameFrom(Path),
    CurrentDate,
    CurrentTimestamp,
    Bit(Vec<(Bitwise, Number)>),
    Array(ArrayChange),
}

impl Operator {
    /// The value to set at `path`, if any. What the operator removes, it removes here.
    pub fn apply(&self, path: &Path, root: &mut Bson, is_insert: bool) -> Result<Option<Bson>> {
        let mistyped = |code, wanted: &str, found: &Bson| {
            let found = type_name(found);
            invalid!(code, "the update needs {wanted} at {path}, but found a value of type {found}")
        };
        Ok(match self {
            Self::Set(value) => Some(value.clone()),
            Self::SetOnInsert(value) => is_insert.then(|| value.clone()),
            Self::Unset => path.remove(root).and(None),
            Self::Arithmetic(combine, operand) => {
                let old = path.get(root)?.unwrap_or(&Bson::Int32(0));
                let old = Number::of(old)
                    .ok_or_else(|| mistyped(code::TYPE_MISMATCH, "a number", old))?;
                let new = combine(old, *operand);
                if old.to_long().and(operand.to_long()).is_some() && new.to_long().is_none() {
                    return Err(bad(format!(
                        "{path} would overflow a long; use a double or a decimal"
                    )));
                }
                Some(new.into())
            }
            Self::Extreme(wanted, value) => {
                let wins = path.get(root)?.is_none_or(|old| compare(value, old) == *wanted);
                wins.then(|| value.clone())
            }
            Self::RenameTo(_) => None,
            Self::RenameFrom(source) => {
                let is_in_array = |end: &Path| end.first_array(root).is_some_and(|it| it.0 != *end);
                if source.get(root)?.is_some() && (is_in_array(source) || is_in_array(path)) {
                    return Err(bad(format!(
                        "$rename cannot move {source} to {path} through an array; use a pipeline"
                    )));
                }
                source.remove(root)
            }
            Self::CurrentDate => Some(clock::now().into()),
            Self::CurrentTimestamp => {
                static COUNT: AtomicU32 = AtomicU32::new(1);
                let time = (clock::now().timestamp_millis() / 1000) as u32;
                Some(Timestamp { time, increment: COUNT.fetch_add(1, Relaxed) }.into())
            }
            Self::Bit(steps) => {
                let old = path.get(root)?.unwrap_or(&Bson::Int32(0));
                let start =
                    integer(old).ok_or_else(|| mistyped(code::BAD_VALUE, "an integer", old))?;
                let step = |value: Number, (combine, mask): &(Bitwise, Number)| {
                    let [a, b] = [value, *mask].map(|it| it.to_long().unwrap_or_default());
                    let is_long = !matches!((value, mask), (Number::Int(_), Number::Int(_)));
                    Number::integer(combine(a, b).into(), is_long)
                };
                Some(steps.iter().fold(start, step).into())
            }
            Self::Array(change) => match (path.get(root)?, change) {
                (None, _) => change.creates().then(|| change.apply(Vec::new()).into()),
                (Some(Bson::Array(items)), _) => Some(change.apply(items.clone()).into()),
                (Some(other), ArrayChange::Pop { .. }) => {
                    return Err(mistyped(code::TYPE_MISMATCH, "an array", other));
                }
                (Some(other), _) => return Err(mistyped(code::BAD_VALUE, "an array", other)),
            },
        })
    }

    /// The other half of a `$rename` whose source is `path`.
    pub fn counterpart(&self, path: &Path) -> Result<Option<(Path, Self)>> {
        let Self::RenameTo(target) = self else { return Ok(None) };
        if path.0.starts_with(&target.0) || target.0.starts_with(&path.0) {
            return Err(bad(format!("$rename needs separate paths, not {path} and {target}")));
        } else if path.0.iter().chain(&target.0).any(|name| is_positional(name)) {
            return Err(bad(format!("$rename cannot move {path} to {target}; use a pipeline")));
        }
        Ok(Some((target.clone(), Self::RenameFrom(path.clone()))))
    }
}

fn number(operator: &str, operand: &Bson) -> Result<Number> {
    let message = || format!("{operator} needs a number, not {operand}");
    Number::of(operand).ok_or_else(|| Error::invalid(code::TYPE_MISMATCH, message()))
}

fn integer(value: &Bson) -> Option<Number> {
    Number::of(value).filter(|number| number.to_long().is_some())
}

fn rename(operand: &Bson) -> Result<Operator> {
    let target = operand.as_str().filter(|target| !target.contains('\0'));
    let target = target.ok_or_else(|| bad(format!("$rename needs a new name, not {operand}")))?;
    Path::parse(target).map(Operator::RenameTo)
}

fn current_date(operand: &Bson) -> Result<Operator> {
    let asks_for = |name: &str| operand.as_document() == Some(&doc! { "$type": name });
    if operand.as_bool().is_some() || asks_for("date") {
        Ok(Operator::CurrentDate)
    } else if asks_for("timestamp") {
        Ok(Operator::CurrentTimestamp)
    } else {
        Err(bad(format!("$currentDate needs true, or a $type of date or timestamp, not {operand}")))
    }
}

fn bit(operand: &Bson) -> Result<Operator> {
    let step = |(name, mask): (&String, &Bson)| {
        let combine: Bitwise = match name.as_str() {
            "and" => |a, b| a & b,
            "or" => |a, b| a | b,
            "xor" => |a, b| a ^ b,
            _ => return None,
        };
        Some((combine, integer(mask)?))
    };
    let steps = operand.as_document().filter(|steps| !steps.is_empty());
    let steps = steps.and_then(|steps| steps.iter().map(step).collect::<Option<_>>());
    let refuse = || bad(format!("$bit needs and, or or xor set to an integer, not {operand}"));
    steps.map(Operator::Bit).ok_or_else(refuse)
}
