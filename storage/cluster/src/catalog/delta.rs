//! The difference between two versions of the catalog. Nodes send it to each other, and append it
//! to their copy on disk.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sonde_model::{Chunk, CollectionId};

use super::{Catalog, Collection, Record, records};

/// How far a node's catalog has got.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Position {
    pub version: u64,
    pub generation: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CatalogDelta {
    /// With no collections and no records.
    header: Catalog,
    collections: Vec<ChangedCollection>,
    records: Vec<Arc<Record>>,
    /// Only if something has been removed.
    remaining: Option<Remaining>,
}

#[derive(Serialize, Deserialize)]
enum ChangedCollection {
    Whole(Arc<Collection>),
    /// With no chunk map, and beside it the chunks that have changed.
    Patch(Collection, Vec<Chunk>),
}

#[derive(Serialize, Deserialize)]
struct Remaining {
    collections: BTreeSet<CollectionId>,
    /// By kind and name.
    records: BTreeSet<(String, String)>,
}

/// All but the collections and the records. Its size does not grow with those.
pub(super) fn header(catalog: &Catalog) -> Catalog {
    Catalog { collections: Default::default(), records: Vec::new(), ..catalog.clone() }
}

impl Position {
    pub fn of(catalog: &Catalog) -> Self {
        Self { version: catalog.version, generation: catalog.generation }
    }
}

impl CatalogDelta {
    /// For a node whose catalog is at `known`, or later.
    pub fn new(catalog: &Catalog, known: Position) -> Self {
        let collections = catalog.collections.iter().filter(|it| it.stamp > known.generation);
        let records =
            catalog.records.iter().filter(|it| it.version == 0 || it.version > known.version);
        let remaining = || Remaining {
            collections: catalog.collections.iter().map(|collection| collection.id).collect(),
            records: catalog.records.iter().map(|it| (it.kind.clone(), it.name.clone())).collect(),
        };
        Self {
            header: header(catalog),
            collections: collections
                .map(|it| ChangedCollection::new(it, known.generation))
                .collect(),
            records: records.cloned().collect(),
            remaining: (catalog.last_removal > known.version).then(remaining),
        }
    }

    /// `None` unless the delta is newer than `old`. It must have been made for `old`, or for an
    /// earlier version.
    pub fn apply(self, old: &Catalog) -> Option<Catalog> {
        if self.header.version <= old.version {
            return None;
        }
        let (collections, records) = (old.collections.clone(), old.records.clone());
        let mut new = Catalog { collections, records, ..self.header };
        if let Some(Remaining { collections, records }) = self.remaining {
            new.collections.retain(|collection| collections.contains(&collection.id));
            new.records.retain(|it| records.contains(&(it.kind.clone(), it.name.clone())));
        }
        for changed in self.collections {
            new.collections.put(changed.apply(old)?);
        }
        self.records.into_iter().for_each(|record| records::put(&mut new, record));
        Some(new)
    }
}

impl ChangedCollection {
    fn new(collection: &Arc<Collection>, known: u32) -> Self {
        let chunks = collection.chunks.as_ref().map_or(&[][..], |map| map.chunks());
        let changed = Vec::from_iter(chunks.iter().filter(|chunk| chunk.stamp > known).cloned());
        if changed.len() == chunks.len() {
            return Self::Whole(collection.clone());
        }
        let Collection { name, spec, zones, .. } = &**collection;
        let (name, spec, zones) = (name.clone(), spec.clone(), zones.clone());
        Self::Patch(Collection { name, spec, zones, chunks: None, ..**collection }, changed)
    }

    fn apply(self, old: &Catalog) -> Option<Arc<Collection>> {
        let (bare, changed) = match self {
            Self::Whole(collection) => return Some(collection),
            Self::Patch(bare, changed) => (bare, changed),
        };
        let mut map = old.collections.with_id(bare.id)?.chunks.clone()?;
        changed.into_iter().for_each(|chunk| map.replace(chunk));
        Some(Arc::new(Collection { chunks: Some(map), ..bare }))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use sonde_model::{KeyRange, ReadingsSpec, ShardId};

    use super::*;
    use crate::catalog::{Change, EndedMigration, Migration};
    use crate::record;

    fn with_chunks(count: i32) -> Catalog {
        let mut catalog = Catalog::first("a".into(), None, 3, 1).unwrap();
        let (name, spec) = ("a.b".parse().unwrap(), Some(ReadingsSpec::default()));
        catalog.apply(Change::CreateCollection { name, spec }).unwrap();
        let cuts = (1..count).map(|at| point(at * 10)).collect();
        catalog.apply(Change::CreateInitialChunks { collection: CollectionId(0), cuts }).unwrap();
        catalog
    }

    fn point(at: i32) -> sonde_model::Point {
        ReadingsSpec::default().devices_with(&[at.into()]).min
    }

    #[test]
    fn one_split_among_many_chunks_sends_two() {
        let old = with_chunks(50_000);
        let mut new = old.clone();
        new.apply(Change::Split { collection: CollectionId(0), points: vec![point(15)] }).unwrap();
        let sent = record::wrap(&CatalogDelta::new(&new, Position::of(&old))).unwrap();
        assert!(sent.len() < 2000 && record::wrap(&new).unwrap().len() > 3_000_000);
        let caught_up = record::unwrap::<CatalogDelta>(&sent).unwrap().apply(&old).unwrap();
        assert_eq!(caught_up.collections[0].chunks, new.collections[0].chunks);
    }

    #[test]
    fn one_collection_among_many_is_sent_alone_and_a_drop_is_passed_on() {
        let name = |number: u32| format!("a.c{number}").parse().unwrap();
        let create = |number| Change::CreateCollection { name: name(number), spec: None };
        let mut old = with_chunks(1);
        (0..1000).for_each(|number| old.apply(create(number)).unwrap());
        let mut new = old.clone();
        new.apply(create(1000)).unwrap();
        assert!(record::wrap(&CatalogDelta::new(&new, Position::of(&old))).unwrap().len() < 2000);

        new.apply(Change::DropCollection { name: name(7) }).unwrap();
        let caught_up = CatalogDelta::new(&new, Position::of(&old)).apply(&old).unwrap();
        assert_eq!(record::wrap(&caught_up).unwrap(), record::wrap(&new).unwrap());
    }

    #[test]
    fn a_delta_brings_any_later_catalog_up_to_date() {
        let (mut random, collection) = (StdRng::seed_from_u64(1), CollectionId(0));
        let mut versions = vec![with_chunks(5)];
        while versions.len() < 200 {
            let mut next = versions[versions.len() - 1].clone();
            let (at, [from, to]) =
                (random.random_range(0..50), [(); 2].map(|()| ShardId(random.random_range(0..3))));
            let range = KeyRange { min: point(at), max: point(at + random.random_range(1..9)) };
            let change =
                match (random.random_range(0..4), next.balancing.migrations.first().cloned()) {
                    (0, _) => Change::Split { collection, points: vec![range.min] },
                    (1, _) => Change::Merge { collection, range },
                    (_, Some(migration)) => {
                        let at = bson::DateTime::MIN;
                        Change::EndMigration {
                            ended: EndedMigration { migration, at, bytes: 0, failure: None },
                        }
                    }
                    _ => {
                        let reason = String::new();
                        Change::BeginMigration {
                            migration: Migration { id: 0, collection, range, from, to, reason },
                        }
                    }
                };
            versions.extend(next.apply(change).ok().map(|()| next));
        }
        for _ in 0..2000 {
            let mut picks = rand::seq::index::sample(&mut random, versions.len(), 3).into_vec();
            picks.sort_unstable();
            let [asked, held, new] = [0, 1, 2].map(|nth| &versions[picks[nth]]);
            for old in [asked, held] {
                let caught_up = CatalogDelta::new(new, Position::of(asked)).apply(old).unwrap();
                assert_eq!(caught_up.collections[0].chunks, new.collections[0].chunks);
            }
        }
    }
}
