//! The other nodes: where they are, whether they answer, and what they last said of themselves.
//!
//! Only the control lane has a time limit, since elsewhere a slow answer is back-pressure. Every
//! node pings every data node instead, and a call is given up when its node falls silent.

mod link;

#[allow(clippy::all)]
pub(crate) mod wire {
    tonic::include_proto!("sonde.peer.v1");
}

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bson::oid::ObjectId;
use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::RwLock;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tonic::transport::ClientTlsConfig;

pub use self::link::Frames;
pub(crate) use self::link::{Lane, Link};
use self::wire::Question;
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId, NodeId};
use crate::record;

/// A node that has answered no ping for this long is down. Raft takes about as long to elect.
pub(crate) const SILENCE: Duration = Duration::from_millis(1500);
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// What a node says of itself in answer to a ping.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    /// The groups whose primary it is, each with the term.
    pub leads: Vec<(GroupId, u64)>,
    /// It is not stopping, and has been in touch with the others for a while, both ways.
    pub is_fit: bool,
    pub is_stopping: bool,
    pub stopped: Vec<Stopped>,
    #[serde(default)]
    pub shortage: Option<crate::room::Shortage>,
}

/// A member that a fault has stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stopped {
    pub group: GroupId,
    pub member: MemberId,
    pub why: String,
    /// Its files are gone, so there is nothing to lose by replacing it.
    pub is_lost: bool,
}

struct Peer {
    link: Link,
    /// The catalog's address for it, which its own word overrides until the catalog changes.
    recorded: String,
    run: Option<ObjectId>,
    answered: Option<Instant>,
    /// Why the last ping failed.
    trouble: Option<String>,
    report: Report,
    /// When it last pinged this node.
    called: Option<Instant>,
}

fn is_recent(event: Option<Instant>) -> bool {
    event.is_some_and(|at| at.elapsed() < SILENCE)
}

impl Peer {
    fn is_up(&self) -> bool {
        self.trouble.is_none() && is_recent(self.answered)
    }

    fn move_to(&mut self, address: &str, tls: Option<&ClientTlsConfig>) {
        if self.link.address != address
            && let Ok(link) = Link::new(address, tls)
        {
            self.link = link;
        }
    }
}

pub(crate) struct Peers {
    pub cluster: String,
    /// `None` on a router.
    pub own: Option<NodeId>,
    known: RwLock<BTreeMap<NodeId, Peer>>,
    tls: Option<ClientTlsConfig>,
}

impl Peers {
    pub fn new(cluster: String, own: Option<NodeId>) -> Self {
        Self { cluster, own, known: RwLock::default(), tls: None }
    }

    pub fn with_tls(self, tls: Option<ClientTlsConfig>) -> Self {
        Self { tls, ..self }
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
                    peer.move_to(address, self.tls.as_ref());
                }
            } else if let Ok(link) = Link::new(address, self.tls.as_ref()) {
                let (answered, trouble, report, called) = Default::default();
                known.insert(id, Peer { link, recorded, run, answered, trouble, report, called });
            }
        }
    }

    /// Notes a node's own word on where it is, which may come before the catalog can record it.
    pub fn locate(&self, node: NodeId, address: &str) {
        self.known.write().entry(node).and_modify(|peer| peer.move_to(address, self.tls.as_ref()));
    }

    pub fn note_call(&self, node: NodeId) {
        self.known.write().entry(node).and_modify(|peer| peer.called = Some(Instant::now()));
    }

    pub fn note_ping(&self, node: NodeId, outcome: Result<Report>) {
        let mut known = self.known.write();
        let Some(peer) = known.get_mut(&node) else { return };
        match outcome {
            Ok(report) => {
                if peer.trouble.take().is_some() {
                    tracing::info!("node {node} at {} is up", peer.link.address);
                }
                (peer.answered, peer.report) = (Some(Instant::now()), report);
            }
            Err(error) => {
                if peer.trouble.replace(error.to_string()).is_none() {
                    tracing::warn!("node {node} is down: {error}");
                }
            }
        }
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        Some(node) == self.own || self.known.read().get(&node).is_some_and(Peer::is_up)
    }

    /// Picks something out of the report of each other node that is up.
    pub fn reports<T>(&self, pick: impl Fn(&Report) -> Option<T>) -> Vec<(NodeId, T)> {
        let known = self.known.read();
        let up = known.iter().filter(|(_, peer)| peer.is_up());
        up.filter_map(|(&id, peer)| Some((id, pick(&peer.report)?))).collect()
    }

    /// Whether calls go both ways with half or more of the nodes that it hears from at all.
    pub fn is_in_touch(&self) -> bool {
        let known = self.known.read();
        let ways =
            known.values().map(|peer| u8::from(peer.is_up()) + u8::from(is_recent(peer.called)));
        let count = |wanted: u8| ways.clone().filter(|&ways| ways == wanted).count();
        count(2) >= count(1).max(1)
    }

    pub fn question(
        &self,
        to: Option<NodeId>,
        topic: &str,
        header: &impl Serialize,
        payloads: Vec<Bytes>,
    ) -> Result<Question> {
        let run = to.and_then(|node| self.known.read().get(&node)?.run);
        let run = run.map(|run| Bytes::from_owner(run.bytes())).unwrap_or_default();
        let (cluster, to) = (self.cluster.clone(), to.map_or(0, |node| node.0));
        Ok(Question {
            cluster,
            to,
            topic: topic.into(),
            header: record::wrap(header)?,
            payloads,
            run,
        })
    }

    fn link(&self, node: NodeId, lane: Lane) -> Result<Link> {
        match self.known.read().get(&node) {
            Some(peer) if lane == Lane::Control || peer.is_up() => Ok(peer.link.clone()),
            Some(peer) => Err(Error::Unavailable(format!("{} is down", peer.link.address))),
            None => Err(Error::Unavailable(format!("node {node} is not known here"))),
        }
    }

    /// Resolves once the node has been silent for too long.
    async fn silence(&self, node: NodeId, address: &str) -> Error {
        while self.known.read().get(&node).is_some_and(|peer| is_recent(peer.answered)) {
            tokio::time::sleep(LOOK_EVERY).await;
        }
        silent(address)
    }

    /// Fails with [`Error::Unavailable`] only if the node has done nothing.
    pub async fn call<T: DeserializeOwned>(
        &self,
        node: NodeId,
        lane: Lane,
        (topic, header): (&str, &impl Serialize),
        payloads: Vec<Bytes>,
    ) -> Result<T> {
        let link = self.link(node, lane)?;
        let question = self.question(Some(node), topic, header, payloads)?;
        let given_up = async {
            match lane {
                Lane::Bulk => self.silence(node, &link.address).await,
                Lane::Control => {
                    tokio::time::sleep(SILENCE).await;
                    silent(&link.address)
                }
            }
        };
        tokio::select! {
            biased;
            body = link.call(lane, question) => record::unwrap(&body?),
            error = given_up => Err(error),
        }
    }

    pub async fn open(
        self: std::sync::Arc<Self>,
        node: NodeId,
        topic: &str,
        request: Bytes,
    ) -> Result<Frames> {
        let link = self.link(node, Lane::Bulk)?;
        let question = self.question(Some(node), topic, &(), vec![request])?;
        let frames = tokio::select! {
            biased;
            frames = link.open(question) => frames?,
            error = self.silence(node, &link.address) => return Err(error),
        };
        let watched =
            stream::try_unfold((frames, self, link), move |(mut frames, this, link)| async move {
                let frame = tokio::select! {
                    biased;
                    frame = frames.next() => frame.transpose()?,
                    error = this.silence(node, &link.address) => return Err(error),
                };
                Ok(frame.map(|frame| (frame, (frames, this, link))))
            });
        Ok(watched.boxed())
    }
}

fn silent(address: &str) -> Error {
    Error::OutcomeUnknown(format!("{address} has stopped answering"))
}
