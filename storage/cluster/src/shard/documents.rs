//! Applies writes to plain collections.

use std::collections::{BTreeMap, HashSet};

use bson::{Bson, RawDocument, oid::ObjectId};
use sonde_model::{CollectionId, KeyRange, key};

use super::command::InsertGuard;
use super::state::{LastInsert, StagedRange};
use super::{Applied, Shard, refuse};
use crate::error::Error;
use crate::raft::{Refusal, Reply};
use crate::record;

/// In a payload, a document with this field in place of `_id` deletes the one with that `_id`.
pub(crate) const TOMBSTONE: &str = "deleted";

/// The BSON of `{}`, which an insert expects.
const EMPTY: &[u8] = &[5, 0, 0, 0, 0];

/// An `_id` with its document, or with `None` for a tombstone.
type Write<'a> = (Bson, Option<&'a [u8]>);

pub(crate) fn split_writes(mut payload: &[u8]) -> Reply<Vec<Write<'_>>> {
    let mut writes = Vec::new();
    while !payload.is_empty() {
        let document;
        (document, payload) = record::split_document(payload)?;
        let field = |name: &str| {
            let value = RawDocument::from_bytes(document).and_then(|raw| raw.get(name));
            value.ok().flatten().and_then(|value| Bson::try_from(value).ok())
        };
        let write = field("_id").map(|id| (id, Some(document)));
        let write = write.or_else(|| Some((field(TOMBSTONE)?, None)));
        writes.push(write.ok_or_else(|| Error::Invalid("a document has no _id".into()))?);
    }
    Ok(writes)
}

/// One plain collection on one shard.
pub(super) struct Documents<'a> {
    pub shard: &'a Shard,
    pub collection: CollectionId,
}

impl Documents<'_> {
    pub fn write(&self, index: u64, payload: &[u8]) -> Reply {
        self.store(payload)?;
        // Only now, so that a job which sees the index also sees the documents.
        self.shard.collection_mut(self.collection)?.documents_changed_at = index;
        Ok(())
    }

    /// Writes each document to the keyspace that holds its `_id`.
    pub fn store(&self, payload: &[u8]) -> Reply {
        let replica = &self.shard.replica;
        let writes = split_writes(payload)?;
        let mut state = self.shard.state.write();
        let at = state.position(self.collection)?;
        state.collections[at].fields.add_documents(writes.iter().filter_map(|write| write.1));
        let mut by_keyspace = BTreeMap::<CollectionId, Vec<_>>::new();
        for (id, document) in writes {
            let id = key::of(&id);
            let keyspace = match state.collections[at].keyspaces.containing(&id) {
                (_, Some(keyspace)) => *keyspace,
                (empty, None) => {
                    let ids = empty.clone();
                    let keyspace = state.new_keyspace();
                    state.collections[at].point_at(replica, ids, Some(keyspace));
                    keyspace
                }
            };
            by_keyspace.entry(keyspace).or_default().push((id, document.map(<[u8]>::to_vec)));
        }
        by_keyspace.into_iter().for_each(|(keyspace, all)| replica.write_documents(keyspace, all));
        Ok(())
    }

    /// Makes all the writes if each finds what it expects, and otherwise none. An `_id` that comes
    /// again does not, nor does an insert whose guard is broken.
    pub fn swap(
        &self,
        index: u64,
        payload: &[u8],
        written: u32,
        guard: Option<InsertGuard>,
    ) -> Applied {
        let (writes, mut expected) = payload.split_at(payload.len().min(written as usize));
        let (keyspaces, last_guard) = self
            .shard
            .collection(self.collection)
            .map(|it| (it.keyspaces.clone(), it.last_guard))?;
        let may_insert = guard.is_none_or(|guard| guard.holds(last_guard));
        let snapshot = self.shard.replica.snapshot();
        let mut has_inserts = false;
        let mut seen = HashSet::new();
        let mut unmet = Vec::new();
        for (at, (id, _)) in (0..).zip(split_writes(writes)?) {
            let old;
            (old, expected) = record::split_document(expected).map_err(Refusal::from)?;
            let id = key::of(&id);
            let stored = keyspaces.containing(&id).1.map(|it| snapshot.document(it, &id));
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
            return Err(Refusal::Unmet(unmet).into());
        }
        self.write(index, writes)?;
        // Only now, so that a search which follows this guard finds the documents.
        if let Some(guard) = guard.filter(|_| has_inserts) {
            let sequence = last_guard.map_or(0, |last| last.sequence.wrapping_add(1));
            let last = LastInsert { guard: guard.own, sequence };
            self.shard.collection_mut(self.collection)?.last_guard = Some(last);
        }
        Ok(())
    }

    pub fn stage(&self, staging: ObjectId, payload: &[u8]) -> Applied {
        let (at, keyspace) = self.staged_range(staging)?;
        let snapshot = self.shard.replica.snapshot();
        let mut seen = HashSet::new();
        let mut keyed = Vec::new();
        for (id, document) in split_writes(payload)? {
            let key = key::of(&id);
            if !seen.insert(key.clone()) || snapshot.document(keyspace, &key)?.is_some() {
                let message = format!("two documents have the _id {id}; give each its own");
                return refuse(Error::AlreadyExists(message));
            }
            keyed.push((key, document.map(<[u8]>::to_vec)));
        }
        drop(snapshot);
        let documents = keyed.iter().filter_map(|write| write.1.as_deref());
        self.shard.collection_mut(self.collection)?.fields.add_documents(documents);
        self.shard.replica.write_documents(keyspace, keyed);
        self.shard.collection_mut(self.collection)?.staged[at].pages += 1;
        Ok(())
    }

    /// The position and keyspace of a staged range, which its first entry creates.
    fn staged_range(&self, id: ObjectId) -> Reply<(usize, CollectionId)> {
        let mut state = self.shard.state.write();
        let collection = state.position(self.collection)?;
        let staged = &state.collections[collection].staged;
        let at = staged.iter().position(|staged| staged.id == id).unwrap_or(staged.len());
        if at == staged.len() {
            let keyspace = state.new_keyspace();
            state.collections[collection].staged.push(StagedRange { id, keyspace, pages: 0 });
        }
        Ok((at, state.collections[collection].staged[at].keyspace))
    }

    pub fn publish(
        &self,
        index: u64,
        (staging, pages): (ObjectId, u32),
        ids: KeyRange,
        epoch: Option<u32>,
    ) -> Reply {
        let mut state = self.shard.collection_mut(self.collection)?;
        let at = state.staged.iter().position(|staged| staged.id == staging);
        state.enter_epoch(epoch)?;
        if at.map_or(0, |at| state.staged[at].pages) != pages || ids.min >= ids.max {
            return Err(Error::Unavailable("part of the output was lost; try again".into()).into());
        }

        let keyspace = at.map(|at| state.staged.remove(at).keyspace);
        state.point_at(&self.shard.replica, ids, keyspace);
        state.documents_changed_at = index;
        Ok(())
    }
}
