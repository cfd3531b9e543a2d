//! What has been written since the last flush.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use sonde_model::{
    Batch, BatchBuilder, CollectionId, DeviceSet, Expiry, HOUR_NANOS, Hour, OnConflict, Projection,
    Region, Settled,
};

use crate::documents::Overlay;
use crate::pieces::Pieces;
use crate::roster::Roster;
use crate::segment::Remnant;

/// A clone is a snapshot: later writes do not show in it.
#[derive(Clone, Default)]
pub(crate) struct Head {
    /// Counts the heads of this replica since it opened.
    pub generation: u64,
    pub readings: BTreeMap<CollectionId, Arrivals>,
    pub documents: BTreeMap<CollectionId, Overlay>,
    /// Collections whose stored data goes with this head's flush.
    pub dropped: Vec<CollectionId>,
    /// Regions that are gone from everything older than this head.
    pub erased: BTreeMap<CollectionId, Region>,
    /// Summaries of expired readings, which have come with a chunk.
    pub remnants: BTreeMap<(CollectionId, Hour), Vec<Arc<Remnant>>>,
    /// Watermarks that take effect once this head is flushed.
    pub expiries: BTreeMap<CollectionId, Expiry>,
    pub is_urgent: bool,
}

impl Head {
    pub fn add_remnants(&mut self, collection: CollectionId, remnants: Vec<Remnant>) {
        for remnant in remnants {
            self.remnants.entry((collection, remnant.hour())).or_default().push(Arc::new(remnant));
        }
    }

    pub fn bytes(&self) -> usize {
        let readings: usize = self.readings.values().map(|arrivals| arrivals.bytes).sum();
        let remnants: usize = self.remnants.values().flatten().map(|it| it.bytes()).sum();
        readings + remnants + self.documents.values().map(Overlay::bytes).sum::<usize>()
    }

    pub fn rows(&self) -> usize {
        self.readings.values().map(|arrivals| arrivals.len).sum()
    }
}

/// A collection's readings in arrival order. They are only ever appended, so a clone shares them
/// and merely remembers how many there were.
#[derive(Clone)]
pub(crate) struct Arrivals {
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

impl Arrivals {
    pub fn new(rule: OnConflict) -> Self {
        Self { rule, shared: Arc::default(), len: 0, bytes: 0, inherited_bytes: 0 }
    }

    /// Only the newest clone may be appended to.
    pub fn append(&mut self, batch: &Batch) {
        let mut rows = self.shared.write();
        let (grown, old_hours) = (rows.builder.append(batch), rows.by_hour.len());
        let (mut start, mut rest) = (self.len as u32, &batch.time[..]);
        while let Some(hour) = rest.first().map(|&time| Hour::of(time)) {
            let within = hour.start()..hour.start().saturating_add(HOUR_NANOS);
            let count = rest.iter().take_while(|time| within.contains(time)).count().max(1);
            rows.by_hour.entry(hour).or_default().extend(start..start + count as u32);
            (start, rest) = (start + count as u32, &rest[count..]);
        }
        self.len += batch.len();
        // Each row is listed under its hour, and once more while it is being sorted.
        self.bytes += grown + 8 * batch.len() + 64 * (rows.by_hour.len() - old_hours);
    }

    /// Its memory for a later head, unless a reader still has it.
    pub fn recycled(self) -> Option<Self> {
        let inherited_bytes = self.held_bytes();
        let builder = Arc::into_inner(self.shared)?.into_inner().builder.recycled();
        let shared = Arc::new(RwLock::new(Rows { builder, ..Rows::default() }));
        Some(Self { shared, inherited_bytes, ..Self::new(self.rule) })
    }

    /// All the memory that it holds.
    pub fn held_bytes(&self) -> usize {
        self.bytes.max(self.inherited_bytes)
    }

    /// The part of that which it has yet to fill.
    pub fn spare_bytes(&self) -> usize {
        self.held_bytes() - self.bytes
    }

    /// The hours from `first` to `last` that have readings, and how many each has.
    pub fn hours(&self, first: Hour, last: Hour) -> Vec<(Hour, usize)> {
        let rows = self.shared.read();
        let counts =
            rows.by_hour.range(first..=last).map(|(&h, rows)| (h, self.visible(rows).len()));
        counts.filter(|&(_, count)| count > 0).collect()
    }

    /// Adds the hours of `devices` to a roster, in no order.
    pub fn enrol(&self, devices: &DeviceSet, roster: &mut Roster) {
        let rows = self.shared.read();
        let batch = rows.builder.batch();
        let mut hours = vec![None; batch.devices.len()];
        for (&hour, rows) in &rows.by_hour {
            for &row in self.visible(rows) {
                hours[batch.device[row as usize] as usize].get_or_insert((hour, hour)).1 = hour;
            }
        }
        for (device, hours) in batch.devices.iter().zip(hours) {
            if let Some((first, last)) = hours.filter(|_| devices.contains(device)) {
                roster.push((device, first, last));
            }
        }
    }

    fn visible<'r>(&self, rows: &'r [u32]) -> &'r [u32] {
        &rows[..rows.partition_point(|&row| (row as usize) < self.len)]
    }

    /// Gives each of `devices` that has readings in an hour, and how many.
    pub fn visit_devices(
        &self,
        hour: Hour,
        devices: &DeviceSet,
        mut visit: impl FnMut(&[u8], u32),
    ) {
        let rows = self.shared.read();
        let Some(in_hour) = rows.by_hour.get(&hour).map(|all| self.visible(all)) else { return };
        let batch = rows.builder.batch();
        let of_rows = in_hour.iter().map(|&row| batch.device[row as usize]);
        let mut give = |device, count| {
            Some(batch.devices.get(device))
                .filter(|key| devices.contains(key))
                .map(|key| visit(key, count))
        };
        // A table over all devices is faster, unless the rows are far fewer than they are.
        if in_hour.len() < batch.devices.len() / 16 {
            return of_rows.filter_map(|device| give(device, 1)).for_each(drop);
        }
        let mut counts = vec![0; batch.devices.len()];
        of_rows.for_each(|device| counts[device as usize] += 1);
        for (device, count) in (0..).zip(counts).filter(|(_, count)| *count > 0) {
            give(device, count);
        }
    }

    /// An hour's readings of the devices that are in all `sets`, as the segments that a flush would
    /// make of them.
    pub fn run(&self, hour: Hour, sets: &[&DeviceSet], projection: &Projection) -> HeadRun<'_> {
        let rows = self.shared.read();
        let batch = rows.builder.batch();
        let in_hour = self.visible(rows.by_hour.get(&hour).map_or(&[], Vec::as_slice));
        let selected: Vec<u32>;
        let wanted = if sets.iter().all(|set| set.is_all()) {
            in_hour
        } else if in_hour.len() < batch.devices.len() / 16 {
            let is_wanted =
                |row: &u32| sets.iter().all(|set| set.contains(batch.identity(*row as usize).0));
            selected = in_hour.iter().copied().filter(is_wanted).collect();
            &selected
        } else {
            let mut known = vec![None; batch.devices.len()];
            // A dashboard names a few devices of many. Looking those up rules out all the others.
            let mut short = sets.iter().filter(|set| set.ranges().len() < known.len() / 16);
            if let Some(listed) = short.find_map(|set| set.listed(batch.devices.get(0))) {
                known.fill(Some(false));
                for device in listed.filter_map(|key| rows.builder.find_device(key)) {
                    known[device as usize] = None;
                }
            }
            let is_wanted = |row: &u32| {
                let device = batch.device[*row as usize];
                *known[device as usize].get_or_insert_with(|| {
                    sets.iter().all(|set| set.contains(batch.devices.get(device)))
                })
            };
            selected = in_hour.iter().copied().filter(is_wanted).collect();
            &selected
        };
        let pieces =
            Pieces::new(batch, wanted, self.bytes.saturating_sub(8 * self.len) / self.len.max(1));
        HeadRun {
            arrivals: self,
            pieces,
            projection: projection.clone(),
            is_wide: false,
            rows_examined: in_hour.len(),
        }
    }
}

/// Holds the head's lock for one segment at a time, so that writes go on beside it.
pub(crate) struct HeadRun<'a> {
    arrivals: &'a Arrivals,
    pieces: Pieces,
    projection: Projection,
    /// Whether the last segment that it gave had every column.
    is_wide: bool,
    pub rows_examined: usize,
}

impl HeadRun<'_> {
    pub fn rule(&self) -> OnConflict {
        self.arrivals.rule
    }

    /// The last segment that it gave, with every column. `None` if that had them all.
    pub fn widened(&mut self) -> Option<Batch> {
        (!std::mem::replace(&mut self.is_wide, true))
            .then(|| self.last_segment(&Projection::All).settle(self.rule()).batch)
    }

    fn last_segment(&self, projection: &Projection) -> Batch {
        self.arrivals.shared.read().builder.batch().take(self.pieces.last_rows(), projection)
    }
}

impl Iterator for HeadRun<'_> {
    type Item = Settled;

    fn next(&mut self) -> Option<Settled> {
        self.pieces.next_rows()?;
        let mut batch = self.last_segment(&self.projection);
        self.is_wide = self.projection == Projection::All;
        // Only all of their values and marks tell what becomes of readings that tie.
        if !self.is_wide && batch.has_ties() {
            (batch, self.is_wide) = (self.last_segment(&Projection::All), true);
        }
        Some(batch.settle(self.rule()))
    }
}
