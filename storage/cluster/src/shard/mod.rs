//! A shard's replicated state: its data, and which ranges of each collection it owns.

mod areas;
mod changes;
mod documents;
mod fence;
mod snapshot;
mod state;

use std::sync::Arc;

use bson::oid::ObjectId;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use sonde_engine::{Replica, Tally};
use sonde_model::{Batch, CollectionId, KeyRange, MILLI_NANOS, ShardId};

use self::areas::Areas;
pub use self::fence::{Epoch, Fence};
pub use self::snapshot::ShardSnapshot;
pub(crate) use self::state::Holding;
use self::state::State;
use crate::error::{Error, Result};
use crate::raft::{Machine, Refusal, Reply};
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
}

pub(crate) struct Shard {
    id: ShardId,
    replica: Replica,
    state: RwLock<State>,
}

impl Shard {
    pub fn new(id: ShardId, replica: Replica) -> Self {
        Self { id, replica, state: RwLock::default() }
    }

    pub fn collections(&self) -> Vec<CollectionId> {
        self.state.read().held.iter().map(|held| held.holding.collection).collect()
    }

    /// Each draft, and how many entries have added to it.
    pub fn drafts(&self) -> Vec<(ObjectId, u32)> {
        let state = self.state.read();
        state.held.iter().flat_map(|held| &held.drafts).map(|it| (it.id, it.pages)).collect()
    }

    pub fn tally(&self, collection: CollectionId) -> Result<Tally> {
        let areas = self.state.read().get(collection).map(|held| held.areas.all());
        let mut total = Tally::default();
        for area in areas.unwrap_or_default() {
            total += self.replica.tally(area)?;
        }
        Ok(total)
    }

    /// The five-minute buckets that changed after log index `seen`, each with its last change.
    pub fn changes(&self, collection: CollectionId, seen: u64) -> Vec<(i64, u64)> {
        self.state.read().get(collection).map(|held| held.changes.since(seen)).unwrap_or_default()
    }

    pub fn has_fine_times(&self, collection: CollectionId) -> bool {
        self.state.read().get(collection).is_ok_and(|held| held.has_fine_times)
    }

    /// A snapshot, provided that the shard owns all of `ranges` at that same instant.
    pub fn snapshot(
        &self,
        collection: CollectionId,
        ranges: &[KeyRange],
    ) -> Result<ShardSnapshot<'_>> {
        let state = self.state.read();
        let owns = |holding: &Holding, range| holding.ranges.iter().any(|own| own.covers(range));
        let areas = match state.get(collection) {
            Ok(held) if ranges.iter().all(|range| owns(&held.holding, range)) => held.areas.clone(),
            Ok(_) => return Err(self.stale()),
            Err(Refusal::Error(error)) => return Err(error),
            // A shard adopts its ranges with their first write, so until then they are empty.
            Err(Refusal::Unadopted) => Arc::new(Areas::new(collection)),
        };
        Ok(ShardSnapshot { data: self.replica.snapshot(), areas })
    }

    fn stale(&self) -> Error {
        Error::Stale(format!("shard {} does not own those devices; try again", self.id))
    }

    fn pass(&self, collection: CollectionId, fence: Option<Fence>) -> Reply {
        let Some(fence) = fence else { return Ok(()) };
        Ok(self.state.write().get_mut(collection)?.fences.pass(&fence)?)
    }

    fn write_readings(&self, index: u64, collection: CollectionId, batch: &Batch) -> Reply {
        let Holding { shard_key, ranges, .. } = self.state.read().get(collection)?.holding.clone();
        let owns_each = |key| KeyRange::locate(&Vec::from_iter(&ranges), key, batch).is_some();
        if !shard_key.is_some_and(|key| ranges.iter().any(KeyRange::is_all) || owns_each(key)) {
            return Err(self.stale().into());
        }
        self.replica.write_readings(collection, batch);
        // Only now, so that a job which sees the change also sees the readings.
        let mut state = self.state.write();
        let held = state.get_mut(collection)?;
        held.changes.record(batch, index);
        held.has_fine_times |= batch.time.iter().any(|time| time % MILLI_NANOS != 0);
        Ok(())
    }

    fn drop_collection(&self, collection: CollectionId) {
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

impl Machine for Shard {
    fn replica(&self) -> &Replica {
        &self.replica
    }

    fn apply(&self, index: u64, command: &[u8]) -> Result<Reply> {
        let (command, payload) = record::decode(command)?;
        match command {
            Command::Adopt { holding } => self.state.write().adopt(holding),
            Command::WriteReadings { collection, fence } => {
                return match sonde_engine::decode_batch(payload) {
                    Ok(batch) => Ok(self
                        .pass(collection, fence)
                        .and_then(|()| self.write_readings(index, collection, &batch))),
                    // The log is checksummed, so the sender built it wrong and every member agrees.
                    Err(error @ sonde_engine::Error::Corrupt(_)) => {
                        Ok(Err(Error::from(error).into()))
                    }
                    Err(error) => Err(error.into()),
                };
            }
            Command::WriteDocuments { collection, fence } => {
                let passed = self.pass(collection, fence);
                return Ok(passed.and_then(|()| self.write_documents(collection, payload)));
            }
            Command::ExtendDraft { collection, draft } => {
                return self.extend_draft(collection, draft, payload);
            }
            Command::Publish { collection, draft, pages, ids, epoch } => {
                return Ok(self.publish(collection, (draft, pages), ids, epoch));
            }
            Command::Abandon { draft } => self.abandon(draft),
            Command::Drop { collection } => self.drop_collection(collection),
        }
        Ok(Ok(()))
    }

    fn save(&self) -> Result<Vec<u8>> {
        record::encode(&*self.state.read(), &[])
    }

    fn restore(&self, saved: &[u8]) -> Result<()> {
        *self.state.write() = record::decode(saved)?.0;
        Ok(())
    }
}
