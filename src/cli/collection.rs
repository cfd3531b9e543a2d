//! `sonde collection`.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use bson::{Document, doc};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use sonde_model::{Namespace, OnConflict, Precision};

use super::Session;
use super::output::{Format, Output, note};
use crate::client::{Answer, Client};
use crate::units::{format_duration, parse_duration};
use crate::v1::{self, CreateCollectionRequest, DropCollectionRequest, SetRetentionRequest};

const DEFINITION: &str = "name, kind, deviceFields, timeField, shardKey, precision, onConflict";
const COUNTS: &str = "chunks, readings, documents, overwrites, bytes, diskBytes";
const FOREVER: &str = "forever";
const SIZES: &str = "Sizes are of one replica. bytes is its data before compression. diskBytes is \
                     what its files\nhold, without the latest writes, which are in the log.";

#[derive(Subcommand)]
pub enum Command {
    /// Create a collection. `import`, `migrate` and `source add` also create a missing one
    Create {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
        #[command(flatten)]
        fields: Fields,
        /// How readings are spread over shards. Alone, it also names the device fields
        ///   {"deviceId": 1, "timestamp": 1}  the default; splits inside a device too
        ///   {"deviceId": 1}                  a device stays on one shard
        ///   {"deviceId": "hashed"}           the same, spread evenly from the start
        ///   {"region": 1, "deviceId": 1, "timestamp": 1}  a prefix to pin to zones
        ///   {"timestamp": "hashed"}          each hour of a device goes anywhere
        ///   {"timestamp": 1}                 by age; all new readings go to one shard
        #[arg(long, value_name = "JSON", conflicts_with = "plain", verbatim_doc_comment)]
        shard_key: Option<String>,
        /// Floor times to ns (the default), us, ms or s
        #[arg(long, value_name = "UNIT", conflicts_with = "plain")]
        precision: Option<Precision>,
        #[command(flatten)]
        keep: Keep,
    },
    /// Change how long a collection keeps its data. What is older is deleted for good
    Set {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
        #[command(flatten)]
        keep: Keep,
        /// Do not ask first, as it does on a terminal
        #[arg(long, short)]
        yes: bool,
    },
    /// List the collections and their sizes
    #[command(alias = "ls", after_help = SIZES)]
    List,
    /// Delete a collection, its data and its dead letters
    Drop {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Have queries answer without the readings that `sonde status` reports as lost or damaged
    AcceptLoss {
        #[arg(value_name = "DB.COLL")]
        name: Namespace,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

/// In milliseconds, where 0 is for ever.
#[derive(Args)]
pub struct Keep {
    /// How long raw readings stay, like 30d, or forever. Older ones are rejected
    #[arg(long, value_name = "DURATION", value_parser = keep_millis)]
    keep_raw: Option<u64>,
    /// How long summaries stay, like 730d, or forever. No reading outlasts its summaries
    #[arg(long, value_name = "DURATION", value_parser = keep_millis)]
    keep_summaries: Option<u64>,
}

fn keep_millis(text: &str) -> Result<u64, String> {
    if text == FOREVER { Ok(0) } else { parse_duration(text).map_err(|why| why + ", or forever") }
}

fn keep_text(millis: u64) -> String {
    if millis == 0 { FOREVER.into() } else { format_duration(millis) }
}

/// What identifies a collection's documents.
#[derive(Args)]
pub struct Fields {
    /// The field that names the device, like deviceId or meta.sensor; repeat it for several
    #[arg(long, value_name = "PATH")]
    pub device_field: Vec<String>,
    /// The field that holds the time, like timestamp
    #[arg(long, value_name = "PATH", value_parser = NonEmptyStringValueParser::new())]
    pub time_field: Option<String>,
    /// Keep documents by _id, in place of readings by device and time
    #[arg(long, conflicts_with_all = ["device_field", "time_field", "on_conflict"])]
    pub plain: bool,
    /// For readings with the same device and time but other values: keep them all, or merge them,
    /// the later winning field by field [default: keep; for line protocol whose device is the
    /// series, merge]
    #[arg(long, value_name = "keep|merge")]
    pub on_conflict: Option<OnConflict>,
}

impl Fields {
    pub fn options(&self) -> v1::CollectionOptions {
        v1::CollectionOptions {
            plain: self.plain,
            device_fields: self.device_field.clone(),
            time_field: self.time_field.clone().unwrap_or_default(),
            on_conflict: self.on_conflict.map(OnConflict::name).unwrap_or_default().into(),
            ..Default::default()
        }
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let client = session.connect().await?;
        let output = session.output;
        match self {
            Self::Create { name, fields, shard_key, precision, keep } => {
                let options = Some(v1::CollectionOptions {
                    shard_key_json: shard_key.unwrap_or_default(),
                    precision: precision.map(Precision::name).unwrap_or_default().into(),
                    keep_raw_millis: keep.keep_raw.unwrap_or_default(),
                    keep_summaries_millis: keep.keep_summaries.unwrap_or_default(),
                    ..fields.options()
                });
                let collection = name.to_string();
                let request = CreateCollectionRequest { collection, options, if_missing: false };
                let created = client.admin().create_collection(request).await.answer()?;
                if let Some(warning) = &created.warning {
                    note(&format!("warning: {warning}"));
                }
                let sentence = format!("Created {}", describe(&created));
                output.report(&sentence, definition(output, &created))
            }
            Self::Set { name, keep, yes } => set(output, &client, &name, keep, yes).await,
            Self::List => {
                let collections = client.collections().await?;
                let none =
                    "There are no collections. `sonde import` or `sonde source add` makes one.";
                output.list(collections.iter().map(|status| row(output, status)), none)?;
                if !collections.is_empty() && output.is_table() {
                    note(SIZES);
                }
                Ok(())
            }
            Self::AcceptLoss { name, yes } => {
                if !yes {
                    confirm(&format!(
                        "giving up what {name} still lacks means that no restore can mend it"
                    ))?;
                }
                let request = v1::AcceptLossRequest { collection: name.to_string() };
                let accepted = client.admin().accept_loss(request).await.answer()?.accepted;
                let sentence = match accepted {
                    true => format!("Queries on {name} now answer from what it holds"),
                    false => format!("{name} has lost nothing"),
                };
                output.report(&sentence, doc! { "collection": name.as_str(), "accepted": accepted })
            }
            Self::Drop { name, yes } => {
                if !yes && client.collection(name.as_str()).await?.is_some() {
                    confirm(&format!("dropping {name} deletes its data for good"))?;
                }
                let request = DropCollectionRequest { collection: name.to_string() };
                client.admin().drop_collection(request).await.answer()?;
                output.report(&format!("Dropped {name}"), doc! { "dropped": name.as_str() })
            }
        }
    }
}

async fn set(
    output: Output,
    client: &Client,
    name: &Namespace,
    keep: Keep,
    yes: bool,
) -> Result<()> {
    let Keep { keep_raw, keep_summaries } = keep;
    ensure!(keep_raw.or(keep_summaries).is_some(), "give --keep-raw, --keep-summaries or both");
    let shortest = [keep_raw, keep_summaries].into_iter().flatten().filter(|&it| it > 0).min();
    if let Some(millis) = shortest.filter(|_| !yes && io::stdin().is_terminal()) {
        let age = format_duration(millis);
        let question = format!("Delete the readings of {name} for good once they are {age} old?");
        ensure!(agrees(&question)?, "{name} was not changed");
    }
    let request = SetRetentionRequest {
        collection: name.to_string(),
        keep_raw_millis: keep_raw,
        keep_summaries_millis: keep_summaries,
    };
    let changed = client.admin().set_retention(request).await.answer()?;
    let (raw, summaries) = kept(&changed);
    let sentence = format!("{name} keeps raw readings: {raw}; summaries: {summaries}");
    output.report(&sentence, definition(output, &changed))
}

/// How long raw readings are kept in effect, and how long summaries are.
fn kept(collection: &v1::Collection) -> (String, String) {
    let options = collection.options.clone().unwrap_or_default();
    let (raw, summaries) = (options.keep_raw_millis, options.keep_summaries_millis);
    (keep_text(if raw == 0 { summaries } else { raw }), keep_text(summaries))
}

fn confirm(consequence: &str) -> Result<()> {
    ensure!(io::stdin().is_terminal(), "{consequence}; add --yes to go ahead");
    ensure!(agrees(&format!("warning: {consequence}. Go ahead?"))?, "nothing was changed");
    Ok(())
}

fn agrees(question: &str) -> Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// A collection's name and identity, to go in a sentence.
pub fn describe(collection: &v1::Collection) -> String {
    let identity = match collection.options.as_ref().filter(|options| !options.plain) {
        Some(options) if options.device_fields.is_empty() => {
            format!("time: {}", options.time_field)
        }
        Some(options) => {
            format!("device: {}; time: {}", options.device_fields.join(", "), options.time_field)
        }
        None => "plain".into(),
    };
    format!("{} ({identity})", collection.name)
}

fn definition(output: Output, collection: &v1::Collection) -> Document {
    let is_plain = collection.options.as_ref().is_some_and(|options| options.plain);
    let kind = if is_plain { "plain" } else { "readings" };
    let (raw, summaries) = kept(collection);
    let derived = doc! { "kind": kind, "keepRaw": raw, "keepSummaries": summaries };
    let mut columns = DEFINITION.to_owned();
    if collection.raw_from_millis.is_some() {
        columns += ", keepRaw, keepSummaries, rawFrom";
    }
    if collection.summaries_from_millis.is_some() && output.format() == Format::Json {
        columns += ", summariesFrom";
    }
    output.row(&(derived, collection), &columns)
}

pub fn row(output: Output, status: &v1::CollectionStatus) -> Document {
    let mut row = definition(output, &status.collection.clone().unwrap_or_default());
    row.extend(output.row_of_counts(status, COUNTS, status.uncounted.as_deref()));
    row
}
