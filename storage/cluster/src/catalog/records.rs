//! Entities that the crates above keep in the catalog: users, settings, sources and jobs.
//!
//! To add a kind, implement [`Entity`]. If a restore must reset it, do so beside the `detach_all`
//! calls in src/cli/backup.rs.
//!
//! The catalog does not know their types. It stores each as a document under a kind and a name, and
//! changes it only by compare-and-set. The owner checks its own rules first, as in
//! `Router::update_record`, against the very catalog that the change is conditional on.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use bson::Document;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sonde_model::Namespace;

use super::Catalog;
use crate::error::{Error, Result};

/// The field of an entity, if it has one, that says how far it has got through the shards' data. A
/// backup takes it from before the shards were copied.
pub(super) const PROGRESS: &str = "progress";

pub trait Entity: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The stored key of this kind, which messages show too. It is unique, and must never change.
    const KIND: &str;

    fn references(&self) -> References {
        References::default()
    }
}

/// The collections that an entity depends on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct References {
    /// These cannot be dropped or given other fields while it exists.
    pub uses: Vec<Namespace>,
    /// One of those, to which nothing else may write.
    pub output: Option<Namespace>,
    /// The command that removes it, without its name.
    pub removal: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub kind: String,
    pub name: String,
    pub(super) references: References,
    pub(super) value: Document,
    /// The log indexes that created it, and that last changed it. They are 0 if that was in another
    /// log: in format 2, or before a restore.
    pub(super) created: u64,
    pub(super) version: u64,
    #[serde(skip)]
    decoded: OnceLock<Option<Arc<dyn Any + Send + Sync>>>,
}

/// Writes or deletes a record, if it and the catalog are still as its owner saw them.
#[derive(Debug, Serialize, Deserialize)]
pub struct RecordUpdate {
    kind: String,
    name: String,
    expected_version: Option<u64>,
    /// `None` for a change of progress alone, which depends on nothing else in the catalog.
    pub(super) expected_generation: Option<u32>,
    new: Option<(Document, References)>,
}

impl Record {
    pub(super) fn new(kind: &str, name: &str, value: Document, references: References) -> Self {
        let (kind, name) = (kind.into(), name.into());
        Self { kind, name, references, value, created: 0, version: 0, decoded: OnceLock::new() }
    }

    pub(super) fn key(&self) -> (&str, &str) {
        (&self.kind, &self.name)
    }

    pub(super) fn value_mut(&mut self) -> &mut Document {
        self.decoded.take();
        &mut self.value
    }

    /// It is decoded once, since a request may read a user and a consumer its source at any time.
    fn entity<T: Entity>(&self) -> Option<&T> {
        let decode = || match bson::deserialize_from_document::<T>(self.value.clone()) {
            Ok(entity) => Some(Arc::new(entity) as _),
            Err(error) => {
                tracing::error!("the {} {:?} cannot be read: {error}", self.kind, self.name);
                None
            }
        };
        self.decoded.get_or_init(decode).as_ref()?.downcast_ref()
    }
}

impl RecordUpdate {
    pub(crate) fn new<T: Entity>(
        seen: &Catalog,
        name: &str,
        new: Option<&T>,
        is_progress: bool,
    ) -> Result<Self> {
        Ok(Self {
            kind: T::KIND.into(),
            name: name.into(),
            expected_version: position(seen, T::KIND, name).ok().map(|at| seen.records[at].version),
            expected_generation: (!is_progress).then_some(seen.generation),
            new: new.map(|new| Ok::<_, Error>((encode(new)?, new.references()))).transpose()?,
        })
    }

    pub(super) fn apply(self, catalog: &mut Catalog) -> Result<()> {
        let old = position(catalog, &self.kind, &self.name).ok().map(|at| &catalog.records[at]);
        if old.map(|old| old.version) != self.expected_version
            || self.expected_generation.is_some_and(|expected| expected != catalog.generation)
        {
            return Err(Error::Stale(format!("the {} has changed; try again", self.kind)));
        }
        let Some((value, references)) = self.new else {
            remove(catalog, &self.kind, &self.name);
            return Ok(());
        };
        let (created, version) = (old.map_or(catalog.version, |old| old.created), catalog.version);
        if self.expected_generation.is_some() && !references.uses.is_empty() {
            catalog.take_id();
        }
        let record = Record::new(&self.kind, &self.name, value, references);
        put(catalog, Record { created, version, ..record });
        Ok(())
    }
}

fn encode(entity: &impl Entity) -> Result<Document> {
    bson::serialize_to_document(entity).map_err(|error| Error::Invalid(error.to_string()))
}

pub(super) fn position(
    catalog: &Catalog,
    kind: &str,
    name: &str,
) -> std::result::Result<usize, usize> {
    catalog.records.binary_search_by(|record| record.key().cmp(&(kind, name)))
}

/// Adds or replaces a record.
pub(super) fn put(catalog: &mut Catalog, record: impl Into<Arc<Record>>) {
    let record = record.into();
    match position(catalog, &record.kind, &record.name) {
        Ok(at) => catalog.records[at] = record,
        Err(at) => catalog.records.insert(at, record),
    }
}

pub(super) fn remove(catalog: &mut Catalog, kind: &str, name: &str) {
    catalog.records.retain(|record| record.key() != (kind, name));
    catalog.last_removal = catalog.version;
}

impl Catalog {
    pub fn record<T: Entity>(&self, name: &str) -> Option<&T> {
        self.records[position(self, T::KIND, name).ok()?].entity()
    }

    /// Whether a record exists, and has a version that tells its contents from any others.
    pub(crate) fn has_versioned(&self, kind: &str, name: &str) -> bool {
        position(self, kind, name).is_ok_and(|at| self.records[at].version > 0)
    }

    /// In order of name.
    pub fn records<T: Entity>(&self) -> impl Iterator<Item = &T> {
        self.records.iter().filter(|record| record.kind == T::KIND).filter_map(|it| it.entity())
    }

    /// Changes each entity of a kind, in a catalog that is not running yet.
    pub fn edit_records<T: Entity>(&mut self, edit: impl Fn(&mut T)) -> Result<()> {
        for record in self.records.iter_mut().filter(|record| record.kind == T::KIND) {
            let Some(mut entity) = record.entity::<T>().cloned() else { continue };
            edit(&mut entity);
            *Arc::make_mut(record).value_mut() = encode(&entity)?;
        }
        Ok(())
    }

    /// Adds an entity to a catalog that is not running yet.
    pub(crate) fn add_record<T: Entity>(&mut self, name: &str, entity: &T) -> Result<()> {
        put(self, Record::new(T::KIND, name, encode(entity)?, entity.references()));
        Ok(())
    }

    /// Removes the entities of a kind from a catalog that is not running yet.
    pub fn remove_records<T: Entity>(&mut self) {
        self.records.retain(|record| record.kind != T::KIND);
    }

    /// The entity whose output a collection is.
    pub fn owner_of(&self, name: &Namespace) -> Option<&Record> {
        let mut records = self.records.iter().map(Arc::as_ref);
        records.find(|record| record.references.output.as_ref() == Some(name))
    }

    /// Refuses a collection that an entity uses.
    pub fn check_unused(&self, collection: &Namespace) -> Result<()> {
        let user = self.records.iter().find(|record| record.references.uses.contains(collection));
        let Some(Record { kind, name, references, .. }) = user.map(Arc::as_ref) else {
            return Ok(());
        };
        Err(Error::Conflict(format!(
            "the {kind} {name:?} uses {collection}; run `{} {name}` first",
            references.removal
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Change;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Counter {
        count: i32,
    }

    impl Entity for Counter {
        const KIND: &str = "counter";
    }

    #[test]
    fn an_update_fails_if_the_record_has_changed_and_unless_it_is_progress_if_anything_has() {
        let update = |seen: &Catalog, count, is_progress| {
            let update = RecordUpdate::new(seen, "c", Some(&Counter { count }), is_progress);
            Change::UpdateRecord { update: update.unwrap() }
        };
        let empty = Catalog::first("node".into(), None, 1, 1).unwrap();
        let first = empty.after(1, update(&empty, 1, false)).unwrap();
        assert!(first.after(2, update(&empty, 2, true)).is_err());

        let other = first.after(2, Change::SetBalancer { is_on: false }).unwrap();
        assert!(other.after(3, update(&first, 2, false)).is_err());
        let advanced = other.after(3, update(&first, 2, true)).unwrap();
        assert_eq!(advanced.record("c"), Some(&Counter { count: 2 }));
        assert_eq!(advanced.generation, other.generation);
    }
}
