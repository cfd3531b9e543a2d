//! Pinning ranges to zones.

use bson::{Bson, Document};
use sonde_cluster::Change;
use sonde_cluster::admin;
use sonde_cluster::{Catalog, Collection, ZoneRange};
use sonde_model::{KeyRange, Namespace, Point, ShardId, ShardKey};

use super::{Bounds, Kind, Operations, Result};

pub struct ZoneStatus {
    pub collection: Namespace,
    pub zone: String,
    pub bounds: Bounds,
    pub shards: Vec<ShardId>,
    /// Chunks that have yet to move to those shards.
    pub misplaced: usize,
}

impl Operations {
    /// A bound that is left out is that end of the collection. Chunks that are empty move before
    /// it returns, so that a range which is pinned before its first write is never stored elsewhere.
    pub async fn assign_zone(
        &self,
        name: &Namespace,
        zone: String,
        min: Option<Document>,
        max: Option<Document>,
    ) -> Result<ZoneStatus> {
        let collection = self.collection(name).await?;
        let has_values = min.iter().chain(&max).any(names_a_value);
        let range = range_of(&collection, min.as_ref(), max.as_ref())?;
        if has_values && is_scattered(&collection, &range) {
            return Err(Kind::Invalid.error(format!(
                "the shard key of {name} is hashed, so the values between two bounds are not a \
                 range of it; give bounds of {{\"hash\": N}}, or use a key that is not hashed"
            )));
        }
        let pin = ZoneRange { zone, range, is_inherited: false };
        self.router.change(Change::AssignZone { name: name.clone(), zone: pin.clone() }).await?;
        if let Err(error) = self.move_empty_chunks(name, &pin.zone).await {
            tracing::warn!("left the empty chunks of {name} to the balancer: {error}");
        }
        // Jobs move their output on their next pass.
        let letters = name.rejected();
        if self.router.catalog().collection(&letters).is_some()
            && let Err(error) =
                admin::inherit_zone(&self.router, &letters, std::slice::from_ref(name)).await
        {
            tracing::warn!("left {letters} where it is until its next write: {error}");
        }
        let catalog = self.router.catalog();
        Ok(describe(&catalog, catalog.collection_with(collection.id)?, &pin))
    }

    async fn move_empty_chunks(&self, name: &Namespace, zone: &str) -> Result<()> {
        let shards = self.router.catalog().shards_for(Some(zone));
        if self.zones(Some(name)).await?.iter().all(|it| it.zone != zone || it.misplaced == 0) {
            return Ok(());
        }
        let empty = self.chunks(name).await?.into_iter().filter(|chunk| {
            let tally = chunk.weight.stats.totals;
            chunk.zone.as_deref() == Some(zone)
                && !shards.contains(&chunk.shard)
                && tally.readings + tally.documents == 0
        });
        for (chunk, &to) in empty.zip(shards.iter().cycle()) {
            admin::move_chunk(&self.router, name, &chunk.start, to).await?;
        }
        Ok(())
    }

    /// Of one collection, or of all.
    pub async fn zones(&self, name: Option<&Namespace>) -> Result<Vec<ZoneStatus>> {
        if let Some(name) = name {
            self.collection(name).await?;
        }
        let catalog = &self.router.refresh().await;
        let named =
            catalog.collections.iter().filter(|it| name.is_none_or(|name| it.name == *name));
        let ranges =
            named.flat_map(|it| it.zones.iter().map(move |zone| describe(catalog, it, zone)));
        Ok(ranges.collect())
    }

    pub async fn remove_zone(&self, name: &Namespace, zone: String) -> Result<()> {
        Ok(self.router.change(Change::RemoveZone { name: name.clone(), zone }).await?)
    }

    /// Takes a range out of whichever zones it is in.
    pub async fn unpin_range(
        &self,
        name: &Namespace,
        min: &Document,
        max: &Document,
    ) -> Result<()> {
        let range = range_of(&*self.collection(name).await?, Some(min), Some(max))?;
        Ok(self.router.change(Change::Unpin { name: name.clone(), range }).await?)
    }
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

fn describe(catalog: &Catalog, collection: &Collection, pinned: &ZoneRange) -> ZoneStatus {
    let shards = catalog.shards.iter().filter(|shard| shard.zone.as_ref() == Some(&pinned.zone));
    let shards: Vec<_> = shards.map(|shard| shard.id).collect();
    let chunks = collection.chunks.iter().flat_map(|map| map.overlapping(&pinned.range));
    ZoneStatus {
        collection: collection.name.clone(),
        zone: pinned.zone.clone(),
        bounds: Bounds::of(collection, &pinned.range),
        misplaced: chunks.filter(|chunk| !shards.contains(&chunk.shard)).count(),
        shards,
    }
}
