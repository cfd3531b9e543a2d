//! Questions about a topic that need no membership of a group. They block.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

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

/// The first or last offset of each of `partitions`.
pub(super) fn edges<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    partitions: &TopicPartitionList,
    edge: Offset,
    timeout: Duration,
) -> Result<BTreeMap<i32, i64>, KafkaError> {
    let mut list = partitions.clone();
    list.set_all_offsets(edge)?;
    let list = consumer.offsets_for_times(list, timeout)?;
    let offset = |element: &TopicPartitionListElem<'_>| match (element.error()?, element.offset()) {
        ((), Offset::Offset(offset)) => Ok((element.partition(), offset)),
        _ => Err(KafkaError::OffsetFetch(RDKafkaErrorCode::OffsetNotAvailable)),
    };
    list.elements().iter().map(offset).collect()
}
