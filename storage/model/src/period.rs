//! The fixed, nested divisions of time by which readings are stored and summarised.
//!
//! All are counted from the Unix epoch in UTC, so each lies within one of every greater width:
//!
//! ```text
//! 12 buckets = 1 hour    24 hours = 1 day    32 days = 1 span
//! ```

use crate::time::{BUCKET_NANOS, HOUR_NANOS, Hour, TimeRange};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Width {
    /// Five minutes.
    Bucket,
    Hour,
    Day,
    /// 32 days.
    Span,
}

impl Width {
    #[inline]
    pub const fn nanos(self) -> i64 {
        match self {
            Self::Bucket => BUCKET_NANOS,
            Self::Hour => HOUR_NANOS,
            Self::Day => 24 * HOUR_NANOS,
            Self::Span => 32 * 24 * HOUR_NANOS,
        }
    }

    /// The start of the division of this width that holds `time`.
    #[inline]
    pub fn start(self, time: i64) -> i64 {
        time - time.rem_euclid(self.nanos())
    }

    fn hours(self) -> i32 {
        (self.nanos() / HOUR_NANOS) as i32
    }
}

/// One hour, day or span. Periods sort by their start, and a wider one before those inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Period {
    first: Hour,
    width: Width,
}

impl Period {
    pub const WIDTHS: [Width; 3] = [Width::Hour, Width::Day, Width::Span];

    /// The period of one of [`Self::WIDTHS`] that holds `hour`.
    #[inline]
    pub fn containing(hour: Hour, width: Width) -> Self {
        Self { first: Hour(hour.0.saturating_sub(hour.0.rem_euclid(width.hours()))), width }
    }

    /// The narrowest period that holds a range, or else the span in which the range begins.
    pub fn around(time: TimeRange) -> Self {
        let (first, last) = time.hours();
        let mut periods = Self::WIDTHS.into_iter().map(|width| Self::containing(first, width));
        periods.find(|it| it.last() >= last).unwrap_or(Self::containing(first, Width::Span))
    }

    pub fn width(self) -> Width {
        self.width
    }

    pub fn first(self) -> Hour {
        self.first
    }

    pub fn last(self) -> Hour {
        Hour(self.first.0.saturating_add(self.width.hours() - 1))
    }

    pub fn hours(self) -> (Hour, Hour) {
        (self.first, self.last())
    }

    pub fn time(self) -> TimeRange {
        TimeRange::of_hours(self.hours())
    }

    pub fn contains(self, other: Self) -> bool {
        self.first <= other.first && other.last() <= self.last()
    }

    /// Whether it has any hour from `first` to `last`.
    pub fn touches(self, (first, last): (Hour, Hour)) -> bool {
        self.first <= last && first <= self.last()
    }

    /// The periods that hold it, from itself to its span.
    pub fn outward(self) -> impl Iterator<Item = Self> {
        let widths = Self::WIDTHS.into_iter().filter(move |&width| width >= self.width);
        widths.map(move |width| Self::containing(self.first, width))
    }

    /// The width of a span's days, or of a day's hours.
    pub fn part_width(self) -> Width {
        if self.width == Width::Span { Width::Day } else { Width::Hour }
    }

    /// A span's days, or a day's hours. An hour is its own only part.
    pub fn parts(self) -> impl Iterator<Item = Self> {
        let width = self.part_width();
        let firsts = (self.first.0..=self.last().0).step_by(width.hours() as usize);
        firsts.map(move |first| Self { first: Hour(first), width })
    }

    /// Those of `periods` that lie within no other, ascending.
    pub fn outermost(mut periods: Vec<Self>) -> Vec<Self> {
        periods.sort_unstable();
        periods.dedup_by(|next, kept| kept.contains(*next));
        periods
    }
}

impl From<Hour> for Period {
    fn from(first: Hour) -> Self {
        Self { first, width: Width::Hour }
    }
}

impl Ord for Period {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.first.cmp(&other.first).then(other.width.cmp(&self.width))
    }
}

impl PartialOrd for Period {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}
