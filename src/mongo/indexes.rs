//! Indexes. A collection has the one that its storage gives it, and no others are built. So an
//! index that would only speed queries up is accepted, and one that promises more is refused unless
//! the promise holds already.

use bson::{Bson, Document, RawDocumentBuf, doc};
use sonde_cluster::Collection;
use sonde_model::{ReadingsSpec, ShardKey};

use super::Service;
use super::command::{Command, Fields};
use super::cursors::FirstBatch;
use super::results::Results;
use crate::error::{Code, Error, Result, refuse};
use crate::operations::{Context, collections};
use crate::v1;

pub const NO_EXPIRY: &str =
    "only readings expire; give it to `create` with timeseries, or run `sonde collection set`";

pub fn own(collection: &Collection) -> Document {
    let Some(spec) = &collection.spec else {
        return doc! { "v": 2, "key": {"_id": 1}, "name": "_id_" };
    };
    let key = identity(spec);
    let name = Vec::from_iter(key.keys().map(|field| format!("{field}_1"))).join("_");
    doc! { "v": 2, "key": key, "name": name }
}

fn identity(spec: &ReadingsSpec) -> Document {
    ReadingsSpec { shard_key: ShardKey::DeviceAndTime, ..spec.clone() }.shard_key_document()
}

pub async fn list(service: &Service, command: Command<'_>) -> Result<RawDocumentBuf> {
    let collection = service.cx.collection(&command.collection()?).await?;
    let results = Results::of(vec![own(&collection)]);
    service.cursors.open(collection.name.to_string(), results, FirstBatch::of(command)?).await
}

pub async fn create(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&["indexes", "commitQuorum", "ignoreUnknownIndexOptions"])?;
    let name = command.collection()?;
    let existing = cx.catalog().await.collection(&name).cloned();
    let is_plain = existing.as_ref().is_none_or(|collection| collection.spec.is_none());
    for index in command.fields.required("indexes", Fields::documents)? {
        check(Fields { name: "index", all: index }, is_plain)
            .map_err(|why| Error { code: Code::CannotCreateIndex.into(), ..why })?;
    }
    if existing.is_none() {
        collections::ensure(cx, &name, &v1::CollectionOptions::plain()).await?;
    }
    Ok(doc! {
        "numIndexesBefore": 1,
        "numIndexesAfter": 1,
        "createdCollectionAutomatically": existing.is_none(),
        "note": "Sonde builds no secondary indexes; queries give the same answers without them",
    })
}

fn check(index: Fields<'_>, is_plain: bool) -> Result<()> {
    let key = index.required("key", Fields::document)?;
    index.refuse("expireAfterSeconds", NO_EXPIRY)?;
    if !(index.is_set("unique")? || index.is_set("prepareUnique")?) {
        return Ok(());
    }
    index.check_collation()?;
    let why = match is_plain {
        true if key.contains_key("_id") => return Ok(()),
        true => "a plain collection is unique only by _id. Keep those values in it",
        false => "a second reading of one device and time is stored without an error",
    };
    let message = format!("a unique index on {key} is not supported: {why}; leave unique out");
    Err(Code::CannotCreateIndex.error(message))
}

/// Any index that `create` accepted can be dropped.
pub async fn drop(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&["index"])?;
    let collection = cx.collection(&command.collection()?).await?;
    let index = command.fields.required("index", |fields, name| Ok(fields.get(name)))?;
    let own = own(&collection);
    let is_own = |index: &Bson| {
        let is_same = |field| own.get(field).map(|it| sonde_model::order::compare(it, index));
        ["name", "key"].into_iter().any(|field| is_same(field).is_some_and(|it| it.is_eq()))
    };
    if index.as_array().map_or_else(|| is_own(index), |names| names.iter().any(is_own)) {
        refuse!(
            Code::InvalidOptions,
            "cannot drop the index by which {} is stored",
            collection.name
        );
    }
    Ok(doc! { "nIndexesWas": 1 })
}
