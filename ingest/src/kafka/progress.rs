//! A source's counters, which the catalog keeps.
//!
//! Each partition's counters are saved with the offset that they count up to, so a message that
//! is delivered again, after a crash or a rewind, is stored again but not counted again.

use std::ops::AddAssign;

use bson::{Document, doc};
use serde::{Deserialize, Serialize};

const TOPIC_ID: &str = "topicId";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Counters {
    pub stored: u64,
    pub rejected: u64,
    pub skipped: u64,
    pub device_from_key: u64,
    pub time_from_record: u64,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.stored += other.stored;
        self.rejected += other.rejected;
        self.skipped += other.skipped;
        self.device_from_key += other.device_from_key;
        self.time_from_record += other.time_from_record;
    }
}

/// One partition's. A source's progress holds it under the partition's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Progress {
    /// The first offset not yet counted.
    next: i64,
    /// The latest timestamp of any record counted.
    latest_millis: i64,
    counters: Counters,
}

impl Progress {
    pub(super) fn load(progress: &Document, partition: i32) -> Self {
        progress.get(partition.to_string()).map(Self::parse).unwrap_or_default()
    }

    pub(super) fn save(&self, progress: &mut Document, partition: i32) {
        progress.insert(partition.to_string(), bson::serialize_to_bson(self).unwrap_or_default());
    }

    pub(super) fn total(progress: &Document) -> Counters {
        let mut total = Counters::default();
        progress.values().for_each(|partition| total += Self::parse(partition).counters);
        total
    }

    /// The id of the topic that the offsets belong to.
    pub(super) fn topic_id(progress: &Document) -> Option<&str> {
        progress.get_str(TOPIC_ID).ok()
    }

    /// The change that moves a source to the topic `id`. Its counters go on.
    pub(super) fn for_topic(progress: &Document, id: &str) -> Document {
        let mut change = doc! { TOPIC_ID: id };
        if Self::topic_id(progress).is_some() {
            for partition in progress.keys().filter_map(|key| key.parse().ok()) {
                let counters = Self::load(progress, partition).counters;
                Self { counters, ..Self::default() }.save(&mut change, partition);
            }
        }
        change
    }

    fn parse(value: &bson::Bson) -> Self {
        bson::deserialize_from_bson(value.clone()).unwrap_or_default()
    }

    /// Counts a record unless it has been counted before, and says whether it did.
    #[inline]
    pub(super) fn count(&mut self, offset: i64, millis: Option<i64>, counters: Counters) -> bool {
        let millis = millis.unwrap_or_default();
        // An old offset with a new time is no replay: the topic was made again, on a broker
        // that gives topics no ids.
        let is_new = offset >= self.next || millis > self.latest_millis;
        if is_new {
            self.next = offset + 1;
            self.latest_millis = self.latest_millis.max(millis);
            self.counters += counters;
        }
        is_new
    }
}
