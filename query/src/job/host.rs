//! The catalog's primary hosts all jobs, so they move when it does.
//!
//! A node that has lost the role may not know yet. Each claim raises the job's epoch, and both the
//! catalog and the output's shard refuse an older one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bson::DateTime;
use sonde_cluster::GroupId;
use sonde_cluster::clock::Instant;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use super::JobStatus;
use super::pass::{Runner, is_passing};
use crate::Job;
use crate::Queries;
use crate::error::Result;

/// How often a node asks itself whether it is the host.
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A claim that takes longer is made by a primary that has been cut off.
const CLAIM_PATIENCE: Duration = Duration::from_secs(3);
/// The longest pause after a pass that could not reach a shard.
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Host {
    pub queries: Queries,
    /// By the job's id. `None` once the node is stopping.
    running: Mutex<Option<HashMap<u32, Running>>>,
}

struct Running {
    runner: Arc<Runner>,
    refreshes: JoinHandle<()>,
}

impl Host {
    pub fn new(queries: Queries) -> Self {
        Self { queries, running: Mutex::new(Some(HashMap::new())) }
    }

    fn is_chosen(&self) -> bool {
        let router = &self.queries.router;
        router.primary(GroupId::Catalog).is_ok_and(|primary| Some(primary) == router.node_id())
    }

    /// Whether the job is still there, and no other node has claimed it since.
    fn is_current(&self, job: &Job) -> bool {
        self.queries.router.catalog().records::<Job>().any(|known| known.epoch == job.epoch)
    }

    /// Follows the catalog and this node's role, for ever.
    pub async fn follow(self: Arc<Self>) {
        let (mut catalog, mut trouble) = (self.queries.router.watch_catalog(), None);
        loop {
            let latest = self.runners().await.err().map(|error| error.to_string());
            if let Some(why) = latest.as_ref().filter(|_| latest != trouble) {
                tracing::warn!("cannot take the jobs on: {why}");
            }
            trouble = latest;
            if let Ok(Err(_)) = tokio::time::timeout(LOOK_EVERY, catalog.changed()).await {
                return;
            }
        }
    }

    /// Starts and stops runners until they are those that this node should have. `None` if it is
    /// not the host.
    async fn runners(&self) -> Result<Option<Vec<Arc<Runner>>>> {
        let mut running = self.running.lock().await;
        let Some(running) = running.as_mut() else { return Ok(None) };
        let is_chosen = self.is_chosen();
        let over = running.extract_if(|_, it| !is_chosen || !self.is_current(&it.runner.job));
        stop(over.map(|(_, running)| running).collect()).await;
        if !is_chosen {
            return Ok(None);
        }
        let router = &self.queries.router;
        for job in router.catalog().records::<Job>() {
            if running.contains_key(&job.id) {
                continue;
            }
            let claimant = router.until(Some(Instant::now() + CLAIM_PATIENCE));
            let job = match Job::claim(&claimant, &job.name).await {
                Err(sonde_cluster::Error::NotFound(_)) => continue,
                claimed => claimed?,
            };
            let runner = Arc::new(Runner::new(job, self.queries.clone(), DateTime::now())?);
            let refreshes = tokio::spawn(refresh(runner.clone()));
            running.insert(runner.job.id, Running { runner, refreshes });
        }
        Ok(Some(running.values().map(|running| running.runner.clone()).collect()))
    }

    /// The same, with every change that has been acknowledged.
    pub async fn synced_runners(&self) -> Result<Option<Vec<Arc<Runner>>>> {
        let router = self.queries.router.until(Some(Instant::now() + CLAIM_PATIENCE));
        if !self.is_chosen() || router.sync().await.is_err() {
            return Ok(None);
        }
        self.runners().await.or_else(|error| if is_passing(&error) { Ok(None) } else { Err(error) })
    }

    /// `None` if this is not the host, or stops being it meanwhile.
    pub async fn run(&self, name: &str, all: bool) -> Result<Option<u64>> {
        let Some(runners) = self.synced_runners().await? else { return Ok(None) };
        let id = Job::named(&self.queries.router.catalog(), name)?.id;
        let Some(runner) = runners.iter().find(|it| it.job.id == id) else { return Ok(None) };
        match runner.pass(all || runner.is_volatile(), DateTime::now()).await {
            Err(_) if !self.is_chosen() || !self.is_current(&runner.job) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// `None` if this is not the host.
    pub async fn status(&self) -> Result<Option<Vec<JobStatus>>> {
        let Some(runners) = self.synced_runners().await? else { return Ok(None) };
        let mut all = Vec::new();
        for runner in runners {
            all.push(runner.status(DateTime::now()).await?);
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Some(all))
    }

    pub async fn shutdown(&self) {
        let running = self.running.lock().await.take();
        stop(running.into_iter().flat_map(HashMap::into_values).collect()).await;
    }
}

async fn stop(all: Vec<Running>) {
    all.iter().for_each(|running| running.refreshes.abort());
    for running in all {
        drop(running.refreshes.await);
    }
}

async fn refresh(runner: Arc<Runner>) {
    loop {
        let mut pause = runner.settings.refresh;
        if let Err(error) = runner.pass(false, DateTime::now()).await {
            tracing::warn!(job = runner.job.name, "{error}");
            if is_passing(&error) {
                pause = pause.min(RETRY_AFTER);
            }
        }
        tokio::time::sleep(pause).await;
    }
}
