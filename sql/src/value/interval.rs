//! Lengths of time. Months, days and microseconds stay apart, since months and days vary in length.

use std::fmt::Write;

use jiff::Span;

use super::{DAY, HOUR, MILLI, MINUTE, SECOND, Zone, civil, micros_of};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub micros: i64,
}

/// Each unit's spellings, and its length in months, days and microseconds.
const UNITS: &[(&[&str], [i64; 3])] = &[
    (&["microsecond", "usec", "us"], [0, 0, 1]),
    (&["millisecond", "msec", "ms"], [0, 0, MILLI]),
    (&["second", "sec", "s"], [0, 0, SECOND]),
    (&["minute", "min", "m"], [0, 0, MINUTE]),
    (&["hour", "hr", "h"], [0, 0, HOUR]),
    (&["day", "d"], [0, 1, 0]),
    (&["week", "w"], [0, 7, 0]),
    (&["month", "mon"], [1, 0, 0]),
    (&["year", "yr", "y"], [12, 0, 0]),
    (&["decade"], [120, 0, 0]),
];

fn out_of_range() -> Error {
    Error::out_of_range("interval")
}

impl Interval {
    /// The time between two timestamps, in which 24 hours are a day.
    pub(crate) fn between(later: i64, earlier: i64) -> Result<Self> {
        let micros = later.checked_sub(earlier).ok_or_else(out_of_range)?;
        Ok(Self { months: 0, days: (micros / DAY) as i32, micros: micros % DAY })
    }

    /// Fractions of a month become days, at 30 to a month, and fractions of a day become time.
    pub(crate) fn of_fractions(months: f64, days: f64, micros: f64) -> Result<Self> {
        let rounded = |number: f64| (number * 1e6).round() / 1e6;
        let spilled = rounded(months.fract() * 30.0);
        let seconds = rounded((days.fract() + spilled.fract()) * 86_400.0);
        let days = days.trunc() + spilled.trunc() + (seconds / 86_400.0).trunc();
        let micros = (micros + seconds % 86_400.0 * 1e6).round_ties_even();
        let fits = months.abs() < 2e9 && days.abs() < 2e9 && micros.abs() < 9e18;
        let whole = Self { months: months as i32, days: days as i32, micros: micros as i64 };
        fits.then_some(whole).ok_or_else(out_of_range)
    }

    pub(crate) fn map(self, scale: impl Fn(f64) -> f64) -> Result<Self> {
        let Self { months, days, micros } = self;
        Self::of_fractions(scale(months.into()), scale(days.into()), scale(micros as f64))
    }

    pub(crate) fn plus(self, other: Self) -> Result<Self> {
        let sum = || {
            Some(Self {
                months: self.months.checked_add(other.months)?,
                days: self.days.checked_add(other.days)?,
                micros: self.micros.checked_add(other.micros)?,
            })
        };
        sum().ok_or_else(out_of_range)
    }

    pub(crate) fn negated(self) -> Self {
        Self {
            months: self.months.saturating_neg(),
            days: self.days.saturating_neg(),
            micros: self.micros.saturating_neg(),
        }
    }

    /// Its microseconds at 30 days to a month, by which intervals are compared.
    pub(crate) fn length(self) -> i64 {
        let days = i64::from(self.months) * 30 + i64::from(self.days);
        days.saturating_mul(DAY).saturating_add(self.micros)
    }

    /// Its epoch, in which a whole year has 365.25 days.
    pub(crate) fn seconds(self) -> f64 {
        let days = f64::from(self.months / 12) * 365.25 + f64::from(self.months % 12) * 30.0;
        (days + f64::from(self.days)) * 86_400.0 + self.micros as f64 / 1e6
    }

    /// Months and days move the zone's calendar, and the rest is elapsed time.
    pub(crate) fn after(self, mut instant: i64, zone: &Zone) -> Result<i64> {
        for span in [Span::new().try_months(self.months)?, Span::new().try_days(self.days)?] {
            if !span.is_zero() {
                instant =
                    zone.instant(micros_of(civil(zone.local(instant)?)?.checked_add(span)?)?)?;
            }
        }
        let end = instant.saturating_add(self.micros);
        civil(end).map(|_| end)
    }

    /// Reads `90 minutes`, `1h30m`, `1 day 02:00:00`, `2 days ago` or `PT5M`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        if text.starts_with('P') {
            let span: Span = text.parse().ok()?;
            let time = span.years(0).months(0).weeks(0).days(0);
            return Some(Self {
                months: i32::from(span.get_years()) * 12 + span.get_months(),
                days: span.get_weeks() * 7 + span.get_days(),
                micros: jiff::SignedDuration::try_from(time).ok()?.as_micros().try_into().ok()?,
            });
        }
        let text = text.to_ascii_lowercase();
        let (mut rest, is_past) = text.strip_suffix("ago").map_or((&*text, false), |it| (it, true));
        rest = rest.trim_start_matches('@').trim();
        let mut total = (!rest.is_empty()).then(Self::default)?;
        while !rest.is_empty() {
            let number = take(&mut rest, |c| c.is_ascii_digit() || "+-.:".contains(c));
            let unit = take(&mut rest, |c| c.is_ascii_alphabetic());
            let part = if number.contains(':') && unit.is_empty() {
                Self { micros: clock_micros(number)?, ..Self::default() }
            } else {
                let unit = if unit.is_empty() && rest.is_empty() { "s" } else { unit };
                let is_it = |name: &&str| *name == unit || unit.strip_suffix('s') == Some(name);
                let exact = UNITS.iter().find(|it| it.0.contains(&unit));
                let lengths = exact.or_else(|| UNITS.iter().find(|it| it.0.iter().any(is_it)))?.1;
                let count: f64 = number.parse().ok()?;
                let [months, days, micros] = lengths.map(|length| length as f64 * count);
                let months = if lengths[0] > 1 { months.round() } else { months };
                Self::of_fractions(months, days, micros).ok()?
            };
            total = total.plus(part).ok()?;
        }
        Some(if is_past { total.negated() } else { total })
    }

    /// As in `1 year 2 mons -3 days +04:05:06.5`.
    pub(super) fn write(self, out: &mut String) {
        let start = out.len();
        let mut follows_minus = false;
        let mut separate = |out: &mut String, is_negative: bool| {
            out.extend((out.len() > start).then_some(' '));
            out.extend((follows_minus && !is_negative).then_some('+'));
            follows_minus = is_negative;
        };
        for (count, unit) in
            [(self.months / 12, "year"), (self.months % 12, "mon"), (self.days, "day")]
        {
            if count != 0 {
                separate(out, count < 0);
                let _ = write!(out, "{count} {unit}{}", if count == 1 { "" } else { "s" });
            }
        }
        if self.micros != 0 || out.len() == start {
            separate(out, self.micros < 0);
            out.extend((self.micros < 0).then_some('-'));
            write_clock(self.micros.saturating_abs(), out);
        }
    }
}

/// Takes the leading characters that fit, and the spaces after them.
fn take<'a>(text: &mut &'a str, fits: impl Fn(char) -> bool) -> &'a str {
    let (taken, rest) = text.split_at(text.find(|c| !fits(c)).unwrap_or(text.len()));
    *text = rest.trim_start();
    taken
}

/// Reads `12:30` or `-100:00:01.5`.
pub(super) fn clock_micros(text: &str) -> Option<i64> {
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let mut parts = text.strip_prefix(['+', '-']).unwrap_or(text).splitn(3, ':');
    let hours: u32 = parts.next()?.parse().ok().filter(|&it| it < 1 << 30)?;
    let minutes: u8 = parts.next()?.parse().ok().filter(|&it| it < 60)?;
    let seconds: f64 = parts.next().unwrap_or("0").parse().ok()?;
    let micros = (0.0..=60.0).contains(&seconds).then(|| (seconds * 1e6).round() as i64)?;
    Some(sign * (i64::from(hours) * HOUR + i64::from(minutes) * MINUTE + micros))
}

/// Writes `04:05:06`, and any fraction without its trailing zeros.
pub(super) fn write_clock(micros: i64, out: &mut String) {
    let (hours, minutes, seconds) = (micros / HOUR, micros / MINUTE % 60, micros / SECOND % 60);
    let _ = write!(out, "{hours:02}:{minutes:02}:{seconds:02}");
    if micros % SECOND != 0 {
        let _ = write!(out, ".{:06}", micros % SECOND);
        out.truncate(out.trim_end_matches('0').len());
    }
}
