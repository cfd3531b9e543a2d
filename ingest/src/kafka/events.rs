//! A member's dealings with its group: rebalances, errors, and commits of durable writes.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::KafkaError;
use sonde_cluster::Epoch;
use tokio::task::AbortHandle;

use super::commits::{Commit, Commits};
use super::health::{Health, Trouble};
use super::membership::Membership;
use super::polling;
use super::queue::RecordQueue;
use super::topic::Partitions;

/// How long a rebalance or a shutdown waits for the write in flight. The whole group waits with
/// it, and giving the write up costs only a replay, since it cannot overtake a later one.
const WRITE_PATIENCE: Duration = Duration::from_secs(2);

/// Why a session cannot go on.
#[derive(Clone)]
pub(super) enum Failure {
    /// A consumer with this epoch has written from one of its partitions.
    Fenced(Epoch),
    Storage(String),
    DiskFull(String),
    Other(String),
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self::Other(why)
    }
}

/// Dropping it gives the write up.
pub(super) struct InFlight {
    pub task: AbortHandle,
    pub outcome: Receiver<Result<(), Failure>>,
    pub commits: Vec<Commit>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Default)]
pub(super) struct Assignment {
    pub partitions: Partitions,
    /// The group's, when it gave them. `None` if the place in the group was lost at once.
    pub generation: Option<i32>,
}

#[derive(Default)]
pub(super) struct State {
    pub in_flight: Option<InFlight>,
    /// Why a write failed. No later one may start, or its offsets would cover the gap.
    failure: Option<Failure>,
    /// What a rebalance left, until the member has started afresh with it.
    pub reassigned: Option<Assignment>,
}

/// Answers librdkafka's calls, which come on the member's thread while it polls.
pub(super) struct Events {
    pub topic: String,
    pub commits: Commits,
    pub health: Arc<Health>,
    pub queue: OnceLock<Weak<RecordQueue<Self>>>,
    pub state: Mutex<State>,
}

impl Events {
    /// Serves the group's events, and fails if the session cannot go on.
    pub(super) fn serve(&self, consumer: &BaseConsumer<Self>) -> Result<(), Failure> {
        while let Some(event) = polling::next(consumer) {
            match event {
                Ok(_) | Err(KafkaError::PartitionEOF(_)) => {
                    return Err(Failure::Other(
                        "a partition's records took the wrong queue".into(),
                    ));
                }
                Err(error @ KafkaError::MessageConsumptionFatal(_)) => {
                    let fatal = consumer.client().fatal_error();
                    return Err(fatal.map_or_else(|| error.to_string(), |(_, why)| why).into());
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
                    state.failure = Some(Failure::Other("a write was abandoned".into()))
                }
                Ok(Err(failure)) => state.failure = Some(failure),
                Ok(Ok(())) if write.commits.is_empty() => {}
                Ok(Ok(())) => {
                    fail::fail_point!("source-before-commit");
                    self.health.clear(&[Trouble::Source]);
                    if let Err(error) = self.commit(consumer, &write.commits) {
                        tracing::debug!(%error, "offsets not committed; their records will come again");
                    }
                }
            }
        }
        state.in_flight = None;
        state.failure.is_none()
    }

    /// Like `settle`, but gives up a write that takes too long.
    pub(super) fn finish(&self, consumer: &BaseConsumer<Self>) {
        self.settle(consumer, WRITE_PATIENCE);
        self.state.lock().in_flight = None;
    }

    fn commit(&self, consumer: &BaseConsumer<Self>, commits: &[Commit]) -> Result<(), KafkaError> {
        consumer.store_offsets(&self.commits.list(commits)?)?;
        consumer.commit_consumer_state(CommitMode::Async)
    }
}

impl ClientContext for Events {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        polling::note_line();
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
        self.finish(consumer);
        let mut assignment = Assignment::default();
        if let (Rebalance::Assign(list), Some(queue)) =
            (rebalance, self.queue.get().and_then(Weak::upgrade))
        {
            let mut partitions = Partitions::new();
            for element in list.elements() {
                queue.attract(element.topic(), element.partition());
                partitions.entry(element.topic().into()).or_default().push(element.partition());
            }
            self.health.joined(&partitions);
            // librdkafka joins no later generation until this call has returned.
            assignment = Assignment { partitions, generation: Membership::of(consumer).generation };
        } else {
            self.health.revoked();
        }
        self.state.lock().reassigned = Some(assignment);
    }
}
