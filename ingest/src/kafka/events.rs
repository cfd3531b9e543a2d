//! A member's dealings with its group: rebalances, errors, and commits of durable writes.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;
use rdkafka::{ClientContext, Offset, TopicPartitionList};

use super::health::{Health, Trouble};
use super::queue::RecordQueue;

pub(super) struct InFlight {
    pub outcome: Receiver<Result<(), String>>,
    pub offsets: Vec<(i32, i64)>,
}

#[derive(Default)]
pub(super) struct State {
    pub in_flight: Option<InFlight>,
    /// Why a write failed. No later one may start, or its offsets would cover the gap.
    failure: Option<String>,
    /// The partitions that a rebalance left, until the member has started afresh with them.
    pub reassigned: Option<Vec<i32>>,
}

/// Answers librdkafka's calls, which come on the member's thread while it polls.
pub(super) struct Events {
    pub topic: String,
    pub health: Arc<Health>,
    pub queue: OnceLock<Weak<RecordQueue<Self>>>,
    pub state: Mutex<State>,
}

impl Events {
    /// Serves the group's events, and fails if the session cannot go on.
    pub(super) fn serve(&self, consumer: &BaseConsumer<Self>) -> Result<(), String> {
        while let Some(event) = consumer.poll(Duration::ZERO) {
            match event {
                Ok(_) | Err(KafkaError::PartitionEOF(_)) => {
                    return Err("a partition's records took the wrong queue".into());
                }
                Err(error @ KafkaError::MessageConsumptionFatal(_)) => {
                    let fatal = consumer.client().fatal_error();
                    return Err(fatal.map_or_else(|| error.to_string(), |(_, why)| why));
                }
                // It has been reported to `error`.
                Err(_) => {}
            }
        }
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Waits for the write in flight, and commits its offsets. Returns whether another may start.
    pub(super) fn settle(&self, consumer: &BaseConsumer<Self>, patience: Duration) -> bool {
        let state = &mut *self.state.lock();
        if let Some(write) = &state.in_flight {
            match write.outcome.recv_timeout(patience) {
                Err(RecvTimeoutError::Timeout) => return false,
                Err(RecvTimeoutError::Disconnected) => {
                    state.failure = Some("a write was abandoned".into())
                }
                Ok(Err(why)) => state.failure = Some(why),
                Ok(Ok(())) if write.offsets.is_empty() => {}
                Ok(Ok(())) => {
                    fail::fail_point!("source-before-commit");
                    self.health.clear(&[Trouble::Source]);
                    if let Err(error) = self.commit(consumer, &write.offsets) {
                        tracing::debug!(%error, "offsets not committed; their records will come again");
                    }
                }
            }
        }
        state.in_flight = None;
        state.failure.is_none()
    }

    fn commit(
        &self,
        consumer: &BaseConsumer<Self>,
        offsets: &[(i32, i64)],
    ) -> Result<(), KafkaError> {
        let mut list = TopicPartitionList::new();
        for &(partition, offset) in offsets {
            list.add_partition_offset(&self.topic, partition, Offset::Offset(offset))?;
        }
        consumer.store_offsets(&list)?;
        consumer.commit_consumer_state(CommitMode::Async)
    }
}

impl ClientContext for Events {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        // A failed connection is also an error, which `Health` logs once instead of every time.
        if level as i32 <= RDKafkaLogLevel::Warning as i32 && facility != "FAIL" {
            tracing::warn!(topic = self.topic, facility, "{message}");
        } else {
            tracing::debug!(topic = self.topic, facility, "{message}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.health.report_kafka(&error, reason);
    }
}

impl ConsumerContext for Events {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        // The next owner must not overtake a write of this one's, or a correction would be undone.
        self.settle(consumer, Duration::MAX);
        let mut partitions = Vec::new();
        if let (Rebalance::Assign(list), Some(queue)) =
            (rebalance, self.queue.get().and_then(Weak::upgrade))
        {
            partitions.extend(list.elements().iter().map(|element| element.partition()));
            partitions.iter().for_each(|&partition| queue.attract(&self.topic, partition));
            self.health.joined();
        }
        self.state.lock().reassigned = Some(partitions);
    }
}
