//! Counts one period of a collection, for each of some ranges of its shard key.

use std::collections::BTreeMap;

use sonde_model::{
    CollectionId, DeviceSet, Hour, KeyRange, Period, Projection, Region, ShardKey, TimeRange,
};

use super::count_heads;
use crate::directory::{RangeTombstone, Run, Visibility};
use crate::error::Result;
use crate::read::Snapshot;
use crate::segment::{self, BlockIndex, Segment};

/// One range's part of one run.
#[derive(Clone, Copy)]
pub(super) struct Size {
    readings: u64,
    bytes: u64,
}

pub(super) struct RunStats {
    id: (Period, u64),
    readings: u64,
    bytes: u64,
    pub overwrites: u64,
    /// What tombstones and expiry left of it when it was counted.
    undeleted: Visibility,
    /// Each range's part, where it has been counted. Empty if one range has all of the run.
    pub sizes: Vec<Option<Size>>,
}

impl RunStats {
    /// A range's readings and bytes.
    pub fn size(&self, range: usize) -> (u64, u64) {
        let part = self.sizes.get(range).copied().flatten();
        part.map_or((self.readings, self.bytes), |it| (it.readings, it.bytes))
    }
}

/// What a scan of a period found.
pub(super) struct Merged {
    /// Each range's distinct readings.
    pub readings: Vec<u64>,
    pub overwrites: u64,
}

/// What is to be counted.
#[derive(Clone, Copy)]
pub(crate) struct StatsRequest<'a> {
    pub collection: CollectionId,
    pub key: ShardKey,
    /// Sorted and disjoint.
    pub ranges: &'a [KeyRange],
    /// Expiry has deleted the hours before this one, though a wide run may still hold some.
    pub first_kept: Hour,
}

impl StatsRequest<'_> {
    /// The position of the range that holds a device's hour, given that one does.
    fn range_of(&self, device: &[u8], hour: Hour) -> usize {
        if self.ranges.len() == 1 {
            return 0;
        }
        let point = self.key.point(device, hour);
        self.ranges.partition_point(|range| range.max <= point).min(self.ranges.len() - 1)
    }

    /// Calls `add` with ranges and counts that add up to a block's readings. Those that are not
    /// visible have no range.
    fn divide(
        &self,
        segment: &Segment,
        block: u32,
        visible: &Visibility,
        mut add: impl FnMut(Option<usize>, u32),
    ) -> Result<()> {
        let (device, time) = (segment.index.devices.get(block), segment.index.time(block as usize));
        let readings = segment.index.extents.get(block as usize).len() as u32;
        let (first, last) = time.hours();
        let range = self.range_of(device, first);
        // Under every key but this one, a device's points follow its hours in order.
        let is_scattered = self.key == ShardKey::HashedTime && self.ranges.len() > 1;
        let has_one_range =
            first == last || (!is_scattered && range == self.range_of(device, last));
        if !visible.touches((device, device), time) {
            add(None, readings);
        } else if has_one_range && visible.covers((device, device), time) {
            add(Some(range), readings);
        } else {
            for (hour, count) in segment.hours_of(block)? {
                add(
                    visible.contains(device, hour.start()).then(|| self.range_of(device, hour)),
                    count,
                );
            }
        }
        Ok(())
    }

    /// The hours of a period that count.
    fn kept(&self, period: Period) -> (Hour, Hour) {
        (period.first().max(self.first_kept), period.last())
    }
}

pub(super) struct PeriodCounter<'a> {
    /// It has nothing outside the counted ranges.
    pub snapshot: Snapshot<'a>,
    pub counted: StatsRequest<'a>,
    pub tombstones: Vec<RangeTombstone>,
    /// How many more segments may be encoded again, to weigh the ranges that share them.
    pub trial_encodings: u32,
}

impl PeriodCounter<'_> {
    /// Adds each range's readings of an hour in the heads, with any duplicates.
    pub fn count_buffered(&self, hour: Hour, readings: &mut [u64]) {
        count_heads(&self.snapshot, self.counted.collection, hour, |device, count| {
            readings[self.counted.range_of(device, hour)] += u64::from(count);
        });
    }

    pub fn count_distinct(&self, period: Period) -> Result<Merged> {
        let StatsRequest { collection, ranges, .. } = self.counted;
        let mut readings = vec![0; ranges.len()];
        let kept = Visibility::new(self.counted.kept(period), None, std::iter::empty());
        let all = DeviceSet::all();
        let mut scan =
            self.snapshot.scan(collection, period, &all, TimeRange::ALL, &Projection::NONE)?;
        while let Some(blocks) = scan.next().transpose()? {
            for &block in &blocks.selected {
                self.counted.divide(&blocks.segment, block, &kept, |range, count| {
                    range.into_iter().for_each(|range| readings[range] += u64::from(count));
                })?;
            }
        }
        Ok(Merged { readings, overwrites: scan.overwrites })
    }

    /// Counts what a run has of a period, reusing what an `earlier` count knows of it.
    pub fn count_run(
        &mut self,
        run: &Run,
        period: Period,
        earlier: &[RunStats],
    ) -> Result<RunStats> {
        let hours =
            self.counted.kept(if period.contains(run.period) { run.period } else { period });
        let visibility =
            |within| Visibility::new(hours, within, self.snapshot.hidden_in(run, &self.tombstones));
        let (undeleted, visible) = (visibility(None), visibility(self.snapshot.region.as_ref()));
        let (id, readings) = ((run.period, run.key.number), run.readings());
        let is_whole = |at: usize| visible.covers(run.devices(at), run.segments[at].time);
        let mut sizes = Vec::new();
        if self.counted.ranges.len() > 1 || !(0..run.segments.len()).all(is_whole) {
            let is_same =
                |it: &&RunStats| (it.id, it.readings, &it.undeleted) == (id, readings, &undeleted);
            sizes.extend(earlier.iter().find(is_same).into_iter().flat_map(|it| &it.sizes));
            sizes.resize(self.counted.ranges.len(), None);
        }
        if sizes.iter().any(Option::is_none) {
            self.fill_sizes(run, hours, &visible, &mut sizes)?;
        }
        // A run that is counted in several periods gives its overwrites to the first.
        let overwrites = if run.period.first() >= period.first() { run.overwrites } else { 0 };
        Ok(RunStats { id, readings, bytes: run.bytes(), overwrites, undeleted, sizes })
    }

    /// Counts the ranges whose size is not known yet.
    fn fill_sizes(
        &mut self,
        run: &Run,
        hours: (Hour, Hour),
        visible: &Visibility,
        sizes: &mut [Option<Size>],
    ) -> Result<()> {
        let unknown = self.counted.ranges.iter().zip(&*sizes).filter(|(_, size)| size.is_none());
        let unknown = Region::new(self.counted.key, unknown.map(|it| it.0.clone()).collect());
        let wanted = Visibility::new(hours, Some(&unknown), std::iter::empty());
        let mut found = vec![(0, 0.0); sizes.len()];
        for (at, segment) in run.segments.iter().enumerate() {
            if wanted.touches(run.devices(at), segment.time) {
                self.apportion(run, at, visible, &mut found)?;
            }
        }
        for (size, (readings, bytes)) in sizes.iter_mut().zip(found) {
            size.get_or_insert(Size { readings, bytes: bytes.ceil() as u64 });
        }
        Ok(())
    }

    /// Adds a segment's readings and bytes to its ranges. Some devices' readings are far wider than
    /// others', so each range gets the share that it takes when encoded alone. Where ranges share a
    /// block, or the trial encodings are used up, shares go by the number of readings.
    fn apportion(
        &mut self,
        run: &Run,
        at: usize,
        visible: &Visibility,
        found: &mut [(u64, f64)],
    ) -> Result<()> {
        let segment = run.open_segment(&self.snapshot.view, at)?;
        // The blocks and readings of each range. Those that are not visible are under `None`.
        let mut parts = BTreeMap::<Option<usize>, (Vec<u32>, u32)>::new();
        for block in segment.index.extents.all_blocks() {
            self.counted.divide(&segment, block, visible, |range, count| {
                let (blocks, readings) = parts.entry(range).or_default();
                if blocks.last() != Some(&block) {
                    blocks.push(block);
                }
                *readings += count;
            })?;
        }
        let shares_a_block =
            parts.values().map(|it| it.0.len()).sum::<usize>() > segment.index.len();
        let encodes =
            parts.len() > 1 && !shares_a_block && !run.is_expired && self.trial_encodings > 0;
        self.trial_encodings -= u32::from(encodes);
        let weigh = |(blocks, readings): &(Vec<u32>, u32)| {
            if !encodes {
                return Ok(*readings as usize);
            }
            let batch = segment.extract(blocks)?;
            Ok(segment::size(&segment::encode(&batch, &BlockIndex::of(&batch)).values))
        };
        let weights: Vec<usize> = parts.values().map(weigh).collect::<Result<_>>()?;
        let scale = run.segments[at].bytes as f64 / weights.iter().sum::<usize>() as f64;
        for ((range, (_, readings)), weight) in parts.into_iter().zip(weights) {
            if let Some(sums) = range.map(|range| &mut found[range]) {
                *sums = (sums.0 + u64::from(readings), sums.1 + weight as f64 * scale);
            }
        }
        Ok(())
    }
}
