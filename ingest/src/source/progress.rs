//! How far a source has read each partition, and what it has counted on the way.
//!
//! A partition's counters are saved with the offset that they count up to, in the catalog and in
//! the group's commits. A record that comes again, after a crash or a rewind, is stored again but
//! not counted again. Every saved copy was true once, so of several, the furthest is right.
//!
//! An MQTT source has one partition, whose offsets number the messages as they arrive.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{AddAssign, Range};

use bson::Document;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TopicPartition {
    pub topic: String,
    pub partition: i32,
}

impl TopicPartition {
    pub fn new(topic: &str, partition: i32) -> Self {
        Self { topic: topic.into(), partition }
    }
}

pub type Partitions = BTreeSet<TopicPartition>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Counters {
    /// Readings.
    pub stored: u64,
    /// Dead letters.
    pub rejected: u64,
    /// Messages with nothing in them, such as tombstones, and what a pipeline dropped.
    pub skipped: u64,
    /// Messages that aged out before they were read.
    pub missed: u64,
    /// Messages in corrupt batches that the user skipped.
    pub corrupt: u64,
    pub device_from_key: u64,
    pub time_from_record: u64,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.stored += other.stored;
        self.rejected += other.rejected;
        self.skipped += other.skipped;
        self.missed += other.missed;
        self.corrupt += other.corrupt;
        self.device_from_key += other.device_from_key;
        self.time_from_record += other.time_from_record;
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Progress {
    /// The topic that the offsets belong to.
    topic_id: Option<String>,
    /// How many topics of its name came before that one.
    earlier_topics: u16,
    /// The first offset not yet counted.
    pub next: i64,
    /// The latest timestamp of any record counted.
    latest_millis: i64,
    pub counters: Counters,
}

impl Progress {
    /// The progress of a partition that is to begin at `next`.
    pub fn starting(topic_id: Option<String>, next: i64) -> Self {
        Self { topic_id, next, ..Self::default() }
    }

    /// Whether its offsets are known to be of another topic than `id`.
    pub fn is_stale(&self, id: Option<&str>) -> bool {
        self.topic_id.as_deref().zip(id).is_some_and(|(own, id)| own != id)
    }

    /// Binds the offsets to the topic `id`. If that is a new topic, only the counters carry over.
    pub fn move_to(&mut self, id: &str) {
        if self.is_stale(Some(id)) {
            self.earlier_topics = self.earlier_topics.saturating_add(1);
            (self.next, self.latest_millis) = (0, 0);
        }
        self.topic_id = Some(id.into());
    }

    /// Begins at a commit that someone else made, unless it has begun. A restored cluster has no
    /// commits, and would otherwise read all that came before.
    pub fn begin_at(&mut self, offset: i64) {
        if self.counters == Counters::default() {
            self.next = offset;
        }
    }

    /// Orders copies: it rises with each record counted, each new topic, and the first topic id.
    fn rank(&self) -> i64 {
        let Counters { stored, rejected, skipped, missed, corrupt, .. } = self.counters;
        let counted =
            [rejected, skipped, missed, corrupt].into_iter().fold(stored, u64::saturating_add);
        let counted = counted.min((1 << 46) - 1);
        i64::from(self.earlier_topics) << 47
            | (counted as i64) << 1
            | i64::from(self.topic_id.is_some())
    }

    /// Counts a record unless it has been counted before.
    #[inline]
    pub fn count(&mut self, offset: i64, millis: Option<i64>, counters: Counters) {
        let millis = millis.unwrap_or_default();
        // An old offset with a new time is no replay: the topic was made again, on a broker
        // that gives topics no ids.
        if offset >= self.next || millis > self.latest_millis {
            self.next = offset + 1;
            self.latest_millis = self.latest_millis.max(millis);
            self.counters += counters;
        }
    }

    /// Counts offsets that aged out unread.
    pub fn miss(&mut self, offsets: Range<i64>) {
        self.counters.missed += offsets.end.abs_diff(offsets.start);
        self.next = self.next.max(offsets.end);
    }

    /// Counts the offsets of a corrupt batch that was given up, but for any counted before.
    pub fn skip(&mut self, offsets: Range<i64>) {
        self.counters.corrupt += (offsets.end - offsets.start.max(self.next)).max(0) as u64;
        self.next = self.next.max(offsets.end);
    }
}

/// The furthest progress known of each partition.
#[derive(Clone, Debug, Default)]
pub struct ProgressMap(pub BTreeMap<TopicPartition, Progress>);

impl ProgressMap {
    /// Reads the catalog's copy, which has a field `TOPIC/NUMBER` for each partition.
    pub fn from_document(document: &Document) -> Self {
        let entries = document.iter().filter_map(|(key, value)| {
            let (topic, number) = key.rsplit_once('/')?;
            let progress = bson::deserialize_from_bson(value.clone()).ok()?;
            Some((TopicPartition::new(topic, number.parse().ok()?), progress))
        });
        Self(entries.collect())
    }

    pub fn to_document(&self) -> Document {
        let fields = self.0.iter().map(|(TopicPartition { topic, partition }, progress)| {
            let mut value = bson::serialize_to_document(progress).unwrap_or_default();
            value.insert("rank", progress.rank());
            (format!("{topic}/{partition}"), value.into())
        });
        fields.collect()
    }

    /// Whether the broker has ever given the topic an id.
    pub fn has_id(&self, topic: &str) -> bool {
        let from_first = self.0.range(TopicPartition::new(topic, 0)..);
        from_first.take_while(|(key, _)| key.topic == topic).any(|(_, it)| it.topic_id.is_some())
    }

    /// Takes each copy that is not behind the known one. Returns those that were ahead of it.
    pub fn merge(&mut self, copies: impl IntoIterator<Item = (TopicPartition, Progress)>) -> Self {
        let mut ahead = Self::default();
        for (key, progress) in copies {
            let known = self.0.get(&key).map(Progress::rank);
            if Some(progress.rank()) > known {
                ahead.0.insert(key.clone(), progress.clone());
            }
            if Some(progress.rank()) >= known {
                self.0.insert(key, progress);
            }
        }
        ahead
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_progress_goes_on_and_counts_a_replayed_record_once() {
        let stored = bson::doc! { "a.b/0": {"next": 5i64, "counters": {"stored": 5i64}} };
        let mut known = ProgressMap::from_document(&stored);
        let key = TopicPartition::new("a.b", 0);
        let mut progress = known.0[&key].clone();
        for offset in [4, 5] {
            progress.count(offset, None, Counters { stored: 1, ..Counters::default() });
        }
        let ahead = known.merge([(key.clone(), progress)]);
        assert_eq!(ProgressMap::from_document(&ahead.to_document()).0[&key].counters.stored, 6);
    }
}
