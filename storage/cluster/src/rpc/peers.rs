//! The other nodes: where they are, whether they answer, and what they last said of themselves.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bson::oid::ObjectId;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::transport::{Connection, Lane, Request, Transport};
use super::{Method, Responses, Witness, single};
use crate::clock::Instant;
use crate::disk_space::Shortage;
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId, NodeId};
use crate::record;

/// A node that has answered no ping for this long is down. Raft takes about as long to elect.
pub(crate) const PING_TIMEOUT: Duration = Duration::from_millis(1500);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What a node says of itself in answer to a ping.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeReport {
    /// The groups whose primary it is, each with the term.
    pub leads: Vec<(GroupId, u64)>,
    /// Whether it may become a primary: it is not stopping, has room, and has had stable connections.
    pub is_fit: bool,
    pub is_stopping: bool,
    pub stopped: Vec<StoppedReplica>,
    /// The groups whose replicas here run, but have damaged blocks.
    pub damaged: Vec<GroupId>,
    pub shortage: Option<Shortage>,
}

impl NodeReport {
    /// Whether its replica of a group, if it has one, runs and is not known to be damaged.
    pub fn is_sound(&self, group: GroupId) -> bool {
        !self.damaged.contains(&group) && self.stopped.iter().all(|it| it.group != group)
    }
}

/// A member that a fault has stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct StoppedReplica {
    pub group: GroupId,
    pub member: MemberId,
    pub why: String,
    /// Its files are gone, so there is nothing to lose by replacing it.
    pub is_lost: bool,
    /// It met a damaged block.
    pub is_damaged: bool,
}

struct Peer {
    connection: Connection,
    /// Its address in the catalog. One that the node itself reports is used until this changes.
    catalog_address: String,
    /// The id of its latest start, which calls carry to detect an outdated copy of its folder.
    incarnation: Option<ObjectId>,
    /// When it last answered this node's ping.
    last_pong: Option<Instant>,
    /// Why the last ping failed.
    last_error: Option<String>,
    report: NodeReport,
    /// When it last pinged this node.
    last_ping: Option<Instant>,
}

fn is_recent(event: Option<Instant>) -> bool {
    event.is_some_and(|at| at.elapsed() < PING_TIMEOUT)
}

impl Peer {
    fn new(connection: Connection, incarnation: Option<ObjectId>) -> Self {
        Self {
            catalog_address: connection.address.clone(),
            connection,
            incarnation,
            last_pong: None,
            last_error: None,
            report: NodeReport::default(),
            last_ping: None,
        }
    }

    fn is_up(&self) -> bool {
        self.last_error.is_none() && is_recent(self.last_pong)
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
    /// The cluster versions that this node can take part in.
    pub versions: RangeInclusive<u32>,
    pub witness: Witness,
    known: RwLock<BTreeMap<NodeId, Peer>>,
    transport: Arc<dyn Transport>,
}

impl Peers {
    pub fn new(
        cluster: String,
        own: Option<NodeId>,
        versions: RangeInclusive<u32>,
        witness: Witness,
        transport: Arc<dyn Transport>,
    ) -> Self {
        Self { cluster, own, versions, witness, known: RwLock::default(), transport }
    }

    /// Follows the catalog's list of nodes.
    pub fn record(&self, nodes: &[(NodeId, &str, Option<ObjectId>)]) {
        let mut known = self.known.write();
        known.retain(|id, _| nodes.iter().any(|node| node.0 == *id));
        for &(id, address, incarnation) in nodes.iter().filter(|node| Some(node.0) != self.own) {
            if let Some(peer) = known.get_mut(&id) {
                peer.incarnation = incarnation;
                if std::mem::replace(&mut peer.catalog_address, address.into()) != address {
                    peer.move_to(address, &*self.transport);
                }
            } else if let Ok(connection) = Connection::new(&*self.transport, address) {
                known.insert(id, Peer::new(connection, incarnation));
            }
        }
    }

    /// Uses the address that a node reports, which the catalog may not have recorded yet.
    pub fn locate(&self, node: NodeId, address: &str) {
        self.known.write().entry(node).and_modify(|peer| peer.move_to(address, &*self.transport));
    }

    pub fn note_call(&self, node: NodeId) {
        self.known.write().entry(node).and_modify(|peer| peer.last_ping = Some(Instant::now()));
    }

    pub fn note_ping(&self, node: NodeId, outcome: Result<NodeReport>) {
        let mut known = self.known.write();
        let Some(peer) = known.get_mut(&node) else { return };
        match outcome {
            Ok(report) => {
                if peer.last_error.take().is_some() {
                    tracing::info!("node {node} at {} is up", peer.connection.address);
                }
                peer.last_pong = Some(Instant::now());
                peer.report = report;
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

    /// Whether a node has pinged this one since it started, and so has checked its folder.
    pub fn has_been_pinged_by(&self, node: NodeId) -> bool {
        self.known.read().get(&node).is_some_and(|peer| peer.last_ping.is_some())
    }

    /// The header of a call to whichever node of this cluster has an address.
    pub fn header(&self) -> Request {
        Request {
            cluster: self.cluster.clone(),
            version: *self.versions.end(),
            ..Request::default()
        }
    }

    /// Applies `pick` to the last report of each other node that is up.
    pub fn reports<T>(&self, pick: impl Fn(&NodeReport) -> Option<T>) -> Vec<(NodeId, T)> {
        let known = self.known.read();
        let up = known.iter().filter(|(_, peer)| peer.is_up());
        up.filter_map(|(&id, peer)| Some((id, pick(&peer.report)?))).collect()
    }

    /// Whether pings go both ways with at least half of the nodes that this one has any contact with.
    pub fn is_connected(&self) -> bool {
        let known = self.known.read();
        let ways =
            known.values().map(|peer| u8::from(peer.is_up()) + u8::from(is_recent(peer.last_ping)));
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
        let (connection, incarnation) = match self.known.read().get(&node) {
            Some(peer) if lane == Lane::Control || peer.is_up() => {
                (peer.connection.clone(), peer.incarnation)
            }
            Some(peer) => {
                return Err(Error::Unavailable(format!("{} is down", peer.connection.address)));
            }
            None => return Err(Error::Unavailable(format!("node {node} is not known here"))),
        };
        let incarnation = incarnation.map(|id| Bytes::from_owner(id.bytes())).unwrap_or_default();
        let witnessed = self.witness.seen(node).as_ref().map(record::wrap).transpose()?;
        let witnessed = witnessed.unwrap_or_default();
        let header = Request { to: node.0, incarnation, witnessed, ..self.header() };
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
        while self.known.read().get(&node).is_some_and(|peer| is_recent(peer.last_pong)) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
