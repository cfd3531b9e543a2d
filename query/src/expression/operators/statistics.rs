//! Accumulators as expressions: over their arguments, or over the elements of a lone array.

use std::cmp::Ordering;

use bson::Bson;
use sonde_model::order::compare;

use super::{Operator, Syntax, answer, mismatch};
use crate::accumulator::{Function, Moments, Percentiles, Subtotal};
use crate::error::{Error, Result};
use crate::expression::{Expr, Variables};
use crate::value::{Number, Value, present};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$sum", Syntax::Any, |all| answer(total(all).sum())),
    Operator::new("$avg", Syntax::Any, |all| answer(total(all).average())),
    Operator::new("$min", Syntax::Any, |all| extreme(all, Ordering::Less)),
    Operator::new("$max", Syntax::Any, |all| extreme(all, Ordering::Greater)),
    Operator::new("$stdDevPop", Syntax::Any, |all| deviation(all, false)),
    Operator::new("$stdDevSamp", Syntax::Any, |all| deviation(all, true)),
    Operator::new("$median", Syntax::Custom(parse_percentiles), percentiles),
    Operator::new("$percentile", Syntax::Custom(parse_percentiles), percentiles),
];

pub(super) fn operands(arguments: &[Value]) -> impl Iterator<Item = &Bson> {
    let (elements, arguments) = match arguments {
        [Some(Bson::Array(elements))] => (&elements[..], &[][..]),
        _ => (&[][..], arguments),
    };
    elements.iter().chain(arguments.iter().flatten())
}

fn total(arguments: &[Value]) -> Subtotal {
    let terms = operands(arguments).map(|value| Subtotal::of(Number::of(value)));
    terms.fold(Subtotal::of(None), Subtotal::join)
}

fn extreme(arguments: &[Value], side: Ordering) -> Result<Value> {
    let values = operands(arguments).filter_map(|value| present(Some(value)));
    answer(
        values.reduce(|best, next| if compare(next, best) == side { next } else { best }).cloned(),
    )
}

fn deviation(arguments: &[Value], sample: bool) -> Result<Value> {
    let numbers = operands(arguments).filter_map(Number::of).map(Number::to_double);
    let moments = numbers.map(|x| Moments::of(x, x)).reduce(Moments::join);
    answer(moments.and_then(|moments| moments.covariance(sample)).map(f64::sqrt))
}

/// Gives the input, and then for `$percentile` the fractions.
fn parse_percentiles(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    if operand.as_document().is_none() {
        let code = if name == "$median" { 7436201 } else { 7436200 };
        return Err(mismatch(name, code, "an object with an input and a method", operand));
    }
    match Function::parse(name, operand, variables).transpose()? {
        Some((Function::Percentiles(Percentiles::Median), input)) => Ok(vec![input]),
        Some((Function::Percentiles(Percentiles::At(fractions)), input)) => {
            Ok(vec![input, Expr::Constant(Some(fractions.into()))])
        }
        _ => Err(Error::internal(format!("{name} is not a percentile"))),
    }
}

fn percentiles(arguments: &[Value]) -> Result<Value> {
    let wanted = match arguments.get(1) {
        Some(Some(Bson::Array(all))) => {
            Percentiles::At(all.iter().filter_map(Bson::as_f64).collect())
        }
        _ => Percentiles::Median,
    };
    let numbers = operands(&arguments[..1]).filter_map(|value| Percentiles::number(Some(value)));
    let mut numbers: Vec<f64> = numbers.collect();
    numbers.sort_by(f64::total_cmp);
    answer(wanted.result(numbers.len() as u64, |at| numbers.get(at as usize).copied()))
}
