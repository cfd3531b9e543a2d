//! Asks the broker about a source's topics and commits, without joining its group.
//!
//! A topic may be deleted and made again, and then the old offsets mean nothing. So each write
//! first asks for its topics' ids, and no record of a new topic is taken for one of the old.

use rdkafka::Offset;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use serde::{Deserialize, Serialize};
use sonde_cluster::clock::Instant;

use super::commits::Commits;
use super::progress::Furthest;
use super::subscription::Subscription;
use super::topic::{self, Partitions, Quiet, Unanswered};
use super::topic_id::{self, TopicIds};
use super::{BROKER_PATIENCE, SourceSettings};
use crate::Result;

/// How far the group is from a partition's end.
#[derive(Serialize, Deserialize)]
pub(super) struct Lag {
    pub topic: String,
    pub partition: i32,
    pub messages: u64,
    /// Where an open transaction begins, if the group has read all before it and can go no further.
    pub open_transaction: Option<i64>,
}

pub(super) struct Lookout {
    subscription: Subscription,
    commits: Commits,
    start: Furthest,
    /// A client of its own, since on the member's a question would wait behind a fetch or a join.
    client: BaseConsumer<Quiet>,
    /// Sees the messages behind an open transaction, which the broker hides from `client`.
    uncommitted_client: BaseConsumer<Quiet>,
}

impl Lookout {
    pub(super) fn new(settings: &SourceSettings, group: &str, commits: Commits) -> Result<Self> {
        let (subscription, start) = (settings.subscription()?, settings.start_progress());
        let client = settings.onlooker(group)?;
        let uncommitted_client = settings.uncommitted_onlooker(group)?;
        Ok(Self { subscription, commits, start, client, uncommitted_client })
    }

    /// Unread, its complaints about connections would pile up.
    pub(super) fn drain(&self) {
        for client in [&self.client, &self.uncommitted_client] {
            while super::polling::next(client).is_some() {}
        }
    }

    /// The topics to subscribe to, with their partitions. It blocks.
    pub(super) fn partitions(&self) -> Result<Partitions, String> {
        self.drain();
        let partitions = self.subscription.partitions(&self.client, BROKER_PATIENCE);
        let partitions = partitions.map_err(|why| why.explain(&self.client))?;
        self.client.context().forget_complaint();
        Ok(partitions)
    }

    /// It blocks.
    pub(super) fn topic_ids<'a>(&self, topics: impl IntoIterator<Item = &'a String>) -> TopicIds {
        topic_id::ask(&self.client, topics, BROKER_PATIENCE / 2)
    }

    /// How many offsets lie between the group's commits and the partitions' ends. A commit follows
    /// a durable write and the end is asked for last, so 0 means that all sent before the call is
    /// safe. The commits' notes are added to `known`. It blocks.
    pub(super) fn lags(&self, known: &mut Furthest) -> Result<Vec<Lag>, Unanswered> {
        let (client, deadline) = (&self.client, Instant::now() + BROKER_PATIENCE);
        let left = || deadline.saturating_duration_since(Instant::now());
        let partitions = self.subscription.partitions(client, left())?;
        let committed = self.commits.fetch(client, &partitions, left())?;
        known.read_notes(&committed);
        let earliest = topic::offsets(client, &partitions, Offset::Beginning, left())?;
        // In this order, only an open transaction can leave the stable end before the other.
        let ends = topic::offsets(&self.uncommitted_client, &partitions, Offset::End, left())?;
        let stable_ends = topic::offsets(client, &partitions, Offset::End, left())?;
        let identified = Vec::from_iter(partitions.keys().filter(|topic| known.has_id(topic)));
        let ids = topic_id::ask(client, identified.iter().copied(), left());
        if ids.len() < identified.len() {
            return Err(KafkaError::MetadataFetch(Code::OperationTimedOut).into());
        }

        let id = |topic: &str| ids.get(topic).map(String::as_str);
        let mut positions = topic::Offsets::new();
        for (topic, partition, start) in self.start.iter().filter(|it| !it.2.is_stale(id(it.0))) {
            positions.insert((topic.into(), partition), start.next());
        }
        for commit in committed {
            if !commit.is_stale(known.get(&commit.topic, commit.partition), id(&commit.topic)) {
                positions.insert((commit.topic, commit.partition), commit.offset);
            }
        }
        let lag = |(key, stable_end): ((String, i32), i64)| {
            let end = ends.get(&key).map_or(stable_end, |&end| end.max(stable_end));
            let earliest = earliest.get(&key).copied().unwrap_or_default();
            // An offset outside the partition has aged out, or was for an earlier topic.
            let position = positions.get(&key).filter(|offset| (earliest..=end).contains(*offset));
            let position = *position.unwrap_or(&earliest);
            let open_transaction = (stable_end..end).contains(&position).then_some(stable_end);
            let messages = (end - position).max(0) as u64;
            Lag { topic: key.0, partition: key.1, messages, open_transaction }
        };
        Ok(stable_ends.into_iter().map(lag).collect())
    }
}
