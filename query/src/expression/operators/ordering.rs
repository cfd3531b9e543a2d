//! Sorting an array, and taking some elements from one end of it.

use std::cmp::Ordering;

use bson::Bson;
use sonde_model::order::compare;

use super::{NULL, Operator, Syntax, all_present, array, mismatch};
use crate::error::Result;
use crate::expression::syntax::Named;
use crate::expression::syntax::Need::{self, Required};
use crate::expression::{Expr, Variables};
use crate::value::{FieldPath, Number, Value, present, whole};

const N_OF_INPUT: &[(&str, Need)] = &[("n", Required(5787906)), ("input", Required(5787907))];
const FROM_AN_END: Syntax = Syntax::named(5787801, 5787901, N_OF_INPUT);
const EXTREMES: Syntax = Syntax::named(5787900, 5787901, N_OF_INPUT);

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$sortArray", Syntax::Custom(parse_sort), sort),
    Operator::new("$firstN", FROM_AN_END, |all| {
        some("$firstN", all).map(|(items, n)| Some(items[..n].iter().cloned().collect()))
    }),
    Operator::new("$lastN", FROM_AN_END, |all| {
        let (items, n) = some("$lastN", all)?;
        Ok(Some(items[items.len() - n..].iter().cloned().collect()))
    }),
    Operator::new("$minN", EXTREMES, |all| extremes("$minN", all, compare)),
    Operator::new("$maxN", EXTREMES, |all| extremes("$maxN", all, |a, b| compare(b, a))),
];

/// The array, and how many of its elements to take.
fn some<'a>(name: &str, arguments: &'a [Value]) -> Result<(&'a [Bson], usize)> {
    let n = arguments[0].as_ref();
    let refuse = |code| mismatch(name, code, "a whole n above 0", n);
    n.and_then(Number::of).ok_or_else(|| refuse(5787902))?;
    let n = n.and_then(whole).ok_or_else(|| refuse(5787903))?;
    let n = usize::try_from(n).ok().filter(|n| *n > 0).ok_or_else(|| refuse(5787908))?;
    let items = array(name, 5788200, &arguments[1])?;
    Ok((items, n.min(items.len())))
}

fn extremes(name: &str, arguments: &[Value], order: fn(&Bson, &Bson) -> Ordering) -> Result<Value> {
    let (items, n) = some(name, arguments)?;
    let mut items: Vec<_> = items.iter().filter_map(|item| present(Some(item))).collect();
    items.sort_by(|a, b| order(a, b));
    Ok(Some(items.into_iter().take(n).cloned().collect()))
}

/// Gives the input, and the order as a constant.
fn parse_sort(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    const SORT: Named = Named {
        parameters: &[("input", Required(2942502)), ("sortBy", Required(2942503))],
        not_object: 2942500,
        unknown: 2942501,
    };
    let given = SORT.fields(name, operand)?;
    let [input, order] = ["input", "sortBy"].map(|name| given.get(name).unwrap_or(&Bson::Null));
    sort_keys(order)?;
    Ok(vec![Expr::parse(input, variables)?, Expr::Constant(Some(order.clone()))])
}

/// Paths within an element, or none for the element itself, and whether each descends.
fn sort_keys(order: &Bson) -> Result<Vec<(Option<FieldPath>, bool)>> {
    let refuse = |code| mismatch("sortBy", code, "1, -1, or an object of fields with those", order);
    let descends = |direction: &Bson, code| match whole(direction) {
        Some(sign @ (1 | -1)) => Ok(sign < 0),
        _ => Err(refuse(code)),
    };
    match order {
        Bson::Document(keys) if !keys.is_empty() => {
            let key = |(path, direction): (&String, &Bson)| {
                let path = FieldPath::parse(path).map_err(|_| refuse(2942505))?;
                Ok((Some(path), descends(direction, 2942505)?))
            };
            keys.iter().map(key).collect()
        }
        Bson::Document(_) => Err(refuse(2942505)),
        _ if Number::of(order).is_some() => Ok(vec![(None, descends(order, 2942506)?)]),
        _ => Err(refuse(2942507)),
    }
}

fn sort(arguments: &[Value]) -> Result<Value> {
    let Some([items, order]) = all_present(arguments) else { return NULL };
    let (items, keys) = (array("$sortArray", 2942504, items)?, sort_keys(order)?);
    let mut sorted: Vec<&Bson> = items.iter().collect();
    sorted.sort_by(|a, b| {
        let mut orders = keys.iter().map(|(path, descends)| {
            let order = compare(sort_key(a, path.as_ref()), sort_key(b, path.as_ref()));
            if *descends { order.reverse() } else { order }
        });
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    });
    Ok(Some(sorted.into_iter().cloned().collect()))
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
