//! Values as text, in the notation that MongoDB uses.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use bson::Bson;

use super::super::date::format::iso;
use crate::error::{Result, code};
use crate::expression::limit::SizeLimit;
use crate::value::{Argument, Number, present};

/// Writes a value as `$toString` does. `None` if its type has no text.
pub(super) fn to_text(value: &Bson) -> Result<Option<String>> {
    Ok(Some(match value {
        Bson::String(text) | Bson::Symbol(text) | Bson::JavaScriptCode(text) => text.clone(),
        Bson::Double(number) if number.is_nan() => "NaN".into(),
        Bson::Double(f64::INFINITY) => "Infinity".into(),
        Bson::Double(f64::NEG_INFINITY) => "-Infinity".into(),
        Bson::Double(number) => general(&format!("{number:e}"), 16),
        Bson::Int32(number) => number.to_string(),
        Bson::Int64(number) => number.to_string(),
        Bson::Decimal128(number) => number.to_string(),
        Bson::Boolean(flag) => flag.to_string(),
        Bson::ObjectId(id) => id.to_hex(),
        Bson::DateTime(date) => iso(date.timestamp_millis())
            .map_err(|error| invalid!(code::CONVERSION_FAILURE, "{error}"))?,
        Bson::Timestamp(stamp) => format!("Timestamp({}, {})", stamp.time, stamp.increment),
        Bson::RegularExpression(regex) => format!("/{}/{}", regex.pattern, regex.options),
        Bson::Binary(binary) => match binary.to_uuid() {
            Ok(uuid) => uuid.to_string(),
            Err(_) => BASE64_STANDARD.encode(&binary.bytes),
        },
        Bson::MinKey => "MinKey".into(),
        Bson::MaxKey => "MaxKey".into(),
        Bson::Array(_) | Bson::Document(_) => return json(value),
        _ => return Ok(None),
    }))
}

/// Converts an argument of a string operator such as `$toUpper`: null is empty, and a double has
/// 6 digits.
pub fn coerce(argument: Argument<'_>) -> Result<Cow<'_, str>> {
    Ok(Cow::Owned(match present(argument.value) {
        None => String::new(),
        Some(Bson::String(text) | Bson::Symbol(text)) => return Ok(text.into()),
        Some(Bson::Double(number)) if number.is_finite() => general(&format!("{number:.5e}"), 6),
        Some(Bson::Double(number)) => number.to_string().to_ascii_lowercase(),
        Some(Bson::DateTime(date)) => iso(date.timestamp_millis())?,
        Some(value) if Number::of(value).is_some() => to_text(value)?.unwrap_or_default(),
        _ => return Err(argument.mismatch(16007, "a string")),
    }))
}

/// Rewrites Rust's scientific notation as C's `%g`, which uses an exponent from `limit` up.
fn general(scientific: &str, limit: i32) -> String {
    let (digits, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
    let exponent: i32 = exponent.parse().unwrap_or(0);
    if (-4..limit).contains(&exponent) {
        return scientific.parse::<f64>().unwrap_or(f64::NAN).to_string();
    }
    format!("{}e{exponent:+03}", digits.trim_end_matches('0').trim_end_matches('.'))
}

/// Plain JSON, in which a type that JSON lacks is a string.
fn json(value: &Bson) -> Result<Option<String>> {
    let join = |parts: Result<Option<Vec<String>>>, open, close| {
        Ok(parts?.map(|parts| format!("{open}{}{close}", parts.join(","))))
    };
    match value {
        Bson::Null | Bson::Undefined => Ok(Some("null".into())),
        Bson::Array(items) => join(items.iter().map(json).collect(), '[', ']'),
        Bson::Document(fields) => {
            let field = |(name, value): (&String, &Bson)| {
                Ok(json(value)?.map(|value| format!("{}:{value}", quoted(name))))
            };
            join(fields.iter().map(field).collect(), '{', '}')
        }
        Bson::Boolean(_) => to_text(value),
        _ if Number::of(value).is_some_and(|it| it.to_decimal().is_finite()) => to_text(value),
        _ => Ok(to_text(value)?.as_deref().map(quoted)),
    }
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Reads plain JSON, in which `$` means nothing. `None` if it is malformed.
pub(super) fn from_json(text: &str) -> Result<Option<Bson>> {
    fn convert(json: serde_json::Value) -> Option<Bson> {
        match json {
            serde_json::Value::Array(items) => items.into_iter().map(convert).collect(),
            serde_json::Value::Object(fields) => {
                let field = |(name, json): (String, _)| {
                    (!name.contains('\0')).then_some(name).zip(convert(json))
                };
                fields.into_iter().map(field).collect::<Option<_>>().map(Bson::Document)
            }
            scalar => scalar.try_into().ok(),
        }
    }
    SizeLimit::default().reserve(text.matches([',', '[', ':']).count() * size_of::<Bson>())?;
    Ok(serde_json::from_str(text).ok().and_then(convert))
}
