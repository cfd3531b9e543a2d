//! Reads plain collections: the stored documents, with the heads' writes over them.

use std::collections::BTreeMap;

use sonde_model::{CollectionId, KeyRange, Point};

use super::Snapshot;
use crate::codec::bytes::untag;
use crate::error::Result;
use crate::store::RangeIterator;
use crate::store::keys::{self, Table};

impl Snapshot<'_> {
    /// A plain collection's documents as BSON, in order of `_id`, for a range of their keys.
    pub fn documents<'s>(
        &'s self,
        collection: CollectionId,
        ids: &KeyRange,
    ) -> impl Iterator<Item = Result<Vec<u8>>> + use<'s> {
        let mut buffered = BTreeMap::new();
        self.writes(collection).for_each(|writes| buffered.extend(writes.documents.range(ids)));
        let mut buffered = buffered.into_iter().peekable();
        let mut stored = self.stored_documents(collection, ids);
        let mut next = move || loop {
            let Some((key, value)) = stored.peek()? else {
                return Ok(buffered.find_map(|(_, document)| document.map(<[u8]>::to_vec)));
            };
            let stored_id = keys::suffix(key);
            let (id, document) = match buffered.next_if(|(id, _)| *id <= stored_id) {
                Some((id, document)) => (id, document.map(<[u8]>::to_vec)),
                None => (stored_id, Some(untag(value)?)),
            };
            if id == stored_id {
                stored.advance();
            }
            if document.is_some() {
                return Ok(document);
            }
        };
        std::iter::from_fn(move || next().transpose())
    }

    /// The least key of an `_id` within `ids`.
    pub fn first_id(&self, collection: CollectionId, ids: &KeyRange) -> Result<Option<Vec<u8>>> {
        let mut stored = self.stored_documents(collection, ids);
        let mut rest = ids.clone();
        loop {
            let on_disk = stored.peek()?.map(|(key, _)| keys::suffix(key));
            let in_heads = self.writes(collection).filter_map(|it| it.documents.first_id(&rest));
            let Some(least) = in_heads.chain(on_disk).min() else { return Ok(None) };
            if self.buffered_document(collection, least) != Some(None) {
                return Ok(Some(least.to_vec()));
            }
            rest.min = Point::from_bytes(&[least, &[0]].concat());
            if on_disk == Some(least) {
                stored.advance();
            }
        }
    }

    /// The document with that key of an `_id`.
    pub fn document(&self, collection: CollectionId, id: &[u8]) -> Result<Option<Vec<u8>>> {
        if let Some(document) = self.buffered_document(collection, id) {
            return Ok(document.map(<[u8]>::to_vec));
        }
        let stored = self.view.get(&Table::Documents.key(collection, id))?;
        stored.map(|value| untag(&value)).transpose()
    }

    /// The last write to an `_id`, if the heads have one. `Some(None)` is a delete.
    fn buffered_document(&self, collection: CollectionId, id: &[u8]) -> Option<Option<&[u8]>> {
        self.writes(collection).rev().find_map(|writes| writes.documents.get(id))
    }

    fn stored_documents(&self, collection: CollectionId, ids: &KeyRange) -> RangeIterator<'_> {
        let key = |id: &Point| Table::Documents.key(collection, id.as_bytes());
        self.view.range((key(&ids.min), key(&ids.max)))
    }
}
