//! `sonde query`.

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use sonde_model::Namespace;

use super::output::{Format, note};
use super::{Session, duration};
use crate::client;
use crate::v1::{AggregateRequest, ReadFrom};

const EXAMPLES: &str = r#"Examples:
  sonde query plant.readings '[{"$count": "n"}]'
  sonde query plant.readings '[{"$group": {"_id": "$deviceId", "avg": {"$avg": "$temperature"}}},
                               {"$sort": {"avg": -1}}, {"$limit": 10}]'
  sonde query plant.readings @top.json --explain"#;

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Query {
    #[arg(value_name = "DB.COLL")]
    collection: Namespace,
    /// An array of stages in Extended JSON; or @FILE, or - for standard input
    pipeline: String,
    /// Run it, and print its plan and what it read in place of its results
    #[arg(long)]
    explain: bool,
    /// Which member of each shard to read. A secondary may miss the latest writes
    #[arg(long, value_enum, default_value_t = Member::Primary)]
    read: Member,
    /// An object whose fields the pipeline reads as $$name
    #[arg(long = "let", value_name = "JSON")]
    variables: Option<String>,
    /// Give up after this long, like 30s
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    timeout: Option<u64>,
    /// Widen the time range to whole 5-minute buckets, so that summaries answer for its edges
    #[arg(long)]
    snap: bool,
    /// Answer from the raw readings that remain. Without it, a pipeline that aggregates counts the
    /// expired ones too, or fails
    #[arg(long)]
    ignore_expired: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Member {
    Primary,
    Secondary,
}

impl Query {
    pub async fn run(self, session: &Session) -> Result<()> {
        let pipeline = read_argument(self.pipeline)?;
        let request = AggregateRequest {
            let_json: self.variables.unwrap_or_default(),
            timeout_millis: self.timeout.unwrap_or_default(),
            snap: self.snap,
            ignore_expired: self.ignore_expired,
            read: match self.read {
                Member::Primary => ReadFrom::Primary,
                Member::Secondary => ReadFrom::Secondary,
            }
            .into(),
            ..client::request(self.collection.as_str(), &pipeline)
        };
        let (client, collection) = (session.connect().await?, self.collection.as_str());
        if self.explain {
            return session.output.describe(client.explain_request(request).await?);
        }
        let mut results = client.aggregate_request(request).await?;
        let (mut printer, mut is_empty) = (session.output.printer(), true);
        while let Some(batch) = results.next_batch().await? {
            is_empty &= batch.is_empty();
            batch.into_iter().try_for_each(|document| printer.push(document))?;
        }
        // As in MongoDB, a missing collection is an empty one. It is usually a typing mistake.
        let stored = collection.strip_suffix(".buckets").filter(|name| name.contains('.'));
        if is_empty && client.collection(stored.unwrap_or(collection)).await?.is_none() {
            note(&format!("There is no collection {collection}; see `sonde collection list`."));
        } else if is_empty && session.output.format() == Format::Table {
            note(if stores_results(&pipeline) { "The results are stored." } else { "No results." });
        }
        printer.finish()
    }
}

fn stores_results(pipeline: &str) -> bool {
    let stages = sonde_ingest::parse_json(pipeline).ok();
    let last = stages.as_ref().and_then(|stages| stages.as_array()?.last()?.as_document());
    last.is_some_and(|stage| stage.contains_key("$merge") || stage.contains_key("$out"))
}

/// The text itself, or that of `@FILE`, or of standard input for `-`.
pub fn read_argument(argument: String) -> Result<String> {
    match argument.strip_prefix('@') {
        Some(path) => std::fs::read_to_string(path).with_context(|| format!("cannot read {path}")),
        None if argument == "-" => Ok(std::io::read_to_string(std::io::stdin())?),
        None => Ok(argument),
    }
}
