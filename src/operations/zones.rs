//! Pinning ranges to zones.

use bson::Document;
use sonde_cluster::{Catalog, Collection, ZoneRange};
use sonde_model::{KeyRange, Namespace, Point, ShardId};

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
    /// A bound that is left out is that end of the collection.
    pub async fn assign_zone(
        &self,
        name: &Namespace,
        zone: String,
        min: Option<Document>,
        max: Option<Document>,
    ) -> Result<ZoneStatus> {
        let collection = self.collection(name).await?;
        let point = |bound: Option<Document>, end: Point| match (bound, &collection.spec) {
            (Some(bound), Some(spec)) => Ok(spec.point(&bound)?),
            (Some(bound), None) if bound != collection.bound(&end) => Err(Kind::Invalid.error(
                format!("{name} is plain, so it is pinned whole; leave --min and --max out"),
            )),
            _ => Ok(end),
        };
        let range = KeyRange { min: point(min, Point::min())?, max: point(max, Point::max())? };
        self.router.assign_zone(name, zone.clone(), range.clone()).await?;
        let catalog = self.router.catalog();
        Ok(describe(&catalog, catalog.collection_with(collection.id)?, &ZoneRange { zone, range }))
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
        Ok(self.router.remove_zone(name, zone).await?)
    }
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
