//! `sonde job`.

use anyhow::Result;
use bson::{Bson, Document, doc};
use clap::{Args, Subcommand};
use sonde_model::Namespace;

use super::output::{Format, note};
use super::query::read_argument;
use super::{Session, duration, integer};
use crate::client::Answer;
use crate::v1::{CreateJobRequest, DropJobRequest, JobStatus, ListJobsRequest, RunJobRequest};

const EXAMPLES: &str = r#"Examples:
  sonde job create hourly --from plant.readings --into plant.hourly
  sonde job create hot --from plant.readings --into plant.anomalies --keep 30d \
      --pipeline '[{"$match": {"temperature": {"$gt": 60}}}]'"#;

#[derive(Subcommand)]
pub enum Command {
    /// Keep a pipeline's results for each time window in a plain collection
    ///
    /// The job backfills, then reruns the windows whose readings change, and all of them when a
    /// collection that it looks up does. Its rows have `_id: {window, key}`, where `key` is the row's own `_id`.
    Create(Create),
    /// List the jobs, where they run, how stale each is, and its last error
    #[command(alias = "ls")]
    List,
    /// Bring a job up to date, and wait for it
    Run {
        name: String,
        /// Run every window again, even if nothing that it reads has changed
        #[arg(long)]
        all: bool,
    },
    /// Stop a job. Its output stays
    #[command(alias = "rm")]
    Drop { name: String },
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Create {
    /// A name of your choice
    name: String,
    /// The readings
    #[arg(long, value_name = "DB.COLL")]
    from: Namespace,
    /// A plain collection; created if missing, and cleared of an earlier job's rows
    #[arg(long, value_name = "DB.COLL")]
    into: Namespace,
    /// Whole days, or an even part of a day
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration::parse)]
    window: u64,
    /// How often to look for changed windows
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse)]
    refresh: u64,
    /// Stages to run on each window; or @FILE [default: a summary of each device]
    #[arg(long, value_name = "JSON")]
    pipeline: Option<String>,
    /// Whose midnight windows start from, like Europe/Brussels [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    timezone: Option<String>,
    /// Delete windows that ended longer ago than this [default: keep all]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    keep: Option<u64>,
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let (mut admin, output) = (session.connect().await?.admin(), &session.output);
        match self {
            Self::Create(Create {
                name,
                from,
                into,
                window,
                refresh,
                pipeline,
                timezone,
                keep,
            }) => {
                let request = CreateJobRequest {
                    name: name.clone(),
                    from: from.to_string(),
                    into: into.to_string(),
                    window_millis: window,
                    refresh_millis: refresh,
                    timezone,
                    keep_millis: keep,
                    pipeline_json: pipeline.map(read_argument).transpose()?,
                };
                admin.create_job(request).await.answer()?;
                let sentence = format!(
                    "Created job {name}, which is filling {into}. `sonde job run {name}` waits for it"
                );
                output.report(
                    &sentence,
                    doc! { "name": name, "from": from.as_str(), "into": into.as_str() },
                )
            }
            Self::List => list(session, &admin.list_jobs(ListJobsRequest {}).await.answer()?.jobs),
            Self::Run { name, all } => {
                let ran = admin
                    .run_job(RunJobRequest { name: name.clone(), all })
                    .await
                    .answer()?
                    .windows;
                let jobs = admin.list_jobs(ListJobsRequest {}).await.answer()?.jobs;
                let frozen = jobs.iter().find(|job| job.name == name);
                let frozen = frozen.and_then(|job| job.frozen_before_millis);
                let sentence = match frozen.map(jiff::Timestamp::from_millisecond).transpose()? {
                    None => format!("Job {name} is up to date"),
                    Some(time) => format!(
                        "Job {name} is up to date from {time}. Earlier windows may be out of date \
                         or missing, since their raw readings have expired"
                    ),
                };
                output.report(&sentence, doc! { "name": name, "windows": integer(ran) })
            }
            Self::Drop { name } => {
                admin.drop_job(DropJobRequest { name: name.clone() }).await.answer()?;
                output.report(
                    &format!("Dropped job {name}; its output stays"),
                    doc! { "dropped": name },
                )
            }
        }
    }
}

fn list(session: &Session, jobs: &[JobStatus]) -> Result<()> {
    let is_table = session.output.format() == Format::Table;
    if is_table && jobs.is_empty() {
        note("There are no jobs. `sonde job create` makes one.");
    }
    session.output.print(jobs.iter().map(|job| row(job, is_table)))
}

fn row(job: &JobStatus, is_brief: bool) -> Document {
    let mut row = doc! {
        "name": &job.name,
        "from": &job.from,
        "into": &job.into,
        "window": duration::format(job.window_millis),
        "refresh": duration::format(job.refresh_millis),
        "node": &job.node,
        "pendingWindows": integer(job.pending_windows),
        "staleSeconds": job.stale_millis as f64 / 1000.0,
        "windowsRun": integer(job.windows_run),
        "lastError": &job.last_error,
        "frozenBefore": job.frozen_before_millis.map(bson::DateTime::from_millis),
    };
    if !is_brief {
        let pipeline =
            job.pipeline_json.as_deref().and_then(|text| sonde_ingest::parse_json(text).ok());
        row.extend(doc! {
            "timezone": &job.timezone,
            "keep": job.keep_millis.map(duration::format),
            "pipeline": pipeline.unwrap_or(Bson::Null),
        });
    }
    row
}
