//! Keeps dead letters and job outputs in the zone of the data that they are made from.

use sonde_model::{KeyRange, Namespace, Point};

use crate::admin::{ensure_collection, move_chunk, zone_advice, zones_of};
use crate::catalog::{Change, ZoneRange};
use crate::error::{Error, Result};
use crate::router::{Router, delivery};

/// Call it before writing data of `sources` to a plain collection. If any of them is pinned, it
/// returns once the collection is in their zone, or in one that the user has pinned it to. If they
/// have several zones and the user has chosen none, a collection with data stays where it is, and
/// an empty one fails with [`Error::Conflict`].
pub async fn inherit_zone(router: &Router, name: &Namespace, sources: &[Namespace]) -> Result<()> {
    let catalog = router.catalog();
    let Some(&source_zone) = zones_of(&catalog, sources).first() else { return Ok(()) };
    let collection = ensure_collection(router, name, None).await?;
    if let Some(advice) = zone_advice(&catalog, name, sources) {
        let is_empty = super::plain_size(router, &collection).await? == 0;
        return if is_empty { Err(Error::Conflict(advice)) } else { Ok(()) };
    }
    let zone = match collection.zones.first() {
        Some(own) if !own.is_inherited || own.zone == source_zone => own.zone.clone(),
        _ => {
            let zone = source_zone.to_owned();
            let pin = ZoneRange { zone: zone.clone(), range: KeyRange::all(), is_inherited: true };
            router.change(Change::AssignZone { name: name.clone(), zone: pin }).await?;
            zone
        }
    };
    let shards = router.catalog().shards_for(Some(&zone));
    if !shards.contains(&delivery::plain_collection_shard(router, &collection)?.1) {
        move_chunk(router, name, &Point::min(), shards[0]).await?;
    }
    Ok(())
}
