//! What a shard replicates beside its data. The serialized names are part of the on-disk format.

use std::sync::Arc;

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use sonde_engine::Replica;
use sonde_model::{Batch, CollectionId, Expiry, KeyRange, OnConflict, Region, ShardKey};

use super::changes::Changes;
use super::fence::Fences;
use super::fields::Fields;
use super::keyspaces::KeyspaceMap;
use crate::error::Error;
use crate::raft::{Refusal, Reply};

#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    #[serde(rename = "held")]
    pub collections: Vec<CollectionState>,
    /// Remembered so that a late write cannot bring a collection back.
    pub dropped: Vec<CollectionId>,
    #[serde(rename = "areas_made")]
    keyspaces_made: u32,
}

impl State {
    pub fn position(&self, collection: CollectionId) -> Reply<usize> {
        match self.collections.iter().position(|it| it.ownership.collection == collection) {
            Some(at) => Ok(at),
            None if self.dropped.contains(&collection) => {
                Err(Error::Stale("the collection has been dropped".into()).into())
            }
            None => Err(Refusal::Unadopted),
        }
    }

    pub fn adopt(&mut self, ownership: Ownership) {
        if let Err(Refusal::Unadopted) = self.position(ownership.collection) {
            self.collections.push(CollectionState {
                keyspaces: Arc::new(KeyspaceMap::new(ownership.collection)),
                ownership,
                changes: Changes::default(),
                has_fine_times: false,
                staged: Vec::new(),
                epoch: 0,
                fences: Fences::default(),
                outgoing: None,
                incoming: None,
                received: Attempt::default(),
                expiry: Expiry::NONE,
                documents_changed_at: 0,
                removed_at: 0,
                last_guard: None,
                fields: Fields::of_empty_collection(),
            });
        }
    }

    /// Keyspaces take their ids from the upper half, which the catalog never reaches.
    pub fn new_keyspace(&mut self) -> CollectionId {
        self.keyspaces_made += 1;
        CollectionId((1 << 31) + self.keyspaces_made)
    }
}

/// The ranges that a shard owns of a collection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ownership {
    pub collection: CollectionId,
    /// `None` for a plain collection.
    pub shard_key: Option<ShardKey>,
    #[serde(default = "OnConflict::of_format_2")]
    pub on_conflict: OnConflict,
    /// Sorted, and not touching.
    pub ranges: Vec<KeyRange>,
}

impl Ownership {
    pub fn owns(&self, range: &KeyRange) -> bool {
        let at = self.ranges.partition_point(|own| own.max <= range.min);
        self.ranges.get(at).is_some_and(|own| own.covers(range))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct CollectionState {
    #[serde(rename = "holding")]
    pub ownership: Ownership,
    pub changes: Changes,
    /// Whether any reading's time has been finer than a millisecond.
    pub has_fine_times: bool,
    #[serde(rename = "areas")]
    pub keyspaces: Arc<KeyspaceMap>,
    #[serde(rename = "drafts")]
    pub staged: Vec<StagedRange>,
    /// The highest epoch of a job or an alert that has written here. Lower ones are refused.
    pub epoch: u32,
    pub fences: Fences,
    pub outgoing: Option<Outgoing>,
    pub incoming: Option<Incoming>,
    /// The latest attempt to bring a range here. Earlier ones are refused.
    pub received: Attempt,
    /// The watermarks advance through the log, so every replica refuses the same writes.
    #[serde(default)]
    pub expiry: Expiry,
    /// The log index that last changed a plain collection's documents, or brought them here.
    #[serde(default)]
    pub documents_changed_at: u64,
    /// The log index that last corrected or deleted readings, or brought a range here.
    #[serde(default)]
    pub removed_at: u64,
    #[serde(default)]
    pub last_guard: Option<LastInsert>,
    #[serde(default)]
    pub fields: Fields,
}

impl CollectionState {
    /// The ranges that take writes.
    pub fn writable(&self) -> Vec<KeyRange> {
        let frozen = self.outgoing.iter().filter(|outgoing| outgoing.phase == Phase::Frozen);
        let frozen: Vec<_> = frozen.map(|outgoing| outgoing.range.clone()).collect();
        KeyRange::without(&self.ownership.ranges, &frozen)
    }

    /// Refuses a writer that a later epoch has replaced.
    pub fn enter_epoch(&mut self, epoch: Option<u32>) -> Reply {
        if epoch.is_some_and(|epoch| epoch < self.epoch) {
            return Err(Error::Conflict("a newer run has taken over".into()).into());
        }
        self.epoch = epoch.unwrap_or(self.epoch);
        Ok(())
    }

    /// Refuses a batch that was decoded by older watermarks, and has readings below these.
    pub fn check_unexpired(&self, batch: &Batch) -> Reply {
        if self.expiry == Expiry::NONE || !batch.time.iter().any(|&it| self.expiry.refuses(it)) {
            return Ok(());
        }
        let message = format!(
            "some of the readings are before {}, and have expired (--keep-raw); send them again \
             to store the others, or leave those out",
            self.expiry.raw
        );
        Err(Error::Conflict(message).into())
    }

    pub fn advance_expiry(&mut self, replica: &Replica, expiry: Expiry) {
        if !self.expiry.has_reached(expiry) {
            self.expiry = self.expiry.join(expiry);
            self.changes.forget_before(self.expiry.summaries);
            replica.expire(self.ownership.collection, self.expiry);
        }
    }

    /// Makes `ids` the documents of a keyspace, or none, and deletes the keyspaces left unused.
    pub fn point_at(&mut self, replica: &Replica, ids: KeyRange, keyspace: Option<CollectionId>) {
        let unused = Arc::make_mut(&mut self.keyspaces).replace(ids, keyspace);
        unused.into_iter().for_each(|keyspace| replica.drop_collection(keyspace));
    }

    /// Deletes one staged range, or all of them.
    pub fn discard_staged(&mut self, replica: &Replica, id: Option<ObjectId>) {
        let discarded = self.staged.extract_if(.., |staged| id.is_none_or(|id| id == staged.id));
        discarded.for_each(|staged| replica.drop_collection(staged.keyspace));
    }

    pub fn delete_range(&mut self, replica: &Replica, range: KeyRange) {
        match self.ownership.shard_key {
            Some(key) => {
                replica.delete_region(self.ownership.collection, Region::new(key, vec![range]))
            }
            None => {
                self.discard_staged(replica, None);
                self.point_at(replica, range, None);
            }
        }
    }

    pub fn range_metadata(&self) -> RangeMetadata {
        let Self { has_fine_times, epoch, expiry, last_guard, .. } = *self;
        RangeMetadata { fences: self.fences.clone(), has_fine_times, epoch, expiry, last_guard }
    }

    pub fn absorb(&mut self, replica: &Replica, metadata: RangeMetadata) {
        self.fences.absorb(metadata.fences);
        self.has_fine_times |= metadata.has_fine_times;
        self.epoch = self.epoch.max(metadata.epoch);
        self.last_guard = metadata.last_guard;
        self.advance_expiry(replica, metadata.expiry);
    }
}

/// What migrates with a range, besides its data.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RangeMetadata {
    fences: Fences,
    has_fine_times: bool,
    epoch: u32,
    #[serde(default)]
    expiry: Expiry,
    #[serde(default)]
    last_guard: Option<LastInsert>,
}

/// Documents that no reader sees until they are published.
#[derive(Serialize, Deserialize)]
pub(super) struct StagedRange {
    pub id: ObjectId,
    #[serde(rename = "area")]
    pub keyspace: CollectionId,
    /// How many entries have added to it.
    pub pages: u32,
}

/// The last log entry that inserted into a collection under an [`super::InsertGuard`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LastInsert {
    pub(super) guard: ObjectId,
    /// Tells apart the entries of one guard, since another writer may search between them.
    pub(super) sequence: u32,
}

/// A migration's id, and which try at it this is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub migration: u32,
    pub number: u32,
}

/// The donor's last migration of a collection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Outgoing {
    pub attempt: Attempt,
    pub range: KeyRange,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Phase {
    Copying,
    Frozen,
    Released { bytes: u64 },
    Withdrawn,
}

/// A range that is arriving, which no reader sees.
#[derive(Serialize, Deserialize)]
pub(super) struct Incoming {
    pub range: KeyRange,
    pub changes: Changes,
    pub is_sealed: bool,
}
