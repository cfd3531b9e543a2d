//! `sonde import`. The client parses, and sends columnar batches one at a time, so that they apply
//! in the file's order. The next ones are parsed meanwhile.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bson::{Bson, doc};
use bytes::Bytes;
use clap::Args;
use indicatif::ProgressBar;
use serde::Serialize;
use sonde_cluster::encode_batch;
use sonde_ingest::{Destination, ImportOptions, Part, Rejection, Rows, parse_pipeline};
use sonde_model::Namespace;
use tokio::sync::mpsc;

use super::Session;
use super::output::{counted, integer, note, note_transform, progress_bar};
use super::upload::Upload;
use crate::client::{Answer, Conflict};
use crate::documents::from_rows;
use crate::rows::cell;
use crate::v1::CollectionOptions;

/// Rejected rows beyond these are only counted, when a person is watching.
const REJECTIONS_ON_A_TERMINAL: u64 = 100;
/// A plain collection's documents are sent in requests of about this size.
const REQUEST_BYTES: usize = 4 << 20;
/// Encoded parts are small, and this many keep the parser busy while the server flushes.
const PARTS_AHEAD: usize = 8;
/// How many rows a dry run shows before and after the pipeline.
const EXAMPLE_ROWS: usize = 3;
const DIALECT: &str = "How the file is written (found in it by default)";

#[derive(Args)]
#[command(
    after_help = "It returns once everything is durable. It stores the good rows, names the \
                        bad ones by line,\nand fails if there were any. Importing readings twice \
                        changes nothing."
)]
pub struct Import {
    /// The file, or - for standard input
    file: PathBuf,
    /// Where the rows go; created if missing
    #[arg(long, value_name = "DB.COLL", required_unless_present = "dry_run")]
    collection: Option<Namespace>,
    /// What each write waits for: a majority of its shard's members (1 is served as that), or all
    #[arg(long, value_name = "majority|all", default_value = "majority")]
    write_concern: sonde_cluster::WriteConcern,
    /// Print the rows as they would be stored; needs no server
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    flags: Flags,
}

/// The options that HTTP and gRPC take too. [`ImportOptions::set`] reads them all, by name.
#[derive(Args, Serialize)]
#[serde(rename_all = "kebab-case")]
struct Flags {
    /// The field that names the device, like deviceId or meta.sensor; repeat it for several
    #[arg(long, value_name = "PATH")]
    device_field: Vec<String>,
    /// The field that holds the time; give it twice for a date column and a time column
    #[arg(long, value_name = "PATH")]
    time_field: Vec<String>,
    /// Keep documents by _id, in place of readings by device and time
    #[arg(long, conflicts_with_all = ["device_field", "time_field", "on_conflict"])]
    plain: bool,
    /// For readings with the same device and time but other values: keep them all, or merge them,
    /// the later winning field by field [default: keep; for line protocol whose device is the
    /// series, merge]
    #[arg(long, value_name = "keep|merge")]
    on_conflict: Option<String>,
    /// The device, for a file with no device column [default: the file's name]
    #[arg(long, value_name = "ID", conflicts_with_all = ["device_field", "plain"])]
    device: Option<String>,
    /// The zone of times that name none, like Europe/Brussels or +02:00 [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    timezone: Option<String>,
    /// An array in each object, whose items are the readings
    #[arg(long, value_name = "PATH")]
    unwind: Option<String>,
    /// Stages to run on each row: $match, $set, $project, $unset, $unwind or $replaceWith
    #[arg(long, value_name = "JSON")]
    pipeline: Option<String>,
    /// Replace the stored readings that have the same devices and times as the file's
    #[arg(long)]
    replace: bool,
    /// json, bson, csv, tsv, line-protocol, avro or parquet
    #[arg(long, help_heading = DIALECT, value_name = "FORMAT")]
    input_format: Option<String>,
    /// The text's encoding, like windows-1250 or shift_jis
    #[arg(long, help_heading = DIALECT, value_name = "NAME")]
    encoding: Option<String>,
    /// What is between the cells: tab, space, or a mark like ';'
    #[arg(long, help_heading = DIALECT, value_name = "MARK")]
    separator: Option<String>,
    /// The line that names the columns, or 0 if none does
    #[arg(long, help_heading = DIALECT, value_name = "N")]
    header_line: Option<String>,
    /// The decimal mark, which tells what 1,234 is
    #[arg(long, help_heading = DIALECT, value_name = "point|comma")]
    decimal: Option<String>,
    /// The order in dates like 03/04/2024
    #[arg(long, help_heading = DIALECT, value_name = "dmy|mdy|ymd")]
    date_order: Option<String>,
    /// A strptime pattern like '%Y%m%d %H%M', or excel for a spreadsheet's day numbers
    #[arg(long, help_heading = DIALECT, value_name = "PATTERN", conflicts_with_all = ["date_order", "time_unit"])]
    time_format: Option<String>,
    /// The unit of times that count from 1970
    #[arg(long, help_heading = DIALECT, value_name = "s|ms|us|ns")]
    time_unit: Option<String>,
}

impl Import {
    pub async fn run(self, session: &Session) -> Result<()> {
        match &self.collection {
            Some(name) if !self.dry_run => self.store(session, name).await,
            _ => self.preview(session),
        }
    }

    fn open(&self, destination: Destination<'_>) -> Result<sonde_ingest::Import> {
        let mut options = ImportOptions::default();
        for (flag, given) in bson::serialize_to_document(&self.flags)? {
            let values = given.as_array().map_or(std::slice::from_ref(&given), Vec::as_slice);
            for value in values.iter().filter(|&value| *value != Bson::Null) {
                options.set(&flag, &cell::text(value, false))?;
            }
        }
        Ok(sonde_ingest::Import::open(&self.file, &options, destination)?)
    }

    fn preview(&self, session: &Session) -> Result<()> {
        let mut file = self.open(Destination::New)?;
        file.notes().iter().for_each(|choice| note(choice));
        if let Some(transform) =
            self.flags.pipeline.as_deref().map(parse_pipeline).transpose()?.flatten()
        {
            for (number, row) in (1..=EXAMPLE_ROWS).zip(file.first_rows()?) {
                let after = transform.apply(row.clone(), &Default::default()).unwrap_or_default();
                note_transform(&format!("row {number}"), &[row], &after.documents);
            }
        }
        let mut progress = Progress::new(ProgressBar::hidden(), file.unit());
        let mut printer = session.output.printer();
        for part in file.parts() {
            let Part { rows, rejections, .. } = part?;
            progress.reject(&rejections);
            from_rows(rows).try_for_each(|document| printer.push(document))?;
        }
        printer.finish()?;
        ensure!(progress.rejected == 0, "{} would be rejected", counted(progress.rejected, "row"));
        Ok(())
    }

    async fn store(&self, session: &Session, name: &Namespace) -> Result<()> {
        let mut upload = Upload::open(session, name, self.write_concern.into()).await?;
        let mut file = self.open(upload.destination())?;
        if upload.collection.is_some() {
            let stored = async |pipeline| match upload.client.rows(name.as_str(), pipeline).await {
                // It has lost readings, which this import may be bringing back.
                Err(error) if error.is::<Conflict>() => Ok(Vec::new()),
                rows => rows,
            };
            for (field, pipeline) in file.untyped_ids() {
                file.match_ids(&field, &stored(pipeline).await?);
            }
            if let Some(pipeline) = file.untyped_values() {
                file.match_values(&stored(pipeline).await?)?;
            }
        }
        file.notes().iter().for_each(|choice| note(choice));
        let noun = if file.spec().is_some() { "reading" } else { "document" };
        let mut progress = Progress::new(bar(file.size())?, file.unit());
        let sent = send(&mut upload, file, &mut progress).await;
        progress.bar.finish_and_clear();
        let Progress { stored, rejected, skipped, .. } = progress;
        sent.with_context(|| format!("the import stopped after {}", counted(stored, noun)))?;

        let overwrites = upload.overwrites().await?;
        if overwrites > 0 {
            note(&format!("{} replaced or changed.", counted(overwrites, "stored reading")));
        }
        if skipped > 0 {
            note(&format!("The pipeline skipped {}.", counted(skipped, "row")));
        }
        let reported = session.output.report(
            &format!("Imported {} into {name}", counted(stored, noun)),
            doc! {
                "collection": name.as_str(),
                "stored": integer(stored),
                "rejected": integer(rejected),
                "skipped": integer(skipped),
                "overwrites": integer(overwrites),
            },
        );
        let rows = counted(rejected, "row");
        ensure!(rejected == 0, "{rows} could not be stored; correct and import them again");
        reported
    }
}

/// The rows of one request.
enum Payload {
    Batch(Bytes),
    Documents(Bytes),
}

async fn send(
    upload: &mut Upload,
    file: sonde_ingest::Import,
    progress: &mut Progress,
) -> Result<()> {
    let options = CollectionOptions::from(file.spec());
    if upload.needs_sample()
        && let Some(sample) = file.sample()?
    {
        let keys = (0..sample.devices.len() as u32).map(|device| sample.devices.get(device));
        upload.device_sample.replace(keys.map(Bytes::copy_from_slice).collect());
    }
    let (parsed, mut parts) = mpsc::channel(PARTS_AHEAD);
    let parser = tokio::task::spawn_blocking(move || -> Result<()> {
        // Parsing can run ahead, but each write waits for the last: a server on this machine goes
        // first. Only Linux sets that by thread.
        #[cfg(target_os = "linux")]
        let _refusal_is_harmless = rustix::process::nice(5);
        for part in file.parts() {
            let Part { rows, rejections, skipped, bytes } = part?;
            let sent = parsed.blocking_send((encode(rows)?, rejections, skipped, bytes));
            sent.ok().context("the import was abandoned")?;
        }
        Ok(())
    });
    while let Some((payloads, rejections, skipped, bytes)) = parts.recv().await {
        progress.skipped += skipped;
        progress.reject(&rejections);
        for payload in payloads {
            // Created only now, so that a file with no good row leaves no ill-fitting collection.
            if upload.collection.is_none() {
                upload.create(options.clone()).await?;
            }
            let written = match payload {
                Payload::Batch(batch) => upload.send_batch(batch).await,
                Payload::Documents(bson) => upload.send_plain(upload.name.as_str(), bson).await,
            };
            let written = written.answer()?;
            progress.stored += u64::from(written.stored);
            progress.rejected += u64::from(written.rejected);
            written.rejections.iter().for_each(|it| progress.bar.suspend(|| note(&it.reason)));
        }
        progress.bar.inc(bytes);
    }
    parser.await?
}

fn encode(rows: Rows) -> Result<Vec<Payload>> {
    let mut payloads = Vec::new();
    match rows {
        _ if rows.is_empty() => {}
        Rows::Readings(batch) => {
            payloads.push(Payload::Batch(encode_batch(&batch.clustered()).into()))
        }
        Rows::Documents(documents) => {
            let mut bson = Vec::new();
            for document in documents {
                if bson.len() >= REQUEST_BYTES {
                    payloads.push(Payload::Documents(std::mem::take(&mut bson).into()));
                }
                document.to_writer(&mut bson)?;
            }
            payloads.push(Payload::Documents(bson.into()));
        }
    }
    Ok(payloads)
}

struct Progress {
    bar: ProgressBar,
    /// What the file's rejections are numbered by.
    unit: &'static str,
    stored: u64,
    rejected: u64,
    skipped: u64,
}

impl Progress {
    fn new(bar: ProgressBar, unit: &'static str) -> Self {
        Self { bar, unit, stored: 0, rejected: 0, skipped: 0 }
    }

    fn reject(&mut self, rejections: &[Rejection]) {
        for Rejection { origin, reason, .. } in rejections {
            self.rejected += 1;
            if self.bar.is_hidden() || self.rejected <= REJECTIONS_ON_A_TERMINAL {
                self.bar.suspend(|| note(&format!("{} {origin}: {reason}", self.unit)));
            } else if self.rejected == REJECTIONS_ON_A_TERMINAL + 1 {
                self.bar.suspend(|| note("... to list the rest, send stderr to a file"));
            }
        }
    }
}

fn bar(size: Option<u64>) -> Result<ProgressBar> {
    let template = match size {
        Some(_) => "{bar:32} {bytes} of {total_bytes}, {eta} left",
        None => "{spinner} {bytes} at {bytes_per_sec}",
    };
    progress_bar(size, template)
}
