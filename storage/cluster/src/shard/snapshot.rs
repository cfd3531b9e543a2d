//! One collection on one shard, at one instant.

use std::ops::Deref;
use std::sync::Arc;

use sonde_engine::{Result, Snapshot};
use sonde_model::{Expiry, KeyRange};

use super::keyspaces::KeyspaceMap;

/// Readings are read through the engine's [`Snapshot`], which this dereferences to.
pub struct ShardSnapshot<'a> {
    pub(super) data: Snapshot<'a>,
    pub(super) keyspaces: Arc<KeyspaceMap>,
    pub(super) expiry: Expiry,
}

impl<'a> Deref for ShardSnapshot<'a> {
    type Target = Snapshot<'a>;

    fn deref(&self) -> &Snapshot<'a> {
        &self.data
    }
}

impl ShardSnapshot<'_> {
    /// What lies before these watermarks may be gone, and must not be read.
    pub fn expiry(&self) -> Expiry {
        self.expiry
    }

    /// A plain collection's documents as BSON, in order of `_id`, for a range of their keys.
    pub fn documents<'s>(
        &'s self,
        ids: &KeyRange,
    ) -> impl Iterator<Item = Result<Vec<u8>>> + use<'s> {
        let data: &'s Snapshot<'s> = &self.data;
        self.keyspaces
            .within(ids)
            .into_iter()
            .flat_map(move |(keyspace, ids)| data.documents(keyspace, &ids))
    }

    /// The least key of an `_id` within `ids`.
    pub fn first_id(&self, ids: &KeyRange) -> Result<Option<Vec<u8>>> {
        let mut parts = self.keyspaces.within(ids).into_iter();
        parts.find_map(|(keyspace, ids)| self.data.first_id(keyspace, &ids).transpose()).transpose()
    }
}
