//! The way in to the cluster: it finds the shards for each write and read, on whichever node.

mod admin;
mod buckets;
mod calls;
mod chunks;
mod clock;
mod corrections;
mod disks;
mod documents;
mod health;
mod jobs;
mod nodes;
mod propose;
mod read;
mod retention;
mod retries;
mod sizes;
mod status;
mod swaps;
mod traffic;
mod users;
mod warnings;
mod weights;
mod write;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

pub(crate) use self::calls::{Call, dispatch};
pub use self::documents::Draft;
pub use self::health::Unflushed;
pub use self::jobs::Revision;
pub(crate) use self::nodes::Join;
pub use self::propose::WriteConcern;
pub use self::read::{ReadFrom, Route, ShardReader};
pub use self::retries::Retries;
pub use self::status::{ClusterStatus, GroupStatus, MemberStatus, NodeStatus, Role, ShardStatus};
pub use self::swaps::Swap;
pub use self::traffic::{Door, Traffic, Writing};
pub use self::weights::ChunkWeight;
pub(crate) use self::weights::{FindCuts, Weigh};
use crate::backup::Leases;
use crate::catalog::{Catalog, CatalogCache};
use crate::expiry_clock::ExpiryClock;
use crate::ids::NodeId;
use crate::members::Members;
use crate::memory::MemoryBudget;
use crate::peers::Peers;
use crate::raft::Tickets;
use crate::shard::Fence;
use crate::standing::Standing;
use crate::upkeep::Upkeep;

/// The parts of a node.
pub(crate) struct Parts {
    pub address: String,
    pub memory: MemoryBudget,
    pub scratch: PathBuf,
    pub cache: CatalogCache,
    pub peers: Arc<Peers>,
    pub tickets: Tickets,
    pub doors: traffic::Doors,
    pub standing: Standing,
    /// Has the other nodes pinged now, since what is known of them has proved wrong.
    pub wants_news: Notify,
    pub backups: Leases,
    pub expiry_clock: ExpiryClock,
    pub upkeep: Arc<Upkeep>,
    pub members: Arc<Members>,
}

/// It is cheap to clone, and each clone has its own deadline, write concern and fence.
#[derive(Clone)]
pub struct Router {
    pub(crate) node: Arc<Parts>,
    deadline: Option<Instant>,
    patience: Option<Duration>,
    concern: WriteConcern,
    /// If there is one, writes go on it in place of waiting for every voter.
    unconfirmed: Option<propose::Unconfirmed>,
    fence: Option<Fence>,
}

impl Router {
    pub(crate) fn new(node: Parts) -> Self {
        Self {
            node: Arc::new(node),
            deadline: None,
            patience: None,
            concern: WriteConcern::Majority,
            unconfirmed: None,
            fence: None,
        }
    }

    /// Retries through elections until then. With none, it gives up 15 s after a first failure.
    pub fn until(&self, deadline: Option<Instant>) -> Self {
        Self { deadline, ..self.clone() }
    }

    /// Gives a call up this long after its first failure, if that is before the deadline.
    pub fn with_patience(&self, patience: Option<Duration>) -> Self {
        Self { patience, ..self.clone() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn with_concern(&self, concern: WriteConcern) -> Self {
        Self { concern, ..self.clone() }
    }

    /// Its writes and its clones' return at a majority, and [`Self::await_concern`] waits for the rest.
    pub fn deferring_concern(&self) -> Self {
        Self { unconfirmed: Some(Arc::default()), ..self.clone() }
    }

    /// Its writes fail with [`crate::Error::Fenced`] at a shard that a higher epoch has written to.
    pub fn with_fence(&self, fence: Fence) -> Self {
        Self { fence: Some(fence), ..self.clone() }
    }

    /// `None` on a node that is only a router.
    pub fn node_id(&self) -> Option<NodeId> {
        self.node.peers.own
    }

    /// Whether this is that node, or that node has just answered a ping.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.node.peers.is_up(node)
    }

    /// The node's whole budget, of which storage takes a little over half.
    pub fn memory(&self) -> &MemoryBudget {
        &self.node.memory
    }

    /// A folder for temporary files, on the data's disk if there is one.
    pub fn scratch(&self) -> PathBuf {
        self.node.scratch.clone()
    }

    /// The cached catalog. Changes made through other nodes take a moment to reach it, and their
    /// sources' and jobs' progress may not until [`Self::sync`].
    pub fn catalog(&self) -> Arc<Catalog> {
        self.node.cache.get()
    }

    pub fn watch_catalog(&self) -> watch::Receiver<Arc<Catalog>> {
        self.node.cache.watch()
    }
}
