//! Reads a reading's time, from a number, ISO 8601 or a written date, as nanoseconds since 1970.

use bson::{Bson, Document};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{Timestamp, civil};
use sonde_model::{MAX_TIME, MILLI_NANOS, MIN_TIME, Precision};

use crate::Error;
use crate::dates::{WrittenTime, is_bare_date};
use crate::names::{self, RECEIPT_NAMES, TIME_NAMES};
use crate::width::to_half_width;

/// The seconds from 2000 to 2100. A number outside them is more likely a counter than a time.
pub(crate) const LIKELY_SECONDS: std::ops::Range<i64> = 946_684_800..4_102_444_800;

pub(crate) const DAY_SECONDS: i64 = 86_400;
pub(crate) const SECOND_NANOS: i64 = 1_000_000_000;
/// Clocks that were never set start at these seconds: spreadsheets', NTP's, Unix's, GPS's, and
/// that of most real-time clock chips.
const CLOCK_STARTS: [i64; 5] = [-2_209_161_600, -2_208_988_800, 0, 315_964_800, 946_684_800];
/// No later time is taken for an unset one, in any zone.
const LAST_UNSET_SECOND: i64 = 946_684_800 + DAY_SECONDS;

/// Whether a time is what a clock shows before it is set: its start, or for a Unix clock, the
/// first month that it runs.
#[inline(always)]
pub(crate) fn is_unset(time: i64, zone: &TimeZone) -> bool {
    time <= LAST_UNSET_SECOND * SECOND_NANOS
        && ((-DAY_SECONDS * SECOND_NANOS..30 * DAY_SECONDS * SECOND_NANOS).contains(&time)
            || is_clock_start(time, zone))
}

/// Whether a time is exactly a clock's start, in UTC or in `zone`.
#[cold]
pub(crate) fn is_clock_start(time: i64, zone: &TimeZone) -> bool {
    let second = time / SECOND_NANOS;
    let offset = Timestamp::from_second(second).map_or(0, |it| zone.to_offset(it).seconds());
    time % SECOND_NANOS == 0
        && [second, second + i64::from(offset)].iter().any(|it| CLOCK_STARTS.contains(it))
}

/// Why a value is not a time. Each message continues a sentence that names the value.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum BadTime {
    #[error(
        "is not a time; write it like 2024-06-15T12:00:00Z or as a number since 1970, or import it with --time-format"
    )]
    Unreadable,
    #[error(
        "does not show which number is the day; write it like 2024-06-15, or import it with --date-order"
    )]
    Ambiguous,
    #[error("is outside the years 1678 to 2261")]
    OutOfRange,
    #[error("never happened, as the clocks went forward over it; check --timezone")]
    Skipped,
    /// Only the readings around it can tell which is meant.
    #[error("happened twice, as the clocks went back")]
    Twice { earlier: i64, later: i64 },
}

/// An IANA name, or an offset such as `+02:00`.
pub(crate) fn zone(name: &str) -> Result<TimeZone, Error> {
    let parser = jiff::fmt::temporal::DateTimeParser::new();
    parser.parse_time_zone(name).map_err(|_| {
        Error::Invalid(format!(
            "{name:?} is not a time zone; give --timezone a name like Europe/Brussels or an \
             offset like +02:00"
        ))
    })
}

#[inline(always)]
fn in_range(nanos: i128) -> Result<i64, BadTime> {
    let time = i64::try_from(nanos).ok().filter(|time| (MIN_TIME..=MAX_TIME).contains(time));
    time.ok_or(BadTime::OutOfRange)
}

/// The power of ten that makes nanoseconds of a number. Told from its size, each unit is right
/// from March 1973 until past 2261.
#[inline(always)]
fn power(whole: u64, unit: Option<Precision>) -> u32 {
    match (unit, whole) {
        (Some(Precision::Second), _) | (None, ..100_000_000_000) => 9,
        (Some(Precision::Millisecond), _) | (None, 100_000_000_000..100_000_000_000_000) => 6,
        (Some(Precision::Microsecond), _)
        | (None, 100_000_000_000_000..100_000_000_000_000_000) => 3,
        _ => 0,
    }
}

#[inline(always)]
pub(crate) fn from_integer(number: i64, unit: Option<Precision>) -> Result<i64, BadTime> {
    let power = power(number.unsigned_abs(), unit);
    in_range(i128::from(number) * [1, 1_000, 1_000_000, 1_000_000_000][power as usize / 3])
}

pub(crate) fn from_millis(millis: i64) -> Result<i64, BadTime> {
    in_range(i128::from(millis) * i128::from(MILLI_NANOS))
}

/// Reads a decimal from its digits: a double would put `.123` some nanoseconds off.
pub(crate) fn from_decimal(text: &[u8], unit: Option<Precision>) -> Option<Result<i64, BadTime>> {
    let (sign, text) = text.strip_prefix(b"-").map_or((1, text), |rest| (-1, rest));
    let digits = |text: &[u8]| text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let (whole, rest) = text.split_at(digits(text));
    let (fraction, rest) = match rest.strip_prefix(b".") {
        Some(rest) => rest.split_at(digits(rest)),
        None => (&[][..], rest),
    };
    let exponent: i8 = match rest {
        _ if whole.is_empty() => return None,
        [] => 0,
        [b'e' | b'E', exponent @ ..] => str::from_utf8(exponent).ok()?.parse().ok()?,
        _ => return None,
    };
    let shifted = |by: u32| {
        let count = whole.len().saturating_add_signed(isize::from(exponent) + by as isize);
        let mut digits = whole.iter().chain(fraction).chain(std::iter::repeat(&b'0')).take(count);
        digits.try_fold(0u64, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()))
    };
    let nanos = shifted(0).and_then(|whole| shifted(power(whole, unit)));
    Some(nanos.ok_or(BadTime::OutOfRange).and_then(|nanos| in_range(sign * i128::from(nanos))))
}

/// A number, ISO 8601, or a date that can mean only one thing. `zone` is for a time that states none.
pub(crate) fn from_text(
    text: &[u8],
    zone: &TimeZone,
    unit: Option<Precision>,
) -> Result<i64, BadTime> {
    let text = text.trim_ascii();
    from_decimal(text, unit).unwrap_or_else(|| match from_iso(text, zone) {
        Err(BadTime::Unreadable) => {
            from_full_width(text, unit).unwrap_or_else(|| in_range(from_written(text, zone)?))
        }
        time => in_range(time?),
    })
}

#[cold]
fn from_full_width(text: &[u8], unit: Option<Precision>) -> Option<Result<i64, BadTime>> {
    from_decimal(to_half_width(str::from_utf8(text).ok()?).as_bytes(), unit)
}

#[cold]
fn from_written(text: &[u8], zone: &TimeZone) -> Result<i128, BadTime> {
    let written = WrittenTime::parse(text).ok_or(BadTime::Unreadable)?;
    let mut meanings = written.meanings();
    let local = meanings.next().ok_or(BadTime::Unreadable)?;
    if meanings.any(|other| other != local) {
        return Err(BadTime::Ambiguous);
    }
    let pieces = Pieces::from(local);
    resolve(&written.offset.into_iter().fold(pieces, Pieces::with_offset), zone)
}

/// The text of an Extended JSON `$date`, in nanoseconds.
pub(crate) fn from_date(text: &[u8]) -> Result<i64, BadTime> {
    in_range(from_iso(text, &TimeZone::UTC)?)
}

/// The text of an Extended JSON `$date`, which as an ordinary value may lie in any year.
pub(crate) fn date_millis(text: &[u8]) -> Option<i64> {
    from_iso(text, &TimeZone::UTC).ok()?.div_euclid(MILLI_NANOS.into()).try_into().ok()
}

fn from_iso(text: &[u8], zone: &TimeZone) -> Result<i128, BadTime> {
    if let Ok(pieces) = Pieces::parse(text) {
        return resolve(&pieces, zone);
    }
    // Databases and Go set the zone apart: `12:00:00 UTC`, `14:00:00 +0200`.
    let space = memchr::memrchr(b' ', text).ok_or(BadTime::Unreadable)?;
    let suffix: &[u8] = match &text[space + 1..] {
        b"UTC" | b"GMT" | b"Z" => b"Z",
        offset @ [b'+' | b'-', ..] => offset,
        _ => return Err(BadTime::Unreadable),
    };
    let joined = [&text[..space], suffix].concat();
    resolve(&Pieces::parse(&joined).map_err(|_| BadTime::Unreadable)?, zone)
}

fn resolve(pieces: &Pieces<'_>, zone: &TimeZone) -> Result<i128, BadTime> {
    let local = pieces.date().to_datetime(pieces.time().unwrap_or(civil::Time::MIN));
    let at = |offset: Offset| {
        offset.to_timestamp(local).map(Timestamp::as_nanosecond).map_err(|_| BadTime::OutOfRange)
    };
    if let Some(offset) = pieces.to_numeric_offset() {
        return at(offset);
    }
    let named = pieces.to_time_zone().map_err(|_| BadTime::Unreadable)?;
    match named.as_ref().unwrap_or(zone).to_ambiguous_timestamp(local).offset() {
        AmbiguousOffset::Unambiguous { offset } => at(offset),
        AmbiguousOffset::Gap { .. } => Err(BadTime::Skipped),
        AmbiguousOffset::Fold { before, after } => {
            Err(BadTime::Twice { earlier: in_range(at(before)?)?, later: in_range(at(after)?)? })
        }
    }
}

pub(crate) fn from_bson(
    value: &Bson,
    zone: &TimeZone,
    unit: Option<Precision>,
) -> Result<i64, BadTime> {
    let decimal =
        |text: String| from_decimal(text.as_bytes(), unit).unwrap_or(Err(BadTime::Unreadable));
    match value {
        Bson::DateTime(date) => from_millis(date.timestamp_millis()),
        Bson::Int32(number) => from_integer((*number).into(), unit),
        Bson::Int64(number) => from_integer(*number, unit),
        // The shortest digits that give this double are the ones that its sender meant.
        Bson::Double(number) => decimal(number.to_string()),
        Bson::Decimal128(number) => decimal(number.to_string()),
        Bson::String(text) => from_text(text.as_bytes(), zone, unit),
        _ => Err(BadTime::Unreadable),
    }
}

/// As [`from_bson`], with no zone or unit from the user.
pub(crate) fn from_utc(value: &Bson) -> Result<i64, BadTime> {
    from_bson(value, &TimeZone::UTC, None)
}

/// Any spelling of a reading's time, in UTC unless it says otherwise. An error continues a sentence
/// that names the value.
pub fn parse_date(value: &Bson) -> Result<bson::DateTime, String> {
    if let Bson::DateTime(date) = value {
        return Ok(*date);
    }
    match from_utc(value) {
        Ok(nanos) => Ok(bson::DateTime::from_millis(nanos.div_euclid(MILLI_NANOS))),
        Err(BadTime::OutOfRange) => Err(BadTime::OutOfRange.to_string()),
        Err(_) => {
            Err("is not a time; write it like 2024-06-15T12:00:00Z, or as a number since 1970"
                .into())
        }
    }
}

/// The time that a reading has in another field, for one whose own `field` was never set.
/// `None` unless one field is the best named.
#[cold]
pub(crate) fn from_other_field(reading: &Document, field: &str, zone: &TimeZone) -> Option<i64> {
    let mut leaves = names::leaves(reading);
    leaves.retain(|(path, value)| {
        path != field
            && !names::is_radio_metadata(path)
            && !value.as_str().is_some_and(is_bare_date)
    });
    let in_rank = |rank: &[&str]| {
        let named = leaves.iter().filter(|(path, _)| names::is_among(path, &[rank]));
        let times = named.filter_map(|(path, value)| {
            let time = from_bson(value, zone, None).ok()?;
            (LIKELY_SECONDS.contains(&(time / SECOND_NANOS)) && !is_unset(time, zone))
                .then(|| (path.matches('.').count(), time))
        });
        let mut times: Vec<_> = times.collect();
        times.sort_unstable();
        times.dedup();
        Some(times).filter(|times| !times.is_empty())
    };
    match TIME_NAMES.into_iter().chain([RECEIPT_NAMES]).find_map(in_rank)?[..] {
        [(depth, _), (next_depth, _), ..] if depth == next_depth => None,
        [(_, time), ..] => Some(time),
        [] => None,
    }
}

/// Whether a value is what Go and .NET write for a time that was never set.
pub(crate) fn is_year_one(value: &Bson) -> bool {
    value.as_str().is_some_and(|text| text.starts_with("0001-01-01"))
}
