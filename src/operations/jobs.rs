//! Jobs, which keep a pipeline's results for each time window.

use bson::Bson;
use sonde_query::JobSettings;

use super::{Context, check_name, sql};
use crate::error::{Kind, Result, refuse};
use crate::v1::{
    CreateJobRequest, DropJobRequest, ListJobsResponse, RunJobRequest, RunJobResponse,
};

pub async fn create(cx: &Context, mut request: CreateJobRequest) -> Result<()> {
    let (from, into) = (request.from.parse()?, request.into.parse()?);
    cx.rights.allow_job_between(&from, &into)?;
    check_name("job", &request.name)?;
    if let Some(text) = request.sql.take() {
        if request.pipeline_json.is_some() {
            refuse!(Kind::Invalid, "a job has a pipeline or SQL, and not both; leave one out");
        }
        let stages = sql::job_pipeline(cx, &from, text, request.timezone.clone()).await?;
        request.pipeline_json = Some(Bson::Array(stages).into_canonical_extjson().to_string());
    }
    let settings = JobSettings::try_from(&request)?;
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
