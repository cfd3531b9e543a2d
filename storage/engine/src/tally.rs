//! Exact counts of what a replica holds.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, DeviceSet, Hour, KeyRange, Projection, TimeRange};

use crate::directory::Run;
use crate::error::Result;
use crate::replica::Replica;
use crate::snapshot::Snapshot;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Distinct readings.
    pub readings: u64,
    pub documents: u64,
    /// Stored bytes, plus the memory of what is not flushed yet.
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

/// Counting an hour of several runs takes a scan, as does counting documents (under no hour). Each
/// result is kept with numbers that change whenever its inputs do.
pub(crate) type TallyCache = Mutex<BTreeMap<CollectionId, Counted>>;
type Counted = BTreeMap<Option<Hour>, (Vec<u64>, Tally)>;

#[derive(Default)]
struct Inputs {
    runs: Vec<Run>,
    /// Each head's generation and number of rows.
    heads: Vec<(u64, u64)>,
}

impl Replica {
    pub fn tally(&self, collection: CollectionId) -> Result<Tally> {
        let mut cache = self.tallies.lock();
        let documents_version =
            Vec::from_iter(self.heads.read().document_writes.get(&collection).copied());
        let snapshot = self.snapshot();
        let (mut known, mut counted) =
            (cache.remove(&collection).unwrap_or_default(), Counted::new());
        let mut cached = |hour, version: Vec<u64>, count: &dyn Fn() -> Result<Tally>| {
            let current = known.remove(&hour).filter(|(seen, _)| *seen == version);
            let tally = current.map_or_else(count, |(_, tally)| Ok(tally))?;
            counted.insert(hour, (version, tally));
            Result::Ok(tally)
        };

        let mut total = Tally::default();
        let (first, last) = TimeRange::ALL.hours();
        let mut hours = BTreeMap::<Hour, Inputs>::new();
        for run in Run::list(&snapshot.view, collection, first, last)? {
            total += Tally { bytes: run.bytes, overwrites: run.overwrites, ..Tally::default() };
            hours.entry(run.key.hour).or_default().runs.push(run);
        }
        for head in &snapshot.heads {
            let Some(arrivals) = head.readings.get(&collection) else { continue };
            total.bytes += arrivals.bytes as u64;
            for (hour, rows) in arrivals.hours(first, last) {
                hours.entry(hour).or_default().heads.push((head.generation, rows as u64));
            }
        }
        for (hour, Inputs { runs, heads }) in hours {
            let rows = runs.iter().map(|run| run.readings).chain(heads.iter().map(|h| h.1)).sum();
            if runs.len() == 1 && heads.is_empty() {
                total.readings += rows;
                continue;
            }
            let ids = runs.iter().map(|run| run.key.number).chain([u64::MAX]);
            let version = ids.chain(heads.into_iter().flat_map(<[u64; 2]>::from)).collect();
            total += cached(Some(hour), version, &|| snapshot.count_hour(collection, hour, rows))?;
        }
        total += cached(None, documents_version, &|| snapshot.count_documents(collection))?;
        cache.insert(collection, counted);
        Ok(total)
    }
}

impl Snapshot<'_> {
    /// `rows` is the hour's size before merging.
    fn count_hour(&self, collection: CollectionId, hour: Hour, rows: u64) -> Result<Tally> {
        let count = |projection: &Projection| {
            let (devices, mut readings) = (DeviceSet::all(), 0);
            let mut scan = self.scan(collection, hour, &devices, TimeRange::ALL, projection)?;
            for blocks in scan.by_ref() {
                let blocks = blocks?;
                readings += (0..blocks.len()).map(|at| u64::from(blocks.readings(at))).sum::<u64>();
            }
            Result::Ok(Tally { readings, overwrites: scan.overwrites(), ..Tally::default() })
        };
        // Values matter only if some identity came twice.
        let by_identity = count(&Projection::NONE)?;
        if by_identity.readings == rows { Ok(by_identity) } else { count(&Projection::All) }
    }

    fn count_documents(&self, collection: CollectionId) -> Result<Tally> {
        let mut tally = Tally::default();
        for document in self.documents(collection, &KeyRange::all()) {
            tally += Tally { documents: 1, bytes: document?.len() as u64, ..Tally::default() };
        }
        Ok(tally)
    }
}
