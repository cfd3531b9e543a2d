//! Questions about a topic that need no membership of a group. They block.

use std::time::{Duration, Instant};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::topic_id;

/// For a client whose failures are reported by the calls that they fail.
pub(super) struct Quiet;

impl ClientContext for Quiet {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, _: KafkaError, reason: &str) {
        tracing::debug!("{reason}");
    }
}

impl ConsumerContext for Quiet {}

#[derive(Debug, thiserror::Error)]
pub(super) enum Unanswered {
    #[error("the topic {0:?} does not exist; create it, or check its name")]
    NoTopic(String),
    #[error("the broker did not answer: {0}")]
    Broker(#[from] KafkaError),
}

/// The topic's partitions, each at `offset`.
pub(super) fn partitions<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic: &str,
    offset: Offset,
    timeout: Duration,
) -> Result<TopicPartitionList, Unanswered> {
    let mut list = TopicPartitionList::new();
    for found in consumer.fetch_metadata(Some(topic), timeout)?.topics() {
        match found.error().map(RDKafkaErrorCode::from) {
            None | Some(RDKafkaErrorCode::UnknownTopicOrPartition) => {}
            Some(code) => return Err(KafkaError::MetadataFetch(code).into()),
        }
        for partition in found.partitions() {
            list.add_partition_offset(topic, partition.id(), offset)?;
        }
    }
    if list.count() == 0 { Err(Unanswered::NoTopic(topic.into())) } else { Ok(list) }
}

/// How many offsets lie between the group's commits and the topic's end. A commit follows a
/// durable write and the end is asked for last, so 0 means that all sent before the call is safe.
/// The commits belong to the topic whose id is `known`.
pub(super) fn lag<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic: &str,
    known: Option<&str>,
    patience: Duration,
) -> Result<u64, Unanswered> {
    let deadline = Instant::now() + patience;
    let left = || deadline.saturating_duration_since(Instant::now());
    let offsets = |list: TopicPartitionList| -> Result<Vec<Option<i64>>, KafkaError> {
        let mut offsets = vec![None; list.count()];
        for element in list.elements() {
            element.error()?;
            if let (Some(slot), Offset::Offset(offset)) =
                (offsets.get_mut(element.partition() as usize), element.offset())
            {
                *slot = Some(offset);
            }
        }
        Ok(offsets)
    };
    let list = partitions(consumer, topic, Offset::Invalid, left())?;
    let edge = |edge: Offset| {
        let mut list = list.clone();
        list.set_all_offsets(edge)?;
        offsets(consumer.offsets_for_times(list, left())?)
    };
    let mut commits = offsets(consumer.committed_offsets(list.clone(), left())?)?;
    let (starts, ends) = (edge(Offset::Beginning)?, edge(Offset::End)?);
    if known
        .is_some_and(|known| topic_id::ask(consumer, topic, left()).is_some_and(|id| id != known))
    {
        commits.fill(None);
    }
    let mut lag = 0;
    for ((commit, start), end) in commits.into_iter().zip(starts).zip(ends) {
        let (Some(start), Some(end)) = (start, end) else {
            return Err(KafkaError::OffsetFetch(RDKafkaErrorCode::OffsetNotAvailable).into());
        };
        // A commit outside the partition has aged out, or was for an earlier topic of this name.
        lag +=
            (end - commit.filter(|commit| (start..=end).contains(commit)).unwrap_or(start)).max(0);
    }
    Ok(lag as u64)
}
