//! Operators on arrays.

use bson::Bson;
use sonde_model::order::compare;

use super::{NULL, Operator, Syntax};
use super::{all_present, answer, array, int, mismatch, number, position, search_bounds};
use crate::error::{Error, Result};
use crate::expression::limit::Gauge;
use crate::expression::syntax::Named;
use crate::expression::syntax::Need::{Optional, Required};
use crate::expression::{Expr, Variables};
use crate::value::{Value, is_true, present};

const ONE: Syntax = Syntax::Exactly(1);
const TWO: Syntax = Syntax::Exactly(2);

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$isArray", ONE, |all| answer(matches!(all[0], Some(Bson::Array(_))))),
    Operator::new("$size", ONE, |all| answer(array("$size", 17124, &all[0])?.len() as i32)),
    Operator::new("$arrayElemAt", TWO, element_at),
    Operator::new("$first", ONE, |all| element("$first", all, <[Bson]>::first)),
    Operator::new("$last", ONE, |all| element("$last", all, <[Bson]>::last)),
    Operator::new("$slice", Syntax::Between(2, 3), slice),
    Operator::new("$in", TWO, contains),
    Operator::new("$indexOfArray", Syntax::Between(2, 4), index_of),
    Operator::new("$concatArrays", Syntax::Any, concatenate),
    Operator::new("$reverseArray", ONE, reverse),
    Operator::new("$range", Syntax::Between(2, 3), range),
    Operator::new("$zip", Syntax::Custom(parse_zip), zip),
    Operator::new("$anyElementTrue", ONE, |all| {
        answer(array("$anyElementTrue", 17041, &all[0])?.iter().any(|item| is_true(Some(item))))
    }),
    Operator::new("$allElementsTrue", ONE, |all| {
        answer(array("$allElementsTrue", 17040, &all[0])?.iter().all(|item| is_true(Some(item))))
    }),
];

fn element(name: &str, arguments: &[Value], pick: fn(&[Bson]) -> Option<&Bson>) -> Result<Value> {
    let Some([items]) = all_present(arguments) else { return NULL };
    Ok(pick(array(name, 28689, items)?).cloned())
}

/// A number that must be an int, with a code for each way of not being one.
fn index<'a>(subject: &str, code: i32, value: impl Into<Option<&'a Bson>>) -> Result<i64> {
    let value = value.into();
    number(subject, code, value.ok_or_else(|| mismatch(subject, code, "a number", value))?)?;
    int(subject, code + 1, value).map(i64::from)
}

fn element_at(arguments: &[Value]) -> Result<Value> {
    let Some([items, at]) = all_present(arguments) else { return NULL };
    let items = array("$arrayElemAt", 28689, items)?;
    let at = index("the index of $arrayElemAt", 28690, at)?;
    let at = if at < 0 { at + items.len() as i64 } else { at };
    Ok(usize::try_from(at).ok().and_then(|at| items.get(at)).cloned())
}

fn slice(arguments: &[Value]) -> Result<Value> {
    let Some([items, second]) = all_present(arguments) else { return NULL };
    let (items, second) = (array("$slice", 28724, items)?, index("$slice", 28725, second)?);
    let from_end = (items.len() as i64 + second).max(0);
    let (start, count) = match arguments.get(2).map(|count| present(count.as_ref())) {
        None if second < 0 => (from_end, -second),
        None => (0, second),
        Some(None) => return NULL,
        Some(count) => match index("the count of $slice", 28727, count)? {
            ..=0 => return Err(mismatch("$slice", 28729, "a count above 0", count)),
            count => (if second < 0 { from_end } else { second }, count),
        },
    };
    Ok(Some(items.iter().skip(start as usize).take(count as usize).cloned().collect()))
}

fn is_equal(sought: &Value, item: &Bson) -> bool {
    compare(sought.as_ref().unwrap_or(&Bson::Undefined), item).is_eq()
}

fn contains(arguments: &[Value]) -> Result<Value> {
    let items = array("the second argument of $in", 40081, &arguments[1])?;
    answer(items.iter().any(|item| is_equal(&arguments[0], item)))
}

fn index_of(arguments: &[Value]) -> Result<Value> {
    let Some([items]) = all_present(arguments) else { return NULL };
    let items = array("$indexOfArray", 40090, items)?;
    let (start, end) = search_bounds("$indexOfArray", [9711600, 9711601], arguments)?;
    position((start..end.min(items.len())).find(|&at| is_equal(&arguments[1], &items[at])))
}

fn concatenate(arguments: &[Value]) -> Result<Value> {
    let mut all = Vec::new();
    for argument in arguments {
        let Some(items) = present(argument.as_ref()) else { return NULL };
        all.extend_from_slice(array("$concatArrays", 28664, items)?);
    }
    Ok(Some(Bson::Array(all)))
}

fn reverse(arguments: &[Value]) -> Result<Value> {
    let Some([items]) = all_present(arguments) else { return NULL };
    Ok(Some(array("$reverseArray", 34435, items)?.iter().rev().cloned().collect()))
}

fn range(arguments: &[Value]) -> Result<Value> {
    let start = index("the start of $range", 34443, &arguments[0])?;
    let end = index("the end of $range", 34445, &arguments[1])?;
    let step = arguments.get(2).map_or(Ok(1), |step| index("the step of $range", 34447, step))?;
    if step == 0 {
        return Err(Error::invalid(34449, "$range needs a step other than 0"));
    }
    let count = ((end - start + step - step.signum()) / step).max(0);
    Gauge::default().reserve(count as usize * size_of::<Bson>())?;
    Ok(Some((0..count).map(|at| Bson::Int32((start + at * step) as i32)).collect()))
}

/// Gives the inputs as one array, and then the defaults if the longest input sets the length.
fn parse_zip(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    const ZIP: Named = Named {
        parameters: &[
            ("inputs", Required(34465)),
            ("useLongestLength", Optional),
            ("defaults", Optional),
        ],
        not_object: 34460,
        unknown: 34464,
    };
    let given = ZIP.fields(name, operand)?;
    let inputs = array("the inputs of $zip", 34461, given.get("inputs"))?;
    let defaults = given.get("defaults").map(|all| array("the defaults of $zip", 34462, all));
    let defaults = defaults.transpose()?.unwrap_or_default();
    let longest = match given.get("useLongestLength") {
        None => false,
        Some(Bson::Boolean(longest)) => *longest,
        other => return Err(mismatch("useLongestLength", 34463, "true or false", other)),
    };
    let (code, why) = match defaults.len() {
        _ if inputs.is_empty() => (34465, "needs at least one input"),
        1.. if !longest => (34466, "takes defaults only with useLongestLength"),
        count @ 1.. if count != inputs.len() => (34467, "needs one default for each input"),
        _ => {
            let lists = [inputs].into_iter().chain(longest.then_some(defaults));
            return lists.map(|list| Expr::parse(&Bson::Array(list.into()), variables)).collect();
        }
    };
    Err(Error::invalid(code, format!("$zip {why}")))
}

fn zip(arguments: &[Value]) -> Result<Value> {
    let mut inputs = Vec::new();
    for input in array("$zip", 34461, &arguments[0])? {
        let Some(input) = present(Some(input)) else { return NULL };
        inputs.push(array("each input of $zip", 34468, input)?);
    }
    let lengths = inputs.iter().map(|input| input.len());
    let (length, defaults) = match arguments.get(1) {
        Some(defaults) => (lengths.max(), array("$zip", 34462, defaults)?),
        None => (lengths.min(), &[][..]),
    };
    let mut gauge = Gauge::default();
    let mut cell = |row: usize, column: usize| {
        let value = inputs[column].get(row).or(defaults.get(column)).unwrap_or(&Bson::Null);
        gauge.add(Some(value)).map(|()| value.clone())
    };
    let row = |row| (0..inputs.len()).map(|column| cell(row, column)).collect::<Result<Bson>>();
    (0..length.unwrap_or(0)).map(row).collect::<Result<Bson>>().map(Some)
}
