//! The sharding commands. A shard's name is its id, and they name collections in full.

use bson::{Bson, Document, doc};
use sonde_cluster::ShardRecord;
use sonde_model::Namespace;

use super::collections::from_timeseries;
use super::command::{Command, Fields, integer, namespace, unsupported};
use super::config;
use crate::documents::to_json;
use crate::error::{Code, Result, refuse};
use crate::operations::{Context, balancer, chunks, shard_keys, zones};
use crate::v1;

pub async fn shard(cx: &Context, command: Command<'_>) -> Result<Document> {
    let name = collection(command)?;
    let fields = command.fields;
    command.allow(&["key", "unique", "timeseries", "numInitialChunks", "presplitHashedZones"])?;
    fields.refuse(
        "unique",
        "readings that share a device and time are kept or merged, so leave it out",
    )?;
    let key = fields.required("key", Fields::document)?;
    let options = fields.nested("timeseries")?.map(from_timeseries).transpose()?;
    let collection = shard_keys::shard_collection(cx, &name, key, options).await?;
    let mut reply = doc! { "collectionsharded": name.as_str() };
    if let Some(warning) = v1::Collection::from(&*collection).warning {
        reply.insert("warning", warning);
    }
    Ok(reply)
}

pub async fn list_shards(cx: &Context) -> Document {
    doc! { "shards": config::shards(&*cx.catalog().await) }
}

pub async fn split(cx: &Context, command: Command<'_>) -> Result<Document> {
    for option in ["find", "bounds"] {
        command.fields.refuse(option, "give the point as middle, or leave it to the balancer")?;
    }
    command.allow(&["middle"])?;
    let at_json = json(command.fields.required("middle", Fields::document)?);
    let request = v1::SplitChunkRequest { collection: collection(command)?.to_string(), at_json };
    chunks::split(cx, request).await.map(|_| Document::new())
}

pub async fn move_chunk(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&[
        "find",
        "bounds",
        "to",
        "forceJumbo",
        "_secondaryThrottle",
        "_waitForDelete",
    ])?;
    let name = collection(command)?;
    let to = shard_named(cx, command, "to").await?.id;
    match (command.fields.document("find")?, command.fields.documents("bounds")?.as_deref()) {
        (Some(within), None) => {
            let request = v1::MoveChunkRequest {
                collection: name.to_string(),
                containing_json: json(within),
                to: to.0,
            };
            chunks::move_one(cx, request).await?;
        }
        (None, Some(&[min, max])) => chunks::move_range(cx, &name, min, Some(max), to).await?,
        _ => refuse!(Code::BadValue, "moveChunk needs find, or bounds: [min, max]"),
    }
    Ok(Document::new())
}

pub async fn move_range(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&[
        "min",
        "max",
        "toShard",
        "forceJumbo",
        "secondaryThrottle",
        "waitForDelete",
    ])?;
    let name = collection(command)?;
    let to = shard_named(cx, command, "toShard").await?.id;
    let min = command.fields.required("min", Fields::document)?;
    chunks::move_range(cx, &name, min, command.fields.document("max")?, to).await?;
    Ok(Document::new())
}

/// A shard's zone decides which nodes hold it, and is for life. So this only confirms it.
pub async fn add_shard_to_zone(cx: &Context, command: Command<'_>) -> Result<Document> {
    let shard = shard_named(cx, command, "addShardToZone").await?;
    let zone = command.fields.required("zone", Fields::text)?;
    if shard.zone.as_deref() != Some(zone) {
        let remedy = format!("make one in the zone with `sonde shard add --zone {zone}`");
        return Err(unsupported("changing a shard's zone", &remedy));
    }
    Ok(Document::new())
}

pub async fn update_zone(cx: &Context, command: Command<'_>) -> Result<Document> {
    command.allow(&["min", "max", "zone"])?;
    let name = collection(command)?;
    let fields = command.fields;
    let min = fields.required("min", Fields::document)?;
    let max = fields.required("max", Fields::document)?;
    if fields.all.get("zone") == Some(&Bson::Null) {
        zones::unpin(cx, &name, min, max).await?;
    } else {
        let zone = fields.required("zone", Fields::text)?.into();
        let range = Some(v1::KeyRange { min_json: json(min), max_json: json(max) });
        zones::assign(cx, v1::AssignZoneRequest { collection: name.to_string(), zone, range })
            .await?;
    }
    Ok(Document::new())
}

pub async fn set_balancer(cx: &Context, on: bool) -> Result<Document> {
    balancer::set(cx, v1::SetBalancerRequest { on }).await.map(|_| Document::new())
}

pub async fn balancer_status(cx: &Context) -> Result<Document> {
    let status = balancer::status(cx).await?;
    let mode = if status.on { "full" } else { "off" };
    Ok(doc! { "mode": mode, "inBalancerRound": !status.under_way.is_empty() })
}

fn json(bound: &Document) -> String {
    to_json(bound.clone(), true)
}

fn collection(command: Command<'_>) -> Result<Namespace> {
    namespace(command.subject()?)
}

async fn shard_named(cx: &Context, command: Command<'_>, field: &str) -> Result<ShardRecord> {
    let given = command.fields.required(field, |fields, name| Ok(fields.get(name)))?;
    let name = given.as_str().map(String::from).or(integer(given).map(|id| id.to_string()));
    let catalog = cx.catalog().await;
    let shard = catalog.shards.iter().find(|shard| Some(shard.id.to_string()) == name);
    shard.cloned().ok_or_else(|| {
        Code::ShardNotFound.error(format!("there is no shard {given}; see listShards"))
    })
}
