//! The paths and types that a shard has stored in a collection.
//!
//! Each write adds its own before any reader can see it. Data that came another way, from format 2 or
//! as summaries alone, is read through once, when the fields are first asked for.

use std::collections::HashSet;
use std::hash::BuildHasher;

use serde::{Deserialize, Serialize};
use sonde_model::{
    Batch, CollectionId, DeviceSet, FieldTypes, KeyRange, Path, Projection, ReadingsSpec,
    TimeRange, Width, key, value,
};

use super::Shard;
use crate::error::{Error, Result};

const MAX_KNOWN_DEVICES: usize = 1 << 15;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Fields {
    types: FieldTypes,
    /// Whether `types` covers all that is stored.
    is_complete: bool,
    /// Rises each time data arrives whose fields are not added.
    #[serde(skip)]
    unseen_writes: u64,
    /// Hashes of devices whose values have been added.
    #[serde(skip)]
    known_devices: HashSet<u64>,
}

impl Fields {
    pub fn of_empty_collection() -> Self {
        Self { is_complete: true, ..Self::default() }
    }

    pub fn add_batch(&mut self, batch: &Batch) {
        let known = &mut self.known_devices;
        self.types.add_batch(batch, |device| {
            if known.len() >= MAX_KNOWN_DEVICES {
                known.clear();
            }
            known.insert(known.hasher().hash_one(device))
        });
    }

    pub fn add_documents<'a>(&mut self, documents: impl Iterator<Item = &'a [u8]>) {
        for document in documents.filter_map(|bytes| value::parse_document(bytes).ok()) {
            self.types.add_document(&document);
        }
    }

    pub fn mark_incomplete(&mut self) {
        self.is_complete = false;
        self.unseen_writes += 1;
    }
}

impl Shard {
    /// `None` if they must first be found by [`Self::find_fields`].
    pub fn known_fields(&self, collection: CollectionId) -> Option<FieldTypes> {
        match self.collection(collection) {
            Ok(state) => state.fields.is_complete.then(|| state.fields.types.clone()),
            Err(_) => Some(FieldTypes::default()),
        }
    }

    /// Reads all of a collection. `spec` is `None` for a plain one.
    pub fn find_fields(
        &self,
        collection: CollectionId,
        spec: Option<&ReadingsSpec>,
    ) -> Result<FieldTypes> {
        let _only_scan = self.field_scan.lock();
        if let Some(found_meanwhile) = self.known_fields(collection) {
            return Ok(found_meanwhile);
        }
        let (ranges, unseen_writes, is_receiving) = self.collection(collection).map(|it| {
            (it.ownership.ranges.clone(), it.fields.unseen_writes, it.incoming.is_some())
        })?;
        let snapshot = self.snapshot(collection, &ranges)?;
        let mut found = FieldTypes::default();
        if let Some(spec) = spec {
            let (devices, time, all) = (DeviceSet::all(), TimeRange::ALL, Projection::All);
            for period in snapshot.periods(collection, time)? {
                for blocks in snapshot.scan(collection, period, &devices, time, &all)? {
                    let blocks = blocks?;
                    if !blocks.are_expired() {
                        found.add_batch(&blocks.extract()?, |_| true);
                        continue;
                    }
                    found.add_summaries(&blocks.summaries(Width::Hour, &all)?);
                    for device in (0..blocks.len()).filter_map(|at| key::values(blocks.device(at)))
                    {
                        for (field, value) in spec.device_fields.iter().zip(&device) {
                            found.add_value(Path::dotted(field).joined(), value);
                        }
                    }
                }
            }
        } else {
            for bytes in snapshot.documents(&KeyRange::all()) {
                found.add_document(&value::parse_document(&bytes?).map_err(Error::storage)?);
            }
        }
        drop(snapshot);
        let fields = &mut self.collection_mut(collection)?.fields;
        fields.types.add_all(&found);
        // A range that is still arriving has not been read.
        fields.is_complete = !is_receiving && fields.unseen_writes == unseen_writes;
        Ok(fields.types.clone())
    }
}
