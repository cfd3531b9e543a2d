//! Comparisons, and the boolean and conditional operators.

use std::cmp::Ordering;

use super::*;
use crate::expression::operator::IF_NULL;
use crate::value::is_true;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$eq", Exactly(2), |call| answer(compare(call).is_eq())),
    Operator::new("$ne", Exactly(2), |call| answer(compare(call).is_ne())),
    Operator::new("$gt", Exactly(2), |call| answer(compare(call).is_gt())),
    Operator::new("$gte", Exactly(2), |call| answer(compare(call).is_ge())),
    Operator::new("$lt", Exactly(2), |call| answer(compare(call).is_lt())),
    Operator::new("$lte", Exactly(2), |call| answer(compare(call).is_le())),
    Operator::new("$cmp", Exactly(2), |call| answer(compare(call) as i32)),
    Operator::new("$not", Exactly(1), |call| answer(!is_true(call.arg(0).value))),
    Operator::short_circuit("$and", Any, |count, each| answer(!any_is(false, count, each)?)),
    Operator::short_circuit("$or", Any, |count, each| answer(any_is(true, count, each)?)),
    Operator::short_circuit("$cond", Custom(parse_cond), choose),
    Operator::short_circuit("$switch", Custom(parse_switch), choose),
    IF_NULL,
];

const COND: Signature =
    Signature::new(16020, 17083).requires(&[("if", 17080), ("then", 17081), ("else", 17082)]);
const SWITCH: Signature =
    Signature::new(40060, 40067).requires(&[("branches", 40068)]).accepts(&["default"]);
const BRANCH: Signature =
    Signature::new(40062, 40063).requires(&[("case", 40064), ("then", 40065)]);

/// Unlike a filter's comparison, this orders values of any two types, and missing is below null.
fn compare(call: Call<'_>) -> Ordering {
    let side = |at: usize| call.arg(at).value.unwrap_or(&Bson::Undefined);
    sonde_model::order::compare(side(0), side(1))
}

fn any_is(truth: bool, count: usize, evaluate: Evaluate<'_>) -> Result<bool> {
    for at in 0..count {
        if is_true(evaluate(at)?.as_ref()) == truth {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The arguments are pairs of a condition and its result, and then perhaps a default.
fn choose(count: usize, evaluate: Evaluate<'_>) -> Result<Value> {
    for pair in 0..count / 2 {
        if is_true(evaluate(2 * pair)?.as_ref()) {
            return evaluate(2 * pair + 1);
        }
    }
    ensure!(count % 2 == 1, 40066, "no branch of $switch matches; give it a default");
    evaluate(count - 1)
}

fn parse_cond(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    match operand {
        Bson::Array(items) if items.len() == 3 => Expr::parse_all(items, variables),
        _ => parse_named(COND, name, operand, variables),
    }
}

fn parse_switch(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    let options = SWITCH.check(name, operand)?;
    let branches = options.arg("branches").array(40061)?;
    ensure!(!branches.is_empty(), 40068, "$switch needs a branch");
    let mut arguments = Vec::new();
    for branch in branches {
        arguments.extend(parse_named(BRANCH, "a branch of $switch", branch, variables)?);
    }
    arguments.extend(Expr::parse_all(options.get("default"), variables)?);
    Ok(arguments)
}
