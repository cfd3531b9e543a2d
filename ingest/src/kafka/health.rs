//! What is keeping a source from its work.

use parking_lot::Mutex;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use super::stalls::Stall;
use super::topic::Partitions;

/// Each kind of trouble has its own sign of being over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Trouble {
    /// Storage or the consumer failed. Over when a write is durable, or others have the partitions.
    Source,
    /// Over when a broker answers.
    Broker,
    /// The topic or the group cannot be read. Over when records or partitions arrive.
    Topic,
    /// A schema cannot be fetched. Over when it is, or others have the partitions.
    Registry,
}

pub(super) struct Health {
    source: String,
    /// `None` until it has joined its group.
    partitions: Mutex<Option<Partitions>>,
    /// By kind of trouble.
    troubles: Mutex<[Option<String>; 4]>,
    stalls: Mutex<Vec<Stall>>,
}

impl Health {
    pub(super) fn new(source: &str) -> Self {
        Self {
            source: source.into(),
            partitions: Mutex::default(),
            troubles: Mutex::default(),
            stalls: Mutex::default(),
        }
    }

    pub(super) fn report(&self, trouble: Trouble, why: String) {
        if self.troubles.lock()[trouble as usize].replace(why.clone()).is_none() {
            tracing::warn!(source = self.source, "the source is waiting: {why}");
        }
    }

    pub(super) fn report_kafka(&self, error: &KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            // This follows each broker's own error, which says more.
            Some(Code::AllBrokersDown)
                if self.troubles.lock()[Trouble::Broker as usize].is_some() => {}
            Some(
                Code::AllBrokersDown
                | Code::BrokerTransportFailure
                | Code::Resolve
                | Code::Authentication
                | Code::SSL
                | Code::OperationTimedOut,
            ) => self.report(Trouble::Broker, format!("cannot reach the broker: {reason}")),
            _ => self.report(Trouble::Topic, reason.into()),
        }
    }

    pub(super) fn clear(&self, over: &[Trouble]) {
        let mut troubles = self.troubles.lock();
        let cleared = over.iter().filter_map(|&trouble| troubles[trouble as usize].take()).count();
        if cleared > 0 && troubles.iter().all(Option::is_none) {
            tracing::info!(source = self.source, "the source has resumed");
        }
    }

    pub(super) fn joined(&self, partitions: &Partitions) {
        *self.partitions.lock() = Some(partitions.clone());
        self.clear(&[Trouble::Broker, Trouble::Topic, Trouble::Registry]);
        if partitions.is_empty() {
            self.clear(&[Trouble::Source]);
        }
    }

    pub(super) fn revoked(&self) {
        self.partitions.lock().iter_mut().for_each(Partitions::clear);
    }

    /// It is out of its group, and waits for nothing.
    pub(super) fn paused(&self) {
        *self.partitions.lock() = None;
        *self.troubles.lock() = Default::default();
    }

    pub(super) fn partitions(&self) -> Option<Partitions> {
        self.partitions.lock().clone()
    }

    pub(super) fn set_stalls(&self, stalls: Vec<Stall>) {
        *self.stalls.lock() = stalls;
    }

    /// The partitions that wait at a corrupt batch, or for room for dead letters.
    pub(super) fn stalls(&self) -> Vec<Stall> {
        self.stalls.lock().clone()
    }

    pub(super) fn trouble(&self) -> Option<String> {
        self.troubles.lock().iter().flatten().next().cloned()
    }
}
