//! The functions of many values that `$group` and `$setWindowFields` share, and their syntax.

use bson::{Bson, Document};

use super::{By, Percentiles, Pick, Size};
use crate::error::{Error, Result, code};
use crate::expression::{Expr, Variables};
use crate::stage::Sort;
use crate::value::Number;

#[derive(Clone, Debug)]
pub enum Function {
    Count,
    Sum,
    Average,
    Min,
    Max,
    First,
    Last,
    /// `$push`, or `$concatArrays` if it flattens.
    Push {
        flatten: bool,
    },
    /// `$addToSet`, or `$setUnion` if it flattens.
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
];

impl Function {
    pub fn names<'a>() -> impl Iterator<Item = &'a str> {
        UNARY.iter().map(|known| known.0).chain(OTHERS.iter().map(|known| known.0))
    }

    /// `None` if there is no function of that name.
    pub fn parse(name: &str, operand: &Bson, variables: &Variables) -> Option<Parsed> {
        if name == "$sum" && *operand == Bson::Int32(1) {
            return Some(Ok((Self::Count, Expr::Constant(None))));
        } else if let Some((_, function)) = UNARY.iter().find(|known| known.0 == name) {
            return Some(Expr::parse(operand, variables).map(|input| (function.clone(), input)));
        }
        OTHERS.iter().find(|known| known.0 == name).map(|known| known.1(name, operand, variables))
    }
}

/// An operand's fields, which are the required parameters and no others. Each comes with the code
/// for its absence; `codes` are for an operand that is no object and for a stray field.
fn arguments<'a>(
    name: &str,
    operand: &'a Bson,
    parameters: &[(&str, i32)],
    codes: [i32; 2],
) -> Result<Vec<&'a Bson>> {
    let refuse = |code, why: String| {
        let names = parameters.iter().map(|p| p.0).collect::<Vec<_>>().join(", ");
        Error::invalid(code, format!("{name} {why}; it takes an object with the fields {names}"))
    };
    let given = operand.as_document().ok_or_else(|| refuse(codes[0], format!("got {operand}")))?;
    if let Some(stray) = given.keys().find(|key| parameters.iter().all(|p| p.0 != *key)) {
        return Err(refuse(codes[1], format!("has no argument {stray:?}")));
    }
    let get = |&(field, code): &(&str, i32)| {
        given.get(field).ok_or_else(|| refuse(code, format!("needs {field:?}")))
    };
    parameters.iter().map(get).collect()
}

fn parse_count(_: &str, operand: &Bson, _: &Variables) -> Parsed {
    if operand.as_document().is_some_and(Document::is_empty) {
        return Ok((Function::Count, Expr::Constant(None)));
    }
    Err(Error::invalid(code::TYPE_MISMATCH, "$count takes no argument; write {\"$count\": {}}"))
}

fn parse_several(name: &str, operand: &Bson, variables: &Variables) -> Parsed {
    let (by, not_object) = match name {
        "$firstN" | "$lastN" => (By::Rank, 5787801),
        _ => (By::Value, 5787900),
    };
    let given =
        arguments(name, operand, &[("n", 5787906), ("input", 5787907)], [not_object, 5787901])?;
    let size = Size::parse(given[0], variables)?;
    let pick = Pick { by, greatest: matches!(name, "$lastN" | "$maxN"), size };
    let input = Expr::parse(given[1], variables)?;
    let argument = if pick.has_parts() { Expr::Array(vec![input]) } else { input };
    Ok((Function::Pick(pick), argument))
}

fn parse_sorted(name: &str, operand: &Bson, variables: &Variables) -> Parsed {
    let parameters = [("n", 5788003), ("output", 5788004), ("sortBy", 5788005)];
    let several = name.ends_with('N');
    let given = arguments(name, operand, &parameters[usize::from(!several)..], [5788001, 5788002])?;
    let (output, order) = (given[given.len() - 2], given[given.len() - 1]);
    let refuse = |code| {
        Error::invalid(code, format!("sortBy in {name} needs fields set to 1 or -1, not {order}"))
    };
    if order.as_document().ok_or_else(|| refuse(10065))?.is_empty() {
        return Err(refuse(9657900));
    }
    let keys = Sort::parse(order)?.keys;
    let mut parts = vec![Expr::parse(output, variables)?];
    parts.extend(keys.iter().map(|key| Expr::Field(key.path.clone())));
    let size = if several { Size::parse(given[0], variables)? } else { Size::One };
    let pick = Pick { by: By::Sort(keys), greatest: name.starts_with("$bottom"), size };
    Ok((Function::Pick(pick), Expr::Array(parts)))
}

fn parse_percentiles(name: &str, operand: &Bson, variables: &Variables) -> Parsed {
    let parameters = [("input", 40414), ("method", 40414), ("p", 40414)];
    let (count, not_object) = if name == "$median" { (2, 7436100) } else { (3, 7429703) };
    let given = arguments(name, operand, &parameters[..count], [not_object, 40415])?;
    if given[1].as_str() != Some("approximate") {
        let code = if given[1].as_str().is_some() { code::BAD_VALUE } else { code::TYPE_MISMATCH };
        let message = format!("the method of {name} must be \"approximate\", not {}", given[1]);
        return Err(Error::invalid(code, message));
    }
    let wanted = match given.get(2) {
        Some(source) => Percentiles::At(parse_fractions(source, variables)?),
        None => Percentiles::Median,
    };
    Ok((Function::Percentiles(wanted), Expr::parse(given[0], variables)?))
}

fn parse_fractions(source: &Bson, variables: &Variables) -> Result<Vec<f64>> {
    let refuse = |code| {
        let message = format!("p must be a constant array of numbers from 0 to 1, not {source}");
        Error::invalid(code, message)
    };
    let fraction = |item: &Bson| {
        let fraction = Number::of(item).ok_or_else(|| refuse(7750302))?.to_double();
        if (0.0..=1.0).contains(&fraction) { Ok(fraction) } else { Err(refuse(7750303)) }
    };
    match Expr::parse(source, variables)? {
        Expr::Constant(Some(Bson::Array(items))) if !items.is_empty() => {
            items.iter().map(fraction).collect()
        }
        Expr::Constant(_) => Err(refuse(7750301)),
        _ => Err(refuse(7750300)),
    }
}
