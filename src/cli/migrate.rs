//! `sonde migrate`. Like `import`, it decodes in the client and sends columnar batches.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use bson::{Bson, Document, bson, doc};
use bytes::Bytes;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, value_parser};
use sonde_ingest::migrate::{
    Event, IdType, Layout, LayoutOptions, MigrateError, MongoCopy, Outcome, PlanOptions, Source,
    Strategy, Target,
};
use sonde_model::{Expiry, Namespace, Precision};
use tonic::{Code, Response, Status};

use super::Session;
use super::collection::Fields;
use super::output::{counted, integer, note, progress_bar};
use super::upload::Upload;
use crate::client::{Answer, Client};
use crate::documents::json_object;
use crate::units::format_duration;
use crate::v1::{Collection, CollectionOptions, SetRetentionRequest, WriteConcern};

#[derive(Args)]
#[command(
    after_help = "Run it again to resume after a failure, or to catch up with a live source."
)]
pub struct Migrate {
    /// The source, like mongodb://user:password@host:27017
    #[arg(value_name = "MONGODB_URI", env = "SONDE_MONGODB_URI", hide_env_values = true)]
    uri: String,
    /// The MongoDB collection
    #[arg(long, value_name = "DB.COLL")]
    from: String,
    /// Where it goes; created if missing
    #[arg(long, value_name = "DB.COLL", required_unless_present = "plan")]
    collection: Option<Namespace>,
    #[command(flatten)]
    fields: Fields,
    /// Copy only the documents that match this MongoDB query
    #[arg(long, value_name = "JSON")]
    filter: Option<String>,
    /// An array whose items are the readings; each also gets its document's other fields
    #[arg(long, value_name = "PATH", conflicts_with = "plain", value_parser = NonEmptyStringValueParser::new())]
    unwind: Option<String>,
    /// Store each reading's _id
    #[arg(long)]
    keep_id: bool,
    /// Floor a new collection's times to ns (the default), us, ms or s
    #[arg(long, value_name = "UNIT", conflicts_with = "plain")]
    precision: Option<Precision>,
    /// Do not carry over the source's expireAfterSeconds
    #[arg(long)]
    ignore_ttl: bool,
    /// How slices are found: auto, sample, time, adjusted-time or pagination
    #[arg(long, value_name = "NAME", default_value = "auto")]
    strategy: Strategy,
    /// Scales down the least size of a slice, which is 100,000 documents
    #[arg(long, value_name = "PERCENT", default_value = "100", value_parser = percent)]
    partition_factor: f64,
    /// Copy only the _ids of this type, like objectId, string or number
    #[arg(long, value_name = "TYPE")]
    id_type: Option<IdType>,
    /// How many slices are copied at once
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=256))]
    workers: u16,
    /// Read at most this many documents a second
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Copy every slice again, also those that are done
    #[arg(long)]
    restart: bool,
    /// Print the slices and copy nothing; needs no Sonde server
    #[arg(long)]
    plan: bool,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse::<f64>().ok();
    number.filter(|it| *it > 0.0 && *it <= 100.0).ok_or("use a number above 0, up to 100")
}

impl Migrate {
    pub async fn run(self, session: &Session) -> Result<()> {
        let filter = self.filter.as_deref().unwrap_or_default();
        let filter = json_object("--filter", filter, r#"{"site": "north"}"#)?;
        let source = Source::open(&self.uri, &self.from, filter, self.rate).await?;
        source.check(self.options())?;
        match &self.collection {
            Some(name) if !self.plan => self.copy(session, &source, name).await,
            _ => self.preview(session, &source).await,
        }
    }

    fn options(&self) -> PlanOptions {
        let Self { strategy, partition_factor: percent, id_type, plan: is_preview, .. } = *self;
        PlanOptions { strategy, percent, id_type, is_preview }
    }

    async fn preview(&self, session: &Session, source: &Source) -> Result<()> {
        let plan = source.plan(self.options()).await?;
        plan.notes.iter().for_each(|choice| note(choice));
        session.output.print(plan.slices.iter().map(|slice| {
            doc! {
                "min": &slice.range.min,
                "max": slice.range.max().cloned(),
                "idType": slice.range.id_type().name(),
                "estimate": integer(slice.estimate),
            }
        }))
    }

    async fn copy(&self, session: &Session, source: &Source, name: &Namespace) -> Result<()> {
        let mut target = Upload::open(session, name, WriteConcern::Majority).await?;
        let options = LayoutOptions {
            device_fields: self.fields.device_field.clone(),
            time_field: self.fields.time_field.clone(),
            plain: self.fields.plain,
            unwind: self.unwind.clone(),
            keep_id: self.keep_id,
            precision: self.precision,
            on_conflict: self.fields.on_conflict,
        };
        let layout = Layout::choose(source, options, target.destination()).await?;
        let noun = if layout.converter.spec.is_some() { "reading" } else { "document" };
        let source_retention =
            if self.ignore_ttl { None } else { source.retention(&layout.converter).await? };
        match &target.collection {
            Some(existing) => adopt_retention(&target.client, existing, source_retention).await?,
            None if layout.is_source_empty() => {
                note(&format!("There is nothing to copy, so {name} is not created."));
                return report(session, name, noun, &Outcome::default(), 0);
            }
            None => {
                // MongoDB keeps nothing of an expired document, so the summaries go too.
                let options = CollectionOptions {
                    keep_raw_millis: source_retention.unwrap_or_default(),
                    keep_summaries_millis: source_retention.unwrap_or_default(),
                    ..layout.converter.spec.as_ref().into()
                };
                target.create(options).await?;
                source_retention.inspect(|&millis| note_retention(name.as_str(), millis));
            }
        }
        layout.notes.iter().for_each(|choice| note(choice));
        if target.needs_sample() && layout.converter.spec.is_some() {
            target.device_sample.replace(layout.device_sample(source).await);
        }

        let style = "{bar:32} {human_pos} of {human_len} documents, {eta} left";
        let bar = progress_bar(Some(0), style)?;
        let migration = MongoCopy {
            source,
            target: &target,
            converter: Arc::new(layout.converter),
            options: self.options(),
            workers: self.workers.into(),
            source_retention,
            restarts: self.restart,
            observer: &|event| match event {
                Event::Note(text) => bar.suspend(|| note(text)),
                Event::Expect(more) => {
                    bar.set_length(bar.length().unwrap_or(0).saturating_add_signed(more));
                }
                Event::Read(documents) => bar.inc(documents),
            },
        };
        let outcome = migration.run().await;
        bar.finish_and_clear();
        let outcome = outcome.map_err(|fault| {
            anyhow!("the migration stopped: {fault}; the same command resumes it")
        })?;
        report(session, name, noun, &outcome, target.overwrites().await?)
    }
}

/// Gives an existing collection the source's retention, unless it has its own, or data to lose.
async fn adopt_retention(
    client: &Client,
    collection: &Collection,
    source_retention: Option<u64>,
) -> Result<()> {
    let Some(spec) = collection.spec()? else { return Ok(()) };
    let name = &collection.name;
    let retention = spec.retention;
    match (retention.raw.or(retention.summaries), source_retention) {
        (None, Some(millis)) => {
            if !client.rows(name, vec![bson!({ "$count": "n" })]).await?.is_empty() {
                let age = format_duration(millis);
                bail!(
                    "the source expires its documents after {age}, but {name} keeps its readings \
                     for ever. To expire those too, first run `sonde collection set {name} \
                     --keep-raw {age} --keep-summaries {age}`; to keep all, add --ignore-ttl"
                );
            }
            let request = SetRetentionRequest {
                collection: name.clone(),
                keep_raw_millis: Some(millis),
                keep_summaries_millis: Some(millis),
            };
            client.admin().set_retention(request).await.answer()?;
            note_retention(name, millis);
        }
        (Some(own), Some(millis)) if own == millis && retention.summaries == Some(millis) => {}
        (Some(own), Some(millis)) if own >= millis => {
            let age = format_duration(millis);
            note(&format!("{name} keeps its own retention, and not the source's {age}."));
        }
        _ if retention.expiry != Expiry::NONE => note(&format!(
            "warning: {name} takes no readings before {} (--keep-raw), so any older history will \
             become dead letters. Leave it out with --filter; or to keep its summaries, migrate \
             into a new collection, and run `sonde collection set` afterwards",
            retention.expiry.raw
        )),
        _ => {}
    }
    Ok(())
}

fn note_retention(name: &str, millis: u64) {
    let age = format_duration(millis);
    note(&format!(
        "{name} keeps readings and summaries for {age}, the source's expireAfterSeconds."
    ));
}

fn report(
    session: &Session,
    name: &Namespace,
    noun: &str,
    outcome: &Outcome,
    overwritten: u64,
) -> Result<()> {
    let warn = |count: u64, noun: &str, what: &str| {
        if count > 0 {
            note(&format!("warning: {} {what}", counted(count, noun)));
        }
    };
    let letters = format!("see the dead letters in {}", name.rejected());
    warn(outcome.counts.rejected, noun, &format!("could not be stored; {letters}"));
    warn(outcome.repeated, noun, "counted as the same as another, and added nothing to the count");
    warn(
        overwritten,
        noun,
        "changed a stored value, since the collection's conflict rule is merge",
    );
    warn(
        outcome.counts.expired,
        noun,
        "had outlived the source's expireAfterSeconds; none was copied",
    );
    let what = "changed at the source after being copied, and kept the earlier values, since both \
                versions would count; the new values are dead letters. To follow updates, migrate \
                into a new collection with --on-conflict merge";
    warn(outcome.counts.outdated, noun, what);
    let what = "could not be counted on the source, or changed meanwhile; run again to verify";
    warn(outcome.unverified, "slice", what);
    let stored = outcome.counts.written.saturating_sub(outcome.repeated);
    session.output.report(
        &format!(
            "Migrated {} into {name}; this run copied {} of {}",
            counted(stored, noun),
            outcome.copied,
            counted(outcome.slices, "slice")
        ),
        doc! {
            "collection": name.as_str(),
            "documents": integer(outcome.counts.documents),
            "stored": integer(stored),
            "rejected": integer(outcome.counts.rejected),
            "expired": integer(outcome.counts.expired),
            "repeated": integer(outcome.repeated),
            "overwritten": integer(overwritten),
            "slices": integer(outcome.slices),
            "unverified": integer(outcome.unverified),
            "outdated": integer(outcome.counts.outdated),
            "slicesCopied": integer(outcome.copied),
            "documentsRead": integer(outcome.read),
        },
    )
}

impl Target for Upload {
    fn name(&self) -> &Namespace {
        &self.name
    }

    fn id(&self) -> u32 {
        self.collection_id()
    }

    async fn expiry(&self) -> Result<Expiry, MigrateError> {
        let expiry = async {
            let found = self.client.collection(self.name.as_str()).await?;
            let spec = found.as_ref().map(Collection::spec).transpose()?.flatten();
            Ok(spec.map_or(Expiry::NONE, |spec| spec.retention.expiry))
        };
        expiry.await.map_err(|error: anyhow::Error| MigrateError::Transient(error.to_string()))
    }

    async fn write_batch(&self, batch: Bytes) -> Result<(), MigrateError> {
        answer(self.send_batch(batch).await).map(drop)
    }

    async fn write_documents(
        &self,
        name: &str,
        bson: Bytes,
    ) -> Result<Vec<(u32, String)>, MigrateError> {
        let written = answer(self.send_plain(name, bson).await)?;
        Ok(written.rejections.into_iter().map(|it| (it.index, it.reason)).collect())
    }

    async fn aggregate(
        &self,
        name: &str,
        pipeline: &[Document],
    ) -> Result<Vec<Document>, MigrateError> {
        let results = async {
            match self.client.collection(name).await? {
                Some(_) => self.client.rows(name, pipeline.iter().map(Bson::from).collect()).await,
                None => Ok(Vec::new()),
            }
        };
        results.await.map_err(|error: anyhow::Error| MigrateError::Transient(error.to_string()))
    }
}

/// Every write of a migration may be sent twice, so only a refusal is final.
fn answer<T>(reply: Result<Response<T>, Status>) -> Result<T, MigrateError> {
    let code = reply.as_ref().err().map(Status::code);
    reply.answer().map_err(|error| match code {
        Some(
            Code::AlreadyExists
            | Code::FailedPrecondition
            | Code::InvalidArgument
            | Code::NotFound
            | Code::OutOfRange
            | Code::PermissionDenied
            | Code::Unauthenticated,
        ) => MigrateError::Permanent(error.to_string()),
        _ => MigrateError::Transient(error.to_string()),
    })
}
