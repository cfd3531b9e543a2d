//! Pings carry everything that nodes learn about each other without asking: who is up and where,
//! who leads what, and changes to the catalog.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use crate::catalog::{CatalogDelta, Position};
use crate::error::{Error, Result};
use crate::ids::NodeId;
use crate::router::Router;
use crate::rpc::{self, Connection, Lane, LogMark, Method, NodeReport, PING_TIMEOUT};

const PING_INTERVAL: Duration = Duration::from_millis(250);
/// A request that cannot find a primary asks for a ping at once, but gets none sooner than this.
const MIN_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub(crate) struct Ping {
    from: Option<NodeId>,
    address: String,
    known: Position,
    /// A call to an address, and not to a node, cannot check that node's folder.
    is_to_seed: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pong {
    from: Option<NodeId>,
    address: String,
    mark: Option<LogMark>,
    report: NodeReport,
    /// If the caller's catalog is older.
    delta: Option<CatalogDelta>,
}

impl Method for Ping {
    const NAME: &str = "ping";
    type Response = Pong;

    fn lane(&self) -> Lane {
        Lane::Control
    }
}

impl Ping {
    fn new(router: &Router) -> Self {
        let address = router.host.address.clone();
        Self {
            from: router.node_id(),
            address,
            known: Position::of(&router.catalog()),
            is_to_seed: false,
        }
    }

    pub async fn handle(self, router: Router) -> Result<Pong> {
        let node = &router.host;
        if let Some(caller) = self.from {
            node.peers.locate(caller, &self.address);
            if !self.is_to_seed {
                node.peers.note_call(caller);
            }
        }
        if self.known.generation > router.catalog().generation {
            node.ping_now.notify_one();
        }
        let groups = node.replicas.groups();
        let report = NodeReport {
            leads: groups.iter().filter_map(|group| Some((group.id, group.leads()?))).collect(),
            is_fit: node.state.is_fit() && node.replicas.shortage().is_none(),
            is_stopping: node.state.stopping_for().is_some(),
            stopped: node.replicas.stopped(),
            damaged: node.replicas.damaged(),
            shortage: node.replicas.shortage(),
        };
        let catalog = router.catalog();
        let delta = (catalog.generation > self.known.generation)
            .then(|| CatalogDelta::new(&catalog, self.known));
        // An unchecked copy must not be remembered as the node's latest start.
        let mark = node.peers.witness.own_mark().filter(|_| node.state.waiting.lock().is_none());
        Ok(Pong { from: router.node_id(), address: node.address.clone(), mark, report, delta })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Node(NodeId),
    Seed(usize),
}

/// Pings every data node once, and waits for them.
pub(crate) async fn ping_all(router: &Router) {
    let nodes = others(router).into_iter();
    futures::future::join_all(nodes.map(|node| ping(router, node))).await;
}

/// The `seeds` are asked too while a node is down, in case all have moved.
pub(super) async fn run(router: Router, seeds: Vec<Connection>) -> Error {
    let (mut pings, mut awaited) = (JoinSet::new(), BTreeSet::new());
    loop {
        while let Some(Ok(answered)) = pings.try_join_next() {
            awaited.remove(&answered);
        }
        let nodes = others(&router);
        let asked = if nodes.iter().all(|&node| router.is_up(node)) { 0 } else { seeds.len() };
        for target in nodes.into_iter().map(Target::Node).chain((0..asked).map(Target::Seed)) {
            if awaited.insert(target) {
                let (router, seeds) = (router.clone(), seeds.clone());
                pings.spawn(async move {
                    match target {
                        Target::Node(node) => ping(&router, node).await,
                        Target::Seed(at) => drop(ask_seed(&router, &seeds[at]).await),
                    }
                    target
                });
            }
        }
        tokio::time::sleep(MIN_INTERVAL).await;
        router.host.state.note_connectivity(router.host.peers.is_connected());
        tokio::time::timeout(PING_INTERVAL, router.host.ping_now.notified()).await.ok();
    }
}

fn others(router: &Router) -> Vec<NodeId> {
    let catalog = router.catalog();
    let nodes: Vec<_> = catalog
        .nodes
        .iter()
        .map(|node| (node.id, node.address.as_str(), node.incarnation))
        .collect();
    router.host.peers.record(&nodes);
    nodes.iter().map(|node| node.0).filter(|&node| Some(node) != router.node_id()).collect()
}

async fn ping(router: &Router, node: NodeId) {
    let peers = &router.host.peers;
    let pong = peers.call(node, &Ping::new(router)).await;
    match &pong {
        Ok(pong) => peers.witness.note_answer(node, pong.mark),
        Err(Error::Superseded(why)) => drop(router.host.state.superseded.set(why.clone())),
        Err(_) => {}
    }
    peers.note_ping(node, pong.map(|pong| receive_pong(router, pong)));
}

async fn ask_seed(router: &Router, seed: &Connection) -> Result<()> {
    let ping = Ping { is_to_seed: true, ..Ping::new(router) };
    let pong = rpc::single(seed.call(router.host.peers.header(), &ping));
    if let Ok(pong) = tokio::time::timeout(PING_TIMEOUT, pong).await {
        receive_pong(router, pong?);
    }
    Ok(())
}

fn receive_pong(router: &Router, pong: Pong) -> NodeReport {
    router.host.cache.apply(pong.delta);
    pong.from.into_iter().for_each(|node| router.host.peers.locate(node, &pong.address));
    pong.report
}
