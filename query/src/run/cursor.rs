//! A query from its first attempt to its last row.
//!
//! An attempt that loses a shard, was planned from a stale map or must wait for a slot is made
//! again from the start, for as long as that cannot repeat a row.

use std::sync::Arc;

use bson::Document;
use sonde_cluster::{Error as Cluster, Retries};

use super::admission::Slots;
use super::attempt::Attempt;
use super::context::ContextGuard;
use super::result::ResultRow;
use crate::error::{Error, ErrorKind, Result, RetryReason};
use crate::plan::{Plan, Query};
use crate::scan::QueryStats;

/// A query's results. Dropping it cancels the query.
pub struct Cursor {
    context: ContextGuard,
    query: Arc<Query>,
    attempt: Result<Attempt>,
    /// The plan and the counts of the latest attempt that started.
    latest: Option<(Arc<Plan>, Arc<QueryStats>)>,
    /// How many attempts a shard has failed.
    failures: usize,
    retries: Retries,
    has_given_rows: bool,
    slots: Slots,
}

impl Cursor {
    /// Returns once some attempt has reached every shard.
    pub(crate) async fn open(context: ContextGuard, query: Query) -> Result<Self> {
        let mut cursor = Self {
            retries: context.router.retries(),
            context,
            query: Arc::new(query),
            attempt: Err(Error::internal("the query has not started")),
            latest: None,
            failures: 0,
            has_given_rows: false,
            slots: Slots::default(),
        };
        cursor.start_attempt().await;
        Box::pin(cursor.recover()).await.map(|()| cursor)
    }

    /// One or more documents, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Document>>, Error> {
        let batch = self.next_rows().await?;
        batch.map(|batch| batch.into_iter().map(ResultRow::into_document).collect()).transpose()
    }

    /// The same, with each still encoded if the request asked for that.
    pub async fn next_rows(&mut self) -> Result<Option<Vec<ResultRow>>, Error> {
        loop {
            let attempt = match &mut self.attempt {
                Ok(attempt) => attempt,
                Err(error) if self.has_given_rows => return Err(error.clone()),
                Err(_) => {
                    Box::pin(self.recover()).await?;
                    continue;
                }
            };
            let batch = match self.context.admission().filter(|_| !self.has_given_rows) {
                Some(admission) => attempt.first_batch(admission, &mut self.slots).await,
                None => attempt.next_batch().await,
            };
            self.slots.release();
            match batch {
                Ok(batch) => {
                    self.has_given_rows = true;
                    return Ok(batch);
                }
                Err(error) => self.attempt = Err(error),
            }
        }
    }

    /// What the query has read so far, and its plan.
    pub fn describe(&self) -> Option<Document> {
        let mut description = self.measurements()?;
        description.extend(self.latest.as_ref()?.0.describe());
        Some(description)
    }

    fn measurements(&self) -> Option<Document> {
        let mut measurements = self.latest.as_ref()?.1.describe();
        measurements.insert("bytesSpilled", self.context.budget.spilled() as i64);
        Some(measurements)
    }

    async fn start_attempt(&mut self) {
        self.attempt = Attempt::start(&self.context, &self.query, self.failures).await;
        self.has_given_rows = false;
        match &self.attempt {
            Ok(attempt) => {
                self.latest = Some((attempt.plan.clone(), attempt.context.stats.clone()))
            }
            Err(_) => self.slots.release(),
        }
    }

    /// After a failure, goes back to the first row if another attempt can help. The caller must
    /// have done nothing with its rows yet.
    pub(crate) async fn recover(&mut self) -> Result<()> {
        while let Err(error) = &self.attempt {
            let error = error.clone();
            if let Err(last) = self.wait_to_retry(&error).await {
                self.attempt = Err(last.clone());
                return Err(last);
            }
            self.start_attempt().await;
            let was_busy = matches!(error.retry, Some(RetryReason::Busy(_)));
            if !was_busy && self.attempt.as_ref().is_err_and(|it| it.kind() == ErrorKind::Deadline)
            {
                // What kept the query waiting says more than its time limit does.
                self.attempt = Err(error.without_retry());
            }
        }
        Ok(())
    }

    /// Waits for a slot, or backs off. Fails with the query's final error if it should give up.
    async fn wait_to_retry(&mut self, error: &Error) -> Result<()> {
        let give_up = || error.clone().without_retry();
        let cause = match error.retry.ok_or_else(give_up)? {
            RetryReason::Busy(resource) => {
                let admission = self.context.admission().ok_or_else(give_up)?;
                let wait = self.slots.wait_for(admission, resource);
                return self.context.lifetime.in_time(wait).await;
            }
            RetryReason::StaleCatalog => Cluster::Stale(error.to_string()),
            _ => Cluster::Unavailable(error.to_string()),
        };
        self.failures += 1;
        self.retries.after(cause).await.map_err(|_| give_up())
    }

    /// Runs the query again, and gives its first batch.
    pub(crate) async fn rewind(&mut self) -> Result<Option<Vec<Document>>> {
        (self.failures, self.retries) = (0, self.context.router.retries());
        self.start_attempt().await;
        self.next_batch().await
    }

    pub(crate) fn context(&self) -> &ContextGuard {
        &self.context
    }

    /// Runs to the end, and describes the plan and then what it read and sent.
    pub async fn explain(mut self) -> Result<Document, Error> {
        let mut returned = 0;
        loop {
            match self.next_rows().await {
                Ok(Some(batch)) => returned += batch.len() as i64,
                Ok(None) => break,
                Err(_) => returned = self.recover().await.map(|()| 0)?,
            }
        }
        let attempt = self.attempt.as_mut().map_err(|error| error.clone())?;
        attempt.workers.join().await?;
        let mut description = attempt.plan.describe();
        description.extend(self.measurements().unwrap_or_default());
        description.insert("rowsReturned", returned);
        Ok(description)
    }
}
