//! Reads what a `$resample` needs, a few neighbouring devices at a time.
//!
//! It first reads the periods that overlap the stage's range. Then it walks outward, one period after
//! another, for just those devices that still lack a value on that side. `cutter` makes the pieces, from
//! summaries where `summarised` can, and otherwise from `columns`. The finished rows are a table, on
//! which the scan's later stages run, or which `encoded` sends on as it is.

mod columns;
mod cutter;
mod encoded;
mod summarised;

use std::ops::Range;

use sonde_engine::DeviceIndex;
use sonde_model::{DeviceSet, Dictionary, Hour, KeyRange, MILLI_NANOS, Period, TimeRange, key};

use super::parallel::{Sink, pass_on};
use super::table::Table;
use super::{Scan, device_document};
use crate::error::Result;
use crate::stage::Row;
use crate::stage::resample::{Method, Part, Piece, Resample, Stitch};
use crate::value::millis;
use crate::vector::Vector;
use cutter::{Cutter, Device};

/// About how many rows a range of devices gives. Each range opens every period once.
const RANGE_ROWS: usize = 1 << 15;

pub(super) struct Resampler<'a> {
    scan: &'a Scan<'a>,
    stage: &'a Resample,
    periods: Vec<Period>,
    /// Each device's key, and its first and last hour.
    devices: Dictionary,
    hours: Vec<(Hour, Hour)>,
}

/// A side of the range.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Before,
    After,
}

impl<'a> Resampler<'a> {
    pub fn new(scan: &'a Scan<'a>, stage: &'a Resample, periods: Vec<Period>) -> Result<Self> {
        let index: DeviceIndex = scan.snapshot.device_index(scan.collection, &scan.devices)?;
        let filter = super::devices::DeviceFilter::new(scan.readings);
        let entries =
            Vec::from_iter(index.iter().filter(|it| stage.grid.len() > 0 && filter.admits(it.0)));
        let (devices, hours) = (
            entries.iter().map(|it| it.0).collect(),
            entries.iter().map(|it| (it.1, it.2)).collect(),
        );
        Ok(Self { scan, stage, periods, devices, hours })
    }

    /// Ranges of the devices' places, of which there are enough to share among the threads.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> + Send + use<> {
        let count = self.devices.len();
        let size = (RANGE_ROWS / self.stage.grid.len().max(1))
            .min(count.div_ceil(4 * self.scan.threads.max(1)))
            .max(1);
        (0..count).step_by(size).map(move |start| start..count.min(start + size))
    }

    /// Gives a sink the rows of some devices. Returns the cost of that, in readings.
    pub fn run(&self, places: Range<usize>, sink: &mut impl Sink) -> Result<usize> {
        let devices = places.map(|at| Device::new(self.devices.get(at as u32), self.hours[at]));
        let mut cutter = Cutter::new(self.scan, self.stage, devices.collect())?;
        let nanos = |millis: i64| millis.saturating_mul(MILLI_NANOS);
        let range = TimeRange {
            first: nanos(self.stage.grid.start()),
            last: nanos(self.stage.grid.end()) - 1,
        };
        let first = self.periods.partition_point(|it| it.time().last < range.first);
        let end = self.periods.partition_point(|it| it.time().first <= range.last).max(first);
        let all = DeviceSet::new(vec![KeyRange {
            max: cutter.devices[cutter.devices.len() - 1].range().max,
            ..cutter.devices[0].range()
        }]);
        let all = all.intersection(&self.scan.devices);
        self.periods[first..end].iter().try_for_each(|&period| cutter.read(period, &all))?;
        self.search(&mut cutter, Side::Before, self.periods[..first].iter().rev())?;
        self.search(&mut cutter, Side::After, self.periods[end..].iter())?;
        self.finish(cutter, sink)
    }

    /// Reads periods, from the nearest on, until each device has what it needs on that side.
    fn search<'p>(
        &self,
        cutter: &mut Cutter<'a>,
        side: Side,
        periods: impl Iterator<Item = &'p Period>,
    ) -> Result<()> {
        let mut pending = Vec::from_iter(0..cutter.devices.len());
        for &period in periods {
            let reaches = |(first, last): (Hour, Hour)| {
                if side == Side::Before { first <= period.last() } else { period.first() <= last }
            };
            pending.retain(|&at| {
                reaches(cutter.devices[at].hours)
                    && self.lacks(&cutter.devices[at], side, period.time().last)
            });
            let here =
                pending.iter().map(|&at| &cutter.devices[at]).filter(|it| period.touches(it.hours));
            match DeviceSet::new(here.map(Device::range).collect()) {
                _ if pending.is_empty() => break,
                devices if devices.is_empty() => {}
                devices => cutter.read(period, &devices)?,
            }
        }
        let kept_from = self.scan.readings.spec.retention.expiry.summaries.start();
        let unread = |device: &Device<'_>| device.unreadable[side as usize].unwrap_or(kept_from);
        for device in
            cutter.devices.iter().filter(|device| self.lacks(device, side, unread(device)))
        {
            device.unreadable[side as usize]
                .into_iter()
                .try_for_each(|time| device.check_raw(self.scan.readings, time))?;
            // Expiry may have deleted the reading that came before the first one that is left.
            if side == Side::Before && self.has_values_only_later(device) {
                self.scan.readings.check_summaries(device.hours.0.start())?;
            }
        }
        Ok(())
    }

    /// Whether a device's rows could depend on readings that lie further out on one side than those read.
    /// Before the range, none of those is later than `unread`.
    fn lacks(&self, device: &Device<'_>, side: Side, unread: i64) -> bool {
        let Resample { grid, series, max_gap, .. } = self.stage;
        let (count, unreadable) = (grid.len() as i32, device.unreadable[side as usize].map(millis));
        let outside = || {
            device.pieces.iter().filter(move |it| {
                if side == Side::Before { it.interval < 0 } else { it.interval >= count }
            })
        };
        let is_nearest = |part: &&Part| {
            unreadable.is_none_or(|it| {
                if side == Side::Before { it < part.last.millis } else { part.first.millis < it }
            })
        };
        let is_wanted = |method: Method| match side {
            Side::Before => {
                !method.holds() || millis(unread).saturating_add(*max_gap) >= grid.start()
            }
            Side::After => method.looks_ahead(),
        };
        let is_settled = |at: usize| {
            outside()
                .filter_map(|it| it.parts[at].as_ref())
                .filter(is_nearest)
                .any(|it| series[at].method.is_settled_by(it))
        };
        let is_present = device.pieces.iter().any(|piece| (0..count).contains(&piece.interval));
        (!is_present && outside().next().is_none() && unreadable.is_none())
            || (0..series.len()).any(|at| is_wanted(series[at].method) && !is_settled(at))
    }

    /// Whether some series has a value in the range or after it, and none before.
    fn has_values_only_later(&self, device: &Device<'_>) -> bool {
        let first_value = |at: usize| device.pieces.iter().find(|piece| piece.parts[at].is_some());
        (0..self.stage.series.len()).filter_map(first_value).any(|piece| piece.interval >= 0)
    }

    fn finish(&self, mut cutter: Cutter<'a>, sink: &mut impl Sink) -> Result<usize> {
        let Self { scan, stage, .. } = *self;
        cutter.states.iter().try_for_each(|states| states.check())?;
        let (mut whole, mut columns) =
            (Dictionary::default(), vec![Vec::new(); stage.outputs.len()]);
        for (at, device) in cutter.devices.iter().enumerate() {
            let first_row = at * stage.grid.len();
            if !device.is_split {
                if stage.finish(&device.pieces, &cutter.states, first_row, &mut columns) {
                    whole.push(device.key);
                }
                continue;
            }
            let fields =
                device_document(&scan.readings.spec, key::values(device.key).unwrap_or_default());
            for same in device.pieces.chunk_by(|a: &Piece, b| a.interval == b.interval) {
                let interval =
                    usize::try_from(same[0].interval).ok().filter(|&it| it < stage.grid.len());
                let partials = interval.iter().flat_map(|it| {
                    cutter.states.iter().map(move |states| states.partial(first_row + it))
                });
                let mut partials = Vec::from_iter(partials);
                for piece in same {
                    let rank = cutter.row_ranker.of_reading(device.key, piece.time, 0).to_vec();
                    sink.add_unfinished(Row {
                        rank,
                        document: Stitch::piece_row(&fields, piece, std::mem::take(&mut partials)),
                    })?;
                }
            }
        }
        if !whole.is_empty() {
            let columns = columns.into_iter().map(Vector::of_scalars).collect();
            pass_on(scan, Table::resampled(&scan.context, stage, whole, columns), sink)?;
        }
        Ok(cutter.cost)
    }
}
