//! A source's counters.
//!
//! Each partition's counters are saved with the offset that they count up to, so a message that
//! is delivered again, after a crash or a rewind, is stored again but not counted again. Every
//! saved copy was true once, so of several, wherever they come from, the furthest is right.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use bson::Document;
use serde::{Deserialize, Serialize};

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

/// One partition's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Progress {
    /// The topic that the offsets belong to.
    topic_id: Option<String>,
    /// How many topics of its name came before that one.
    earlier_topics: u16,
    /// The first offset not yet counted.
    next: i64,
    /// The latest timestamp of any record counted.
    latest_millis: i64,
    counters: Counters,
}

impl Progress {
    pub(super) fn topic_id(&self) -> Option<&str> {
        self.topic_id.as_deref()
    }

    /// Whether its offsets are known to be of another topic than `id`.
    pub(super) fn is_stale(&self, id: Option<&str>) -> bool {
        self.topic_id().zip(id).is_some_and(|(own, id)| own != id)
    }

    pub(super) fn has_moved(&self) -> bool {
        self.earlier_topics > 0
    }

    /// Follows the topic `id`. If that is a new one, only the counters go on.
    pub(super) fn move_to(&mut self, id: &str) {
        if self.is_stale(Some(id)) {
            self.earlier_topics = self.earlier_topics.saturating_add(1);
            (self.next, self.latest_millis) = (0, 0);
        }
        self.topic_id = Some(id.into());
    }

    /// It rises with each record counted, with each new topic, and when the topic's id is learnt.
    fn rank(&self) -> i64 {
        let Counters { stored, rejected, skipped, .. } = self.counters;
        let counted = stored.saturating_add(rejected).saturating_add(skipped).min((1 << 46) - 1);
        i64::from(self.earlier_topics) << 47
            | (counted as i64) << 1
            | i64::from(self.topic_id.is_some())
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

/// The furthest progress heard of, by partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Furthest(BTreeMap<i32, Progress>);

impl Furthest {
    /// From a source's progress in the catalog, which has a field for each partition.
    pub(super) fn load(document: &Document) -> Self {
        // A one-node version kept a single id for all partitions.
        let shared_id = document.get_str("topicId").ok();
        let parse = |(key, value): (&String, &bson::Bson)| {
            let mut progress: Progress = bson::deserialize_from_bson(value.clone()).ok()?;
            progress.topic_id = progress.topic_id.or(shared_id.map(String::from));
            Some((key.parse().ok()?, progress))
        };
        Self(document.iter().filter_map(parse).collect())
    }

    pub(super) fn to_document(&self) -> Document {
        let field = |(partition, progress): (&i32, &Progress)| {
            let mut value = bson::serialize_to_document(progress).unwrap_or_default();
            value.insert("rank", progress.rank());
            (partition.to_string(), value.into())
        };
        self.0.iter().map(field).collect()
    }

    pub(super) fn get(&self, partition: i32) -> Option<&Progress> {
        self.0.get(&partition)
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &Progress> {
        self.0.values()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn offer(&mut self, partition: i32, progress: Progress) {
        if self.get(partition).is_none_or(|known| progress.rank() >= known.rank()) {
            self.0.insert(partition, progress);
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|(partition, progress)| self.offer(partition, progress));
    }

    /// Keeps only what `other` does not have as well.
    pub(super) fn subtract(&mut self, other: &Self) {
        self.0
            .retain(|&partition, own| other.get(partition).is_none_or(|it| it.rank() < own.rank()));
    }

    pub(super) fn total(&self) -> Counters {
        let mut total = Counters::default();
        self.values().for_each(|progress| total += progress.counters);
        total
    }
}
