//! Questions about topics that need no membership of a group. They block.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientContext, Offset, TopicPartitionList};

/// Their numbers, by topic.
pub(super) type Partitions = BTreeMap<String, Vec<i32>>;
/// By topic and partition.
pub(super) type Offsets = BTreeMap<(String, i32), i64>;

/// For a client whose failures are reported by the calls that they fail.
#[derive(Default)]
pub(super) struct Quiet {
    /// The last about one broker. It tells a wrong password from a wrong port, as no call does.
    complaint: Mutex<Option<String>>,
}

impl Quiet {
    /// Call it when the broker has answered. Until then a complaint stays, as it is not repeated.
    pub(super) fn forget_complaint(&self) {
        *self.complaint.lock() = None;
    }
}

impl ClientContext for Quiet {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        super::polling::note_line();
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("{reason}");
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *self.complaint.lock() = Some(reason.into());
        }
    }
}

impl ConsumerContext for Quiet {}

#[derive(Debug, thiserror::Error)]
pub(super) enum Unanswered {
    #[error("the topic {0:?} does not exist; create it, or check its name")]
    NoTopic(String),
    #[error("no topic matches {0}; create one, or check the pattern")]
    NoMatch(String),
    #[error("the broker did not answer: {0}")]
    Broker(#[from] KafkaError),
}

impl Unanswered {
    /// With what the client that asked knows of the cause.
    pub(super) fn explain(self, client: &BaseConsumer<Quiet>) -> String {
        if !matches!(self, Self::Broker(_)) {
            return self.to_string();
        }
        // Complaints are heard while polling.
        while super::polling::next(client).is_some() {}
        match client.context().complaint.lock().clone() {
            Some(complaint) => format!("cannot reach the broker: {complaint}"),
            None => self.to_string(),
        }
    }
}

pub(super) fn list(
    partitions: &Partitions,
    offset: Offset,
) -> Result<TopicPartitionList, KafkaError> {
    let mut list = TopicPartitionList::new();
    for (topic, numbers) in partitions {
        for &number in numbers {
            list.add_partition(topic, number).set_offset(offset)?;
        }
    }
    Ok(list)
}

/// Each partition's `Beginning`, its `End`, or its first offset from a time that is given as an
/// `Offset`. For a time, a partition that has nothing so late is left out.
pub(super) fn offsets(
    client: &BaseConsumer<Quiet>,
    partitions: &Partitions,
    what: Offset,
    timeout: Duration,
) -> Result<Offsets, KafkaError> {
    let mut offsets = Offsets::new();
    for element in client.offsets_for_times(list(partitions, what)?, timeout)?.elements() {
        element.error()?;
        match (element.offset(), what) {
            (Offset::Offset(offset), _) => {
                offsets.insert((element.topic().into(), element.partition()), offset);
            }
            (Offset::End, Offset::Offset(_)) => {}
            _ => return Err(KafkaError::OffsetFetch(RDKafkaErrorCode::OffsetNotAvailable)),
        }
    }
    Ok(offsets)
}
