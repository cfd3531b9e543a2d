//! Holds a partition at a batch that cannot be read, while the others go on.
//!
//! Left alone, librdkafka would pass over such a batch, or lose its place and read the partition
//! again from its start. So whatever follows the error is dropped, and the partition is paused. It
//! is tried again now and then, since the damage may have happened in transit, or to one replica.
//! Only the user can give the batch up, with a [`Skip`].

use std::fmt;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};

use super::BROKER_PATIENCE;
use super::events::Events;
use super::intake::Intake;
use super::member::Member;
use super::queue::Fetched;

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

/// Where a partition waits, and what librdkafka says of the batch there.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Stall {
    pub at: TopicOffset,
    cause: String,
}

impl Stall {
    pub(super) fn describe(&self, source: &str) -> String {
        let Self { at: at @ TopicOffset { topic, partition, offset }, cause } = self;
        format!(
            "partition {partition} of {topic} waits at offset {offset}, where a batch is corrupt \
             ({cause}); repair the broker's log, or give up that batch with `sonde source skip \
             {source} {at}`"
        )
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
                self.fail(Stall { at, cause: batch.cause.clone() });
            }
            _ if self.stalled.is_empty() => {}
            Fetched::Record(record) => return self.recover(record.partition),
            Fetched::End { partition, .. } => return self.recover(*partition),
            Fetched::Error(_) => {}
        }
        true
    }

    fn find(&self, partition: i32) -> Option<usize> {
        let is_it = |at: &TopicOffset| at.partition == partition && at.topic == self.topic;
        self.stalled.iter().position(|(stall, _)| is_it(&stall.at))
    }

    fn fail(&mut self, stall: Stall) {
        match self.find(stall.at.partition).map(|index| &mut self.stalled[index].1) {
            Some(phase @ Phase::Retrying) => *phase = Phase::Failed,
            Some(_) => {}
            None => {
                let source = &self.member.source.name;
                tracing::warn!(source, "{}", stall.describe(source));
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
            let Some(index) = self.stalled.iter().position(|it| it.0.at == at) else { continue };
            resume(self.consumer, &TopicOffset { offset: resume_at, ..at.clone() })?;
            intake.skip(&at.topic, at.partition, at.offset..resume_at);
            let source = &self.member.source.name;
            tracing::warn!(source, "skipped a corrupt batch, from {at} up to offset {resume_at}");
            self.stalled.remove(index);
            self.publish();
        }
        for (Stall { at, .. }, phase) in &mut self.stalled {
            match *phase {
                Phase::Failed => {
                    self.consumer.pause(&at.to_list()?)?;
                    *phase = Phase::Paused(Instant::now());
                }
                Phase::Paused(since) if since.elapsed() > RETRY_EVERY => {
                    resume(self.consumer, at)?;
                    *phase = Phase::Retrying;
                }
                _ => {}
            }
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
