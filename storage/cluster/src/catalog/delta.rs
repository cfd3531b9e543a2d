//! What one node sends another to bring its catalog up to date: of the collections and their
//! chunks, which are nearly all of it, only those that have changed.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sonde_model::{Chunk, CollectionId};

use super::{Catalog, Collection};

#[derive(Serialize, Deserialize)]
pub(crate) struct CatalogDelta {
    /// With no collections.
    rest: Catalog,
    collections: Vec<Item>,
}

#[derive(Serialize, Deserialize)]
enum Item {
    Same(CollectionId),
    /// With no map, but for the chunks that are new.
    Changed(Collection, Vec<Chunk>),
    New(Arc<Collection>),
}

impl Catalog {
    /// For a node that has the catalog as of layout `known`, or a later one.
    pub(crate) fn delta_since(&self, known: u32) -> CatalogDelta {
        let item = |collection: &Arc<Collection>| {
            let Collection { id, name, spec, chunks, zones, is_tentative, stamp } = &**collection;
            let chunks = chunks.as_ref().map_or(&[][..], |map| map.chunks());
            let changed = || chunks.iter().filter(|chunk| chunk.stamp > known);
            if *stamp <= known {
                Item::Same(*id)
            } else if changed().count() == chunks.len() {
                Item::New(collection.clone())
            } else {
                let (name, spec, zones) = (name.clone(), spec.clone(), zones.clone());
                let (id, is_tentative, stamp) = (*id, *is_tentative, *stamp);
                let bare = Collection { id, name, spec, chunks: None, zones, is_tentative, stamp };
                Item::Changed(bare, changed().cloned().collect())
            }
        };
        let collections = self.collections.iter().map(item).collect();
        CatalogDelta { rest: Self { collections: Vec::new(), ..self.clone() }, collections }
    }

    /// `None` unless the news is newer, and was made for this catalog or an earlier one.
    pub(crate) fn after(&self, news: CatalogDelta) -> Option<Self> {
        let known = |id| self.collection_with(id).ok();
        let collection = |item| match item {
            Item::Same(id) => known(id).cloned(),
            Item::New(collection) => Some(collection),
            Item::Changed(bare, changed) => {
                let mut map = known(bare.id)?.chunks.clone()?;
                changed.into_iter().for_each(|chunk| map.replace(chunk));
                Some(Arc::new(Collection { chunks: Some(map), ..bare }))
            }
        };
        let CatalogDelta { rest, collections } =
            Some(news).filter(|it| it.rest.version > self.version)?;
        Some(Self {
            collections: collections.into_iter().map(collection).collect::<Option<_>>()?,
            ..rest
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use sonde_model::{KeyRange, ReadingsSpec, ShardId};

    use super::*;
    use crate::catalog::{Change, Migration, Move};
    use crate::record;

    fn with_chunks(count: i32) -> Catalog {
        let mut catalog = Catalog::first("a".into(), None, 3, 1).unwrap();
        let (name, spec) = ("a.b".parse().unwrap(), Some(ReadingsSpec::default()));
        catalog.apply(Change::CreateCollection { name, spec }).unwrap();
        let cuts = (1..count).map(|at| point(at * 10)).collect();
        catalog.apply(Change::Cut { collection: CollectionId(0), cuts }).unwrap();
        catalog
    }

    fn point(at: i32) -> sonde_model::Point {
        ReadingsSpec::default().devices_with(&[at.into()]).min
    }

    #[test]
    fn one_split_among_many_chunks_sends_two() {
        let old = with_chunks(50_000);
        let mut new = Catalog { version: 1, ..old.clone() };
        new.apply(Change::Split { collection: CollectionId(0), points: vec![point(15)] }).unwrap();
        let sent = record::wrap(&new.delta_since(old.layout)).unwrap();
        assert!(sent.len() < 2000 && record::wrap(&new).unwrap().len() > 3_000_000);
        let caught_up = old.after(record::unwrap(&sent).unwrap()).unwrap();
        assert_eq!(caught_up.collections[0].chunks, new.collections[0].chunks);
    }

    #[test]
    fn news_brings_any_later_catalog_up_to_date() {
        let (mut random, collection) = (StdRng::seed_from_u64(1), CollectionId(0));
        let mut versions = vec![with_chunks(5)];
        while versions.len() < 200 {
            let mut next =
                Catalog { version: versions.len() as u64, ..versions[versions.len() - 1].clone() };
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
                            ended: Move { migration, at, bytes: 0, failure: None },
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
                let caught_up = old.after(new.delta_since(asked.layout)).unwrap();
                assert_eq!(caught_up.collections[0].chunks, new.collections[0].chunks);
            }
        }
    }
}
