//! The catalog: what exists in the cluster, and where.
//!
//! It is a Raft group of its own. A [`Change`] is a log entry, and [`Catalog::after`] makes the next
//! version of the catalog from it. Versions are immutable, and share what has not changed. Every
//! node caches the latest that it has heard of, and others bring it up to date with a
//! [`CatalogDelta`].
//!
//! Work follows what has changed. Each collection and each [record](records) has a key of its own in
//! the catalog's replica, and says when it last changed. So creating the thousandth collection sends
//! one collection to the other nodes, and has the next flush write one.

mod backup;
mod cache;
mod change;
mod chunks;
mod collections;
mod delta;
pub(crate) mod expiry_clock;
mod format_2;
mod loss;
mod machine;
mod records;
mod recovery;
mod retention;
mod topology;

use std::sync::Arc;

use bson::{DateTime, Document};
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, Namespace};

pub(crate) use self::backup::{has_no_migration_between, restored, stop_expiry, with_progress_of};
pub(crate) use self::cache::CatalogCache;
pub use self::change::Change;
pub use self::chunks::{Balancing, EndedMigration, Migration, ShardRecord, ZoneRange};
pub use self::collections::{Collection, Collections};
pub(crate) use self::delta::{CatalogDelta, Position};
pub(crate) use self::format_2::upgrade;
pub use self::loss::Loss;
pub(crate) use self::machine::CatalogMachine;
pub use self::records::{Entity, Record, RecordUpdate, References};
pub(crate) use self::recovery::{Holdings, recovered};
pub use self::topology::{MAX_REPLICAS, MAX_SHARDS, NodeRecord, Placement};
use crate::error::{Error, Result};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    pub cluster_id: String,
    /// The ids that the cluster had before each `sonde recover`.
    #[serde(default)]
    pub(crate) former_ids: Vec<String>,
    /// What every node can read: see [`crate::version`].
    #[serde(default = "first_version")]
    pub cluster_version: u32,
    /// The log index of its last change.
    pub(crate) version: u64,
    /// Counts the changes other than to records' progress. Pings pass on only those.
    #[serde(rename = "layout")]
    pub(crate) generation: u32,
    /// The version that last removed a collection or a record. Format 2 did not record it.
    #[serde(default = "format_2::unknown_version")]
    last_removal: u64,
    /// How many members a shard has once there are that many nodes.
    pub replicas: u32,
    pub nodes: Vec<NodeRecord>,
    pub shards: Vec<ShardRecord>,
    /// The catalog's, then each shard's.
    pub(crate) placements: Vec<Placement>,
    pub collections: Collections,
    /// In order of kind and name.
    #[serde(default)]
    records: Vec<Arc<Record>>,
    pub balancing: Balancing,
    /// The last record of the time that [expiry goes by](expiry_clock). Format 2 has none.
    #[serde(default)]
    pub(crate) expiry_time: Option<DateTime>,
    next_id: u32,
    /// How many nodes have ever joined.
    nodes_joined: u32,
    shards_made: u32,
    /// These three are only in format 2, and [`upgrade`] empties them.
    #[serde(default, skip_serializing)]
    users: Vec<Document>,
    #[serde(default, skip_serializing)]
    sources: Vec<Document>,
    #[serde(default, skip_serializing)]
    jobs: Vec<Document>,
}

fn first_version() -> u32 {
    crate::version::FIRST
}

impl Catalog {
    pub fn collection(&self, name: &Namespace) -> Option<&Arc<Collection>> {
        self.collections.named(name)
    }

    /// The collection of that name, or the error to show.
    pub fn existing(&self, name: &Namespace) -> Result<&Arc<Collection>> {
        self.collection(name).ok_or_else(|| {
            Error::NotFound(format!("there is no collection {name}; see `sonde collection list`"))
        })
    }

    pub fn collection_with(&self, id: CollectionId) -> Result<&Arc<Collection>> {
        let dropped = || Error::NotFound("the collection has been dropped".into());
        self.collections.with_id(id).ok_or_else(dropped)
    }

    /// Rises with every change but one of progress.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// A number above all earlier ids of collections, migrations and records. An update of a record
    /// that uses a collection takes it, so it can be that record's id or epoch.
    pub fn next_id(&self) -> u32 {
        self.next_id
    }

    fn take_id(&mut self) -> u32 {
        self.next_id += 1;
        self.next_id - 1
    }

    /// The generation that the change being applied will have.
    fn stamp(&self) -> u32 {
        self.generation + 1
    }

    /// Whether it has never had a second node or a collection.
    pub(crate) fn is_unused(&self) -> bool {
        (self.nodes_joined, self.next_id) == (1, 0)
    }

    /// Whether the id once named a collection that has since been dropped.
    pub(crate) fn has_dropped(&self, id: CollectionId) -> bool {
        id.0 < self.next_id && self.collections.with_id(id).is_none()
    }
}
