//! Asks the broker about a source's topic and commits, without joining its group.
//!
//! A topic may be deleted and made again, and then the old offsets mean nothing. So each write
//! first asks for the topic's id, and no record of a new topic is taken for one of the old.

use std::time::{Duration, Instant};

use rdkafka::Offset;
use rdkafka::consumer::BaseConsumer;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use super::commits::Commits;
use super::progress::Furthest;
use super::topic::{self, Quiet, Unanswered};
use super::{BROKER_PATIENCE, SourceSettings, topic_id};

pub(super) struct Lookout {
    commits: Commits,
    /// A client of its own, since on the member's a question would wait behind a fetch or a join.
    client: BaseConsumer<Quiet>,
}

impl Lookout {
    pub(super) fn new(
        settings: &SourceSettings,
        group: &str,
        commits: Commits,
    ) -> Result<Self, KafkaError> {
        let mut config = settings.config(0);
        config.set("group.id", group).set("enable.auto.commit", "false");
        Ok(Self { commits, client: config.remove("group.instance.id").create_with_context(Quiet)? })
    }

    /// Unread, its complaints about connections would pile up.
    pub(super) fn drain(&self) {
        while self.client.poll(Duration::ZERO).is_some() {}
    }

    /// `None` if the broker is silent or gives no ids. It blocks.
    pub(super) fn topic_id(&self) -> Option<String> {
        topic_id::ask(&self.client, &self.commits.topic, BROKER_PATIENCE / 2)
    }

    /// How many offsets lie between the group's commits and the topic's end. A commit follows a
    /// durable write and the end is asked for last, so 0 means that all sent before the call is
    /// safe. The commits' notes are added to `known`. It blocks.
    pub(super) fn lag(&self, known: &mut Furthest) -> Result<u64, Unanswered> {
        let (Self { commits, client }, deadline) = (self, Instant::now() + BROKER_PATIENCE);
        let left = || deadline.saturating_duration_since(Instant::now());
        let list = topic::partitions(client, &commits.topic, Offset::Invalid, left())?;
        let numbers = list.elements().into_iter().map(|element| element.partition());
        let mut committed = commits.fetch(client, numbers, left())?;
        for commit in &committed {
            commit.progress.iter().for_each(|note| known.offer(commit.partition, note.clone()));
        }
        let mut starts = topic::edges(client, &list, Offset::Beginning, left())?;
        let ends = topic::edges(client, &list, Offset::End, left())?;
        if known.values().any(|progress| progress.topic_id().is_some()) {
            let id = topic_id::ask(client, &commits.topic, left());
            let id = id.ok_or(KafkaError::MetadataFetch(Code::OperationTimedOut))?;
            committed.retain(|commit| !commit.is_stale(known.get(commit.partition), Some(&id)));
        }
        for commit in committed {
            // A commit outside the partition has aged out, or was for an earlier topic.
            if let (Some(start), Some(&end)) =
                (starts.get_mut(&commit.partition), ends.get(&commit.partition))
                && (*start..=end).contains(&commit.offset)
            {
                *start = commit.offset;
            }
        }
        Ok(ends.values().zip(starts.values()).map(|(end, start)| (end - start).max(0) as u64).sum())
    }
}
