//! Jobs: a pipeline that runs on each time window of a collection, and keeps its output current.
//!
//! Every shard knows the log index that last changed each five minutes of a collection, and a job
//! keeps the indexes that it has read. A *pass* runs the windows that changed since. Backfilling,
//! refreshing the open window and correcting for late data are therefore all the same thing.
//! A change to a collection that the pipeline looks up may bear on any window, so all run again.
//!
//! A window's rows are keyed `{window, key}`, so they are one range of the output. They go to a
//! draft, which one log entry swaps in: rows that no longer apply vanish, and no reader sees half.

mod calls;
mod deletion;
mod host;
mod inputs;
mod pass;
mod progress;
mod record;
mod rows;
mod settings;
mod window;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sonde_model::Namespace;
use tokio::task::AbortHandle;

use crate::Queries;
use crate::error::Result;
pub(crate) use deletion::{affected_rows, is_by_device_and_time, trial_run};
use host::Host;
use progress::Progress;
pub use record::Job;
pub use settings::JobSettings;

/// The cluster's jobs, from any node. Other nodes reach it as a [`sonde_cluster::Service`].
#[derive(Clone)]
pub struct Jobs {
    host: Arc<Host>,
    following: AbortHandle,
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
    /// The node runs the jobs whenever it is the catalog's primary.
    pub fn start(queries: Queries) -> Self {
        let host = Arc::new(Host::new(queries));
        calls::serve(&host);
        Self { following: tokio::spawn(host.clone().follow()).abort_handle(), host }
    }

    /// Returns at once; the backfill runs in the background.
    pub async fn create(
        &self,
        name: &str,
        from: &Namespace,
        into: &Namespace,
        settings: JobSettings,
    ) -> Result<()> {
        let queries = &self.host.queries;
        settings.check(from, queries).await?;
        settings.check_inputs(from, into, &*queries.router.sync().await?)?;
        rows::check_output(from, into, &settings.windows()?, queries).await?;
        Ok(Job::create(&queries.router, name, from, into, settings.to_document()?).await?)
    }

    /// Brings a job up to date now, or runs `all` its windows again. Returns how many it ran.
    pub async fn run(&self, name: &str, all: bool) -> Result<u64> {
        self.ask(calls::Run { name: name.into(), all }).await
    }

    /// The output stays.
    pub async fn remove(&self, name: &str) -> Result<()> {
        Job::remove(&self.host.queries.router, name).await?;
        // A host that cannot be told stops by itself when it hears.
        drop(self.ask(calls::Follow).await);
        Ok(())
    }

    pub async fn status(&self) -> Result<Vec<JobStatus>> {
        self.ask(calls::Status).await
    }

    /// Whether any job deletes its old windows.
    pub fn has_retention(&self) -> bool {
        let catalog = self.host.queries.router.catalog();
        let settings =
            catalog.records::<Job>().map(|job| JobSettings::from_document(&job.settings));
        settings.flatten().any(|settings| settings.keep.is_some())
    }

    pub async fn shutdown(&self) {
        self.following.abort();
        self.host.shutdown().await;
    }
}
