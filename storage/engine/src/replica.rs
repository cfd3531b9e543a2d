//! A replica's lifecycle and writes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use sonde_model::{Batch, CollectionId, Hour, OnConflict, Region};

use crate::codec::bytes::Reader;
use crate::error::Result;
use crate::head::{Arrivals, Head};
use crate::keys::{self, RunKey, Space};
use crate::snapshot::Snapshot;
use crate::staging::{self, RunIds};
use crate::store::{Resources, Store};
use crate::tally::TallyCache;

/// One writer applies changes in log order; any number of threads read, flush and compact.
pub struct Replica {
    pub(crate) store: Store,
    /// The directory changes only under this lock, so that it is in step with the heads.
    pub(crate) heads: RwLock<Heads>,
    pub(crate) run_ids: RunIds,
    /// Hours that may have several runs, and when each last gained one.
    pub(crate) fragmented: Mutex<BTreeMap<(CollectionId, Hour), Instant>>,
    /// Dropped collections whose readings still take up the disk.
    pub(crate) unreclaimed: Mutex<Vec<CollectionId>>,
    /// A flushed head, for its memory. Growing a new one copies it, and fragments the heap.
    pub(crate) spare: Mutex<Option<(CollectionId, Arrivals)>>,
    pub(crate) flushing: Mutex<()>,
    pub(crate) compacting: Mutex<()>,
    pub(crate) tallies: TallyCache,
    pub(crate) head_rows_scanned: AtomicUsize,
}

#[derive(Default)]
pub(crate) struct Heads {
    /// Closed to writes and awaiting their flush, oldest first.
    pub frozen: Vec<Head>,
    pub active: Head,
    /// How often each plain collection has been written to since the replica opened.
    pub document_writes: BTreeMap<CollectionId, u64>,
}

impl Heads {
    /// Closes the active head, and returns its generation.
    pub fn rotate(&mut self) -> u64 {
        let generation = self.active.generation;
        let next = Head { generation: generation + 1, ..Head::default() };
        self.frozen.push(std::mem::replace(&mut self.active, next));
        generation
    }
}

/// What is in memory, for deciding when to flush.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadLoad {
    pub active_bytes: usize,
    pub active_rows: usize,
    /// Bytes that a flush is about to release.
    pub frozen_bytes: usize,
    /// Bytes that are held for writes to come.
    pub spare_bytes: usize,
    /// How many unsorted rows readers have gone through since the last flush began.
    pub rows_scanned: usize,
    /// An erasure frees nothing before a flush, and what has arrived has no known size.
    pub is_urgent: bool,
    pub is_flushing: bool,
}

impl HeadLoad {
    pub fn held_bytes(&self) -> usize {
        self.active_bytes + self.frozen_bytes + self.spare_bytes
    }
}

impl Replica {
    /// Opens a folder as of its last flush, creating it if need be.
    pub fn open(path: &Path, resources: &Resources) -> Result<Self> {
        let store = Store::open(path, resources)?;
        let run_ids = RunIds::load(&store.view())?;
        staging::discard_unfinished(&store)?;
        let runs =
            store.view().range(Space::Directory.bounds()).map_all(|key, _| RunKey::decode(key))?;
        let mut seen = BTreeSet::new();
        let repeated =
            runs.iter().map(|run| (run.collection, run.hour)).filter(|at| !seen.insert(*at));
        Ok(Self {
            fragmented: Mutex::new(repeated.map(|at| (at, Instant::now())).collect()),
            store,
            run_ids,
            heads: RwLock::default(),
            unreclaimed: Mutex::default(),
            spare: Mutex::default(),
            flushing: Mutex::default(),
            compacting: Mutex::default(),
            tallies: TallyCache::default(),
            head_rows_scanned: AtomicUsize::new(0),
        })
    }

    /// The `state` that was given to the last flush.
    pub fn flushed_state(&self) -> Result<Option<Vec<u8>>> {
        let view = self.store.view();
        let value = view.get(keys::STATE)?;
        value.map(|value| Ok(Reader::tagged(&value)?.rest().to_vec())).transpose()
    }

    /// Why a read of its files has failed, if one has. The replica should then be stopped.
    pub fn fault(&self) -> Option<&str> {
        self.store.fault()
    }

    /// Makes a new folder that opens as of the last flush. It shares its files with this one.
    pub fn checkpoint(&self, path: &Path) -> Result<()> {
        self.store.checkpoint(path)
    }

    /// Checks every stored block against its checksum.
    pub fn verify(&self) -> Result<()> {
        self.store.verify()
    }

    /// Has the folder deleted when the replica is dropped.
    pub fn discard(&self) {
        self.store.discard();
    }

    /// A collection's `rule` must be the same in every call.
    pub fn write_readings(&self, collection: CollectionId, rule: OnConflict, batch: &Batch) {
        // Appending may wait for a reader, so it happens outside the lock that snapshots take.
        let current = self.heads.read().active.readings.get(&collection).cloned();
        let spare = || self.spare.lock().take_if(|spare| spare.0 == collection);
        let mut arrivals =
            current.or_else(|| spare()?.1.recycled()).unwrap_or_else(|| Arrivals::new(rule));
        arrivals.append(batch);
        self.heads.write().active.readings.insert(collection, arrivals);
    }

    /// Inserts or replaces BSON documents, each under the [`sonde_model::key`] of its `_id`.
    /// `None` deletes.
    pub fn write_documents(
        &self,
        collection: CollectionId,
        documents: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    ) {
        let mut heads = self.heads.write();
        *heads.document_writes.entry(collection).or_default() += 1;
        let overlay = heads.active.documents.entry(collection).or_default();
        documents.into_iter().for_each(|(id, document)| overlay.put(id, document));
    }

    /// The stored data goes with the next flush. The id must not be read or written again.
    pub fn drop_collection(&self, collection: CollectionId) {
        let Heads { active, document_writes, .. } = &mut *self.heads.write();
        document_writes.remove(&collection);
        active.readings.remove(&collection);
        active.documents.remove(&collection);
        active.remnants.retain(|at, _| at.0 != collection);
        active.expiries.remove(&collection);
        active.dropped.push(collection);
    }

    /// Deletes a region's readings. Those that are written there afterwards count.
    pub fn erase(&self, collection: CollectionId, region: Region) {
        let mut heads = self.heads.write();
        heads.rotate();
        heads.active.erased.insert(collection, region);
        heads.active.is_urgent = true;
    }

    /// Asks whoever decides on flushes for one soon.
    pub fn urge_flush(&self) {
        self.heads.write().active.is_urgent = true;
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        let heads = self.heads.read();
        Snapshot {
            view: self.store.view(),
            heads: heads.frozen.iter().chain([&heads.active]).cloned().collect(),
            head_rows_scanned: &self.head_rows_scanned,
            region: None,
        }
    }

    /// Frees the memory that the last flush has left for a later head.
    pub fn release_spare(&self) {
        let _freed_outside_the_lock = self.spare.lock().take();
    }

    pub fn head_load(&self) -> HeadLoad {
        let spare = self.spare.lock().as_ref().map_or(0, |spare| spare.1.held_bytes());
        let heads = self.heads.read();
        let all = || heads.frozen.iter().chain([&heads.active]);
        HeadLoad {
            spare_bytes: spare
                + all()
                    .flat_map(|head| head.readings.values())
                    .map(Arrivals::spare_bytes)
                    .sum::<usize>(),
            active_bytes: heads.active.bytes(),
            active_rows: heads.active.rows(),
            frozen_bytes: heads.frozen.iter().map(Head::bytes).sum(),
            is_urgent: all().any(|head| head.is_urgent),
            is_flushing: self.flushing.is_locked(),
            rows_scanned: self.head_rows_scanned.load(Ordering::Relaxed),
        }
    }
}
