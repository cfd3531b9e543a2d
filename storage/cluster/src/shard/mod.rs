//! A shard's replicated state: its data, and which ranges of each collection it owns.

mod areas;
mod buckets;
mod changes;
mod corrections;
mod documents;
mod expiry;
mod fence;
mod handoff;
mod heat;
mod measure;
mod rewrite;
mod snapshot;
mod state;
mod tap;

use crate::clock::Instant;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bson::oid::ObjectId;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use sonde_engine::Replica;
use sonde_model::{
    Batch, CollectionId, Expiry, KeyRange, MILLI_NANOS, OnConflict, Region, ShardId, ShardKey,
};

use self::areas::Areas;
pub(crate) use self::buckets::Buckets;
pub(crate) use self::corrections::DeviceHour;
pub use self::corrections::{Corrections, CorrectionsBuilder, Identity};
pub use self::documents::InsertGuard;
pub(crate) use self::documents::TOMBSTONE;
pub use self::fence::{Fence, Partition};
pub(crate) use self::handoff::{Attempt, Phase, Step};
use self::heat::Heat;
pub(crate) use self::heat::WINDOW as HEAT_WINDOW;
pub use self::measure::{Measure, Weight};
pub use self::snapshot::ShardSnapshot;
pub(crate) use self::state::Holding;
use self::state::State;
pub(crate) use self::tap::{Page, Sink, Tap};
use crate::error::{Error, Result};
use crate::raft::{Refusal, Reply, StateMachine};
use crate::record;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Takes up the ranges of a collection's first cut. It has no effect a second time.
    Adopt {
        holding: Holding,
    },
    /// The payload is an encoded batch.
    WriteReadings {
        collection: CollectionId,
        fence: Option<Fence>,
    },
    /// Compare and set, for all or none. The payload is encoded [`Corrections`].
    CorrectReadings {
        collection: CollectionId,
    },
    /// Deletes the summaries of expired readings. The buckets are in order of hour.
    DeleteBuckets {
        collection: CollectionId,
        buckets: Vec<Buckets>,
    },
    /// The payload is BSON documents end to end, each with an `_id`.
    WriteDocuments {
        collection: CollectionId,
        fence: Option<Fence>,
    },
    /// The same, into a draft, which refuses an `_id` that it has.
    ExtendDraft {
        collection: CollectionId,
        draft: ObjectId,
    },
    /// Replaces the documents within `ids` with a draft that `pages` entries have extended.
    Publish {
        collection: CollectionId,
        draft: ObjectId,
        pages: u32,
        ids: KeyRange,
        epoch: Option<u32>,
    },
    /// Deletes one draft, or all of them.
    Abandon {
        draft: Option<ObjectId>,
    },
    Drop {
        collection: CollectionId,
    },
    /// Drops a collection only if the shard has all of it, and it is empty.
    Vacate {
        collection: CollectionId,
    },
    /// Advances the watermarks. It has no effect while a range is arriving.
    Expire {
        collection: CollectionId,
        expiry: Expiry,
    },
    HandOff {
        collection: CollectionId,
        attempt: Attempt,
        step: Step,
    },
    /// Compare and set, for all or none. The payload is `written` bytes of documents and
    /// tombstones, and then for each the document that it must find, which is empty for none.
    SwapDocuments {
        collection: CollectionId,
        written: u32,
        #[serde(default)]
        guard: Option<InsertGuard>,
    },
}

/// How far a shard's part of a collection has been written.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LastWrite {
    /// The log index that last changed its readings or documents, or 0.
    pub index: u64,
    pub guard: Option<documents::LastInsert>,
}

pub(crate) struct Shard {
    id: ShardId,
    replica: Replica,
    state: RwLock<State>,
    /// Held while a write is applied, so that each is in a migration's snapshot or in its tap.
    tap: Mutex<Weak<Tap>>,
    heat: Mutex<BTreeMap<CollectionId, Heat>>,
}

impl Shard {
    pub fn new(id: ShardId, replica: Replica) -> Self {
        Self {
            id,
            replica,
            state: RwLock::default(),
            tap: Mutex::default(),
            heat: Mutex::default(),
        }
    }

    pub fn collections(&self) -> Vec<CollectionId> {
        self.state.read().held.iter().map(|held| held.holding.collection).collect()
    }

    /// Each draft, and how many entries have added to it.
    pub fn drafts(&self) -> Vec<(ObjectId, u32)> {
        let state = self.state.read();
        state.held.iter().flat_map(|held| &held.drafts).map(|it| (it.id, it.pages)).collect()
    }

    pub fn has_drafts(&self, collection: CollectionId) -> bool {
        self.state.read().get(collection).is_ok_and(|held| !held.drafts.is_empty())
    }

    fn shard_key(&self, collection: CollectionId) -> Option<ShardKey> {
        self.state.read().get(collection).ok()?.holding.shard_key
    }

    fn on_conflict(&self, collection: CollectionId) -> Reply<OnConflict> {
        Ok(self.state.read().get(collection)?.holding.on_conflict)
    }

    /// The five-minute buckets that changed after log index `seen`, each with its last change.
    pub fn changes(&self, collection: CollectionId, seen: u64) -> Vec<(i64, u64)> {
        self.state.read().get(collection).map(|held| held.changes.since(seen)).unwrap_or_default()
    }

    pub fn last_write(&self, collection: CollectionId) -> LastWrite {
        let state = self.state.read();
        let Ok(held) = state.get(collection) else { return LastWrite::default() };
        let index = held.changes.latest().max(held.documents_changed_at);
        LastWrite { index, guard: held.last_guard }
    }

    /// What a collection takes of this replica's files.
    pub fn disk_bytes(&self, collection: CollectionId) -> u64 {
        let areas = self.state.read().get(collection).map(|it| it.areas.all()).unwrap_or_default();
        areas.into_iter().map(|area| self.replica.disk_bytes(area)).sum()
    }

    pub fn has_fine_times(&self, collection: CollectionId) -> bool {
        self.state.read().get(collection).is_ok_and(|held| held.has_fine_times)
    }

    /// A snapshot of `ranges`, provided that the shard owns them all at that same instant.
    pub fn snapshot(
        &self,
        collection: CollectionId,
        ranges: &[KeyRange],
    ) -> Result<ShardSnapshot<'_>> {
        let state = self.state.read();
        let (areas, key) = match state.get(collection) {
            Ok(held) if ranges.iter().all(|range| held.holding.owns(range)) => {
                (held.areas.clone(), held.holding.shard_key)
            }
            Ok(_) => return Err(self.stale()),
            // A shard adopts its ranges with their first write, so until then they are empty.
            Err(Refusal::Unadopted) => (Arc::new(Areas::new(collection)), None),
            Err(refusal) => return Err(refusal.into()),
        };
        let region = Region::new(key.unwrap_or(ShardKey::Device), ranges.to_vec());
        let expiry = state.get(collection).map(|held| held.expiry).unwrap_or_default();
        Ok(ShardSnapshot {
            data: self.replica.snapshot().of_collection(collection).within(region),
            areas,
            expiry,
        })
    }

    fn stale(&self) -> Error {
        Error::Stale(format!(
            "the chunk is moving, or has moved, from shard {}; try again",
            self.id
        ))
    }

    /// Refuses a write whole unless the shard takes writes to all of it: the `readings`, or else
    /// the whole of a plain collection.
    fn admit(
        &self,
        collection: CollectionId,
        readings: Option<&Batch>,
        fence: Option<Fence>,
    ) -> Reply {
        let (ranges, key) =
            self.state.read().get(collection).map(|it| (it.writable(), it.holding.shard_key))?;
        let takes_each =
            |(batch, key)| KeyRange::locate(&Vec::from_iter(&ranges), key, batch).is_some();
        if key.is_some() != readings.is_some() {
            return Err(Error::Invalid("the write does not fit its collection".into()).into());
        } else if !ranges.iter().any(KeyRange::is_all) && !readings.zip(key).is_some_and(takes_each)
        {
            return Err(self.stale().into());
        }
        if let Some(batch) = readings {
            self.state.read().get(collection)?.check_unexpired(batch)?;
        }
        let Some(fence) = fence else { return Ok(()) };
        Ok(self.state.write().get_mut(collection)?.fences.pass(&fence)?)
    }

    /// Applies a write, and passes its entry to any migration that is reading the collection.
    fn tapped(
        &self,
        collection: CollectionId,
        entry: &[u8],
        write: impl FnOnce() -> Reply,
    ) -> Reply {
        let tap = self.tap.lock();
        write()?;
        tap.upgrade().filter(|tap| tap.collection == collection).inspect(|tap| tap.record(entry));
        Ok(())
    }

    fn write_readings(&self, index: u64, collection: CollectionId, batch: &Batch) -> Reply {
        self.replica.write_readings(collection, self.on_conflict(collection)?, batch);
        if let Some(key) = self.shard_key(collection) {
            self.heat.lock().entry(collection).or_default().record(key, batch, Instant::now());
        }
        // Only now, so that a job which sees the change also sees the readings.
        let mut state = self.state.write();
        let held = state.get_mut(collection)?;
        held.changes.record(batch, index);
        held.has_fine_times |= batch.time.iter().any(|time| time % MILLI_NANOS != 0);
        Ok(())
    }

    /// The outer error is a fault of this replica.
    fn vacate(&self, collection: CollectionId) -> Result<Reply> {
        let is_unwritten = match self.state.read().get(collection) {
            Ok(held) if !held.writable().iter().any(KeyRange::is_all) => {
                return Ok(Err(self.stale().into()));
            }
            Ok(held) => held.changes.since(0).is_empty() && held.drafts.is_empty(),
            Err(Refusal::Unadopted) => return Ok(Err(Refusal::Unadopted)),
            Err(_dropped) => return Ok(Ok(())),
        };
        let all = KeyRange::all();
        let first = self.snapshot(collection, &[])?.documents(&all).next().transpose()?;
        if !is_unwritten || first.is_some() {
            let message = "the collection is not empty, and only an empty one takes a shard key; \
                           shard a new one, and copy into it with $merge";
            return Ok(Err(Error::Conflict(message.into()).into()));
        }
        self.drop_collection(collection);
        Ok(Ok(()))
    }

    fn drop_collection(&self, collection: CollectionId) {
        self.heat.lock().remove(&collection);
        let mut state = self.state.write();
        if !state.dropped.contains(&collection) {
            state.dropped.push(collection);
        }
        for held in state.held.extract_if(.., |held| held.holding.collection == collection) {
            let drafts = held.drafts.iter().map(|draft| draft.area);
            drafts.chain(held.areas.all()).for_each(|area| self.replica.drop_collection(area));
        }
    }
}

/// The outer error is a fault of this replica.
fn decode_batch(payload: &[u8]) -> Result<Reply<Batch>> {
    match sonde_engine::decode_batch(payload) {
        Ok(batch) => Ok(Ok(batch)),
        // The log is checksummed, so the sender built it wrong and every member agrees.
        Err(error @ sonde_engine::Error::Corrupt(_)) => Ok(Err(Error::from(error).into())),
        Err(error) => Err(error.into()),
    }
}

impl StateMachine for Shard {
    fn replica(&self) -> &Replica {
        &self.replica
    }

    fn apply(&self, index: u64, entry: &[u8]) -> Result<Reply> {
        let (command, payload) = record::decode(entry)?;
        Ok(match command {
            Command::Adopt { holding } => {
                self.state.write().adopt(holding);
                Ok(())
            }
            Command::WriteReadings { collection, fence } => {
                decode_batch(payload)?.and_then(|batch| {
                    self.admit(collection, Some(&batch), fence)?;
                    self.tapped(collection, entry, || {
                        self.write_readings(index, collection, &batch)
                    })
                })
            }
            Command::CorrectReadings { collection } => {
                self.correct(index, collection, entry, payload)?
            }
            Command::DeleteBuckets { collection, buckets } => {
                self.delete_buckets(index, collection, entry, &buckets)?
            }
            Command::WriteDocuments { collection, fence } => {
                self.admit(collection, None, fence).and_then(|()| {
                    self.change_documents(index, collection, entry, || {
                        self.write_documents(collection, payload)
                    })
                })
            }
            Command::SwapDocuments { collection, written, guard } => {
                let checked = match self.admit(collection, None, None) {
                    Ok(()) => self.check_swaps(collection, payload, written, guard)?,
                    Err(refusal) => Err(refusal),
                };
                checked.and_then(|writes| {
                    self.change_documents(index, collection, entry, || {
                        self.write_documents(collection, writes)
                    })
                })
            }
            Command::ExtendDraft { collection, draft } => {
                match self.admit(collection, None, None) {
                    Ok(()) => self.extend_draft(collection, draft, payload)?,
                    refused => refused,
                }
            }
            Command::Publish { collection, draft, pages, ids, epoch } => {
                self.admit(collection, None, None).and_then(|()| {
                    self.change_documents(index, collection, entry, || {
                        self.publish(collection, (draft, pages), ids, epoch)
                    })
                })
            }
            Command::Abandon { draft } => {
                self.abandon(draft);
                Ok(())
            }
            Command::Drop { collection } => {
                self.drop_collection(collection);
                Ok(())
            }
            Command::Vacate { collection } => self.vacate(collection)?,
            Command::HandOff { collection, attempt, step: Step::Copy { cleared } } => {
                self.copy((collection, attempt), cleared, payload)?
            }
            Command::Expire { collection, expiry } => self.expire(collection, expiry),
            Command::HandOff { collection, attempt, step: Step::CopyRemnants } => {
                self.copy_remnants((collection, attempt), payload)
            }
            Command::HandOff { collection, attempt, step: Step::Correct } => {
                self.copy_corrections((collection, attempt), payload)?
            }
            Command::HandOff { collection, attempt, step: Step::DeleteBuckets { buckets } } => {
                self.copy_deletion((collection, attempt), &buckets)?
            }
            Command::HandOff { collection, attempt, step } => {
                self.hand_off(index, (collection, attempt), step)
            }
        })
    }

    fn save(&self) -> Result<Vec<u8>> {
        record::encode(&*self.state.read(), &[])
    }

    fn restore(&self, saved: &[u8]) -> Result<()> {
        *self.state.write() = record::decode(saved)?.0;
        Ok(())
    }
}
