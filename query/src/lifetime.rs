//! When a query must end: at its time limit, or once nobody wants its rows.

use sonde_cluster::clock::Instant;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result, code};

const MAX_TIME_EXPIRED: i32 = 50;

#[derive(Clone, Copy, Debug)]
pub struct TimeLimit {
    pub end: Instant,
    /// The whole of the limit, for the error message.
    pub given: Duration,
}

impl TimeLimit {
    pub fn from_now(left: Duration, given: Duration) -> Option<Self> {
        Some(Self { end: Instant::now().checked_add(left)?, given })
    }

    /// `awaited` names what had not answered.
    fn exceeded(self, awaited: Option<String>) -> Error {
        let advice = match awaited {
            Some(what) => {
                format!(" while it waited for {what}; allow it longer, or see `sonde status`")
            }
            None => "; narrow it, or allow it longer".into(),
        };
        let message = format!("the query exceeded its time limit of {:?}{advice}", self.given);
        Error::new(ErrorKind::Deadline, MAX_TIME_EXPIRED, message)
    }
}

/// A cancellation token with a time limit. Work that may take long calls [`Self::check`] now and
/// then.
#[derive(Debug)]
pub struct Lifetime {
    pub limit: Option<TimeLimit>,
    /// The node's flag, those of the queries that this one is part of, and its own.
    stopped: Vec<Arc<AtomicBool>>,
}

impl Lifetime {
    pub fn new(limit: Option<TimeLimit>, node_is_stopping: Arc<AtomicBool>) -> Self {
        Self { limit, stopped: vec![node_is_stopping, Arc::default()] }
    }

    /// A lifetime that ends with this one, or sooner.
    pub fn child(&self) -> Self {
        let stopped = self.stopped.iter().cloned().chain([Arc::default()]).collect();
        Self { limit: self.limit, stopped }
    }

    pub fn stop(&self) {
        self.stopped.last().inspect(|own| own.store(true, Relaxed));
    }

    pub fn check(&self) -> Result<()> {
        if let Some(limit) = self.limit.filter(|limit| Instant::now() >= limit.end) {
            return Err(limit.exceeded(None));
        } else if self.stopped.iter().any(|flag| flag.load(Relaxed)) {
            let message = "the query was cancelled";
            return Err(Error::new(ErrorKind::Cancelled, code::INTERRUPTED, message));
        }
        Ok(())
    }

    /// Waits for another node until the time limit at most, and names what had not answered.
    pub async fn awaiting<T>(
        &self,
        what: impl FnOnce() -> String,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let Some(limit) = self.limit else { return work.await };
        match tokio::time::timeout_at(limit.end, work).await {
            Ok(outcome) if outcome.is_ok() || Instant::now() < limit.end => outcome,
            _ => Err(limit.exceeded(Some(what()))),
        }
    }

    /// Waits for `work` until the time limit at most.
    pub async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(limit) = self.limit else { return work.await };
        tokio::time::timeout_at(limit.end, work).await.map_err(|_| limit.exceeded(None))?
    }
}
