//! `sonde import`. The client parses, and sends columnar batches one at a time, so that they apply
//! in the file's order. The next ones are parsed meanwhile.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document, doc};
use bytes::Bytes;
use clap::Args;
use indicatif::ProgressBar;
use sonde_cluster::encode_batch;
use sonde_ingest::{Destination, ImportOptions, Part, Rejection, Rows};
use sonde_model::{Namespace, OnConflict};
use tokio::sync::mpsc;

use super::collection;
use super::output::{note, progress_bar};
use super::{Session, counted, integer};
use crate::client::{Answer, Client};
use crate::v1::write_request::Documents;
use crate::v1::{
    Collection, CreateCollectionRequest, WriteBatchRequest, WriteConcern, WriteRequest,
};

/// Rejected rows beyond these are only counted, when a person is watching.
const REJECTIONS_ON_A_TERMINAL: u64 = 100;
/// A plain collection's documents are sent in requests of about this size.
const REQUEST_BYTES: usize = 4 << 20;
/// Encoded parts are small, and this many keep the parser busy while the server flushes.
const PARTS_AHEAD: usize = 8;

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
    on_conflict: Option<OnConflict>,
    /// The device, for a file with no device column [default: the file's name]
    #[arg(long, value_name = "ID", conflicts_with_all = ["device_field", "plain"])]
    device: Option<String>,
    /// The zone of times that name none, like Europe/Brussels or +02:00 [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    timezone: Option<String>,
    /// An array in each object, whose items are the readings
    #[arg(long, value_name = "PATH")]
    unwind: Option<String>,
    /// What each write waits for: a majority of its shard's members (1 is served as that), or all
    #[arg(long, value_name = "majority|all", default_value = "majority")]
    write_concern: sonde_cluster::WriteConcern,
    /// Replace the stored readings that have the same devices and times as the file's
    #[arg(long)]
    replace: bool,
    /// Print the rows as they would be stored; needs no server
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    dialect: Dialect,
}

#[derive(Args)]
#[command(next_help_heading = "How the file is written (found in it by default)")]
struct Dialect {
    /// json, bson, csv, tsv, line-protocol or avro
    #[arg(long, value_name = "FORMAT")]
    input_format: Option<String>,
    /// The text's encoding, like windows-1250 or shift_jis
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// What is between the cells: tab, space, or a mark like ';'
    #[arg(long, value_name = "MARK")]
    separator: Option<String>,
    /// The line that names the columns, or 0 if none does
    #[arg(long, value_name = "N")]
    header_line: Option<String>,
    /// The decimal mark, which tells what 1,234 is
    #[arg(long, value_name = "point|comma")]
    decimal: Option<String>,
    /// The order in dates like 03/04/2024
    #[arg(long, value_name = "dmy|mdy|ymd")]
    date_order: Option<String>,
    /// A strptime pattern like '%Y%m%d %H%M', or excel for a spreadsheet's day numbers
    #[arg(long, value_name = "PATTERN", conflicts_with_all = ["date_order", "time_unit"])]
    time_format: Option<String>,
    /// The unit of times that count from 1970
    #[arg(long, value_name = "s|ms|us|ns")]
    time_unit: Option<String>,
}

impl Dialect {
    fn apply(&self, options: &mut ImportOptions) -> sonde_ingest::Result<()> {
        let flags = [
            ("input-format", &self.input_format),
            ("encoding", &self.encoding),
            ("separator", &self.separator),
            ("header-line", &self.header_line),
            ("decimal", &self.decimal),
            ("date-order", &self.date_order),
            ("time-format", &self.time_format),
            ("time-unit", &self.time_unit),
        ];
        let mut given = flags.into_iter().filter_map(|(flag, value)| Some((flag, value.as_ref()?)));
        given.try_for_each(|(flag, value)| options.set(flag, value))
    }
}

impl Import {
    pub async fn run(self, session: &Session) -> Result<()> {
        match &self.collection {
            Some(name) if !self.dry_run => self.store(session, name).await,
            _ => self.preview(session),
        }
    }

    fn open(&self, destination: Destination<'_>) -> Result<sonde_ingest::Import> {
        let mut options = ImportOptions {
            device_fields: self.device_field.clone(),
            device: self.device.clone(),
            timezone: self.timezone.clone(),
            plain: self.plain,
            on_conflict: self.on_conflict,
            replace: self.replace,
            unwind: self.unwind.clone(),
            ..ImportOptions::default()
        };
        self.time_field.iter().try_for_each(|field| options.set("time-field", field))?;
        self.dialect.apply(&mut options)?;
        Ok(sonde_ingest::Import::open(&self.file, &options, destination)?)
    }

    fn preview(&self, session: &Session) -> Result<()> {
        let file = self.open(Destination::New)?;
        file.notes().iter().for_each(|choice| note(choice));
        let mut progress = Progress::new(ProgressBar::hidden(), file.unit());
        let mut printer = session.output.printer();
        for part in file.parts() {
            let Part { rows, rejections, .. } = part?;
            progress.reject(&rejections);
            documents(rows).try_for_each(|document| printer.push(document))?;
        }
        printer.finish()?;
        ensure!(progress.rejected == 0, "{} would be rejected", counted(progress.rejected, "row"));
        Ok(())
    }

    async fn store(&self, session: &Session, name: &Namespace) -> Result<()> {
        let client = session.connect().await?;
        let existing = client.collection(name.as_str()).await?;
        let spec = existing.as_ref().map(collection::stored_spec).transpose()?;
        let mut file = self.open(Destination::of(spec.as_ref()))?;
        if existing.is_some() {
            for (field, pipeline) in file.untyped_ids() {
                file.match_ids(&field, &stored_rows(&client, name, pipeline).await?);
            }
            if let Some(pipeline) = file.untyped_values() {
                file.match_values(&stored_rows(&client, name, pipeline).await?)?;
            }
        }
        file.notes().iter().for_each(|choice| note(choice));
        let noun = if file.spec().is_some() { "reading" } else { "document" };
        let overwrites_before = if existing.is_some() { client.overwrites(name).await? } else { 0 };
        let mut progress = Progress::new(bar(file.size())?, file.unit());
        let concern = WriteConcern::from(self.write_concern);
        let sent = send(&client, name, existing, file, concern, &mut progress).await;
        progress.bar.finish_and_clear();
        let Progress { stored, rejected, .. } = progress;
        sent.with_context(|| format!("the import stopped after {}", counted(stored, noun)))?;

        let overwrites = client.overwrites(name).await?.saturating_sub(overwrites_before);
        if overwrites > 0 {
            note(&format!("{} replaced or changed.", counted(overwrites, "stored reading")));
        }
        let reported = session.output.report(
            &format!("Imported {} into {name}", counted(stored, noun)),
            doc! {
                "collection": name.as_str(),
                "stored": integer(stored),
                "rejected": integer(rejected),
                "overwrites": integer(overwrites),
            },
        );
        let rows = counted(rejected, "row");
        ensure!(rejected == 0, "{rows} could not be stored; correct and import them again");
        reported
    }
}

async fn stored_rows(
    client: &Client,
    name: &Namespace,
    pipeline: Vec<Bson>,
) -> Result<Vec<Document>> {
    let pipeline = Bson::Array(pipeline).into_relaxed_extjson().to_string();
    client.aggregate(name.as_str(), &pipeline).await?.all().await
}

/// What a stretch of the file became.
enum Payload {
    Batch(Bytes),
    Documents(Vec<Bytes>),
}

async fn send(
    client: &Client,
    name: &Namespace,
    mut collection: Option<Collection>,
    file: sonde_ingest::Import,
    concern: WriteConcern,
    progress: &mut Progress,
) -> Result<()> {
    let create = CreateCollectionRequest {
        collection: name.to_string(),
        options: Some(file.spec().into()),
        if_missing: true,
    };
    let mut device_sample = Vec::new();
    if collection.as_ref().is_none_or(|collection| collection.chunks == 0)
        && let Some(sample) = file.sample()?
    {
        let keys = (0..sample.devices.len() as u32).map(|device| sample.devices.get(device));
        device_sample = keys.map(Bytes::copy_from_slice).collect();
    }
    let (parsed, mut parts) = mpsc::channel(PARTS_AHEAD);
    let parser = tokio::task::spawn_blocking(move || -> Result<()> {
        // Parsing can run ahead, but each write waits for the last: a server on this machine goes
        // first. Only Linux sets that by thread.
        #[cfg(target_os = "linux")]
        let _refusal_is_harmless = rustix::process::nice(5);
        for part in file.parts() {
            let Part { rows, rejections, bytes } = part?;
            let sent = parsed.blocking_send((encode(rows)?, rejections, bytes));
            sent.ok().context("the import was abandoned")?;
        }
        Ok(())
    });
    while let Some((payload, rejections, bytes)) = parts.recv().await {
        progress.reject(&rejections);
        // Created only now, so that a file with no good row leaves no ill-fitting collection.
        if payload.is_some() && collection.is_none() {
            collection = Some(client.admin().create_collection(create.clone()).await.answer()?);
        }
        match payload.zip(collection.as_ref()) {
            Some((Payload::Batch(batch), collection)) => {
                let request = WriteBatchRequest {
                    collection: name.to_string(),
                    collection_id: collection.id,
                    batch,
                    device_sample: std::mem::take(&mut device_sample),
                    write_concern: concern.into(),
                };
                let written = client.ingest().write_batch(request).await.answer()?;
                progress.stored += u64::from(written.stored);
            }
            Some((Payload::Documents(requests), _)) => {
                for documents in requests {
                    send_documents(client, &create, documents, concern, progress).await?;
                }
            }
            None => {}
        }
        progress.bar.inc(bytes);
    }
    parser.await?
}

async fn send_documents(
    client: &Client,
    into: &CreateCollectionRequest,
    documents: Bytes,
    concern: WriteConcern,
    progress: &mut Progress,
) -> Result<()> {
    let request = WriteRequest {
        collection: into.collection.clone(),
        documents: Some(Documents::DocumentsBson(documents)),
        options: into.options.clone(),
        write_concern: concern.into(),
    };
    let written = client.ingest().write(request).await.answer()?;
    progress.stored += u64::from(written.stored);
    progress.rejected += u64::from(written.rejected);
    progress.bar.suspend(|| written.rejections.iter().for_each(|each| note(&each.reason)));
    Ok(())
}

fn encode(rows: Rows) -> Result<Option<Payload>> {
    Ok(match rows {
        _ if rows.is_empty() => None,
        Rows::Readings(batch) => Some(Payload::Batch(encode_batch(&batch.clustered()).into())),
        Rows::Documents(documents) => {
            let (mut requests, mut request) = (Vec::new(), Vec::new());
            for document in documents {
                if request.len() >= REQUEST_BYTES {
                    requests.push(std::mem::take(&mut request).into());
                }
                document.to_writer(&mut request)?;
            }
            requests.push(request.into());
            Some(Payload::Documents(requests))
        }
    })
}

/// Rows as they would be stored.
pub fn documents(rows: Rows) -> Box<dyn Iterator<Item = Document>> {
    match rows {
        Rows::Readings(batch) => Box::new((0..batch.len()).map(move |row| batch.document(row))),
        Rows::Documents(documents) => Box::new(documents.into_iter()),
    }
}

struct Progress {
    bar: ProgressBar,
    /// What the file's rejections are numbered by.
    unit: &'static str,
    stored: u64,
    rejected: u64,
}

impl Progress {
    fn new(bar: ProgressBar, unit: &'static str) -> Self {
        Self { bar, unit, stored: 0, rejected: 0 }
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
