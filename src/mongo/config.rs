//! The collections of the `config` database, where MongoDB's users look up how data is sharded.

use bson::{Document, doc};
use sonde_cluster::{Catalog, Collection, ShardRecord};
use sonde_model::{Chunk, Namespace};

use crate::access::{ALL_DATABASES, Right};
use crate::operations::{Operations, Result};

/// `None` for any other collection.
pub async fn documents(operations: &Operations, name: &Namespace) -> Result<Option<Vec<Document>>> {
    let of_collection: Option<fn(&Collection) -> Vec<Document>> = match name.as_str() {
        "config.shards" => None,
        "config.collections" => Some(sharded),
        "config.chunks" => Some(chunks),
        "config.tags" => Some(zones),
        _ => return Ok(None),
    };
    operations.allow_database(Right::Read, ALL_DATABASES)?;
    let catalog = operations.catalog().await;
    Ok(Some(match of_collection {
        Some(describe) => catalog.collections.iter().flat_map(|it| describe(it)).collect(),
        None => shards(&catalog),
    }))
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
    let (name, key) = (collection.name.as_str(), collection.spec.as_ref());
    Vec::from_iter(key.map(|it| doc! { "_id": name, "key": it.shard_key_document() }))
}

fn chunks(collection: &Collection) -> Vec<Document> {
    let describe = |Chunk { range, shard, .. }: &Chunk| {
        doc! {
            "ns": collection.name.as_str(),
            "min": collection.bound(&range.min),
            "max": collection.bound(&range.max),
            "shard": shard.to_string(),
        }
    };
    collection.chunks.iter().flat_map(|map| map.chunks()).map(describe).collect()
}

fn zones(collection: &Collection) -> Vec<Document> {
    let zones = collection.zones.iter().map(|pinned| {
        doc! {
            "ns": collection.name.as_str(),
            "min": collection.bound(&pinned.range.min),
            "max": collection.bound(&pinned.range.max),
            "tag": &pinned.zone,
        }
    });
    zones.collect()
}
