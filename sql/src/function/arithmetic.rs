//! `+`, `-`, `*`, `/` and `%`, which fail where DataFusion's would wrap around or give an infinity.

use super::forms;
use crate::error::{Error, Result};
use crate::value::{DAY, Interval, Zone, civil};

forms! {
    "only_row" (Integer(rows)) -> Bool = {
        if rows > 1 {
            crate::error::refuse!(CARDINALITY_VIOLATION, "more than one row returned by a subquery used as an expression");
        }
        true
    };
    "+" (Integer(a), Integer(b)) -> Integer = whole(a.checked_add(b))?;
    "-" (Integer(a), Integer(b)) -> Integer = whole(a.checked_sub(b))?;
    "*" (Integer(a), Integer(b)) -> Integer = whole(a.checked_mul(b))?;
    "/" | "div" (Integer(a), Integer(b)) -> Integer = whole(a.checked_div(divisor(b)?))?;
    "%" | "mod" (Integer(a), Integer(b)) -> Integer = a.wrapping_rem(divisor(b)?);
    "+" (Double(a), Double(b)) -> Double = finite(a + b, [a, b])?;
    "-" (Double(a), Double(b)) -> Double = finite(a - b, [a, b])?;
    "*" (Double(a), Double(b)) -> Double = finite(a * b, [a, b])?;
    "/" (Double(a), Double(b)) -> Double = if a.is_nan() { a } else { finite(a / divisor(b)?, [a, b])? };
    "%" | "mod" (Double(a), Double(b)) -> Double = a % divisor(b)?;

    "+" (Date(day), Integer(days)) -> Date = date(day, days)?;
    "+" (Integer(days), Date(day)) -> Date = date(day, days)?;
    "-" (Date(day), Integer(days)) -> Date = date(day, days.saturating_neg())?;
    "-" (Date(later), Date(earlier)) -> Integer = i64::from(later) - i64::from(earlier);
    "+" (Timestamp(at), Interval(length)) -> Timestamp = length.after(at, &Zone::default())?;
    "+" (Interval(length), Timestamp(at)) -> Timestamp = length.after(at, &Zone::default())?;
    "-" (Timestamp(at), Interval(length)) -> Timestamp = length.negated().after(at, &Zone::default())?;
    "+" (TimestampTz(at), Interval(length)) [clock] -> TimestampTz = length.after(at, &clock.zone)?;
    "+" (Interval(length), TimestampTz(at)) [clock] -> TimestampTz = length.after(at, &clock.zone)?;
    "-" (TimestampTz(at), Interval(length)) [clock] -> TimestampTz = length.negated().after(at, &clock.zone)?;
    "-" (TimestampTz(later), TimestampTz(earlier)) -> Interval = Interval::between(later, earlier)?;
    "-" (Timestamp(later), Timestamp(earlier)) -> Interval = Interval::between(later, earlier)?;
    "+" (Date(day), Time(time)) -> Timestamp = i64::from(day) * DAY + time;
    "+" (Time(time), Interval(length)) -> Time = (time + length.micros % DAY).rem_euclid(DAY);
    "-" (Time(time), Interval(length)) -> Time = (time - length.micros % DAY).rem_euclid(DAY);
    "-" (Time(later), Time(earlier)) -> Interval = Interval::between(later, earlier)?;
    "+" (Interval(a), Interval(b)) -> Interval = a.plus(b)?;
    "-" (Interval(a), Interval(b)) -> Interval = a.plus(b.negated())?;
    "*" (Interval(length), Double(times)) -> Interval = length.map(|part| part * times)?;
    "*" (Double(times), Interval(length)) -> Interval = length.map(|part| part * times)?;
    "/" (Interval(length), Double(parts)) -> Interval = {
        let parts = divisor(parts)?;
        length.map(|part| part / parts)?
    };
    "interval_length" (Interval(length)) -> Integer = length.length();
}

pub(super) fn whole(result: Option<i64>) -> Result<i64> {
    result.ok_or_else(|| Error::out_of_range("bigint"))
}

/// Refuses an infinity that came from finite operands.
pub(super) fn finite<const N: usize>(result: f64, operands: [f64; N]) -> Result<f64> {
    let has_overflowed = result.is_infinite() && operands.iter().all(|it| it.is_finite());
    if has_overflowed { Err(Error::out_of_range("double precision")) } else { Ok(result) }
}

fn divisor<T: Default + PartialEq>(number: T) -> Result<T> {
    if number == T::default() { Err(Error::division_by_zero()) } else { Ok(number) }
}

fn date(day: i32, days: i64) -> Result<i32> {
    let sum = days.saturating_add(day.into());
    civil(sum.saturating_mul(DAY)).map(|_| sum as i32)
}
