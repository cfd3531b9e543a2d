//! Time is nanoseconds since the Unix epoch, in an `i64`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const MILLI_NANOS: i64 = 1_000_000;
pub const BUCKET_NANOS: i64 = 300_000 * MILLI_NANOS;
pub const HOUR_NANOS: i64 = 12 * BUCKET_NANOS;

/// The start of 1678. Whole years leave room in an `i64` for the edges of every hour.
pub const MIN_TIME: i64 = -9_214_560_000_000_000_000;
/// The last nanosecond of 2261.
pub const MAX_TIME: i64 = 9_214_646_400_000_000_000 - 1;

/// Whole hours since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hour(pub i32);

impl Hour {
    /// The first and last of all hours.
    pub const ALL: (Self, Self) = (Self(i32::MIN), Self(i32::MAX));

    #[inline]
    pub fn of(time: i64) -> Self {
        Self(time.div_euclid(HOUR_NANOS) as i32)
    }

    #[inline]
    pub fn start(self) -> i64 {
        i64::from(self.0).saturating_mul(HOUR_NANOS)
    }

    /// Bytes that sort as hours do.
    pub fn to_key(self) -> [u8; 4] {
        (self.0 ^ i32::MIN).to_be_bytes()
    }

    pub fn from_key(key: [u8; 4]) -> Self {
        Self(i32::from_be_bytes(key) ^ i32::MIN)
    }
}

/// Its start, like 2024-06-15T12:00:00Z.
impl fmt::Display for Hour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = bson::DateTime::from_millis(self.start() / MILLI_NANOS);
        f.write_str(&start.try_to_rfc3339_string().map_err(|_| fmt::Error)?)
    }
}

/// Nanoseconds from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeRange {
    pub first: i64,
    pub last: i64,
}

impl TimeRange {
    pub const ALL: Self = Self { first: MIN_TIME, last: MAX_TIME };

    /// From the start of hour `first` to the end of hour `last`.
    pub fn of_hours((first, last): (Hour, Hour)) -> Self {
        Self { first: first.start(), last: last.start().saturating_add(HOUR_NANOS - 1) }
    }

    /// The times in both. It may be empty.
    #[inline]
    #[must_use]
    pub fn intersection(self, other: Self) -> Self {
        Self { first: self.first.max(other.first), last: self.last.min(other.last) }
    }

    #[inline]
    pub fn contains(self, time: i64) -> bool {
        self.first <= time && time <= self.last
    }

    pub fn is_empty(self) -> bool {
        self.first > self.last
    }

    #[inline]
    pub fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }

    #[inline]
    pub fn covers(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }

    /// The first and last hour that the range touches.
    pub fn hours(self) -> (Hour, Hour) {
        (Hour::of(self.first), Hour::of(self.last))
    }
}

/// The unit that a collection floors its times to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    #[default]
    #[serde(rename = "ns")]
    Nanosecond,
    #[serde(rename = "us")]
    Microsecond,
    #[serde(rename = "ms")]
    Millisecond,
    #[serde(rename = "s")]
    Second,
}

impl Precision {
    #[inline]
    pub fn floor(self, time: i64) -> i64 {
        match self {
            Self::Nanosecond => time,
            Self::Microsecond => time - time.rem_euclid(1_000),
            Self::Millisecond => time - time.rem_euclid(MILLI_NANOS),
            Self::Second => time - time.rem_euclid(1_000 * MILLI_NANOS),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Nanosecond => "ns",
            Self::Microsecond => "us",
            Self::Millisecond => "ms",
            Self::Second => "s",
        }
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(unit: &str) -> Result<Self, String> {
        match unit.strip_prefix('1').unwrap_or(unit) {
            "ns" | "nanosecond" | "nanoseconds" => Ok(Self::Nanosecond),
            "us" | "µs" | "microsecond" | "microseconds" => Ok(Self::Microsecond),
            "ms" | "millisecond" | "milliseconds" => Ok(Self::Millisecond),
            "s" | "second" | "seconds" => Ok(Self::Second),
            _ => Err(format!("{unit:?} is not a precision; use ns, us, ms or s")),
        }
    }
}
