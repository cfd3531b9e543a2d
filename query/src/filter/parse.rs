//! From BSON to filters.

use bson::{Bson, Document, bson};
use sonde_model::order::compare;

use super::{Comparison, Filter, Predicate};
use crate::error::{Error, Result, bad, code};
use crate::expression::{Expr, Variables};
use crate::value::{FieldPath, Number, Pattern, TYPES, is_operator, is_true, whole};

const TOP_LEVEL: [&str; 6] = ["$and", "$or", "$nor", "$expr", "$sampleRate", "$comment"];
const ON_FIELDS: &str = "$eq $ne $gt $gte $lt $lte $in $nin $not $exists $type $regex $mod $all \
                         $size $elemMatch $bitsAllSet $bitsAllClear $bitsAnySet $bitsAnyClear";

fn needs(operator: &str, what: &str, given: &Bson) -> Error {
    bad(format!("{operator} needs {what}, not {given}"))
}

impl Filter {
    pub fn parse(source: &Document, variables: &Variables) -> Result<Self> {
        parse_clauses(source, Place { variables, is_element: false })
    }
}

#[derive(Clone, Copy)]
struct Place<'a> {
    variables: &'a Variables,
    /// Inside `$elemMatch`, which takes no expressions.
    is_element: bool,
}

impl Place<'_> {
    fn pattern(self, pattern: &str, options: &str) -> Result<Predicate> {
        let pattern = Pattern::new(pattern, options)?;
        self.variables.charge(pattern.bytes).map(|()| Predicate::Regex(pattern))
    }
}

fn parse_clauses(source: &Document, place: Place<'_>) -> Result<Filter> {
    let parse_clause = |(name, operand): (&String, &Bson)| match name.as_str() {
        "$and" => parse_branches(name, operand, place).map(Filter::And),
        "$or" => parse_branches(name, operand, place).map(Filter::Or),
        "$nor" => Ok(Filter::Or(parse_branches(name, operand, place)?).negated()),
        "$expr" if place.is_element => Err(bad("$expr cannot be used inside $elemMatch")),
        "$expr" => Expr::parse(operand, place.variables).map(Filter::Expr),
        "$sampleRate" => {
            let rate = Number::of(operand).map(Number::to_double);
            let rate = rate.filter(|rate| !place.is_element && (0.0..=1.0).contains(rate));
            let rate = rate.ok_or_else(|| needs(name, "a number from 0 to 1", operand))?;
            let test = bson!({ "$lt": [{ "$rand": {} }, rate] });
            Expr::parse(&test, &Variables::default()).map(Filter::Expr)
        }
        "$comment" => Ok(Filter::And(Vec::new())),
        _ if is_operator(name) => {
            Err(Error::unsupported(code::BAD_VALUE, "top-level operator", name, TOP_LEVEL))
        }
        _ => {
            let path = FieldPath::lenient(name);
            match operators(operand) {
                Some(operators) => parse_operators(&path, operators, place),
                None => Ok(Filter::Field(path, equals_or_matches(operand, place)?)),
            }
        }
    };
    source.iter().map(parse_clause).collect::<Result<_>>().map(Filter::And)
}

fn parse_branches(name: &str, operand: &Bson, place: Place<'_>) -> Result<Vec<Filter>> {
    let refuse = || needs(name, "an array of one or more objects", operand);
    let branches = operand.as_array().filter(|items| !items.is_empty()).ok_or_else(refuse)?;
    let parse = |branch: &Bson| parse_clauses(branch.as_document().ok_or_else(refuse)?, place);
    branches.iter().map(parse).collect()
}

/// The operand as operators, unless it is a value to compare with.
fn operators(operand: &Bson) -> Option<&Document> {
    operand.as_document().filter(|fields| fields.keys().next().is_some_and(|key| is_operator(key)))
}

fn equals_or_matches(operand: &Bson, place: Place<'_>) -> Result<Predicate> {
    match operand {
        Bson::RegularExpression(regex) => {
            place.pattern(regex.pattern.as_str(), regex.options.as_str())
        }
        _ => comparison(Comparison::Eq, operand),
    }
}

fn comparison(comparison: Comparison, operand: &Bson) -> Result<Predicate> {
    match operand {
        Bson::Undefined => Err(bad("a filter cannot compare with undefined; use $type")),
        Bson::RegularExpression(_) if comparison != Comparison::Eq => {
            Err(bad("a regular expression has no order; use $regex"))
        }
        _ => Ok(Predicate::Compare(comparison, operand.clone())),
    }
}

fn parse_operators(path: &FieldPath, source: &Document, place: Place<'_>) -> Result<Filter> {
    let parsed =
        source.iter().map(|(name, operand)| parse_operator(path, name, operand, source, place));
    parsed.collect::<Result<_>>().map(Filter::And)
}

fn parse_operator(
    path: &FieldPath,
    name: &str,
    operand: &Bson,
    all: &Document,
    place: Place<'_>,
) -> Result<Filter> {
    let field = |predicate| Filter::Field(path.clone(), predicate);
    Ok(match name {
        "$eq" => field(comparison(Comparison::Eq, operand)?),
        "$ne" if matches!(operand, Bson::RegularExpression(_)) => {
            return Err(bad("$ne cannot take a regular expression; use $not"));
        }
        "$ne" => field(comparison(Comparison::Eq, operand)?).negated(),
        "$gt" => field(comparison(Comparison::Gt, operand)?),
        "$gte" => field(comparison(Comparison::Gte, operand)?),
        "$lt" => field(comparison(Comparison::Lt, operand)?),
        "$lte" => field(comparison(Comparison::Lte, operand)?),
        "$in" => parse_in(path, name, operand, place)?,
        "$nin" => parse_in(path, name, operand, place)?.negated(),
        "$not" => match operand {
            Bson::RegularExpression(_) => field(equals_or_matches(operand, place)?).negated(),
            Bson::Document(inner) if !inner.is_empty() => {
                parse_operators(path, inner, place)?.negated()
            }
            _ => return Err(needs(name, "operators or a regular expression", operand)),
        },
        "$exists" if is_true(Some(operand)) => field(Predicate::Exists),
        "$exists" => field(Predicate::Exists).negated(),
        "$type" => field(parse_types(operand)?),
        "$regex" => field(parse_regex(operand, all.get("$options"), place)?),
        "$options" if all.contains_key("$regex") => Filter::And(Vec::new()),
        "$options" => return Err(bad("$options needs a $regex beside it")),
        "$mod" => field(parse_mod(operand)?),
        "$all" => parse_all(path, operand, place)?,
        "$size" => {
            let size = whole(operand).and_then(|size| size.try_into().ok());
            field(Predicate::Size(size.ok_or_else(|| needs(name, "a count", operand))?))
        }
        "$elemMatch" => field(parse_element(path, operand, place)?),
        "$bitsAllSet" | "$bitsAllClear" | "$bitsAnySet" | "$bitsAnyClear" => {
            if let Bson::Binary(mask) = operand {
                place.variables.charge(mask.bytes.len() * 8 * size_of::<usize>())?;
            }
            let positions = bit_positions(operand).ok_or_else(|| {
                let code = Number::of(operand).map_or(code::BAD_VALUE, |_| code::FAILED_TO_PARSE);
                Error::invalid(code, format!("{name} needs a mask or bit positions, not {operand}"))
            })?;
            field(Predicate::Bits {
                positions,
                all: name.contains("All"),
                set: name.contains("Set"),
            })
        }
        _ => {
            let known = ON_FIELDS.split_whitespace();
            return Err(Error::unsupported(code::BAD_VALUE, "query operator", name, known));
        }
    })
}

fn parse_in(path: &FieldPath, name: &str, operand: &Bson, place: Place<'_>) -> Result<Filter> {
    let (mut values, mut choices) = (Vec::new(), Vec::new());
    for item in operand.as_array().ok_or_else(|| needs(name, "an array", operand))? {
        if operators(item).is_some() {
            return Err(needs(name, "values", item));
        }
        match equals_or_matches(item, place)? {
            Predicate::Compare(_, value) => values.push(value),
            pattern => choices.push(Filter::Field(path.clone(), pattern)),
        }
    }
    values.sort_by(compare);
    choices.push(Filter::Field(path.clone(), Predicate::In(values)));
    Ok(Filter::Or(choices))
}

fn parse_all(path: &FieldPath, operand: &Bson, place: Place<'_>) -> Result<Filter> {
    let items = operand.as_array().ok_or_else(|| needs("$all", "an array", operand))?;
    let parse = |item: &Bson| {
        let predicate = match operators(item).map(|inner| inner.get("$elemMatch")) {
            Some(Some(element)) => parse_element(path, element, place)?,
            Some(None) => return Err(needs("$all", "values or $elemMatch", item)),
            None => equals_or_matches(item, place)?,
        };
        Ok(Filter::Field(path.clone(), predicate))
    };
    let filters = items.iter().map(parse).collect::<Result<_>>()?;
    Ok(if items.is_empty() { Filter::Or(filters) } else { Filter::And(filters) })
}

fn parse_element(path: &FieldPath, operand: &Bson, place: Place<'_>) -> Result<Predicate> {
    let source = operand.as_document().ok_or_else(|| needs("$elemMatch", "an object", operand))?;
    let first = source.keys().next().map_or("", String::as_str);
    Ok(if is_operator(first) && !TOP_LEVEL.contains(&first) {
        Predicate::Element(Box::new(parse_operators(path, source, place)?))
    } else {
        Predicate::ElementFields(Box::new(parse_clauses(
            source,
            Place { is_element: true, ..place },
        )?))
    })
}

fn parse_types(operand: &Bson) -> Result<Predicate> {
    let mut types = Vec::new();
    for item in operand.as_array().map_or(std::slice::from_ref(operand), Vec::as_slice) {
        let names = match item.as_str() {
            Some("number") => vec!["double", "int", "long", "decimal"],
            Some(name) => vec![name],
            None if Number::of(item).is_some() => Vec::new(),
            None => {
                let message = format!("$type needs a type's name or number, not {item}");
                return Err(Error::invalid(code::TYPE_MISMATCH, message));
            }
        };
        let before = types.len();
        let named = |(name, number): &&(&str, u8)| {
            names.contains(name) || whole(item) == Some((*number as i8).into())
        };
        types.extend(TYPES.iter().filter(named).map(|known| known.1));
        if types.len() == before {
            return Err(needs("$type", "a type such as \"number\" or \"string\"", item));
        }
    }
    if types.is_empty() {
        return Err(Error::invalid(code::FAILED_TO_PARSE, "$type needs at least one type"));
    }
    Ok(Predicate::Type(types))
}

fn parse_regex(operand: &Bson, options: Option<&Bson>, place: Place<'_>) -> Result<Predicate> {
    let (pattern, own) = match operand {
        Bson::String(pattern) => (pattern.as_str(), ""),
        Bson::RegularExpression(regex) => (regex.pattern.as_str(), regex.options.as_str()),
        _ => return Err(needs("$regex", "a string", operand)),
    };
    let options = match options {
        None => own,
        Some(Bson::String(options)) if own.is_empty() => options,
        Some(Bson::String(_)) => {
            return Err(Error::invalid(51075, "give options in $regex or in $options, not both"));
        }
        Some(other) => return Err(needs("$options", "a string", other)),
    };
    place.pattern(pattern, options)
}

fn parse_mod(operand: &Bson) -> Result<Predicate> {
    let items = operand.as_array().into_iter().flatten();
    let numbers: Vec<_> = items.map(|item| Number::of(item)?.truncated()).collect();
    match numbers[..] {
        [Some(divisor), Some(remainder)] if divisor != 0 => {
            Ok(Predicate::Mod { divisor, remainder })
        }
        _ => Err(needs("$mod", "[divisor, remainder] with a divisor other than 0", operand)),
    }
}

fn bit_positions(operand: &Bson) -> Option<Vec<usize>> {
    let natural = |value: &Bson| usize::try_from(whole(value)?).ok();
    let mask = match operand {
        Bson::Array(items) => return items.iter().map(natural).collect(),
        Bson::Binary(data) => data.bytes.clone(),
        _ => natural(operand)?.to_le_bytes().into(),
    };
    Some((0..8 * mask.len()).filter(|at| mask[at / 8] >> (at % 8) & 1 == 1).collect())
}
