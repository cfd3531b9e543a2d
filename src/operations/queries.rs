//! Clients' queries, timed for the metrics and the slow-query log.
//!
//! As in MongoDB, a query's time is what its caller spends waiting for it. A caller that is slow
//! to take its rows does not make the query slow.

use std::time::Duration;

use bson::{Bson, Document};
use sonde_cluster::clock::Instant;
use sonde_cluster::{Protocol, Router};
use sonde_query::{Request, ResultRow};

use super::Context;
use crate::error::Result;

type QueryResult<T> = std::result::Result<T, sonde_query::Error>;

/// The limit on each JSON field in the log. A pipeline may be a thousand times as long.
const MAX_LOGGED_BYTES: usize = 16 << 10;

/// A query's results. Dropping it cancels the query.
pub struct Cursor {
    rows: sonde_query::Cursor,
    timer: QueryTimer,
}

impl Cursor {
    /// One or more documents, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Document>>> {
        self.timer.take(self.rows.next_batch()).await
    }

    /// The next batch, with each document still encoded if the request asked for that.
    pub async fn next_rows(&mut self) -> Result<Option<Vec<ResultRow>>> {
        self.timer.take(self.rows.next_rows()).await
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        if self.timer.is_slow() {
            self.timer.plan = self.rows.describe();
        }
    }
}

pub async fn aggregate(cx: &Context, request: Request) -> Result<Cursor> {
    cx.rights.allow_query(&request)?;
    let mut timer = QueryTimer::begin(cx, &request);
    let rows = timer.wait(Box::pin(cx.queries.aggregate(request))).await?;
    Ok(Cursor { rows, timer })
}

pub async fn explain(cx: &Context, request: Request) -> Result<Document> {
    cx.rights.allow_query(&request)?;
    let mut timer = QueryTimer::begin(cx, &request);
    let plan = timer.wait(Box::pin(cx.queries.explain(request))).await?;
    timer.plan = timer.is_slow().then(|| plan.clone());
    Ok(plan)
}

/// All the rows of one of the node's own queries, which is neither checked nor timed.
pub(super) async fn all(cx: &Context, request: Request) -> Result<Vec<Document>> {
    let mut cursor = cx.queries.aggregate(request).await?;
    let mut rows = Vec::new();
    while let Some(batch) = cursor.next_batch().await? {
        rows.extend(batch);
    }
    Ok(rows)
}

/// Times a query, and records it when dropped, however the query ends.
struct QueryTimer {
    router: Router,
    protocol: Protocol,
    /// The threshold and the request, if slow queries are logged.
    watched: Option<(Duration, Request)>,
    waited: Duration,
    waiting_since: Option<Instant>,
    returned: u64,
    failure: Option<String>,
    plan: Option<Document>,
}

impl QueryTimer {
    fn begin(cx: &Context, request: &Request) -> Self {
        let router = cx.router.clone();
        let protocol = cx.protocol;
        router.host().traffic.of(protocol).queries.begin();
        Self {
            router,
            protocol,
            watched: cx.slow_query.map(|threshold| (threshold, request.clone())),
            waited: Duration::ZERO,
            waiting_since: None,
            returned: 0,
            failure: None,
            plan: None,
        }
    }

    async fn wait<T>(&mut self, step: impl Future<Output = QueryResult<T>>) -> Result<T> {
        self.waiting_since.get_or_insert_with(Instant::now);
        let outcome = step.await;
        (self.waited, self.waiting_since) = (self.took(), None);
        Ok(outcome.inspect_err(|error| self.failure = Some(error.to_string()))?)
    }

    async fn take<T>(
        &mut self,
        batch: impl Future<Output = QueryResult<Option<Vec<T>>>>,
    ) -> Result<Option<Vec<T>>> {
        let batch = self.wait(batch).await?;
        self.returned += batch.as_ref().map_or(0, Vec::len) as u64;
        Ok(batch)
    }

    fn took(&self) -> Duration {
        self.waited + self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn is_slow(&self) -> bool {
        self.watched.as_ref().is_some_and(|(threshold, _)| self.took() >= *threshold)
    }
}

impl Drop for QueryTimer {
    fn drop(&mut self) {
        let took = self.took();
        let is_slow = self.is_slow();
        let abandoned = self.waiting_since.map(|_| "its caller stopped waiting");
        let error = self.failure.as_deref().or(abandoned);
        {
            let mut traffic = self.router.host().traffic.of(self.protocol);
            traffic.queries.end(took, error.is_some());
            traffic.slow_queries += u64::from(is_slow);
        }
        let Some((_, request)) = self.watched.take().filter(|_| is_slow) else { return };
        let variables = Some(request.variables).filter(|variables| !variables.is_empty());
        let (pipeline, variables) = (json(request.pipeline), variables.map(json));
        let plan = self.plan.take().map(json);
        tracing::warn!(
            target: "slow_query",
            millis = took.as_millis() as u64,
            door = self.protocol.name(),
            collection = request.collection.as_str(),
            returned = self.returned,
            error,
            pipeline = %pipeline,
            variables = variables.map(tracing::field::display),
            plan = plan.map(tracing::field::display),
            "slow query"
        );
    }
}

fn json(value: impl Into<Bson>) -> String {
    let mut text = value.into().into_relaxed_extjson().to_string();
    if text.len() > MAX_LOGGED_BYTES {
        text.truncate(text.floor_char_boundary(MAX_LOGGED_BYTES));
        text.push('…');
    }
    text
}
