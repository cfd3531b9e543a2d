//! How much a replica holds, in all and in each range of a collection's line.

use std::cell::Cell;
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
use crate::keys::Space;
use crate::replica::Replica;
use crate::segment::{self, BlockIndex, Segment};
use crate::snapshot::Snapshot;

/// In one census. Each takes a few milliseconds, and its result is kept.
const TRIALS: u32 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Distinct readings.
    pub readings: u64,
    pub documents: u64,
    /// Encoded bytes before RocksDB compresses them, plus an estimate for what is not flushed yet.
    pub bytes: u64,
    /// [`Replica::disk_bytes`], where someone has asked for it.
    #[serde(default)]
    pub disk_bytes: u64,
    /// Writes that changed a value of a reading.
    pub overwrites: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.readings += other.readings;
        self.documents += other.documents;
        self.bytes += other.bytes;
        self.disk_bytes += other.disk_bytes;
        self.overwrites += other.overwrites;
    }
}

/// What one range holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Census {
    pub tally: Tally,
    /// About what it will take once it is flushed and compacted. Neither changes that much.
    pub steady_bytes: u64,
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
    /// What a collection takes of the files: compressed, with what is deleted but not yet compacted
    /// away, and without what is not flushed yet.
    pub fn disk_bytes(&self, collection: CollectionId) -> u64 {
        self.store.disk_bytes(&Space::DATA.map(|space| space.collection_bounds(collection)))
    }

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
        let snapshot = Snapshot { view: snapshot.view.uncached(), ..snapshot };
        let (first, last) = TimeRange::ALL.hours();
        let runs = Run::list(&snapshot.view, collection, first, last)?;
        let head_density = snapshot.head_density(collection, &runs);
        let hours = snapshot.hours(collection, TimeRange::ALL)?;
        let erasures = Erasure::list(&snapshot.view, collection)?;
        let mut count =
            Count { snapshot, collection, key, ranges, erasures, trials: TRIALS.into() };
        let mut unflushed: HashMap<_, _> =
            hours.iter().filter_map(|&hour| Some((hour, count.heads(hour)?))).collect();
        if rigour == Rigour::Rough {
            count.snapshot.release_arrivals();
        }
        let (mut totals, mut old) =
            (vec![Total::default(); ranges.len()], std::mem::take(&mut known.runs));
        let mut overwrites = runs.iter().map(|run| run.overwrites).sum();
        for hour in hours {
            let from = runs.partition_point(|run| run.key.hour < hour);
            let runs = &runs[from..runs.partition_point(|run| run.key.hour <= hour)];
            let none = || (vec![Part::default(); ranges.len()], Version::new());
            let (mut parts, mut version) = unflushed.remove(&hour).unwrap_or_else(none);
            for run in runs {
                let (id, current) = ((hour, run.key.number), count.version(run));
                let counts = old.remove(&id).filter(|(seen, _)| *seen == current).map(|it| it.1);
                let mut counts = counts.unwrap_or_else(|| vec![None; ranges.len()]);
                count.run(run, &mut counts, &mut parts)?;
                version.extend(&current);
                known.runs.insert(id, (current, counts));
            }
            let mut readings = Vec::from_iter(parts.iter().map(|part| part.stored + part.in_head));
            if runs.len() == 1 && parts.iter().all(|part| part.in_head == 0) {
                known.merged.remove(&hour);
            } else if rigour == Rigour::Exact {
                if known.merged.get(&hour).is_none_or(|merged| merged.0 != version) {
                    let (exact, changed) = count.merged(hour)?;
                    known.merged.insert(hour, (version, exact, changed));
                }
                let (_, exact, changed) = &known.merged[&hour];
                (readings, overwrites) = (exact.clone(), overwrites + changed);
            }
            for ((total, part), readings) in totals.iter_mut().zip(parts).zip(readings) {
                total.add(part, readings);
            }
        }
        let mut censuses = Vec::from_iter(totals.iter().map(|total| total.census(head_density)));
        censuses[0].tally.overwrites = overwrites;
        Ok(censuses)
    }
}

/// One range's part of one hour, unmerged.
#[derive(Clone, Copy, Default)]
struct Part {
    stored: u64,
    bytes: u64,
    /// The readings and bytes in the run that has most of them, which is packed best.
    largest: (u64, u64),
    in_head: u64,
}

impl Part {
    fn add_run(&mut self, readings: u64, bytes: u64) {
        (self.stored, self.bytes) = (self.stored + readings, self.bytes + bytes);
        self.largest = self.largest.max((readings, bytes));
    }
}

#[derive(Clone, Copy, Default)]
struct Total {
    readings: u64,
    stored: u64,
    bytes: u64,
    steady_bytes: f64,
    in_head: u64,
}

impl Total {
    /// So many stored readings say what the range's others will take.
    const SAMPLE: u64 = 1000;

    fn add(&mut self, Part { stored, bytes, largest, in_head }: Part, readings: u64) {
        self.readings += readings;
        self.stored += stored;
        self.bytes += bytes;
        self.steady_bytes += stored as f64 * largest.1 as f64 / largest.0.max(1) as f64;
        self.in_head += in_head;
    }

    fn census(&self, usual_density: f64) -> Census {
        let density = match self.stored > Self::SAMPLE.min(self.in_head / 4) {
            true => self.steady_bytes / self.stored as f64,
            false => usual_density,
        };
        let head = (self.in_head as f64 * density).ceil() as u64;
        let tally = Tally { readings: self.readings, bytes: self.bytes + head, ..Tally::default() };
        Census { tally, steady_bytes: self.steady_bytes.round() as u64 + head }
    }
}

struct Count<'a> {
    snapshot: Snapshot<'a>,
    collection: CollectionId,
    key: ShardKey,
    ranges: &'a [KeyRange],
    erasures: Vec<Erasure>,
    /// How many more segments may be encoded on trial.
    trials: Cell<u32>,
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

    /// Counts the ranges that are not in `counts` yet, and adds all to `parts`.
    fn run(&self, run: &Run, counts: &mut [Option<Size>], parts: &mut [Part]) -> Result<()> {
        let visible = self.snapshot.visible_in(run, &self.erasures);
        if let ([only], true) = (&mut *parts, visible.is_all()) {
            only.add_run(run.readings, run.bytes());
            return Ok(());
        }
        if counts.contains(&None) {
            let missing = self.ranges.iter().zip(&*counts).filter(|(_, count)| count.is_none());
            let missing = Region::new(self.key, missing.map(|(range, _)| range.clone()).collect());
            let wanted = visible.intersection(&missing.devices(run.key.hour));
            let mut found = vec![(0u32, 0.0); counts.len()];
            let is_wanted = |&at: &u32| wanted.touches(run.devices(at).0, run.devices(at).1);
            for at in (0..run.segments()).filter(is_wanted) {
                self.divide(run, at, &visible, &mut found)?;
            }
            for (count, (readings, bytes)) in counts.iter_mut().zip(found) {
                count.get_or_insert((readings, bytes.round() as u32));
            }
        }
        for (part, &(readings, bytes)) in parts.iter_mut().zip(counts.iter().flatten()) {
            part.add_run(readings.into(), bytes.into());
        }
        Ok(())
    }

    /// Adds a segment's readings and bytes to its ranges. Some devices' readings are far wider than
    /// others', so each range gets the share that it takes when encoded alone, while trials last.
    fn divide(
        &self,
        run: &Run,
        at: u32,
        visible: &DeviceSet,
        found: &mut [(u32, f64)],
    ) -> Result<()> {
        let segment = Segment::open(&self.snapshot.view, run.key, run.ordinal(at))?;
        let mut pieces = BTreeMap::<Option<usize>, (Vec<u32>, u32)>::new();
        for (block, device) in (0..).zip(segment.index.devices.iter()) {
            let place = visible.contains(device).then(|| self.place(device, run.key.hour));
            let (blocks, readings) = pieces.entry(place).or_default();
            blocks.push(block);
            *readings += segment.index.extents.get(block as usize).len() as u32;
        }
        let is_tried = pieces.len() > 1 && !run.is_remnant && self.trials.get() > 0;
        self.trials.set(self.trials.get() - u32::from(is_tried));
        let weigh = |(blocks, readings): &(Vec<u32>, u32)| {
            if !is_tried {
                return Ok(*readings as usize);
            }
            let batch = segment.extract(blocks)?;
            Ok(segment::encode(&batch, &BlockIndex::of(&batch))
                .into_iter()
                .map(|it| it.1.len())
                .sum())
        };
        let weights: Vec<usize> = pieces.values().map(weigh).collect::<Result<_>>()?;
        let scale = run.size(at) as f64 / weights.iter().sum::<usize>() as f64;
        for ((place, (_, readings)), weight) in pieces.into_iter().zip(weights) {
            if let Some(sums) = place.map(|place| &mut found[place]) {
                *sums = (sums.0.saturating_add(readings), sums.1 + weight as f64 * scale);
            }
        }
        Ok(())
    }

    /// Each range's part of an hour in the heads, if they have any of it.
    fn heads(&self, hour: Hour) -> Option<(Vec<Part>, Version)> {
        let (mut parts, mut version) = (vec![Part::default(); self.ranges.len()], Version::new());
        for (generation, arrivals, visible) in self.snapshot.arrivals(self.collection, hour) {
            arrivals.visit_devices(hour, &visible, |device, count| {
                parts[self.place(device, hour)].in_head += u64::from(count);
            });
            version.extend([generation, parts.iter().map(|part| part.in_head).sum()]);
        }
        for (generation, remnant, visible) in self.snapshot.remnants(self.collection, (hour, hour))
        {
            for (device, rows) in remnant.index.devices.iter().zip(remnant.index.extents.iter()) {
                if visible.contains(device) {
                    parts[self.place(device, hour)].in_head += rows.len() as u64;
                }
            }
            version.extend([generation, parts.iter().map(|part| part.in_head).sum()]);
        }
        parts.iter().any(|part| part.in_head > 0).then_some((parts, version))
    }

    /// Each range's distinct readings, and the overwrites.
    fn merged(&self, hour: Hour) -> Result<(Vec<u64>, u64)> {
        let (devices, mut readings) = (DeviceSet::all(), vec![0; self.ranges.len()]);
        let mut scan = self.snapshot.scan(
            self.collection,
            hour,
            &devices,
            TimeRange::ALL,
            &Projection::NONE,
        )?;
        while let Some(blocks) = scan.next().transpose()? {
            for at in 0..blocks.len() {
                readings[self.place(blocks.device(at), hour)] += u64::from(blocks.readings(at));
            }
        }
        Ok((readings, scan.overwrites()))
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
