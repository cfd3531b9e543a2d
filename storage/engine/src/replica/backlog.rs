//! The periods whose runs compaction has yet to look at.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::Mutex;
use sonde_model::{CollectionId, Period};

use crate::error::Result;
use crate::store::Store;
use crate::store::keys::{self, Table};

/// Each period with the time at which a compaction first saw its newest run.
#[derive(Default)]
pub(super) struct Backlog(Mutex<BTreeMap<(CollectionId, Period), Option<Instant>>>);

impl Backlog {
    /// Notes a new run, which also lies in the wider periods around its own.
    pub fn add(&self, collection: CollectionId, period: Period) {
        self.0.lock().extend(period.outward().map(|it| ((collection, it), None)));
    }

    /// Adds each period that holds several runs, or one of format 2, from the keys of the whole
    /// directory.
    pub fn add_stored(&self, store: &Store) -> Result<()> {
        let parse = |key: &[u8]| {
            Ok((keys::collection(key)?, keys::period(key)?, key.len() == keys::RUN_KEY_LEN))
        };
        let mut counts = BTreeMap::<_, usize>::new();
        for (collection, period, is_format_2) in
            store.view().range(Table::Directory.bounds()).map_keys(parse)?
        {
            for outer in period.outward() {
                *counts.entry((collection, outer)).or_default() += 1 + usize::from(is_format_2);
            }
        }
        self.0.lock().extend(counts.into_iter().filter(|it| it.1 > 1).map(|it| (it.0, None)));
        Ok(())
    }

    /// Each period with when it was first seen. The newest come first, since queries want them most,
    /// and each comes before the wider ones that hold it.
    pub fn list(&self, now: Instant) -> Vec<(CollectionId, Period, Instant)> {
        let mut periods = self.0.lock();
        let seen =
            periods.iter_mut().map(|(&(id, period), seen)| (id, period, *seen.get_or_insert(now)));
        let mut all = Vec::from_iter(seen);
        all.sort_by_key(|&(id, period, _)| (Reverse(period), id));
        all
    }

    /// Removes a period, unless a flush has added a run to it since it was `seen`.
    pub fn remove(&self, collection: CollectionId, period: Period, seen: Instant) {
        let mut periods = self.0.lock();
        if periods.get(&(collection, period)) == Some(&Some(seen)) {
            periods.remove(&(collection, period));
        }
    }
}
