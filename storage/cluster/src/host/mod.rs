//! What one node holds: its data folder, the replicas that run on it, and its share of the work of
//! keeping them (flushes, compactions, checkpoints for backups).
//!
//! Nothing here calls another node or changes the catalog. [`Replicas::follow`] is given a catalog,
//! starts the members that it places on this node, and deletes those that it has retired. A node
//! that is only a router has a [`Host`] too, with no disk and no replicas.

pub(crate) mod backup_leases;
mod catalog_copy;
mod flush_scheduler;
pub(crate) mod folder;
mod latency;
pub(crate) mod permissions;
mod replicas;
mod state;
mod traffic;

use std::path::PathBuf;
use std::sync::Arc;

use bson::DateTime;
use tokio::sync::Notify;

use self::backup_leases::Leases;
pub(crate) use self::flush_scheduler::FlushScheduler;
pub use self::latency::Latency;
pub(crate) use self::replicas::{Disk, Replicas};
use self::state::NodeState;
pub use self::traffic::{Protocol, Traffic, TrafficMeter, Writing};
use crate::catalog::expiry_clock::ExpiryClock;
use crate::catalog::{CatalogCache, Entity};
use crate::disk_space::Shortage;
use crate::error::Result;
use crate::ids::NodeId;
use crate::memory::MemoryBudget;
use crate::raft::{ClientSession, Group};
use crate::rpc::{Handlers, Peers};

pub struct Host {
    /// The node's whole budget, of which storage takes a little over half.
    pub memory: MemoryBudget,
    /// A folder for temporary files, on the data's disk if there is one.
    pub scratch: PathBuf,
    pub traffic: TrafficMeter,
    /// Where other nodes reach this one.
    pub(crate) address: String,
    pub(crate) cache: CatalogCache,
    pub(crate) peers: Arc<Peers>,
    pub(crate) handlers: Handlers,
    pub(crate) session: ClientSession,
    pub(crate) state: NodeState,
    /// Has the other nodes pinged now, since what is known of them has proved wrong.
    pub(crate) ping_now: Notify,
    pub(crate) backups: Leases,
    pub(crate) expiry_clock: ExpiryClock,
    pub(crate) flush_scheduler: Arc<FlushScheduler>,
    pub(crate) replicas: Arc<Replicas>,
}

/// What a node's replicas have yet to flush.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unflushed {
    pub head_bytes: u64,
    pub log_bytes: u64,
}

impl Host {
    /// The time that expiry goes by. It is never after this node's wall clock.
    pub fn expiry_time(&self) -> DateTime {
        self.expiry_clock.count(&self.cache.get()).min(crate::clock::now())
    }

    /// The user that [`folder::request_admin_reset`] has left in this node's folder.
    pub fn admin_reset<T: Entity>(&self) -> Result<Option<T>> {
        self.replicas.disk.as_ref().map_or(Ok(None), |disk| disk.folder.admin_reset())
    }

    pub fn clear_admin_reset(&self) -> Result<()> {
        self.replicas.disk.iter().try_for_each(|disk| disk.folder.clear_admin_reset())
    }

    pub fn unflushed(&self) -> Unflushed {
        let mut total = Unflushed::default();
        for group in self.replicas.groups() {
            let head = group.machine().replica().head_load();
            total.head_bytes += (head.active_bytes + head.frozen_bytes) as u64;
            total.log_bytes += group.unflushed_bytes();
        }
        total
    }

    /// Flushes every replica now, and compacts none.
    pub async fn flush(&self) -> Result<()> {
        for group in self.replicas.groups() {
            group.flush().await?;
        }
        Ok(())
    }

    pub(crate) fn disk(&self) -> Result<&Disk> {
        self.replicas.disk.as_ref().ok_or_else(|| crate::Error::storage("a router has no disk"))
    }

    /// A router keeps only temporary files there.
    pub fn data_folder(&self) -> PathBuf {
        self.scratch.parent().unwrap_or(&self.scratch).into()
    }

    /// The nodes that are up, and take no more data.
    pub fn full_nodes(&self) -> Vec<NodeId> {
        self.shortages().into_iter().map(|(node, _)| node).collect()
    }

    fn shortages(&self) -> Vec<(NodeId, Shortage)> {
        let mut all = self.peers.reports(|report| report.shortage);
        all.extend(self.peers.own.zip(self.replicas.shortage()));
        all
    }

    /// Whether the members of a group that are up and have room make a majority.
    pub(crate) fn has_majority_with_room(&self, group: &Group) -> bool {
        let (full, voters) = (self.full_nodes(), group.voters());
        let nodes = voters.iter().map(|voter| voter.node());
        2 * nodes.filter(|node| self.peers.is_up(*node) && !full.contains(node)).count()
            > voters.len()
    }

    /// What is wrong with each full disk of the nodes that `matter`.
    pub(crate) fn explain_full(&self, matter: impl Fn(NodeId) -> bool) -> Vec<String> {
        let catalog = self.cache.get();
        let full = self.shortages().into_iter().filter(|(node, _)| matter(*node));
        full.filter_map(|(node, it)| Some(it.explain(&catalog.node(node)?.address))).collect()
    }

    /// Whether this node's disk is down to its reserve, which temporary files must leave alone.
    pub fn is_short_of_disk(&self) -> bool {
        self.replicas.shortage().is_some()
    }
}
