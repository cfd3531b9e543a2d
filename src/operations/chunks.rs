//! Listing, splitting and moving chunks.

use std::collections::{BTreeSet, HashMap};

use bson::Document;
use futures::future::try_join_all;
use sonde_cluster::{Catalog, Change, ChunkLoad, ChunkStats, Collection, admin};
use sonde_model::{Chunk, KeyRange, Namespace, Point, ShardId};

use super::Context;
use crate::documents::{json_object, to_json};
use crate::error::{Kind, Result, refuse};
use crate::v1::{
    self, ListChunksRequest, ListChunksResponse, MoveChunkRequest, MoveChunkResponse,
    SplitChunkRequest, SplitChunkResponse,
};

/// Reads a bound, which names a point of the shard key.
pub(super) fn bound(json: &str) -> Result<Document> {
    const EXAMPLE: &str = r#"{"deviceId": "pump-7"}"#;
    if json.is_empty() {
        refuse!(Kind::Invalid, "the bound is empty; write it like {EXAMPLE}");
    }
    json_object(&format!("the bound `{json}`"), json, EXAMPLE)
}

pub async fn list(cx: &Context, request: ListChunksRequest) -> Result<ListChunksResponse> {
    let (collection, weights) = weigh(cx, &request.collection.parse()?).await?;
    let describe = |(chunk, weight): (&Chunk, ChunkLoad)| v1::Chunk {
        range: Some(v1::KeyRange::of(&collection, &chunk.range)),
        shard: chunk.shard.0,
        zone: collection.zone_of(&chunk.range).map(String::from),
        readings: weight.stats.totals.readings,
        documents: weight.stats.totals.documents,
        bytes: weight.stats.totals.bytes,
        writes: weight.writes[0],
    };
    Ok(ListChunksResponse { chunks: chunks_of(&collection).zip(weights).map(describe).collect() })
}

/// One version of a collection, and the weight of each of its chunks as measured by the shard that
/// owned it. Only chunks that changed meanwhile are weighed again, so a busy balancer cannot starve
/// it.
pub(super) async fn weigh(cx: &Context, name: &Namespace) -> Result<(Collection, Vec<ChunkLoad>)> {
    let id = cx.collection(name).await?.id;
    let mut before = cx.router.latest_catalog().await?;
    let mut retries = cx.router.retries();
    let mut weights = HashMap::<KeyRange, ChunkLoad>::new();
    loop {
        let unweighed = chunks_of(before.collection_with(id)?)
            .filter(|chunk| !weights.contains_key(&chunk.range));
        let shards: BTreeSet<_> = unweighed.map(|chunk| chunk.shard).collect();
        let weigh = async |shard| match sonde_cluster::weigh(&cx.router, shard).await {
            // The shard has been drained and removed since.
            Err(_) if cx.router.catalog().shard(shard).is_err() => Ok((shard, Vec::new())),
            weighed => weighed.map(|weighed| (shard, weighed)),
        };
        let answers = try_join_all(shards.into_iter().map(weigh)).await?;
        let after = cx.router.latest_catalog().await?;
        for (shard, weighed) in answers {
            let is_sound =
                |it: &ChunkStats| it.collection == id && was_owner(shard, it, &before, &after);
            weights.extend(weighed.into_iter().filter(is_sound).map(|it| (it.range, it.weight)));
        }
        for catalog in [&after, &before] {
            let collection = catalog.collection_with(id)?;
            let all = chunks_of(collection).map(|chunk| weights.get(&chunk.range).copied());
            if let Some(all) = all.collect() {
                return Ok((Collection::clone(collection), all));
            }
        }
        let why = format!(
            "a chunk of {name} is changing hands; try again, or see `sonde balancer status`"
        );
        retries.after(sonde_cluster::Error::Unavailable(why)).await?;
        before = after;
    }
}

pub async fn split(cx: &Context, request: SplitChunkRequest) -> Result<SplitChunkResponse> {
    let name = request.collection.parse()?;
    let collection = cx.collection(&name).await?;
    let point = locate(&collection, &bound(&request.at_json)?)?;
    if collection.spec.is_some() && [Point::min(), Point::max()].contains(&point) {
        refuse!(Kind::Invalid, "that is an end of {name}; split at a value between its ends");
    }
    let split = chunks_of(&collection).all(|chunk| chunk.range.min != point);
    let at_json = to_json(collection.bound(&point), false);
    cx.router.change(Change::Split { collection: collection.id, points: vec![point] }).await?;
    Ok(SplitChunkResponse { at_json, split })
}

pub async fn move_one(cx: &Context, request: MoveChunkRequest) -> Result<MoveChunkResponse> {
    let collection = cx.collection(&request.collection.parse()?).await?;
    let point = locate(&collection, &bound(&request.containing_json)?)?;
    let chunk =
        admin::move_chunk(&cx.router, &collection.name, &point, ShardId(request.to)).await?;
    let range = Some(v1::KeyRange::of(&collection, &chunk.range));
    Ok(MoveChunkResponse { range, from: chunk.shard.0 })
}

/// Splits at the ends of a range, and moves the chunks between. With no `max`, that is one.
pub async fn move_range(
    cx: &Context,
    name: &Namespace,
    min: &Document,
    max: Option<&Document>,
    to: ShardId,
) -> Result<()> {
    let collection = cx.collection(name).await?;
    let mut start = locate(&collection, min)?;
    let max = max.filter(|_| collection.spec.is_some());
    let end = max.map(|max| locate(&collection, max)).transpose()?;
    if start >= end.clone().unwrap_or_else(Point::max) {
        refuse!(Kind::Invalid, "min must be below max, which is not included");
    }
    let mut ends: Vec<_> = [start.clone()].into_iter().chain(end.clone()).collect();
    ends.retain(|point| Point::min() < *point && *point < Point::max());
    if !ends.is_empty() {
        cx.router.change(Change::Split { collection: collection.id, points: ends }).await?;
    }
    loop {
        start = admin::move_chunk(&cx.router, name, &start, to).await?.range.max;
        if end.as_ref().is_none_or(|end| start >= *end) {
            return Ok(());
        }
    }
}

/// A plain collection is one chunk, which any bound names.
fn locate(collection: &Collection, bound: &Document) -> Result<Point> {
    Ok(collection.spec.as_ref().map_or(Ok(Point::min()), |spec| spec.point(bound))?)
}

pub(super) fn chunks_of(collection: &Collection) -> impl Iterator<Item = &Chunk> {
    collection.chunks.iter().flat_map(|map| map.chunks())
}

/// Whether a shard owned a chunk when it weighed it, between two versions of the catalog. A donor
/// that has handed a range off reports it as empty before the catalog records the move.
fn was_owner(shard: ShardId, weighed: &ChunkStats, before: &Catalog, after: &Catalog) -> bool {
    let ChunkStats { collection, range, weight } = weighed;
    let is_owner = |catalog: &Catalog| {
        let map = catalog.collection_with(*collection).ok().and_then(|it| it.chunks.as_ref());
        map.is_some_and(|map| map.overlapping(range).iter().all(|chunk| chunk.shard == shard))
    };
    let is_old = |id| before.balancing.history.iter().any(|ended| ended.migration.id == id);
    let ended = after.balancing.history.iter().map(|it| &it.migration).filter(|it| !is_old(it.id));
    let mut moving = after.balancing.migrations.iter().chain(ended);
    is_owner(before)
        && is_owner(after)
        && (weight.stats.totals.readings + weight.stats.totals.documents > 0
            || !moving.any(|it| it.collection == *collection && it.range.overlaps(range)))
}
