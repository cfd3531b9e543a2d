//! The other nodes: where they are, whether they answer, and what they last said of themselves.

use crate::clock::Instant;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bson::oid::ObjectId;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::transport::{Connection, Lane, Request, Transport};
use super::{Method, Responses, single};
use crate::disk_space::Shortage;
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId, NodeId};

/// A node that has answered no ping for this long is down. Raft takes about as long to elect.
pub(crate) const PING_TIMEOUT: Duration = Duration::from_millis(1500);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What a node says of itself in answer to a ping.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeReport {
    /// The groups whose primary it is, each with the term.
    pub leads: Vec<(GroupId, u64)>,
    /// It is not stopping, and has been in touch with the others for a while, both ways.
    pub is_fit: bool,
    pub is_stopping: bool,
    pub stopped: Vec<StoppedReplica>,
    #[serde(default)]
    pub shortage: Option<Shortage>,
}

/// A member that a fault has stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoppedReplica {
    pub group: GroupId,
    pub member: MemberId,
    pub why: String,
    /// Its files are gone, so there is nothing to lose by replacing it.
    pub is_lost: bool,
}

struct Peer {
    connection: Connection,
    /// Its address in the catalog. One that the node itself reports is used until this changes.
    recorded: String,
    run: Option<ObjectId>,
    answered: Option<Instant>,
    /// Why the last ping failed.
    last_error: Option<String>,
    report: NodeReport,
    /// When it last pinged this node.
    called: Option<Instant>,
}

fn is_recent(event: Option<Instant>) -> bool {
    event.is_some_and(|at| at.elapsed() < PING_TIMEOUT)
}

impl Peer {
    fn is_up(&self) -> bool {
        self.last_error.is_none() && is_recent(self.answered)
    }

    fn move_to(&mut self, address: &str, transport: &dyn Transport) {
        if self.connection.address != address
            && let Ok(connection) = Connection::new(transport, address)
        {
            self.connection = connection;
        }
    }
}

pub(crate) struct Peers {
    pub cluster: String,
    /// `None` on a router.
    pub own: Option<NodeId>,
    known: RwLock<BTreeMap<NodeId, Peer>>,
    transport: Arc<dyn Transport>,
}

impl Peers {
    pub fn new(cluster: String, own: Option<NodeId>, transport: Arc<dyn Transport>) -> Self {
        Self { cluster, own, known: RwLock::default(), transport }
    }

    /// Follows the catalog's list of nodes.
    pub fn record(&self, nodes: &[(NodeId, &str, Option<ObjectId>)]) {
        let mut known = self.known.write();
        known.retain(|id, _| nodes.iter().any(|node| node.0 == *id));
        for &(id, address, run) in nodes.iter().filter(|node| Some(node.0) != self.own) {
            let recorded = address.to_owned();
            if let Some(peer) = known.get_mut(&id) {
                peer.run = run;
                if std::mem::replace(&mut peer.recorded, recorded) != address {
                    peer.move_to(address, &*self.transport);
                }
            } else if let Ok(connection) = Connection::new(&*self.transport, address) {
                let (answered, last_error, report, called) = Default::default();
                known.insert(
                    id,
                    Peer { connection, recorded, run, answered, last_error, report, called },
                );
            }
        }
    }

    /// Uses the address that a node reports, which the catalog may not have recorded yet.
    pub fn locate(&self, node: NodeId, address: &str) {
        self.known.write().entry(node).and_modify(|peer| peer.move_to(address, &*self.transport));
    }

    pub fn note_call(&self, node: NodeId) {
        self.known.write().entry(node).and_modify(|peer| peer.called = Some(Instant::now()));
    }

    pub fn note_ping(&self, node: NodeId, outcome: Result<NodeReport>) {
        let mut known = self.known.write();
        let Some(peer) = known.get_mut(&node) else { return };
        match outcome {
            Ok(report) => {
                if peer.last_error.take().is_some() {
                    tracing::info!("node {node} at {} is up", peer.connection.address);
                }
                (peer.answered, peer.report) = (Some(Instant::now()), report);
            }
            Err(error) => {
                if peer.last_error.replace(error.to_string()).is_none() {
                    tracing::warn!("node {node} is down: {error}");
                }
            }
        }
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        Some(node) == self.own || self.known.read().get(&node).is_some_and(Peer::is_up)
    }

    /// Picks something out of the report of each other node that is up.
    pub fn reports<T>(&self, pick: impl Fn(&NodeReport) -> Option<T>) -> Vec<(NodeId, T)> {
        let known = self.known.read();
        let up = known.iter().filter(|(_, peer)| peer.is_up());
        up.filter_map(|(&id, peer)| Some((id, pick(&peer.report)?))).collect()
    }

    /// Whether calls go both ways with half or more of the nodes that it hears from at all.
    pub fn is_connected(&self) -> bool {
        let known = self.known.read();
        let ways =
            known.values().map(|peer| u8::from(peer.is_up()) + u8::from(is_recent(peer.called)));
        let count = |wanted: u8| ways.clone().filter(|&ways| ways == wanted).count();
        count(2) >= count(1).max(1)
    }

    /// Fails with [`Error::Unavailable`] only if the node has done nothing.
    pub async fn call<M: Method>(
        self: &Arc<Self>,
        node: NodeId,
        request: &M,
    ) -> Result<M::Response> {
        single(self.open(node, request)?).await
    }

    /// Starts a call. Its responses end with an error if the node stops answering.
    pub fn open<M: Method>(
        self: &Arc<Self>,
        node: NodeId,
        request: &M,
    ) -> Result<Responses<M::Response>> {
        let lane = request.lane();
        let (connection, run) = match self.known.read().get(&node) {
            Some(peer) if lane == Lane::Control || peer.is_up() => {
                (peer.connection.clone(), peer.run)
            }
            Some(peer) => {
                return Err(Error::Unavailable(format!("{} is down", peer.connection.address)));
            }
            None => return Err(Error::Unavailable(format!("node {node} is not known here"))),
        };
        let incarnation = run.map(|run| Bytes::from_owner(run.bytes())).unwrap_or_default();
        let cluster = self.cluster.clone();
        let header = Request { cluster, to: node.0, incarnation, ..Request::default() };
        let mut responses = connection.call(header, request);
        let mut timeout = self.clone().timeout(node, lane).boxed().fuse();
        let silent = move |()| {
            Some(Err(Error::OutcomeUnknown(format!(
                "{} has stopped answering",
                connection.address
            ))))
        };
        let watched = stream::poll_fn(move |context| match responses.poll_next_unpin(context) {
            Poll::Pending => timeout.poll_unpin(context).map(&silent),
            ready => ready,
        });
        Ok(watched.boxed())
    }

    /// Resolves when a call to the node should be given up.
    async fn timeout(self: Arc<Self>, node: NodeId, lane: Lane) {
        if lane == Lane::Control {
            return tokio::time::sleep(PING_TIMEOUT).await;
        }
        while self.known.read().get(&node).is_some_and(|peer| is_recent(peer.answered)) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
