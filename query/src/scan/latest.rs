//! A `$group` that needs only each device's latest reading, or its earliest.
//!
//! The device index tells the last hour of each device. Hours are visited from the end, each for just the
//! devices that may have readings there and have not yet had a match.

use sonde_engine::Blocks;
use sonde_model::{DeviceSet, Hour, KeyRange, Span, TimeRange, is_same, key};

use super::entry::{Entries, Entry};
use super::fold::Fold;
use super::reason::Obstacle;
use super::{Scan, Stretch};
use crate::accumulator::{Accumulator, Function};
use crate::error::Result;
use crate::filter::{Filter, Predicate};
use crate::stage::{Group, GroupTable};

/// An end of a device's readings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Earliest,
    Latest,
}

impl End {
    pub fn of(self, time: TimeRange) -> i64 {
        if self == Self::Earliest { time.first } else { time.last }
    }

    /// Grows toward this end.
    fn nearness(self, time: i64) -> i64 {
        if self == Self::Earliest { -time } else { time }
    }
}

/// A device that has had no match in the hours so far.
struct Sought<'a> {
    device: &'a [u8],
    hours: (Hour, Hour),
    is_found: bool,
}

impl Scan<'_> {
    /// `None` if the group needs more of a device than its ends.
    pub(super) fn group_ends<'g>(&self, group: &'g Group) -> Result<Option<GroupTable<'g>>> {
        let mut fold = Fold::new(self, group);
        let end = |accumulator: &Accumulator| match accumulator.function {
            Function::Min if accumulator.argument.is_field(self.time_field()) => {
                Some(End::Earliest)
            }
            Function::Max if accumulator.argument.is_field(self.time_field()) => Some(End::Latest),
            _ if accumulator.argument.computes() => None,
            _ => fold.end(accumulator),
        };
        let ends: Option<Vec<End>> = group.accumulators.iter().map(end).collect();
        let is_by_device = group.key.iter().all(|expr| self.identity.is_of_device(expr));
        let Some(ends) = ends.filter(|_| is_by_device) else { return Ok(None) };
        let device_index = self.snapshot.device_index(self.collection, &self.readings.devices)?;
        if device_index.iter().any(|(device, ..)| self.may_lack_a_field(device)) {
            return Ok(None);
        }
        for end in [End::Earliest, End::Latest] {
            // With no accumulators, any one reading of a device will do.
            if ends.contains(&end) || (ends.is_empty() && end == End::Latest) {
                let devices = device_index.iter().filter(|(device, ..)| !self.excludes(device));
                let sought = devices.map(|(device, from, to)| Sought {
                    device,
                    hours: (from, to),
                    is_found: false,
                });
                self.seek(end, sought.collect(), group, &mut fold)?;
            }
        }
        Ok(Some(fold.groups))
    }

    /// Whether a device's readings can differ in a field being null or missing, which a group's key
    /// may tell apart.
    fn may_lack_a_field(&self, device: &[u8]) -> bool {
        let spec = &self.readings.spec;
        let is_null = |at| key::value_at(device, at).is_some_and(|it| it.as_null().is_some());
        spec.is_device_optional && (0..spec.device_fields.len()).any(is_null)
    }

    /// Whether the filter refuses a device by its values alone.
    fn excludes(&self, device: &[u8]) -> bool {
        let Filter::And(conjuncts) = self.filter else { return false };
        let passes = |filter: &Filter| match filter {
            // A key does not keep the type that its value was sent in.
            Filter::Field(path, predicate) if !matches!(predicate, Predicate::Type(_)) => {
                let fields = &self.readings.spec.device_fields;
                let at = fields.iter().position(|field| field == path.as_str())?;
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

    /// `sought` is in order of device.
    fn seek(
        &self,
        end: End,
        mut sought: Vec<Sought<'_>>,
        group: &Group,
        fold: &mut Fold<'_, '_>,
    ) -> Result<()> {
        let (mut hours, total) = (self.stored_hours()?, sought.len());
        if end == End::Latest {
            hours.reverse();
        }
        for hour in hours {
            sought.retain(|Sought { hours: (first, last), is_found, .. }| {
                !is_found && if end == End::Latest { *first <= hour } else { hour <= *last }
            });
            let here = || sought.iter().filter(|one| one.hours.0 <= hour && hour <= one.hours.1);
            let few: DeviceSet;
            let devices = match here().count() {
                _ if sought.is_empty() => break,
                0 => continue,
                count if count > total / 2 => &self.readings.devices,
                _ => {
                    let range = |one: &Sought<'_>| KeyRange::with_prefix(one.device.into());
                    few = DeviceSet::new(here().map(range).collect());
                    &few
                }
            };
            for blocks in self.blocks(vec![hour], devices) {
                self.seek_blocks(end, &blocks?, &mut sought, group, fold)?;
            }
        }
        Ok(())
    }

    fn seek_blocks(
        &self,
        end: End,
        blocks: &Blocks<'_>,
        sought: &mut [Sought<'_>],
        group: &Group,
        fold: &mut Fold<'_, '_>,
    ) -> Result<()> {
        let mut next = 0;
        let mut place = |device: &[u8]| {
            if !is_same(sought.get(next)?.device, device) {
                next += sought[next..].partition_point(|one| one.device < device);
                sought.get(next).filter(|one| one.device == device)?;
            }
            next += 1;
            Some(next - 1)
        };
        let places: Vec<_> = (0..blocks.len()).map(|block| place(blocks.device(block))).collect();
        let mut left = self.stretches(blocks);
        left.retain(|stretch| places[stretch.block as usize].is_some());
        if left.is_empty() {
            return Ok(());
        }
        let hourly = blocks.summaries(Span::Hour, &self.named)?;
        let entries = Entries::new(&hourly, blocks, &self.paths);
        if places.iter().all(Option::is_some) && fold.sweep(&entries) {
            places.into_iter().flatten().for_each(|at| sought[at].is_found = true);
            return fold.groups.account();
        }

        // For each block, how near the end a match is known to be.
        let (mut nearest, mut single) = (vec![None; blocks.len()], Vec::new());
        let mut add = |entry: &Entry<'_>, all_match: bool, span: Span| {
            if !all_match {
                if span == Span::Bucket {
                    self.note_obstacle(Obstacle::Selection, entry, group);
                }
                return false;
            }
            let (block, time) = (entry.block(), end.of(entry.time()));
            nearest[block as usize] = nearest[block as usize].max(Some(end.nearness(time)));
            if let Err(obstacle) = fold.add_entry(entry) {
                self.note_obstacle(obstacle, entry, group);
                single.push(Stretch { block, time: TimeRange { first: time, last: time } });
            }
            true
        };
        left = self.sift_entries(&entries, Span::Hour, &left, |it, all| add(it, all, Span::Hour));
        left = self.sift(blocks, Span::Bucket, &left, |it, all| add(it, all, Span::Bucket))?;
        left.extend(single);
        left.retain(|one| Some(end.nearness(end.of(one.time))) >= nearest[one.block as usize]);
        left.sort_unstable_by_key(|stretch| (stretch.block, stretch.time.first));
        let mut found: Vec<bool> = nearest.iter().map(Option::is_some).collect();
        if let Some(matches) = self.read(blocks, &left)? {
            fold.add_matches(&matches)?;
            left.dedup_by_key(|stretch| stretch.block);
            for &row in &matches.rows {
                found[left[matches.batch.device[row as usize] as usize].block as usize] = true;
            }
        }
        for at in places.into_iter().zip(found).filter_map(|(at, found)| at.filter(|_| found)) {
            sought[at].is_found = true;
        }
        fold.groups.account()
    }
}
