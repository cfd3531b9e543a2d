//! `sonde collection`.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail, ensure};
use bson::{Bson, DateTime, Document, doc};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use sonde_model::{Expiry, Hour, MILLI_NANOS, Namespace, OnConflict, Precision, ReadingsSpec};

use super::output::{Format, note};
use super::{Session, duration, integer};
use crate::client::{Answer, Client};
use crate::operations::CollectionOptions;
use crate::v1::{self, CreateCollectionRequest, DropCollectionRequest, SetRetentionRequest};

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
    if text == FOREVER { Ok(0) } else { duration::parse(text).map_err(|why| why + ", or forever") }
}

fn keep_text(millis: u64) -> String {
    if millis == 0 { FOREVER.into() } else { duration::format(millis) }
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
        match self {
            Self::Create { name, fields, shard_key, precision, keep } => {
                let options = Some(v1::CollectionOptions {
                    shard_key_json: shard_key.unwrap_or_default(),
                    precision: precision.map(Precision::name).unwrap_or_default().into(),
                    keep_raw_millis: keep.keep_raw.unwrap_or_default(),
                    keep_summaries_millis: keep.keep_summaries.unwrap_or_default(),
                    ..fields.options()
                });
                let request = CreateCollectionRequest {
                    collection: name.to_string(),
                    options,
                    if_missing: false,
                };
                let created = client.admin().create_collection(request).await.answer()?;
                if let Some(warning) = &created.warning {
                    note(&format!("warning: {warning}"));
                }
                let sentence = format!("Created {}", describe(&created));
                session.output.report(&sentence, definition(session, &created))
            }
            Self::Set { name, keep, yes } => set(session, &client, &name, keep, yes).await,
            Self::List => {
                let collections = client.collections().await?;
                if collections.is_empty() && session.output.format() == Format::Table {
                    note(
                        "There are no collections. `sonde import` or `sonde source add` makes one.",
                    );
                }
                session.output.print(collections.iter().map(|status| row(session, status)))?;
                if !collections.is_empty() && session.output.format() == Format::Table {
                    note(SIZES);
                }
                Ok(())
            }
            Self::Drop { name, yes } => {
                if !yes && client.collection(name.as_str()).await?.is_some() {
                    confirm_drop(&name)?;
                }
                let request = DropCollectionRequest { collection: name.to_string() };
                client.admin().drop_collection(request).await.answer()?;
                session.output.report(&format!("Dropped {name}"), doc! { "dropped": name.as_str() })
            }
        }
    }
}

async fn set(
    session: &Session,
    client: &Client,
    name: &Namespace,
    keep: Keep,
    yes: bool,
) -> Result<()> {
    let Keep { keep_raw, keep_summaries } = keep;
    ensure!(keep_raw.or(keep_summaries).is_some(), "give --keep-raw, --keep-summaries or both");
    let shortest = [keep_raw, keep_summaries].into_iter().flatten().filter(|&it| it > 0).min();
    if let Some(millis) = shortest.filter(|_| !yes && io::stdin().is_terminal()) {
        let age = duration::format(millis);
        let question = format!("Delete the readings of {name} for good once they are {age} old?");
        ensure!(agrees(&question)?, "{name} was not changed");
    }
    let request = SetRetentionRequest {
        collection: name.to_string(),
        keep_raw_millis: keep_raw,
        keep_summaries_millis: keep_summaries,
    };
    let changed = client.admin().set_retention(request).await.answer()?;
    let (raw, summaries) = kept(&changed.options.clone().unwrap_or_default());
    let sentence = format!("{name} keeps raw readings: {raw}; summaries: {summaries}");
    session.output.report(&sentence, definition(session, &changed))
}

/// How long raw readings are kept in effect, and how long summaries are.
fn kept(options: &v1::CollectionOptions) -> (String, String) {
    let (raw, summaries) = (options.keep_raw_millis, options.keep_summaries_millis);
    (keep_text(if raw == 0 { summaries } else { raw }), keep_text(summaries))
}

fn confirm_drop(name: &Namespace) -> Result<()> {
    if !io::stdin().is_terminal() {
        bail!("dropping {name} deletes its data for good; add --yes to go ahead");
    }
    ensure!(agrees(&format!("Drop {name} and delete its data for good?"))?, "{name} was kept");
    Ok(())
}

fn agrees(question: &str) -> Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

/// An existing collection's spec, with the server's watermarks and not this machine's.
pub fn stored_spec(collection: &v1::Collection) -> Result<Option<ReadingsSpec>> {
    let hour = |millis: Option<i64>| {
        millis.map_or(Expiry::NONE.raw, |millis| Hour::of(millis.saturating_mul(MILLI_NANOS)))
    };
    let (raw, summaries) =
        (hour(collection.raw_from_millis), hour(collection.summaries_from_millis));
    let mut spec = spec(collection.options.clone())?;
    if let Some(spec) = &mut spec {
        spec.retention.expiry = Expiry { raw, summaries };
        spec.keeps_key_order = collection.keeps_key_order;
    }
    Ok(spec)
}

/// `None` for a plain collection.
pub fn spec(options: Option<v1::CollectionOptions>) -> Result<Option<ReadingsSpec>> {
    Ok(CollectionOptions::try_from(options.unwrap_or_default())?.spec()?)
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

fn definition(session: &Session, collection: &v1::Collection) -> Document {
    let options = collection.options.clone().unwrap_or_default();
    let (keep_raw, keep_summaries) = kept(&options);
    let (device_fields, shard_key): (Bson, Bson) = match session.output.format() {
        Format::Json => {
            let shard_key = sonde_ingest::parse_json(&options.shard_key_json);
            (options.device_fields.into(), shard_key.unwrap_or(Bson::Null))
        }
        _ => (options.device_fields.join(",").into(), options.shard_key_json.into()),
    };
    let mut definition = doc! {
        "name": &collection.name,
        "kind": if options.plain { "plain" } else { "readings" },
        "deviceFields": device_fields,
        "timeField": options.time_field,
        "shardKey": shard_key,
        "precision": options.precision,
        "onConflict": options.on_conflict,
    };
    if let Some(raw_from) = collection.raw_from_millis {
        definition.extend(doc! {
            "keepRaw": keep_raw,
            "keepSummaries": keep_summaries,
            "rawFrom": DateTime::from_millis(raw_from),
        });
    }
    if let Some(from) =
        collection.summaries_from_millis.filter(|_| session.output.format() == Format::Json)
    {
        definition.insert("summariesFrom", DateTime::from_millis(from));
    }
    definition
}

pub fn row(session: &Session, status: &v1::CollectionStatus) -> Document {
    let (collection, tally) =
        (status.collection.clone().unwrap_or_default(), status.tally.unwrap_or_default());
    let mut row = definition(session, &collection);
    row.extend(doc! {
        "chunks": integer(collection.chunks.into()),
        "readings": integer(tally.readings),
        "documents": integer(tally.documents),
        "overwrites": integer(tally.overwrites),
        "bytes": session.bytes(tally.bytes),
        "diskBytes": session.bytes(tally.disk_bytes),
    });
    row
}
