//! Date operators. Each takes its date first, and a null date or option gives null.
//!
//! This file has the arithmetic: `$dateTrunc`, `$dateAdd`, `$dateSubtract` and `$dateDiff`.

mod fields;
pub(super) mod format;
pub(super) mod parse;
pub(super) mod parts;

use bson::DateTime;

use super::*;
use crate::expression::operator::Eager;
use crate::value::calendar::{Unit, Weekday, Zone};
use crate::value::whole;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$dateTrunc", Named(TRUNCATE), truncate)
        .strict_in(2)
        .checked(check_truncation)
        .constant_if(|call, first, last| is_level(truncate, call, first, last)),
    Operator::new("$dateAdd", Named(ADD), |call| add(call, 1)).strict_in(3).checked(check_addition),
    Operator::new("$dateSubtract", Named(ADD), |call| add(call, -1))
        .strict_in(3)
        .checked(check_addition),
    Operator::new("$dateDiff", Named(DIFFERENCE), difference)
        .strict_in(3)
        .checked(|all| check_options(&all[2], &all[3]))
        .constant_if(|call, first, last| is_level(difference, call, first, last)),
];

const TRUNCATE: Signature = Signature::new(5439007, 5439008)
    .requires(&[("date", 5439009), ("unit", 5439010)])
    .accepts(&["binSize", "timezone", "startOfWeek"]);
const ADD: Signature = Signature::new(5166400, 5166401)
    .requires(&[("startDate", 5166402), ("unit", 5166402), ("amount", 5166402)])
    .accepts(&["timezone"]);
const DIFFERENCE: Signature = Signature::new(5166301, 5166302)
    .requires(&[("startDate", 5166303), ("endDate", 5166304), ("unit", 5166305)])
    .accepts(&["timezone", "startOfWeek"]);

/// MongoDB's limit on the `binSize` of days and longer units.
const MAX_CALENDAR_BIN: i64 = 100_000_000_000;

/// The time of a date, a timestamp or an ObjectId.
pub(super) fn to_millis(value: &Bson) -> Option<i64> {
    match value {
        Bson::DateTime(date) => Some(date.timestamp_millis()),
        Bson::Timestamp(stamp) => Some(i64::from(stamp.time) * 1_000),
        Bson::ObjectId(id) => Some(id.timestamp().timestamp_millis()),
        _ => None,
    }
}

fn millis(argument: Argument<'_>, code: i32) -> Result<i64> {
    argument.read(code, "a date", to_millis)
}

/// Gives UTC if the argument is left out, and `None` if it is null.
fn zone(argument: Option<&Bson>) -> Result<Option<Zone>> {
    let Some(name) = Argument::new("timezone", argument).given() else {
        return Ok(Some(Zone::UTC));
    };
    name.nullable_string(40517)?.map(Zone::parse).transpose()
}

fn check_zone(argument: &Expr) -> Result<()> {
    zone(constant(argument)).map(drop)
}

fn unit(value: &Bson) -> Result<Unit> {
    Unit::parse(Argument::new("unit", value).string(5439013)?)
}

fn bin_size(value: &Bson) -> Result<i64> {
    let refuse = |code| Argument::new("binSize", value).mismatch(code, "a whole number above 0");
    let size = whole(value).ok_or_else(|| refuse(5439017))?;
    if size > 0 { Ok(size) } else { Err(refuse(5439018)) }
}

/// Gives `None` if the argument matters and is null.
fn week_start(unit: Unit, argument: Argument<'_>) -> Result<Option<Weekday>> {
    let argument = argument.named("startOfWeek").given().filter(|_| unit == Unit::Week);
    let Some(argument) = argument else { return Ok(Some(Weekday::SUNDAY)) };
    let Some(name) = argument.nullable_string(5439015)? else { return Ok(None) };
    argument.read(5439016, "a day such as monday", |_| Weekday::parse(name)).map(Some)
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

impl Expr {
    /// For a `$dateTrunc` whose bins all have one length: the start of any bin, and that length.
    pub fn fixed_bins(&self) -> Option<(i64, i64)> {
        let Self::Call(Operator { name: "$dateTrunc", .. }, arguments) = self else { return None };
        let mut values = vec![Some(DateTime::from_millis(0).into())];
        for argument in &arguments[1..] {
            values.push(if let Self::Constant(value) = argument {
                value.clone()
            } else {
                return None;
            });
        }
        let call = Call { name: "$dateTrunc", values: &values };
        let unit = unit(call.arg(1).value?).ok()?;
        let is_fixed = unit < Unit::Day || matches!(zone(call.arg(3).value).ok()??, Zone::Fixed(_));
        let length = unit.millis()?.checked_mul(call.arg(2).value.map_or(Ok(1), bin_size).ok()?)?;
        let start = truncate(call).ok()??.as_datetime()?.timestamp_millis();
        // No sum of these and a reading's time can overflow.
        (is_fixed && length < 1 << 50).then_some((start, length))
    }
}

/// Whether an operator that is monotonic in its date gives one result from `first` to `last`.
/// It is monotonic only while the zone's offset stays the same.
fn is_level(function: Eager, call: Call<'_>, first: i64, last: i64) -> Option<bool> {
    let mut later: [Value; 5] = <&[Value; 5]>::try_from(call.values).ok()?.clone();
    later[0] = Some(DateTime::from_millis(last).into());
    let is_steady = zone(call.arg(3).value).ok()??.is_steady(first, last);
    Some(is_steady && function(call).ok()? == function(Call { values: &later, ..call }).ok()?)
}

fn truncate(call: Call<'_>) -> Result<Value> {
    let (false, Some(zone)) = (call.arg(2).is_null(), zone(call.arg(3).value)?) else {
        return NULL;
    };
    let unit = unit(call.arg(1).or_null())?;
    let size = call.arg(2).value.map_or(Ok(1), bin_size)?;
    let Some(week_start) = week_start(unit, call.arg(4))? else { return NULL };
    if unit >= Unit::Day && size > MAX_CALENDAR_BIN {
        return Err(call.arg(2).mismatch(5439006, "a smaller binSize"));
    }
    let start = zone.truncate(millis(call.arg(0), 5166307)?, unit, size, week_start);
    let refuse = || invalid!(5439004, "$dateTrunc overflowed; use a smaller binSize");
    answer(DateTime::from_millis(start.ok_or_else(refuse)?))
}

fn add(call: Call<'_>, sign: i64) -> Result<Value> {
    let unit = unit(call.arg(1).or_null())?;
    let Some(zone) = zone(call.arg(3).value)? else { return NULL };
    let date = millis(call.arg(0), 5166403)?;
    let count = call.arg(2).read(5166405, "a whole amount", whole)?;
    let sum = count.checked_mul(sign).and_then(|count| zone.add(date, unit, count));
    let refuse = || invalid!(5976500, "{} overflowed; use a smaller amount", call.name);
    answer(DateTime::from_millis(sum.ok_or_else(refuse)?))
}

fn difference(call: Call<'_>) -> Result<Value> {
    let unit = unit(call.arg(2).or_null())?;
    let Some(week_start) = week_start(unit, call.arg(4))? else { return NULL };
    let Some(zone) = zone(call.arg(3).value)? else { return NULL };
    let (from, to) = (millis(call.arg(0), 5166307)?, millis(call.arg(1), 5166307)?);
    let refuse = || invalid!(5166308, "$dateDiff overflowed; use a longer unit");
    answer(zone.difference(from, to, unit, week_start).ok_or_else(refuse)?)
}
