//! Calls to the node that runs a job. One that does not run it, or no longer does, answers `None`.

use std::sync::Arc;

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use sonde_cluster::rpc::Method;
use sonde_cluster::{Error as Cluster, Router, clock};

use super::scheduler::Scheduler;
use super::{Job, JobStatus};
use crate::error::Result;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct GetStatus {
    pub name: String,
}

impl Method for GetStatus {
    const NAME: &str = "job-status";
    type Response = Result<Option<JobStatus>>;
}

async fn get_status(scheduler: Arc<Scheduler>, request: GetStatus) -> Result<Option<JobStatus>> {
    let Some(runner) = scheduler.runner(&request.name).await? else { return Ok(None) };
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

async fn run_pass(scheduler: Arc<Scheduler>, request: RunPass) -> Result<Option<u64>> {
    let Some(runner) = scheduler.runner(&request.name).await? else { return Ok(None) };
    let outcome = runner.pass(request.all || runner.is_volatile(), clock::now()).await;
    // A newer epoch may have refused the pass before this node heard of it.
    if outcome.is_err() {
        scheduler.queries.router.latest_or_cached_catalog().await;
    }
    if outcome.is_err() && !runner.is_current() { Ok(None) } else { outcome.map(Some) }
}

pub(super) fn serve(scheduler: &Arc<Scheduler>) {
    let router = &scheduler.queries.router;
    let own = scheduler.clone();
    router.serve(move |request: GetStatus, _| get_status(own.clone(), request).map(Ok));
    let own = scheduler.clone();
    router.serve(move |request: RunPass, _| run_pass(own.clone(), request).map(Ok));
}

/// Calls again while the job is moving between nodes, which is harmless for both methods.
pub(super) async fn call_runner<T, M>(router: &Router, name: &str, request: M) -> Result<T>
where
    M: Method<Response = Result<Option<T>>> + Clone,
{
    let mut retries = router.retries();
    loop {
        let runner = Job::named(&*router.latest_catalog().await?, name)?.runner;
        let response = match runner {
            Some(node) => router.call(node, request.clone()).await,
            None => Ok(Ok(None)),
        };
        let why = match response.map(Result::transpose) {
            Ok(Some(outcome)) => return outcome,
            Ok(None) => Cluster::Unavailable("it is moving to another node".into()),
            Err(why) => why,
        };
        retries.after(why).await.map_err(|why| {
            Cluster::Unavailable(format!(
                "the job {name:?} is not available ({why}); see `sonde status`"
            ))
        })?;
    }
}
