//! The intervals of a `$resample`.

use sonde_model::{MAX_TIME, MILLI_NANOS, MIN_TIME};

use crate::error::{Result, bad};
use crate::value::calendar::{Unit, Weekday, Zone};
use crate::value::civil::DAY;

/// A device's rows are made all at once.
const MAX_INTERVALS: usize = 1_000_000;

/// The start of each interval in milliseconds, and then the end of the last.
#[derive(Debug)]
pub struct Grid(Vec<i64>);

impl Grid {
    /// One interval from `from` up to `to`.
    pub(super) fn single(from: i64, to: i64) -> Self {
        Self(vec![from, to])
    }

    /// The bins of `$dateTrunc` that overlap the time from `from` up to `to`.
    pub(super) fn new(
        from: i64,
        to: i64,
        (unit, size, week_start): (Unit, i64, Weekday),
        zone: &Zone,
    ) -> Result<Self> {
        let out_of_range = || bad("the intervals of $resample must lie in the years 1678 to 2261");
        let too_many = || {
            bad(format!(
                "$resample would give each device over {MAX_INTERVALS} rows; make \"every\" longer, or bring \"from\" and \"to\" closer"
            ))
        };
        let start_of = |date: i64| {
            let start = zone.truncate(date, unit, size, week_start);
            start
                .map(|start| if unit < Unit::Day { start } else { zone.first_midnight(start) })
                .filter(|it| (MIN_TIME / MILLI_NANOS..=MAX_TIME / MILLI_NANOS + 1).contains(it))
                .ok_or_else(out_of_range)
        };
        // Days and months vary in length, so a step aims past the next start, and then rounds down.
        let (length, margin) = match unit.millis() {
            Some(length) => (length, if unit < Unit::Day { 0 } else { DAY / 2 }),
            None => (unit.months() * 2_629_746_000, 15 * DAY),
        };
        let step = length
            .checked_mul(size)
            .and_then(|it| it.checked_add(margin))
            .ok_or_else(out_of_range)?;
        let mut edges = vec![start_of(from)?];
        if to.saturating_sub(from) / step > MAX_INTERVALS as i64 {
            return Err(too_many());
        }
        while let Some(&last) = edges.last().filter(|&&last| last < to && from < to) {
            let next = start_of(last.saturating_add(step))?;
            if next <= last {
                return Err(out_of_range());
            } else if edges.len() > MAX_INTERVALS {
                return Err(too_many());
            }
            edges.push(next);
        }
        Ok(Self(edges))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len() - 1
    }

    pub fn edges(&self) -> &[i64] {
        &self.0
    }

    pub fn start(&self) -> i64 {
        self.0[0]
    }

    pub fn end(&self) -> i64 {
        self.0[self.len()]
    }

    /// The interval that holds a time: -1 before the first, and [`Self::len`] after the last. It is
    /// quickest if that is `near` or the next.
    #[inline]
    pub fn locate(&self, millis: i64, near: i32) -> i32 {
        let holds = |at: &i32| {
            self.0.get(*at as usize).is_some_and(|&start| start <= millis)
                && millis < self.end_of(*at)
        };
        (near..near + 2)
            .find(holds)
            .unwrap_or_else(|| self.0.partition_point(|&it| it <= millis) as i32 - 1)
    }

    /// For what [`Self::locate`] gives.
    #[inline]
    pub fn end_of(&self, interval: i32) -> i64 {
        self.0.get((interval + 1) as usize).copied().unwrap_or(i64::MAX)
    }

    /// Each interval that overlaps the time from `from`, which lies in `interval`, up to `to`; and by how much.
    #[inline]
    pub(super) fn overlaps(
        &self,
        interval: i32,
        from: i64,
        to: i64,
    ) -> impl Iterator<Item = (usize, i64)> {
        let overlap = move |at: usize| (at, self.0[at + 1].min(to) - self.0[at].max(from));
        (interval.max(0) as usize..self.len()).map(overlap).take_while(|it| it.1 > 0)
    }
}
