//! The functions of many values that `$group` and `$setWindowFields` share, and their syntax.

use bson::{Bson, Document};

use super::{By, Pick, Size};
use crate::error::{Result, code};
use crate::expression::{self, Expr, FIRST_N, MIN_N, Variables};
use crate::value::{Number, Percentiles, Signature, SortKey};

/// With `flatten`, `Push` is `$concatArrays` and `Set` is `$setUnion`.
#[derive(Clone, Debug)]
pub enum Function {
    Count,
    /// Counts the values that are neither null nor missing.
    CountValues,
    Sum,
    Average,
    Min,
    Max,
    First,
    Last,
    Push {
        flatten: bool,
    },
    Set {
        flatten: bool,
    },
    MergeObjects,
    Deviation {
        sample: bool,
    },
    Pick(Pick),
    Percentiles(Percentiles),
}

const TOP: Signature =
    Signature::new(5788001, 5788002).requires(&[("output", 5788004), ("sortBy", 5788005)]);
const EXACT_PERCENTILE: Signature =
    Signature::new(7429703, 40415).requires(&[("input", 40414), ("p", 40414)]);
const TOP_N: Signature = TOP.requires(&[("n", 5788003), ("output", 5788004), ("sortBy", 5788005)]);

/// A function, and the expression that gives its values.
type Parsed = Result<(Function, Expr)>;
type Parser = fn(&str, &Bson, &Variables) -> Parsed;

const UNARY: &[(&str, Function)] = &[
    ("$sum", Function::Sum),
    ("$avg", Function::Average),
    ("$min", Function::Min),
    ("$max", Function::Max),
    ("$first", Function::First),
    ("$last", Function::Last),
    ("$push", Function::Push { flatten: false }),
    ("$concatArrays", Function::Push { flatten: true }),
    ("$addToSet", Function::Set { flatten: false }),
    ("$setUnion", Function::Set { flatten: true }),
    ("$mergeObjects", Function::MergeObjects),
    ("$stdDevPop", Function::Deviation { sample: false }),
    ("$stdDevSamp", Function::Deviation { sample: true }),
];

const OTHERS: &[(&str, Parser)] = &[
    ("$count", parse_count),
    ("$firstN", parse_several),
    ("$lastN", parse_several),
    ("$minN", parse_several),
    ("$maxN", parse_several),
    ("$top", parse_sorted),
    ("$topN", parse_sorted),
    ("$bottom", parse_sorted),
    ("$bottomN", parse_sorted),
    ("$median", parse_percentiles),
    ("$percentile", parse_percentiles),
    ("$percentileCont", parse_exact_percentile),
    ("$percentileDisc", parse_exact_percentile),
];

impl Function {
    pub fn names<'a>() -> impl Iterator<Item = &'a str> {
        UNARY.iter().map(|known| known.0).chain(OTHERS.iter().map(|known| known.0))
    }

    /// `None` if there is no function of that name.
    pub fn parse(name: &str, operand: &Bson, variables: &Variables) -> Option<Parsed> {
        if name == "$sum" && *operand == Bson::Int32(1) {
            return Some(Ok((Self::Count, Expr::Constant(None))));
        } else if let Some(input) = counted_values(operand).filter(|_| name == "$sum") {
            return Some(Expr::parse(input, variables).map(|input| (Self::CountValues, input)));
        } else if let Some((_, function)) = UNARY.iter().find(|known| known.0 == name) {
            return Some(Expr::parse(operand, variables).map(|input| (function.clone(), input)));
        }
        OTHERS.iter().find(|known| known.0 == name).map(|known| known.1(name, operand, variables))
    }
}

/// The `x` of `{$cond: [{$gt: [x, null]}, 1, 0]}`, which is how a pipeline spells SQL's `count(x)`.
fn counted_values(operand: &Bson) -> Option<&Bson> {
    fn arguments<'a>(call: &'a Bson, name: &str) -> Option<&'a [Bson]> {
        Some(call.as_document().filter(|it| it.len() == 1)?.get_array(name).ok()?)
    }
    let [test, Bson::Int32(1), Bson::Int32(0)] = arguments(operand, "$cond")? else { return None };
    let [input, Bson::Null] = arguments(test, "$gt")? else { return None };
    Some(input)
}

fn parse_count(_: &str, operand: &Bson, _: &Variables) -> Parsed {
    let is_empty = operand.as_document().is_some_and(Document::is_empty);
    ensure!(is_empty, code::TYPE_MISMATCH, r#"$count takes no argument; write {{"$count": {{}}}}"#);
    Ok((Function::Count, Expr::Constant(None)))
}

fn parse_several(name: &str, operand: &Bson, variables: &Variables) -> Parsed {
    let (by, signature) = match name {
        "$firstN" | "$lastN" => (By::Rank, FIRST_N),
        _ => (By::Value, MIN_N),
    };
    let options = signature.check(name, operand)?;
    let size = Size::parse(options.arg("n").or_null(), variables)?;
    let pick = Pick { by, greatest: matches!(name, "$lastN" | "$maxN"), size };
    let input = Expr::parse(options.arg("input").or_null(), variables)?;
    let argument = if pick.has_parts() { Expr::Array(vec![input]) } else { input };
    Ok((Function::Pick(pick), argument))
}

fn parse_sorted(name: &str, operand: &Bson, variables: &Variables) -> Parsed {
    let options = if name.ends_with('N') { TOP_N } else { TOP }.check(name, operand)?;
    let order = options.arg("sortBy");
    if order.object(10065)?.is_empty() {
        return Err(order.malformed(9657900, "fields set to 1 or -1"));
    }
    let keys = SortKey::parse_all(order.or_null())?;
    let mut parts = vec![Expr::parse(options.arg("output").or_null(), variables)?];
    parts.extend(keys.iter().map(|key| Expr::Field(key.path.clone())));
    let size = options.get("n").map_or(Ok(Size::One), |n| Size::parse(n, variables))?;
    let pick = Pick { by: By::Sort(keys), greatest: name.starts_with("$bottom"), size };
    Ok((Function::Pick(pick), Expr::Array(parts)))
}

fn parse_percentiles(name: &str, operand: &Bson, variables: &Variables) -> Parsed {
    let (wanted, input) = expression::parse_percentiles(name, operand, variables)?;
    Ok((Function::Percentiles(wanted), input))
}

fn parse_exact_percentile(name: &str, operand: &Bson, variables: &Variables) -> Parsed {
    let options = EXACT_PERCENTILE.check(name, operand)?;
    let given = options.arg("p");
    let fraction = Number::of(given.or_null()).map(Number::to_double);
    let fraction = fraction.filter(|it| (0.0..=1.0).contains(it));
    let fraction = fraction.ok_or_else(|| given.malformed(7750303, "a number from 0 to 1"))?;
    let wanted = Percentiles::Exact { fraction, interpolates: name == "$percentileCont" };
    Ok((Function::Percentiles(wanted), Expr::parse(options.arg("input").or_null(), variables)?))
}
