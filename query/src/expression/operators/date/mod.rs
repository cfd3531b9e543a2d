//! Date operators. Each takes its date first, and a null date or option gives null.
//!
//! This file has the arithmetic: `$dateTrunc`, `$dateAdd`, `$dateSubtract` and `$dateDiff`.

mod fields;
pub(super) mod format;
pub(super) mod parse;
pub(super) mod parts;

use bson::{Bson, DateTime};

use super::{NULL, Operator, Syntax};
use super::{all_present, answer, constant, is_null, mismatch, string};
use crate::error::{Error, Result};
use crate::expression::Expr;
use crate::expression::syntax::Need::{Optional, Required};
use crate::value::calendar::{Unit, Weekday, Zone};
use crate::value::{Value, whole};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$dateTrunc", TRUNCATE, truncate)
        .checked(check_truncation)
        .still_if(|all, first, last| is_level(truncate, all, first, last)),
    Operator::new("$dateAdd", ADD, |all| add("$dateAdd", all, 1)).checked(check_addition),
    Operator::new("$dateSubtract", ADD, |all| add("$dateSubtract", all, -1))
        .checked(check_addition),
    Operator::new("$dateDiff", DIFFERENCE, difference)
        .checked(|all| check_options(&all[2], &all[3]))
        .still_if(|all, first, last| is_level(difference, all, first, last)),
];

const MAX_CALENDAR_BIN: i64 = 100_000_000_000;

const TRUNCATE: Syntax = Syntax::named(
    5439007,
    5439008,
    &[
        ("date", Required(5439009)),
        ("unit", Required(5439010)),
        ("binSize", Optional),
        ("timezone", Optional),
        ("startOfWeek", Optional),
    ],
);
const ADD: Syntax = Syntax::named(
    5166400,
    5166401,
    &[
        ("startDate", Required(5166402)),
        ("unit", Required(5166402)),
        ("amount", Required(5166402)),
        ("timezone", Optional),
    ],
);
const DIFFERENCE: Syntax = Syntax::named(
    5166301,
    5166302,
    &[
        ("startDate", Required(5166303)),
        ("endDate", Required(5166304)),
        ("unit", Required(5166305)),
        ("timezone", Optional),
        ("startOfWeek", Optional),
    ],
);

pub(super) fn millis(subject: &str, code: i32, value: &Bson) -> Result<i64> {
    match value {
        Bson::DateTime(date) => Ok(date.timestamp_millis()),
        Bson::Timestamp(stamp) => Ok(i64::from(stamp.time) * 1_000),
        Bson::ObjectId(id) => Ok(id.timestamp().timestamp_millis()),
        _ => Err(mismatch(subject, code, "a date", value)),
    }
}

/// UTC if the argument is left out, and `None` if it is null.
fn zone(argument: &Value) -> Result<Option<Zone>> {
    match argument {
        None => Ok(Some(Zone::UTC)),
        _ if is_null(argument) => Ok(None),
        Some(name) => Zone::parse(string("timezone", 40517, name)?).map(Some),
    }
}

fn check_zone(argument: &Expr) -> Result<()> {
    zone(&constant(argument).cloned()).map(drop)
}

fn unit(value: &Bson) -> Result<Unit> {
    Unit::parse(string("unit", 5439013, value)?)
}

fn bin_size(value: &Bson) -> Result<i64> {
    let refuse = |code| mismatch("binSize", code, "a whole number above 0", value);
    let size = whole(value).ok_or_else(|| refuse(5439017))?;
    if size > 0 { Ok(size) } else { Err(refuse(5439018)) }
}

/// `None` if it matters and is null.
fn week_start(unit: Unit, argument: &Value) -> Result<Option<Weekday>> {
    match argument {
        _ if unit == Unit::Week && is_null(argument) => Ok(None),
        Some(name) if unit == Unit::Week => Weekday::parse(string("startOfWeek", 5439015, name)?)
            .map(Some)
            .ok_or_else(|| mismatch("startOfWeek", 5439016, "a day such as monday", name)),
        _ => Ok(Some(Weekday::SUNDAY)),
    }
}

fn check_options(unit_name: &Expr, zone: &Expr) -> Result<()> {
    constant(unit_name).map(unit).transpose()?;
    check_zone(zone)
}

fn check_truncation(arguments: &[Expr]) -> Result<()> {
    check_options(&arguments[1], &arguments[3])?;
    constant(&arguments[2]).map(bin_size).transpose().map(drop)
}

fn check_addition(arguments: &[Expr]) -> Result<()> {
    check_options(&arguments[1], &arguments[3])
}

/// For operators that only rise or only fall with their date while the clock is left alone.
fn is_level(
    apply: fn(&[Value]) -> Result<Value>,
    arguments: &[Value],
    first: i64,
    last: i64,
) -> Option<bool> {
    let mut later: [Value; 5] = <&[Value; 5]>::try_from(arguments).ok()?.clone();
    later[0] = Some(DateTime::from_millis(last).into());
    let is_steady = zone(&arguments[3]).ok()??.is_steady(first, last);
    Some(is_steady && apply(arguments).ok()? == apply(&later).ok()?)
}

fn truncate(arguments: &[Value]) -> Result<Value> {
    let Some([date, name]) = all_present(arguments) else { return NULL };
    let (false, Some(zone)) = (is_null(&arguments[2]), zone(&arguments[3])?) else { return NULL };
    let unit = unit(name)?;
    let size = arguments[2].as_ref().map_or(Ok(1), bin_size)?;
    let Some(week_start) = week_start(unit, &arguments[4])? else { return NULL };
    if unit >= Unit::Day && size > MAX_CALENDAR_BIN {
        return Err(mismatch("$dateTrunc", 5439006, "a smaller binSize", &arguments[2]));
    }
    let start = zone.truncate(millis("$dateTrunc", 5166307, date)?, unit, size, week_start);
    let refuse = || Error::invalid(5439004, "$dateTrunc overflowed; use a smaller binSize");
    answer(DateTime::from_millis(start.ok_or_else(refuse)?))
}

fn add(name: &str, arguments: &[Value], sign: i64) -> Result<Value> {
    let Some([date, unit_name, amount]) = all_present(arguments) else { return NULL };
    let unit = unit(unit_name)?;
    let Some(zone) = zone(&arguments[3])? else { return NULL };
    let date = millis(name, 5166403, date)?;
    let count = whole(amount).ok_or_else(|| mismatch(name, 5166405, "a whole amount", amount))?;
    let sum = count.checked_mul(sign).and_then(|count| zone.add(date, unit, count));
    let refuse = || Error::invalid(5976500, format!("{name} overflowed; use a smaller amount"));
    answer(DateTime::from_millis(sum.ok_or_else(refuse)?))
}

fn difference(arguments: &[Value]) -> Result<Value> {
    let Some([from, to, name]) = all_present(arguments) else { return NULL };
    let unit = unit(name)?;
    let Some(week_start) = week_start(unit, &arguments[4])? else { return NULL };
    let Some(zone) = zone(&arguments[3])? else { return NULL };
    let (from, to) = (millis("$dateDiff", 5166307, from)?, millis("$dateDiff", 5166307, to)?);
    let refuse = || Error::invalid(5166308, "$dateDiff overflowed; use a longer unit");
    answer(zone.difference(from, to, unit, week_start).ok_or_else(refuse)?)
}
