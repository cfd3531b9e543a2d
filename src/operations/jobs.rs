//! Jobs, which keep a pipeline's results for each time window.

use sonde_query::JobSettings;

use super::{Context, check_name};
use crate::error::Result;
use crate::v1::{
    CreateJobRequest, DropJobRequest, ListJobsResponse, RunJobRequest, RunJobResponse,
};

pub async fn create(cx: &Context, request: CreateJobRequest) -> Result<()> {
    let settings = JobSettings::try_from(&request)?;
    let (from, into) = (request.from.parse()?, request.into.parse()?);
    cx.rights.allow_job_between(&from, &into)?;
    check_name("job", &request.name)?;
    Ok(cx.jobs.create(&request.name, &from, &into, settings).await?)
}

pub async fn list(cx: &Context) -> Result<ListJobsResponse> {
    let mut jobs = cx.jobs.status().await?;
    jobs.retain(|job| cx.rights.may_read(&job.from) && cx.rights.may_read(&job.into));
    Ok(ListJobsResponse { jobs: jobs.into_iter().map(Into::into).collect() })
}

pub async fn run(cx: &Context, request: RunJobRequest) -> Result<RunJobResponse> {
    cx.rights.allow_job(&request.name).await?;
    Ok(RunJobResponse { windows: cx.jobs.run(&request.name, request.all).await? })
}

pub async fn remove(cx: &Context, request: DropJobRequest) -> Result<()> {
    cx.rights.allow_job(&request.name).await?;
    Ok(cx.jobs.remove(&request.name).await?)
}
