//! Functions of dates and times, with TimescaleDB's `time_bucket`.

use jiff::civil::{Date, DateTime};

use super::forms;
use crate::error::{Error, Result, refuse};
use crate::value::{DAY, HOUR, Interval, MILLI, MINUTE, SECOND, Zone, civil, micros_of};

/// Buckets of days or less count from this Monday, 3 January 2000.
pub const BUCKET_ORIGIN: i64 = 946_857_600 * SECOND;

forms! {
    "now" | "current_timestamp" | "transaction_timestamp" | "statement_timestamp"
        () [clock] -> TimestampTz = clock.now;
    "localtimestamp" () [clock] -> Timestamp = clock.zone.local(clock.now)?;
    "current_date" () [clock] -> Date = clock.zone.local(clock.now)?.div_euclid(DAY) as i32;

    "timezone" (Text(ref zone), TimestampTz(at)) -> Timestamp = Zone::parse(zone)?.local(at)?;
    "timezone" (Text(ref zone), Timestamp(at)) -> TimestampTz = Zone::parse(zone)?.instant(at)?;

    "date_trunc" (Text(ref unit), TimestampTz(at)) [clock] -> TimestampTz =
        Unit::parse(unit)?.floor_in(at, &clock.zone)?;
    "date_trunc" (Text(ref unit), TimestampTz(at), Text(ref zone)) -> TimestampTz =
        Unit::parse(unit)?.floor_in(at, &Zone::parse(zone)?)?;
    "date_trunc" (Text(ref unit), Timestamp(at)) -> Timestamp = Unit::parse(unit)?.floor(at)?;

    "date_bin" (Interval(step), TimestampTz(at), TimestampTz(origin)) -> TimestampTz = bin(step, at, origin)?;
    "date_bin" (Interval(step), Timestamp(at), Timestamp(origin)) -> Timestamp = bin(step, at, origin)?;
    "time_bucket" (Interval(step), TimestampTz(at)) -> TimestampTz = bucket(step, at, BUCKET_ORIGIN)?;
    "time_bucket" (Interval(step), Timestamp(at)) -> Timestamp = bucket(step, at, BUCKET_ORIGIN)?;
    "time_bucket" (Interval(step), Date(day)) -> Date =
        bucket(step, i64::from(day) * DAY, BUCKET_ORIGIN)?.div_euclid(DAY) as i32;
    "time_bucket" (Interval(step), TimestampTz(at), Text(ref zone)) -> TimestampTz = {
        let zone = Zone::parse(zone)?;
        zone.instant(bucket(step, zone.local(at)?, BUCKET_ORIGIN)?)?
    };
    "time_bucket" (Interval(step), TimestampTz(at), TimestampTz(origin)) -> TimestampTz = bucket(step, at, origin)?;
    "time_bucket" (Interval(step), Timestamp(at), Timestamp(origin)) -> Timestamp = bucket(step, at, origin)?;
    "time_bucket" (Interval(step), TimestampTz(at), Interval(offset)) -> TimestampTz = {
        let utc = Zone::default();
        offset.after(bucket(step, offset.negated().after(at, &utc)?, BUCKET_ORIGIN)?, &utc)?
    };

    "date_part" | "extract" (Text(ref field), TimestampTz(at)) [clock] -> Double =
        part(field, at, clock.zone.offset(at)?)?;
    "date_part" | "extract" (Text(ref field), Timestamp(at)) -> Double = part(field, at, 0)?;
    "date_part" | "extract" (Text(ref field), Date(day)) -> Double = part(field, i64::from(day) * DAY, 0)?;
    "date_part" | "extract" (Text(ref field), Time(at)) -> Double = part(field, at, 0)?;
    "date_part" | "extract" (Text(ref field), Interval(length)) -> Double = interval_part(field, length)?;

    "to_timestamp" (Double(seconds)) -> TimestampTz = {
        let micros = (seconds * 1e6).round_ties_even();
        micros_of(civil(if micros.is_nan() { i64::MAX } else { micros as i64 })?)?
    };
    "make_date" (Integer(year), Integer(month), Integer(day)) -> Date = {
        let small = |number: i64| i8::try_from(number).unwrap_or(0);
        let date = Date::new(year.try_into().unwrap_or(i16::MAX), small(month), small(day))?;
        micros_of(date.into())?.div_euclid(DAY) as i32
    };
}

/// What `date_trunc` rounds down to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// So many microseconds, which divide a day.
    Clock(i64),
    Day,
    Week,
    Months(i32),
}

impl Unit {
    pub fn parse(name: &str) -> Result<Self> {
        Ok(match Self::singular(name).as_str() {
            "microsecond" => Self::Clock(1),
            "millisecond" => Self::Clock(MILLI),
            "second" => Self::Clock(SECOND),
            "minute" => Self::Clock(MINUTE),
            "hour" => Self::Clock(HOUR),
            "day" => Self::Day,
            "week" => Self::Week,
            "month" => Self::Months(1),
            "quarter" => Self::Months(3),
            "year" => Self::Months(12),
            "decade" => Self::Months(120),
            _ => return Err(unknown_unit(name)),
        })
    }

    /// The name of a unit or a field, in lower case and without a plural's ending.
    pub fn singular(name: &str) -> String {
        let name = name.to_ascii_lowercase();
        name.strip_suffix('s').unwrap_or(&name).into()
    }

    fn floor(self, local: i64) -> Result<i64> {
        match self {
            Self::Clock(step) => Ok(local - local.rem_euclid(step)),
            Self::Day => Self::Clock(DAY).floor(local),
            Self::Week => Ok(local - (local - BUCKET_ORIGIN).rem_euclid(7 * DAY)),
            Self::Months(step) => floor_months(step, local, BUCKET_ORIGIN),
        }
    }

    /// Units of the clock keep the instant's offset, so an hour that comes twice stays two hours.
    fn floor_in(self, instant: i64, zone: &Zone) -> Result<i64> {
        let offset = zone.offset(instant)?;
        let start = self.floor(instant + offset)?;
        if let Self::Clock(_) = self { Ok(start - offset) } else { zone.instant(start) }
    }
}

fn unknown_unit(name: &str) -> Error {
    let message = format!("unit {name:?} not recognized; use one like 'hour', 'day' or 'month'");
    Error::new(crate::state::INVALID_PARAMETER_VALUE, message)
}

fn floor_months(step: i32, local: i64, origin: i64) -> Result<i64> {
    let number = |time: DateTime| i64::from(time.year()) * 12 + i64::from(time.month()) - 1;
    let month = number(civil(local)?);
    let month = month - (month - number(civil(origin)?)).rem_euclid(step.into());
    let year = i16::try_from(month.div_euclid(12)).unwrap_or(i16::MIN);
    micros_of(Date::new(year, month.rem_euclid(12) as i8 + 1, 1)?.into())
}

fn bin(step: Interval, at: i64, origin: i64) -> Result<i64> {
    if step.months != 0 {
        refuse!(FEATURE_NOT_SUPPORTED, "cannot bin into months or years; use date_trunc");
    } else if step.length() <= 0 {
        refuse!(DATETIME_FIELD_OVERFLOW, "stride must be greater than zero");
    }
    let start = at.saturating_sub(at.saturating_sub(origin).rem_euclid(step.length()));
    civil(start).map(|_| start)
}

fn bucket(step: Interval, at: i64, origin: i64) -> Result<i64> {
    match step {
        Interval { months: months @ 1.., days: 0, micros: 0 } => floor_months(months, at, origin),
        _ => bin(step, at, origin),
    }
}

fn part(field: &str, instant: i64, offset: i64) -> Result<f64> {
    let time = civil(instant + offset)?;
    let within_minute = (instant + offset).rem_euclid(MINUTE) as f64;
    let whole: i64 = match Unit::singular(field).as_str() {
        "epoch" => return Ok(instant as f64 / 1e6),
        "second" => return Ok(within_minute / 1e6),
        "millisecond" => return Ok(within_minute / 1e3),
        "microsecond" => return Ok(within_minute),
        "minute" => time.minute().into(),
        "hour" => time.hour().into(),
        "day" => time.day().into(),
        "dow" => time.weekday().to_sunday_zero_offset().into(),
        "isodow" => time.weekday().to_monday_one_offset().into(),
        "doy" => time.day_of_year().into(),
        "week" => time.iso_week_date().week().into(),
        "month" => time.month().into(),
        "quarter" => ((time.month() + 2) / 3).into(),
        "year" => time.year().into(),
        "isoyear" => time.iso_week_date().year().into(),
        "decade" => (time.year() / 10).into(),
        "timezone" => offset / SECOND,
        "timezone_hour" => offset / HOUR,
        "timezone_minute" => offset / MINUTE % 60,
        _ => return Err(unknown_unit(field)),
    };
    Ok(whole as f64)
}

fn interval_part(field: &str, length: Interval) -> Result<f64> {
    Ok(match Unit::singular(field).as_str() {
        "epoch" => length.seconds(),
        "microsecond" => (length.micros % MINUTE) as f64,
        "millisecond" => (length.micros % MINUTE) as f64 / 1e3,
        "second" => (length.micros % MINUTE) as f64 / 1e6,
        "minute" => (length.micros / MINUTE % 60) as f64,
        "hour" => (length.micros / HOUR) as f64,
        "day" => length.days.into(),
        "month" => (length.months % 12).into(),
        "year" => (length.months / 12).into(),
        _ => return Err(unknown_unit(field)),
    })
}
