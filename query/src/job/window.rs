//! Divides time into windows, from a zone's midnights.

use std::time::Duration;

use bson::{DateTime, doc};
use sonde_cluster::clock;
use sonde_model::{KeyRange, MILLI_NANOS, Point, TimeRange, key};

use crate::error::{Result, bad};
use crate::expression::Variables;
use crate::value::calendar::{Unit, Weekday, Zone};

const DAY: Duration = Duration::from_secs(86_400);
/// Windows of several days count from this day after the epoch, so weeks begin on a Monday.
const FIRST_MONDAY: i64 = 4;

/// Milliseconds from `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Window {
    pub start: i64,
    pub end: i64,
}

impl Window {
    pub fn dates(self) -> (DateTime, DateTime) {
        (DateTime::from_millis(self.start), DateTime::from_millis(self.end))
    }

    /// Its start, for messages.
    pub fn name(self) -> String {
        let start = self.dates().0;
        start.try_to_rfc3339_string().unwrap_or_else(|_| start.to_string())
    }

    pub fn time(self) -> TimeRange {
        let nanos = |millis: i64| millis.saturating_mul(MILLI_NANOS);
        let TimeRange { first, last } = TimeRange::ALL;
        TimeRange { first: nanos(self.start).max(first), last: (nanos(self.end) - 1).min(last) }
    }

    /// The `_id`s of the rows of all windows that start within this one.
    pub fn ids(self) -> KeyRange {
        let edge = |millis| -> Point {
            let mut prefix = key::of(&doc! { "window": DateTime::from_millis(millis) }.into());
            // Without the byte that ends the document, this leads every `{window, key}`.
            prefix.pop();
            KeyRange::with_prefix(prefix).min
        };
        KeyRange { min: edge(self.start), max: edge(self.end) }
    }
}

pub(super) struct Windows {
    length: Duration,
    /// In place of the length.
    months: Option<u32>,
    zone: Zone,
}

impl Windows {
    pub fn new(length: Duration, months: Option<u32>, zone: Option<&str>) -> Result<Self> {
        let (seconds, day) = (length.as_secs(), DAY.as_secs());
        let fits = seconds >= 60 && (day.is_multiple_of(seconds) || seconds.is_multiple_of(day));
        if months.is_some_and(|months| months == 0 || !12_u32.is_multiple_of(months)) {
            return Err(bad("a --window of months must divide a year, like 1mo, 3mo or 1y"));
        } else if !fits || length.subsec_nanos() > 0 || length > 366 * DAY {
            return Err(bad(
                "--window must be from 1m to 366d, and whole days or an even part of a day, like 5m, 1h or 7d; or months, like 1mo",
            ));
        }
        Ok(Self { length, months, zone: zone.map_or(Ok(Zone::UTC), Zone::parse)? })
    }

    /// A day's last window is cut short, or one is added, when the clocks change.
    pub fn containing(&self, millis: i64) -> Result<Window> {
        let day_millis = DAY.as_millis() as i64;
        if let Some(months) = self.months.map(i64::from) {
            let start_of = |date: i64| {
                self.zone
                    .truncate(date, Unit::Month, months, Weekday::SUNDAY)
                    .map(|midnight| self.zone.first_midnight(midnight))
                    .ok_or_else(|| bad("the time is out of range"))
            };
            let start = start_of(millis)?;
            return Ok(Window {
                start,
                end: start_of(start.saturating_add((31 * months + 1) * day_millis))?,
            });
        }
        let midnight = |day: i64| {
            let date = day.checked_mul(day_millis).and_then(|local| self.zone.date(local));
            date.map(|it| self.zone.first_midnight(it))
                .ok_or_else(|| bad("the time is out of range"))
        };
        let mut today = self.zone.local(millis).div_euclid(day_millis);
        // Where the clocks go back across midnight, the day begins the second time round.
        today -= i64::from(millis < midnight(today)?);
        let days = (self.length.as_secs() / DAY.as_secs()).max(1) as i64;
        let first_day = today - (today - FIRST_MONDAY).rem_euclid(days);
        let (first, end) = (midnight(first_day)?, midnight(first_day + days)?);
        if self.length >= DAY {
            return Ok(Window { start: first, end });
        }
        let length = self.length.as_millis() as i64;
        let start = millis - (millis - first).rem_euclid(length);
        Ok(Window { start, end: end.min(start + length) })
    }

    /// Whether ascending starts are surely of these windows: all fit, and two are neighbours.
    pub fn are_those_of(&self, starts: &[i64]) -> Result<bool> {
        let own = starts.iter().map(|&start| self.containing(start)).collect::<Result<Vec<_>>>()?;
        Ok(own.iter().map(|window| window.start).eq(starts.iter().copied())
            && own.windows(2).any(|pair| pair[0].end == pair[1].start))
    }

    /// The windows that overlap milliseconds `start..end`.
    pub fn covering(&self, mut start: i64, end: i64) -> Result<Vec<Window>> {
        let mut windows = Vec::new();
        while start < end {
            let window = self.containing(start)?;
            start = window.end;
            windows.push(window);
        }
        Ok(windows)
    }
}

/// What a job's pipeline may read as `$$name`.
pub(super) fn variables(start: DateTime, end: DateTime) -> Variables {
    let all = [("NOW", clock::now()), ("windowStart", start), ("windowEnd", end)].into_iter();
    all.fold(Variables::default(), |all, (name, date)| all.with_constant(name, Some(date.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hours(length_hours: u64, zone: &str, from: &str, to: &str) -> Vec<i64> {
        let windows =
            Windows::new(Duration::from_secs(3600 * length_hours), None, Some(zone)).unwrap();
        let [from, to] =
            [from, to].map(|time| time.parse::<jiff::Timestamp>().unwrap().as_millisecond());
        let all = windows.covering(from, to).unwrap();
        assert!(all.windows(2).all(|pair| pair[0].end == pair[1].start));
        all.iter().map(|window| (window.end - window.start) / 3_600_000).collect()
    }

    #[test]
    fn windows_follow_a_zones_midnights() {
        let (from, to) = ("2022-03-26T12:00Z", "2022-03-28T12:00Z");
        assert_eq!(hours(24, "Europe/Brussels", from, to), [24, 23, 24]);
        assert_eq!(hours(12, "Europe/Brussels", from, to), [12, 12, 11, 12, 12]);
        assert_eq!(hours(168, "Europe/Brussels", from, to), [167, 168]);
    }

    #[test]
    fn a_day_whose_midnight_comes_twice_begins_at_the_first() {
        let windows = Windows::new(DAY, None, Some("Atlantic/Azores")).unwrap();
        let first = DateTime::parse_rfc3339_str("2024-10-27T00:00:00Z").unwrap().timestamp_millis();
        let window = windows.containing(first).unwrap();
        assert_eq!((window.start, window.end), (first, first + 25 * 3_600_000));
    }

    #[test]
    fn no_time_is_lost_when_the_clocks_go_back_across_midnight() {
        assert_eq!(
            hours(24, "America/St_Johns", "2006-10-29T02:30Z", "2006-10-29T03:31Z"),
            [25, 24]
        );
    }

    #[test]
    fn longer_or_shorter_windows_are_told_from_a_jobs_own() {
        let hourly = Windows::new(Duration::from_secs(3600), None, None).unwrap();
        let fit = |minutes: &[i64]| {
            hourly.are_those_of(&Vec::from_iter(minutes.iter().map(|it| it * 60_000))).unwrap()
        };
        assert!(fit(&[0, 60, 300]));
        assert!(!fit(&[0, 1440, 2880]) && !fit(&[0, 5, 60]) && !fit(&[0]));
    }

    #[test]
    fn a_window_divides_a_day_or_is_whole_days() {
        let is_accepted = |seconds| Windows::new(Duration::from_secs(seconds), None, None).is_ok();
        assert_eq!(
            [0, 30, 60, 420, 3600, 90_000, 172_800].map(is_accepted),
            [false, false, true, false, true, false, true]
        );
    }
}
