//! A `$group` that needs only each device's latest reading, or its earliest.
//!
//! The device index tells the first and last hour of each device. Periods are visited from the wanted
//! end, each for just the devices that may have readings there and have not yet had a match.

use sonde_engine::Blocks;
use sonde_model::{DeviceSet, Hour, KeyRange, TimeRange, Width, is_same, key};

use super::aggregator::{Aggregator, End};
use crate::accumulator::{Accumulator, Function};
use crate::error::Result;
use crate::scan::devices::{DeviceFilter, may_lack_a_field};
use crate::scan::layout::is_within_device;
use crate::scan::summaries::Candidate;
use crate::scan::summary_view::BlockSlice;
use crate::vector::Run;

/// A device that has had no match in the periods so far.
struct Pending<'a> {
    device: &'a [u8],
    first: Hour,
    last: Hour,
    is_found: bool,
}

impl Aggregator<'_, '_> {
    /// Returns false, having added nothing, if the group needs more of a device than its ends.
    pub fn try_endpoints(&mut self) -> Result<bool> {
        let Self { scan, group, .. } = *self;
        let end = |it: &Accumulator| match it.function {
            Function::Min if it.argument.is_field(scan.time_field()) => Some(End::Earliest),
            Function::Max if it.argument.is_field(scan.time_field()) => Some(End::Latest),
            _ if it.argument.computes() => None,
            _ => self.end(it),
        };
        let ends: Option<Vec<End>> = group.accumulators.iter().map(end).collect();
        let spec = &scan.readings.spec;
        let is_by_device =
            group.key.iter().all(|expr| expr.reads_only(&|path| is_within_device(path, spec)));
        let Some(ends) = ends.filter(|_| is_by_device) else { return Ok(false) };
        let index = scan.snapshot.device_index(scan.collection, &scan.devices)?;
        // A group's key may tell a null field from a missing one.
        let may_vary =
            |device| key::values(device).is_some_and(|values| may_lack_a_field(spec, &values));
        if spec.is_device_optional && index.iter().any(|(device, ..)| may_vary(device)) {
            return Ok(false);
        }
        let filter = DeviceFilter::new(scan.readings);
        for end in [End::Earliest, End::Latest] {
            // With no accumulators, any one reading of a device will do.
            if ends.contains(&end) || (ends.is_empty() && end == End::Latest) {
                let devices = index.iter().filter(|it| filter.admits(it.0));
                let pending =
                    |(device, first, last)| Pending { device, first, last, is_found: false };
                self.seek(end, devices.map(pending).collect())?;
            }
        }
        Ok(true)
    }

    /// `pending` is in order of device.
    fn seek(&mut self, end: End, mut pending: Vec<Pending<'_>>) -> Result<()> {
        let scan = self.scan;
        let total = pending.len();
        let mut periods = scan.stored_periods()?;
        if end == End::Latest {
            periods.reverse();
        }
        for period in periods {
            pending.retain(|it| {
                !it.is_found && end.pick(period.first() <= it.last, it.first <= period.last())
            });
            let here = || pending.iter().filter(|it| period.touches((it.first, it.last)));
            let range = |it: &Pending<'_>| KeyRange::with_prefix(it.device.into());
            let devices = match here().count() {
                _ if pending.is_empty() => break,
                0 => continue,
                count if count > total / 2 => &*scan.devices,
                _ => &DeviceSet::new(here().map(range).collect()),
            };
            // How near the end each device is known to have a match.
            let mut nearest = vec![None; pending.len()];
            for blocks in scan.blocks(vec![period], devices) {
                self.seek_in(blocks?, end, &pending, &mut nearest)?;
            }
            pending
                .iter_mut()
                .zip(nearest)
                .for_each(|(it, nearest)| it.is_found = nearest.is_some());
        }
        Ok(())
    }

    /// Adds the match nearest to `end` of each pending device in `blocks`, unless a nearer one is known.
    fn seek_in(
        &mut self,
        blocks: Blocks<'_>,
        end: End,
        pending: &[Pending<'_>],
        nearest: &mut [Option<i64>],
    ) -> Result<()> {
        let scan = self.scan;
        let positions = positions(&blocks, pending);
        let position = |slice: &BlockSlice| positions[slice.block as usize];
        let nearness = |time: TimeRange| Some(end.pick(-time.first, time.last));
        let may_be_nearest = |slice: &BlockSlice, nearest: &[Option<i64>]| {
            position(slice).is_some_and(|at| nearness(slice.time) >= nearest[at])
        };
        let mut slices = scan.slices(&blocks);
        slices.retain(|slice| may_be_nearest(slice, nearest));
        let (mut single_readings, mut reasons) = (Vec::new(), Vec::new());
        let mut left =
            scan.try_summaries(&blocks, slices, Width::Bucket, |entries, candidates| {
                for (_, slice) in candidates.iter().filter(|it| scan.all_match(&it.1)) {
                    position(slice)
                        .into_iter()
                        .for_each(|at| nearest[at] = nearest[at].max(nearness(slice.time)));
                }
                candidates.retain(|(_, slice)| may_be_nearest(slice, nearest));
                reasons.clear();
                self.add_candidates(entries, candidates, &mut reasons)?;
                // Where all match, only the reading at the end can count.
                for (_, slice) in
                    candidates.extract_if(.., |it: &mut Candidate| scan.all_match(&it.1))
                {
                    let time = end.of(slice.time);
                    single_readings
                        .push(BlockSlice { time: TimeRange { first: time, last: time }, ..slice });
                    reasons.drain(..).for_each(|reason| scan.stats.note_raw(reason));
                }
                Ok(())
            })?;
        reasons.into_iter().for_each(|reason| scan.stats.note_raw(reason));
        left.extend(single_readings);
        left.retain(|slice| may_be_nearest(slice, nearest));
        left.sort_unstable_by_key(|slice| (slice.block, slice.time.first));
        for table in scan.tables(blocks, left)? {
            let table = table?;
            self.add_rows(&table)?;
            let times = table.times()?;
            for (code, rows) in Run::ranges(&table.runs) {
                let at = pending.partition_point(|it| it.device < table.devices.get(code as u32));
                let time = TimeRange { first: times[rows.start], last: times[rows.end - 1] };
                nearest[at] = nearest[at].max(nearness(time));
            }
        }
        Ok(())
    }
}

/// For each block, where its device is in `pending`.
fn positions(blocks: &Blocks<'_>, pending: &[Pending<'_>]) -> Vec<Option<usize>> {
    let mut next = 0;
    let mut find = |device: &[u8]| {
        if !is_same(pending.get(next)?.device, device) {
            next += pending[next..].partition_point(|it| it.device < device);
            pending.get(next).filter(|it| it.device == device)?;
        }
        next += 1;
        Some(next - 1)
    };
    (0..blocks.len()).map(|block| find(blocks.device(block))).collect()
}
