//! The sharding commands. A shard's name is its id, and they name collections in full.

use bson::{Bson, Document, doc};
use sonde_cluster::ShardRecord;
use sonde_model::Namespace;

use super::command::{Command, Fields, integer, namespace, unsupported};
use super::errors::{self, error};
use super::{collections, config};
use crate::operations::{Operations, Result, shard_key_warning};

pub async fn shard(operations: &Operations, command: Command<'_>) -> Result<Document> {
    let (name, fields) = (collection(command)?, command.fields);
    command.allow(&["key", "unique", "timeseries", "numInitialChunks", "presplitHashedZones"])?;
    fields.refuse(
        "unique",
        "readings that share a device and time are kept or merged, so leave it out",
    )?;
    let key = fields.required("key", Fields::document)?;
    let options = fields.nested("timeseries")?.map(collections::from_timeseries).transpose()?;
    let collection = operations.shard_collection(&name, key, options).await?;
    let mut reply = doc! { "collectionsharded": name.as_str() };
    if let Some(warning) = collection.spec.as_ref().and_then(shard_key_warning) {
        reply.insert("warning", warning);
    }
    Ok(reply)
}

pub async fn list_shards(operations: &Operations) -> Document {
    doc! { "shards": config::shards(&*operations.catalog().await) }
}

pub async fn split(operations: &Operations, command: Command<'_>) -> Result<Document> {
    for option in ["find", "bounds"] {
        command.fields.refuse(option, "give the point as middle, or leave it to the balancer")?;
    }
    command.allow(&["middle"])?;
    let at = command.fields.required("middle", Fields::document)?;
    operations.split_chunk(&collection(command)?, at).await.map(|_| Document::new())
}

pub async fn move_chunk(operations: &Operations, command: Command<'_>) -> Result<Document> {
    command.allow(&[
        "find",
        "bounds",
        "to",
        "forceJumbo",
        "_secondaryThrottle",
        "_waitForDelete",
    ])?;
    let (name, to) = (collection(command)?, shard_named(operations, command, "to").await?.id);
    match (command.fields.document("find")?, command.fields.documents("bounds")?.as_deref()) {
        (Some(within), None) => drop(operations.move_chunk(&name, within, to).await?),
        (None, Some(&[min, max])) => operations.move_range(&name, min, Some(max), to).await?,
        _ => return Err(error(errors::BAD_VALUE, "moveChunk needs find, or bounds: [min, max]")),
    }
    Ok(Document::new())
}

pub async fn move_range(operations: &Operations, command: Command<'_>) -> Result<Document> {
    command.allow(&[
        "min",
        "max",
        "toShard",
        "forceJumbo",
        "secondaryThrottle",
        "waitForDelete",
    ])?;
    let (name, to) = (collection(command)?, shard_named(operations, command, "toShard").await?.id);
    let min = command.fields.required("min", Fields::document)?;
    operations.move_range(&name, min, command.fields.document("max")?, to).await?;
    Ok(Document::new())
}

/// A shard's zone decides which nodes hold it, and is for life. So this only confirms it.
pub async fn add_shard_to_zone(operations: &Operations, command: Command<'_>) -> Result<Document> {
    let shard = shard_named(operations, command, "addShardToZone").await?;
    let zone = command.fields.required("zone", Fields::text)?;
    if shard.zone.as_deref() != Some(zone) {
        let remedy = format!("make one in the zone with `sonde shard add --zone {zone}`");
        return Err(unsupported("changing a shard's zone", &remedy));
    }
    Ok(Document::new())
}

pub async fn update_zone(operations: &Operations, command: Command<'_>) -> Result<Document> {
    command.allow(&["min", "max", "zone"])?;
    let (name, fields) = (collection(command)?, command.fields);
    let min = fields.required("min", Fields::document)?;
    let max = fields.required("max", Fields::document)?;
    if fields.all.get("zone") == Some(&Bson::Null) {
        operations.unpin_range(&name, min, max).await?;
    } else {
        let zone = fields.required("zone", Fields::text)?.into();
        operations.assign_zone(&name, zone, Some(min.clone()), Some(max.clone())).await?;
    }
    Ok(Document::new())
}

pub async fn set_balancer(operations: &Operations, is_on: bool) -> Result<Document> {
    operations.set_balancer(is_on).await.map(|_| Document::new())
}

pub async fn balancer_status(operations: &Operations) -> Document {
    let status = operations.balancer().await;
    let mode = if status.is_on { "full" } else { "off" };
    doc! { "mode": mode, "inBalancerRound": !status.under_way.is_empty() }
}

fn collection(command: Command<'_>) -> Result<Namespace> {
    namespace(command.subject()?)
}

async fn shard_named(
    operations: &Operations,
    command: Command<'_>,
    field: &str,
) -> Result<ShardRecord> {
    let given = command.fields.required(field, |fields, name| Ok(fields.get(name)))?;
    let name = given.as_str().map(String::from).or(integer(given).map(|id| id.to_string()));
    let catalog = operations.catalog().await;
    let shard = catalog.shards.iter().find(|shard| Some(shard.id.to_string()) == name);
    shard.cloned().ok_or_else(|| {
        error(errors::SHARD_NOT_FOUND, format!("there is no shard {given}; see listShards"))
    })
}
