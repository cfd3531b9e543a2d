//! A [`Replica`]: takes writes into its head, and flushes and compacts when its owner says so.
//!
//! The owner applies its log to the replica, and from time to time makes a prefix of it durable:
//!
//! ```text
//! replica.write_readings(..)           log entries 1 to 100
//! let head = replica.freeze()
//! replica.write_readings(..)           entry 101 goes to a new head
//! replica.flush(head, state)           `state` says 100, so a restart replays from 101
//! replica.compact(..)
//! ```

mod backlog;
mod compaction;
mod damage;
mod digest;
mod expiry;
mod export;
mod flush;
mod merge;
mod policy;
mod purge;
mod salvage;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use backlog::Backlog;
pub use compaction::Now;
pub use export::{Exported, Extent, decode_batches};
use parking_lot::{Mutex, RwLock};
pub use policy::Effort;
use sonde_model::{Batch, CollectionId, Expiry, KeyRange, OnConflict, Region, ShardKey};

use crate::codec::bytes::untag;
use crate::directory::RunWriter;
use crate::error::{Damage, Result};
use crate::head::{Head, ReadingBuffer};
use crate::read::Snapshot;
use crate::segment::SummarySegment;
use crate::stats::{
    Accuracy, DataStats, RangeStats, RangeStatsCache, ReadingChanges, StatsRequest,
};
use crate::store::keys::{self, Table};
use crate::store::{Resources, Store};

/// One writer applies changes in log order; any number of threads read, flush and compact.
pub struct Replica {
    store: Store,
    /// The directory changes only under this lock, so that it is in step with the heads.
    heads: RwLock<Heads>,
    backlog: Backlog,
    /// The watermarks that compaction has applied since the replica opened.
    applied_expiries: Mutex<BTreeMap<CollectionId, Expiry>>,

    /// The segments that salvage could not read, and that have not been written again.
    lost_segments: Mutex<Vec<Damage>>,
    /// Dropped collections whose readings still take up the disk.
    unreclaimed: Mutex<Vec<CollectionId>>,
    /// A flushed buffer, kept for its memory. Growing a new one copies it, and fragments the heap.
    spare: Mutex<Option<(CollectionId, ReadingBuffer)>>,
    flushing: Mutex<()>,
    compacting: Mutex<()>,
    stats: Mutex<BTreeMap<CollectionId, CachedStats>>,
    head_rows_scanned: AtomicUsize,
}

#[derive(Default)]
struct Heads {
    /// Closed to writes and awaiting their flush, oldest first.
    frozen: Vec<Head>,
    active: Head,
    /// What has changed in each collection since its stats were last asked for.
    changes: BTreeMap<CollectionId, ReadingChanges>,
    changed_documents: BTreeSet<CollectionId>,
}

#[derive(Default)]
struct CachedStats {
    ranges: RangeStatsCache,
    documents: Option<(Vec<KeyRange>, DataStats)>,
}

impl Heads {
    /// Closes the active head, and returns its number.
    fn rotate(&mut self) -> u64 {
        let head_number = self.active.head_number;
        let next = Head { head_number: head_number + 1, ..Head::default() };
        self.frozen.push(std::mem::replace(&mut self.active, next));
        head_number
    }

    fn all(&self) -> impl Iterator<Item = &Head> {
        self.frozen.iter().chain([&self.active])
    }

    fn changes(&mut self, collection: CollectionId) -> &mut ReadingChanges {
        self.changes.entry(collection).or_default()
    }
}

/// Stands for everything that was written before a call to [`Replica::freeze`].
#[must_use = "a frozen head stays in memory until it is flushed"]
pub struct FrozenHead {
    head_number: u64,
}

/// What is in memory, for deciding when to flush.
#[derive(Clone, Copy, Debug, Default)]
pub struct HeadLoad {
    pub active_bytes: usize,
    pub active_rows: usize,
    /// Bytes that a flush is about to release.
    pub frozen_bytes: usize,
    /// Bytes that are allocated for writes to come.
    pub spare_bytes: usize,
    /// How many unsorted rows readers have gone through since the last flush began.
    pub rows_scanned: usize,
    /// Whether a head has a delete, which frees nothing before its flush, or a migrated chunk,
    /// whose size is a guess until then.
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
        RunWriter::discard_unfinished(&store)?;
        Self::new(store)
    }

    /// Opens a checkpoint. Its blocks come from the disk, and not from any cache.
    pub fn open_read_only(path: &Path) -> Result<Self> {
        Self::new(Store::open_read_only(path)?)
    }

    fn new(store: Store) -> Result<Self> {
        let backlog = Backlog::default();
        backlog.add_stored(&store)?;
        let lost_segments = damage::list(&store.view())?.into();
        Ok(Self {
            backlog,
            lost_segments,
            applied_expiries: Mutex::default(),
            store,
            heads: RwLock::default(),
            unreclaimed: Mutex::default(),
            spare: Mutex::default(),
            flushing: Mutex::default(),
            compacting: Mutex::default(),
            stats: Mutex::default(),
            head_rows_scanned: AtomicUsize::new(0),
        })
    }

    /// The `state` that was given to the last flush.
    pub fn flushed_state(&self) -> Result<Option<Vec<u8>>> {
        self.store.view().get(keys::STATE)?.map(|value| untag(&value)).transpose()
    }

    /// A collection's state pages as of the last flush, in order of key.
    pub fn flushed_state_pages(&self, collection: CollectionId) -> Result<Vec<Vec<u8>>> {
        let bounds = Table::StatePages.collection_bounds(collection);
        self.store.view().range(bounds).map_all(|_, page| untag(page))
    }

    /// Makes a new folder that opens as of the last flush. It shares its files with this one.
    pub fn checkpoint(&self, path: &Path) -> Result<()> {
        self.store.checkpoint(path)
    }

    /// Has the folder deleted when the replica is dropped.
    pub fn discard(&self) {
        self.store.discard();
    }

    /// Appends readings to the head. A collection's `rule` must be the same in every call.
    pub fn write_readings(&self, collection: CollectionId, rule: OnConflict, batch: &Batch) {
        // Appending may wait for a reader, so it happens outside the lock that snapshots take.
        let current = self.heads.write().active.writes(collection).readings.clone();
        let recycled = || self.spare.lock().take_if(|spare| spare.0 == collection)?.1.recycled();
        let mut buffer = current.or_else(recycled).unwrap_or_else(|| ReadingBuffer::new(rule));
        buffer.append(batch);
        self.heads.write().active.writes(collection).readings = Some(buffer);
    }

    /// Adds another replica's expired hours. Their device-hours must never have anything else here.
    pub fn write_summary_segments(&self, collection: CollectionId, segments: Vec<SummarySegment>) {
        self.heads.write().active.writes(collection).add_expired(segments);
    }

    /// Inserts or replaces BSON documents, each under the [`sonde_model::key`] of its `_id`.
    /// `None` deletes.
    pub fn write_documents(&self, id: CollectionId, documents: Vec<(Vec<u8>, Option<Vec<u8>>)>) {
        let mut heads = self.heads.write();
        heads.changed_documents.insert(id);
        let buffer = &mut heads.active.writes(id).documents;
        documents.into_iter().for_each(|(id, document)| buffer.put(id, document));
    }

    /// Replaces a page of the owner's state, or deletes it, as of the active head's flush. Pages
    /// are for state that is too large to give to every flush, and go with their collection.
    /// The key must not begin with 0xff.
    pub fn write_state_page(&self, collection: CollectionId, key: &[u8], page: Option<Vec<u8>>) {
        self.heads.write().active.writes(collection).state_pages.put(key.to_vec(), page);
    }

    /// Deletes a collection with the next flush. Its id must not be read or written again.
    pub fn drop_collection(&self, collection: CollectionId) {
        let active = &mut self.heads.write().active;
        active.collections.remove(&collection);
        active.dropped.push(collection);
    }

    /// Frees at once the room of a collection's flushed readings. It must not be read again.
    pub fn delete_flushed(&self, collection: CollectionId) -> Result<()> {
        let (_no_compaction, _no_flush) = (self.compacting.lock(), self.flushing.lock());
        if self.store.view().range(Table::Directory.collection_bounds(collection)).peek()?.is_none()
        {
            return Ok(());
        }
        let tables = Vec::from_iter(Table::data().map(|it| it.collection_bounds(collection)));
        let mut commit = rocksdb::WriteBatch::default();
        tables.iter().for_each(|(from, before)| commit.delete_range(from, before));
        self.store.write(commit)?;
        tables.into_iter().try_for_each(|bounds| self.store.reclaim(Some(bounds)))
    }

    /// Deletes a region's readings. Those that are written there afterwards count.
    pub fn delete_region(&self, collection: CollectionId, region: Region) {
        self.rewrite(collection, OnConflict::default(), region, Vec::new(), Vec::new());
    }

    /// Deletes a region and puts `readings` and `expired` in its place, in one step for every
    /// reader. They meet nothing older, so none counts as an overwrite.
    pub fn rewrite(
        &self,
        collection: CollectionId,
        rule: OnConflict,
        region: Region,
        readings: Vec<Batch>,
        expired: Vec<SummarySegment>,
    ) {
        let mut buffer = ReadingBuffer::new(rule);
        readings.into_iter().filter(|it| !it.is_empty()).for_each(|batch| buffer.append(&batch));
        let mut heads = self.heads.write();
        heads.changes(collection).has_deletes = true;
        heads.rotate();
        heads.active.is_urgent = true;
        let writes = heads.active.writes(collection);
        writes.tombstone = Some(region);
        writes.readings = (buffer.len > 0).then_some(buffer);
        writes.add_expired(expired);
    }

    /// Lets compaction expire old hours. From now on, readings before `expiry.raw` may be read only
    /// as their summaries, and written only by a migration or a rewrite.
    pub fn expire(&self, collection: CollectionId, expiry: Expiry) {
        let active = &mut self.heads.write().active;
        active.writes(collection).expiry = Some(expiry);
        active.is_urgent = true;
    }

    /// Sets [`HeadLoad::is_urgent`] until the next flush.
    pub fn request_flush(&self) {
        self.heads.write().active.is_urgent = true;
    }

    /// Marks the point in the writes that a flush will make durable. Only the writer may call it.
    pub fn freeze(&self) -> FrozenHead {
        let head_number = self.heads.write().rotate();
        self.head_rows_scanned.store(0, Ordering::Relaxed);
        FrozenHead { head_number }
    }

    /// Frees the memory that the last flush has left for a later head.
    pub fn release_spare(&self) {
        let _freed_outside_the_lock = self.spare.lock().take();
    }

    pub fn head_load(&self) -> HeadLoad {
        let spare = self.spare.lock().as_ref().map_or(0, |spare| spare.1.held_bytes());
        let heads = self.heads.read();
        let unfilled = heads.all().flat_map(Head::readings).map(|it| it.held_bytes() - it.bytes);
        HeadLoad {
            spare_bytes: spare + unfilled.sum::<usize>(),
            active_bytes: heads.active.bytes(),
            active_rows: heads.active.readings().map(|buffer| buffer.len).sum(),
            frozen_bytes: heads.frozen.iter().map(Head::bytes).sum(),
            is_urgent: heads.all().any(|head| head.is_urgent),
            is_flushing: self.flushing.is_locked(),
            rows_scanned: self.head_rows_scanned.load(Ordering::Relaxed),
        }
    }

    pub fn snapshot(&self) -> Snapshot<'_> {
        self.snapshot_with(&self.heads.read())
    }

    fn snapshot_with(&self, heads: &Heads) -> Snapshot<'_> {
        Snapshot {
            view: self.store.view(),
            heads: heads.all().cloned().collect(),
            head_rows_scanned: &self.head_rows_scanned,
            region: None,
        }
    }

    /// What a collection takes of the files: compressed, with what is deleted but not yet compacted
    /// away, and without what is not flushed yet.
    pub fn disk_bytes(&self, id: CollectionId) -> u64 {
        self.store.disk_bytes(&Vec::from_iter(Table::data().map(|it| it.collection_bounds(id))))
    }

    /// Counts a plain collection's documents within `ids`. It reads them all if any has changed since last time.
    pub fn document_stats(
        &self,
        collection: CollectionId,
        ids: Vec<KeyRange>,
    ) -> Result<DataStats> {
        let mut stats = self.stats.lock();
        let cached = &mut stats.entry(collection).or_default().documents;
        let has_changed = self.heads.write().changed_documents.remove(&collection);
        if let Some(known) = cached.take().filter(|known| !has_changed && known.0 == ids) {
            return Ok(cached.insert(known).1);
        }
        let (snapshot, mut totals) = (self.snapshot(), DataStats::default());
        for document in ids.iter().flat_map(|ids| snapshot.documents(collection, ids)) {
            totals.documents += 1;
            totals.bytes += document?.len() as u64;
        }
        Ok(cached.insert((ids, totals)).1)
    }

    /// The readings in each of some sorted, disjoint ranges. The first is given all overwrites.
    /// With the same ranges as last time, it looks only at the periods that have changed.
    pub fn range_stats(
        &self,
        collection: CollectionId,
        key: ShardKey,
        ranges: &[KeyRange],
        accuracy: Accuracy,
    ) -> Result<Vec<RangeStats>> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let mut stats = self.stats.lock();
        let (changes, mut snapshot) = {
            let mut heads = self.heads.write();
            (heads.changes.remove(&collection).unwrap_or_default(), self.snapshot_with(&heads))
        };
        snapshot.view = snapshot.view.uncached();
        let cache = &mut stats.entry(collection).or_default().ranges;
        let updated = expiry::stored(&snapshot.view, collection).and_then(|expiry| {
            let counted = StatsRequest { collection, key, ranges, first_kept: expiry.summaries };
            cache.update(snapshot, counted, changes, accuracy)
        });
        updated.inspect_err(|_| *cache = RangeStatsCache::default())
    }
}
