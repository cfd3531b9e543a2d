//! Which devices of a run may be read, at each time.
//!
//! A chunk or a tombstone can begin at any hour, and so in the middle of a wide block:
//!
//! ```text
//! tombstone     device b at 14:00
//! visibility    until 14:00 all devices, until 15:00 all but b, and then all again
//! ```

use sonde_model::{DeviceSet, Hour, Region, TimeRange};

/// Consecutive ranges of time, each with other devices than the one before. Nothing is visible
/// outside them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Visibility(Vec<(TimeRange, DeviceSet)>);

impl Visibility {
    /// What lies from hour `first` to hour `last`, in `within` if that is given, and in none of
    /// `hidden`.
    pub fn new<'r>(
        (first, last): (Hour, Hour),
        within: Option<&'r Region>,
        hidden: impl Iterator<Item = &'r Region>,
    ) -> Self {
        let hidden = Vec::from_iter(hidden);
        let mut starts = Vec::from_iter((first <= last).then_some(first));
        starts.extend(hidden.iter().chain(&within).flat_map(|it| it.changes((first, last))));
        starts.sort_unstable();
        starts.dedup();
        let mut ranges = Vec::<(TimeRange, DeviceSet)>::with_capacity(starts.len());
        for (at, &start) in starts.iter().enumerate() {
            let time =
                TimeRange::of_hours((start, starts.get(at + 1).map_or(last, |it| Hour(it.0 - 1))));
            let held = within.map_or_else(DeviceSet::all, |region| region.devices(start));
            let gone = hidden.iter().map(|it| it.devices(start)).filter(|it| !it.is_empty());
            let devices = gone.fold(held, |left, gone| left.without(&gone));
            match ranges.last_mut() {
                Some(before) if before.1 == devices => before.0.last = time.last,
                _ => ranges.push((time, devices)),
            }
        }
        Self(ranges)
    }

    /// The ranges that touch `time`, each with its devices.
    pub fn during(&self, time: TimeRange) -> &[(TimeRange, DeviceSet)] {
        let rest = &self.0[self.0.partition_point(|it| it.0.last < time.first)..];
        &rest[..rest.partition_point(|it| it.0.first <= time.last)]
    }

    /// Whether every device from `first` to `last` is visible throughout `time`.
    pub fn covers(&self, (first, last): (&[u8], &[u8]), time: TimeRange) -> bool {
        let ranges = self.during(time);
        ranges.first().is_some_and(|it| it.0.first <= time.first)
            && ranges.last().is_some_and(|it| time.last <= it.0.last)
            && ranges.iter().all(|it| it.1.covers(first, last))
    }

    /// Whether any of them may be, at any moment of it.
    pub fn touches(&self, (first, last): (&[u8], &[u8]), time: TimeRange) -> bool {
        self.during(time).iter().any(|it| it.1.touches(first, last))
    }

    pub fn contains(&self, device: &[u8], time: i64) -> bool {
        self.touches((device, device), TimeRange { first: time, last: time })
    }
}
