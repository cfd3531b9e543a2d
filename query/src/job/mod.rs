//! Jobs: a pipeline that runs on each time window of a collection, and keeps its output current.
//!
//! Every shard knows the log index that last changed each five minutes of a collection, and a job
//! keeps the indexes that it has read. A *pass* runs the windows that changed since. Backfilling,
//! refreshing the open window and correcting for late data are therefore all the same thing.
//! A change to a collection that the pipeline looks up may bear on any window, so all run again.
//!
//! A window's rows are keyed `{window, key}`, so they are one range of the output. They are staged,
//! and one log entry publishes them: rows that no longer apply vanish, and no reader sees half.
//!
//! Say an hourly job has read a shard up to index 80, and entry 95 brings a late reading for 09:12.
//! The next pass learns that 09:10 changed at 95, replaces the rows of 09:00, and saves 95.
//!
//! With `$resample`, a reading also bears on windows beside its own, which `resampling` finds.
//!
//! The scheduler gives each job a node, where its `runner` makes the passes and keeps the `progress`.

mod calls;
mod deletion;
mod inputs;
mod progress;
mod record;
mod resampling;
mod rows;
mod runner;

mod settings;
mod window;

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use sonde_cluster::data;
use sonde_cluster::{Catalog, admin};
use sonde_model::Namespace;
use tokio::task::AbortHandle;

use crate::Queries;
use crate::error::{ErrorKind, Result};
use crate::schedule::Scheduler;
use calls::{GetStatus, RunPass};
pub(crate) use deletion::Deletion;
pub(crate) use inputs::Inputs;
pub use record::Job;
use runner::Runner;
pub use settings::JobSettings;

/// The cluster's jobs, from any node.
#[derive(Clone)]
pub struct Jobs {
    queries: Queries,
    scheduler: Arc<Scheduler<Runner>>,
    task: AbortHandle,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub name: String,
    pub from: Namespace,
    pub into: Namespace,
    pub settings: JobSettings,
    /// The address of the node that runs it.
    pub node: String,
    /// Windows whose output is behind their readings.
    pub pending_windows: u64,
    /// How long ago the output was last known to be current. Zero if it is now.
    pub stale: Duration,
    pub windows_run: u64,
    pub last_error: Option<String>,
    /// Windows before this may be out of date or missing, since their raw readings have expired.
    pub frozen_before: Option<bson::DateTime>,
}

impl Jobs {
    /// A data node runs its share of the jobs from now on.
    pub fn start(queries: Queries) -> Self {
        let own = queries.clone();
        let scheduler = Arc::new(Scheduler::new(queries.router.clone(), move |job| {
            Runner::new(job, own.clone())
        }));
        calls::serve(&scheduler);
        Self { task: tokio::spawn(scheduler.clone().run()).abort_handle(), scheduler, queries }
    }

    /// Returns at once; the backfill runs in the background.
    pub async fn create(
        &self,
        name: &str,
        from: &Namespace,
        into: &Namespace,
        settings: JobSettings,
    ) -> Result<()> {
        let queries = &self.queries;
        settings.check(from, queries).await?;
        settings.check_inputs(from, into, &*queries.router.latest_catalog().await?)?;
        rows::check_output(from, into, &settings.windows()?, queries).await?;
        let sources = settings.sources(from);
        if admin::zone_advice(&queries.router.catalog(), into, &sources).is_some() {
            // It creates a missing output before it refuses it, so that the user can pin that.
            data::inherit_zone(&queries.router, into, &sources).await?;
        }
        Ok(Job::create(&queries.router, name, from, into, settings).await?)
    }

    /// Brings a job up to date now, or runs `all` its windows again. Returns how many it ran.
    pub async fn run(&self, name: &str, all: bool) -> Result<u64> {
        self.scheduler.call(name, RunPass { name: name.into(), all }).await
    }

    /// The output stays.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let router = &self.queries.router;
        let runner = Job::named(&*router.latest_catalog().await?, name)?.runner;
        Job::remove(router, name).await?;
        // Any call makes the node stop the job first. One that misses it stops when it hears.
        if let Some(node) = runner {
            drop(router.call(node, GetStatus { name: name.into() }).await);
        }
        Ok(())
    }

    /// In order of name.
    pub async fn status(&self) -> Result<Vec<JobStatus>> {
        let router = &self.queries.router;
        let catalog = router.latest_catalog().await?;
        let mut jobs = Vec::from_iter(catalog.records::<Job>());
        jobs.sort_by_key(|job| &job.name);
        let mut all =
            join_all(Vec::from_iter(jobs.into_iter().map(|job| self.status_of(job)))).await;
        // A job may be dropped meanwhile.
        all.retain(|status| !status.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound));
        all.into_iter().collect()
    }

    /// A job that cannot start, as when its output is lost, is listed with the cause.
    async fn status_of(&self, job: &Job) -> Result<JobStatus> {
        match self.scheduler.call(&job.name, GetStatus { name: job.name.clone() }).await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(JobStatus {
                name: job.name.clone(),
                from: job.from.clone(),
                into: job.into.clone(),
                settings: job.settings.clone(),
                node: String::new(),
                pending_windows: 1,
                stale: Duration::ZERO,
                windows_run: 0,
                last_error: Some(error.to_string()),
                frozen_before: None,
            }),
            status => status,
        }
    }

    /// Each job whose last pass failed, and the [`admin::zone_advice`] for each job's output.
    pub fn warnings(catalog: &Catalog) -> Vec<String> {
        let failure = |job: &Job| {
            Some(format!(
                "the job {:?} is failing: {}",
                job.name,
                job.progress.last_error.as_ref()?
            ))
        };
        let advice =
            |job: &Job| admin::zone_advice(catalog, &job.into, &job.settings.sources(&job.from));
        catalog.records::<Job>().flat_map(|job| [failure(job), advice(job)]).flatten().collect()
    }

    /// Whether any job deletes its old windows.
    pub fn has_retention(&self) -> bool {
        let catalog = self.queries.router.catalog();
        catalog.records::<Job>().any(|job| job.settings.keep.is_some())
    }

    pub async fn shutdown(&self) {
        self.task.abort();
        self.scheduler.shutdown().await;
    }
}
