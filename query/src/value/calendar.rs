//! Dates in time zones. A date is milliseconds since 1970, and a *local* time is the same count on
//! a zone's wall clock. Only offsets come from `jiff`, whose calendar ends at the year 9999.

use std::cell::RefCell;

use foldhash::HashMap;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::civil::{Civil, DAY, HOUR, MINUTE, SECOND, days_in_month, days_to};
use crate::error::{Result, code};

/// Bins are counted from the local start of 2000.
const ORIGIN_YEAR: i64 = 2000;
/// No date is this many months from another.
const MAX_MONTHS: i64 = 12 * 600_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
}

impl Unit {
    pub fn parse(name: &str) -> Result<Self> {
        const NAMES: &str = "millisecond, second, minute, hour, day, week, month, quarter or year";
        Ok(match name {
            "millisecond" => Self::Millisecond,
            "second" => Self::Second,
            "minute" => Self::Minute,
            "hour" => Self::Hour,
            "day" => Self::Day,
            "week" => Self::Week,
            "month" => Self::Month,
            "quarter" => Self::Quarter,
            "year" => Self::Year,
            _ => bail!(code::FAILED_TO_PARSE, "unknown time unit {name:?}; use {NAMES}"),
        })
    }

    /// Its length on a wall clock. `None` for months, quarters and years.
    pub fn millis(self) -> Option<i64> {
        match self {
            Self::Millisecond => Some(1),
            Self::Second => Some(SECOND),
            Self::Minute => Some(MINUTE),
            Self::Hour => Some(HOUR),
            Self::Day => Some(DAY),
            Self::Week => Some(7 * DAY),
            Self::Month | Self::Quarter | Self::Year => None,
        }
    }

    pub fn months(self) -> i64 {
        match self {
            Self::Year => 12,
            Self::Quarter => 3,
            _ => 1,
        }
    }

    /// Numbers the periods of this unit on a wall clock.
    fn period(self, local: i64, week_start: Weekday) -> i64 {
        match self.millis() {
            Some(_) if self == Self::Week => (local.div_euclid(DAY) - week_start.0).div_euclid(7),
            Some(length) => local.div_euclid(length),
            None => Civil::of(local).months().div_euclid(self.months()),
        }
    }
}

/// Counted from Thursday, the first day of 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weekday(i64);

impl Weekday {
    pub const SUNDAY: Self = Self(3);

    /// An English name or its first three letters, in any case.
    pub fn parse(name: &str) -> Option<Self> {
        let days = ["thursday", "friday", "saturday", "sunday", "monday", "tuesday", "wednesday"];
        let is = |day: &str| name.eq_ignore_ascii_case(day) || name.eq_ignore_ascii_case(&day[..3]);
        days.into_iter().position(is).map(|at| Self(at as i64))
    }
}

#[derive(Clone, Debug)]
pub enum Zone {
    /// Milliseconds ahead of UTC.
    Fixed(i64),
    Named(TimeZone),
}

impl Zone {
    pub const UTC: Self = Self::Fixed(0);

    /// An Olson name such as `Europe/Berlin`, or an offset: `+05:30`, `+0530` or `+05`.
    pub fn parse(name: &str) -> Result<Self> {
        let zone = match name {
            "UTC" | "GMT" => Some(Self::UTC),
            _ => parse_offset(name).map(Self::Fixed).or_else(|| look_up(name).map(Self::Named)),
        };
        let remedy = "use a name such as Europe/Berlin or an offset such as +05:30";
        zone.ok_or_else(|| invalid!(40485, "unrecognized time zone identifier {name:?}; {remedy}"))
    }

    /// Milliseconds ahead of UTC at a date.
    pub fn offset(&self, date: i64) -> i64 {
        match self {
            Self::Fixed(offset) => *offset,
            Self::Named(zone) => i64::from(zone.to_offset(instant(date)).seconds()) * SECOND,
        }
    }

    pub fn local(&self, date: i64) -> i64 {
        date.saturating_add(self.offset(date))
    }

    /// The date of a local time. One that the clock skips is moved on by the skip. Of two that it
    /// repeats, MongoDB takes the one in summer time if 1970 began in summer time, as in Chile.
    pub fn date(&self, local: i64) -> Option<i64> {
        self.date_preferring(local, |_| self.is_summer(0))
    }

    fn is_summer(&self, date: i64) -> bool {
        matches!(self, Self::Named(zone) if zone.to_offset_info(instant(date)).dst().is_dst())
    }

    /// The date of a local time, choosing where the clock repeats it. At the end of summer time,
    /// `in_summer` gets summer's offset and says whether to take the earlier date. Where a zone
    /// changes its offset for good, MongoDB takes the later date only east of Greenwich.
    fn date_preferring(&self, local: i64, in_summer: impl Fn(i64) -> bool) -> Option<i64> {
        let days = [-DAY, DAY].map(|away| local.saturating_add(away));
        let [before, after] = days.map(|date| self.offset(date));
        let is_seasonal = || self.is_summer(days[0]) != self.is_summer(days[1]);
        let is_earlier =
            before > after && if is_seasonal() { in_summer(before) } else { before < 0 };
        let preferred = is_earlier.then_some(before);
        let fits = |offset: &i64| self.offset(local.saturating_sub(*offset)) == *offset;
        local.checked_sub(preferred.into_iter().chain([after]).find(fits).unwrap_or(before))
    }

    /// As `$dateAdd`: days and longer units keep the time on the wall clock. `None` on overflow.
    pub fn add(&self, date: i64, unit: Unit, amount: i64) -> Option<i64> {
        let local = match unit.millis() {
            Some(length) if unit < Unit::Day => {
                return date.checked_add(amount.checked_mul(length)?);
            }
            Some(length) => self.local(date).checked_add(amount.checked_mul(length)?)?,
            None => {
                let local = self.local(date);
                let from = Civil::of(local);
                let months = from.months().checked_add(amount.checked_mul(unit.months())?)?;
                let day =
                    from.day.min(days_in_month(months.div_euclid(12), months.rem_euclid(12) + 1));
                month_start(months)?.checked_add((day - 1) * DAY + local.rem_euclid(DAY))?
            }
        };
        self.date_preferring(local, |summer| self.offset(date) == summer)
    }

    /// As `$dateTrunc`: the start of the bin of `size` units. Bins of hours and shorter units have
    /// one length, whatever the clock does. `None` on overflow, or unless `size` is positive.
    pub fn truncate(&self, date: i64, unit: Unit, size: i64, week_start: Weekday) -> Option<i64> {
        let origin = days_to(ORIGIN_YEAR, 1, 1);
        let start = match unit.millis() {
            Some(length) if unit < Unit::Day => {
                return floor(date, self.date(origin * DAY)?, size.checked_mul(length)?);
            }
            Some(length) => {
                let wait =
                    if unit == Unit::Week { (week_start.0 - origin).rem_euclid(7) } else { 0 };
                floor(self.local(date), (origin + wait) * DAY, size.checked_mul(length)?)?
            }
            None => {
                let months = Civil::of(self.local(date)).months();
                month_start(floor(months, ORIGIN_YEAR * 12, size.checked_mul(unit.months())?)?)?
            }
        };
        self.date(start)
    }

    /// Where the clocks go back to midnight, it comes twice. Given either, this is the first.
    pub fn first_midnight(&self, midnight: i64) -> i64 {
        let repeated = self.offset(midnight.saturating_sub(1)) - self.offset(midnight);
        midnight.saturating_sub(repeated.max(0))
    }

    /// As `$dateDiff`: how many of the unit's boundaries lie between two dates.
    pub fn difference(&self, from: i64, to: i64, unit: Unit, week_start: Weekday) -> Option<i64> {
        let period = |date| unit.period(self.local(date), week_start);
        let skipped = match unit.millis() {
            Some(length) if unit < Unit::Day => (self.offset(to) - self.offset(from)) / length,
            _ => 0,
        };
        period(to).checked_sub(period(from))?.checked_sub(skipped)
    }

    /// Whether the offset stays the same from `first` to `last`.
    pub fn is_steady(&self, first: i64, last: i64) -> bool {
        match self {
            Self::Fixed(_) => true,
            Self::Named(zone) => {
                let next = zone.following(instant(first)).next();
                next.is_none_or(|change| change.timestamp().as_millisecond() > last)
            }
        }
    }

    /// Whether `first` and `last` lie in one period of the unit, with no change of offset between.
    pub fn stays_within(&self, first: i64, last: i64, unit: Unit) -> bool {
        let period = |date| unit.period(self.local(date), Weekday::SUNDAY);
        period(first) == period(last) && self.is_steady(first, last)
    }
}

fn instant(date: i64) -> Timestamp {
    let end = if date < 0 { Timestamp::MIN } else { Timestamp::MAX };
    Timestamp::from_second(date.div_euclid(SECOND)).unwrap_or(end)
}

fn floor(value: i64, origin: i64, step: i64) -> Option<i64> {
    value.checked_sub(value.checked_sub(origin)?.checked_rem_euclid(step.max(0))?)
}

/// The local start of a month, counted from the year 0.
fn month_start(months: i64) -> Option<i64> {
    let months = Some(months).filter(|months| (-MAX_MONTHS..MAX_MONTHS).contains(months))?;
    days_to(months.div_euclid(12), months.rem_euclid(12) + 1, 1).checked_mul(DAY)
}

fn parse_offset(text: &str) -> Option<i64> {
    let (sign, hours, minutes) = match *text.as_bytes() {
        [sign, a, b] => (sign, [a, b], *b"00"),
        [sign, a, b, c, d] | [sign, a, b, b':', c, d] => (sign, [a, b], [c, d]),
        _ => return None,
    };
    let digit = |byte: u8| char::from(byte).to_digit(10).map(i64::from);
    let number = |[tens, ones]: [u8; 2]| Some(digit(tens)? * 10 + digit(ones)?);
    let offset = number(hours)? * HOUR + number(minutes)? * MINUTE;
    match sign {
        b'+' => Some(offset),
        b'-' => Some(-offset),
        _ => None,
    }
}

/// Caches zones for each thread. Expressions ask for each reading, and the database locks.
fn look_up(name: &str) -> Option<TimeZone> {
    thread_local!(static ZONES: RefCell<HashMap<String, TimeZone>> = RefCell::default());
    ZONES.with_borrow_mut(|zones| {
        if let Some(zone) = zones.get(name) {
            return Some(zone.clone());
        }
        // The database ignores case, and MongoDB does not.
        let zone = TimeZone::get(name).ok().filter(|zone| zone.iana_name() == Some(name))?;
        zones.insert(name.into(), zone.clone());
        Some(zone)
    })
}
