//! Units of time, in UTC.

use jiff::tz::Offset;
use jiff::{Span, Timestamp};

use super::options::malformed;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(super) enum Unit {
    Millis(i64),
    Months(i64),
}

impl Unit {
    pub fn parse(name: &str) -> Result<Self> {
        Ok(match name {
            "millisecond" => Self::Millis(1),
            "second" => Self::Millis(1_000),
            "minute" => Self::Millis(60_000),
            "hour" => Self::Millis(3_600_000),
            "day" => Self::Millis(86_400_000),
            "week" => Self::Millis(604_800_000),
            "month" => Self::Months(1),
            "quarter" => Self::Months(3),
            "year" => Self::Months(12),
            _ => return Err(malformed(format!("unknown time unit {name:?}"))),
        })
    }

    pub fn millis(self) -> Option<i64> {
        if let Self::Millis(length) = self { Some(length) } else { None }
    }

    pub fn add(self, date: i64, amount: i64) -> Result<i64> {
        let sum = || match self {
            Self::Millis(length) => date.checked_add(amount.checked_mul(length)?),
            Self::Months(months) => {
                let span = Span::new().try_months(amount.checked_mul(months)?).ok()?;
                let date = Offset::UTC.to_datetime(Timestamp::from_millisecond(date).ok()?);
                Some(Offset::UTC.to_timestamp(date.checked_add(span).ok()?).ok()?.as_millisecond())
            }
        };
        sum().ok_or_else(|| Error::invalid(5166406, "a date overflowed; use a smaller amount"))
    }
}
