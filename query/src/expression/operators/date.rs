//! `$dateTrunc`, in UTC.

use bson::{Bson, DateTime};
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, civil};

use super::{Operator, Shortcut, Syntax};
use crate::error::{Error, ErrorKind, Result, code};
use crate::expression::Expr;
use crate::value::{Value, present, type_name, whole};

pub(super) const OPERATORS: &[Operator] = &[Operator {
    name: "$dateTrunc",
    syntax: Syntax::Named {
        parameters: &[
            ("date", Some(5439009)),
            ("unit", Some(5439010)),
            ("binSize", None),
            ("timezone", None),
            ("startOfWeek", None),
        ],
        not_object: 5439007,
        unknown: 5439008,
    },
    check: check_truncation,
    apply: truncate,
    shortcut: Shortcut::Stepwise,
}];

const DAY: i64 = 86_400_000;
/// Bins are counted from the start of 2000, which was a Saturday.
const ORIGIN: i64 = 946_684_800_000;
const DAYS_FROM_ORIGIN: [&str; 7] =
    ["saturday", "sunday", "monday", "tuesday", "wednesday", "thursday", "friday"];

#[derive(Clone, Copy)]
enum Unit {
    Millis(i64),
    Week,
    Months(i64),
}

fn text<'a>(value: &'a Bson, code: i32, what: &str) -> Result<&'a str> {
    let refuse = || Error::invalid(code, format!("{what} must be a string, not {value}"));
    value.as_str().ok_or_else(refuse)
}

fn unit(value: &Bson) -> Result<Unit> {
    Ok(match text(value, 5439013, "a unit")? {
        "millisecond" => Unit::Millis(1),
        "second" => Unit::Millis(1_000),
        "minute" => Unit::Millis(60_000),
        "hour" => Unit::Millis(3_600_000),
        "day" => Unit::Millis(DAY),
        "week" => Unit::Week,
        "month" => Unit::Months(1),
        "quarter" => Unit::Months(3),
        "year" => Unit::Months(12),
        other => {
            let message = format!(
                "unknown time unit {other:?}; use millisecond, second, minute, hour, day, week, \
                 month, quarter or year"
            );
            return Err(Error::invalid(code::FAILED_TO_PARSE, message));
        }
    })
}

fn bin_size(value: &Bson) -> Result<i64> {
    let refuse =
        |code| Error::invalid(code, format!("binSize must be a whole number above 0, not {value}"));
    let size = whole(value).ok_or_else(|| refuse(5439017))?;
    if size > 0 { Ok(size) } else { Err(refuse(5439018)) }
}

fn check_zone(value: &Bson) -> Result<()> {
    let name = text(value, 40517, "a timezone")?;
    if matches!(name, "UTC" | "GMT" | "Etc/UTC" | "Etc/GMT" | "Z" | "+00" | "+0000" | "+00:00") {
        Ok(())
    } else if name.starts_with(['+', '-']) || TimeZone::get(name).is_ok() {
        let message = format!("the timezone {name:?} is not supported; $dateTrunc works in UTC");
        Err(Error::new(ErrorKind::Unsupported, 40485, message))
    } else {
        Err(Error::invalid(40485, format!("unrecognized time zone identifier {name:?}")))
    }
}

/// Days from the origin to the first such day of the week.
fn week_start(value: &Bson) -> Result<i64> {
    let name = text(value, 5439015, "startOfWeek")?.to_ascii_lowercase();
    let day = DAYS_FROM_ORIGIN.iter().position(|day| *day == name || day[..3] == name);
    day.map(|day| day as i64).ok_or_else(|| {
        Error::invalid(5439016, format!("startOfWeek must be a day such as monday, not {value}"))
    })
}

fn millis(value: &Bson) -> Result<i64> {
    match value {
        Bson::DateTime(date) => Ok(date.timestamp_millis()),
        Bson::Timestamp(stamp) => Ok(i64::from(stamp.time) * 1_000),
        Bson::ObjectId(id) => Ok(id.timestamp().timestamp_millis()),
        _ => {
            let message = format!("$dateTrunc needs a date, not a {}", type_name(value));
            Err(Error::invalid(5439012, message))
        }
    }
}

fn check_truncation(arguments: &[Expr]) -> Result<()> {
    let constant = |at: usize| match &arguments[at] {
        Expr::Constant(value) => present(value.as_ref()),
        _ => None,
    };
    constant(1).map(unit).transpose()?;
    constant(2).map(bin_size).transpose()?;
    constant(3).map(check_zone).transpose().map(drop)
}

fn truncate(arguments: &[Value]) -> Result<Value> {
    let is_null = |at: usize| arguments[at].is_some() && present(arguments[at].as_ref()).is_none();
    let given = |at: usize| present(arguments[at].as_ref());
    let (Some(date), Some(name), false) = (given(0), given(1), is_null(2) || is_null(3)) else {
        return Ok(Some(Bson::Null));
    };
    given(3).map(check_zone).transpose()?;
    let (date, size) = (millis(date)?, given(2).map_or(Ok(1), bin_size)?);
    let start = match unit(name)? {
        Unit::Millis(length) => floor(date, ORIGIN, size.checked_mul(length)),
        Unit::Week if is_null(4) => return Ok(Some(Bson::Null)),
        Unit::Week => {
            let origin = ORIGIN + DAY * given(4).map_or(Ok(1), week_start)?;
            floor(date, origin, size.checked_mul(7 * DAY))
        }
        Unit::Months(months) => floor_months(date, size.checked_mul(months)),
    };
    let refuse = || Error::invalid(5439004, "$dateTrunc overflowed; use a smaller binSize");
    Ok(Some(DateTime::from_millis(start.ok_or_else(refuse)?).into()))
}

fn floor(value: i64, origin: i64, step: Option<i64>) -> Option<i64> {
    value.checked_sub(value.checked_sub(origin)?.rem_euclid(step?))
}

fn floor_months(date: i64, months: Option<i64>) -> Option<i64> {
    let date = Offset::UTC.to_datetime(Timestamp::from_millisecond(date).ok()?);
    let month =
        floor(i64::from(date.year()) * 12 + i64::from(date.month()) - 1, 2000 * 12, months)?;
    let year = month.div_euclid(12).try_into().ok()?;
    let first = civil::Date::new(year, month.rem_euclid(12) as i8 + 1, 1).ok()?;
    Some(Offset::UTC.to_timestamp(first.at(0, 0, 0, 0)).ok()?.as_millisecond())
}
