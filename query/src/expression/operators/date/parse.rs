//! `$dateFromString`.

use bson::DateTime;

use super::super::{Argument, NULL, Operator, Syntax, answer, constant, is_null, lazy, string};
use super::fields::Fields;
use super::format::check_format;
use super::{check_zone, zone};
use crate::error::{Error, Result, code};
use crate::expression::Expr;
use crate::expression::syntax::Need::{Optional, OrNull, Required, Trailing};
use crate::value::calendar::Zone;
use crate::value::{Value, present};

pub const OPERATORS: &[Operator] = &[lazy!("$dateFromString", SYNTAX, from_string).checked(check)];

const SYNTAX: Syntax = Syntax::named(
    40540,
    40541,
    &[
        ("dateString", Required(40542)),
        ("format", Optional),
        ("timezone", Optional),
        ("onNull", OrNull),
        ("onError", Trailing),
    ],
);

const SPECIFIERS: &str = "bBdGHjLmMSuVYzZ%";

/// What is tried when no format is given. Any of the dates may be followed by any of the times.
const DATES: [&str; 13] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y%m%d",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d-%m-%Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%b %d %Y",
    "%d %b %Y",
    "%G-W%V-%u",
    "%Y-%m",
    "%b %Y",
];
const TIMES: [&str; 6] = ["%H:%M:%S.%L", "%H:%M:%S", "%H:%M", "%H%M%S.%L", "%H%M%S", "%H"];

fn format(argument: &Value) -> Result<Option<&str>> {
    let format = present(argument.as_ref()).map(|it| string("format", 40684, it)).transpose()?;
    format.map(|format| check_format(format, SPECIFIERS)).transpose()?;
    Ok(format)
}

fn check(arguments: &[Expr]) -> Result<()> {
    check_zone(&arguments[2])?;
    format(&constant(&arguments[1]).cloned()).map(drop)
}

fn from_string(count: usize, argument: Argument<'_>) -> Result<Value> {
    let (text, given, zone_name) = (argument(0)?, argument(1)?, argument(2)?);
    let (format, zone) = (format(&given)?, zone(&zone_name)?);
    let Some(text) = present(text.as_ref()) else { return argument(3) };
    let date = match (string("$dateFromString", code::CONVERSION_FAILURE, text), zone) {
        (Err(error), _) => Err(error),
        (Ok(text), Some(zone)) if !is_null(&given) => read(text, format, &zone),
        _ => return NULL,
    };
    date.map_or_else(|error| if count > 4 { argument(4) } else { Err(error) }, answer)
}

pub fn read(text: &str, format: Option<&str>, zone: &Zone) -> Result<DateTime> {
    let refuse = |why: &str| {
        Error::invalid(code::CONVERSION_FAILURE, format!("cannot read the date {text:.64}: {why}"))
    };
    let fields = match format {
        Some(format) => {
            let read = Fields::default().read(text, format).filter(|(_, rest)| rest.is_empty());
            read.map(|(fields, _)| fields).ok_or_else(|| refuse("it does not fit the format"))?
        }
        None => {
            guess(text.trim()).ok_or_else(|| refuse("write it in ISO 8601, or give a format"))?
        }
    };
    let local = fields.local().ok_or_else(|| refuse("a part of it is missing or out of range"))?;
    let date = match (fields.offset, zone) {
        (None, _) => zone.date(local),
        (Some(offset), Zone::Fixed(0)) => Some(local - offset),
        (Some(_), _) => return Err(refuse("it has a zone of its own, so leave timezone out")),
    };
    date.map(DateTime::from_millis).ok_or_else(|| refuse("it is out of range"))
}

fn guess(text: &str) -> Option<Fields> {
    let is_weekday = |name: &str| crate::value::calendar::Weekday::parse(name).is_some();
    let text = text.split_once([',', ' ']).filter(|it| is_weekday(it.0)).map_or(text, |it| it.1);
    DATES.iter().find_map(|format| {
        let (date, rest) = Fields::loose(format).read(text.trim_start(), format)?;
        let time = rest.strip_prefix(['T', 't', ' ', ',']).map(str::trim_start);
        let timed = TIMES.iter().filter_map(|format| date.read(time?, format));
        timed.chain([(date, rest)]).find_map(|(fields, rest)| fields.read_ending(rest))
    })
}
