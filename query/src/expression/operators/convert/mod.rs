//! Types: `$type`, `$isNumber`, `$convert` and its shorthands.

pub(super) mod text;

use bson::oid::ObjectId;
use bson::{Bson, DateTime};

use super::date::{self, millis};
use super::{Argument, NULL, Operator, Syntax, all_present, answer, constant, lazy, mismatch};
use crate::error::{Error, ErrorKind, Result, code};
use crate::expression::syntax::Need::{OrNull, Required, Trailing};
use crate::value::calendar::Zone;
use crate::value::decimal::{self, Decimal};
use crate::value::{Number, TYPES, Value, is_true, present, type_name, whole};

const ONE: Syntax = Syntax::Exactly(1);
const CONVERT: Syntax = Syntax::named(
    code::FAILED_TO_PARSE,
    code::FAILED_TO_PARSE,
    &[
        ("input", Required(code::FAILED_TO_PARSE)),
        ("to", Required(code::FAILED_TO_PARSE)),
        ("onNull", OrNull),
        ("onError", Trailing),
    ],
);

macro_rules! shorthand {
    ($name:literal, $to:literal) => {
        Operator::new($name, ONE, |all| match all_present(all) {
            Some([value]) => convert(value, $to).map(Some),
            None => NULL,
        })
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$type", ONE, |all| answer(all[0].as_ref().map_or("missing", type_name))),
    Operator::new("$isNumber", ONE, |all| answer(all[0].as_ref().and_then(Number::of).is_some())),
    lazy!("$convert", CONVERT, convert_or)
        .checked(|all| constant(&all[1]).map(target).transpose().map(drop)),
    shorthand!("$toBool", "bool"),
    shorthand!("$toInt", "int"),
    shorthand!("$toLong", "long"),
    shorthand!("$toDouble", "double"),
    shorthand!("$toDecimal", "decimal"),
    shorthand!("$toString", "string"),
    shorthand!("$toArray", "array"),
    shorthand!("$toObject", "object"),
    shorthand!("$toDate", "date"),
    shorthand!("$toObjectId", "objectId"),
];

/// The name of the type that a name or a number stands for.
fn target(to: &Bson) -> Result<&'static str> {
    let to = to.as_document().and_then(|fields| fields.get("type")).unwrap_or(to);
    let is = |(name, number): &&(&str, u8)| {
        to.as_str() == Some(name) || whole(to) == Some((*number as i8).into())
    };
    let code = if to.as_str().is_some() { code::BAD_VALUE } else { code::FAILED_TO_PARSE };
    let refuse = || mismatch("$convert", code, "a type such as \"double\" or \"string\"", to);
    TYPES.iter().find(is).map(|known| known.0).ok_or_else(refuse)
}

fn convert_or(count: usize, argument: Argument<'_>) -> Result<Value> {
    let (to, input) = (argument(1)?, argument(0)?);
    let to = present(to.as_ref()).map(target).transpose()?;
    let Some(input) = present(input.as_ref()) else { return argument(2) };
    let Some(to) = to else { return NULL };
    match convert(input, to) {
        Err(error) if count > 3 && error.code() == code::CONVERSION_FAILURE => argument(3),
        result => result.map(Some),
    }
}

fn convert(value: &Bson, to: &str) -> Result<Bson> {
    let converted = match (to, value) {
        _ if to == type_name(value) => Some(value.clone()),
        ("bool", _) => Some(is_true(Some(value)).into()),
        ("string", _) => text::exactly(value)?.map(Bson::String),
        ("date", Bson::String(text)) => Some(date::parse::read(text, None, &Zone::UTC)?.into()),
        ("date", Bson::Int32(_)) => None,
        ("date", _) => {
            let number = Number::of(value).and_then(Number::truncated);
            number.or_else(|| millis(to, 0, value).ok()).map(|at| DateTime::from_millis(at).into())
        }
        ("objectId", Bson::String(text)) => ObjectId::parse_str(text).ok().map(Bson::ObjectId),
        ("int" | "long" | "double" | "decimal", _) => to_number(value, to),
        ("array" | "object", Bson::String(text)) => {
            text::from_json(text)?.filter(|parsed| type_name(parsed) == to)
        }
        ("binData", _) | ("array", Bson::Binary(_)) => {
            let message = format!("$convert from {} to {to} is not supported", type_name(value));
            return Err(Error::new(ErrorKind::Unsupported, 168, message));
        }
        _ => None,
    };
    converted.ok_or_else(|| {
        let subject = format!("with no onError in $convert, a conversion to {to}");
        mismatch(&subject, code::CONVERSION_FAILURE, "a value that fits that type", value)
    })
}

fn to_number(value: &Bson, to: &str) -> Option<Bson> {
    let number = match value {
        Bson::Boolean(flag) => Number::Int((*flag).into()),
        Bson::DateTime(date) if to != "int" => Number::Long(date.timestamp_millis()),
        Bson::String(text) => parse_number(text, to)?,
        _ => Number::of(value)?,
    };
    Some(match (to, number) {
        ("int", _) => Bson::Int32(number.truncated()?.try_into().ok()?),
        ("long", _) => Bson::Int64(number.truncated()?),
        ("double", Number::Decimal(exact)) => Bson::Double(in_range(number.to_double(), exact)?),
        ("double", _) => Bson::Double(number.to_double()),
        _ => decimal::to_bson(number.to_decimal()),
    })
}

/// The double, unless it overflowed or underflowed on its way from the decimal.
fn in_range(double: f64, exact: Decimal) -> Option<f64> {
    (double.is_normal() || exact.is_zero() || !exact.is_finite()).then_some(double)
}

fn parse_number(text: &str, to: &str) -> Option<Number> {
    match to {
        "double" => in_range(text.parse().ok()?, decimal::from_text(text)).map(Number::Double),
        "decimal" => {
            let mut context = dec::Context::<Decimal>::default();
            let number = context.parse(text).ok()?;
            let status = context.status();
            (!status.overflow() && !status.underflow()).then_some(Number::Decimal(number))
        }
        _ => text.parse().ok().map(Number::Long),
    }
}
