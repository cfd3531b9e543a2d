//! Where each range of a plain collection's `_id`s is stored.
//!
//! To the engine a *keyspace* is a collection of its own. A job's window, or all of `$out`, is written
//! to a fresh keyspace over any number of entries, and then one entry points the range at it. So
//! replacing a range takes constant time and memory, and no reader sees half of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, KeyRange};

/// Ranges in order, covering all `_id`s. One with no keyspace is empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct KeyspaceMap(Vec<(KeyRange, Option<CollectionId>)>);

impl KeyspaceMap {
    /// A collection starts as one keyspace, under its own id.
    pub fn new(collection: CollectionId) -> Self {
        Self(vec![(KeyRange::all(), Some(collection))])
    }

    /// The keyspaces that hold parts of `ids`, in order, each with its part.
    pub fn within(&self, ids: &KeyRange) -> Vec<(CollectionId, KeyRange)> {
        let from = self.0.partition_point(|(range, _)| range.max <= ids.min);
        let parts = self.0[from..]
            .iter()
            .map_while(|(r, keyspace)| Some((*keyspace, r.intersection(ids)?)));
        parts.filter_map(|(keyspace, part)| Some((keyspace?, part))).collect()
    }

    /// The range that holds an `_id`'s key, and its keyspace.
    pub fn containing(&self, id: &[u8]) -> &(KeyRange, Option<CollectionId>) {
        &self.0[self.0.partition_point(|(range, _)| range.max.as_bytes() <= id)]
    }

    /// What each keyspace serves. It may hold other documents too, which have been replaced.
    pub fn ranges_by_keyspace(&self) -> BTreeMap<CollectionId, Vec<KeyRange>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (keyspace, ids) in self.within(&KeyRange::all()) {
            all.entry(keyspace).or_default().push(ids);
        }
        all
    }

    /// Each keyspace once.
    pub fn all(&self) -> Vec<CollectionId> {
        let mut keyspaces: Vec<_> = self.0.iter().filter_map(|(_, keyspace)| *keyspace).collect();
        keyspaces.sort_unstable();
        keyspaces.dedup();
        keyspaces
    }

    /// Points `ids` at a keyspace, or at none. Returns the keyspaces that nothing points at any more.
    pub fn replace(&mut self, ids: KeyRange, keyspace: Option<CollectionId>) -> Vec<CollectionId> {
        let from = self.0.partition_point(|(range, _)| range.max <= ids.min);
        let to = self.0.partition_point(|(range, _)| range.min < ids.max);
        let ((first, before), (last, after)) = (&self.0[from], &self.0[to - 1]);
        let left = (KeyRange { min: first.min.clone(), max: ids.min.clone() }, *before);
        let right = (KeyRange { min: ids.max.clone(), max: last.max.clone() }, *after);
        let parts = [left, (ids, keyspace), right].into_iter().filter(|(r, _)| r.min < r.max);
        let mut replaced: Vec<_> = self.0.splice(from..to, parts).filter_map(|old| old.1).collect();
        replaced.sort_unstable();
        replaced.dedup();
        replaced.retain(|old| self.0.iter().all(|(_, keyspace)| *keyspace != Some(*old)));
        replaced
    }
}

#[cfg(test)]
mod tests {
    use sonde_model::key;

    use super::*;

    fn ids(from: i32, before: i32) -> KeyRange {
        let point = |id: i32| KeyRange::with_prefix(key::of(&id.into())).min;
        KeyRange { min: point(from), max: point(before) }
    }

    #[test]
    fn a_keyspace_is_given_up_only_when_no_range_points_at_it() {
        let [base, a, b] = [0, 1, 2].map(CollectionId);
        let mut keyspaces = KeyspaceMap::new(base);
        assert_eq!(keyspaces.replace(ids(10, 20), Some(a)), []);
        assert_eq!(keyspaces.replace(ids(15, 30), Some(b)), []);
        assert_eq!(
            keyspaces.within(&ids(5, 16)),
            [(base, ids(5, 10)), (a, ids(10, 15)), (b, ids(15, 16))]
        );
        assert_eq!(keyspaces.replace(ids(8, 15), None), [a]);
        assert_eq!(keyspaces.within(&ids(9, 16)), [(b, ids(15, 16))]);
        assert_eq!(keyspaces.replace(KeyRange::all(), None), [base, b]);
    }
}
