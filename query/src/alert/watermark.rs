//! The time up to which a collection's sources have been read. A device is not silent while its
//! readings may be waiting in a broker.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use sonde_cluster::clock;
use sonde_model::Namespace;

use super::Environment;

const POLL_INTERVAL: Duration = Duration::from_millis(750);
const UNKNOWN: i64 = i64::MIN;

pub struct PartitionLag {
    /// Unique among the collection's sources.
    pub name: String,
    /// The first offset that is not yet stored, and how many follow from there.
    pub next: i64,
    pub messages: u64,
}

pub(super) struct Watermark(AtomicI64);

impl Watermark {
    pub fn new() -> Self {
        Self(UNKNOWN.into())
    }

    /// Every message that a broker had at this time, in milliseconds, is stored.
    pub fn get(&self) -> Option<i64> {
        Some(self.0.load(Relaxed)).filter(|&it| it != UNKNOWN)
    }

    /// Notes where the partitions end, waits until the sources are there, and repeats. A busy source
    /// always has some lag, so waiting for none would never end.
    pub async fn follow(&self, environment: &dyn Environment, collection: &Namespace) {
        let mut goal: Option<(i64, Vec<PartitionLag>)> = None;
        loop {
            let now = clock::now().timestamp_millis();
            if let Some(mut lags) = environment.lags(collection).await {
                lags.retain(|it| it.messages > 0);
                let is_behind = |then: &PartitionLag| {
                    lags.iter().any(|it| {
                        it.name == then.name
                            && it.next < then.next.saturating_add_unsigned(then.messages)
                    })
                };
                let reached = goal.take_if(|(_, then)| !then.iter().any(is_behind)).map(|it| it.0);
                if let Some(time) = if lags.is_empty() { Some(now) } else { reached } {
                    self.0.store(time, Relaxed);
                }
                goal = goal.or((!lags.is_empty()).then_some((now, lags)));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
