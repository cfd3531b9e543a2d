//! Operators on arrays.

use sonde_model::order::compare;

use super::*;
use crate::expression::limit::SizeLimit;
use crate::value::is_true;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$isArray", Exactly(1), |call| {
        answer(call.arg(0).or_null().as_array().is_some())
    }),
    Operator::new("$size", Exactly(1), |call| answer(call.arg(0).array(17124)?.len() as i32)),
    Operator::strict("$arrayElemAt", 2, element_at),
    Operator::strict("$first", 1, |call| Ok(call.arg(0).array(28689)?.first().cloned())),
    Operator::strict("$last", 1, |call| Ok(call.arg(0).array(28689)?.last().cloned())),
    Operator::new("$slice", Between(2, 3), slice).strict_in(2),
    Operator::new("$in", Exactly(2), contains),
    Operator::new("$indexOfArray", Between(2, 4), index_of).strict_in(1),
    Operator::new("$concatArrays", Any, concatenate),
    Operator::strict("$reverseArray", 1, |call| list(call.arg(0).array(34435)?.iter().rev())),
    Operator::new("$range", Between(2, 3), range),
    Operator::new("$zip", Custom(parse_zip), zip),
    Operator::new("$anyElementTrue", Exactly(1), |call| {
        answer(call.arg(0).array(17041)?.iter().any(|item| is_true(Some(item))))
    }),
    Operator::new("$allElementsTrue", Exactly(1), |call| {
        answer(call.arg(0).array(17040)?.iter().all(|item| is_true(Some(item))))
    }),
];

const ZIP: Signature = Signature::new(34460, 34464)
    .requires(&[("inputs", 34465)])
    .accepts(&["useLongestLength", "defaults"]);

fn element_at(call: Call<'_>) -> Result<Value> {
    let items = call.arg(0).array(28689)?;
    let at = index(call.arg(1).named("index"), 28690)?;
    let at = if at < 0 { at + items.len() as i64 } else { at };
    Ok(usize::try_from(at).ok().and_then(|at| items.get(at)).cloned())
}

fn slice(call: Call<'_>) -> Result<Value> {
    let items = call.arg(0).array(28724)?;
    let second = index(call.arg(1), 28725)?;
    let from_end = (items.len() as i64 + second).max(0);
    let (start, count) = match call.args().nth(2).map(Argument::present) {
        None if second < 0 => (from_end, -second),
        None => (0, second),
        Some(None) => return NULL,
        Some(Some(count)) => match index(count.named("count"), 28727)? {
            ..=0 => return Err(count.mismatch(28729, "a count above 0")),
            count => (if second < 0 { from_end } else { second }, count),
        },
    };
    list(items.iter().skip(start as usize).take(count as usize))
}

fn is_equal(sought: Argument<'_>, item: &Bson) -> bool {
    compare(sought.value.unwrap_or(&Bson::Undefined), item).is_eq()
}

fn contains(call: Call<'_>) -> Result<Value> {
    let items = call.arg(1).named("second argument").array(40081)?;
    answer(items.iter().any(|item| is_equal(call.arg(0), item)))
}

fn index_of(call: Call<'_>) -> Result<Value> {
    let items = call.arg(0).array(40090)?;
    let (start, end) = search_bounds(call, [9711600, 9711601])?;
    position((start..end.min(items.len())).find(|&at| is_equal(call.arg(1), &items[at])))
}

fn concatenate(call: Call<'_>) -> Result<Value> {
    let mut all = Vec::new();
    for argument in call.args() {
        let Some(items) = argument.present() else { return NULL };
        all.extend_from_slice(items.array(28664)?);
    }
    Ok(Some(Bson::Array(all)))
}

fn range(call: Call<'_>) -> Result<Value> {
    let start = index(call.arg(0).named("start"), 34443)?;
    let end = index(call.arg(1).named("end"), 34445)?;
    let step = call.args().nth(2).map_or(Ok(1), |step| index(step.named("step"), 34447))?;
    ensure!(step != 0, 34449, "$range needs a step other than 0");
    let count = ((end - start + step - step.signum()) / step).max(0);
    SizeLimit::default().reserve(count as usize * size_of::<Bson>())?;
    Ok(Some((0..count).map(|at| Bson::Int32((start + at * step) as i32)).collect()))
}

/// Gives the inputs as one array, and then the defaults if the longest input sets the length.
fn parse_zip(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    let options = ZIP.check(name, operand)?;
    let inputs = options.arg("inputs").array(34461)?;
    let defaults = options.arg("defaults").given().map_or(Ok(&[][..]), |all| all.array(34462))?;
    let longest = options.arg("useLongestLength").flag(34463)?;
    ensure!(!inputs.is_empty(), 34465, "$zip needs at least one input");
    if !defaults.is_empty() {
        ensure!(longest, 34466, "$zip takes defaults only with useLongestLength");
        ensure!(defaults.len() == inputs.len(), 34467, "$zip needs one default for each input");
    }
    let lists = [inputs].into_iter().chain(longest.then_some(defaults));
    lists.map(|list| Expr::parse(&Bson::Array(list.into()), variables)).collect()
}

fn zip(call: Call<'_>) -> Result<Value> {
    let mut inputs = Vec::new();
    for input in call.arg(0).array(34461)? {
        let Some(input) = Argument::new("each input of $zip", input).present() else { return NULL };
        inputs.push(input.array(34468)?);
    }
    let lengths = inputs.iter().map(|input| input.len());
    let (length, defaults) = match call.args().nth(1) {
        Some(defaults) => (lengths.max(), defaults.array(34462)?),
        None => (lengths.min(), &[][..]),
    };
    let mut limit = SizeLimit::default();
    let mut cell = |row: usize, column: usize| {
        let value = inputs[column].get(row).or(defaults.get(column)).unwrap_or(&Bson::Null);
        limit.add(Some(value)).map(|()| value.clone())
    };
    let row = |row| (0..inputs.len()).map(|column| cell(row, column)).collect::<Result<Bson>>();
    (0..length.unwrap_or(0)).map(row).collect::<Result<Bson>>().map(Some)
}
