//! Counts one hour of a collection, for each of some ranges of its shard key.

use std::collections::BTreeMap;

use sonde_model::{
    CollectionId, DeviceSet, Hour, KeyRange, Projection, Region, ShardKey, TimeRange,
};

use super::count_heads;
use crate::directory::{RangeTombstone, Run};
use crate::error::Result;
use crate::read::Snapshot;
use crate::segment::{self, BlockIndex};

/// One range's part of one run.
#[derive(Clone, Copy)]
pub(super) struct Size {
    readings: u32,
    bytes: u32,
}

pub(super) struct RunStats {
    id: u64,
    readings: u64,
    bytes: u64,
    pub overwrites: u64,
    /// The devices that tombstones hid when it was counted.
    deleted: DeviceSet,
    /// Each range's part, where it has been counted. Empty if one range has all of the run.
    pub sizes: Vec<Option<Size>>,
}

impl RunStats {
    /// A range's readings and bytes.
    pub fn size(&self, range: usize) -> (u64, u64) {
        let part = self.sizes.get(range).copied().flatten();
        part.map_or((self.readings, self.bytes), |it| (it.readings.into(), it.bytes.into()))
    }
}

/// What a scan of an hour found.
pub(super) struct Merged {
    /// Each range's distinct readings.
    pub readings: Vec<u64>,
    pub overwrites: u64,
}

pub(super) struct HourCounter<'a> {
    pub snapshot: Snapshot<'a>,
    pub collection: CollectionId,
    pub key: ShardKey,
    /// Sorted and disjoint. The snapshot has nothing outside them.
    pub ranges: &'a [KeyRange],
    pub tombstones: Vec<RangeTombstone>,
    /// How many more segments may be encoded again, to weigh the ranges that share them.
    pub trial_encodings: u32,
}

impl HourCounter<'_> {
    /// The position of the range that holds a device's hour.
    fn range_of(&self, device: &[u8], hour: Hour) -> usize {
        if self.ranges.len() == 1 {
            return 0;
        }
        let point = self.key.point(device, hour);
        self.ranges.partition_point(|range| range.max <= point).min(self.ranges.len() - 1)
    }

    /// Each range's readings in the heads, with any duplicates.
    pub fn count_buffered(&self, hour: Hour) -> Vec<u64> {
        let mut readings = vec![0; self.ranges.len()];
        count_heads(&self.snapshot, self.collection, hour, |device, count| {
            readings[self.range_of(device, hour)] += u64::from(count);
        });
        readings
    }

    pub fn count_distinct(&self, hour: Hour) -> Result<Merged> {
        let mut readings = vec![0; self.ranges.len()];
        let all = DeviceSet::all();
        let mut scan =
            self.snapshot.scan(self.collection, hour, &all, TimeRange::ALL, &Projection::NONE)?;
        while let Some(blocks) = scan.next().transpose()? {
            for at in 0..blocks.len() {
                readings[self.range_of(blocks.device(at), hour)] += u64::from(blocks.readings(at));
            }
        }
        Ok(Merged { readings, overwrites: scan.overwrites })
    }

    /// Counts a run, reusing what an `earlier` count of its hour knows of it.
    pub fn count_run(&mut self, run: &Run, earlier: &[RunStats]) -> Result<RunStats> {
        let undeleted = self.snapshot.undeleted(DeviceSet::all(), run, &self.tombstones);
        let visible = undeleted.intersection(&self.snapshot.region_devices(run.key.hour));
        let deleted = DeviceSet::all().without(&undeleted);
        let (id, readings) = (run.key.number, run.readings());
        let mut sizes = Vec::new();
        if self.ranges.len() > 1 || !visible.is_all() {
            let is_same =
                |it: &&RunStats| (it.id, it.readings, &it.deleted) == (id, readings, &deleted);
            sizes.extend(earlier.iter().filter(is_same).flat_map(|it| &it.sizes));
            sizes.resize(self.ranges.len(), None);
        }
        if sizes.iter().any(Option::is_none) {
            self.fill_sizes(run, &visible, &mut sizes)?;
        }
        Ok(RunStats {
            id,
            readings,
            bytes: run.bytes(),
            overwrites: run.overwrites,
            deleted,
            sizes,
        })
    }

    /// Counts the ranges whose size is not known yet.
    fn fill_sizes(
        &mut self,
        run: &Run,
        visible: &DeviceSet,
        sizes: &mut [Option<Size>],
    ) -> Result<()> {
        let unknown = self.ranges.iter().zip(&*sizes).filter(|(_, size)| size.is_none());
        let unknown = Region::new(self.key, unknown.map(|(range, _)| range.clone()).collect());
        let wanted = visible.intersection(&unknown.devices(run.key.hour));
        let mut found = vec![(0, 0.0); sizes.len()];
        for at in (0..run.segments.len()).filter(|&at| run.may_have(at, &wanted)) {
            self.apportion(run, at, visible, &mut found)?;
        }
        for (size, (readings, bytes)) in sizes.iter_mut().zip(found) {
            size.get_or_insert(Size { readings, bytes: bytes.round() as u32 });
        }
        Ok(())
    }

    /// Adds a segment's readings and bytes to its ranges. Some devices' readings are far wider than
    /// others', so each range gets the share that it takes when encoded alone. Once the trial
    /// encodings are used up, shares go by the number of readings.
    fn apportion(
        &mut self,
        run: &Run,
        at: usize,
        visible: &DeviceSet,
        found: &mut [(u32, f64)],
    ) -> Result<()> {
        let segment = run.open_segment(&self.snapshot.view, at)?;
        // The blocks and readings of each range. Those that are not visible are under `None`.
        let mut parts = BTreeMap::<Option<usize>, (Vec<u32>, u32)>::new();
        for (block, (device, count)) in (0..).zip(segment.index.blocks()) {
            let range = visible.contains(device).then(|| self.range_of(device, run.key.hour));
            let (blocks, readings) = parts.entry(range).or_default();
            blocks.push(block);
            *readings += count;
        }
        let encodes = parts.len() > 1 && !run.is_expired && self.trial_encodings > 0;
        self.trial_encodings -= u32::from(encodes);
        let weigh = |(blocks, readings): &(Vec<u32>, u32)| {
            if !encodes {
                return Ok(*readings as usize);
            }
            let batch = segment.extract(blocks)?;
            Ok(segment::size(&segment::encode(&batch, &BlockIndex::of(&batch)).0))
        };
        let weights: Vec<usize> = parts.values().map(weigh).collect::<Result<_>>()?;
        let scale = run.segments[at].bytes as f64 / weights.iter().sum::<usize>() as f64;
        for ((range, (_, readings)), weight) in parts.into_iter().zip(weights) {
            if let Some(sums) = range.map(|range| &mut found[range]) {
                *sums = (sums.0.saturating_add(readings), sums.1 + weight as f64 * scale);
            }
        }
        Ok(())
    }
}
