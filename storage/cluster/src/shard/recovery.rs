//! What `sonde recover` reads and changes in a stopped shard, outside its log.

use std::collections::BTreeMap;

use sonde_model::{CollectionId, KeyRange};

use super::Shard;

impl Shard {
    /// The ranges of each collection that it has whole: its own, and one that has all but arrived.
    pub fn holdings(&self) -> BTreeMap<CollectionId, Vec<KeyRange>> {
        let state = self.state.read();
        let holdings = state.collections.iter().map(|it| {
            let sealed = it.incoming.iter().filter(|it| it.is_sealed).map(|it| &it.range);
            let ranges = it.ownership.ranges.iter().chain(sealed).cloned().collect();
            (it.ownership.collection, KeyRange::union(ranges))
        });
        holdings.collect()
    }

    /// Ends a collection's migrations, and has the shard own just `ranges`. What it has outside them
    /// is deleted.
    pub fn assume_ownership(&self, collection: CollectionId, ranges: Vec<KeyRange>) {
        let Ok(mut state) = self.collection_mut(collection) else { return };
        let mut others = KeyRange::without(&state.ownership.ranges, &ranges);
        if let Some(incoming) = state.incoming.take() {
            let kept = if incoming.is_sealed { &ranges[..] } else { &[] };
            others.extend(KeyRange::without(&[incoming.range], kept));
        }
        others.into_iter().for_each(|range| state.delete_range(&self.replica, range));
        (state.ownership.ranges, state.outgoing) = (ranges, None);
    }
}
