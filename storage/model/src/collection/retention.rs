//! How long a collection keeps its readings and their summaries, and how far they have expired.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use super::InvalidSpec;
use crate::time::{HOUR_NANOS, Hour, MILLI_NANOS};

const HOUR_MILLIS: i64 = HOUR_NANOS / MILLI_NANOS;
/// Longer than all the years that a reading can have.
const MAX_MILLIS: u64 = 1000 * 366 * 24 * HOUR_MILLIS as u64;

/// Two watermarks, which only advance. `summaries` is never after `raw`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expiry {
    /// The first hour that has raw readings, and takes writes.
    pub raw: Hour,
    /// The first hour that has anything.
    pub summaries: Hour,
}

impl Default for Expiry {
    fn default() -> Self {
        Self::NONE
    }
}

impl Expiry {
    pub const NONE: Self = Self { raw: Hour(i32::MIN), summaries: Hour(i32::MIN) };

    /// The later of each watermark.
    #[must_use]
    pub fn join(self, other: Self) -> Self {
        Self { raw: self.raw.max(other.raw), summaries: self.summaries.max(other.summaries) }
    }

    /// Whether neither watermark is before the other's.
    pub fn has_reached(self, other: Self) -> bool {
        self.join(other) == self
    }

    /// Whether a reading of this time is too old to store.
    #[inline]
    pub fn refuses(self, time: i64) -> bool {
        time < self.raw.start()
    }

    /// Why such a reading is refused.
    pub fn refusal(self) -> String {
        format!(
            "the reading is older than the collection's retention (--keep-raw): raw readings \
             before {} have expired, so it cannot be told from a duplicate; check the device's \
             clock, or put history in another collection",
            self.raw
        )
    }
}

/// Durations are in milliseconds, and `None` is for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// If it is `None`, raw readings expire when their summaries do.
    pub raw: Option<u64>,
    pub summaries: Option<u64>,
    pub expiry: Expiry,
}

/// New durations for a [`Retention`]. Each is milliseconds, 0 for ever, or `None` for no change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetentionChange {
    pub raw: Option<u64>,
    pub summaries: Option<u64>,
}

impl RetentionChange {
    /// Refuses a duration that is too long to store.
    pub fn check(self) -> Result<(), InvalidSpec> {
        if self.raw.max(self.summaries) > Some(MAX_MILLIS) {
            return Err(InvalidSpec("a retention is at most 1000 years; use forever".into()));
        }
        Ok(())
    }
}

impl Retention {
    /// Applies new durations. What has expired stays expired, however long they are.
    pub fn with(self, keep: RetentionChange) -> Result<Self, InvalidSpec> {
        keep.check()?;
        let choose = |new: Option<u64>, old| new.or(old).filter(|&millis| millis > 0);
        let (raw, summaries) = (choose(keep.raw, self.raw), choose(keep.summaries, self.summaries));
        if summaries.is_some() && raw > summaries {
            return Err(InvalidSpec(
                "summaries are kept at least as long as raw readings; give a --keep-summaries \
                 that is no shorter than --keep-raw"
                    .into(),
            ));
        }
        Ok(Self { raw, summaries, ..self })
    }

    /// When the next hour of raw readings is due to expire, if one ever is.
    pub fn next_expiry(self) -> Option<DateTime> {
        let keep = self.raw.or(self.summaries).filter(|_| self.expiry != Expiry::NONE)?;
        let end = (i64::from(self.expiry.raw.0) + 1) * HOUR_MILLIS;
        end.checked_add_unsigned(keep).map(DateTime::from_millis)
    }

    /// Advances the watermarks past every hour that ended long enough before `now`.
    #[must_use]
    pub fn at(self, now: DateTime) -> Self {
        let first_kept = |keep: Option<u64>| {
            let oldest = now.timestamp_millis().checked_sub_unsigned(keep?)?;
            Some(Hour::of(oldest.checked_mul(MILLI_NANOS)?))
        };
        let summaries = first_kept(self.summaries).unwrap_or(Expiry::NONE.summaries);
        let raw = first_kept(self.raw).unwrap_or(summaries);
        Self { expiry: self.expiry.join(Expiry { raw, summaries }), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_expires_when_all_of_it_is_old_enough_and_never_returns() {
        let hours = |count: u64| Some(count * HOUR_MILLIS as u64);
        let time = |hour: i64, more| DateTime::from_millis(hour * HOUR_MILLIS + more);
        let short = Retention::default()
            .with(RetentionChange { raw: hours(2), summaries: hours(5) })
            .unwrap();
        assert_eq!(short.at(time(10, -1)).expiry, Expiry { raw: Hour(7), summaries: Hour(4) });
        let expired = short.at(time(10, 0));
        assert_eq!(expired.expiry, Expiry { raw: Hour(8), summaries: Hour(5) });
        assert_eq!(expired.at(time(0, 0)), expired);
        assert_eq!((short.next_expiry(), expired.next_expiry()), (None, Some(time(11, 0))));
        let longer = expired.with(RetentionChange { raw: Some(0), summaries: hours(50) }).unwrap();
        assert_eq!(longer.at(time(20, 0)).expiry, expired.expiry);
        assert!(expired.with(RetentionChange { raw: hours(6), summaries: None }).is_err());
    }
}
