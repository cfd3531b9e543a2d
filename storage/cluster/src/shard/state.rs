//! What a shard keeps beside its data.

use std::sync::Arc;

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Expiry, KeyRange, OnConflict, ShardKey};

use super::areas::Areas;
use super::changes::Changes;
use super::documents::LastInsert;
use super::fence::Fences;
use super::handoff::{Attempt, Incoming, Outgoing};
use crate::error::Error;
use crate::raft::Refusal;

/// A shard's part of a collection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Holding {
    pub collection: CollectionId,
    /// `None` for a plain collection.
    pub shard_key: Option<ShardKey>,
    #[serde(default = "OnConflict::of_format_2")]
    pub on_conflict: OnConflict,
    /// Sorted, and not touching.
    pub ranges: Vec<KeyRange>,
}

impl Holding {
    pub fn owns(&self, range: &KeyRange) -> bool {
        let at = self.ranges.partition_point(|own| own.max <= range.min);
        self.ranges.get(at).is_some_and(|own| own.covers(range))
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Held {
    pub holding: Holding,
    pub changes: Changes,
    /// Whether any reading's time has been finer than a millisecond.
    pub has_fine_times: bool,
    pub areas: Arc<Areas>,
    pub drafts: Vec<Draft>,
    /// The highest epoch that has published here. Lower ones are refused.
    pub epoch: u32,
    pub fences: Fences,
    pub outgoing: Option<Outgoing>,
    pub incoming: Option<Incoming>,
    /// The latest attempt to bring a range here. Earlier ones are refused.
    pub received: Attempt,
    #[serde(default)]
    pub expiry: Expiry,
    /// The log index that last changed a plain collection's documents, or brought them here.
    #[serde(default)]
    pub documents_changed_at: u64,
    #[serde(default)]
    pub last_guard: Option<LastInsert>,
}

/// Documents that no reader sees until they are published.
#[derive(Serialize, Deserialize)]
pub(super) struct Draft {
    pub id: ObjectId,
    pub area: CollectionId,
    /// How many entries have added to it.
    pub pages: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    pub held: Vec<Held>,
    /// Remembered so that a late write cannot bring a collection back.
    pub dropped: Vec<CollectionId>,
    areas_made: u32,
}

impl State {
    fn position(&self, collection: CollectionId) -> Result<usize, Refusal> {
        match self.held.iter().position(|held| held.holding.collection == collection) {
            Some(at) => Ok(at),
            None if self.dropped.contains(&collection) => {
                Err(Error::Stale("the collection has been dropped".into()).into())
            }
            None => Err(Refusal::Unadopted),
        }
    }

    pub fn get(&self, collection: CollectionId) -> Result<&Held, Refusal> {
        Ok(&self.held[self.position(collection)?])
    }

    pub fn get_mut(&mut self, collection: CollectionId) -> Result<&mut Held, Refusal> {
        self.position(collection).map(|at| &mut self.held[at])
    }

    pub fn adopt(&mut self, holding: Holding) {
        if let Err(Refusal::Unadopted) = self.position(holding.collection) {
            let (areas, changes) = (Arc::new(Areas::new(holding.collection)), Changes::default());
            self.held.push(Held {
                holding,
                changes,
                has_fine_times: false,
                areas,
                drafts: Vec::new(),
                epoch: 0,
                fences: Fences::default(),
                outgoing: None,
                incoming: None,
                received: Attempt::default(),
                expiry: Expiry::NONE,
                documents_changed_at: 0,
                last_guard: None,
            });
        }
    }

    /// Areas take their ids from the upper half, which the catalog never reaches.
    pub fn new_area(&mut self) -> CollectionId {
        self.areas_made += 1;
        CollectionId((1 << 31) + self.areas_made)
    }
}
