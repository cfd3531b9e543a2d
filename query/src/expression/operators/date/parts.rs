//! Taking dates apart and putting them together: `$year` and its kin, `$dateToParts` and
//! `$dateFromParts`.

use bson::{Document, doc};

use super::*;
use crate::value::civil::{Civil, DAY, HOUR, MINUTE, SECOND, days_to, days_to_iso};
use crate::value::elements_or_self;

/// An operator that gives one part of a date, which can change only when `$unit` does.
macro_rules! part {
    ($name:literal, $unit:ident, $part:expr) => {
        Operator::new($name, Custom(parse_part), |call| part(call, $part))
            .strict_in(1)
            .checked(|all| check_zone(&all[1]))
            .constant_if(|call, first, last| {
                Some(zone(call.arg(1).value).ok()??.stays_within(first, last, Unit::$unit))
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
    Operator::new("$dateToParts", Named(TO_PARTS), to_parts).checked(|all| check_zone(&all[1])),
    Operator::new("$dateFromParts", Named(FROM_PARTS), from_parts).checked(check_calendar),
];

const PART: Signature =
    Signature::new(40535, 40535).requires(&[("date", 40539)]).accepts(&["timezone"]);
const TO_PARTS: Signature =
    Signature::new(40524, 40520).requires(&[("date", 40522)]).accepts(&["timezone", "iso8601"]);
const FROM_PARTS: Signature = Signature::new(40519, 40518).accepts(&PART_NAMES);
const PART_NAMES: [&str; 11] = [
    "year",
    "month",
    "day",
    "isoWeekYear",
    "isoWeek",
    "isoDayOfWeek",
    "hour",
    "minute",
    "second",
    "millisecond",
    "timezone",
];

/// A date, alone or in an array, or an object with a date and a zone.
fn parse_part(name: &str, operand: &Bson, variables: &Variables) -> Result<Vec<Expr>> {
    let is_call = |fields: &Document| fields.keys().next().is_some_and(|key| key.starts_with('$'));
    if operand.as_document().is_some_and(|fields| !is_call(fields)) {
        return parse_named(PART, name, operand, variables);
    }
    let [date] = elements_or_self(operand) else { bail!(40536, "{name} takes one date") };
    Ok(vec![Expr::parse(date, variables)?, Expr::Constant(None)])
}

fn part(call: Call<'_>, part: fn(&Civil) -> i64) -> Result<Value> {
    let Some(zone) = zone(call.arg(1).value)? else { return NULL };
    let part = part(&Civil::of(zone.local(millis(call.arg(0), 16006)?)));
    if call.name == "$isoWeekYear" { answer(part) } else { answer(part as i32) }
}

fn to_parts(call: Call<'_>) -> Result<Value> {
    let (Some(zone), false) = (zone(call.arg(1).value)?, call.arg(2).is_null()) else {
        return NULL;
    };
    let iso = call.arg(2).named("iso8601").flag(40521)?;
    let Some(date) = call.arg(0).present() else { return NULL };
    let at = Civil::of(zone.local(millis(date, 16006)?));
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
    bail!(code, "$dateFromParts {why}")
}

/// A part beyond its usual range carries into the next larger one.
fn from_parts(call: Call<'_>) -> Result<Value> {
    let iso = call.values[0].is_none();
    let first = if iso { 3 } else { 0 };
    let mut parts = [0, 0, 0, 0, 1, 1, 1];
    for (part, at) in parts.iter_mut().zip((6..10).chain(first..first + 3)) {
        let name = PART_NAMES[at];
        let Some(argument) = call.arg(at).named(name).given() else { continue };
        if argument.is_null() {
            return NULL;
        }
        *part = argument.read(40515, "a whole number", whole)?;
        let (range, code) = match name {
            "year" => (1..=9_999, 40523),
            "isoWeekYear" => (1..=9_999, 31095),
            "second" | "millisecond" => continue,
            _ => (-32_768..=32_767, 31034),
        };
        if !range.contains(part) {
            let wanted = format!("a number from {} to {}", range.start(), range.end());
            return Err(argument.mismatch(code, &wanted));
        }
    }
    let Some(zone) = zone(call.arg(10).value)? else { return NULL };
    let [hour, minute, second, millisecond, year, period, day] = parts;
    let days = match iso {
        true => days_to_iso(year, period, day),
        false => days_to(year + (period - 1).div_euclid(12), (period - 1).rem_euclid(12) + 1, day),
    };
    let rest = second.checked_mul(SECOND).and_then(|rest| rest.checked_add(millisecond));
    let local = rest.and_then(|rest| rest.checked_add(days * DAY + hour * HOUR + minute * MINUTE));
    let refuse = || invalid!(159, "$dateFromParts overflowed; use fewer seconds");
    answer(DateTime::from_millis(local.and_then(|local| zone.date(local)).ok_or_else(refuse)?))
}
