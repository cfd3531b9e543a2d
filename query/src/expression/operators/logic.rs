//! Boolean and conditional operators, which evaluate only the arguments that they need.

use bson::Bson;

use super::{Argument, Operator, Syntax, answer, lazy, mismatch};
use crate::error::{Error, Result};
use crate::expression::parse::parse_all;
use crate::expression::syntax::Named;
use crate::expression::syntax::Need::{Optional, Required};
use crate::expression::{Expr, Variables};
use crate::value::{Value, is_true, present};

pub(super) const OPERATORS: &[Operator] = &[
    lazy!("$and", Syntax::Any, and),
    lazy!("$or", Syntax::Any, or),
    Operator::new("$not", Syntax::Exactly(1), |value| answer(!is_true(value[0].as_ref()))),
    lazy!("$cond", Syntax::Custom(parse_cond), choose),
    lazy!("$switch", Syntax::Custom(parse_switch), choose),
    IF_NULL,
];

pub const IF_NULL: Operator = lazy!("$ifNull", Syntax::Any, if_null).checked(|arguments| {
    let refuse = || Error::invalid(1257300, "$ifNull needs a value and its replacement");
    (arguments.len() >= 2).then_some(()).ok_or_else(refuse)
});

fn and(count: usize, argument: Argument<'_>) -> Result<Value> {
    answer(!any_is(false, count, argument)?)
}

fn or(count: usize, argument: Argument<'_>) -> Result<Value> {
    answer(any_is(true, count, argument)?)
}

fn any_is(truth: bool, count: usize, argument: Argument<'_>) -> Result<bool> {
    for at in 0..count {
        if is_true(argument(at)?.as_ref()) == truth {
            return Ok(true);
        }
    }
    Ok(false)
}

fn if_null(count: usize, argument: Argument<'_>) -> Result<Value> {
    for at in 0..count - 1 {
        let value = argument(at)?;
        if present(value.as_ref()).is_some() {
            return Ok(value);
        }
    }
    argument(count - 1)
}

/// The arguments are pairs of a condition and its result, and then perhaps a default.
fn choose(count: usize, argument: Argument<'_>) -> Result<Value> {
    for pair in 0..count / 2 {
        if is_true(argument(2 * pair)?.as_ref()) {
            return argument(2 * pair + 1);
        }
    }
    if count.is_multiple_of(2) {
        return Err(Error::invalid(40066, "no branch of $switch matches; give it a default"));
    }
    argument(count - 1)
}

fn parse_cond(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    const COND: Named = Named {
        parameters: &[
            ("if", Required(17080)),
            ("then", Required(17081)),
            ("else", Required(17082)),
        ],
        not_object: 16020,
        unknown: 17083,
    };
    match operand {
        Bson::Array(items) if items.len() == 3 => parse_all(items, variables),
        _ => COND.parse(name, operand, variables),
    }
}

fn parse_switch(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    const SWITCH: Named = Named {
        parameters: &[("branches", Required(40068)), ("default", Optional)],
        not_object: 40060,
        unknown: 40067,
    };
    const BRANCH: Named = Named {
        parameters: &[("case", Required(40064)), ("then", Required(40065))],
        not_object: 40062,
        unknown: 40063,
    };
    let given = SWITCH.fields(name, operand)?;
    let branches = match given.get("branches") {
        Some(Bson::Array(branches)) if !branches.is_empty() => branches,
        Some(Bson::Array(_)) => return Err(Error::invalid(40068, "$switch needs a branch")),
        other => return Err(mismatch(name, 40061, "an array of branches", other)),
    };
    let mut arguments = Vec::new();
    for branch in branches {
        arguments.extend(BRANCH.parse("a branch of $switch", branch, variables)?);
    }
    arguments.extend(given.get("default").map(|value| Expr::parse(value, variables)).transpose()?);
    Ok(arguments)
}
