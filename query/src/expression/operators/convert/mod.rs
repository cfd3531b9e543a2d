//! Types: `$type`, `$isNumber`, `$convert` and its shorthands.

pub(super) mod text;

use bson::DateTime;
use bson::oid::ObjectId;

use super::*;
use crate::error::{Error, ErrorKind, code};
use crate::value::calendar::Zone;
use crate::value::decimal::{self, Decimal};
use crate::value::{Number, find_type, is_true, type_name};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$type", Exactly(1), |call| {
        answer(call.arg(0).value.map_or("missing", type_name))
    }),
    Operator::new("$isNumber", Exactly(1), |call| {
        answer(Number::of(call.arg(0).or_null()).is_some())
    }),
    Operator::short_circuit("$convert", Named(CONVERT), convert_or)
        .checked(|all| constant(&all[1]).map(target).transpose().map(drop)),
    Operator::strict("$toBool", 1, |call| shorthand(call, "bool")),
    Operator::strict("$toInt", 1, |call| shorthand(call, "int")),
    Operator::strict("$toLong", 1, |call| shorthand(call, "long")),
    Operator::strict("$toDouble", 1, |call| shorthand(call, "double")),
    Operator::strict("$toDecimal", 1, |call| shorthand(call, "decimal")),
    Operator::strict("$toString", 1, |call| shorthand(call, "string")),
    Operator::strict("$toArray", 1, |call| shorthand(call, "array")),
    Operator::strict("$toObject", 1, |call| shorthand(call, "object")),
    Operator::strict("$toDate", 1, |call| shorthand(call, "date")),
    Operator::strict("$toObjectId", 1, |call| shorthand(call, "objectId")),
];

const CONVERT: Signature = Signature::UNIFORM
    .requires(&[("input", code::FAILED_TO_PARSE), ("to", code::FAILED_TO_PARSE)])
    .accepts(&["onNull", "onError"]);

fn shorthand(call: Call<'_>, to: &str) -> Result<Value> {
    convert(call.arg(0).or_null(), to).map(Some)
}

/// The name of the type that the `to` of `$convert` stands for.
fn target(to: &Bson) -> Result<&'static str> {
    let to = to.as_document().and_then(|fields| fields.get("type")).unwrap_or(to);
    let code = if to.as_str().is_some() { code::BAD_VALUE } else { code::FAILED_TO_PARSE };
    let wanted = "a type such as \"double\" or \"string\"";
    Argument::new("$convert", to).read(code, wanted, find_type).map(|(name, _)| name)
}

fn convert_or(count: usize, evaluate: Evaluate<'_>) -> Result<Value> {
    let (to, input) = (evaluate(1)?, evaluate(0)?);
    let to = present(to.as_ref()).map(target).transpose()?;
    let Some(input) = present(input.as_ref()) else { return evaluate(2) };
    let Some(to) = to else { return NULL };
    match convert(input, to) {
        Err(error) if count > 3 && error.code() == code::CONVERSION_FAILURE => evaluate(3),
        result => result.map(Some),
    }
}

fn convert(value: &Bson, to: &str) -> Result<Bson> {
    let converted = match (to, value) {
        _ if to == type_name(value) => Some(value.clone()),
        ("bool", _) => Some(is_true(Some(value)).into()),
        ("string", _) => text::to_text(value)?.map(Bson::String),
        ("date", Bson::String(text)) => Some(date::parse::read(text, None, &Zone::UTC)?.into()),
        ("date", Bson::Int32(_)) => None,
        ("date", _) => {
            let number = Number::of(value).and_then(Number::truncated);
            number.or_else(|| date::to_millis(value)).map(|at| DateTime::from_millis(at).into())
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
        Argument::new(&subject, value)
            .mismatch(code::CONVERSION_FAILURE, "a value that fits that type")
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
