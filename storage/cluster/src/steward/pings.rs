//! Pings carry everything that nodes learn about each other without asking: who is up and where,
//! who leads what, and changes to the catalog.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use crate::catalog::News;
use crate::error::{Error, Result};
use crate::ids::NodeId;
use crate::peers::{Lane, Link, Report, SILENCE};
use crate::record;
use crate::router::Router;

const EVERY: Duration = Duration::from_millis(250);
/// However many requests are waiting for news.
const AT_MOST_EVERY: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub(crate) struct Ping {
    from: Option<NodeId>,
    address: String,
    layout: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pong {
    from: Option<NodeId>,
    address: String,
    report: Report,
    /// If the caller's catalog is older.
    news: Option<News>,
}

impl Ping {
    pub const TOPIC: &str = "ping";

    fn new(router: &Router) -> Self {
        let address = router.node.address.clone();
        Self { from: router.node_id(), address, layout: router.catalog().layout }
    }

    pub fn answer(self, router: &Router) -> Pong {
        let node = &router.node;
        if let Some(caller) = self.from {
            node.peers.locate(caller, &self.address);
            node.peers.note_call(caller);
        }
        if self.layout > router.catalog().layout {
            node.wants_news.notify_one();
        }
        let groups = node.members.groups();
        let report = Report {
            leads: groups.iter().filter_map(|group| Some((group.id, group.leads()?))).collect(),
            is_fit: node.standing.is_fit(),
            is_stopping: node.standing.stopping_for().is_some(),
            stopped: node.members.stopped(),
            shortage: node.members.shortage(),
        };
        let catalog = router.catalog();
        let news = (catalog.layout > self.layout).then(|| catalog.news_since(self.layout));
        Pong { from: router.node_id(), address: node.address.clone(), report, news }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Node(NodeId),
    Seed(usize),
}

/// Pings every data node once, and waits for them.
pub(crate) async fn greet(router: &Router) {
    let nodes = others(router).into_iter();
    futures::future::join_all(nodes.map(|node| ping(router, node))).await;
}

/// The `seeds` are asked too while a node is down, in case all have moved.
pub(super) async fn run(router: Router, seeds: Vec<Link>) -> Error {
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
        tokio::time::sleep(AT_MOST_EVERY).await;
        router.node.standing.note_touch(router.node.peers.is_in_touch());
        tokio::time::timeout(EVERY, router.node.wants_news.notified()).await.ok();
    }
}

fn others(router: &Router) -> Vec<NodeId> {
    let catalog = router.catalog();
    let nodes: Vec<_> =
        catalog.nodes.iter().map(|node| (node.id, node.address.as_str(), node.run)).collect();
    router.node.peers.record(&nodes);
    nodes.iter().map(|node| node.0).filter(|&node| Some(node) != router.node_id()).collect()
}

async fn ping(router: &Router, node: NodeId) {
    let peers = &router.node.peers;
    let pong = peers.call(node, Lane::Control, (Ping::TOPIC, &Ping::new(router)), vec![]).await;
    peers.note_ping(node, pong.map(|pong| take_news(router, pong)));
}

async fn ask_seed(router: &Router, seed: &Link) -> Result<()> {
    let question = router.node.peers.question(None, Ping::TOPIC, &Ping::new(router), vec![])?;
    if let Ok(answer) = tokio::time::timeout(SILENCE, seed.call(Lane::Control, question)).await {
        take_news(router, record::unwrap(&answer?)?);
    }
    Ok(())
}

fn take_news(router: &Router, pong: Pong) -> Report {
    router.node.cache.hear(pong.news);
    pong.from.into_iter().for_each(|node| router.node.peers.locate(node, &pong.address));
    pong.report
}
