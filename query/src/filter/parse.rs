//! From BSON to filters.

use bson::spec::ElementType::{Decimal128, Double, Int32, Int64};
use bson::{Bson, Document, bson};
use sonde_model::order::compare;

use super::{Comparison, Filter, Predicate};
use crate::error::code::{BAD_VALUE, FAILED_TO_PARSE, TYPE_MISMATCH};
use crate::error::{Error, Result};
use crate::expression::{Expr, Variables};
use crate::value::{Argument, FieldPath, Number, Pattern};
use crate::value::{elements_or_self, find_type, is_operator, is_true, natural};

const TOP_LEVEL: [&str; 6] = ["$and", "$or", "$nor", "$expr", "$sampleRate", "$comment"];
const ON_FIELDS: &str = "$eq $ne $gt $gte $lt $lte $in $nin $not $exists $type $regex $mod $all \
                         $size $elemMatch $bitsAllSet $bitsAllClear $bitsAnySet $bitsAnyClear";

impl Filter {
    pub fn parse(source: &Document, variables: &Variables) -> Result<Self> {
        Parser { variables, in_element: false }.clauses(source)
    }
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    variables: &'a Variables,
    /// Whether this is inside `$elemMatch`, which takes no expressions.
    in_element: bool,
}

impl Parser<'_> {
    fn clauses(self, source: &Document) -> Result<Filter> {
        let clauses = source.iter().map(|(name, operand)| self.clause(name, operand));
        clauses.collect::<Result<_>>().map(Filter::And)
    }

    fn clause(self, name: &str, operand: &Bson) -> Result<Filter> {
        match name {
            "$and" => self.branches(name, operand).map(Filter::And),
            "$or" => self.branches(name, operand).map(Filter::Or),
            "$nor" => Ok(Filter::Or(self.branches(name, operand)?).negated()),
            "$expr" if self.in_element => {
                bail!(BAD_VALUE, "$expr cannot be used inside $elemMatch")
            }
            "$expr" => Expr::parse(operand, self.variables).map(Filter::Expr),
            "$sampleRate" => {
                let rate = Number::of(operand).map(Number::to_double);
                let rate = rate.filter(|rate| !self.in_element && (0.0..=1.0).contains(rate));
                let rate = rate.ok_or_else(|| needs(name, "a number from 0 to 1", operand))?;
                let test = bson!({ "$lt": [{ "$rand": {} }, rate] });
                Expr::parse(&test, &Variables::default()).map(Filter::Expr)
            }
            "$comment" => Ok(Filter::And(Vec::new())),
            _ if is_operator(name) => {
                Err(Error::unsupported(BAD_VALUE, "top-level operator", name, TOP_LEVEL))
            }
            _ => match as_operators(operand) {
                Some(operators) => self.operators(&FieldPath::lenient(name), operators),
                None => Ok(Filter::Field(FieldPath::lenient(name), self.literal(operand)?)),
            },
        }
    }

    fn branches(self, name: &str, operand: &Bson) -> Result<Vec<Filter>> {
        let refuse = || needs(name, "an array of one or more objects", operand);
        let branches = operand.as_array().filter(|items| !items.is_empty()).ok_or_else(refuse)?;
        branches.iter().map(|it| self.clauses(it.as_document().ok_or_else(refuse)?)).collect()
    }

    /// Parses a bare value: a field must match a regular expression, and equal anything else.
    fn literal(self, operand: &Bson) -> Result<Predicate> {
        match operand {
            Bson::RegularExpression(_) => self.regex(operand, None),
            _ => comparison(Comparison::Eq, operand),
        }
    }

    fn operators(self, path: &FieldPath, source: &Document) -> Result<Filter> {
        let tests = source.iter().map(|(name, operand)| self.operator(path, name, operand, source));
        tests.collect::<Result<_>>().map(Filter::And)
    }

    /// Parses one of `all` the operators on a field.
    fn operator(
        self,
        path: &FieldPath,
        name: &str,
        operand: &Bson,
        all: &Document,
    ) -> Result<Filter> {
        let field = |predicate| Filter::Field(path.clone(), predicate);
        let is_regex = matches!(operand, Bson::RegularExpression(_));
        Ok(match name {
            "$eq" => field(comparison(Comparison::Eq, operand)?),
            "$ne" if is_regex => bail!(BAD_VALUE, "$ne cannot take a regular expression; use $not"),
            "$ne" => field(comparison(Comparison::Eq, operand)?).negated(),
            "$gt" => field(comparison(Comparison::Gt, operand)?),
            "$gte" => field(comparison(Comparison::Gte, operand)?),
            "$lt" => field(comparison(Comparison::Lt, operand)?),
            "$lte" => field(comparison(Comparison::Lte, operand)?),
            "$in" => self.any_of(path, name, operand)?,
            "$nin" => self.any_of(path, name, operand)?.negated(),
            "$not" if is_regex => field(self.regex(operand, None)?).negated(),
            "$not" => match operand {
                Bson::Document(inner) if !inner.is_empty() => {
                    self.operators(path, inner)?.negated()
                }
                _ => return Err(needs(name, "operators or a regular expression", operand)),
            },
            "$exists" if is_true(Some(operand)) => field(Predicate::Exists),
            "$exists" => field(Predicate::Exists).negated(),
            "$type" => field(parse_types(operand)?),
            "$regex" => field(self.regex(operand, all.get("$options"))?),
            "$options" if all.contains_key("$regex") => Filter::And(Vec::new()),
            "$options" => bail!(BAD_VALUE, "$options needs a $regex beside it"),
            "$mod" => field(parse_mod(operand)?),
            "$all" => self.all_of(path, operand)?,
            "$size" => field(Predicate::Size(
                natural(operand).ok_or_else(|| needs(name, "a count", operand))?,
            )),
            "$elemMatch" => field(self.element(path, operand)?),
            "$bitsAllSet" | "$bitsAllClear" | "$bitsAnySet" | "$bitsAnyClear" => {
                field(self.bits(name, operand)?)
            }
            _ => {
                let known = ON_FIELDS.split_whitespace();
                return Err(Error::unsupported(BAD_VALUE, "query operator", name, known));
            }
        })
    }

    fn any_of(self, path: &FieldPath, name: &str, operand: &Bson) -> Result<Filter> {
        let mut values = Vec::new();
        let mut choices = Vec::new();
        for item in Argument::new(name, operand).array(BAD_VALUE)? {
            ensure!(as_operators(item).is_none(), BAD_VALUE, "{name} needs values, not {item}");
            match self.literal(item)? {
                Predicate::Compare(_, value) => values.push(value),
                pattern => choices.push(Filter::Field(path.clone(), pattern)),
            }
        }
        values.sort_by(compare);
        choices.push(Filter::Field(path.clone(), Predicate::In(values)));
        Ok(Filter::Or(choices))
    }

    fn all_of(self, path: &FieldPath, operand: &Bson) -> Result<Filter> {
        let mut filters = Vec::new();
        for item in Argument::new("$all", operand).array(BAD_VALUE)? {
            let predicate = match as_operators(item).map(|inner| inner.get("$elemMatch")) {
                Some(Some(element)) => self.element(path, element)?,
                Some(None) => return Err(needs("$all", "values or $elemMatch", item)),
                None => self.literal(item)?,
            };
            filters.push(Filter::Field(path.clone(), predicate));
        }
        Ok(if filters.is_empty() { Filter::Or(filters) } else { Filter::And(filters) })
    }

    fn element(self, path: &FieldPath, operand: &Bson) -> Result<Predicate> {
        let source = Argument::new("$elemMatch", operand).object(BAD_VALUE)?;
        let first = source.keys().next().map_or("", String::as_str);
        Ok(if is_operator(first) && !TOP_LEVEL.contains(&first) {
            Predicate::Element(Box::new(self.operators(path, source)?))
        } else {
            Predicate::ElementFields(Box::new(Self { in_element: true, ..self }.clauses(source)?))
        })
    }

    fn regex(self, operand: &Bson, options: Option<&Bson>) -> Result<Predicate> {
        let (pattern, own) = match operand {
            Bson::RegularExpression(regex) => (regex.pattern.as_str(), regex.options.as_str()),
            _ => (Argument::new("$regex", operand).string(BAD_VALUE)?, ""),
        };
        let options = Argument::new("$options", options).optional_string(BAD_VALUE)?;
        if options.is_some() && !own.is_empty() {
            bail!(51075, "give options in $regex or in $options, not both");
        }
        let pattern = Pattern::new(pattern, options.unwrap_or(own))?;
        self.variables.charge(pattern.bytes).map(|()| Predicate::Regex(pattern))
    }

    fn bits(self, name: &str, operand: &Bson) -> Result<Predicate> {
        if let Bson::Binary(mask) = operand {
            self.variables.charge(mask.bytes.len() * 8 * size_of::<usize>())?;
        }
        let Some(positions) = bit_positions(operand) else {
            let code = if Number::of(operand).is_some() { FAILED_TO_PARSE } else { BAD_VALUE };
            bail!(code, "{name} needs a mask or bit positions, not {operand}");
        };
        Ok(Predicate::Bits { positions, all: name.contains("All"), set: name.contains("Set") })
    }
}

fn needs(operator: &str, wanted: &str, given: &Bson) -> Error {
    Argument::new(operator, given).malformed(BAD_VALUE, wanted)
}

/// The operand as operators, unless it is a value to compare with.
fn as_operators(operand: &Bson) -> Option<&Document> {
    operand.as_document().filter(|fields| fields.keys().next().is_some_and(|key| is_operator(key)))
}

fn comparison(comparison: Comparison, operand: &Bson) -> Result<Predicate> {
    match operand {
        Bson::Undefined => bail!(BAD_VALUE, "a filter cannot compare with undefined; use $type"),
        Bson::RegularExpression(_) if comparison != Comparison::Eq => {
            bail!(BAD_VALUE, "a regular expression has no order; use $regex")
        }
        _ => Ok(Predicate::Compare(comparison, operand.clone())),
    }
}

fn parse_types(operand: &Bson) -> Result<Predicate> {
    let mut types = Vec::new();
    for item in elements_or_self(operand) {
        match (item.as_str(), find_type(item)) {
            (_, Some((_, number))) => types.push(number),
            (Some("number"), _) => {
                types.extend([Double, Int32, Int64, Decimal128].map(|t| t as u8))
            }
            (None, _) if Number::of(item).is_none() => {
                bail!(TYPE_MISMATCH, "$type needs a type's name or number, not {item}")
            }
            _ => return Err(needs("$type", "a type such as \"number\" or \"string\"", item)),
        }
    }
    ensure!(!types.is_empty(), FAILED_TO_PARSE, "$type needs at least one type");
    Ok(Predicate::Type(types))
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
    let mask = match operand {
        Bson::Array(items) => return items.iter().map(natural).collect(),
        Bson::Binary(data) => data.bytes.clone(),
        _ => natural(operand)?.to_le_bytes().into(),
    };
    Some((0..8 * mask.len()).filter(|at| mask[at / 8] >> (at % 8) & 1 == 1).collect())
}
