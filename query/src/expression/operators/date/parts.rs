//! Taking dates apart and putting them together: `$year` and its kin, `$dateToParts` and
//! `$dateFromParts`.

use bson::{Bson, DateTime, Document, doc};

use super::super::{NULL, Operator, Syntax, all_present, answer, is_null, mismatch};
use super::{check_zone, millis, zone};
use crate::error::{Error, Result};
use crate::expression::syntax::Named;
use crate::expression::syntax::Need::{Optional, Required};
use crate::expression::{Expr, Variables};
use crate::value::calendar::Unit;
use crate::value::civil::{Civil, DAY, HOUR, MINUTE, SECOND, days_to, days_to_iso};
use crate::value::{Value, whole};

/// An operator that gives one part of a date, which can change only when `$unit` does.
macro_rules! part {
    ($name:literal, $unit:ident, $part:expr) => {
        Operator::new($name, Syntax::Custom(parse_part), |all| part($name, all, $part))
            .checked(|all| check_zone(&all[1]))
            .still_if(|all, first, last| {
                Some(zone(&all[1]).ok()??.stays_within(first, last, Unit::$unit))
            })
    };
}

pub const OPERATORS: &[Operator] = &[
    part!("$year", Year, |at| at.year),
    part!("$month", Month, |at| at.month),
    part!("$dayOfMonth", Day, |at| at.day),
    part!("$hour", Hour, |at| at.hour),
    part!("$minute", Minute, |at| at.minute),
    part!("$second", Second, |at| at.second),
    part!("$millisecond", Millisecond, |at| at.millisecond),
    part!("$dayOfYear", Day, Civil::day_of_year),
    part!("$dayOfWeek", Day, Civil::day_of_week),
    part!("$week", Day, Civil::week),
    part!("$isoDayOfWeek", Day, Civil::iso_day_of_week),
    part!("$isoWeek", Day, Civil::iso_week),
    part!("$isoWeekYear", Day, Civil::iso_week_year),
    Operator::new("$dateToParts", TO_PARTS, to_parts).checked(|all| check_zone(&all[1])),
    Operator::new("$dateFromParts", Syntax::Named(FROM_PARTS), from_parts).checked(check_calendar),
];

const TO_PARTS: Syntax = Syntax::named(
    40524,
    40520,
    &[("date", Required(40522)), ("timezone", Optional), ("iso8601", Optional)],
);
const FROM_PARTS: Named = Named {
    parameters: &[
        ("year", Optional),
        ("month", Optional),
        ("day", Optional),
        ("isoWeekYear", Optional),
        ("isoWeek", Optional),
        ("isoDayOfWeek", Optional),
        ("hour", Optional),
        ("minute", Optional),
        ("second", Optional),
        ("millisecond", Optional),
        ("timezone", Optional),
    ],
    not_object: 40519,
    unknown: 40518,
};

/// A date, alone or in an array, or an object with a date and a zone.
fn parse_part(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    const PART: Named = Named {
        parameters: &[("date", Required(40539)), ("timezone", Optional)],
        not_object: 40535,
        unknown: 40535,
    };
    let is_call = |fields: &Document| fields.keys().next().is_some_and(|key| key.starts_with('$'));
    let date = match operand {
        Bson::Document(fields) if !is_call(fields) => return PART.parse(name, operand, variables),
        Bson::Array(items) if items.len() == 1 => &items[0],
        Bson::Array(_) => return Err(Error::invalid(40536, format!("{name} takes one date"))),
        _ => operand,
    };
    Ok(vec![Expr::parse(date, variables)?, Expr::Constant(None)])
}

fn part(name: &str, arguments: &[Value], part: fn(&Civil) -> i64) -> Result<Value> {
    let Some([date]) = all_present(arguments) else { return NULL };
    let Some(zone) = zone(&arguments[1])? else { return NULL };
    let part = part(&Civil::of(zone.local(millis(name, 16006, date)?)));
    if name == "$isoWeekYear" { answer(part) } else { answer(part as i32) }
}

fn to_parts(arguments: &[Value]) -> Result<Value> {
    let Some(zone) = zone(&arguments[1])? else { return NULL };
    let iso = match &arguments[2] {
        None => false,
        Some(Bson::Boolean(iso)) => *iso,
        other if is_null(other) => return NULL,
        other => return Err(mismatch("iso8601", 40521, "true or false", other.as_ref())),
    };
    let Some([date]) = all_present(arguments) else { return NULL };
    let at = Civil::of(zone.local(millis("$dateToParts", 16006, date)?));
    let mut parts = match iso {
        true => doc! {
            "isoWeekYear": at.iso_week_year() as i32,
            "isoWeek": at.iso_week() as i32,
            "isoDayOfWeek": at.iso_day_of_week() as i32,
        },
        false => doc! { "year": at.year as i32, "month": at.month as i32, "day": at.day as i32 },
    };
    parts.extend(doc! {
        "hour": at.hour as i32,
        "minute": at.minute as i32,
        "second": at.second as i32,
        "millisecond": at.millisecond as i32,
    });
    answer(parts)
}

fn check_calendar(arguments: &[Expr]) -> Result<()> {
    let given = |at: usize| !matches!(arguments[at], Expr::Constant(None));
    let (code, why) = match (given(0), given(3)) {
        (false, false) => (40516, "needs a year or an isoWeekYear"),
        (true, _) if (3..6).any(given) => (40489, "cannot mix a year with ISO week parts"),
        (_, true) if (0..3).any(given) => (40525, "cannot mix an isoWeekYear with a month or day"),
        _ => return check_zone(&arguments[10]),
    };
    Err(Error::invalid(code, format!("$dateFromParts {why}")))
}

/// A part beyond its usual range carries into the next larger one.
fn from_parts(arguments: &[Value]) -> Result<Value> {
    let iso = arguments[0].is_none();
    let first = if iso { 3 } else { 0 };
    let mut parts = [0, 0, 0, 0, 1, 1, 1];
    for (part, at) in parts.iter_mut().zip((6..10).chain(first..first + 3)) {
        let name = FROM_PARTS.parameters[at].0;
        let value = match &arguments[at] {
            None => continue,
            null if is_null(null) => return NULL,
            Some(value) => value,
        };
        *part = whole(value).ok_or_else(|| mismatch(name, 40515, "a whole number", value))?;
        let (range, code) = match name {
            "year" => (1..=9_999, 40523),
            "isoWeekYear" => (1..=9_999, 31095),
            "second" | "millisecond" => continue,
            _ => (-32_768..=32_767, 31034),
        };
        if !range.contains(part) {
            let wanted = format!("a number from {} to {}", range.start(), range.end());
            return Err(mismatch(name, code, &wanted, value));
        }
    }
    let Some(zone) = zone(&arguments[10])? else { return NULL };
    let [hour, minute, second, millisecond, year, period, day] = parts;
    let days = match iso {
        true => days_to_iso(year, period, day),
        false => days_to(year + (period - 1).div_euclid(12), (period - 1).rem_euclid(12) + 1, day),
    };
    let rest = second.checked_mul(SECOND).and_then(|rest| rest.checked_add(millisecond));
    let local = rest.and_then(|rest| rest.checked_add(days * DAY + hour * HOUR + minute * MINUTE));
    let refuse = || Error::invalid(159, "$dateFromParts overflowed; use fewer seconds");
    answer(DateTime::from_millis(local.and_then(|local| zone.date(local)).ok_or_else(refuse)?))
}
