//! Splitting and moving chunks, adding and draining shards, and zones.

use std::collections::BTreeSet;
use std::time::Duration;

use sonde_model::{Chunk, Namespace, Point, ShardId, ShardKey};

use crate::catalog::{Catalog, Change, Migration, NodeRecord};
use crate::error::{Error, Result};
use crate::ids::GroupId;
use crate::router::Router;

/// Changes come by themselves, but sooner if they are asked for.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Waits until `pick` finds something in the catalog.
async fn watch<T>(
    router: &Router,
    mut pick: impl FnMut(&Catalog) -> Result<Option<T>>,
) -> Result<T> {
    let mut changes = router.watch_catalog();
    loop {
        let catalog = changes.borrow_and_update().clone();
        if let Some(found) = pick(&catalog)? {
            return Ok(found);
        } else if tokio::time::timeout(POLL_INTERVAL, changes.changed()).await.is_err() {
            router.latest_or_cached_catalog().await;
        }
    }
}

/// Moves a range, splitting chunks at its ends, and returns when it has moved. It fails with
/// [`Error::Stale`] if the range is not all on `from`, or either shard is busy with another.
/// Once begun, it goes on even if the caller leaves. The id is ignored.
pub(crate) async fn migrate(router: &Router, migration: Migration) -> Result<()> {
    router.change(Change::BeginMigration { migration: migration.clone() }).await?;
    let is_it = |it: &Migration| Migration { id: migration.id, ..it.clone() } == migration;
    let mut retries = router.retries();
    loop {
        let stuck = watch(router, |catalog| match catalog.balancing.migrations.iter().any(is_it) {
            true => Ok(router.primary(GroupId::Shard(migration.from)).err().map(Some)),
            false => Ok(Some(None)),
        });
        let Some(why) = stuck.await? else { break };
        retries.after(why).await.map_err(|why| {
            Error::OutcomeUnknown(format!(
                "the move has begun, and goes on when shard {} is back ({why}); see `sonde \
                 balancer status`",
                migration.from
            ))
        })?;
    }
    let catalog = router.catalog();
    catalog.collection_with(migration.collection)?;
    let ended = catalog.balancing.history.iter().rfind(|ended| is_it(&ended.migration));
    ended.and_then(|ended| ended.failure.as_ref()).map_or(Ok(()), |why| {
        Err(Error::Unavailable(format!("the move was rolled back, and nothing is lost: {why}")))
    })
}

/// Moves the chunk that holds a point, after any move that either shard is busy with. Returns
/// the chunk as it was.
pub async fn move_chunk(
    router: &Router,
    name: &Namespace,
    point: &Point,
    to: ShardId,
) -> Result<Chunk> {
    let collection = router.latest_catalog().await?.existing(name)?.id;
    router.change(Change::CreateInitialChunks { collection, cuts: Vec::new() }).await?;
    loop {
        let chunk = watch(router, |catalog| {
            let chunk = catalog.collection_with(collection)?.map()?.containing(point);
            let busy =
                catalog.migration_of(chunk.shard).or(catalog.migration_of(catalog.shard(to)?.id));
            Ok(busy.is_none().then(|| chunk.clone()))
        });
        let chunk = chunk.await?;
        let (range, from, reason) = (chunk.range.clone(), chunk.shard, "asked for by hand".into());
        if from == to {
            return Ok(chunk);
        }
        match migrate(router, Migration { id: 0, collection, range, from, to, reason }).await {
            Err(Error::Stale(_)) => {}
            moved => return moved.map(|()| chunk),
        }
    }
}

/// Returns once the shard has a primary. Its other members follow.
pub async fn add_shard(router: &Router, zone: Option<String>) -> Result<ShardId> {
    let (mut catalog, mut retries) = (router.latest_catalog().await?, router.retries());
    let id = loop {
        let load = |node| catalog.placements.iter().filter_map(|at| at.member_on(node)).count();
        let suits = |node: &&NodeRecord| !node.is_leaving && (zone.is_none() || node.zone == zone);
        let nodes = Vec::from_iter(catalog.nodes.iter().filter(suits).map(|node| node.id));
        let up = nodes.iter().copied().filter(|&node| router.is_up(node));
        let Some(node) = up.min_by_key(|&node| load(node)) else {
            let zone = zone.as_deref().unwrap_or_default();
            let why = format!(
                "no node of the zone {zone:?} is up; start one with `sonde serve --zone {zone}`"
            );
            // One that has only just joined has not answered a ping yet.
            let kind = if nodes.is_empty() { Error::Conflict } else { Error::Unavailable };
            retries.after(kind(why)).await?;
            continue;
        };
        let id = catalog.next_shard();
        match router.change(Change::AddShard { id, zone: zone.clone(), node }).await {
            Err(stale @ Error::Stale(_)) => retries.after(stale).await?,
            added => break added.map(|()| id)?,
        }
        catalog = router.catalog();
    };
    while let Err(why) = router.primary(GroupId::Shard(id)) {
        retries.after(why).await?;
    }
    Ok(id)
}

/// Returns once the balancer, on or off, has moved the shard's chunks and removed it. That goes
/// on even if the caller leaves.
pub async fn drain_shard(router: &Router, shard: ShardId) -> Result<()> {
    router.change(Change::DrainShard { shard }).await?;
    watch(router, |catalog| Ok(catalog.shard(shard).is_err().then_some(()))).await
}

/// The zones that data made from `sources` comes from.
pub(crate) fn zones_of<'a>(catalog: &'a Catalog, sources: &[Namespace]) -> Vec<&'a str> {
    let mut zones = BTreeSet::new();
    for source in sources.iter().filter_map(|source| catalog.collection(source)) {
        // Zones of time are tiers of storage, and all data begins in the last.
        let is_tiered = source.spec.as_ref().is_some_and(|it| it.shard_key == ShardKey::Time);
        let pins = source.zones.iter().rev().take(if is_tiered { 1 } else { usize::MAX });
        zones.extend(pins.map(|pin| pin.zone.as_str()));
    }
    Vec::from_iter(zones)
}

/// What the user must do, if `sources` have several zones and none was chosen for `name`.
pub fn zone_advice(catalog: &Catalog, name: &Namespace, sources: &[Namespace]) -> Option<String> {
    let zones = zones_of(catalog, sources);
    let pin = catalog.collection(name).and_then(|it| it.zones.first());
    (zones.len() > 1 && pin.is_none_or(|pin| pin.is_inherited)).then(|| {
        format!(
            "{name} takes data of the zones {}, and can be in only one; choose it with `sonde zone \
             assign {name} ZONE`",
            zones.join(", ")
        )
    })
}

/// The [`zone_advice`] for each collection of dead letters.
pub fn letter_zone_warnings(catalog: &Catalog) -> Vec<String> {
    let names = catalog.collections.iter().map(|collection| &collection.name);
    names.filter_map(|name| zone_advice(catalog, name, &[name.letters_owner()?])).collect()
}
