//! A source's counters.
//!
//! Each partition's counters are saved with the offset that they count up to, so a message that
//! is delivered again, after a crash or a rewind, is stored again but not counted again. Every
//! saved copy was true once, so of several, wherever they come from, the furthest is right.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use bson::Document;
use serde::{Deserialize, Serialize};

use super::commits::Commit;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Counters {
    pub stored: u64,
    pub rejected: u64,
    pub skipped: u64,
    pub missed: u64,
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
    /// That of a source which is to begin at `next`.
    pub(super) fn starting(topic_id: Option<String>, next: i64) -> Self {
        Self { topic_id, next, ..Self::default() }
    }

    pub(super) fn next(&self) -> i64 {
        self.next
    }

    pub(super) fn counters(&self) -> Counters {
        self.counters
    }

    /// Whether its offsets are known to be of another topic than `id`.
    pub(super) fn is_stale(&self, id: Option<&str>) -> bool {
        self.topic_id.as_deref().zip(id).is_some_and(|(own, id)| own != id)
    }

    /// Follows the topic `id`. If that is a new one, only the counters go on.
    pub(super) fn move_to(&mut self, id: &str) {
        if self.is_stale(Some(id)) {
            self.earlier_topics = self.earlier_topics.saturating_add(1);
            (self.next, self.latest_millis) = (0, 0);
        }
        self.topic_id = Some(id.into());
    }

    /// Begins at a commit that someone else made, unless it has begun. A restored cluster has no
    /// commits, and would otherwise read all that came before.
    pub(super) fn begin_at(&mut self, offset: i64) {
        if self.counters == Counters::default() {
            self.next = offset;
        }
    }

    /// It rises with each record counted, with each new topic, and when the topic's id is learnt.
    fn rank(&self) -> i64 {
        let Counters { stored, rejected, skipped, missed, corrupt, .. } = self.counters;
        let counted =
            [rejected, skipped, missed, corrupt].into_iter().fold(stored, u64::saturating_add);
        let counted = counted.min((1 << 46) - 1);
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

    /// Counts offsets that aged out unread.
    pub(super) fn miss(&mut self, offsets: Range<i64>) {
        self.counters.missed += offsets.end.abs_diff(offsets.start);
        self.next = self.next.max(offsets.end);
    }

    /// Counts the offsets of a corrupt batch that was given up, but for any counted before.
    pub(super) fn skip(&mut self, offsets: Range<i64>) {
        self.counters.corrupt += (offsets.end - offsets.start.max(self.next)).max(0) as u64;
        self.next = self.next.max(offsets.end);
    }
}

/// The furthest progress heard of, by topic and partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Furthest(BTreeMap<String, BTreeMap<i32, Progress>>);

impl Furthest {
    /// From a source's progress in the catalog, which has a field `TOPIC/NUMBER` for each
    /// partition. Earlier versions wrote only the number, of a source's `only_topic`.
    pub(super) fn load(document: &Document, only_topic: &str) -> Self {
        // A one-node version kept a single id for all partitions.
        let shared_id = document.get_str("topicId").ok();
        let mut furthest = Self::default();
        for (key, value) in document {
            let (topic, number) = key.split_once('/').unwrap_or((only_topic, key));
            let progress = bson::deserialize_from_bson::<Progress>(value.clone());
            if let (Ok(number), Ok(mut progress)) = (number.parse(), progress) {
                progress.topic_id = progress.topic_id.or(shared_id.map(String::from));
                furthest.offer(topic, number, progress);
            }
        }
        furthest
    }

    pub(super) fn to_document(&self) -> Document {
        let field = |(topic, partition, progress): (&str, i32, &Progress)| {
            let mut value = bson::serialize_to_document(progress).unwrap_or_default();
            value.insert("rank", progress.rank());
            (format!("{topic}/{partition}"), value.into())
        };
        self.iter().map(field).collect()
    }

    pub(super) fn get(&self, topic: &str, partition: i32) -> Option<&Progress> {
        self.0.get(topic)?.get(&partition)
    }

    /// Whether the broker has ever given the topic an id.
    pub(super) fn has_id(&self, topic: &str) -> bool {
        self.0.get(topic).is_some_and(|all| all.values().any(|it| it.topic_id.is_some()))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, i32, &Progress)> {
        self.0.iter().flat_map(|(topic, partitions)| {
            partitions.iter().map(move |(&number, progress)| (topic.as_str(), number, progress))
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    pub(super) fn offer(&mut self, topic: &str, partition: i32, progress: Progress) {
        if self.get(topic, partition).is_none_or(|known| progress.rank() >= known.rank()) {
            self.0.entry(topic.into()).or_default().insert(partition, progress);
        }
    }

    pub(super) fn read_notes(&mut self, commits: &[Commit]) {
        for Commit { topic, partition, progress, .. } in commits {
            progress.iter().for_each(|note| self.offer(topic, *partition, note.clone()));
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        other.iter().for_each(|(topic, number, it)| self.offer(topic, number, it.clone()));
    }

    /// Keeps only what `other` does not have as well.
    pub(super) fn subtract(&mut self, other: &Self) {
        self.0.retain(|topic, partitions| {
            partitions.retain(|&number, own| {
                other.get(topic, number).is_none_or(|it| it.rank() < own.rank())
            });
            !partitions.is_empty()
        });
    }

    pub(super) fn total(&self) -> Counters {
        let mut total = Counters::default();
        self.iter().for_each(|(.., progress)| total += progress.counters);
        total
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_that_names_no_topic_goes_on_and_counts_once() {
        let mut stored = bson::doc! { "0": {"next": 5i64, "counters": {"stored": 5i64}} };
        let mut furthest = Furthest::load(&stored, "a.b");
        let mut progress = furthest.get("a.b", 0).unwrap().clone();
        progress.count(5, None, Counters { stored: 1, ..Counters::default() });
        furthest.offer("a.b", 0, progress);
        stored.extend(furthest.to_document());
        assert_eq!(Furthest::load(&stored, "a.b").total().stored, 6);
    }
}
