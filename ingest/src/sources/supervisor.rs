//! Keeps one consumer running for each source in the catalog, and answers other nodes about them.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sonde_cluster::Router;
use sonde_cluster::rpc::Method;
use tokio::sync::watch;

use super::brokers;
use super::status::Report;
use crate::source::member::{BROKER_TIMEOUT, Command, Member, Phase};
use crate::source::record::Source;
use crate::source::stall::Skip;

/// Only `Report` is answered with reports.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Request {
    Report,
    /// The catalog of this generation has the source paused, removed or changed. The answer comes
    /// once its consumer writes no more as it did.
    AwaitStop {
        source: u32,
        generation: u32,
    },
    Skip {
        source: u32,
        skip: Skip,
    },
}

impl Method for Request {
    const NAME: &str = "sources";
    type Response = Vec<Report>;
}

#[derive(Clone)]
pub(super) struct ConsumerSupervisor {
    router: Router,
    /// By source id.
    members: Arc<Mutex<BTreeMap<u32, Arc<Member>>>>,
    is_closed: watch::Sender<bool>,
}

impl ConsumerSupervisor {
    pub(super) fn start(router: Router) -> Self {
        let (is_closed, mut closing) = watch::channel(false);
        let mut catalog = router.watch_catalog();
        let supervisor = Self { router, members: Arc::default(), is_closed };
        let this = supervisor.clone();
        supervisor.router.serve(move |request, _| this.clone().serve(request).map(Ok));
        let this = supervisor.clone();
        tokio::spawn(async move {
            loop {
                this.reconcile();
                tokio::select! {
                    Ok(()) = catalog.changed() => {}
                    _ = closing.changed() => return,
                }
            }
        });
        supervisor
    }

    /// Starts and stops consumers to match the catalog. Returns all whose threads may still run.
    fn reconcile(&self) -> BTreeMap<u32, Arc<Member>> {
        let mut members = self.members.lock();
        let catalog = self.router.catalog();
        let is_closed = *self.is_closed.borrow();
        let node = self.router.node_id().and_then(|id| catalog.node(id));
        let node = node.filter(|node| !node.is_leaving && !is_closed);
        if let Some(node) = node {
            for source in catalog.records::<Source>() {
                let start = || brokers::start(self.router.clone(), node.id, source.clone());
                members.entry(source.id).or_insert_with(start);
            }
        }
        members.retain(|&id, member| {
            let is_wanted = node.is_some() && catalog.records::<Source>().any(|it| it.id == id);
            if !is_wanted {
                *member.command.lock() = if is_closed { Command::Shutdown } else { Command::Stop };
            }
            is_wanted || member.phase.has_changed().is_ok()
        });
        members.clone()
    }

    pub(super) async fn close(&self) {
        self.is_closed.send_replace(true);
        join_all(self.reconcile().into_values().map(await_stop)).await;
    }

    async fn serve(self, request: Request) -> Vec<Report> {
        match request {
            Request::Report => {
                let running = self.reconcile().into_values().filter(|it| !it.is_stopping());
                let report = |it: Arc<Member>| tokio::task::spawn_blocking(move || Report::of(&it));
                return join_all(running.map(report)).await.into_iter().flatten().collect();
            }
            Request::AwaitStop { source, generation } => {
                // Pings bring that catalog, from the node that asks if from no other.
                self.router.watch_catalog().wait_for(|it| it.generation() >= generation).await.ok();
                if let Some(member) = self.reconcile().remove(&source) {
                    await_stop(member).await;
                }
            }
            Request::Skip { source, skip } => {
                if let Some(member) = self.reconcile().get(&source)
                    && member.health.stalls.lock().iter().any(|it| it.is_corrupt_at(&skip.at))
                {
                    member.skips.lock().push(skip);
                }
            }
        }
        Vec::new()
    }
}

/// Waits until a stopped or paused consumer writes no more, or is resumed, or until a changed one
/// has ended its session.
async fn await_stop(member: Arc<Member>) {
    let mut phase = member.phase.clone();
    let mut catalog = member.router.watch_catalog();
    let is_overdue =
        |phase: Phase| matches!(phase, Phase::Writing(it) if !member.should_continue(it));
    while is_overdue(*phase.borrow_and_update()) {
        tokio::select! {
            changed = phase.changed() => if changed.is_err() { return },
            Ok(()) = catalog.changed() => {}
        }
    }
    // Then waits briefly until it has left its group, or its thread has ended if it is stopping.
    // The group's offsets can then be reset. A last commit that is lost costs only a short replay.
    let has_left = |phase: &Phase| *phase != Phase::Leaving && !member.is_stopping();
    tokio::time::timeout(BROKER_TIMEOUT, async { phase.wait_for(has_left).await.is_ok() })
        .await
        .ok();
}
