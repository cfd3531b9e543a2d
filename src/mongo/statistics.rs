//! The sizes of collections and databases. Each is of the stored, compressed bytes.

use bson::{Document, doc};
use sonde_cluster::{Collection, DataStats, clock};
use sonde_model::ShardId;

use super::command::{Command, Fields, number};
use super::{Service, handshake};
use crate::error::Result;
use crate::operations::{Context, collections};

pub async fn collection(cx: &Context, command: Command<'_>) -> Result<Document> {
    let collection = cx.collection(&command.collection()?).await?;
    let mut total = DataStats::default();
    collections::by_shard(cx, &collection).await?.into_iter().for_each(|(_, tally)| total += tally);
    Ok(sizes(&collection, None, total, scale(command.fields)?))
}

/// The documents of a pipeline's first stage, `$collStats`: one for each shard that holds a part.
pub async fn stage(cx: &Context, command: Command<'_>) -> Result<Vec<Document>> {
    let stages = command.fields.required("pipeline", Fields::documents)?;
    let stage = stages.first().map(|&all| Fields { name: "pipeline", all }.nested("$collStats"));
    let options = stage.transpose()?.flatten();
    let storage = options.map(|it| it.nested("storageStats")).transpose()?.flatten();
    let scale = storage.map_or(Ok(1), scale)?;
    let collection = cx.collection(&command.collection()?).await?;
    let row = |(shard, tally): (ShardId, DataStats)| {
        let sizes = sizes(&collection, Some(shard), tally, scale);
        let mut row = doc! { "ns": collection.name.as_str(), "shard": shard.to_string(), "localTime": clock::now() };
        if options.is_some_and(|options| options.get("count").is_some()) {
            row.insert("count", sizes.get("count"));
        }
        if storage.is_some() {
            row.insert("storageStats", sizes);
        }
        row
    };
    Ok(collections::by_shard(cx, &collection).await?.into_iter().map(row).collect())
}

/// Of one shard, or with `None` of all.
fn sizes(
    collection: &Collection,
    shard: Option<ShardId>,
    tally: DataStats,
    scale: u64,
) -> Document {
    let DataStats { readings, documents, bytes, .. } = tally;
    let chunks = collection.chunks.iter().flat_map(|map| map.chunks());
    let chunks = chunks.filter(|chunk| shard.is_none_or(|shard| chunk.shard == shard));
    let count = readings + documents;
    let size = number(bytes / scale);
    doc! {
        "ns": collection.name.as_str(),
        "sharded": collection.spec.is_some(),
        "capped": false,
        "count": number(count),
        "avgObjSize": number(bytes / count.max(1)),
        "size": &size,
        "storageSize": &size,
        "totalSize": &size,
        "nindexes": 1,
        "totalIndexSize": 0,
        "indexSizes": {},
        "nchunks": number(chunks.count()),
        "scaleFactor": number(scale),
    }
}

pub async fn database(cx: &Context, command: Command<'_>) -> Result<Document> {
    let scale = scale(command.fields)?;
    let mut total = DataStats::default();
    let mut collections = 0_u64;
    for status in collections::tallies(cx).await {
        if status.collection.name.database() == command.database {
            total += status.tally;
            collections += 1;
        }
    }
    let count = total.readings + total.documents;
    let size = number(total.bytes / scale);
    Ok(doc! {
        "db": command.database,
        "collections": number(collections),
        "views": 0,
        "objects": number(count),
        "avgObjSize": number(total.bytes / count.max(1)),
        "dataSize": &size,
        "storageSize": &size,
        "totalSize": &size,
        "indexes": number(collections),
        "indexSize": 0,
        "scaleFactor": number(scale),
    })
}

pub fn server(service: &Service) -> Document {
    doc! {
        "version": handshake::VERSION,
        "process": "sonde",
        "pid": i64::from(std::process::id()),
        "uptime": service.started.elapsed().as_secs_f64().floor(),
        "localTime": clock::now(),
        "metrics": {"cursor": {"open": {"total": number(service.cursors.count())}}},
    }
}

fn scale(fields: Fields<'_>) -> Result<u64> {
    Ok(fields.count("scale")?.unwrap_or(1).max(1) as u64)
}
