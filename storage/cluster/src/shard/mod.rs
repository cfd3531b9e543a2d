//! One shard's state machine: its data, and which ranges of each collection it owns.
//!
//! Every log entry is a [`Command`] and a payload. [`Shard`] decodes it, and hands it to the type
//! for its kind of data. Ownership is part of the replicated `state`, and is checked as each entry
//! is applied, so a router with an old map is refused and cannot misplace a write:
//!
//! ```text
//! Adopt {a..m}      WriteReadings [c]   Migrate Release {a..f}   WriteReadings [c]
//! owns a..m         applied             owns f..m                refused as stale
//! ```
//!
//! | Type | Applies |
//! |---|---|
//! | [`Readings`] | Writes, corrections, and deletes of expired buckets |
//! | [`Documents`] | Writes, swaps, and staged ranges of plain collections |
//! | [`migration`] | The steps by which a range leaves or arrives |

mod changes;
mod command;
mod corrections;
mod documents;
mod fence;
mod fields;
mod keyspaces;
mod load;
mod measure;
mod migration;
mod readings;
mod recent;
mod recovery;
mod snapshot;
mod state;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bson::oid::ObjectId;
use parking_lot::{
    MappedRwLockReadGuard, MappedRwLockWriteGuard, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard,
};
use serde::{Deserialize, Serialize};
use sonde_engine::Replica;
use sonde_model::{Batch, CollectionId, Expiry, KeyRange, Region, ShardId, ShardKey};

pub use self::changes::Changed;
pub use self::command::InsertGuard;
pub(crate) use self::command::{Command, Step};
pub(crate) use self::corrections::{Buckets, DeviceHour};
pub use self::corrections::{Corrections, CorrectionsBuilder, Identity};
use self::documents::Documents;
pub(crate) use self::documents::{TOMBSTONE, split_writes};
pub use self::fence::{Fence, Partition};
use self::keyspaces::KeyspaceMap;
pub(crate) use self::load::LOAD_WINDOW;
use self::load::WriteLoad;
pub use self::measure::{ChunkLoad, Measure};
pub(crate) use self::migration::{Page, Sink, WriteCapture};
pub(crate) use self::readings::Readings;
use self::recent::RecentWrites;
pub use self::snapshot::ShardSnapshot;
pub(crate) use self::state::{Attempt, Ownership, Phase};
use self::state::{CollectionState, LastInsert, Outgoing, RangeMetadata, State};
use crate::error::{Error, Result};
use crate::raft::{Refusal, Reply, StateMachine};
use crate::record;

pub(crate) struct Shard {
    id: ShardId,
    replica: Replica,
    state: RwLock<State>,
    /// Locked while an entry is applied, so each write is in a migration's snapshot or its capture.
    capture: Mutex<Weak<WriteCapture>>,
    load: Mutex<BTreeMap<CollectionId, WriteLoad>>,
    /// The entries before this index are replayed or caught up on after a start, and are no load.
    backlog: AtomicU64,
    /// Held while a collection is read through for its fields.
    field_scan: Mutex<()>,
    /// Locked after `state`.
    recent: Mutex<BTreeMap<CollectionId, RecentWrites>>,
}

/// How far a shard's part of a collection has been written.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LastWrite {
    /// The log index that last changed its readings or documents, or 0.
    pub index: u64,
    pub guard: Option<LastInsert>,
}

/// Why an entry was not applied.
enum ApplyError {
    /// Every replica refuses it alike.
    Refused(Refusal),
    /// This replica alone has failed, and stops.
    Fault(Error),
}

type Applied<T = ()> = std::result::Result<T, ApplyError>;

impl From<Refusal> for ApplyError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for ApplyError {
    fn from(fault: Error) -> Self {
        Self::Fault(fault)
    }
}

impl From<sonde_engine::Error> for ApplyError {
    fn from(fault: sonde_engine::Error) -> Self {
        Self::Fault(fault.into())
    }
}

fn refuse<T>(error: Error) -> Applied<T> {
    Err(ApplyError::Refused(error.into()))
}

impl Shard {
    pub fn new(id: ShardId, replica: Replica) -> Self {
        let (state, capture, load, field_scan, recent) = Default::default();
        Self { id, replica, state, capture, load, backlog: AtomicU64::new(0), field_scan, recent }
    }

    fn collection(&self, id: CollectionId) -> Reply<MappedRwLockReadGuard<'_, CollectionState>> {
        let state = self.state.read();
        let at = state.position(id)?;
        Ok(RwLockReadGuard::map(state, |state| &state.collections[at]))
    }

    fn collection_mut(
        &self,
        id: CollectionId,
    ) -> Reply<MappedRwLockWriteGuard<'_, CollectionState>> {
        let state = self.state.write();
        let at = state.position(id)?;
        Ok(RwLockWriteGuard::map(state, |state| &mut state.collections[at]))
    }

    pub fn collections(&self) -> Vec<CollectionId> {
        self.state.read().collections.iter().map(|it| it.ownership.collection).collect()
    }

    /// Each staged range, and how many entries have added to it.
    pub fn staged(&self) -> Vec<(ObjectId, u32)> {
        let state = self.state.read();
        state.collections.iter().flat_map(|it| &it.staged).map(|it| (it.id, it.pages)).collect()
    }

    pub fn has_staged(&self, collection: CollectionId) -> bool {
        self.collection(collection).is_ok_and(|it| !it.staged.is_empty())
    }

    /// Each collection's watermarks, unless a range of it is arriving.
    pub fn expiries(&self) -> Vec<(CollectionId, Expiry)> {
        let state = self.state.read();
        let settled = state.collections.iter().filter(|it| it.incoming.is_none());
        settled.map(|it| (it.ownership.collection, it.expiry)).collect()
    }

    /// The migrations that are bringing a range here.
    pub fn incoming(&self) -> Vec<(CollectionId, Attempt)> {
        let state = self.state.read();
        let receiving = state.collections.iter().filter(|it| it.incoming.is_some());
        receiving.map(|it| (it.ownership.collection, it.received)).collect()
    }

    pub fn outgoing(&self, collection: CollectionId) -> Option<Outgoing> {
        self.collection(collection).ok()?.outgoing.clone()
    }

    pub fn range_metadata(&self, collection: CollectionId) -> Result<RangeMetadata> {
        Ok(self.collection(collection)?.range_metadata())
    }

    fn shard_key(&self, collection: CollectionId) -> Option<ShardKey> {
        self.collection(collection).ok()?.ownership.shard_key
    }

    /// What has changed after log index `seen`.
    pub fn changes(&self, collection: CollectionId, seen: u64, wants_batches: bool) -> Changed {
        let Ok(state) = self.collection(collection) else {
            // Its first writes are kept too, so that the reader need not scan for them.
            if wants_batches && seen == 0 {
                let state = self.state.read();
                if state.position(collection).is_err() {
                    self.recent.lock().insert(collection, RecentWrites::new(0));
                }
            }
            return Changed { latest: seen, ..Changed::default() };
        };
        let (latest, has_removals) = (state.changes.latest().max(seen), state.removed_at > seen);
        let batches = || {
            self.recent
                .lock()
                .entry(collection)
                .or_insert_with(|| RecentWrites::new(latest))
                .since(seen)
        };
        match wants_batches.then(batches).flatten().filter(|_| !has_removals) {
            Some(batches) => Changed { latest, has_removals, buckets: Vec::new(), batches },
            None => Changed {
                latest,
                has_removals,
                buckets: state.changes.since(seen),
                batches: Vec::new(),
            },
        }
    }

    pub fn last_write(&self, collection: CollectionId) -> LastWrite {
        let Ok(state) = self.collection(collection) else { return LastWrite::default() };
        let index = state.changes.latest().max(state.documents_changed_at);
        LastWrite { index, guard: state.last_guard }
    }

    /// What a collection takes of this replica's files.
    pub fn disk_bytes(&self, collection: CollectionId) -> u64 {
        let keyspaces = self.collection(collection).map(|it| it.keyspaces.all());
        keyspaces.into_iter().flatten().map(|keyspace| self.replica.disk_bytes(keyspace)).sum()
    }

    pub fn has_fine_times(&self, collection: CollectionId) -> bool {
        self.collection(collection).is_ok_and(|it| it.has_fine_times)
    }

    /// A snapshot of `ranges`, provided that the shard owns them all at that same instant.
    pub fn snapshot(
        &self,
        collection: CollectionId,
        ranges: &[KeyRange],
    ) -> Result<ShardSnapshot<'_>> {
        let state = self.state.read();
        let (keyspaces, key, expiry) = match state
            .position(collection)
            .map(|at| &state.collections[at])
        {
            Ok(it) if ranges.iter().all(|range| it.ownership.owns(range)) => {
                (it.keyspaces.clone(), it.ownership.shard_key, it.expiry)
            }
            Ok(_) => return Err(self.stale()),
            // A shard adopts its ranges with their first write, so until then they are empty.
            Err(Refusal::Unadopted) => (Arc::new(KeyspaceMap::new(collection)), None, Expiry::NONE),
            Err(refusal) => return Err(refusal.into()),
        };
        let region = Region::new(key.unwrap_or(ShardKey::Device), ranges.to_vec());
        let data = self.replica.snapshot().of_collection(collection).within(region);
        Ok(ShardSnapshot { data, keyspaces, expiry })
    }

    fn stale(&self) -> Error {
        let shard = self.id;
        Error::Stale(format!("the chunk is moving, or has moved, from shard {shard}; try again"))
    }

    /// Refuses a write whole unless the shard takes writes to all of it: the `readings`, or else
    /// the whole of a plain collection.
    fn check_writable(
        &self,
        collection: CollectionId,
        readings: Option<&Batch>,
        fence: Option<Fence>,
    ) -> Reply {
        let state = self.collection(collection)?;
        let ranges = state.writable();
        let key = state.ownership.shard_key;
        let takes_each =
            |(batch, key)| KeyRange::locate(&Vec::from_iter(&ranges), key, batch).is_some();
        if key.is_some() != readings.is_some() {
            return Err(Error::Invalid("the write does not fit its collection".into()).into());
        } else if !ranges.iter().any(KeyRange::is_all) && !readings.zip(key).is_some_and(takes_each)
        {
            return Err(self.stale().into());
        }
        readings.map_or(Ok(()), |batch| state.check_unexpired(batch))?;
        drop(state);
        let Some(fence) = fence else { return Ok(()) };
        Ok(self.collection_mut(collection)?.fences.check(&fence)?)
    }

    fn execute(&self, index: u64, command: Command, payload: &[u8]) -> Applied {
        let readings = |collection| Readings { shard: self, collection };
        let documents = |collection, fence| {
            self.check_writable(collection, None, fence)
                .map(|()| Documents { shard: self, collection })
        };
        match command {
            Command::Adopt { ownership } => self.state.write().adopt(ownership),
            Command::WriteReadings { collection, fence } => {
                readings(collection).write(index, payload, fence)?;
            }
            Command::WriteSummaries { collection } => {
                readings(collection).write_summaries(index, payload)?
            }
            Command::CorrectReadings { collection } => {
                readings(collection).correct(index, payload)?
            }
            Command::DeleteBuckets { collection, buckets } => {
                readings(collection).delete_buckets(index, &buckets)?;
            }
            Command::WriteDocuments { collection, fence, epoch } => {
                let documents = documents(collection, fence)?;
                self.collection_mut(collection)?.enter_epoch(epoch)?;
                documents.write(index, payload)?;
            }
            Command::SwapDocuments { collection, written, guard } => {
                documents(collection, None)?.swap(index, payload, written, guard)?;
            }
            Command::Stage { collection, staging } => {
                documents(collection, None)?.stage(staging, payload)?;
            }
            Command::Publish { collection, staging, pages, ids, epoch } => {
                documents(collection, None)?.publish(index, (staging, pages), ids, epoch)?;
            }
            Command::DiscardStaged { staging } => {
                for state in &mut self.state.write().collections {
                    state.discard_staged(&self.replica, staging);
                }
            }
            Command::Drop { collection } => self.drop_collection(collection),
            Command::DropIfEmpty { collection } => self.drop_if_empty(collection)?,
            Command::Expire { collection, expiry } => {
                let mut state = self.collection_mut(collection)?;
                if state.incoming.is_none() {
                    state.advance_expiry(&self.replica, expiry);
                }
            }
            Command::Migrate { collection, attempt, step } => {
                migration::apply(self, index, collection, attempt, step, payload)?;
            }
        }
        Ok(())
    }

    fn drop_if_empty(&self, collection: CollectionId) -> Applied {
        let is_unwritten = match self.collection(collection) {
            Ok(it) if !it.writable().iter().any(KeyRange::is_all) => return refuse(self.stale()),
            Ok(it) => it.changes.latest() == 0 && it.staged.is_empty(),
            Err(Refusal::Unadopted) => return Err(Refusal::Unadopted.into()),
            Err(_dropped) => return Ok(()),
        };
        let all = KeyRange::all();
        let first = self.snapshot(collection, &[])?.documents(&all).next().transpose()?;
        if !is_unwritten || first.is_some() {
            let message = "the collection is not empty, and only an empty one takes a shard key; \
                           shard a new one, and copy into it with $merge";
            return refuse(Error::Conflict(message.into()));
        }
        self.drop_collection(collection);
        Ok(())
    }

    fn drop_collection(&self, collection: CollectionId) {
        self.load.lock().remove(&collection);
        self.recent.lock().remove(&collection);
        let mut state = self.state.write();
        if !state.dropped.contains(&collection) {
            state.dropped.push(collection);
        }
        for mut it in state.collections.extract_if(.., |it| it.ownership.collection == collection) {
            it.discard_staged(&self.replica, None);
            it.keyspaces.all().into_iter().for_each(|id| self.replica.drop_collection(id));
        }
    }
}

impl StateMachine for Shard {
    fn replica(&self) -> &Replica {
        &self.replica
    }

    fn apply(&self, index: u64, entry: &[u8]) -> Result<Reply> {
        let (command, payload) = record::decode::<Command>(entry)?;
        let written = command.written_collection();
        let capture = self.capture.lock();
        match self.execute(index, command, payload) {
            Ok(()) => {}
            Err(ApplyError::Refused(refusal)) => return Ok(Err(refusal)),
            Err(ApplyError::Fault(fault)) => return Err(fault),
        }
        if let Some(capture) = capture.upgrade().filter(|it| Some(it.collection) == written) {
            capture.record(entry);
        }
        Ok(Ok(()))
    }

    fn note_backlog(&self, entries: u64) {
        self.backlog.fetch_max(entries, Ordering::Relaxed);
    }

    fn save(&self) -> Result<Vec<u8>> {
        let mut state = self.state.write();
        for held in &mut state.collections {
            held.changes.save_pages(&self.replica, held.ownership.collection);
        }
        record::encode(&*state, &[])
    }

    fn restore(&self, saved: &[u8]) -> Result<()> {
        let mut state: State = record::decode(saved)?.0;
        for held in &mut state.collections {
            held.changes.load_pages(&self.replica, held.ownership.collection)?;
        }
        let mut current = self.state.write();
        self.recent.lock().clear();
        *current = state;
        Ok(())
    }
}
