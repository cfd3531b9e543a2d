//! `sonde collection`.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail, ensure};
use bson::{Bson, Document, doc};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use sonde_model::{Namespace, Precision, ReadingsSpec};

use super::output::{Format, note};
use super::{Session, integer};
use crate::client::Answer;
use crate::operations::CollectionOptions;
use crate::v1::{self, CreateCollectionRequest, DropCollectionRequest};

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
    },
    /// List the collections and their sizes
    #[command(alias = "ls")]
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
    #[arg(long, conflicts_with_all = ["device_field", "time_field"])]
    pub plain: bool,
}

impl Fields {
    pub fn options(&self) -> v1::CollectionOptions {
        v1::CollectionOptions {
            plain: self.plain,
            device_fields: self.device_field.clone(),
            time_field: self.time_field.clone().unwrap_or_default(),
            ..Default::default()
        }
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let client = session.connect().await?;
        match self {
            Self::Create { name, fields, shard_key, precision } => {
                let options = Some(v1::CollectionOptions {
                    shard_key_json: shard_key.unwrap_or_default(),
                    precision: precision.map(Precision::name).unwrap_or_default().into(),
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
            Self::List => {
                let collections = client.collections().await?;
                if collections.is_empty() && session.output.format() == Format::Table {
                    note(
                        "There are no collections. `sonde import` or `sonde source add` makes one.",
                    );
                }
                session.output.print(collections.iter().map(|status| row(session, status)))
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

fn confirm_drop(name: &Namespace) -> Result<()> {
    if !io::stdin().is_terminal() {
        bail!("dropping {name} deletes its data for good; add --yes to go ahead");
    }
    write!(io::stderr(), "Drop {name} and delete its data for good? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    ensure!(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"), "{name} was kept");
    Ok(())
}

/// `None` for a plain collection.
pub fn spec(options: Option<v1::CollectionOptions>) -> Result<Option<ReadingsSpec>> {
    Ok(CollectionOptions::try_from(options.unwrap_or_default())?.spec()?)
}

/// A collection's name and identity, to go in a sentence.
pub fn describe(collection: &v1::Collection) -> String {
    let identity = match collection.options.as_ref().filter(|options| !options.plain) {
        Some(options) => {
            format!("device: {}; time: {}", options.device_fields.join(", "), options.time_field)
        }
        None => "plain".into(),
    };
    format!("{} ({identity})", collection.name)
}

fn definition(session: &Session, collection: &v1::Collection) -> Document {
    let options = collection.options.clone().unwrap_or_default();
    let (device_fields, shard_key): (Bson, Bson) = match session.output.format() {
        Format::Json => {
            let shard_key = sonde_ingest::parse_json(&options.shard_key_json);
            (options.device_fields.into(), shard_key.unwrap_or(Bson::Null))
        }
        _ => (options.device_fields.join(",").into(), options.shard_key_json.into()),
    };
    doc! {
        "name": &collection.name,
        "kind": if options.plain { "plain" } else { "readings" },
        "deviceFields": device_fields,
        "timeField": options.time_field,
        "shardKey": shard_key,
        "precision": options.precision,
    }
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
    });
    row
}
