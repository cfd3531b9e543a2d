//! Creating, listing and dropping collections and databases.

use std::collections::BTreeMap;

use bson::{Bson, Document, RawDocumentBuf, doc};
use sonde_cluster::Collection;
use sonde_model::ReadingsSpec;

use super::command::{Command, Fields, number, unsupported};
use super::cursors::FirstBatch;
use super::results::Results;
use super::{Service, indexes, pipelines};
use crate::documents::to_json;
use crate::error::{Code, Kind, Result, refuse};
use crate::operations::{Caller, Context, collections};
use crate::v1::{self, CollectionOptions};

pub async fn create(cx: &Context, command: Command<'_>) -> Result<Document> {
    let fields = command.fields;
    fields.refuse("capped", "leave it out")?;
    fields.refuse("viewOn", "keep a pipeline's results with `sonde job create`")?;
    fields.refuse("validator", "check documents before you send them")?;
    command.allow(&[
        "timeseries",
        "readings",
        "expireAfterSeconds",
        "capped",
        "autoIndexId",
        "idIndex",
        "clusteredIndex",
        "storageEngine",
        "indexOptionDefaults",
    ])?;
    if let Some(index) = fields.get("clusteredIndex").and_then(Bson::as_document)
        && index.get_document("key").is_ok_and(|key| key.keys().ne(["_id"]))
    {
        return Err(unsupported("a clusteredIndex on another key than _id", "leave it out"));
    }
    let mut options = match (fields.nested("timeseries")?, fields.nested("readings")?) {
        (None, None) => CollectionOptions::plain(),
        (Some(timeseries), None) => from_timeseries(timeseries)?,
        (None, Some(readings)) => from_readings(readings)?,
        _ => refuse!(Code::InvalidOptions, "give timeseries or readings, not both"),
    };
    if options.plain {
        fields.refuse("expireAfterSeconds", indexes::NO_EXPIRY)?;
    } else if let Some(seconds) = fields.count("expireAfterSeconds")? {
        // MongoDB keeps nothing of an expired document, so the summaries go too.
        options.keep_raw_millis = seconds.unsigned_abs().saturating_mul(1000).max(1);
        options.keep_summaries_millis = options.keep_raw_millis;
    }
    let name = command.collection()?;
    let request = v1::CreateCollectionRequest {
        collection: name.to_string(),
        options: Some(options.clone()),
        if_missing: false,
    };
    match collections::create(cx, request).await {
        Err(exists) if exists.kind == Kind::AlreadyExists => {
            let existing = cx.collection(&name).await?;
            let mut asked = options.spec()?;
            if let Some((asked, stored)) = asked.as_mut().zip(existing.spec.as_ref()) {
                // Options that the caller cannot give, or has left out, are not differences.
                asked.retention.expiry = stored.retention.expiry;
                if options.on_conflict.is_empty() {
                    asked.on_conflict = stored.on_conflict;
                }
                asked.is_device_optional = stored.is_device_optional;
                asked.keeps_key_order = stored.keeps_key_order;
                asked.sorts_fields = stored.sorts_fields;
            }
            let is_same = existing.spec == asked;
            if is_same { Ok(Document::new()) } else { Err(exists) }
        }
        created => created.map(|_| Document::new()),
    }
}

/// The options about buckets change no answer.
pub fn from_timeseries(timeseries: Fields<'_>) -> Result<CollectionOptions> {
    timeseries.allow(&[
        "timeField",
        "metaField",
        "granularity",
        "bucketMaxSpanSeconds",
        "bucketRoundingSeconds",
    ])?;
    Ok(CollectionOptions {
        device_fields: Vec::from_iter(timeseries.text("metaField")?.map(String::from)),
        optional_device: true,
        // MongoDB does not keep their order either.
        sort_fields: true,
        time_field: timeseries.required("timeField", Fields::word)?,
        ..CollectionOptions::default()
    })
}

/// Sonde's own option, which can describe any readings collection.
fn from_readings(readings: Fields<'_>) -> Result<CollectionOptions> {
    readings.allow(&[
        "deviceFields",
        "timeField",
        "shardKey",
        "precision",
        "onConflict",
        "optionalDevice",
        "sortFields",
    ])?;
    let device_fields = readings.texts("deviceFields")?.unwrap_or_default();
    let shard_key = readings.document("shardKey")?.map(|key| to_json(key.clone(), true));
    Ok(CollectionOptions {
        device_fields: device_fields.into_iter().map(String::from).collect(),
        time_field: readings.word("timeField")?.unwrap_or_default(),
        shard_key_json: shard_key.unwrap_or_default(),
        precision: readings.word("precision")?.unwrap_or_default(),
        on_conflict: readings.word("onConflict")?.unwrap_or_default(),
        optional_device: readings.is_set("optionalDevice")?,
        sort_fields: readings.is_set("sortFields")?,
        ..CollectionOptions::default()
    })
}

/// The options with which `create` makes the same collection, as mongorestore has it do. Given
/// `timeseries`, that would take the readings for MongoDB's buckets.
fn options(spec: &ReadingsSpec) -> Document {
    let mut options = doc! {
        "readings": {
            "deviceFields": &spec.device_fields,
            "timeField": &spec.time_field,
            "shardKey": spec.shard_key_document(),
            "precision": spec.precision.name(),
            "onConflict": spec.on_conflict.name(),
            "optionalDevice": spec.is_device_optional,
            "sortFields": spec.sorts_fields,
        },
    };
    if let Some(millis) = spec.retention.summaries {
        options.insert("expireAfterSeconds", number(millis / 1000));
    }
    options
}

/// Lists no collection as `timeseries`, since mongodump would then look for MongoDB's buckets.
pub async fn list(service: &Service, command: Command<'_>) -> Result<RawDocumentBuf> {
    command.allow(&["filter", "nameOnly", "authorizedCollections", "cursor"])?;
    let cx = &service.cx;
    let prefix = format!("{}.", command.database);
    let is_brief = command.fields.is_set("nameOnly")?;
    let describe = |collection: &Collection| {
        let name = collection.name.as_str().strip_prefix(&prefix)?;
        let mut entry = doc! { "name": name, "type": "collection" };
        if !is_brief {
            entry.insert("options", collection.spec.as_ref().map(options).unwrap_or_default());
            entry.insert("info", doc! { "readOnly": false });
        }
        if !is_brief && collection.spec.is_none() {
            entry.insert("idIndex", indexes::own(collection));
        }
        Some(entry)
    };
    let catalog = cx.catalog().await;
    let entries = catalog.collections.iter().filter_map(|it| describe(it)).collect();
    let results = filtered(cx, command, entries).await?;
    let namespace = format!("{prefix}$cmd.listCollections");
    service.cursors.open(namespace, results, FirstBatch::of(command)?).await
}

pub async fn list_databases(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&["filter", "nameOnly", "authorizedDatabases"])?;
    let is_brief = command.fields.is_set("nameOnly")?;
    let mut sizes = BTreeMap::<String, u64>::new();
    if is_brief {
        let catalog = cx.catalog().await;
        let readable = catalog.collections.iter().filter(|it| cx.rights.may_read(&it.name));
        sizes.extend(readable.map(|it| (it.name.database().into(), 0)));
    } else {
        for status in collections::tallies(cx).await {
            *sizes.entry(status.collection.name.database().into()).or_default() +=
                status.tally.bytes;
        }
    }
    let describe = |(name, bytes): (String, u64)| match is_brief {
        true => doc! { "name": name },
        false => doc! { "name": name, "sizeOnDisk": bytes as i64, "empty": false },
    };
    let entries = sizes.into_iter().map(describe).collect();
    let mut results = filtered(cx, command, entries).await?;
    let mut databases = Vec::new();
    while let Some(database) = results.next().await? {
        databases.push(database);
    }
    let total: i64 = databases.iter().filter_map(|it| it.get_i64("sizeOnDisk").ok()).sum();
    let mut reply = doc! { "databases": databases };
    if !is_brief {
        reply.extend(doc! { "totalSize": Bson::Int64(total), "totalSizeMb": number(total >> 20) });
    }
    Ok(reply)
}

async fn filtered(cx: &Context, command: Command<'_>, entries: Vec<Document>) -> Result<Results> {
    let stages = pipelines::filter(command.fields, "filter")?;
    if stages.is_empty() {
        return Ok(Results::of(entries));
    }
    let request = pipelines::over(command.database, pipelines::literal(entries), stages)?;
    // The query reads only these entries, so the caller needs no right on the database.
    Results::open(&cx.on_behalf_of(Caller::Trusted), request, command.time_limit()?).await
}

pub async fn drop(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&[])?;
    let name = command.collection()?;
    match collections::remove(cx, v1::DropCollectionRequest { collection: name.to_string() }).await
    {
        Err(missing) if missing.kind == Kind::NotFound => Ok(Document::new()),
        dropped => dropped.map(|()| doc! { "ns": name.as_str(), "nIndexesWas": 1 }),
    }
}

pub async fn drop_database(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&[])?;
    collections::drop_database(cx, command.database).await?;
    Ok(doc! { "dropped": command.database })
}
