//! Collections: their records, and how they are created, redefined and dropped.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use bson::{Bson, Document, doc};
use serde::{Deserialize, Serialize};
use sonde_model::{ChunkMap, CollectionId, KeyRange, Namespace, Point, ReadingsSpec, ShardKey};

use super::{Catalog, ZoneRange, chunks};
use crate::error::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Collection {
    pub id: CollectionId,
    pub name: Namespace,
    /// `None` for a plain collection.
    pub spec: Option<ReadingsSpec>,
    /// `None` until the first write to a ranged key shows where its chunks should begin.
    pub chunks: Option<ChunkMap>,
    /// Sorted and disjoint. Chunks begin and end where they do.
    pub zones: Vec<ZoneRange>,
    /// Whether it was made from a shard key alone, so that its first insert may name its fields.
    #[serde(default)]
    pub is_tentative: bool,
    /// The generation of the catalog that last changed it.
    pub(crate) stamp: u32,
}

impl Collection {
    /// A point as users write it. A plain collection has only the two ends.
    pub fn bound(&self, point: &Point) -> Document {
        match &self.spec {
            Some(spec) => spec.bound(point),
            None if *point == Point::min() => doc! { "_id": Bson::MinKey },
            None => doc! { "_id": Bson::MaxKey },
        }
    }

    /// A range, for the log.
    pub(crate) fn describe(&self, range: &KeyRange) -> String {
        let [min, max] =
            [&range.min, &range.max].map(|it| Bson::from(self.bound(it)).into_relaxed_extjson());
        format!("{} from {min} to {max}", self.name)
    }
}

/// All collections, in order of name, with an index by id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Arc<Collection>>", into = "Vec<Arc<Collection>>")]
pub struct Collections {
    by_name: Vec<Arc<Collection>>,
    by_id: BTreeMap<CollectionId, Arc<Collection>>,
}

impl Collections {
    fn position(&self, name: &Namespace) -> std::result::Result<usize, usize> {
        self.by_name.binary_search_by(|collection| collection.name.cmp(name))
    }

    pub(super) fn named(&self, name: &Namespace) -> Option<&Arc<Collection>> {
        self.position(name).ok().map(|at| &self.by_name[at])
    }

    pub(super) fn with_id(&self, id: CollectionId) -> Option<&Arc<Collection>> {
        self.by_id.get(&id)
    }

    /// Replaces any of the same name.
    pub(super) fn put(&mut self, collection: Arc<Collection>) {
        match self.position(&collection.name) {
            Ok(at) => {
                let old = std::mem::replace(&mut self.by_name[at], collection.clone());
                self.by_id.remove(&old.id);
            }
            Err(at) => self.by_name.insert(at, collection.clone()),
        }
        self.by_id.insert(collection.id, collection);
    }

    pub(super) fn retain(&mut self, keeps: impl Fn(&Collection) -> bool) {
        self.by_name.retain(|collection| keeps(collection));
        self.by_id.retain(|_, collection| keeps(collection));
    }
}

impl Deref for Collections {
    type Target = [Arc<Collection>];

    fn deref(&self) -> &Self::Target {
        &self.by_name
    }
}

impl From<Vec<Arc<Collection>>> for Collections {
    fn from(all: Vec<Arc<Collection>>) -> Self {
        let mut collections = Self::default();
        all.into_iter().for_each(|collection| collections.put(collection));
        collections
    }
}

impl From<Collections> for Vec<Arc<Collection>> {
    fn from(collections: Collections) -> Self {
        collections.by_name
    }
}

pub(super) fn create(
    catalog: &mut Catalog,
    name: Namespace,
    spec: Option<ReadingsSpec>,
) -> Result<()> {
    // A key that leads with the device waits for a sample of the devices.
    let shards = catalog.shards_for(None).len();
    let cuts = match spec.as_ref().map(|spec| spec.shard_key) {
        Some(ShardKey::DeviceAndTime | ShardKey::Device) if catalog.shards.len() > 1 => None,
        key => Some(key.map_or_else(Vec::new, |key| key.initial_split_points(Vec::new(), shards))),
    };
    let id = add(catalog, name, spec, false)?;
    cuts.map_or(Ok(()), |cuts| chunks::create_initial_chunks(catalog, id, cuts))
}

pub(super) fn add(
    catalog: &mut Catalog,
    name: Namespace,
    spec: Option<ReadingsSpec>,
    is_tentative: bool,
) -> Result<CollectionId> {
    if catalog.collection(&name).is_some() {
        return Err(Error::AlreadyExists(format!(
            "the collection {name} exists; choose another name, or drop it first"
        )));
    }
    let reserved = [".rejected", ".buckets"]
        .into_iter()
        .find(|suffix| name.as_str().strip_suffix(suffix).is_some_and(|base| base.contains('.')));
    match reserved {
        Some(".rejected") if spec.is_none() => {}
        Some(suffix) => {
            return Err(Error::Invalid(format!(
                "Sonde keeps names that end in {suffix} for itself; choose another than {name}"
            )));
        }
        None => {}
    }
    let id = CollectionId(catalog.take_id());
    let (zones, stamp) = (Vec::new(), catalog.stamp());
    catalog.collections.put(Arc::new(Collection {
        id,
        name,
        spec,
        chunks: None,
        zones,
        is_tentative,
        stamp,
    }));
    Ok(id)
}

pub(super) fn respecify(catalog: &mut Catalog, id: CollectionId, mut spec: ReadingsSpec) {
    let Some(old) = catalog.collections.with_id(id).cloned() else { return };
    spec.retention = catalog.retention(id).unwrap_or(spec.retention);
    // Sources and jobs have been checked against its fields, and zones lie on its key's line.
    let is_same_key = old.spec.as_ref().is_some_and(|old| old.shard_key == spec.shard_key);
    if old.chunks.is_none()
        && (is_same_key || old.zones.is_empty())
        && catalog.check_unused(&old.name).is_ok()
    {
        let id = CollectionId(catalog.take_id());
        let new = Collection { id, spec: Some(spec), stamp: catalog.stamp(), ..(*old).clone() };
        catalog.collections.put(Arc::new(new));
        catalog.last_removal = catalog.version;
    }
}

pub(super) fn remove_empty(
    catalog: &mut Catalog,
    id: CollectionId,
    is_vacated: bool,
) -> Result<Namespace> {
    let empty = catalog.collections.with_id(id).filter(|it| is_vacated || it.chunks.is_none());
    let changed = || Error::Conflict("the collection was written to or dropped meanwhile".into());
    let name = empty.ok_or_else(changed)?.name.clone();
    remove_where(catalog, |collection| collection.id == id);
    Ok(name)
}

/// Its dead letters and its record of a copy from MongoDB go too.
pub(super) fn remove(catalog: &mut Catalog, name: &Namespace) -> Result<()> {
    catalog.existing(name)?;
    catalog.check_unused(name)?;
    remove_where(catalog, |collection| {
        let suffix = collection.name.as_str().strip_prefix(name.as_str());
        suffix == Some("")
            || collection.spec.is_none() && matches!(suffix, Some(".rejected" | ".migration"))
    });
    Ok(())
}

fn remove_where(catalog: &mut Catalog, is_removed: impl Fn(&Collection) -> bool) {
    let removed = catalog.collections.iter().filter(|collection| is_removed(collection));
    for name in Vec::from_iter(removed.map(|collection| collection.name.clone())) {
        super::records::remove(catalog, <super::Loss as super::Entity>::KIND, name.as_str());
    }
    let Catalog { collections, balancing, .. } = catalog;
    collections.retain(|collection| !is_removed(collection));
    balancing.migrations.retain(|migration| collections.with_id(migration.collection).is_some());
    catalog.last_removal = catalog.version;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Change;

    #[test]
    fn of_two_first_writers_only_one_chooses_the_fields() {
        let timed = |field: &str| ReadingsSpec { time_field: field.into(), ..Default::default() };
        let cut =
            |id| Change::CreateInitialChunks { collection: CollectionId(id), cuts: Vec::new() };
        let respecify =
            |id, field| Change::Respecify { collection: CollectionId(id), spec: timed(field) };
        let mut catalog = Catalog::first("node".into(), None, 1, 1).unwrap();
        catalog
            .apply(Change::CreateWithoutChunks { name: "a.b".parse().unwrap(), spec: timed("a") })
            .unwrap();
        catalog.apply(respecify(0, "b")).unwrap();
        catalog.apply(respecify(0, "c")).unwrap();
        assert!(catalog.apply(cut(0)).is_err());
        catalog.apply(cut(1)).unwrap();
        catalog.apply(respecify(1, "d")).unwrap();
        assert_eq!(catalog.collections[0].spec, Some(timed("b")));
    }
}
