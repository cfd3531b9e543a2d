//! Applies writes to plain collections.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bson::{Bson, RawDocument, oid::ObjectId};
use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, KeyRange, key};

use super::Shard;
use super::state::{Draft, Held};
use crate::error::{Error, Result};
use crate::raft::{Refusal, Reply};
use crate::record;

/// In a payload, a document with this field in place of `_id` deletes the one with that `_id`.
pub(crate) const TOMBSTONE: &str = "deleted";

const EMPTY: &[u8] = &[5, 0, 0, 0, 0];

/// For a writer that inserts what a search by other fields than `_id` did not find. No `_id` is
/// there for two such writers to collide on, so the shard refuses the inserts of one if another has
/// inserted since it took its guard, and it must search again.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct InsertGuard {
    /// As it was before the search.
    seen: Option<LastInsert>,
    own: ObjectId,
}

/// The last log entry that inserted into a collection under a guard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LastInsert {
    guard: ObjectId,
    /// Tells apart the entries of one guard, since another writer may search between them.
    sequence: u32,
}

impl InsertGuard {
    pub(crate) fn after(seen: Option<LastInsert>) -> Self {
        Self { seen, own: crate::clock::object_id() }
    }

    /// Its own earlier entries do not break it.
    fn holds(self, last: Option<LastInsert>) -> bool {
        last == self.seen || last.is_some_and(|last| last.guard == self.own)
    }
}

/// An `_id` and its document, or `None` for a tombstone.
type Write<'a> = (Bson, Option<&'a [u8]>);

fn unpack(mut payload: &[u8]) -> Result<Vec<Write<'_>>> {
    let mut documents = Vec::new();
    while !payload.is_empty() {
        let document;
        (document, payload) = record::split_document(payload)?;
        let field = |name: &str| {
            let value = RawDocument::from_bytes(document).and_then(|raw| raw.get(name));
            value.ok().flatten().and_then(|value| Bson::try_from(value).ok())
        };
        let write = field("_id").map(|id| (id, Some(document)));
        let write = write.or_else(|| Some((field(TOMBSTONE)?, None)));
        documents.push(write.ok_or_else(|| Error::Invalid("a document has no _id".into()))?);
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
            by_area.entry(area).or_default().push((id, document.map(<[u8]>::to_vec)));
        }
        by_area.into_iter().for_each(|(area, all)| self.replica.write_documents(area, all));
        Ok(())
    }

    /// Applies a change to a plain collection's documents, and notes its index for jobs.
    pub(super) fn change_documents(
        &self,
        index: u64,
        collection: CollectionId,
        entry: &[u8],
        change: impl FnOnce() -> Reply,
    ) -> Reply {
        self.tapped(collection, entry, change)?;
        // Only now, so that a job which sees the index also sees the documents.
        self.state.write().get_mut(collection)?.documents_changed_at = index;
        Ok(())
    }

    /// The writes of a swap's payload, if each finds what it expects. An `_id` that comes again
    /// does not, nor does an insert whose guard is broken. If they do, their guard becomes the
    /// collection's last. The outer error is a fault of this replica.
    pub(super) fn check_swaps<'a>(
        &self,
        collection: CollectionId,
        payload: &'a [u8],
        written: u32,
        guard: Option<InsertGuard>,
    ) -> Result<Reply<&'a [u8]>> {
        let (writes, mut expected) = payload.split_at(payload.len().min(written as usize));
        let held = self.state.read().get(collection).map(|it| (it.areas.clone(), it.last_guard));
        let ((areas, last_guard), documents) = match (held, unpack(writes)) {
            (Ok(held), Ok(documents)) => (held, documents),
            (Err(refusal), _) => return Ok(Err(refusal)),
            (_, Err(error)) => return Ok(Err(error.into())),
        };
        let may_insert = guard.is_none_or(|guard| guard.holds(last_guard));
        let mut has_inserts = false;
        let (snapshot, mut seen, mut unmet) = (self.replica.snapshot(), HashSet::new(), Vec::new());
        for (at, (id, _)) in (0..).zip(documents) {
            let old;
            (old, expected) = match record::split_document(expected) {
                Ok(parts) => parts,
                Err(error) => return Ok(Err(error.into())),
            };
            let id = key::of(&id);
            let stored = areas.holding(&id).1.map(|area| snapshot.document(area, &id));
            let stored = stored.transpose()?.flatten();
            let is_insert = old == EMPTY;
            has_inserts |= is_insert;
            if stored.as_deref().unwrap_or(EMPTY) != old
                || !seen.insert(id)
                || (is_insert && !may_insert)
            {
                unmet.push(at);
            }
        }
        drop(snapshot);
        if !unmet.is_empty() {
            return Ok(Err(Refusal::Unmet(unmet)));
        }
        if let Some(guard) = guard.filter(|_| has_inserts)
            && let Ok(held) = self.state.write().get_mut(collection)
        {
            let sequence = last_guard.map_or(0, |last| last.sequence.wrapping_add(1));
            held.last_guard = Some(LastInsert { guard: guard.own, sequence });
        }
        Ok(Ok(writes))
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
            if !seen.insert(key.clone()) || snapshot.document(area, &key)?.is_some() {
                let message = format!("two documents have the _id {id}; give each its own");
                return Ok(Err(Error::AlreadyExists(message).into()));
            }
            keyed.push((key, document.map(<[u8]>::to_vec)));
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
        self.point_at(held, ids, area);
        Ok(())
    }

    /// Makes `ids` the documents of an area, or none, and deletes the areas left unused.
    pub(super) fn point_at(&self, held: &mut Held, ids: KeyRange, area: Option<CollectionId>) {
        let unused = Arc::make_mut(&mut held.areas).replace(ids, area);
        unused.into_iter().for_each(|area| self.replica.drop_collection(area));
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
