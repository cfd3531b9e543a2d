//! The collections of the `config` database, where MongoDB's users look up how data is sharded.

use bson::{Document, doc};
use sonde_cluster::{Catalog, Collection, ShardRecord};
use sonde_model::{KeyRange, Namespace};

use crate::access::{ALL_DATABASES, Right};
use crate::error::Result;
use crate::operations::Context;

/// `None` for any other collection.
pub async fn documents(cx: &Context, name: &Namespace) -> Result<Option<Vec<Document>>> {
    let of_collection: Option<fn(&Collection) -> Vec<Document>> = match name.as_str() {
        "config.shards" => None,
        "config.collections" => Some(sharded),
        "config.chunks" => Some(chunks),
        "config.tags" => Some(zones),
        _ => return Ok(None),
    };
    cx.rights.allow_database(Right::Read, ALL_DATABASES)?;
    let catalog = cx.catalog().await;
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
