//! What has come in through each of a node's doors. It is counted by the call, never by the reading.

use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::Router;
use crate::latency::Latency;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    Grpc,
    Http,
    Mongo,
    Kafka,
}

impl Door {
    pub const ALL: [Self; 4] = [Self::Grpc, Self::Http, Self::Mongo, Self::Kafka];

    pub fn name(self) -> &'static str {
        match self {
            Self::Grpc => "grpc",
            Self::Http => "http",
            Self::Mongo => "mongo",
            Self::Kafka => "kafka",
        }
    }
}

pub(crate) type Doors = [Mutex<Traffic>; Door::ALL.len()];

/// One door's, since the node started.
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

impl Router {
    pub fn traffic(&self, door: Door) -> MutexGuard<'_, Traffic> {
        self.node.doors[door as usize].lock()
    }

    /// `bytes` are as they were sent.
    pub fn begin_write(&self, door: Door, bytes: usize) -> Writing<'_> {
        let traffic = &self.node.doors[door as usize];
        traffic.lock().writes.begin();
        Writing { traffic, began: Instant::now(), bytes, acknowledged: None }
    }
}
