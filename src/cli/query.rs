//! `sonde query` and `sonde export`.

use anyhow::{Context, Result, ensure};
use clap::Args;
use sonde_ingest::parse_exported;
use sonde_model::Namespace;

use super::Session;
use super::output::{self, Format, note};
use crate::client::{self, Answer, Client};
use crate::units::parse_duration;
use crate::v1::{AggregateRequest, Collection, ExportRequest, ReadFrom};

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
    #[arg(long, default_value = "primary", value_parser = ["primary", "secondary"])]
    read: String,
    /// An object whose fields the pipeline reads as $$name
    #[arg(long = "let", value_name = "JSON")]
    variables: Option<String>,
    /// Give up after this long, like 30s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<u64>,
    /// Widen the time range to whole 5-minute buckets, so that summaries answer for its edges
    #[arg(long)]
    snap: bool,
    /// Answer from the raw readings that remain. Without it, a pipeline that aggregates counts the
    /// expired ones too, or fails
    #[arg(long)]
    ignore_expired: bool,
}

impl Query {
    pub async fn run(self, session: &Session) -> Result<()> {
        let pipeline = read_argument(self.pipeline)?;
        let read = ReadFrom::from_str_name(&self.read.to_uppercase()).unwrap_or_default();
        let request = AggregateRequest {
            let_json: self.variables.unwrap_or_default(),
            timeout_millis: self.timeout.unwrap_or_default(),
            snap: self.snap,
            ignore_expired: self.ignore_expired,
            read: read.into(),
            ..client::request(self.collection.as_str(), &pipeline)
        };
        let client = session.connect().await?;
        if self.explain {
            return session.output.describe(client.explain_request(request).await?);
        }
        let mut results = client.aggregate_request(request).await?;
        let mut printer = session.output.printer();
        let mut is_empty = true;
        while let Some(batch) = results.next_batch().await? {
            is_empty &= batch.is_empty();
            batch.into_iter().try_for_each(|document| printer.push(document))?;
        }
        // As in MongoDB, a missing collection is an empty one. It is usually a typing mistake.
        let collection = self.collection.as_str();
        let stored = collection.strip_suffix(".buckets").filter(|name| name.contains('.'));
        if is_empty && client.collection(stored.unwrap_or(collection)).await?.is_none() {
            note(&format!("There is no collection {collection}; see `sonde collection list`."));
        } else if is_empty && session.output.is_table() {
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

#[derive(Args)]
#[command(after_help = "It prints a line of Extended JSON for each reading or document, in no \
                        particular order.\n`sonde import` brings them back unchanged: types, field \
                        order and nanoseconds.\nWith --format parquet it writes one Parquet \
                        file, which imports back the same way.")]
pub struct Export {
    #[arg(value_name = "DB.COLL")]
    collection: Namespace,
    /// Export only what matches, as in a $match
    #[arg(long, value_name = "JSON")]
    filter: Option<String>,
}

impl Export {
    pub async fn run(self, session: &Session) -> Result<()> {
        ensure!(
            session.output.format() != Format::Csv,
            "CSV would lose types and nanoseconds; for a spreadsheet, use `sonde query {} '[]' \
             --format csv`",
            self.collection
        );
        let request = ExportRequest {
            collection: self.collection.to_string(),
            filter_json: self.filter.unwrap_or_default(),
            canonical: session.output.canonical,
        };
        let client = session.connect().await?;
        if session.output.format() != Format::Parquet {
            return export_lines(&client, request, output::json_lines).await;
        }
        let collection = client.collection(self.collection.as_str()).await?;
        let spec = collection.as_ref().map(Collection::spec).transpose()?.flatten();
        let time_field = spec.as_ref().map(|spec| spec.time_field.as_str());
        let mut printer = session.output.parquet_exporter(spec.as_ref());
        let push = |lines: &[String]| {
            lines.iter().try_for_each(|line| printer.push(parse_exported(line, time_field)?))
        };
        export_lines(&client, request, push).await?;
        printer.finish()
    }
}

/// Hands an export's lines of Extended JSON to `take`, as they come.
async fn export_lines(
    client: &Client,
    request: ExportRequest,
    mut take: impl FnMut(&[String]) -> Result<()>,
) -> Result<()> {
    let mut messages = client.query().export(request).await.answer()?;
    while let Some(message) = messages.message().await.map(tonic::Response::new).answer()? {
        take(&message.documents_json)?;
    }
    Ok(())
}
