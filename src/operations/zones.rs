//! Pinning ranges to zones.

use bson::{Bson, Document};
use sonde_cluster::data;
use sonde_cluster::{Catalog, Change, Collection, ZoneRange, admin};
use sonde_model::{KeyRange, Namespace, Point, ShardKey};

use super::{Context, chunks};
use crate::error::{Kind, Result, refuse};
use crate::v1::{
    self, AssignZoneRequest, AssignZoneResponse, ListZonesRequest, ListZonesResponse,
    RemoveZoneRequest,
};

/// A bound that is left out is that end of the collection. Chunks that are empty move before
/// it returns, so that a range which is pinned before its first write is never stored elsewhere.
pub async fn assign(cx: &Context, request: AssignZoneRequest) -> Result<AssignZoneResponse> {
    let AssignZoneRequest { collection, zone, range } = request;
    let range = range.unwrap_or_default();
    let given = |json: &str| (!json.is_empty()).then(|| chunks::bound(json)).transpose();
    let (min, max) = (given(&range.min_json)?, given(&range.max_json)?);
    let name = &collection.parse()?;
    let collection = cx.collection(name).await?;
    let has_values = min.iter().chain(&max).any(names_a_value);
    let range = range_of(&collection, min.as_ref(), max.as_ref())?;
    if has_values && is_scattered(&collection, &range) {
        refuse!(
            Kind::Invalid,
            "the shard key of {name} is hashed, so the values between two bounds are not a \
             range of it; give bounds of {{\"hash\": N}}, or use a key that is not hashed"
        );
    }
    let pin = ZoneRange { zone, range, is_inherited: false };
    cx.router.change(Change::AssignZone { name: name.clone(), zone: pin.clone() }).await?;
    if let Err(error) = move_empty_chunks(cx, name, &pin.zone).await {
        tracing::warn!("left the empty chunks of {name} to the balancer: {error}");
    }
    // Jobs move their output on their next pass.
    let letters = name.rejected();
    if cx.router.catalog().collection(&letters).is_some()
        && let Err(error) =
            data::inherit_zone(&cx.router, &letters, std::slice::from_ref(name)).await
    {
        tracing::warn!("left {letters} where it is until its next write: {error}");
    }
    let catalog = cx.router.catalog();
    let assigned = Some(describe(&catalog, catalog.collection_with(collection.id)?, &pin));
    Ok(AssignZoneResponse { assigned, balancer_on: !catalog.balancing.is_off })
}

async fn move_empty_chunks(cx: &Context, name: &Namespace, zone: &str) -> Result<()> {
    let shards = cx.router.catalog().shards_for(Some(zone));
    let pinned = list(cx, ListZonesRequest { collection: name.to_string() }).await?.zones;
    if pinned.iter().all(|it| it.zone != zone || it.misplaced == 0) {
        return Ok(());
    }
    let (collection, weights) = chunks::weigh(cx, name).await?;
    let mut targets = shards.iter().cycle();
    for (chunk, weight) in chunks::chunks_of(&collection).zip(weights).collect::<Vec<_>>() {
        let tally = weight.stats.totals;
        if collection.zone_of(&chunk.range) == Some(zone)
            && !shards.contains(&chunk.shard)
            && tally.readings + tally.documents == 0
            && let Some(&to) = targets.next()
        {
            admin::move_chunk(&cx.router, name, &chunk.range.min, to).await?;
        }
    }
    Ok(())
}

pub async fn list(cx: &Context, request: ListZonesRequest) -> Result<ListZonesResponse> {
    let name = &*request.collection;
    if !name.is_empty() {
        cx.collection(&name.parse()?).await?;
    }
    let catalog = &cx.catalog().await;
    let named = catalog.collections.iter().filter(|it| name.is_empty() || it.name.as_str() == name);
    let zones = named.flat_map(|it| it.zones.iter().map(move |zone| describe(catalog, it, zone)));
    Ok(ListZonesResponse { zones: zones.collect() })
}

pub async fn remove(cx: &Context, request: RemoveZoneRequest) -> Result<()> {
    let change = Change::RemoveZone { name: request.collection.parse()?, zone: request.zone };
    Ok(cx.router.change(change).await?)
}

/// Takes a range out of whichever zones it is in.
pub async fn unpin(cx: &Context, name: &Namespace, min: &Document, max: &Document) -> Result<()> {
    let range = range_of(&*cx.collection(name).await?, Some(min), Some(max))?;
    Ok(cx.router.change(Change::Unpin { name: name.clone(), range }).await?)
}

fn range_of(
    collection: &Collection,
    min: Option<&Document>,
    max: Option<&Document>,
) -> Result<KeyRange> {
    let name = &collection.name;
    let point = |bound: Option<&Document>, end: Point| match (bound, &collection.spec) {
        (Some(bound), Some(spec)) => Ok(spec.point(bound)?),
        (Some(bound), None) if *bound != collection.bound(&end) => Err(Kind::Invalid
            .error(format!("{name} is plain, so it is pinned whole; leave --min and --max out"))),
        _ => Ok(end),
    };
    Ok(KeyRange { min: point(min, Point::min())?, max: point(max, Point::max())? })
}

/// Whether a bound has more than MinKey, MaxKey and hashes.
fn names_a_value(bound: &Document) -> bool {
    bound.values().any(|value| match value {
        Bson::MinKey | Bson::MaxKey => false,
        Bson::Document(inner) => !inner.contains_key("hash") && names_a_value(inner),
        _ => true,
    })
}

/// Whether a hash scatters the values between a range's bounds. Under one first value it does not.
fn is_scattered(collection: &Collection, KeyRange { min, max }: &KeyRange) -> bool {
    let key = collection.spec.as_ref().map(|spec| spec.shard_key);
    let is_one_value = *min != Point::min() && max.as_bytes().starts_with(min.as_bytes());
    key == Some(ShardKey::HashedTime) || key == Some(ShardKey::HashedDevice) && !is_one_value
}

fn describe(catalog: &Catalog, collection: &Collection, pinned: &ZoneRange) -> v1::ZoneRange {
    let shards = catalog.shards.iter().filter(|shard| shard.zone.as_ref() == Some(&pinned.zone));
    let shards: Vec<_> = shards.map(|shard| shard.id.0).collect();
    let chunks = collection.chunks.iter().flat_map(|map| map.overlapping(&pinned.range));
    v1::ZoneRange {
        collection: collection.name.to_string(),
        zone: pinned.zone.clone(),
        range: Some(v1::KeyRange::of(collection, &pinned.range)),
        misplaced: chunks.filter(|chunk| !shards.contains(&chunk.shard.0)).count() as u32,
        shards,
    }
}
