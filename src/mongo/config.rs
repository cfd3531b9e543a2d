//! The collections of the `config` database, where MongoDB's users look up how data is sharded.
//!
//! `version`, `settings`, `mongos` and `changelog` exist for mongosh's `sh.status()`,
//! `sh.getBalancerState()` and `getShardDistribution()`.

use bson::{DateTime, Document, doc};
use sonde_cluster::{Catalog, Collection, ShardRecord, clock};
use sonde_model::{KeyRange, Namespace};

use super::handshake;
use crate::access::{ALL_DATABASES, Right};
use crate::error::Result;
use crate::operations::{Context, balancer, cluster};
use crate::v1;

/// `None` for any other collection.
pub async fn documents(cx: &Context, name: &Namespace) -> Result<Option<Vec<Document>>> {
    let describe: fn(&Context, &Catalog) -> Vec<Document> = match name.as_str() {
        "config.version" => |_, catalog| vec![doc! { "_id": 1, "clusterId": &catalog.cluster_id }],
        "config.shards" => |_, catalog| shards(catalog),
        "config.mongos" => nodes,
        "config.collections" => |_, catalog| of_each(catalog, sharded),
        "config.chunks" => |_, catalog| of_each(catalog, chunks),
        "config.tags" => |_, catalog| of_each(catalog, zones),
        "config.settings" => return of_balancer(cx, settings).await,
        "config.changelog" => return of_balancer(cx, ended_moves).await,
        _ => return Ok(None),
    };
    cx.rights.allow_database(Right::Read, ALL_DATABASES)?;
    Ok(Some(describe(cx, &*cx.catalog().await)))
}

fn of_each(catalog: &Catalog, describe: fn(&Collection) -> Vec<Document>) -> Vec<Document> {
    catalog.collections.iter().flat_map(|it| describe(it)).collect()
}

async fn of_balancer(
    cx: &Context,
    describe: fn(v1::Balancer) -> Vec<Document>,
) -> Result<Option<Vec<Document>>> {
    cx.rights.allow_database(Right::Read, ALL_DATABASES)?;
    Ok(Some(describe(balancer::status(cx).await?)))
}

fn settings(balancer: v1::Balancer) -> Vec<Document> {
    vec![
        doc! { "_id": "balancer", "stopped": !balancer.on, "mode": if balancer.on { "full" } else { "off" } },
        doc! { "_id": "chunksize", "value": balancer.chunk_size as f64 / f64::from(1 << 20) },
    ]
}

fn ended_moves(balancer: v1::Balancer) -> Vec<Document> {
    let describe = |it: v1::Move| {
        let note = if it.failure.is_some() { "aborted" } else { "success" };
        let mut details =
            doc! { "from": it.from.to_string(), "to": it.to.to_string(), "note": note };
        details.extend(it.failure.map(|why| ("errmsg".into(), why.into())));
        let time = it.ended_millis.map(DateTime::from_millis);
        doc! { "what": "moveChunk.from", "ns": it.collection, "time": time, "details": details }
    };
    balancer.recent.into_iter().map(describe).collect()
}

/// Every node routes, as a mongos does. These are the data nodes that are up.
fn nodes(cx: &Context, catalog: &Catalog) -> Vec<Document> {
    let up = catalog.nodes.iter().filter(|node| cluster::is_up(cx, node.id));
    up.map(
        |it| doc! { "_id": &it.address, "ping": clock::now(), "mongoVersion": handshake::VERSION },
    )
    .collect()
}

/// A shard has no host of its own to connect to.
pub fn shards(catalog: &Catalog) -> Vec<Document> {
    let describe = |shard: &ShardRecord| {
        doc! {
            "_id": shard.id.to_string(),
            "host": format!("shard-{}", shard.id),
            "state": 1,
            "tags": Vec::from_iter(shard.zone.clone()),
            "draining": shard.is_draining,
        }
    };
    catalog.shards.iter().map(describe).collect()
}

fn sharded(collection: &Collection) -> Vec<Document> {
    let name = collection.name.as_str();
    let key = collection.spec.as_ref();
    Vec::from_iter(key.map(|it| doc! { "_id": name, "key": it.shard_key_document() }))
}

fn chunks(collection: &Collection) -> Vec<Document> {
    let chunks = collection.chunks.iter().flat_map(|map| map.chunks());
    chunks.map(|it| range(collection, &it.range, "shard", &it.shard.to_string())).collect()
}

fn zones(collection: &Collection) -> Vec<Document> {
    collection.zones.iter().map(|it| range(collection, &it.range, "tag", &it.zone)).collect()
}

fn range(collection: &Collection, range: &KeyRange, place: &str, name: &str) -> Document {
    let (min, max) = (collection.bound(&range.min), collection.bound(&range.max));
    doc! { "ns": collection.name.as_str(), "min": min, "max": max, place: name }
}
