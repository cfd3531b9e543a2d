//! Counts a node's requests by protocol. It counts once for each request, never for each reading.

use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::latency::Latency;
use crate::clock::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Http,
    Mongo,
    Postgres,
    Kafka,
    Mqtt,
}

impl Protocol {
    pub const ALL: [Self; 6] =
        [Self::Grpc, Self::Http, Self::Mongo, Self::Postgres, Self::Kafka, Self::Mqtt];

    pub fn name(self) -> &'static str {
        match self {
            Self::Grpc => "grpc",
            Self::Http => "http",
            Self::Mongo => "mongo",
            Self::Postgres => "postgres",
            Self::Kafka => "kafka",
            Self::Mqtt => "mqtt",
        }
    }
}

#[derive(Default)]
pub struct TrafficMeter([Mutex<Traffic>; Protocol::ALL.len()]);

/// One protocol's, since the node started.
#[derive(Clone, Default)]
pub struct Traffic {
    pub writes: Calls,
    /// These three are of the writes that were acknowledged.
    pub stored: u64,
    pub rejected: u64,
    pub bytes: u64,
    pub queries: Calls,
    pub slow_queries: u64,
}

#[derive(Clone, Default)]
pub struct Calls {
    pub running: u64,
    pub errors: u64,
    pub latency: Latency,
}

impl Calls {
    pub fn begin(&mut self) {
        self.running += 1;
    }

    pub fn end(&mut self, took: Duration, has_failed: bool) {
        self.running -= 1;
        self.errors += u64::from(has_failed);
        self.latency.record(took, Instant::now());
    }
}

/// A write under way. One that is dropped unacknowledged counts as an error.
pub struct Writing<'a> {
    traffic: &'a Mutex<Traffic>,
    began: Instant,
    bytes: usize,
    /// The rows stored, and those rejected.
    acknowledged: Option<(usize, usize)>,
}

impl Writing<'_> {
    pub fn acknowledge(mut self, stored: usize, rejected: usize) {
        self.acknowledged = Some((stored, rejected));
    }
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        let mut traffic = self.traffic.lock();
        traffic.writes.end(self.began.elapsed(), self.acknowledged.is_none());
        if let Some((stored, rejected)) = self.acknowledged {
            traffic.stored += stored as u64;
            traffic.rejected += rejected as u64;
            traffic.bytes += self.bytes as u64;
        }
    }
}

impl TrafficMeter {
    pub fn of(&self, protocol: Protocol) -> MutexGuard<'_, Traffic> {
        self.0[protocol as usize].lock()
    }

    /// `bytes` are as they were sent.
    pub fn begin_write(&self, protocol: Protocol, bytes: usize) -> Writing<'_> {
        let traffic = &self.0[protocol as usize];
        traffic.lock().writes.begin();
        Writing { traffic, began: Instant::now(), bytes, acknowledged: None }
    }
}
