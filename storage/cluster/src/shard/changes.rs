//! The log index that last changed each five-minute bucket of a collection. Jobs find late data by it.
//!
//! A year has a hundred thousand buckets, so they are stored in pages of a day, and a flush writes
//! only the days that have changed. The serialized form has just the days that are in no page yet.
//! That is all of them in format 2, and for a range that is still arriving.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize, Serializer};
use sonde_engine::Replica;
use sonde_model::{BUCKET_NANOS, Batch, CollectionId, HOUR_NANOS, Hour};

use crate::error::Result;

const BUCKETS_PER_HOUR: i32 = (HOUR_NANOS / BUCKET_NANOS) as i32;
const BUCKETS_PER_DAY: i32 = 24 * BUCKETS_PER_HOUR;

/// What one shard has changed of a collection after some log index.
#[derive(Default, Serialize, Deserialize)]
pub struct Changed {
    /// The log index that this reaches.
    pub latest: u64,
    /// Whether readings may have been corrected or deleted, and not only added.
    pub has_removals: bool,
    /// The start of each five-minute bucket, ascending, with the index of its last change.
    pub buckets: Vec<(i64, u64)>,
    /// In place of the buckets, the encoded batches that were written, if they were asked for and
    /// the shard still has them.
    pub batches: Vec<Bytes>,
}

#[derive(Default, Deserialize)]
#[serde(from = "Bytes")]
pub(super) struct Changes {
    /// By the number of the day since the epoch.
    days: BTreeMap<i32, Day>,
    /// The days whose pages are out of date.
    unsaved: BTreeSet<i32>,
    /// The highest index of all.
    latest: u64,
}

#[derive(Default)]
struct Day {
    /// Each bucket's index, by the number of the bucket since the epoch.
    buckets: BTreeMap<i32, u64>,
    latest: u64,
}

impl Day {
    /// Each bucket as an `i32` and a `u64`, little-endian.
    fn encode(&self) -> impl Iterator<Item = u8> {
        let pairs = self.buckets.iter();
        pairs
            .flat_map(|(bucket, index)| bucket.to_le_bytes().into_iter().chain(index.to_le_bytes()))
    }
}

fn decode(bytes: &[u8]) -> impl Iterator<Item = (i32, u64)> {
    bytes.as_chunks().0.iter().map(|&[a, b, c, d, index @ ..]: &[u8; 12]| {
        (i32::from_le_bytes([a, b, c, d]), u64::from_le_bytes(index))
    })
}

impl Changes {
    pub fn record(&mut self, batch: &Batch, index: u64) {
        // Skips the buckets that were seen lately. Late readings take turns among hundreds.
        let mut recent = [i32::MIN; 512];
        let is_new =
            |&bucket: &i32| std::mem::replace(&mut recent[bucket as usize % 512], bucket) != bucket;
        let buckets = batch.time.iter().map(|time| time.div_euclid(BUCKET_NANOS) as i32);
        self.insert(buckets.filter(is_new).map(|bucket| (bucket, index)));
    }

    pub fn record_hour(&mut self, hour: Hour, index: u64) {
        self.insert((0..BUCKETS_PER_HOUR).map(|nth| (hour.0 * BUCKETS_PER_HOUR + nth, index)));
    }

    /// Counts all that `other` has as changed at `index`.
    pub fn absorb(&mut self, other: &Self, index: u64) {
        let buckets = other.days.values().flat_map(|day| day.buckets.keys());
        self.insert(buckets.map(|&bucket| (bucket, index)));
    }

    fn insert(&mut self, changes: impl Iterator<Item = (i32, u64)>) {
        let day_of = |change: &(i32, u64)| change.0.div_euclid(BUCKETS_PER_DAY);
        let mut changes = changes.peekable();
        while let Some(number) = changes.peek().map(day_of) {
            self.unsaved.insert(number);
            let day = self.days.entry(number).or_default();
            while let Some((bucket, index)) = changes.next_if(|it| day_of(it) == number) {
                day.buckets.insert(bucket, index);
                day.latest = day.latest.max(index);
            }
            self.latest = self.latest.max(day.latest);
        }
    }

    pub fn forget_before(&mut self, hour: Hour) {
        let first_kept = hour.0.saturating_mul(BUCKETS_PER_HOUR);
        let later = self.days.split_off(&(first_kept.div_euclid(BUCKETS_PER_DAY) + 1));
        let affected = std::mem::replace(&mut self.days, later);
        self.unsaved.extend(affected.keys());
        self.latest = self.days.values().map(|day| day.latest).max().unwrap_or(0);
        let buckets = affected.into_values().flat_map(|day| day.buckets);
        self.insert(buckets.filter(|(bucket, _)| *bucket >= first_kept));
    }

    /// The index of the last change, or 0.
    pub fn latest(&self) -> u64 {
        self.latest
    }

    /// The start of each bucket that changed after log index `seen`, ascending, with its index.
    pub fn since(&self, seen: u64) -> Vec<(i64, u64)> {
        if seen >= self.latest {
            return Vec::new();
        }
        let days = self.days.values().filter(|day| day.latest > seen);
        let changed = days.flat_map(|day| &day.buckets).filter(|(_, index)| **index > seen);
        changed.map(|(&bucket, &index)| (i64::from(bucket) * BUCKET_NANOS, index)).collect()
    }

    /// Writes the days that have changed to the replica's head, for its next flush.
    pub fn save_pages(&mut self, replica: &Replica, collection: CollectionId) {
        for number in std::mem::take(&mut self.unsaved) {
            let page = self.days.get(&number).map(|day| day.encode().collect());
            // With its sign bit flipped, no day's key begins with 0xff, which a page's must not.
            replica.write_state_page(collection, &(number ^ i32::MIN).to_be_bytes(), page);
        }
    }

    /// Adds the flushed pages to what was deserialized from the same flush.
    pub fn load_pages(&mut self, replica: &Replica, collection: CollectionId) -> Result<()> {
        let unsaved = self.unsaved.clone();
        self.insert(replica.flushed_state_pages(collection)?.iter().flat_map(|page| decode(page)));
        self.unsaved = unsaved;
        Ok(())
    }
}

impl Serialize for Changes {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let days = self.unsaved.iter().filter_map(|number| self.days.get(number));
        serializer.serialize_bytes(&Vec::from_iter(days.flat_map(Day::encode)))
    }
}

impl From<Bytes> for Changes {
    fn from(bytes: Bytes) -> Self {
        let mut changes = Self::default();
        changes.insert(decode(&bytes));
        changes
    }
}

#[cfg(test)]
mod tests {
    use sonde_engine::Resources;

    use super::*;
    use crate::record;

    #[test]
    fn changes_of_format_2_move_to_pages_and_later_flushes_write_only_their_days() {
        let folder = tempfile::tempdir().unwrap();
        let replica = Replica::open(folder.path(), &Resources::new(1 << 20)).unwrap();
        let collection = CollectionId(0);
        let flush_and_restore = |mut changes: Changes| {
            changes.save_pages(&replica, collection);
            let state = record::encode(&BTreeMap::from([("changes", changes)]), &[]).unwrap();
            assert!(state.len() < 32, "the state has buckets");
            replica.flush(replica.freeze(), &state).unwrap();
            let mut state: BTreeMap<String, Changes> = record::decode(&state).unwrap().0;
            let mut changes = state.remove("changes").unwrap();
            changes.load_pages(&replica, collection).unwrap();
            changes
        };
        let pair =
            |bucket: i32, index: u64| [&bucket.to_le_bytes()[..], &index.to_le_bytes()].concat();
        let old = [pair(-1, 9), pair(0, 7), pair(12, 5), pair(288, 6)].concat();
        let mut changes = flush_and_restore(Bytes::from(old).into());
        assert_eq!(changes.since(6), [(-BUCKET_NANOS, 9), (0, 7)]);

        changes.record_hour(Hour(48), 10);
        assert_eq!(Vec::from_iter(&changes.unsaved), [&2]);
        let mut changes = flush_and_restore(changes);
        assert_eq!((changes.latest(), changes.since(9).len()), (10, 12));

        changes.forget_before(Hour(1));
        let mut changes = flush_and_restore(changes);
        assert_eq!(changes.since(0)[..2], [(12 * BUCKET_NANOS, 5), (288 * BUCKET_NANOS, 6)]);
        changes.forget_before(Hour(49));
        assert_eq!((changes.latest(), flush_and_restore(changes).latest()), (0, 0));
    }
}
