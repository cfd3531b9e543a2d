//! Holds a partition while the others go on: at a batch that cannot be read, or at a record whose
//! dead letters have no room. The second goes on by itself once they have.
//!
//! Left alone, librdkafka would pass over a bad batch, or lose its place and read the partition
//! again from its start. So whatever follows the error is dropped, and the partition is paused. It
//! is tried again now and then, since the damage may have happened in transit, or to one replica.
//! Only the user can give the batch up, with a [`Skip`].

use std::fmt;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use sonde_cluster::clock::Instant;

use super::BROKER_PATIENCE;
use super::events::Events;
use super::intake::{Intake, Refusal};
use super::letter_quota::NoRoom;
use super::member::Member;
use super::queue::Fetched;
use crate::Source;

const RETRY_EVERY: Duration = Duration::from_secs(5);

/// A place in a topic. It is written `TOPIC/PARTITION@OFFSET`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicOffset {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
}

impl TopicOffset {
    pub(super) fn to_list(&self) -> KafkaResult<TopicPartitionList> {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.topic, self.partition, Offset::Offset(self.offset))?;
        Ok(list)
    }
}

impl fmt::Display for TopicOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}@{}", self.topic, self.partition, self.offset)
    }
}

/// Where a partition waits, and why.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stall {
    at: TopicOffset,
    cause: Cause,
}

#[derive(Clone, Serialize, Deserialize)]
enum Cause {
    /// With what librdkafka says of the batch.
    Corrupt(String),
    DeadLetters {
        bytes: u64,
        why: NoRoom,
    },
}

impl Stall {
    pub(super) fn is_corrupt_at(&self, at: &TopicOffset) -> bool {
        self.at == *at && matches!(self.cause, Cause::Corrupt(_))
    }

    fn describe(&self, source: &Source) -> String {
        let at @ TopicOffset { topic, partition, offset } = &self.at;
        let place = format!("partition {partition} of {topic} waits at offset {offset}");
        match &self.cause {
            Cause::Corrupt(cause) => format!(
                "{place}, where a batch is corrupt ({cause}); repair the broker's log, or give up \
                 that batch with `sonde source skip {} {at}`",
                source.name
            ),
            Cause::DeadLetters { why, .. } => {
                format!(
                    "{place}, where a message is rejected and {}",
                    why.describe(&source.collection)
                )
            }
        }
    }

    /// A sentence for each corrupt batch. Dead letters have one remedy, which is given once.
    pub(super) fn describe_all<'a>(
        stalls: impl Iterator<Item = &'a Self>,
        source: &Source,
    ) -> Vec<String> {
        let (corrupt, held): (Vec<_>, Vec<_>) =
            stalls.partition(|stall| matches!(stall.cause, Cause::Corrupt(_)));
        let described = corrupt.iter().chain(held.first()).map(|stall| stall.describe(source));
        let others = (held.len() > 1)
            .then(|| format!("{} partitions in all wait for room for dead letters", held.len()));
        described.chain(others).collect()
    }
}

/// The user's order to go on at `resume_at`, for a partition that waits `at` a bad batch.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Skip {
    pub at: TopicOffset,
    pub resume_at: i64,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The error has just come, and the partition is still being fetched.
    Failed,
    Paused(Instant),
    Retrying,
}

/// The stalled partitions of one assignment.
pub(super) struct Stalls<'a> {
    member: &'a Member,
    consumer: &'a BaseConsumer<Events>,
    stalled: Vec<(Stall, Phase)>,
    /// The topic that records now come from.
    topic: String,
}

impl<'a> Stalls<'a> {
    pub(super) fn new(member: &'a Member, consumer: &'a BaseConsumer<Events>) -> Self {
        Self { member, consumer, stalled: Vec::new(), topic: String::new() }
    }

    /// Sees all that is fetched, in order, and returns whether `intake` should have it.
    #[inline]
    pub(super) fn admit(&mut self, fetched: &Fetched<'_>, intake: &mut Intake) -> bool {
        match fetched {
            Fetched::Topic(name) => (*name).clone_into(&mut self.topic),
            Fetched::BadBatch(batch) => {
                let (topic, partition) = (self.topic.clone(), batch.partition);
                let offset = intake.position(&topic, partition).unwrap_or(batch.offset);
                let at = TopicOffset { topic, partition, offset };
                self.fail(Stall { at, cause: Cause::Corrupt(batch.cause.clone()) });
            }
            _ if self.stalled.is_empty() => {}
            Fetched::Record(record) => return self.recover(record.partition),
            Fetched::End { partition, .. } => return self.recover(*partition),
            Fetched::Error(_) => {}
        }
        true
    }

    /// Holds the partition of the record that was last admitted.
    pub(super) fn hold(&mut self, Refusal { partition, offset, letter_bytes, why }: Refusal) {
        let at = TopicOffset { topic: self.topic.clone(), partition, offset };
        self.fail(Stall { at, cause: Cause::DeadLetters { bytes: letter_bytes, why } });
    }

    fn find(&self, partition: i32) -> Option<usize> {
        let is_it = |at: &TopicOffset| at.partition == partition && at.topic == self.topic;
        self.stalled.iter().position(|(stall, _)| is_it(&stall.at))
    }

    fn fail(&mut self, stall: Stall) {
        match self.find(stall.at.partition).map(|index| &mut self.stalled[index]) {
            Some(known) if known.1 == Phase::Retrying => {
                *known = (stall, Phase::Failed);
                self.publish();
            }
            Some(_) => {}
            None => {
                let source = &self.member.source;
                tracing::warn!(source = source.name, "{}", stall.describe(source));
                self.stalled.push((stall, Phase::Failed));
                self.publish();
            }
        }
    }

    /// Whether a partition that has delivered something may go on. That ends a retry.
    fn recover(&mut self, partition: i32) -> bool {
        let Some(index) = self.find(partition) else { return true };
        let is_retry = self.stalled[index].1 == Phase::Retrying;
        if is_retry {
            let (Stall { at, .. }, _) = self.stalled.remove(index);
            tracing::info!(source = self.member.source.name, "{at} is no longer stalled");
            self.publish();
        }
        is_retry
    }

    /// Pauses, retries and skips. Call it only when nothing that was fetched is still unread, since
    /// a seek discards only what librdkafka holds.
    pub(super) fn attend(&mut self, intake: &mut Intake) -> KafkaResult<()> {
        for Skip { at, resume_at } in std::mem::take(&mut *self.member.skips.lock()) {
            let Some(index) = self.stalled.iter().position(|it| it.0.is_corrupt_at(&at)) else {
                continue;
            };
            resume(self.consumer, &TopicOffset { offset: resume_at, ..at.clone() })?;
            intake.skip(&at.topic, at.partition, at.offset..resume_at);
            let source = &self.member.source.name;
            tracing::warn!(source, "skipped a corrupt batch, from {at} up to offset {resume_at}");
            self.stalled.remove(index);
            self.publish();
        }
        let mut has_new_cause = false;
        for (Stall { at, cause }, phase) in &mut self.stalled {
            let should_retry = match (*phase, cause) {
                (Phase::Failed, _) => {
                    self.consumer.pause(&at.to_list()?)?;
                    *phase = Phase::Paused(Instant::now());
                    false
                }
                (Phase::Paused(since), Cause::Corrupt(_)) => since.elapsed() > RETRY_EVERY,
                (Phase::Paused(_), Cause::DeadLetters { bytes, why }) => {
                    match intake.quota.has_room(*bytes) {
                        Ok(()) => true,
                        Err(now) => {
                            has_new_cause |= *why != now;
                            *why = now;
                            false
                        }
                    }
                }
                (Phase::Retrying, _) => false,
            };
            if should_retry {
                resume(self.consumer, at)?;
                *phase = Phase::Retrying;
            }
        }
        if has_new_cause {
            self.publish();
        }
        Ok(())
    }

    fn publish(&self) {
        self.member.health.set_stalls(self.stalled.iter().map(|it| it.0.clone()).collect());
    }
}

impl Drop for Stalls<'_> {
    /// A pause outlives the assignment, and would hold the partition if it were assigned again.
    fn drop(&mut self) {
        for (Stall { at, .. }, _) in std::mem::take(&mut self.stalled) {
            at.to_list().and_then(|list| self.consumer.resume(&list)).ok();
        }
        self.publish();
    }
}

fn resume(consumer: &BaseConsumer<Events>, at: &TopicOffset) -> KafkaResult<()> {
    consumer.seek(&at.topic, at.partition, Offset::Offset(at.offset), BROKER_PATIENCE)?;
    consumer.resume(&at.to_list()?)
}
