//! Makes the head durable.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Instant;

use fail::fail_point;
use rocksdb::WriteBatch;
use sonde_model::{CollectionId, DeviceSet, KeyRange, OnConflict, Projection, TimeRange};

use crate::codec::bytes::FORMAT;
use crate::directory::Run;
use crate::documents;
use crate::erasure::Erasure;
use crate::error::Result;
use crate::expiry;
use crate::head::{Arrivals, Head};
use crate::keys::{self, Space};
use crate::replica::Replica;
use crate::roster::Roster;
use crate::staging::Staging;

/// A smaller head grows again at little cost.
const RECYCLED_BYTES: usize = 32 << 20;

/// Everything that was written before a call to [`Replica::freeze`].
#[must_use = "a frozen head stays in memory until it is flushed"]
pub struct Frozen {
    generation: u64,
}

impl Replica {
    /// Marks the point in the writes that a flush will make durable. Only the writer may call it.
    pub fn freeze(&self) -> Frozen {
        let mut heads = self.heads.write();
        let generation = heads.rotate();
        self.head_rows_scanned.store(0, Ordering::Relaxed);
        Frozen { generation }
    }

    /// Durably stores what was frozen together with the caller's `state`: both, or neither.
    pub fn flush(&self, frozen: Frozen, state: &[u8]) -> Result<()> {
        let _alone = self.flushing.lock();
        let is_due = |head: &&Head| head.generation <= frozen.generation;
        let due: Vec<Head> = self.heads.read().frozen.iter().filter(is_due).cloned().collect();
        if due.is_empty() {
            return Ok(());
        }
        fail_point!("flush-before-write");
        let (mut commit, mut runs, mut rosters) = (WriteBatch::default(), vec![], BTreeMap::new());
        for head in &due {
            runs.extend(self.stage(head, &mut rosters, &mut commit)?);
        }
        for (collection, roster) in rosters {
            roster.store(&self.store.view(), collection, &mut commit)?;
        }
        let mut unreclaimed = Vec::new();
        for &collection in due.iter().flat_map(|head| &head.dropped) {
            let runs = Space::Directory.collection_bounds(collection);
            unreclaimed.extend(self.store.view().range(runs).peek()?.map(|_| collection));
            for (from, before) in Space::DATA.map(|space| space.collection_bounds(collection)) {
                commit.delete_range(from, before);
            }
        }
        commit.put(keys::STATE, [&[FORMAT], state].concat());
        {
            let mut heads = self.heads.write();
            self.store.write(commit)?;
            heads.frozen.drain(..due.len());
        }
        for collection in due.iter().flat_map(|head| &head.dropped) {
            self.tallies.lock().remove(collection);
        }
        let is_large = |(_, arrivals): &(_, Arrivals)| arrivals.bytes >= RECYCLED_BYTES;
        let spare = due.into_iter().flat_map(|head| head.readings).find(is_large);
        *self.spare.lock() = spare;
        self.unreclaimed.lock().extend(unreclaimed);
        let hours = runs.iter().map(|run| ((run.key.collection, run.key.hour), Instant::now()));
        self.fragmented.lock().extend(hours);
        fail_point!("flush-before-sync");
        self.store.sync()
    }

    /// Writes a head's segments, and adds to `commit` what makes them and its documents count.
    fn stage(
        &self,
        head: &Head,
        rosters: &mut BTreeMap<CollectionId, Roster>,
        commit: &mut WriteBatch,
    ) -> Result<Vec<Run>> {
        let (mut staging, mut runs) = (Staging::new(&self.store, &self.run_ids)?, Vec::new());
        let (first, last) = TimeRange::ALL.hours();
        for (&collection, region) in &head.erased {
            Erasure { age: staging.id, region: region.clone() }.store(collection, commit);
        }
        for (&collection, &watermarks) in &head.expiries {
            expiry::store(collection, staging.id, watermarks, commit);
        }
        for (&collection, arrivals) in &head.readings {
            let roster = rosters.entry(collection).or_default();
            for (hour, _) in arrivals.hours(first, last) {
                let mut run = staging.begin(collection, hour, arrivals.rule);
                for settled in arrivals.run(hour, &[], &Projection::All) {
                    run.overwrites += settled.overwrites;
                    settled.batch.devices.iter().for_each(|key| roster.push((key, hour, hour)));
                    staging.add(&mut run, &settled.batch)?;
                }
                runs.push(run);
            }
        }
        staging.finish(&runs, commit)?;
        self.stage_remnants(head, rosters, commit)?;
        for (&collection, overlay) in &head.documents {
            for (id, document) in overlay.range(&KeyRange::all()) {
                let key = Space::Documents.key(collection, id);
                match document {
                    Some(document) => commit.put(key, documents::encode(document)),
                    None => commit.delete(key),
                }
            }
        }
        Ok(runs)
    }

    /// They take an id of their own, since their hour may have a run of readings too.
    fn stage_remnants(
        &self,
        head: &Head,
        rosters: &mut BTreeMap<CollectionId, Roster>,
        commit: &mut WriteBatch,
    ) -> Result<()> {
        if head.remnants.is_empty() {
            return Ok(());
        }
        let (mut staging, mut runs) = (Staging::new(&self.store, &self.run_ids)?, Vec::new());
        for (&(collection, hour), remnants) in &head.remnants {
            // Remnants are never settled again, so any rule will do.
            let mut run = staging.begin(collection, hour, OnConflict::default());
            run.is_remnant = true;
            for remnant in remnants {
                remnant.enrol(&DeviceSet::all(), rosters.entry(collection).or_default());
                staging.add_remnant(&mut run, remnant)?;
            }
            runs.push(run);
        }
        staging.finish(&runs, commit)
    }
}
