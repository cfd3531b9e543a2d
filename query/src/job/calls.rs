//! Calls to the node that runs a job. One that does not run it, or no longer does, answers `None`.

use std::sync::Arc;

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use sonde_cluster::clock;
use sonde_cluster::rpc::Method;

use super::JobStatus;
use super::runner::Runner;
use crate::error::Result;
use crate::schedule::{Assigned, Scheduler};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct GetStatus {
    pub name: String,
}

impl Method for GetStatus {
    const NAME: &str = "job-status";
    type Response = Result<Option<JobStatus>>;
}

async fn get_status(
    scheduler: Arc<Scheduler<Runner>>,
    request: GetStatus,
) -> Result<Option<JobStatus>> {
    let Some(runner) = scheduler.worker(&request.name).await? else { return Ok(None) };
    runner.status(clock::now()).await.map(Some)
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RunPass {
    pub name: String,
    pub all: bool,
}

impl Method for RunPass {
    const NAME: &str = "job-run";
    type Response = Result<Option<u64>>;
}

async fn run_pass(scheduler: Arc<Scheduler<Runner>>, request: RunPass) -> Result<Option<u64>> {
    let Some(runner) = scheduler.worker(&request.name).await? else { return Ok(None) };
    let outcome = runner.pass(request.all || runner.is_volatile(), clock::now()).await;
    // A newer epoch may have refused the pass before this node heard of it.
    if outcome.is_err() {
        scheduler.router.latest_or_cached_catalog().await;
    }
    if outcome.is_err() && !runner.job.is_current(&scheduler.router.catalog()) {
        Ok(None)
    } else {
        outcome.map(Some)
    }
}

pub(super) fn serve(scheduler: &Arc<Scheduler<Runner>>) {
    let router = &scheduler.router;
    let own = scheduler.clone();
    router.serve(move |request: GetStatus, _| get_status(own.clone(), request).map(Ok));
    let own = scheduler.clone();
    router.serve(move |request: RunPass, _| run_pass(own.clone(), request).map(Ok));
}
