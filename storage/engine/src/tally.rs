//! How much a replica holds, in all and in each range of a collection's line.

use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sonde_model::{
    CollectionId, DeviceSet, Hour, KeyRange, Projection, Region, ShardKey, TimeRange,
};

use crate::directory::Run;
use crate::erasure::Erasure;
use crate::error::Result;
use crate::replica::Replica;
use crate::snapshot::Snapshot;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Distinct readings.
    pub readings: u64,
    pub documents: u64,
    /// Stored bytes, plus an estimate for what is not flushed yet.
    pub bytes: u64,
    /// Writes that changed a value of a reading.
    pub overwrites: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.readings += other.readings;
        self.documents += other.documents;
        self.bytes += other.bytes;
        self.overwrites += other.overwrites;
    }
}

/// What one range holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    pub tally: Tally,
    /// The part in hours that are one run, whose size no flush or compaction is about to change.
    pub settled: Tally,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rigour {
    /// A reading that is in several runs counts several times. It merges and sorts nothing.
    Rough,
    Exact,
}

/// Numbers that change whenever the inputs of a count do.
type Version = Vec<u64>;
/// Readings and bytes.
type Size = (u32, u32);
type Sizes = Vec<Option<Size>>;

pub(crate) type TallyCache = Mutex<BTreeMap<CollectionId, Counted>>;

#[derive(Default)]
pub(crate) struct Counted {
    documents: Option<(Option<u64>, Tally)>,
    ranges: Vec<KeyRange>,
    /// For each range, a run's readings and bytes, if they have been counted.
    runs: HashMap<(Hour, u64), (Version, Sizes)>,
    /// For each range, the distinct readings of an hour that needs merging; and its overwrites.
    merged: HashMap<Hour, (Version, Vec<u64>, u64)>,
}

impl Counted {
    /// Keeps what is known of the ranges that have not changed.
    fn set_ranges(&mut self, ranges: &[KeyRange]) {
        if self.ranges != ranges {
            let old: Vec<_> =
                ranges.iter().map(|new| self.ranges.binary_search(new).ok()).collect();
            for (_, counts) in self.runs.values_mut() {
                *counts = old.iter().map(|at| counts[(*at)?]).collect();
            }
            (self.ranges, self.merged) = (ranges.to_vec(), HashMap::new());
        }
    }
}

impl Replica {
    /// All that is stored under a collection's id.
    pub fn tally(&self, collection: CollectionId) -> Result<Tally> {
        let all = [KeyRange::all()];
        let mut total = self.census(collection, ShardKey::Device, &all, Rigour::Exact)?[0].tally;
        let mut cache = self.tallies.lock();
        let version = self.heads.read().document_writes.get(&collection).copied();
        let known = &mut cache.entry(collection).or_default().documents;
        total += match known.filter(|(seen, _)| *seen == version) {
            Some((_, documents)) => documents,
            None => known.insert((version, self.snapshot().count_documents(collection)?)).1,
        };
        Ok(total)
    }

    /// The readings in each of some sorted, disjoint ranges. The first is given all overwrites.
    pub fn census(
        &self,
        collection: CollectionId,
        key: ShardKey,
        ranges: &[KeyRange],
        rigour: Rigour,
    ) -> Result<Vec<Census>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let mut cache = self.tallies.lock();
        let known = cache.entry(collection).or_default();
        known.set_ranges(ranges);
        let snapshot = self.snapshot().within(Region::new(key, ranges.to_vec()));
        let erasures = Erasure::list(&snapshot.view, collection)?;
        let count = Count { snapshot: &snapshot, collection, key, ranges, erasures };
        let (first, last) = TimeRange::ALL.hours();
        let runs = Run::list(&snapshot.view, collection, first, last)?;
        let head_density = snapshot.head_density(collection, &runs);
        let (mut totals, mut old) =
            (vec![Census::default(); ranges.len()], std::mem::take(&mut known.runs));
        for hour in snapshot.hours(collection, TimeRange::ALL)? {
            let from = runs.partition_point(|run| run.key.hour < hour);
            let runs = &runs[from..runs.partition_point(|run| run.key.hour <= hour)];
            let (mut tallies, mut version) = (vec![Tally::default(); ranges.len()], Vec::new());
            for run in runs {
                let (id, current) = ((hour, run.key.number), count.version(run));
                let counts = old.remove(&id).filter(|(seen, _)| *seen == current).map(|it| it.1);
                let mut counts = counts.unwrap_or_else(|| vec![None; ranges.len()]);
                count.run(run, &mut counts, &mut tallies)?;
                version.extend(&current);
                known.runs.insert(id, (current, counts));
            }
            let in_head = count.heads(hour, head_density, &mut tallies, &mut version);
            let is_settled = runs.len() == 1 && in_head == 0;
            if rigour == Rigour::Exact && !is_settled {
                let rows = tallies.iter().map(|tally| tally.readings).sum();
                if known.merged.get(&hour).is_none_or(|merged| merged.0 != version) {
                    let (readings, overwrites) = count.merged(hour, rows)?;
                    known.merged.insert(hour, (version, readings, overwrites));
                }
                let (_, readings, overwrites) = &known.merged[&hour];
                tallies.iter_mut().zip(readings).for_each(|(tally, &exact)| tally.readings = exact);
                tallies[0].overwrites += overwrites;
            } else if is_settled {
                known.merged.remove(&hour);
            }
            for (total, tally) in totals.iter_mut().zip(tallies) {
                total.tally += tally;
                total.settled += if is_settled { tally } else { Tally::default() };
            }
        }
        Ok(totals)
    }
}

struct Count<'a> {
    snapshot: &'a Snapshot<'a>,
    collection: CollectionId,
    key: ShardKey,
    ranges: &'a [KeyRange],
    erasures: Vec<Erasure>,
}

impl Count<'_> {
    /// The range of a block, which must be in one.
    fn place(&self, device: &[u8], hour: Hour) -> usize {
        if self.ranges.len() == 1 {
            return 0;
        }
        let point = self.key.point(device, hour);
        self.ranges.partition_point(|range| range.max <= point).min(self.ranges.len() - 1)
    }

    fn version(&self, run: &Run) -> Version {
        let stored = self.erasures.iter().map(|erasure| erasure.age).filter(|&age| run.age < age);
        let heads =
            self.snapshot.heads.iter().filter(|it| it.erased.contains_key(&self.collection));
        let pending = heads.map(|head| u64::MAX - head.generation);
        [run.key.number, run.readings].into_iter().chain(stored).chain(pending).collect()
    }

    /// Counts the ranges that are not in `counts` yet, and adds all to `tallies`.
    fn run(&self, run: &Run, counts: &mut [Option<Size>], tallies: &mut [Tally]) -> Result<()> {
        let (hour, visible) = (run.key.hour, self.snapshot.visible_in(run, &self.erasures));
        tallies[0].overwrites += run.overwrites;
        if let ([only], true) = (&mut *tallies, visible.is_all()) {
            *only += Tally { readings: run.readings, bytes: run.bytes(), ..Tally::default() };
            return Ok(());
        }
        if counts.contains(&None) {
            let missing = self.ranges.iter().zip(&*counts).filter(|(_, count)| count.is_none());
            let missing = Region::new(self.key, missing.map(|(range, _)| range.clone()).collect());
            let mut found = vec![(0u32, 0.0); counts.len()];
            let devices = visible.intersection(&missing.devices(hour));
            self.snapshot.visit_blocks(run, &devices, |device, readings, bytes| {
                let sums = &mut found[self.place(device, hour)];
                *sums = (sums.0.saturating_add(readings), sums.1 + bytes);
            })?;
            for (count, (readings, bytes)) in counts.iter_mut().zip(found) {
                count.get_or_insert((readings, bytes.round() as u32));
            }
        }
        for (tally, &(readings, bytes)) in tallies.iter_mut().zip(counts.iter().flatten()) {
            *tally += Tally { readings: readings.into(), bytes: bytes.into(), ..Tally::default() };
        }
        Ok(())
    }

    /// Returns how many rows the heads add.
    fn heads(&self, hour: Hour, density: f64, tallies: &mut [Tally], version: &mut Version) -> u64 {
        let mut rows = vec![0u64; tallies.len()];
        for (generation, arrivals, visible) in self.snapshot.arrivals(self.collection, hour) {
            arrivals.visit_devices(hour, &visible, |device, count| {
                rows[self.place(device, hour)] += u64::from(count);
            });
            version.extend([generation, rows.iter().sum()]);
        }
        for (tally, &readings) in tallies.iter_mut().zip(&rows) {
            let bytes = (readings as f64 * density).ceil() as u64;
            *tally += Tally { readings, bytes, ..Tally::default() };
        }
        rows.iter().sum()
    }

    /// Each range's distinct readings, and the overwrites. `rows` is the hour's size unmerged.
    fn merged(&self, hour: Hour, rows: u64) -> Result<(Vec<u64>, u64)> {
        let count = |projection: &Projection| {
            let (devices, mut readings) = (DeviceSet::all(), vec![0; self.ranges.len()]);
            let time = TimeRange::ALL;
            let mut scan = self.snapshot.scan(self.collection, hour, &devices, time, projection)?;
            for blocks in scan.by_ref() {
                let blocks = blocks?;
                for at in 0..blocks.len() {
                    readings[self.place(blocks.device(at), hour)] += u64::from(blocks.readings(at));
                }
            }
            Result::Ok((readings, scan.overwrites()))
        };
        // Values matter only if some identity came twice.
        let by_identity = count(&Projection::NONE)?;
        if by_identity.0.iter().sum::<u64>() == rows {
            Ok(by_identity)
        } else {
            count(&Projection::All)
        }
    }
}

impl Snapshot<'_> {
    fn count_documents(&self, collection: CollectionId) -> Result<Tally> {
        let mut tally = Tally::default();
        for document in self.documents(collection, &KeyRange::all()) {
            tally += Tally { documents: 1, bytes: document?.len() as u64, ..Tally::default() };
        }
        Ok(tally)
    }
}
