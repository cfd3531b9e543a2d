//! Questions about a topic that need no membership of a group. They block.

use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{Message, Offset, TopicPartitionList};
use sonde_model::ReadingsSpec;

use super::SourceSettings;
use crate::decode::{Decoded, Decoder, Envelope};
use crate::{Error, Result};

const PREVIEW_MESSAGES: usize = 10;
const PREVIEW_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(super) enum Unanswered {
    #[error("the topic {0:?} does not exist; create it, or check its name")]
    NoTopic(String),
    #[error("the broker did not answer: {0}")]
    Broker(#[from] KafkaError),
}

/// The topic's partitions, each at `offset`.
fn partitions<C: ConsumerContext>(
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
pub(super) fn lag<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic: &str,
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
    let commits = offsets(consumer.committed_offsets(list.clone(), left())?)?;
    let (starts, ends) = (edge(Offset::Beginning)?, edge(Offset::End)?);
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

impl SourceSettings {
    /// Decodes a few of the topic's first messages, joining no group and committing nothing.
    /// It blocks, for some seconds at most. A rejection's origin is its offset.
    pub fn preview(&self, spec: Option<&ReadingsSpec>) -> Result<Decoded> {
        self.check()?;
        let failed =
            |why: Unanswered| Error::Invalid(format!("cannot read from {}: {why}", self.brokers));
        let mut config = self.config(0);
        // Assigning partitions takes a group's name, though the group is never joined.
        config.set("group.id", self.property("group.id").unwrap_or("sonde-preview"));
        config.set("enable.auto.commit", "false");
        let consumer: BaseConsumer = config.create().map_err(|error| self.explain(error))?;
        let list = partitions(&consumer, &self.topic, Offset::Beginning, PREVIEW_PATIENCE)
            .map_err(failed)?;
        consumer.assign(&list).map_err(|error| failed(error.into()))?;

        let (mut decoder, mut messages, mut ended) = (Decoder::new(spec), 0, 0);
        let start = Instant::now();
        while messages < PREVIEW_MESSAGES
            && ended < list.count()
            && start.elapsed() < PREVIEW_PATIENCE
        {
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => {
                    let envelope = Envelope {
                        origin: message.offset() as u64,
                        key: message.key().filter(|key| !key.is_empty()),
                        millis: message.timestamp().to_millis(),
                    };
                    decoder.message(message.payload().unwrap_or_default(), &envelope);
                    messages += 1;
                }
                Some(Err(KafkaError::PartitionEOF(_))) => ended += 1,
                Some(Err(error)) => return Err(failed(error.into())),
                None => {}
            }
        }
        Ok(decoder.finish())
    }
}
