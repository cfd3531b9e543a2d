//! What the threads of one query share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use sonde_cluster::Router;
use sonde_model::Namespace;

use super::meter::Meter;
use super::threads::Threads;
use crate::Queries;
use crate::error::{Error, ErrorKind, Result, code};
use crate::memory::Budget;

const MAX_TIME_EXPIRED: i32 = 50;

pub struct Context {
    pub(crate) router: Router,
    /// The collection that the query runs on.
    pub(crate) collection: Namespace,
    pub budget: Budget,
    /// Shared with its subqueries.
    pub meter: Arc<Meter>,
    pub(super) threads: Threads,
    /// When the query must end, and how long it was given.
    pub(super) deadline: Option<(Instant, Duration)>,
    /// How long its results wait for their reader. `None` for a subquery, which ends with its query.
    pub(super) patience: Option<Duration>,
    /// Why the query failed, in case its reader was too far behind to be told.
    pub(super) failure: OnceLock<Error>,
    /// The node's flag, those of the queries that this one is part of, and its own.
    stopped: Vec<Arc<AtomicBool>>,
}

impl Context {
    pub fn new(
        queries: &Queries,
        collection: Namespace,
        timeout: Option<Duration>,
        explained: bool,
    ) -> Self {
        Self {
            router: queries.router.clone(),
            collection,
            budget: queries.budget.for_query(),
            meter: Arc::new(Meter::new(explained)),
            threads: queries.threads.clone(),
            deadline: timeout.and_then(|given| Some((Instant::now().checked_add(given)?, given))),
            patience: Some(queries.patience),
            failure: OnceLock::new(),
            stopped: vec![queries.threads.stopping.clone(), Arc::default()],
        }
    }

    /// For a subquery, which shares this query's bounds and counts.
    pub(crate) fn within(&self, collection: Namespace) -> Self {
        Self {
            router: self.router.clone(),
            collection,
            budget: self.budget.clone(),
            meter: self.meter.clone(),
            threads: self.threads.clone(),
            deadline: self.deadline,
            patience: None,
            failure: OnceLock::new(),
            stopped: self.stopped.iter().cloned().chain([Arc::default()]).collect(),
        }
    }

    pub(super) fn stop(&self) {
        self.stopped.last().inspect(|own| own.store(true, Relaxed));
    }

    /// Fails once the query's time is up, or nobody wants its rows.
    pub fn check(&self) -> Result<()> {
        if self.deadline.is_some_and(|(end, _)| Instant::now() >= end) {
            return Err(self.expiry());
        } else if self.stopped.iter().any(|flag| flag.load(Relaxed)) {
            let message = "the query was cancelled";
            return Err(Error::new(ErrorKind::Cancelled, code::INTERRUPTED, message));
        }
        Ok(())
    }

    /// Waits for `work` until the deadline at most.
    pub(super) async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some((end, _)) = self.deadline else { return work.await };
        tokio::time::timeout_at(end.into(), work).await.map_err(|_| self.expiry())?
    }

    fn expiry(&self) -> Error {
        let given = self.deadline.map(|(_, given)| given).unwrap_or_default();
        let message = format!(
            "the query exceeded its time limit of {given:?}; narrow it, or allow it longer"
        );
        Error::new(ErrorKind::Deadline, MAX_TIME_EXPIRED, message)
    }
}
