//! A collection's readings in the head. They stay in arrival order, and are sorted when read.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use sonde_model::{
    Batch, BatchBuilder, Deduplicated, DeviceSet, HOUR_NANOS, Hour, OnConflict, Period, Projection,
    TimeRange, Width,
};

use crate::directory::{DeviceIndex, Visibility};
use crate::segment::{FULL_BLOCK_ROWS, SegmentSplitter};

/// A table with a slot for each device pays unless there are this many devices for each row.
const DEVICES_PER_ROW: usize = 16;

/// Readings in fewer of a day's hours or a span's days than this are probably live ones, of a period
/// that is not over. Compaction widens those when it is.
const MIN_PARTS: usize = 4;

/// Rows are only ever appended, so a clone shares them and remembers how many there were.
#[derive(Clone, Default)]
pub(crate) struct ReadingBuffer {
    pub rule: OnConflict,
    shared: Arc<RwLock<Rows>>,
    pub len: usize,
    pub bytes: usize,
    /// The memory that it took over from an earlier head.
    inherited_bytes: usize,
}

#[derive(Default)]
struct Rows {
    builder: BatchBuilder,
    by_hour: BTreeMap<Hour, Vec<u32>>,
}

impl Rows {
    /// The rows of an hour that are among the first `len`.
    fn in_hour(&self, hour: Hour, len: usize) -> &[u32] {
        let rows = self.by_hour.get(&hour).map_or(&[][..], Vec::as_slice);
        &rows[..rows.partition_point(|&row| (row as usize) < len)]
    }

    /// Those of `rows` whose device is in all `sets`.
    fn filter(&self, rows: &[u32], sets: &[&DeviceSet]) -> Vec<u32> {
        let batch = self.builder.batch();
        let device_of = |row: &u32| batch.device[*row as usize];
        let is_wanted = |device| sets.iter().all(|set| set.contains(batch.devices.get(device)));
        if rows.len() < batch.devices.len() / DEVICES_PER_ROW {
            return rows.iter().copied().filter(|row| is_wanted(device_of(row))).collect();
        }
        let mut known = vec![None; batch.devices.len()];
        // A dashboard names a few devices of many. Looking those up rules out all the others.
        let mut short =
            sets.iter().filter(|set| set.ranges().len() < known.len() / DEVICES_PER_ROW);
        if let Some(named) = short.find_map(|set| set.single_devices(batch.devices.get(0))) {
            known.fill(Some(false));
            for device in named.filter_map(|key| self.builder.find_device(key)) {
                known[device as usize] = None;
            }
        }
        let is_kept = |row: &u32| {
            let device = device_of(row);
            *known[device as usize].get_or_insert_with(|| is_wanted(device))
        };
        rows.iter().copied().filter(is_kept).collect()
    }
}

impl ReadingBuffer {
    pub fn new(rule: OnConflict) -> Self {
        Self { rule, ..Self::default() }
    }

    /// Only the newest clone may be appended to.
    pub fn append(&mut self, batch: &Batch) {
        let mut rows = self.shared.write();
        let old_hours = rows.by_hour.len();
        let grown = rows.builder.append(batch);
        let mut rest = &batch.time[..];
        while let Some(hour) = rest.first().map(|&time| Hour::of(time)) {
            let within = hour.start()..hour.start().saturating_add(HOUR_NANOS);
            let count = rest.iter().take_while(|time| within.contains(time)).count().max(1);
            rows.by_hour
                .entry(hour)
                .or_default()
                .extend(self.len as u32..(self.len + count) as u32);
            self.len += count;
            rest = &rest[count..];
        }
        // Each row is listed under its hour, and once more while it is being sorted.
        self.bytes += grown + 8 * batch.len() + 64 * (rows.by_hour.len() - old_hours);
    }

    /// An empty buffer with this one's memory, unless a reader still shares that.
    pub fn recycled(self) -> Option<Self> {
        let inherited_bytes = self.held_bytes();
        let builder = Arc::into_inner(self.shared)?.into_inner().builder.recycled();
        let shared = Arc::new(RwLock::new(Rows { builder, ..Rows::default() }));
        Some(Self { shared, inherited_bytes, ..Self::new(self.rule) })
    }

    /// Its memory, with the part that it has yet to fill.
    pub fn held_bytes(&self) -> usize {
        self.bytes.max(self.inherited_bytes)
    }

    /// The hours from `first` to `last` that have readings, ascending.
    pub fn hours(&self, (first, last): (Hour, Hour)) -> Vec<Hour> {
        let rows = self.shared.read();
        let hours = rows.by_hour.range(first..=last);
        hours.filter(|(_, rows)| (rows[0] as usize) < self.len).map(|(&hour, _)| hour).collect()
    }

    /// The periods in which to store or scan those hours, ascending. Sparse readings of many hours,
    /// as from an import of history, get wide ones.
    pub fn periods(&self, (first, last): (Hour, Hour)) -> Vec<Period> {
        let rows = self.shared.read();
        let count = |&hour: &Hour| (hour, rows.in_hour(hour, self.len).len());
        let counts = rows.by_hour.range(first..=last).map(|(hour, _)| count(hour));
        let counts = Vec::from_iter(counts.filter(|it| it.1 > 0));
        let mut periods = Vec::new();
        add_periods(&counts, Width::Span, rows.builder.batch().devices.len(), &mut periods);
        periods
    }

    /// Appends to `index` the first and last hour of each of `devices` that has readings.
    pub fn index_devices(&self, devices: &DeviceSet, index: &mut DeviceIndex) {
        let rows = self.shared.read();
        let batch = rows.builder.batch();
        let mut hours = vec![None; batch.devices.len()];
        for &hour in rows.by_hour.keys() {
            for &row in rows.in_hour(hour, self.len) {
                hours[batch.device[row as usize] as usize].get_or_insert((hour, hour)).1 = hour;
            }
        }
        for (device, hours) in batch.devices.iter().zip(hours) {
            if let Some((first, last)) = hours.filter(|_| devices.contains(device)) {
                index.push((device, first, last));
            }
        }
    }

    /// Calls `visit` with devices and counts that add up to each device's readings in an hour.
    pub fn count_by_device(&self, hour: Hour, mut visit: impl FnMut(&[u8], u32)) {
        let rows = self.shared.read();
        let batch = rows.builder.batch();
        let devices = rows.in_hour(hour, self.len).iter().map(|&row| batch.device[row as usize]);
        if devices.len() <= batch.devices.len() / DEVICES_PER_ROW {
            return devices.for_each(|device| visit(batch.devices.get(device), 1));
        }
        let mut counts = vec![0; batch.devices.len()];
        devices.for_each(|device| counts[device as usize] += 1);
        for (device, count) in (0..).zip(counts).filter(|(_, count)| *count > 0) {
            visit(batch.devices.get(device), count);
        }
    }

    /// The visible readings of `devices` in the hours that `time` touches, as the segments that a
    /// flush would make of them.
    pub fn run(
        &self,
        visible: &Visibility,
        devices: &DeviceSet,
        time: TimeRange,
        projection: &Projection,
    ) -> HeadRun<'_> {
        let rows = self.shared.read();
        let (mut wanted, mut rows_examined) = (Vec::new(), 0);
        for (range, shown) in visible.during(time) {
            let (first, last) = range.intersection(time).hours();
            let hours = rows.by_hour.range(first..=last).map(|it| rows.in_hour(*it.0, self.len));
            let mut all = Vec::from_iter(hours).concat();
            rows_examined += all.len();
            if !(devices.is_all() && shown.is_all() || all.is_empty()) {
                all = rows.filter(&all, &[devices, shown]);
            }
            match wanted.is_empty() {
                true => wanted = all,
                false => wanted.extend(all),
            }
        }
        let row_bytes = self.bytes.saturating_sub(8 * self.len) / self.len.max(1);
        HeadRun {
            buffer: self,
            splitter: SegmentSplitter::new(rows.builder.batch(), &wanted, row_bytes),
            projection: projection.clone(),
            has_all_columns: false,
            rows_examined,
        }
    }

    /// All that it has of a period.
    pub fn whole_run(&self, period: Period) -> HeadRun<'_> {
        let visible = Visibility::new(period.hours(), None, std::iter::empty());
        self.run(&visible, &DeviceSet::all(), period.time(), &Projection::All)
    }
}

/// Adds periods of at most `width` for some ascending hours, each with its number of rows.
fn add_periods(hours: &[(Hour, usize)], width: Width, devices: usize, periods: &mut Vec<Period>) {
    let divide = |hours, width| {
        let of = move |it: &(Hour, usize)| Period::containing(it.0, width);
        <[_]>::chunk_by(hours, move |a, b| of(a) == of(b))
    };
    for same in divide(hours, width) {
        let period = Period::containing(same[0].0, width);
        let parts = divide(same, period.part_width()).count();
        let rows: usize = same.iter().map(|it| it.1).sum();
        match width == Width::Hour || parts >= MIN_PARTS && rows < FULL_BLOCK_ROWS * devices * parts
        {
            true => periods.push(period),
            false => add_periods(same, period.part_width(), devices, periods),
        }
    }
}

/// Yields a period of the head as sorted batches. It holds the buffer's lock for one batch at a
/// time, so that writes go on beside it.
pub(crate) struct HeadRun<'a> {
    pub buffer: &'a ReadingBuffer,
    splitter: SegmentSplitter,
    projection: Projection,
    /// Whether the last batch that it yielded had every column.
    has_all_columns: bool,
    pub rows_examined: usize,
}

impl HeadRun<'_> {
    /// The last batch again, with every column. `None` if that had them all.
    pub fn reread_all_columns(&mut self) -> Option<Deduplicated> {
        let had_all = std::mem::replace(&mut self.has_all_columns, true);
        (!had_all).then(|| self.current(&Projection::All).deduplicate(self.buffer.rule))
    }

    fn current(&self, projection: &Projection) -> Batch {
        self.buffer.shared.read().builder.batch().take(self.splitter.current(), projection)
    }
}

impl Iterator for HeadRun<'_> {
    type Item = Deduplicated;

    fn next(&mut self) -> Option<Deduplicated> {
        self.splitter.advance()?;
        let batch = self.current(&self.projection);
        self.has_all_columns = self.projection == Projection::All;
        // Deduplicating readings that share a device and time takes all their values and marks.
        if !self.has_all_columns && batch.has_ties() {
            return self.reread_all_columns();
        }
        Some(batch.deduplicate(self.buffer.rule))
    }
}
