//! What a node knows of its own state in the cluster.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;

use crate::clock::Instant;
use crate::error::{Error, Result};

/// A change in who answers counts only after this long, so that a busy moment moves no primary.
const CONNECTIVITY_DELAY: Duration = Duration::from_secs(2);
/// How long one call from another cluster is remembered.
const FOREIGN_CALL_MEMORY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct NodeState {
    stopping_since: OnceLock<Instant>,
    /// Whether calls go both ways with the other nodes, and since when.
    connectivity: Mutex<Option<(bool, Instant)>>,
    /// When another cluster last took this one-node cluster for a node of its own.
    last_foreign_call: Mutex<Option<Instant>>,
    /// Whether another node has seen this one further on than its folder is.
    pub is_outdated: AtomicBool,
    /// What the node that has replaced this one's cluster said.
    pub superseded: OnceLock<String>,
    /// Why it has not started its replicas, if it is waiting to.
    pub waiting: Mutex<Option<String>>,
}

impl NodeState {
    pub fn begin_stopping(&self) {
        self.stopping_since.get_or_init(Instant::now);
    }

    pub fn stopping_for(&self) -> Option<Duration> {
        self.stopping_since.get().map(Instant::elapsed)
    }

    pub fn note_connectivity(&self, is_connected: bool) {
        let mut connectivity = self.connectivity.lock();
        if connectivity.is_none_or(|(was, _)| was != is_connected) {
            *connectivity = Some((is_connected, Instant::now()));
        }
    }

    /// Whether it is connected, once that has stayed the same for a while.
    fn steady_connectivity(&self) -> Option<bool> {
        let (is_connected, since) = (*self.connectivity.lock())?;
        (since.elapsed() >= CONNECTIVITY_DELAY).then_some(is_connected)
    }

    /// Whether others may make it a primary.
    pub fn is_fit(&self) -> bool {
        self.stopping_for().is_none()
            && self.waiting.lock().is_none()
            && self.steady_connectivity() == Some(true)
    }

    /// Whether it should find another primary for each group that it leads.
    pub fn should_yield(&self) -> bool {
        self.stopping_for().is_some() || self.steady_connectivity() == Some(false)
    }

    pub fn note_foreign_call(&self) {
        if self.last_foreign_call.lock().replace(Instant::now()).is_none()
            && let Err(error) = self.check_own_cluster()
        {
            tracing::error!("{error}");
        }
    }

    /// Fails if this node seems to have founded a cluster by mistake, in place of joining one.
    pub fn check_own_cluster(&self) -> Result<()> {
        match self.last_foreign_call.lock().is_some_and(|at| at.elapsed() < FOREIGN_CALL_MEMORY) {
            false => Ok(()),
            true => Err(Error::Conflict(
                "this node has founded a cluster of its own, but nodes of another expect one of \
                 theirs at its address, so it serves nothing. If its disk was replaced, restart \
                 it with --join and the address of one of them; if not, give it another --listen"
                    .into(),
            )),
        }
    }
}
