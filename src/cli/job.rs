//! `sonde job`.

use anyhow::Result;
use bson::{Document, doc};
use clap::{Args, Subcommand};
use sonde_model::Namespace;

use super::Session;
use super::output::{Output, integer};
use super::query::read_argument;
use crate::client::Answer;
use crate::units::{parse_duration, parse_months};
use crate::v1::{CreateJobRequest, DropJobRequest, JobStatus, RunJobRequest};

const COLUMNS: &str = "name, from, into, window, refresh, node, pendingWindows, staleSeconds, \
                       windowsRun, lastError, frozenBefore";
const EXAMPLES: &str = r#"Examples:
  sonde job create hourly --from plant.readings --into plant.hourly
  sonde job create hot --from plant.readings --into plant.anomalies --keep 30d \
      --pipeline '[{"$match": {"temperature": {"$gt": 60}}}]'"#;

#[derive(Subcommand)]
pub enum Command {
    /// Keep a pipeline's results for each time window in a plain collection
    ///
    /// The job backfills, then reruns the windows whose readings change, and all of them when a
    /// collection that it looks up does. Its rows have `_id: {window, key}`, where `key` is the
    /// row's own `_id`.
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
    /// Whole days, an even part of a day, or calendar months like 1mo
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_window)]
    window: (u64, Option<u32>),
    /// How often to look for changed windows
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_duration)]
    refresh: u64,
    /// Stages to run on each window; or @FILE [default: a summary of each device]
    #[arg(long, value_name = "JSON")]
    pipeline: Option<String>,
    /// A SELECT to run on each window, in place of --pipeline; or @FILE
    #[arg(long, value_name = "SQL", conflicts_with = "pipeline")]
    sql: Option<String>,
    /// Whose midnight windows start from, like Europe/Brussels [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    timezone: Option<String>,
    /// Delete windows that ended longer ago than this [default: keep all]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    keep: Option<u64>,
}

/// Milliseconds, or else months.
fn parse_window(text: &str) -> Result<(u64, Option<u32>), String> {
    parse_months(text)
        .map_or_else(|| Ok((parse_duration(text)?, None)), |months| Ok((0, Some(months))))
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.admin().await?;
        let output = session.output;
        match self {
            Self::Create(job) => {
                let Create { name, from, into, .. } = job;
                let request = CreateJobRequest {
                    name: name.clone(),
                    from: from.to_string(),
                    into: into.to_string(),
                    window_millis: job.window.0,
                    window_months: job.window.1,
                    refresh_millis: job.refresh,
                    timezone: job.timezone,
                    keep_millis: job.keep,
                    sql: job.sql.map(read_argument).transpose()?,
                    pipeline_json: job.pipeline.map(read_argument).transpose()?,
                };
                let report = output.row(&request, "name, from, into");
                admin.create_job(request).await.answer()?;
                let sentence = format!(
                    "Created job {name}, which is filling {into}. `sonde job run {name}` waits for it"
                );
                output.report(&sentence, report)
            }
            Self::List => {
                let jobs = admin.list_jobs(()).await.answer()?.jobs;
                let rows = jobs.iter().map(|job| row(output, job));
                output.list(rows, "There are no jobs. `sonde job create` makes one.")
            }
            Self::Run { name, all } => {
                let request = RunJobRequest { name: name.clone(), all };
                let ran = admin.run_job(request).await.answer()?.windows;
                let jobs = admin.list_jobs(()).await.answer()?.jobs;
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
                let sentence = format!("Dropped job {name}; its output stays");
                output.report(&sentence, doc! { "dropped": name })
            }
        }
    }
}

fn row(output: Output, job: &JobStatus) -> Document {
    let details = if output.is_table() { "" } else { ", timezone, keep, pipeline" };
    let mut computed = doc! { "staleSeconds": job.stale_millis as f64 / 1000.0 };
    computed.extend(
        job.window_months.map(|months| ("window".to_owned(), format!("{months}mo").into())),
    );
    output.row(&(computed, job), &format!("{COLUMNS}{details}"))
}
