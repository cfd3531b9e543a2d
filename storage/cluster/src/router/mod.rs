//! Finds the node that serves a request, sends it there, and tries again through elections.
//!
//! A write to a shard takes this path:
//!
//! ```text
//! delivery::deliver    the shard, by the cached chunk map; again with a newer map if that is stale
//! Router::submit       a request id, so that a retry applies once
//! Router::call_primary the node that leads the shard; again while there is an election
//! Propose::handle      on that node: waits for memory and disk, then for the Raft commit
//! ```
//!
//! The map is only advice. What a shard owns is part of its own replicated state, and it refuses the
//! rest as [`crate::Error::Stale`]. A read takes a [`Route`] to a member, and opens it there.

mod calls;
pub(crate) mod delivery;
pub(crate) mod propose;
pub(crate) mod read;
mod retries;
pub(crate) mod stats;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

pub use self::propose::WriteConcern;
pub use self::read::{ReadFrom, Route, ShardReader};
pub use self::retries::Retries;
pub use self::stats::{ChunkStats, weigh};
use crate::catalog::Catalog;
use crate::clock::Instant;
use crate::host::Host;
use crate::ids::NodeId;
use crate::shard::Fence;

/// It is cheap to clone, and each clone has its own deadline, write concern and fence.
#[derive(Clone)]
pub struct Router {
    pub(crate) host: Arc<Host>,
    deadline: Option<Instant>,
    retry_timeout: Option<Duration>,
    concern: WriteConcern,
    /// Set if writes are noted here, to be confirmed later, in place of waiting for every voter.
    unconfirmed: Option<propose::Unconfirmed>,
    pub(crate) fence: Option<Fence>,
}

impl Router {
    pub(crate) fn new(host: Arc<Host>) -> Self {
        Self {
            host,
            deadline: None,
            retry_timeout: None,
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
    pub fn with_patience(&self, retry_timeout: Option<Duration>) -> Self {
        Self { retry_timeout, ..self.clone() }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn with_concern(&self, concern: WriteConcern) -> Self {
        Self { concern, ..self.clone() }
    }

    /// Writes through it or its clones return at a majority, and [`Self::await_concern`] waits for the rest.
    pub fn deferring_concern(&self) -> Self {
        Self { unconfirmed: Some(Arc::default()), ..self.clone() }
    }

    /// Its writes fail with [`crate::Error::Fenced`] at a shard that a higher epoch has written to.
    pub fn with_fence(&self, fence: Fence) -> Self {
        Self { fence: Some(fence), ..self.clone() }
    }

    /// What this node itself has.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// `None` on a node that is only a router.
    pub fn node_id(&self) -> Option<NodeId> {
        self.host.peers.own
    }

    /// Whether this is that node, or that node has just answered a ping.
    pub fn is_up(&self, node: NodeId) -> bool {
        self.host.peers.is_up(node)
    }

    /// The cached catalog. Changes made through other nodes take a moment to reach it, and their
    /// sources' and jobs' progress may not until [`Self::latest_catalog`].
    pub fn catalog(&self) -> Arc<Catalog> {
        self.host.cache.get()
    }

    pub fn watch_catalog(&self) -> watch::Receiver<Arc<Catalog>> {
        self.host.cache.watch()
    }
}
