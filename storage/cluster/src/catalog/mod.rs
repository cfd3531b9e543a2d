//! The catalog: what exists in the cluster, and where.

mod cache;
mod change;
mod chunks;
mod delta;
pub(crate) mod expiry_clock;
mod machine;
mod restored;
mod retention;
mod topology;
mod users;

use std::sync::Arc;

use bson::{Bson, DateTime, Document, doc};
use serde::{Deserialize, Serialize};
use sonde_model::{ChunkMap, CollectionId, KeyRange, Namespace, Point, ReadingsSpec};

pub(crate) use self::cache::CatalogCache;
pub use self::change::Change;
pub use self::chunks::{Balancing, Migration, Move, ShardRecord, ZoneRange};
pub(crate) use self::delta::CatalogDelta;
pub(crate) use self::machine::CatalogMachine;
pub use self::topology::Placement;
pub use self::topology::{MAX_REPLICAS, MAX_SHARDS, NodeRecord};
pub use self::users::{ALL_DATABASES, Right, User, UserChange};
use crate::error::{Error, Result};
use crate::ids::NodeId;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    pub cluster_id: String,
    /// The log index of its last change.
    pub(crate) version: u64,
    /// Counts the changes other than to sources' and jobs' progress. Nodes pass on only those.
    pub(crate) layout: u32,
    /// How many members a shard has once there are that many nodes.
    pub replicas: u32,
    pub nodes: Vec<NodeRecord>,
    pub shards: Vec<ShardRecord>,
    /// The catalog's, then each shard's.
    pub(crate) placements: Vec<Placement>,
    /// In order of name.
    pub collections: Vec<Arc<Collection>>,
    pub sources: Vec<Source>,
    pub jobs: Vec<Job>,
    pub balancing: Balancing,
    /// In order of name.
    #[serde(default)]
    pub users: Vec<User>,
    /// Whether every node makes its clients sign in. Format 2 did not record it.
    #[serde(default)]
    pub requires_auth: Option<bool>,
    /// The last record of the time that [expiry goes by](crate::catalog::expiry_clock). Format 2 has none.
    #[serde(default)]
    pub(crate) expiry_time: Option<DateTime>,
    /// For the next collection, source, job, epoch or migration.
    next_id: u32,
    /// How many nodes have ever joined.
    nodes_joined: u32,
    shards_made: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collection {
    pub id: CollectionId,
    pub name: Namespace,
    /// `None` for a plain collection.
    pub spec: Option<ReadingsSpec>,
    /// `None` until the first write to a ranged key shows where to cut it.
    pub chunks: Option<ChunkMap>,
    /// Sorted and disjoint. Chunks begin and end where they do.
    pub zones: Vec<ZoneRange>,
    /// Whether it was made from a shard key alone, so that its first insert may name its fields.
    #[serde(default)]
    pub is_tentative: bool,
    /// The layout that last changed it.
    pub(crate) stamp: u32,
}

impl Collection {
    /// A point as users write it. A plain collection has only the two ends.
    pub fn bound(&self, point: &Point) -> Document {
        match &self.spec {
            Some(spec) => spec.bound(point),
            None if *point == Point::min() => doc! { "_id": Bson::MinKey },
            None => doc! { "_id": Bson::MaxKey },
        }
    }

    /// A range, for the log.
    pub(crate) fn describe(&self, range: &KeyRange) -> String {
        let [min, max] =
            [&range.min, &range.max].map(|it| Bson::from(self.bound(it)).into_relaxed_extjson());
        format!("{} from {min} to {max}", self.name)
    }
}

/// A stream that feeds a collection. Of its two documents, the catalog reads only the ranks that
/// [`crate::Router::record_progress`] describes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    /// Never reused.
    pub id: u32,
    pub name: String,
    pub collection: Namespace,
    /// Rises when its consumer group has begun to count its generations anew.
    pub era: u32,
    #[serde(default)]
    pub is_paused: bool,
    pub settings: Document,
    pub progress: Document,
}

/// A pipeline that keeps one collection up to date from another. The catalog keeps its two
/// documents without reading them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    /// Never reused.
    pub id: u32,
    pub name: String,
    pub from: Namespace,
    pub into: Namespace,
    /// Rises each time that a runner takes the job on, which fences the earlier ones.
    pub epoch: u32,
    /// The node that took it on last.
    pub runner: Option<NodeId>,
    pub settings: Document,
    pub progress: Document,
}

impl Catalog {
    pub fn job(&self, name: &str) -> Result<&Job> {
        let missing = || Error::NotFound(format!("there is no job {name:?}; see `sonde job list`"));
        self.jobs.iter().find(|job| job.name == name).ok_or_else(missing)
    }

    /// The job whose output a collection is.
    pub fn job_into(&self, name: &Namespace) -> Option<&Job> {
        self.jobs.iter().find(|job| job.into == *name)
    }

    pub fn collection(&self, name: &Namespace) -> Option<&Arc<Collection>> {
        self.position(name).ok().map(|at| &self.collections[at])
    }

    pub fn source(&self, name: &str) -> Option<&Source> {
        self.sources.iter().find(|source| source.name == name)
    }

    /// Rises with every change but one of progress.
    pub fn layout(&self) -> u32 {
        self.layout
    }

    /// Whether it has never had a second node or a collection.
    pub(crate) fn is_unused(&self) -> bool {
        (self.nodes_joined, self.next_id) == (1, 0)
    }

    /// Whether the id once named a collection that has since been dropped.
    pub(crate) fn has_dropped(&self, id: CollectionId) -> bool {
        id.0 < self.next_id && self.collections.iter().all(|collection| collection.id != id)
    }

    fn position(&self, name: &Namespace) -> std::result::Result<usize, usize> {
        self.collections.binary_search_by(|collection| collection.name.cmp(name))
    }
}
