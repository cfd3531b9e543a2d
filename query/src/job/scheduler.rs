//! Spreads the jobs over the data nodes, and runs those of this one.
//!
//! Only the catalog's primary assigns jobs, so nodes that disagree on who is up cannot fight over
//! one. A node that has lost a job may not know yet. Each assignment raises the job's epoch, and
//! both the catalog and the output's shard refuse an older one.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use sonde_cluster::clock::{self, Instant};
use sonde_cluster::{GroupId, NodeId, Router};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::record::Job;
use super::runner::{Runner, is_transient};
use crate::Queries;
use crate::error::Result;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A call to the catalog that takes longer is made by a node that has been cut off.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest pause after a pass that could not reach a shard.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Scheduler {
    pub queries: Queries,
    /// By the job's id. `None` once the node is stopping.
    running: Mutex<Option<BTreeMap<u32, Running>>>,
}

struct Running {
    runner: Arc<Runner>,
    refreshes: JoinHandle<()>,
}

impl Scheduler {
    pub fn new(queries: Queries) -> Self {
        Self { queries, running: Mutex::new(Some(BTreeMap::new())) }
    }

    /// Follows the catalog, and which nodes are up, until the node stops.
    pub async fn run(self: Arc<Self>) {
        let mut catalog = self.queries.router.watch_catalog();
        let mut last_error = None;
        loop {
            let outcome = self.assign().await.and(self.reconcile().await);
            let error = outcome.err().map(|error| error.to_string());
            if let Some(why) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("cannot start the jobs: {why}");
            }
            last_error = error;
            if let Ok(Err(_)) = tokio::time::timeout(POLL_INTERVAL, catalog.changed()).await {
                return;
            }
        }
    }

    /// On the catalog's primary, gives each job to its preferred node among those that are up.
    async fn assign(&self) -> Result<()> {
        let router = &self.queries.router;
        let catalog = router.catalog();
        if !router.primary(GroupId::Catalog).is_ok_and(|it| Some(it) == router.node_id()) {
            return Ok(());
        }
        let up = catalog.nodes.iter().filter(|node| !node.is_leaving && router.is_up(node.id));
        let up = Vec::from_iter(up.map(|node| node.id));
        for job in catalog.records::<Job>() {
            if let Some(node) = preferred_node(job.id, &up).filter(|&it| Some(it) != job.runner) {
                job.assign(&self.brief_router(), node).await?;
            }
        }
        Ok(())
    }

    /// Starts and stops runners until they are those that the cached catalog gives this node.
    async fn reconcile(&self) -> Result<()> {
        let router = &self.queries.router;
        let mut running = self.running.lock().await;
        let (Some(running), Some(own)) = (running.as_mut(), router.node_id()) else {
            return Ok(());
        };
        let lost = running.extract_if(.., |_, it| !it.runner.is_current());
        stop(lost.map(|(_, running)| running).collect()).await;
        for job in router.catalog().records::<Job>().filter(|job| job.runner == Some(own)) {
            // A new epoch fences what this node had in flight before a restart, and it comes
            // with the job's latest progress, which pings do not carry.
            if !running.contains_key(&job.id)
                && let Some(job) = job.assign(&self.brief_router(), own).await?
            {
                let runner = Arc::new(Runner::new(job, self.queries.clone())?);
                let refreshes = tokio::spawn(refresh(runner.clone()));
                running.insert(runner.job.id, Running { runner, refreshes });
            }
        }
        Ok(())
    }

    /// The runner of a job, if the latest catalog gives it to this node.
    pub async fn runner(&self, name: &str) -> Result<Option<Arc<Runner>>> {
        if self.brief_router().latest_catalog().await.is_err() {
            return Ok(None);
        }
        match self.reconcile().await {
            Err(error) if is_transient(&error) => return Ok(None),
            outcome => outcome?,
        }
        let running = self.running.lock().await;
        let mut runners = running.iter().flat_map(BTreeMap::values).map(|it| &it.runner);
        Ok(runners.find(|runner| runner.job.name == name).cloned())
    }

    fn brief_router(&self) -> Router {
        self.queries.router.until(Some(Instant::now() + CATALOG_TIMEOUT))
    }

    pub async fn shutdown(&self) {
        let running = self.running.lock().await.take();
        stop(running.into_iter().flat_map(BTreeMap::into_values).collect()).await;
    }
}

/// Rendezvous hashing: when a node comes or goes, only the jobs that prefer it move.
fn preferred_node(job: u32, nodes: &[NodeId]) -> Option<NodeId> {
    nodes.iter().copied().max_by_key(|node| {
        let mut hasher = DefaultHasher::new();
        (job, node).hash(&mut hasher);
        hasher.finish()
    })
}

async fn stop(all: Vec<Running>) {
    all.iter().for_each(|running| running.refreshes.abort());
    for running in all {
        drop(running.refreshes.await);
    }
}

async fn refresh(runner: Arc<Runner>) {
    loop {
        let mut pause = runner.job.settings.refresh;
        if let Err(error) = runner.pass(false, clock::now()).await {
            tracing::warn!(job = runner.job.name, "{error}");
            if is_transient(&error) {
                pause = pause.min(RETRY_INTERVAL);
            }
        }
        tokio::time::sleep(pause).await;
    }
}
