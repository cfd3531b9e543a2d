//! `sonde source`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document, doc};
use clap::{Args, Subcommand};
use sonde_ingest::{Decoded, Sample, SourceSettings, TopicOffset};
use sonde_model::{Namespace, Precision};

use super::collection::{self, Fields};
use super::output::{Format, note};
use super::{Session, counted, import, integer};
use crate::client::Answer;
use crate::v1::{
    AddSourceRequest, PauseSourceRequest, Property, RemoveSourceRequest, ResumeSourceRequest,
    SkipBatchRequest, SourceConsumer, SourcePartition, SourceStatus,
};

/// How long a broker may take to show a topic's first messages. Adding a source can do without.
const SAMPLE_PATIENCE: Duration = Duration::from_secs(3);
const PREVIEW_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
pub enum Command {
    /// Consume Kafka topics into a collection
    ///
    /// The source comes back after a restart. A message that cannot be stored becomes a dead
    /// letter in DB.COLL.rejected. A new collection's device and time fields are found in the
    /// topic's first messages.
    Add(Box<Add>),
    /// List the sources and their lag
    #[command(alias = "ls")]
    List,
    /// Stop a source on every node until it is resumed, restarts included
    Pause { name: String },
    /// Let a paused source go on from where it stopped
    Resume { name: String },
    /// Give up the corrupt batch that a partition waits at. Its messages are lost
    Skip {
        name: String,
        /// Where it waits, as `sonde status` says
        #[arg(value_name = "TOPIC/PARTITION@OFFSET", value_parser = topic_offset)]
        at: TopicOffset,
    },
    /// Stop a source for good. What it stored stays
    #[command(alias = "rm")]
    Remove { name: String },
}

#[derive(Args)]
pub struct Add {
    /// A name of your choice
    name: String,
    /// Kafka's bootstrap servers, as host:port separated by commas
    #[arg(long, value_name = "LIST")]
    brokers: String,
    /// The topic to consume, or a pattern that begins with ^, like '^sensors\..*'
    #[arg(long)]
    topic: String,
    /// Where the readings go; created if missing
    #[arg(long, value_name = "DB.COLL")]
    collection: Namespace,
    /// A librdkafka consumer property, like group.id=plant; may be repeated
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    properties: Vec<String>,
    /// Where to begin: earliest, latest, or a time like 2024-06-15T12:00:00Z [default: earliest]
    #[arg(long, value_name = "earliest|latest|TIME")]
    start: Option<String>,
    /// Where Avro messages' schemas are, like https://user:password@registry:8081
    #[arg(long, value_name = "URL")]
    schema_registry: Option<String>,
    /// A PEM file with the certificates to trust for the registry
    #[arg(long, value_name = "FILE", requires = "schema_registry")]
    schema_registry_ca: Option<PathBuf>,
    #[command(flatten)]
    fields: Fields,
    /// An array in each message whose items are the readings
    #[arg(long, value_name = "PATH")]
    unwind: Option<String>,
    /// The unit of times that are numbers: s, ms, us or ns [default: by their size]
    #[arg(long, value_name = "UNIT")]
    time_unit: Option<Precision>,
    /// The zone of times that name none, like Europe/Brussels or +02:00 [default: UTC]
    #[arg(long, value_name = "ZONE", allow_hyphen_values = true)]
    timezone: Option<String>,
    /// Print the topic's first messages as they would be stored; needs no server
    #[arg(long)]
    dry_run: bool,
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        match self {
            Self::Add(add) => add.run(session).await,
            Self::List => list(session).await,
            Self::Pause { name } => {
                let request = PauseSourceRequest { name: name.clone() };
                session.connect().await?.admin().pause_source(request).await.answer()?;
                let sentence =
                    format!("Paused source {name}. `sonde source resume {name}` undoes it");
                session.output.report(&sentence, doc! { "paused": name })
            }
            Self::Resume { name } => {
                let request = ResumeSourceRequest { name: name.clone() };
                session.connect().await?.admin().resume_source(request).await.answer()?;
                session.output.report(&format!("Resumed source {name}"), doc! { "resumed": name })
            }
            Self::Skip { name, at } => skip(session, name, at).await,
            Self::Remove { name } => {
                let request = RemoveSourceRequest { name: name.clone() };
                session.connect().await?.admin().remove_source(request).await.answer()?;
                session.output.report(&format!("Removed source {name}"), doc! { "removed": name })
            }
        }
    }
}

impl Add {
    /// Without the collection's options.
    fn request(&self) -> Result<AddSourceRequest> {
        // Not parsed by clap, which would echo a mistyped password.
        let properties = self.properties.iter().map(|property| {
            let (key, value) = property.split_once('=').context("write each -X as KEY=VALUE")?;
            Ok(Property { key: key.into(), value: value.into() })
        });
        let authorities = self.schema_registry_ca.as_ref().map(|path| {
            std::fs::read_to_string(path)
                .with_context(|| format!("cannot read {} as a PEM file", path.display()))
        });
        Ok(AddSourceRequest {
            name: self.name.clone(),
            collection: self.collection.to_string(),
            options: None,
            brokers: self.brokers.clone(),
            topic: self.topic.clone(),
            properties: properties.collect::<Result<_>>()?,
            start: self.start.clone(),
            schema_registry: self.schema_registry.clone(),
            schema_registry_ca: authorities.transpose()?,
            unwind: self.unwind.clone(),
            time_unit: self.time_unit.map(|unit| unit.name().into()),
            timezone: self.timezone.clone(),
        })
    }

    async fn run(self, session: &Session) -> Result<()> {
        let mut request = self.request()?;
        let settings = SourceSettings::try_from(&request)?;
        let Self { name, topic, collection, mut fields, dry_run, .. } = self;
        if dry_run {
            return preview(session, &settings, fields);
        }
        let client = session.connect().await?;
        let mut notes = Vec::new();
        if is_open(&fields) && client.collection(collection.as_str()).await?.is_none() {
            let sample =
                tokio::task::spawn_blocking(move || settings.sample(SAMPLE_PATIENCE)).await?;
            // The server may reach a broker that this machine cannot, and the topic may come later.
            notes.extend(sample.as_ref().err().map(|why| format!("warning: {why}")));
            notes.extend(choose(&sample.unwrap_or_default(), &mut fields)?);
        }
        request.options = Some(fields.options());
        let added = client.admin().add_source(request).await.answer()?;
        notes.iter().for_each(|choice| note(choice));
        let into = collection::describe(&added.collection.unwrap_or_default());
        session.output.report(
            &format!(
                "Added source {name}, from topic {topic} into {into}. `sonde status` shows its lag"
            ),
            doc! { "name": name, "topic": topic, "collection": collection.as_str() },
        )
    }
}

fn topic_offset(text: &str) -> Result<TopicOffset> {
    let parse = || {
        let (topic, place) = text.split_once('/')?;
        let (partition, offset) = place.split_once('@')?;
        let (partition, offset) = (partition.parse().ok()?, offset.parse().ok()?);
        Some(TopicOffset { topic: topic.into(), partition, offset })
    };
    parse().context("write it like sensors/0@1500")
}

async fn skip(session: &Session, source: String, at: TopicOffset) -> Result<()> {
    let TopicOffset { topic, partition, offset } = at.clone();
    let request = SkipBatchRequest { source, topic, partition, offset };
    let end = session.connect().await?.admin().skip_batch(request).await.answer()?.resumed_at;
    let messages = counted(end.abs_diff(offset), "message");
    session.output.report(
        &format!("Skipped {messages} from {at}. The partition goes on at offset {end}"),
        doc! { "skipped": end - offset, "resumedAt": end },
    )
}

/// Whether the flags leave a field to be found.
fn lacks_field(fields: &Fields) -> bool {
    fields.device_field.is_empty() || fields.time_field.is_none()
}

/// Whether the flags leave anything to the topic's messages.
fn is_open(fields: &Fields) -> bool {
    !fields.plain && (lacks_field(fields) || fields.on_conflict.is_none())
}

/// Settles what the flags left open, and returns what to tell the user.
fn choose(sample: &Sample, fields: &mut Fields) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    if lacks_field(fields) {
        let spec;
        (spec, notes) = sample.choose(&fields.device_field, fields.time_field.as_deref())?;
        (fields.device_field, fields.time_field) = (spec.device_fields, Some(spec.time_field));
    }
    fields.on_conflict = fields.on_conflict.or(sample.on_conflict(&fields.device_field));
    Ok(notes)
}

fn preview(session: &Session, settings: &SourceSettings, mut fields: Fields) -> Result<()> {
    let sample = settings.sample(PREVIEW_PATIENCE)?;
    if is_open(&fields) {
        choose(&sample, &mut fields)?.iter().for_each(|choice| note(choice));
    }
    let spec = collection::spec(Some(fields.options()))?;
    let Decoded { rows, rejections } = sample.preview(spec.as_ref());
    if rows.is_empty() && rejections.is_empty() {
        note(&format!("Topic {} has no messages to show.", settings.topic));
    }
    session.output.print(import::documents(rows))?;
    for rejection in &rejections {
        note(&format!("offset {}: {}", rejection.origin, rejection.reason));
    }
    let dead_letters = counted(rejections.len() as u64, "dead letter");
    ensure!(rejections.is_empty(), "these messages would make {dead_letters}");
    Ok(())
}

async fn list(session: &Session) -> Result<()> {
    let sources = session.connect().await?.sources().await?;
    if session.output.format() != Format::Table {
        return session.output.print(sources.iter().map(details));
    }
    if sources.is_empty() {
        note("There are no sources. `sonde source add` makes one.");
    }
    session.output.print(sources.iter().map(row))?;
    sources.iter().flat_map(remarks).for_each(|remark| note(&remark));
    Ok(())
}

pub fn row(source: &SourceStatus) -> Document {
    doc! {
        "name": &source.name,
        "brokers": &source.brokers,
        "topic": &source.topic,
        "collection": &source.collection,
        "state": &source.state,
        "lag": source.lag.map_or(Bson::Null, integer),
        "stored": integer(source.stored),
        "rejected": integer(source.rejected),
        "skipped": integer(source.skipped),
        "missed": integer(source.missed),
    }
}

pub fn details(source: &SourceStatus) -> Document {
    let properties = source.properties.iter().map(|each| (each.key.clone(), (&each.value).into()));
    let consumer =
        |each: &SourceConsumer| doc! { "node": &each.node, "partitions": &each.partitions };
    let partition = |each: &SourcePartition| {
        doc! {
            "topic": &each.topic,
            "partition": each.partition,
            "node": &each.node,
            "lag": each.lag.map(integer),
            "stored": integer(each.stored),
            "rejected": integer(each.rejected),
            "skipped": integer(each.skipped),
            "missed": integer(each.missed),
        }
    };
    let mut details = row(source);
    details.extend(doc! {
        "deviceFromKey": integer(source.device_from_key),
        "timeFromRecord": integer(source.time_from_record),
        "corrupt": integer(source.corrupt),
        "error": &source.error,
        "group": &source.group,
        "consumers": source.consumers.iter().map(consumer).collect::<Vec<_>>(),
        "partitions": source.partitions.iter().map(partition).collect::<Vec<_>>(),
        "start": &source.start,
        "schemaRegistry": &source.schema_registry,
        "properties": properties.collect::<Document>(),
    });
    details
}

/// What a table has no room for.
pub fn remarks(source: &SourceStatus) -> impl Iterator<Item = String> {
    let some =
        |count, noun, what: &str| (count > 0).then(|| format!("{} {what}", counted(count, noun)));
    let see = format!("kept; see `sonde rejected list {}`", source.collection);
    let remarks = [
        source.error.clone(),
        (source.state == "paused")
            .then(|| format!("paused; see `sonde source resume {}`", source.name)),
        some(source.missed, "message", "aged out unread; raise the topic's retention"),
        some(source.corrupt, "message", "lost in corrupt batches that were skipped"),
        some(source.rejected, "dead letter", &see),
        some(source.device_from_key, "reading", "had no device, and took the message's key"),
        some(source.time_from_record, "reading", "had no time, and took the Kafka record's"),
    ];
    remarks.into_iter().flatten().map(|remark| format!("{}: {remark}", source.name))
}
