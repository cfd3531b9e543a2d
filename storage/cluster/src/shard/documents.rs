//! Applies writes to plain collections.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bson::{Bson, RawDocument, oid::ObjectId};
use sonde_model::{CollectionId, KeyRange, key};

use super::Shard;
use super::state::Draft;
use crate::error::{Error, Result};
use crate::raft::Reply;
use crate::record;

/// Each document of a payload, after its `_id`.
fn unpack(mut payload: &[u8]) -> Result<Vec<(Bson, &[u8])>> {
    let mut documents = Vec::new();
    while !payload.is_empty() {
        let document;
        (document, payload) = record::split_document(payload)?;
        let id = RawDocument::from_bytes(document).and_then(|raw| raw.get("_id"));
        let id = id.ok().flatten().and_then(|id| id.try_into().ok());
        documents
            .push((id.ok_or_else(|| Error::Invalid("a document has no _id".into()))?, document));
    }
    Ok(documents)
}

impl Shard {
    pub(super) fn write_documents(&self, collection: CollectionId, payload: &[u8]) -> Reply {
        let documents = unpack(payload)?;
        let mut state = self.state.write();
        let mut by_area = BTreeMap::<CollectionId, Vec<_>>::new();
        for (id, document) in documents {
            let id = key::of(&id);
            let area = match state.get(collection)?.areas.holding(&id) {
                (_, Some(area)) => *area,
                (empty, None) => {
                    let (ids, area) = (empty.clone(), state.new_area());
                    Arc::make_mut(&mut state.get_mut(collection)?.areas).replace(ids, Some(area));
                    area
                }
            };
            by_area.entry(area).or_default().push((id, document.to_vec()));
        }
        by_area.into_iter().for_each(|(area, all)| self.replica.write_documents(area, all));
        Ok(())
    }

    /// The outer error is a fault of this replica.
    pub(super) fn extend_draft(
        &self,
        collection: CollectionId,
        id: ObjectId,
        payload: &[u8],
    ) -> Result<Reply> {
        let (area, documents) = match (self.draft_area(collection, id), unpack(payload)) {
            (Ok(area), Ok(documents)) => (area, documents),
            (Err(refusal), _) => return Ok(Err(refusal)),
            (_, Err(error)) => return Ok(Err(error.into())),
        };
        let (snapshot, mut seen, mut keyed) = (self.replica.snapshot(), HashSet::new(), Vec::new());
        for (id, document) in documents {
            let key = key::of(&id);
            if !seen.insert(key.clone()) || snapshot.has_document(area, &key)? {
                let message = format!("two documents have the _id {id}; give each its own");
                return Ok(Err(Error::AlreadyExists(message).into()));
            }
            keyed.push((key, document.to_vec()));
        }
        drop(snapshot);
        self.replica.write_documents(area, keyed);
        let mut state = self.state.write();
        let drafts = state.get_mut(collection).map(|held| &mut held.drafts);
        Ok(drafts.map(|all| all.iter_mut().filter(|d| d.id == id).for_each(|d| d.pages += 1)))
    }

    fn draft_area(&self, collection: CollectionId, id: ObjectId) -> Reply<CollectionId> {
        let mut state = self.state.write();
        if let Some(draft) = state.get(collection)?.drafts.iter().find(|draft| draft.id == id) {
            return Ok(draft.area);
        }
        let area = state.new_area();
        state.get_mut(collection)?.drafts.push(Draft { id, area, pages: 0 });
        Ok(area)
    }

    pub(super) fn publish(
        &self,
        collection: CollectionId,
        (draft, pages): (ObjectId, u32),
        ids: KeyRange,
        epoch: Option<u32>,
    ) -> Reply {
        let mut state = self.state.write();
        let held = state.get_mut(collection)?;
        let at = held.drafts.iter().position(|known| known.id == draft);
        if epoch.is_some_and(|epoch| epoch < held.epoch) {
            return Err(Error::Conflict("a newer run of the job has taken over".into()).into());
        } else if at.map_or(0, |at| held.drafts[at].pages) != pages || ids.min >= ids.max {
            return Err(Error::Unavailable("part of the output was lost; try again".into()).into());
        }
        held.epoch = epoch.unwrap_or(held.epoch);
        let area = at.map(|at| held.drafts.remove(at).area);
        let unused = Arc::make_mut(&mut held.areas).replace(ids, area);
        unused.into_iter().for_each(|area| self.replica.drop_collection(area));
        Ok(())
    }

    /// Deletes one draft, or all of them.
    pub(super) fn abandon(&self, draft: Option<ObjectId>) {
        for held in &mut self.state.write().held {
            let abandoned =
                held.drafts.extract_if(.., |known| draft.is_none_or(|id| id == known.id));
            abandoned.for_each(|draft| self.replica.drop_collection(draft.area));
        }
    }
}
