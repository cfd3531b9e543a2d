//! Shards, zones and chunks: how they are made, split, merged and moved.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sonde_model::{Chunk, ChunkMap, CollectionId, KeyRange, Namespace, Point, ShardId};

use super::topology;
use super::{Catalog, Collection, MAX_SHARDS, Placement};
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId, NodeId};

/// The log has the earlier ones.
const MOVES_KEPT: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardRecord {
    /// Never reused.
    pub id: ShardId,
    pub zone: Option<String>,
    /// It takes no more chunks, and is removed once it has none.
    pub is_draining: bool,
}

/// A range whose chunks belong on the shards of a zone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ZoneRange {
    pub zone: String,
    pub range: KeyRange,
    /// Whether [`crate::data::inherit_zone`] made it, and so may change it.
    #[serde(default)]
    pub is_inherited: bool,
}

/// A range on its way from one shard to another. A shard is part of one at a time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Migration {
    /// It rises from one to the next.
    pub id: u32,
    pub collection: CollectionId,
    pub range: KeyRange,
    pub from: ShardId,
    pub to: ShardId,
    pub reason: String,
}

/// A migration that has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndedMigration {
    pub migration: Migration,
    pub at: bson::DateTime,
    /// What the range took on the donor.
    pub bytes: u64,
    /// Why it was rolled back, if it was.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Balancing {
    pub is_off: bool,
    pub chunk_size: u64,
    pub migrations: Vec<Migration>,
    /// The latest last.
    pub history: Vec<EndedMigration>,
    pub moves: u64,
    pub bytes_moved: u64,
}

impl Collection {
    /// The zone of a range that lies within one, or outside all.
    pub fn zone_of(&self, range: &KeyRange) -> Option<&str> {
        let at = self.zones.partition_point(|zone| zone.range.max <= range.min);
        self.zones.get(at).filter(|zone| zone.range.overlaps(range)).map(|zone| &*zone.zone)
    }

    fn zone_bounds(&self) -> impl Iterator<Item = &Point> {
        self.zones.iter().flat_map(|zone| [&zone.range.min, &zone.range.max])
    }

    /// Whether no zone begins or ends inside a range.
    fn is_within_one_zone(&self, range: &KeyRange) -> bool {
        self.zone_bounds().all(|bound| *bound == range.min || !range.contains(bound))
    }

    pub fn map(&self) -> Result<&ChunkMap> {
        self.chunks.as_ref().ok_or_else(|| {
            Error::Conflict(format!("{} has no chunks until its first write", self.name))
        })
    }
}

impl Catalog {
    pub fn shard(&self, id: ShardId) -> Result<&ShardRecord> {
        let missing = || Error::NotFound(format!("there is no shard {id}; see `sonde status`"));
        self.shards.iter().find(|shard| shard.id == id).ok_or_else(missing)
    }

    /// The shards where chunks of a zone belong. Those of none belong on the shards of none, and
    /// anywhere if every shard has a zone.
    pub fn shards_for(&self, zone: Option<&str>) -> Vec<ShardId> {
        let open = || self.shards.iter().filter(|shard| !shard.is_draining);
        let fitting: Vec<_> =
            open().filter(|it| it.zone.as_deref() == zone).map(|it| it.id).collect();
        if fitting.is_empty() { open().map(|shard| shard.id).collect() } else { fitting }
    }

    pub fn migration_of(&self, shard: ShardId) -> Option<&Migration> {
        self.balancing.migrations.iter().find(|it| it.from == shard || it.to == shard)
    }

    pub(crate) fn next_shard(&self) -> ShardId {
        ShardId(self.shards_made)
    }

    pub(crate) fn is_drained(&self, shard: &ShardRecord) -> bool {
        let mut maps = self.collections.iter().flat_map(|collection| &collection.chunks);
        shard.is_draining
            && self.migration_of(shard.id).is_none()
            && maps.all(|map| map.on(shard.id).next().is_none())
    }
}

pub(super) fn edit(
    catalog: &mut Catalog,
    id: CollectionId,
    edit: impl FnOnce(&mut Collection, u32),
) -> Result<()> {
    let (mut collection, stamp) =
        (Collection::clone(catalog.collection_with(id)?), catalog.stamp());
    edit(&mut collection, stamp);
    catalog.collections.put(Arc::new(Collection { stamp, ..collection }));
    Ok(())
}

fn edit_map(
    catalog: &mut Catalog,
    id: CollectionId,
    change: impl FnOnce(&mut ChunkMap, u32),
) -> Result<()> {
    edit(catalog, id, |collection, stamp| {
        if let Some(map) = &mut collection.chunks {
            change(map, stamp);
        }
    })
}

/// Makes a collection's first chunks, unless it has some. Each collection starts at another
/// shard, so that small ones spread out.
pub(super) fn create_initial_chunks(
    catalog: &mut Catalog,
    id: CollectionId,
    mut cuts: Vec<Point>,
) -> Result<()> {
    let collection = catalog.collection_with(id)?;
    if collection.chunks.is_some() {
        return Ok(());
    }
    cuts.extend(collection.zone_bounds().cloned());
    cuts.retain(|cut| Point::min() < *cut && *cut < Point::max());
    cuts.sort();
    cuts.dedup();
    let mut dealt = std::collections::BTreeMap::new();
    let map = ChunkMap::new(&cuts, catalog.stamp(), |range| {
        let zone = collection.zone_of(range);
        let (shards, turn) = (catalog.shards_for(zone), dealt.entry(zone).or_insert(id.0 as usize));
        *turn += 1;
        shards[(*turn - 1) % shards.len()]
    });
    edit(catalog, id, |collection, _| collection.chunks = Some(map))
}

pub(super) fn split(catalog: &mut Catalog, id: CollectionId, points: &[Point]) -> Result<()> {
    let collection = catalog.collection_with(id)?;
    if collection.spec.is_none() {
        let message = format!("{} is plain, so it is one chunk; it can move", collection.name);
        return Err(Error::Invalid(message));
    }
    // A split before the first write says where the user wants it cut.
    create_initial_chunks(catalog, id, Vec::new())?;
    edit_map(catalog, id, |map, stamp| points.iter().for_each(|point| map.split(point, stamp)))
}

/// The shard that has all of a range, none of which is moving.
fn owner(catalog: &Catalog, collection: &Collection, range: &KeyRange) -> Result<ShardId> {
    let is_moving = |it: &Migration| it.collection == collection.id && it.range.overlaps(range);
    match collection.map()?.overlapping(range) {
        [first, rest @ ..]
            if rest.iter().all(|chunk| chunk.shard == first.shard)
                && range.min < range.max
                && collection.is_within_one_zone(range)
                && !catalog.balancing.migrations.iter().any(is_moving) =>
        {
            Ok(first.shard)
        }
        _ => Err(Error::Stale("the chunk has changed, or is moving; try again".into())),
    }
}

pub(super) fn merge(catalog: &mut Catalog, id: CollectionId, range: KeyRange) -> Result<()> {
    let shard = owner(catalog, catalog.collection_with(id)?, &range)?;
    edit_map(catalog, id, |map, stamp| map.replace(Chunk { range, shard, stamp }))
}

/// Also splits the chunks at the range's ends.
pub(super) fn begin_migration(catalog: &mut Catalog, mut migration: Migration) -> Result<()> {
    let Migration { collection: id, range, from, to, .. } = migration.clone();
    let (collection, recipient) = (catalog.collection_with(id)?, catalog.shard(to)?);
    let zone = collection.zone_of(&range);
    if recipient.is_draining {
        return Err(Error::Conflict(format!("shard {to} is draining; choose another")));
    } else if let Some(zone) = zone.filter(|&zone| recipient.zone.as_deref() != Some(zone)) {
        return Err(Error::Conflict(format!(
            "the chunk is pinned to the zone {zone:?}, and shard {to} is not in it; choose \
             another, or run `sonde zone remove`"
        )));
    } else if owner(catalog, collection, &range)? != from
        || from == to
        || catalog.migration_of(from).or(catalog.migration_of(to)).is_some()
    {
        return Err(Error::Stale("one of the shards is busy with another move".into()));
    }
    edit_map(catalog, id, |map, stamp| {
        [range.min, range.max].iter().for_each(|at| map.split(at, stamp))
    })?;
    migration.id = catalog.take_id();
    catalog.balancing.migrations.push(migration);
    Ok(())
}

pub(super) fn end_migration(catalog: &mut Catalog, ended: EndedMigration) -> Result<()> {
    let Migration { id, collection, range, to, .. } = &ended.migration;
    if catalog.balancing.migrations.extract_if(.., |known| known.id == *id).count() == 0 {
        return Ok(());
    }
    if ended.failure.is_none() {
        edit_map(catalog, *collection, |map, stamp| map.reassign(range, *to, stamp))?;
        catalog.balancing.moves += 1;
        catalog.balancing.bytes_moved += ended.bytes;
    }
    let history = &mut catalog.balancing.history;
    history.push(ended);
    history.drain(..history.len().saturating_sub(MOVES_KEPT));
    Ok(())
}

/// It begins on one node, and gains its other members as any shard does.
pub(super) fn add_shard(
    catalog: &mut Catalog,
    id: ShardId,
    zone: Option<String>,
    node: NodeId,
) -> Result<()> {
    if catalog.shards.len() >= MAX_SHARDS as usize {
        return Err(Error::Conflict(format!("a cluster has at most {MAX_SHARDS} shards")));
    } else if id != catalog.next_shard() || catalog.node(node).is_none_or(|node| node.is_leaving) {
        return Err(Error::Stale("the cluster has changed; try again".into()));
    }
    catalog.shards_made += 1;
    catalog.shards.push(ShardRecord { id, zone, is_draining: false });
    catalog
        .placements
        .push(Placement::new(GroupId::Shard(id), MemberId::new(node, catalog.stamp())));
    Ok(())
}

pub(super) fn drain_shard(catalog: &mut Catalog, id: ShardId) -> Result<()> {
    let zone = catalog.shard(id)?.zone.clone();
    catalog.shards.iter_mut().for_each(|shard| shard.is_draining |= shard.id == id);
    let mut staying = catalog.shards.iter().filter(|shard| !shard.is_draining);
    let pins = |it: &&Arc<Collection>| it.zones.iter().any(|it| Some(&it.zone) == zone.as_ref());
    match (catalog.collections.iter().find(pins), &zone) {
        _ if staying.clone().count() == 0 => {
            Err(Error::Conflict(format!("shard {id} is the last one; run `sonde shard add` first")))
        }
        (Some(pinned), Some(name)) if !staying.any(|shard| shard.zone == zone) => {
            Err(Error::Conflict(format!(
                "shard {id} is the last of the zone {name:?}, to which part of {} is pinned; \
                 run `sonde shard add --zone` or `sonde zone remove` first",
                pinned.name
            )))
        }
        _ => Ok(()),
    }
}

pub(super) fn remove_shard(catalog: &mut Catalog, id: ShardId) -> Result<()> {
    if !catalog.is_drained(catalog.shard(id)?) {
        return Err(Error::Conflict(format!("shard {id} still has chunks")));
    }
    catalog.shards.retain(|shard| shard.id != id);
    catalog.placements.retain(|placement| placement.group != GroupId::Shard(id));
    topology::forget_departed(catalog);
    Ok(())
}

/// A range takes the place of whatever parts of others it overlaps.
pub(super) fn assign_zone(catalog: &mut Catalog, name: &Namespace, new: ZoneRange) -> Result<()> {
    catalog.existing(name)?;
    if !catalog.shards.iter().any(|it| it.zone.as_ref() == Some(&new.zone) && !it.is_draining) {
        return Err(Error::NotFound(format!(
            "no shard is in the zone {0:?}; run `sonde shard add --zone {0}` first",
            new.zone
        )));
    }
    pin(catalog, name, new.range.clone(), Some(new))
}

/// Puts a range in a zone, or in none.
pub(super) fn pin(
    catalog: &mut Catalog,
    name: &Namespace,
    new: KeyRange,
    zone: Option<ZoneRange>,
) -> Result<()> {
    let id = catalog.existing(name)?.id;
    if new.min >= new.max {
        return Err(Error::Invalid(
            "--min must be below --max, which is not included; to take all of a value, end \
             --max with the next field as {\"$maxKey\": 1}"
                .into(),
        ));
    }
    edit(catalog, id, |collection, stamp| {
        let pieces = collection.zones.drain(..).flat_map(|old| {
            let left =
                KeyRange::without(std::slice::from_ref(&old.range), std::slice::from_ref(&new));
            left.into_iter().map(move |range| ZoneRange { range, ..old.clone() })
        });
        collection.zones = pieces.chain(zone).collect();
        collection.zones.sort_by(|a, b| a.range.cmp(&b.range));
        // So that a boundary which advances each day leaves one range, not one for each day.
        collection.zones.dedup_by(|next, kept| {
            let joins = next.zone == kept.zone && next.range.min == kept.range.max;
            joins.then(|| kept.range.max = next.range.max.clone()).is_some()
        });
        if let Some(map) = &mut collection.chunks {
            [&new.min, &new.max].into_iter().for_each(|at| map.split(at, stamp));
        }
    })
}

pub(super) fn remove_zone(catalog: &mut Catalog, name: &Namespace, zone: &str) -> Result<()> {
    let collection = catalog.existing(name)?;
    if collection.zones.iter().all(|range| range.zone != zone) {
        let message = format!("nothing of {name} is pinned to {zone:?}; see `sonde zone list`");
        return Err(Error::NotFound(message));
    }
    edit(catalog, collection.id, |collection, _| collection.zones.retain(|it| it.zone != zone))
}
