//! Jobs: a pipeline that runs on each time window of a collection, and keeps its output current.
//!
//! Every shard knows the log index that last changed each five minutes of a collection, and a job
//! keeps the indexes that it has read. A *pass* runs the windows that changed since. Backfilling,
//! refreshing the open window and correcting for late data are therefore all the same thing.
//!
//! A window's rows are keyed `{window, key}`, so they are one range of the output. They go to a
//! draft, which one log entry swaps in: rows that no longer apply vanish, and no reader sees half.

mod pass;
mod progress;
mod settings;
mod window;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bson::DateTime;
use parking_lot::Mutex;
use sonde_cluster::Job;
use sonde_model::Namespace;
use tokio::task::JoinHandle;

use crate::Queries;
use crate::error::{Error, Result, code};
use pass::Runner;
use progress::Progress;
pub use settings::JobSettings;

/// Runs the catalog's jobs on a node.
#[derive(Clone)]
pub struct Jobs {
    queries: Queries,
    running: Arc<Mutex<HashMap<String, Running>>>,
}

struct Running {
    runner: Arc<Runner>,
    refreshes: JoinHandle<()>,
}

#[derive(Clone, Debug)]
pub struct JobStatus {
    pub name: String,
    pub from: Namespace,
    pub into: Namespace,
    pub settings: JobSettings,
    /// Windows whose output is behind their readings.
    pub pending_windows: u64,
    /// How long ago the output was last known to be current. Zero if it is now.
    pub stale: Duration,
    pub windows_run: u64,
    pub last_error: Option<String>,
}

impl Jobs {
    pub async fn start(queries: Queries) -> Result<Self> {
        let jobs = Self { queries, running: Arc::default() };
        for job in &jobs.queries.router.catalog().jobs {
            jobs.take_on(&job.name).await?;
        }
        Ok(jobs)
    }

    /// Returns at once; the backfill runs in the background.
    pub async fn create(
        &self,
        name: &str,
        from: &Namespace,
        into: &Namespace,
        settings: JobSettings,
    ) -> Result<()> {
        settings.check(from, &self.queries).await?;
        self.queries.router.create_job(name, from, into, settings.to_document()?).await?;
        self.take_on(name).await
    }

    async fn take_on(&self, name: &str) -> Result<()> {
        let job = self.queries.router.claim_job(name).await?;
        let runner = Arc::new(Runner::new(job, self.queries.clone(), DateTime::now())?);
        let refreshes = tokio::spawn(refresh(runner.clone()));
        let replaced = self.running.lock().insert(name.to_owned(), Running { runner, refreshes });
        replaced.into_iter().for_each(|old| old.refreshes.abort());
        Ok(())
    }

    fn runner(&self, job: &Job) -> Option<Arc<Runner>> {
        self.running.lock().get(&job.name).map(|running| running.runner.clone())
    }

    /// Brings a job up to date now, or runs `all` its windows again. Returns how many it ran.
    pub async fn run(&self, name: &str, all: bool) -> Result<u64> {
        let runner = self.runner(self.queries.router.catalog().job(name)?);
        let starting = || Error::invalid(code::BAD_VALUE, "the job is only starting; try again");
        runner.ok_or_else(starting)?.pass(all, DateTime::now()).await
    }

    /// The output stays.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.queries.router.drop_job(name).await?;
        let running = self.running.lock().remove(name);
        if let Some(running) = running {
            running.stop().await;
        }
        Ok(())
    }

    pub async fn status(&self) -> Result<Vec<JobStatus>> {
        let (catalog, mut all) = (self.queries.router.catalog(), Vec::new());
        for runner in catalog.jobs.iter().filter_map(|job| self.runner(job)) {
            all.push(runner.status(DateTime::now()).await?);
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    pub async fn shutdown(&self) {
        let running = std::mem::take(&mut *self.running.lock());
        for running in running.into_values() {
            running.stop().await;
        }
    }
}

impl Running {
    async fn stop(self) {
        self.refreshes.abort();
        drop(self.refreshes.await);
    }
}

async fn refresh(runner: Arc<Runner>) {
    loop {
        if let Err(error) = runner.pass(false, DateTime::now()).await {
            tracing::warn!(job = runner.job.name, "{error}");
        }
        tokio::time::sleep(runner.settings.refresh).await;
    }
}
