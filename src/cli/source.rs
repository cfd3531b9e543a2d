//! `sonde source`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bson::{Document, doc};
use clap::{Args, Subcommand};
use sonde_ingest::{Preview, Sample, SourceSettings, TopicOffset, descriptor_set};
use sonde_model::{Namespace, Precision, ReadingsSpec};

use super::Session;
use super::collection::{self, Fields};
use super::output::{Output, counted, note, note_transform};
use crate::client::Answer;
use crate::documents::from_rows;
use crate::v1::{self, AddSourceRequest, Property, SourceStatus};

/// How long a broker may take to show a topic's first messages. Adding a source can do without.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(3);
const PREVIEW_TIMEOUT: Duration = Duration::from_secs(10);

const COLUMNS: &str =
    "name, brokers, topic, collection, state, lag, stored, rejected, skipped, missed";
const DETAILS: &str = "deviceFromKey, timeFromRecord, corrupt, error, group, consumers, \
                       partitions, start, schemaRegistry, properties, pipelineJson";

#[derive(Subcommand)]
pub enum Command {
    /// Consume Kafka or MQTT topics into a collection
    ///
    /// The source comes back after a restart. A message that cannot be stored becomes a dead
    /// letter in DB.COLL.rejected. A new collection's device and time fields are found in the
    /// topic's first messages.
    Add(Box<Add>),
    /// List the sources and their lag
    #[command(alias = "ls")]
    List,
    /// Change how a source reads its messages, from its position on
    #[command(arg_required_else_help = true)]
    Set {
        name: String,
        #[command(flatten)]
        reading: Reading,
    },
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
    /// Kafka's bootstrap servers, as host:port separated by commas, or an MQTT broker's URL, like
    /// mqtt://broker:1883 or mqtts://user:password@broker:8883
    #[arg(long, value_name = "LIST")]
    brokers: String,
    /// The topic to consume, or a pattern that begins with ^, like '^sensors\..*'. For MQTT, a filter
    /// like 'sensors/+/up'
    #[arg(long)]
    topic: String,
    /// Where the readings go; created if missing
    #[arg(long, value_name = "DB.COLL")]
    collection: Namespace,
    /// A librdkafka consumer property, like group.id=plant, or an MQTT one, like
    /// ssl.ca.location=FILE; may be repeated
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    properties: Vec<String>,
    /// Where to begin: earliest, latest, or a time like 2024-06-15T12:00:00Z [default: earliest]
    #[arg(long, value_name = "earliest|latest|TIME")]
    start: Option<String>,
    /// Where Avro or Protobuf messages' schemas are, like https://user:password@registry:8081
    #[arg(long, value_name = "URL")]
    schema_registry: Option<String>,
    /// A PEM file with the certificates to trust for the registry
    #[arg(long, value_name = "FILE", requires = "schema_registry")]
    schema_registry_ca: Option<PathBuf>,
    #[command(flatten)]
    fields: Fields,
    /// The level of an MQTT topic that is the device, from 1 [default: what the wildcards match]
    #[arg(long, value_name = "N")]
    device_level: Option<u32>,
    #[command(flatten)]
    reading: Reading,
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

/// The settings that `source set` can change.
#[derive(Args)]
pub struct Reading {
    /// Stages to run on each message: $match, $set, $project, $unset, $unwind or $replaceWith. They
    /// can read $$topic, $$key and $$headers
    #[arg(long, value_name = "JSON")]
    pipeline: Option<String>,
    /// For Protobuf with no registry: a .proto file, or a descriptor set from protoc
    #[arg(long, value_name = "FILE")]
    proto: Option<PathBuf>,
    /// The messages' type in that file, like plant.Reading [default: its only outermost one]
    #[arg(long, value_name = "NAME")]
    proto_message: Option<String>,
}

impl Reading {
    fn request(&self, name: &str) -> Result<v1::SetSourceRequest> {
        Ok(v1::SetSourceRequest {
            name: name.into(),
            pipeline_json: self.pipeline.clone(),
            proto: self.proto.as_deref().map(descriptor_set).transpose()?.map(Into::into),
            proto_message: self.proto_message.clone(),
        })
    }
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let (sentence, report) = match self {
            Self::Add(add) => return add.run(session).await,
            Self::List => return list(session).await,
            Self::Skip { name, at } => return skip(session, name, at).await,
            Self::Set { name, reading } => {
                let request = reading.request(&name)?;
                let names_none =
                    request == v1::SetSourceRequest { name: name.clone(), ..Default::default() };
                ensure!(!names_none, "give --pipeline, --proto or --proto-message");
                session.admin().await?.set_source(request).await.answer()?;
                (format!("Changed source {name}, from its position on"), doc! { "changed": name })
            }
            Self::Pause { name } => {
                let request = v1::PauseSourceRequest { name: name.clone() };
                session.admin().await?.pause_source(request).await.answer()?;
                let undo = format!("`sonde source resume {name}` undoes it");
                (format!("Paused source {name}. {undo}"), doc! { "paused": name })
            }
            Self::Resume { name } => {
                let request = v1::ResumeSourceRequest { name: name.clone() };
                session.admin().await?.resume_source(request).await.answer()?;
                (format!("Resumed source {name}"), doc! { "resumed": name })
            }
            Self::Remove { name } => {
                let request = v1::RemoveSourceRequest { name: name.clone() };
                session.admin().await?.remove_source(request).await.answer()?;
                (format!("Removed source {name}"), doc! { "removed": name })
            }
        };
        session.output.report(&sentence, report)
    }
}

impl Add {
    /// The request, but for the collection's options, which may depend on the topic's messages.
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
        let v1::SetSourceRequest { name, pipeline_json, proto, proto_message } =
            self.reading.request(&self.name)?;
        Ok(AddSourceRequest {
            name,
            pipeline_json,
            proto,
            proto_message,
            device_level: self.device_level,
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
        let Self { name, topic, collection, mut fields, dry_run, device_level, .. } = self;
        if dry_run {
            let sample = tokio::task::spawn_blocking(move || settings.sample(PREVIEW_TIMEOUT));
            return preview(session, &sample.await??, &topic, fields, device_level.is_some());
        }
        let client = session.connect().await?;
        let mut notes = Vec::new();
        if needs_sample(&fields) && client.collection(collection.as_str()).await?.is_none() {
            let sample =
                tokio::task::spawn_blocking(move || settings.sample(SAMPLE_TIMEOUT)).await?;
            // The server may reach a broker that this machine cannot, and the topic may come later.
            notes.extend(sample.as_ref().err().map(|why| format!("warning: {why}")));
            notes.extend(choose(&sample.unwrap_or_default(), &mut fields, device_level.is_some())?);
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
    let request = v1::SkipBatchRequest { source, topic, partition, offset };
    let end = session.admin().await?.skip_batch(request).await.answer()?.resumed_at;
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
fn needs_sample(fields: &Fields) -> bool {
    !fields.plain && (lacks_field(fields) || fields.on_conflict.is_none())
}

/// Settles what the flags left open, and returns what to tell the user.
fn choose(sample: &Sample, fields: &mut Fields, has_device_level: bool) -> Result<Vec<String>> {
    let mut notes = Vec::new();
    if has_device_level && fields.device_field.is_empty() {
        fields.device_field = ReadingsSpec::default().device_fields;
    }
    if lacks_field(fields) {
        let spec;
        (spec, notes) = sample.choose(&fields.device_field, fields.time_field.as_deref())?;
        (fields.device_field, fields.time_field) = (spec.device_fields, Some(spec.time_field));
    }
    fields.on_conflict = fields.on_conflict.or(sample.on_conflict(&fields.device_field));
    Ok(notes)
}

fn preview(
    session: &Session,
    sample: &Sample,
    topic: &str,
    mut fields: Fields,
    has_device_level: bool,
) -> Result<()> {
    if needs_sample(&fields) {
        choose(sample, &mut fields, has_device_level)?.iter().for_each(|choice| note(choice));
    }
    let previews = sample.preview(fields.options().spec()?.as_ref());
    if previews.is_empty() {
        note(&format!("Topic {topic} has no messages to show."));
    }
    let (mut rows, mut reasons) = (Vec::new(), Vec::new());
    for Preview { place, before, decoded } in previews {
        let after = Vec::from_iter(from_rows(decoded.rows));
        if !before.is_empty() {
            note_transform(&place, &before, &after);
        }
        rows.extend(after);
        reasons.extend(decoded.rejections.iter().map(|it| format!("{place}: {}", it.reason)));
    }
    session.output.print(rows)?;
    reasons.iter().for_each(|reason| note(reason));
    ensure!(
        reasons.is_empty(),
        "these messages would make {}",
        counted(reasons.len(), "dead letter")
    );
    Ok(())
}

async fn list(session: &Session) -> Result<()> {
    let sources = session.connect().await?.sources().await?;
    let rows = sources.iter().map(|source| row(session.output, source));
    session.output.list(rows, "There are no sources. `sonde source add` makes one.")?;
    if session.output.is_table() {
        sources.iter().flat_map(remarks).for_each(|remark| note(&remark));
    }
    Ok(())
}

pub fn row(output: Output, source: &SourceStatus) -> Document {
    if output.is_table() {
        return output.row(source, COLUMNS);
    }
    let properties = source.properties.iter().map(|it| (it.key.clone(), (&it.value).into()));
    let mut row = output.row(source, &format!("{COLUMNS}, {DETAILS}"));
    row.insert("properties", Document::from_iter(properties));
    row
}

/// The warnings about a source, which are printed below the table.
pub fn remarks(source: &SourceStatus) -> impl Iterator<Item = String> {
    let some =
        |count, noun, what: &str| (count > 0).then(|| format!("{} {what}", counted(count, noun)));
    let see = format!("kept; see `sonde rejected list {}`", source.collection);
    let is_mqtt =
        source.brokers.to_ascii_lowercase().starts_with("mqtt") && source.brokers.contains("://");
    let remarks = [
        source.error.clone(),
        (source.state == "paused")
            .then(|| format!("paused; see `sonde source resume {}`", source.name)),
        some(source.missed, "message", "aged out unread; raise the topic's retention"),
        some(source.corrupt, "message", "lost in corrupt batches that were skipped"),
        some(source.rejected, "dead letter", &see),
        some(
            source.device_from_key,
            "reading",
            if is_mqtt {
                "took the device from the topic"
            } else {
                "had no device, and took the message's key"
            },
        ),
        some(
            source.time_from_record,
            "reading",
            if is_mqtt {
                "had no time, and took the arrival's"
            } else {
                "had no time, and took the Kafka record's"
            },
        ),
    ];
    remarks.into_iter().flatten().map(|remark| format!("{}: {remark}", source.name))
}
