//! A `$group` that needs only each device's latest reading, or its earliest.
//!
//! The device index tells the first and last hour of each device. Hours are visited from the wanted
//! end, each for just the devices that may have readings there and have not yet had a match.

use sonde_engine::Blocks;
use sonde_model::{DeviceSet, Hour, KeyRange, ReadingsSpec, Span, TimeRange, is_same, key};

use super::aggregator::{Aggregator, End};
use crate::accumulator::{Accumulator, Function};
use crate::error::Result;
use crate::filter::{Filter, Predicate};
use crate::scan::summary_view::{BlockSlice, SummaryView};

/// A device that has had no match in the hours so far.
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
        let is_by_device = group.key.iter().all(|expr| scan.keys.reads_only_device(expr));
        let Some(ends) = ends.filter(|_| is_by_device) else { return Ok(false) };
        let spec = &scan.readings.spec;
        let index = scan.snapshot.device_index(scan.collection, &scan.readings.devices)?;
        if index.iter().any(|(device, ..)| may_lack_a_field(spec, device)) {
            return Ok(false);
        }
        for end in [End::Earliest, End::Latest] {
            // With no accumulators, any one reading of a device will do.
            if ends.contains(&end) || (ends.is_empty() && end == End::Latest) {
                let devices = index.iter().filter(|it| !excludes(scan.filter(), spec, it.0));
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
        let mut hours = scan.stored_hours()?;
        if end == End::Latest {
            hours.reverse();
        }
        for hour in hours {
            pending.retain(|it| !it.is_found && end.pick(hour <= it.last, it.first <= hour));
            let here = || pending.iter().filter(|it| it.first <= hour && hour <= it.last);
            let range = |it: &Pending<'_>| KeyRange::with_prefix(it.device.into());
            let devices = match here().count() {
                _ if pending.is_empty() => break,
                0 => continue,
                count if count > total / 2 => &scan.readings.devices,
                _ => &DeviceSet::new(here().map(range).collect()),
            };
            for blocks in scan.blocks(vec![hour], devices) {
                self.seek_in(&blocks?, end, &mut pending)?;
            }
        }
        Ok(())
    }

    /// Adds the match nearest to `end` of each pending device in `blocks`, and marks it found.
    fn seek_in(
        &mut self,
        blocks: &Blocks<'_>,
        end: End,
        pending: &mut [Pending<'_>],
    ) -> Result<()> {
        let scan = self.scan;
        let positions = positions(blocks, pending);
        let mut left = scan.slices(blocks);
        left.retain(|slice| positions[slice.block as usize].is_some());
        if left.is_empty() {
            return Ok(());
        }
        let hourly = scan.entries(blocks, Span::Hour)?;
        if positions.iter().all(Option::is_some) && self.try_bulk(&hourly) {
            positions.into_iter().flatten().for_each(|at| pending[at].is_found = true);
            return self.groups.account();
        }

        // For each block, how near the end a match is known to be.
        let mut nearest = vec![None; blocks.len()];
        let nearness = |time: TimeRange| Some(end.pick(-time.first, time.last));
        let mut single_readings = Vec::new();
        let mut answer = |entry: &SummaryView<'_>, all_match: bool, span: Span| {
            if all_match {
                let (block, time) = (entry.block(), end.of(entry.time()));
                nearest[block as usize] = nearest[block as usize].max(nearness(entry.time()));
                if let Err(reason) = self.add_entry(entry) {
                    scan.stats.note_raw(reason);
                    let time = TimeRange { first: time, last: time };
                    single_readings.push(BlockSlice { block, time });
                }
            } else if span == Span::Bucket {
                scan.stats.note_raw(self.mismatch(entry));
            }
            all_match
        };
        left = scan.try_entries(&hourly, &left, |it, all| answer(it, all, Span::Hour));
        left = scan
            .try_summaries(blocks, Span::Bucket, &left, |it, all| answer(it, all, Span::Bucket))?;
        left.extend(single_readings);
        left.retain(|slice| nearness(slice.time) >= nearest[slice.block as usize]);
        left.sort_unstable_by_key(|slice| (slice.block, slice.time.first));
        let mut found: Vec<bool> = nearest.iter().map(Option::is_some).collect();
        if let Some(matches) = scan.decode(blocks, &left)? {
            self.add_matches(&matches)?;
            left.dedup_by_key(|slice| slice.block);
            for &row in &matches.rows {
                let device = matches.columns.batch.device[row as usize];
                found[left[device as usize].block as usize] = true;
            }
        }
        for at in positions.into_iter().zip(found).filter_map(|(at, found)| at.filter(|_| found)) {
            pending[at].is_found = true;
        }
        self.groups.account()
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

/// Whether a device's readings can differ in a field being null or missing, which a group's key
/// may tell apart.
fn may_lack_a_field(spec: &ReadingsSpec, device: &[u8]) -> bool {
    let is_null = |at| key::value_at(device, at).is_some_and(|it| it.as_null().is_some());
    spec.is_device_optional && (0..spec.device_fields.len()).any(is_null)
}

/// Whether the filter refuses a device by its values alone.
fn excludes(filter: &Filter, spec: &ReadingsSpec, device: &[u8]) -> bool {
    let Filter::And(conjuncts) = filter else { return false };
    let passes = |filter: &Filter| match filter {
        // A key does not keep the type that its value was sent in.
        Filter::Field(path, predicate) if !matches!(predicate, Predicate::Type(_)) => {
            let at = spec.device_fields.iter().position(|field| field == path.as_str())?;
            // Nor does it tell a null from a missing field.
            let value = key::value_at(device, at).filter(|value| value.as_null().is_none())?;
            Some(predicate.accepts(Some(&value)))
        }
        _ => None,
    };
    conjuncts.iter().any(|conjunct| match conjunct {
        Filter::Not(negated) => passes(negated) == Some(true),
        _ => passes(conjunct) == Some(false),
    })
}
