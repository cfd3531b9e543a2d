//! A member's own copy of the catalog, and how it is stored.
//!
//! Each collection and each record is a document in the member's replica. A flush writes those that
//! have changed since the last, and saves the rest of the catalog as the Raft state.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sonde_engine::Replica;
use sonde_model::{CollectionId, KeyRange, key};

use super::{Catalog, CatalogCache, Collection, Record, delta, format_2};
use crate::error::{Error, Result};
use crate::raft::{Reply, StateMachine};
use crate::record;

/// The replica's own collections, which hold the catalog's entities.
const COLLECTIONS: CollectionId = CollectionId(0);
const RECORDS: CollectionId = CollectionId(1);

/// Offers each version to the node's cache as it is applied.
pub(crate) struct CatalogMachine {
    replica: Replica,
    current: Mutex<Arc<Catalog>>,
    /// The version whose entities the replica holds.
    stored: Mutex<Arc<Catalog>>,
    cache: CatalogCache,
}

impl CatalogMachine {
    pub fn new(replica: Replica, cache: CatalogCache) -> Self {
        Self { replica, current: Mutex::default(), stored: Mutex::default(), cache }
    }

    fn publish(&self, catalog: Catalog) {
        let catalog = Arc::new(catalog);
        *self.current.lock() = catalog.clone();
        self.cache.offer(catalog);
    }

    /// Writes the entities that are in `new` and not in `old`, and deletes those that are gone.
    fn store<T: Serialize>(
        &self,
        table: CollectionId,
        [old, new]: [&[Arc<T>]; 2],
        name: impl Fn(&T) -> String,
    ) -> Result<()> {
        let mut gone = BTreeMap::from_iter(old.iter().map(|entity| (name(entity), entity)));
        let mut writes = Vec::new();
        for entity in new {
            if gone.remove(&name(entity)).is_none_or(|old| !Arc::ptr_eq(old, entity)) {
                let document = bson::serialize_to_vec(entity).map_err(Error::storage)?;
                writes.push((key::of(&name(entity).into()), Some(document)));
            }
        }
        writes.extend(gone.into_keys().map(|name| (key::of(&name.into()), None)));
        self.replica.write_documents(table, writes);
        Ok(())
    }

    fn load<T: DeserializeOwned>(&self, table: CollectionId) -> Result<Vec<Arc<T>>> {
        let decode = |bytes: Vec<u8>| bson::deserialize_from_slice(&bytes).map_err(Error::storage);
        self.replica.snapshot().documents(table, &KeyRange::all()).map(|it| decode(it?)).collect()
    }
}

impl StateMachine for CatalogMachine {
    fn replica(&self) -> &Replica {
        &self.replica
    }

    fn apply(&self, index: u64, command: &[u8]) -> Result<Reply> {
        let current = self.current.lock().clone();
        let next = match record::decode(command) {
            Ok((change, _)) => current.after(index, change),
            Err(unknown) => {
                let (change, _) = record::decode(command).map_err(|_| unknown)?;
                let mut next = Catalog { version: index, ..Catalog::clone(&current) };
                let refused = || Error::Conflict("the change was refused".into());
                format_2::replay(&mut next, change).map(|()| next).ok_or_else(refused)
            }
        };
        Ok(next.map(|next| self.publish(next)).map_err(Into::into))
    }

    fn save(&self) -> Result<Vec<u8>> {
        let new = self.current.lock().clone();
        let old = std::mem::replace(&mut *self.stored.lock(), new.clone());
        let collection_name = |it: &Collection| it.name.to_string();
        self.store(COLLECTIONS, [&old.collections, &new.collections], collection_name)?;
        let record_name = |it: &Record| format!("{} {}", it.kind, it.name);
        self.store(RECORDS, [&old.records, &new.records], record_name)?;
        record::encode(&delta::header(&new), &[])
    }

    fn restore(&self, saved: &[u8]) -> Result<()> {
        let collections = self.load(COLLECTIONS)?.into();
        let mut records = self.load::<Record>(RECORDS)?;
        records.sort_by(|a, b| a.key().cmp(&b.key()));
        let stored = Catalog { collections, records, ..Catalog::default() };
        // Format 2 saved everything as the Raft state.
        let mut catalog = format_2::upgrade(record::decode(saved)?.0);
        stored.collections.iter().for_each(|it| catalog.collections.put(it.clone()));
        catalog.records.extend(stored.records.iter().cloned());
        *self.stored.lock() = Arc::new(stored);
        self.publish(catalog);
        Ok(())
    }
}
