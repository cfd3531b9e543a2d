//! The time that expiry goes by. Expiry cannot be undone, so it does not simply trust the wall clock.
//!
//! The catalog records a time. Each node counts on from the latest record with its monotonic clock,
//! and the catalog's primary records its count every few minutes, so the count survives a restart, a
//! failover and a restore. The count follows the wall clock through small steps, such as NTP's or
//! those of a short stop. After a larger step it keeps its own pace, until the wall clock comes back
//! or an operator confirms it. Expiry goes by the earlier of the two.
//!
//! | Event | Wall clock | Count | Expiry goes by |
//! |---|---|---|---|
//! | | 12:00 | 12:00 | 12:00 |
//! | The clock is set a year ahead | 12:01 next year | 12:01 | 12:01 |
//! | It is set a day back | 12:02 yesterday | 12:02 | 12:02 yesterday |
//! | It is put right, and the node stops for ten minutes | 12:13 | 12:13 | 12:13 |

use super::retention;
use crate::clock::{self, Instant};
use std::time::Duration;

use bson::DateTime;
use parking_lot::Mutex;

use crate::catalog::Catalog;

/// The largest step of the wall clock that is followed. It is well under the hour by which data
/// expires, and covers a reboot together with the age of the catalog's record.
pub(crate) const MAX_STEP: Duration = Duration::from_secs(30 * 60);
/// Steps forward may add up to one part in this many of the time that passes, so that many small
/// ones do not make a jump.
const GAIN_DIVISOR: i64 = 10;
/// The clock is read several times a second. More than this between two readings is a pause of the
/// process, or a jump of a virtual machine's monotonic clock, and counts only this much.
const MAX_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct ExpiryClock(Mutex<Option<State>>);

struct State {
    /// The catalog's record that it counts from.
    recorded: Option<DateTime>,
    count: Count,
    read_at: Instant,
}

/// In microseconds.
struct Count {
    time: i64,
    /// The largest step forward that it would follow now.
    allowance: i64,
}

impl ExpiryClock {
    /// The count, which may be ahead of a wall clock that is behind.
    pub fn count(&self, catalog: &Catalog) -> DateTime {
        let mut state = self.0.lock();
        let (wall, now, recorded) = (clock::now(), Instant::now(), catalog.expiry_time);
        let state = state.get_or_insert_with(|| {
            let start =
                recorded.unwrap_or_else(|| wall.min(retention::latest_time_by_watermarks(catalog)));
            State { recorded, count: Count::new(start), read_at: now }
        });
        if let Some(time) = recorded.filter(|_| recorded != state.recorded) {
            (state.recorded, state.count.time, state.read_at) = (recorded, micros(time), now);
        }
        let elapsed = now - std::mem::replace(&mut state.read_at, now);
        state.count.advance(elapsed, wall)
    }
}

impl Count {
    fn new(start: DateTime) -> Self {
        Self { time: micros(start), allowance: MAX_STEP.as_micros() as i64 }
    }

    fn advance(&mut self, elapsed: Duration, wall: DateTime) -> DateTime {
        let elapsed = elapsed.min(MAX_INTERVAL).as_micros() as i64;
        let max_step = MAX_STEP.as_micros() as i64;
        self.time = self.time.saturating_add(elapsed);
        self.allowance = max_step.min(self.allowance + elapsed / GAIN_DIVISOR);
        let step = micros(wall).saturating_sub(self.time);
        if (-max_step..=self.allowance).contains(&step) {
            self.time += step;
            self.allowance = max_step.min(self.allowance - step);
        }
        DateTime::from_millis(self.time.div_euclid(1000))
    }
}

fn micros(time: DateTime) -> i64 {
    time.timestamp_millis().saturating_mul(1000)
}

/// How far apart two times are.
pub(crate) fn distance(a: DateTime, b: DateTime) -> Duration {
    Duration::from_millis(a.timestamp_millis().abs_diff(b.timestamp_millis()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const YEAR: i64 = 365 * 24 * 60;

    /// The count after each of some wall times, all in minutes, which are read a minute apart.
    fn counts(walls: &[i64]) -> Vec<i64> {
        let mut count = Count::new(DateTime::from_millis(0));
        let read = |wall: &i64| {
            count.advance(MAX_INTERVAL, DateTime::from_millis(wall * 60_000)).timestamp_millis()
        };
        walls.iter().map(read).map(|millis| millis / 60_000).collect()
    }

    #[test]
    fn a_jump_either_way_leaves_the_pace_as_it_was() {
        assert_eq!(counts(&[1, YEAR, YEAR + 1, 4, -YEAR, 6]), [1, 2, 3, 4, 5, 6]);
    }

    #[test]
    fn small_steps_are_followed_but_do_not_add_up_to_a_jump() {
        assert_eq!(counts(&[11, 2, 13]), [11, 2, 13]);
        assert_eq!(counts(&[21, 42, 63, 84]), [21, 22, 23, 24]);
    }

    #[test]
    fn a_jump_of_the_monotonic_clock_too_is_not_followed() {
        let year = Duration::from_secs(60 * YEAR as u64);
        let wall = DateTime::from_millis(year.as_millis() as i64);
        let count = Count::new(DateTime::from_millis(0)).advance(year, wall);
        assert_eq!(distance(count, DateTime::from_millis(0)), MAX_INTERVAL);
    }
}
