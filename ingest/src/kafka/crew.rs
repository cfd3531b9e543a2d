//! This node's members, one for each source, and its answers about them to other nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sonde_cluster::rpc::Method;
use sonde_cluster::{Error, NodeId, Router};
use tokio::sync::watch;

use super::BROKER_PATIENCE;
use super::member::{Member, Order, Phase};
use super::stalls::Skip;
use super::status::Report;
use crate::Source;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Request {
    Report,
    /// The source has been removed. The answer is empty, and comes once its member writes no more.
    Stop {
        source: u32,
    },
    /// The catalog of that layout has the source paused. The answer is as for `Stop`.
    Pause {
        source: u32,
        layout: u32,
    },
    /// For the member that holds the partition. The answer is empty, and comes at once.
    Skip {
        source: u32,
        skip: Skip,
    },
}

impl Method for Request {
    const NAME: &str = "sources";
    type Response = Vec<Report>;
}

#[derive(Default)]
struct Roll {
    /// By source id.
    members: BTreeMap<u32, Arc<Member>>,
    /// Word of a removal may come before the catalog that shows it.
    removed: BTreeSet<u32>,
}

#[derive(Clone)]
pub(super) struct Crew {
    router: Router,
    roll: Arc<Mutex<Roll>>,
    is_closed: watch::Sender<bool>,
}

impl Crew {
    pub(super) fn start(router: Router) -> Self {
        let (is_closed, mut closing) = watch::channel(false);
        let mut catalog = router.watch_catalog();
        let crew = Self { router, roll: Arc::default(), is_closed };
        let served = crew.clone();
        crew.router.serve(move |request, _| {
            let crew = served.clone();
            async move { Ok(crew.serve(request).await) }
        });
        let this = crew.clone();
        tokio::spawn(async move {
            loop {
                this.follow_catalog();
                tokio::select! {
                    Ok(()) = catalog.changed() => {}
                    _ = closing.changed() => return,
                }
            }
        });
        crew
    }

    /// Starts and stops members to match the catalog. Returns all whose threads may still run.
    fn follow_catalog(&self) -> Vec<Arc<Member>> {
        let Roll { members, removed } = &mut *self.roll.lock();
        let (catalog, is_closed) = (self.router.catalog(), *self.is_closed.borrow());
        let own = self.router.node_id().and_then(|id| catalog.node(id));
        let mut wanted = BTreeSet::new();
        if let Some(node) = own.filter(|node| !node.is_leaving && !is_closed) {
            for source in catalog.records::<Source>().filter(|source| !removed.contains(&source.id))
            {
                let start = || Member::start(self.router.clone(), node.id, source.clone());
                members.entry(source.id).or_insert_with(start);
                wanted.insert(source.id);
            }
        }
        members.retain(|id, member| {
            if !wanted.contains(id) {
                *member.order.lock() = if is_closed { Order::Close } else { Order::Stop };
            }
            wanted.contains(id) || member.phase.has_changed().is_ok()
        });
        members.values().cloned().collect()
    }

    pub(super) async fn close(&self) {
        self.is_closed.send_replace(true);
        await_stops(self.follow_catalog()).await;
    }

    /// Fails if the node is down, or falls silent.
    pub(super) async fn ask(&self, node: NodeId, request: Request) -> Result<Vec<Report>, Error> {
        self.router.call(node, request).await
    }

    async fn serve(&self, request: Request) -> Vec<Report> {
        match request {
            Request::Report => {
                let running = self.follow_catalog().into_iter().filter(|it| !it.is_stopping());
                let report = |it: Arc<Member>| tokio::task::spawn_blocking(move || Report::of(&it));
                join_all(running.map(report)).await.into_iter().flatten().collect()
            }
            Request::Stop { source } => {
                self.roll.lock().removed.insert(source);
                let mut members = self.follow_catalog();
                members.retain(|member| member.source.id == source);
                await_stops(members).await;
                Vec::new()
            }
            Request::Skip { source, skip } => {
                for member in self.follow_catalog().iter().filter(|it| it.source.id == source) {
                    if member.health.stalls().iter().any(|stall| stall.is_corrupt_at(&skip.at)) {
                        member.skips.lock().push(skip.clone());
                    }
                }
                Vec::new()
            }
            Request::Pause { source, layout } => {
                // Pings bring it, from the node that asks if from no other.
                self.router.watch_catalog().wait_for(|it| it.generation() >= layout).await.ok();
                let member = self.follow_catalog().into_iter().find(|it| it.source.id == source);
                if let Some(member) = member {
                    await_pause(&member).await;
                }
                Vec::new()
            }
        }
    }
}

async fn await_stops(members: Vec<Arc<Member>>) {
    let mut phases: Vec<_> = members.into_iter().map(|member| member.phase.clone()).collect();
    for phase in &mut phases {
        // An error means that the thread has ended, which is as good.
        phase.wait_for(|phase| *phase != Phase::Writing).await.ok();
    }
    // A last commit that is lost costs only a short replay.
    let ends = async {
        for phase in &mut phases {
            while phase.changed().await.is_ok() {}
        }
    };
    tokio::time::timeout(BROKER_PATIENCE, ends).await.ok();
}

/// It also returns if the source is resumed first.
async fn await_pause(member: &Member) {
    let (mut phase, mut catalog) = (member.phase.clone(), member.router.watch_catalog());
    while member.is_paused() && *phase.borrow_and_update() == Phase::Writing {
        tokio::select! {
            changed = phase.changed() => if changed.is_err() { return },
            Ok(()) = catalog.changed() => {}
        }
    }
    // Once it has left its group, the group's offsets can be reset.
    let left = async { phase.wait_for(|phase| *phase != Phase::Leaving).await.is_ok() };
    tokio::time::timeout(BROKER_PATIENCE, left).await.ok();
}
