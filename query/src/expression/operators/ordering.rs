//! Sorting an array, and taking some elements from one end of it.

use std::cmp::Ordering;

use sonde_model::order::compare;

use super::*;
use crate::value::{FieldPath, Number, whole};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$sortArray", Custom(parse_sort), sort).strict_in(2),
    Operator::new("$firstN", Named(FIRST_N), |call| {
        some(call).and_then(|(all, n)| list(&all[..n]))
    }),
    Operator::new("$lastN", Named(FIRST_N), |call| {
        some(call).and_then(|(all, n)| list(&all[all.len() - n..]))
    }),
    Operator::new("$minN", Named(MIN_N), |call| extremes(call, compare)),
    Operator::new("$maxN", Named(MIN_N), |call| extremes(call, |a, b| compare(b, a))),
];

const N_AND_INPUT: &[(&str, i32)] = &[("n", 5787906), ("input", 5787907)];
/// The arguments of `$firstN` and `$lastN`, as expressions and as accumulators.
pub const FIRST_N: Signature = Signature::new(5787801, 5787901).requires(N_AND_INPUT);
/// The same for `$minN` and `$maxN`.
pub const MIN_N: Signature = Signature::new(5787900, 5787901).requires(N_AND_INPUT);
const SORT: Signature =
    Signature::new(2942500, 2942501).requires(&[("input", 2942502), ("sortBy", 2942503)]);

/// The array, and how many of its elements to take.
fn some(call: Call<'_>) -> Result<(&[Bson], usize)> {
    let n = call.arg(0).positive_count()?;
    let items = call.arg(1).array(5788200)?;
    Ok((items, n.min(items.len())))
}

fn extremes(call: Call<'_>, order: fn(&Bson, &Bson) -> Ordering) -> Result<Value> {
    let (items, n) = some(call)?;
    let mut items: Vec<_> = items.iter().filter_map(|item| present(Some(item))).collect();
    items.sort_by(|a, b| order(a, b));
    list(items.into_iter().take(n))
}

/// Gives the input, and the order as a constant.
fn parse_sort(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    let options = SORT.check(name, operand)?;
    sort_keys(options.arg("sortBy"))?;
    let input = Expr::parse(options.arg("input").or_null(), variables)?;
    Ok(vec![input, Expr::Constant(options.get("sortBy").cloned())])
}

/// Gives paths within an element, or `None` for the element itself, and whether each descends.
fn sort_keys(order: Argument<'_>) -> Result<Vec<(Option<FieldPath>, bool)>> {
    let refuse = |code| order.mismatch(code, "1, -1, or an object of fields with those");
    let descends = |direction: &Bson, code| match whole(direction) {
        Some(sign @ (1 | -1)) => Ok(sign < 0),
        _ => Err(refuse(code)),
    };
    let key = |(path, direction): (&String, &Bson)| {
        let path = FieldPath::parse(path).map_err(|_| refuse(2942505))?;
        Ok((Some(path), descends(direction, 2942505)?))
    };
    match order.or_null() {
        Bson::Document(keys) if keys.is_empty() => Err(refuse(2942505)),
        Bson::Document(keys) => keys.iter().map(key).collect(),
        sign if Number::of(sign).is_some() => Ok(vec![(None, descends(sign, 2942506)?)]),
        _ => Err(refuse(2942507)),
    }
}

fn sort(call: Call<'_>) -> Result<Value> {
    let mut sorted = Vec::from_iter(call.arg(0).array(2942504)?);
    let keys = sort_keys(call.arg(1))?;
    sorted.sort_by(|a, b| {
        let mut orders = keys.iter().map(|(path, descends)| {
            let order = compare(sort_key(a, path.as_ref()), sort_key(b, path.as_ref()));
            if *descends { order.reverse() } else { order }
        });
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    });
    list(sorted)
}

/// Unlike `$sort`, this compares an array as a whole, and enters one only by position.
fn sort_key<'a>(item: &'a Bson, path: Option<&FieldPath>) -> &'a Bson {
    let Some(path) = path else { return item };
    let found = path.as_str().split('.').try_fold(item, |value, name| match value {
        Bson::Document(fields) => fields.get(name),
        Bson::Array(items) => items.get(name.parse::<usize>().ok()?),
        _ => None,
    });
    found.unwrap_or(&Bson::Null)
}
