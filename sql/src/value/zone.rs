//! Time zones, and the local clock that each gives.

use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use super::SECOND;
use crate::error::{Result, refuse};

const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);
/// 28 December 9999. jiff's instants end just before that year does, so later ones take this offset.
const LATEST: i64 = 253_401_955_200 * SECOND;

/// PostgreSQL takes these for fixed offsets, in hours, even where a zone has the same name.
const ABBREVIATIONS: &[(&str, i8)] = &[
    ("CET", 1),
    ("CEST", 2),
    ("MET", 1),
    ("EET", 2),
    ("EEST", 3),
    ("WET", 0),
    ("BST", 1),
    ("EDT", -4),
    ("CST", -6),
    ("CDT", -5),
    ("MDT", -6),
    ("PST", -8),
    ("PDT", -7),
    ("JST", 9),
    ("Z", 0),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Zone {
    name: String,
    rules: TimeZone,
}

impl Default for Zone {
    fn default() -> Self {
        Self { name: "UTC".into(), rules: TimeZone::UTC }
    }
}

impl Zone {
    /// As `AT TIME ZONE` reads it. An offset counts westward, as in POSIX.
    pub(crate) fn parse(name: &str) -> Result<Self> {
        let known = ABBREVIATIONS.iter().find(|it| it.0.eq_ignore_ascii_case(name));
        match known {
            Some(&(_, hours)) => Ok(Self::fixed(name, Offset::from_hours(hours)?)),
            None => Self::by_name(name),
        }
    }

    /// As `SET TIME ZONE` reads it. A bare number of hours counts eastward.
    pub(crate) fn parse_setting(name: &str) -> Result<Self> {
        match name.parse::<f64>() {
            Ok(hours) => Ok(Self::fixed(name, Offset::from_seconds((hours * 3600.0) as i32)?)),
            Err(_) => Self::by_name(name),
        }
    }

    fn by_name(name: &str) -> Result<Self> {
        if let Some(rules) = TimeZone::get(name).ok().filter(|rules| !rules.is_unknown()) {
            return Ok(Self { name: rules.iana_name().unwrap_or(name).into(), rules });
        }
        match offset_seconds(name.trim_start_matches(|c: char| c.is_ascii_alphabetic())) {
            Some(westward) => Ok(Self::fixed(name, Offset::from_seconds(-westward)?)),
            None => refuse!(
                INVALID_PARAMETER_VALUE,
                "time zone {name:?} not recognized; use a name like 'Europe/Rome' or 'UTC'"
            ),
        }
    }

    pub(crate) fn fixed(name: &str, offset: Offset) -> Self {
        Self { name: name.into(), rules: TimeZone::fixed(offset) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// As a pipeline's `timezone` spells it.
    pub(crate) fn pipeline_name(&self) -> Option<String> {
        if let Some(name) = self.rules.iana_name() {
            return Some(name.into());
        }
        let seconds = self.rules.to_fixed_offset().ok()?.seconds();
        let (sign, minutes) = (if seconds < 0 { '-' } else { '+' }, seconds.abs() / 60);
        (seconds % 60 == 0).then(|| format!("{sign}{:02}:{:02}", minutes / 60, minutes % 60))
    }

    /// How far its clock is past a multiple of `step`, in microseconds, when UTC's is at one.
    /// `None` if that has changed since 1986, the last year in which a zone was off the quarter hour.
    pub(crate) fn steady_remainder(&self, step: i64) -> Option<i64> {
        let since = Timestamp::from_second(504_921_600).ok()?;
        let remainder = |offset: Offset| (i64::from(offset.seconds()) * SECOND).rem_euclid(step);
        let first = remainder(self.rules.to_offset(since));
        let mut changes = self.rules.following(since).take(200);
        changes.all(|change| remainder(change.offset()) == first).then_some(first)
    }

    pub(crate) fn abbreviation(&self, instant: i64) -> Result<String> {
        Ok(self.rules.to_offset_info(Timestamp::from_microsecond(instant)?).abbreviation().into())
    }

    /// The microseconds that its clock is ahead of UTC at an instant.
    pub(crate) fn offset(&self, instant: i64) -> Result<i64> {
        let offset = self.rules.to_offset(Timestamp::from_microsecond(instant.min(LATEST))?);
        Ok(i64::from(offset.seconds()) * SECOND)
    }

    pub(crate) fn local(&self, instant: i64) -> Result<i64> {
        Ok(instant + self.offset(instant)?)
    }

    /// A time that the clocks skip or repeat is taken as the later instant, as in PostgreSQL.
    pub(crate) fn instant(&self, local: i64) -> Result<i64> {
        let known = local.min(LATEST);
        let instant = self.rules.to_ambiguous_timestamp(civil(known)?).later()?.as_microsecond();
        Ok(instant.saturating_add(local - known))
    }
}

/// Reads `+02`, `-5:30`, `+0530` or `3`.
pub(super) fn offset_seconds(text: &str) -> Option<i32> {
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    let mut parts = Vec::from_iter(digits.split(':'));
    if let [joined] = parts[..]
        && joined.len() == 4
    {
        parts = vec![joined.get(..2)?, joined.get(2..)?];
    }
    let mut seconds = 0;
    for (part, unit) in parts.iter().zip([3600, 60, 1]) {
        seconds += i32::from(part.parse::<u8>().ok().filter(|&it| it < 60)?) * unit;
    }
    (parts.len() <= 3).then_some(sign * seconds)
}

/// What a clock shows so many microseconds after it showed the start of 1970.
pub(crate) fn civil(micros: i64) -> Result<DateTime> {
    Ok(EPOCH.checked_add(SignedDuration::from_micros(micros))?)
}

/// The inverse of [`civil`].
pub(crate) fn micros_of(time: DateTime) -> Result<i64> {
    Ok(time.duration_since(EPOCH).as_micros() as i64)
}
