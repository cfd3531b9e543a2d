//! `$dateFromString`.

use super::fields::Fields;
use super::format::read_format;
use super::*;
use crate::error::code::CONVERSION_FAILURE;

pub const OPERATORS: &[Operator] =
    &[Operator::short_circuit("$dateFromString", Named(FROM_STRING), from_string).checked(check)];

const FROM_STRING: Signature = Signature::new(40540, 40541)
    .requires(&[("dateString", 40542)])
    .accepts(&["format", "timezone", "onNull", "onError"]);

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

fn check(arguments: &[Expr]) -> Result<()> {
    check_zone(&arguments[2])?;
    read_format(constant(&arguments[1]), 40684, SPECIFIERS).map(drop)
}

fn from_string(count: usize, evaluate: Evaluate<'_>) -> Result<Value> {
    let (text, given, zone_name) = (evaluate(0)?, evaluate(1)?, evaluate(2)?);
    let format = read_format(given.as_ref(), 40684, SPECIFIERS)?;
    let zone = zone(zone_name.as_ref())?;
    let Some(text) = Argument::new("$dateFromString", &text).present() else { return evaluate(3) };
    let date = match (text.string(CONVERSION_FAILURE), zone) {
        (Err(error), _) => Err(error),
        (Ok(text), Some(zone)) if given.is_none() || format.is_some() => read(text, format, &zone),
        _ => return NULL,
    };
    date.map_or_else(|error| if count > 4 { evaluate(4) } else { Err(error) }, answer)
}

pub fn read(text: &str, format: Option<&str>, zone: &Zone) -> Result<DateTime> {
    let refuse = |why: &str| invalid!(CONVERSION_FAILURE, "cannot read the date {text:.64}: {why}");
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
    let is_weekday = |name: &str| Weekday::parse(name).is_some();
    let text = text.split_once([',', ' ']).filter(|it| is_weekday(it.0)).map_or(text, |it| it.1);
    DATES.iter().find_map(|format| {
        let (date, rest) = Fields::lenient(format).read(text.trim_start(), format)?;
        let time = rest.strip_prefix(['T', 't', ' ', ',']).map(str::trim_start);
        let timed = TIMES.iter().filter_map(|format| date.read(time?, format));
        timed.chain([(date, rest)]).find_map(|(fields, rest)| fields.read_ending(rest))
    })
}
