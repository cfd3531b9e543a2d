//! Sonde's layer over librdkafka. It knows nothing of sources or shards, and has all the `unsafe`.
//!
//! A [`RecordQueue`] reads a consumer's records in batches. A [`MetadataClient`] asks the broker
//! about topics and offsets without joining a group: for the pattern `^site`, it may find the
//! partitions `site1/0` and `site2/0`, and then where each of them ends.

mod headers;
pub mod native;
mod oidc;
pub mod polling;
mod queue;
mod subscription;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::topic_partition_list::TopicPartitionListElem;
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};
use sonde_cluster::clock::Instant;

pub use self::oidc::{Oidc, TokenRefresh};
pub use self::queue::{CorruptBatch, Fetched, Record, RecordQueue};
pub use self::subscription::Subscription;
pub use crate::source::member::{BROKER_TIMEOUT, POLL_INTERVAL};
pub use crate::source::progress::{Partitions, TopicPartition};

impl TopicPartition {
    pub fn of(element: &TopicPartitionListElem<'_>) -> Self {
        Self::new(element.topic(), element.partition())
    }
}

pub type Offsets = BTreeMap<TopicPartition, i64>;

pub fn topics(partitions: &Partitions) -> BTreeSet<&str> {
    partitions.iter().map(|it| it.topic.as_str()).collect()
}

/// librdkafka's list of these partitions, each at the same offset.
pub fn list<'a>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
    offset: Offset,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for TopicPartition { topic, partition } in partitions {
        list.add_partition(topic, *partition).set_offset(offset)?;
    }
    Ok(list)
}

#[derive(Debug, thiserror::Error)]
pub enum MetadataError {
    #[error("the topic {0:?} does not exist; create it, or check its name")]
    NoTopic(String),
    #[error("no topic matches {0}; create one, or check the pattern")]
    NoMatch(String),
    #[error("the broker did not answer: {0}")]
    Broker(#[from] KafkaError),
}

/// A client that never joins a group or commits. Its calls block.
pub struct MetadataClient {
    pub consumer: BaseConsumer<LastError>,
    subscription: Subscription,
    tokens: TokenRefresh,
}

impl MetadataClient {
    pub fn new(
        config: &ClientConfig,
        subscription: Subscription,
        oidc: Option<Oidc>,
    ) -> KafkaResult<Self> {
        let consumer = config.create_with_context(LastError::default())?;
        let client = Self { consumer, subscription, tokens: TokenRefresh::new(oidc) };
        client.tokens.serve(&client.consumer);
        Ok(client)
    }

    /// Serves librdkafka's logs and errors, which would otherwise pile up.
    pub fn drain_events(&self) {
        self.tokens.serve(&self.consumer);
        while polling::next(&self.consumer).is_some() {}
    }

    /// Words a failed call, with the connection's own error if there is one.
    pub fn explain(&self, error: impl Into<MetadataError>) -> String {
        self.drain_events();
        match (error.into(), &*self.consumer.context().0.lock()) {
            (MetadataError::Broker(_), _) if let Some(cause) = self.tokens.failure() => cause,
            (MetadataError::Broker(_), Some(cause)) => format!("cannot reach the broker: {cause}"),
            (error, _) => error.to_string(),
        }
    }

    /// The partitions of the subscribed topics. Fails if there are none.
    pub fn partitions(&self, timeout: Duration) -> Result<Partitions, MetadataError> {
        let (name, missing) = match &self.subscription {
            Subscription::Topic(name) => (Some(&**name), MetadataError::NoTopic(name.clone())),
            Subscription::Pattern(pattern) => (None, MetadataError::NoMatch(pattern.to_string())),
        };
        self.drain_events();
        let metadata = self.consumer.fetch_metadata(name, timeout)?;
        *self.consumer.context().0.lock() = None;
        let mut partitions = Partitions::new();
        for topic in metadata.topics().iter().filter(|it| self.subscription.matches(it.name())) {
            match topic.error().map(Code::from) {
                None | Some(Code::UnknownTopicOrPartition) => {}
                Some(code) => return Err(KafkaError::MetadataFetch(code).into()),
            }
            let numbers = topic.partitions().iter().map(|partition| partition.id());
            partitions.extend(numbers.map(|number| TopicPartition::new(topic.name(), number)));
        }
        if partitions.is_empty() { Err(missing) } else { Ok(partitions) }
    }

    /// Each partition's `Beginning`, its `End`, or its first offset from a time that is given as an
    /// `Offset`. For a time, a partition that has nothing so late is left out.
    pub fn offsets(&self, of: &Partitions, at: Offset, timeout: Duration) -> KafkaResult<Offsets> {
        let mut offsets = Offsets::new();
        for element in self.consumer.offsets_for_times(list(of, at)?, timeout)?.elements() {
            element.error()?;
            match (element.offset(), at) {
                (Offset::Offset(offset), _) => offsets.insert(TopicPartition::of(&element), offset),
                (Offset::End, Offset::Offset(_)) => continue,
                _ => return Err(KafkaError::OffsetFetch(Code::OffsetNotAvailable)),
            };
        }
        Ok(offsets)
    }

    /// Fetches from these offsets until `visit` breaks. Returns `None` if the time runs out first.
    /// It is for a client with no group.
    pub fn read<T>(
        &self,
        from: &TopicPartitionList,
        timeout: Duration,
        mut visit: impl FnMut(Fetched<'_>) -> ControlFlow<T>,
    ) -> KafkaResult<Option<T>> {
        let began = Instant::now();
        let mut queue = RecordQueue::new(&self.consumer)?;
        queue.start(from)?;
        let mut outcome = None;
        while outcome.is_none() && began.elapsed() < timeout {
            queue.poll(|fetched| {
                outcome = visit(fetched).break_value();
                outcome.is_none()
            });
        }
        Ok(outcome)
    }
}

/// Keeps the last error of a connection. It tells a wrong password from a wrong port, which a
/// failed call does not. librdkafka does not repeat it, so it stays until the broker answers.
#[derive(Default)]
pub struct LastError(Mutex<Option<String>>);

impl ClientContext for LastError {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        polling::note_log_line();
        tracing::debug!(facility, "{message}");
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!("{reason}");
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            *self.0.lock() = Some(reason.into());
        }
    }
}

impl ConsumerContext for LastError {}
