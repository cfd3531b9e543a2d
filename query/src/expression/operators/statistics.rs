//! Accumulators as expressions: over their arguments, or over the elements of a lone array.

use std::cmp::Ordering;

use sonde_model::order::compare;

use super::*;
use crate::error::code;
use crate::value::{Moments, Number, Percentiles, Subtotal};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$sum", Any, |call| answer(total(call).sum())),
    Operator::new("$avg", Any, |call| answer(total(call).average())),
    Operator::new("$min", Any, |call| extreme(call, Ordering::Less)),
    Operator::new("$max", Any, |call| extreme(call, Ordering::Greater)),
    Operator::new("$stdDevPop", Any, |call| deviation(call, false)),
    Operator::new("$stdDevSamp", Any, |call| deviation(call, true)),
    Operator::new("$median", Custom(parse_percentile_call), percentiles),
    Operator::new("$percentile", Custom(parse_percentile_call), percentiles),
];

const MEDIAN: Signature =
    Signature::new(7436100, 40415).requires(&[("input", 40414), ("method", 40414)]);
const PERCENTILE: Signature =
    Signature::new(7429703, 40415).requires(&[("input", 40414), ("method", 40414), ("p", 40414)]);

fn total(call: Call<'_>) -> Subtotal {
    let terms = operands(call.values).map(|value| Subtotal::of(Number::of(value)));
    terms.fold(Subtotal::of(None), Subtotal::join)
}

fn extreme(call: Call<'_>, side: Ordering) -> Result<Value> {
    let values = operands(call.values).filter_map(|value| present(Some(value)));
    let best = values.reduce(|best, next| if compare(next, best) == side { next } else { best });
    answer(best.cloned())
}

fn deviation(call: Call<'_>, sample: bool) -> Result<Value> {
    let numbers = operands(call.values).filter_map(Number::of).map(Number::to_double);
    let moments = numbers.map(|x| Moments::of(x, x)).reduce(Moments::join);
    answer(moments.and_then(|moments| moments.covariance(sample)).map(f64::sqrt))
}

/// Parses the operand of `$median` or `$percentile` into what is asked for, and the input.
pub fn parse_percentiles(
    name: &str,
    operand: &Bson,
    variables: &Variables,
) -> Result<(Percentiles, Expr)> {
    let options = if name == "$median" { MEDIAN } else { PERCENTILE }.check(name, operand)?;
    let method = options.arg("method");
    if method.string(code::TYPE_MISMATCH)? != "approximate" {
        return Err(method.mismatch(code::BAD_VALUE, "\"approximate\""));
    }
    let wanted = match options.arg("p").given() {
        Some(fractions) => Percentiles::At(parse_fractions(fractions, variables)?),
        None => Percentiles::Median,
    };
    Ok((wanted, Expr::parse(options.arg("input").or_null(), variables)?))
}

fn parse_fractions(source: Argument<'_>, variables: &Variables) -> Result<Vec<f64>> {
    let refuse = |code| source.malformed(code, "a constant array of numbers from 0 to 1");
    let fraction = |item: &Bson| {
        let fraction = Number::of(item).ok_or_else(|| refuse(7750302))?.to_double();
        if (0.0..=1.0).contains(&fraction) { Ok(fraction) } else { Err(refuse(7750303)) }
    };
    match Expr::parse(source.or_null(), variables)? {
        Expr::Constant(Some(Bson::Array(items))) if !items.is_empty() => {
            items.iter().map(fraction).collect()
        }
        Expr::Constant(_) => Err(refuse(7750301)),
        _ => Err(refuse(7750300)),
    }
}

/// Gives the input, and then for `$percentile` the fractions.
fn parse_percentile_call(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    Argument::new(name, operand).object(if name == "$median" { 7436201 } else { 7436200 })?;
    Ok(match parse_percentiles(name, operand, variables)? {
        (Percentiles::At(fractions), input) => vec![input, Expr::Constant(Some(fractions.into()))],
        (_, input) => vec![input],
    })
}

fn percentiles(call: Call<'_>) -> Result<Value> {
    let wanted = match call.arg(1).or_null() {
        Bson::Array(all) => Percentiles::At(all.iter().filter_map(Bson::as_f64).collect()),
        _ => Percentiles::Median,
    };
    let numbers = operands(&call.values[..1]).filter_map(|value| Percentiles::number(Some(value)));
    let mut numbers: Vec<f64> = numbers.collect();
    numbers.sort_by(f64::total_cmp);
    answer(wanted.result(numbers.len() as u64, |at| numbers.get(at as usize).copied()))
}
