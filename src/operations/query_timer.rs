//! Times clients' queries, for the metrics and the slow-query log.
//!
//! As in MongoDB, a query's time is what its caller spends waiting for it. A caller that is slow
//! to take its rows does not make the query slow.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document};
use sonde_cluster::clock::Instant;
use sonde_cluster::{Protocol, Router};
use sonde_query::Request;

use super::Context;

/// The limit on each JSON field in the log. A pipeline may be a thousand times as long.
const MAX_LOGGED_BYTES: usize = 16 << 10;

/// What the log shows of a slow query.
pub(super) enum Subject {
    Pipeline(Box<Request>),
    Sql { database: String, text: Arc<str> },
}

/// Times a query, and records it when dropped, however the query ends.
pub(super) struct QueryTimer {
    router: Router,
    protocol: Protocol,
    /// The threshold and the query, if slow queries are logged.
    watched: Option<(Duration, Subject)>,
    waited: Duration,
    waiting_since: Option<Instant>,
    pub returned: u64,
    failure: Option<String>,
    pub plan: Option<Document>,
}

impl QueryTimer {
    pub fn begin(cx: &Context, subject: impl FnOnce() -> Subject) -> Self {
        let router = cx.router.clone();
        let protocol = cx.protocol;
        router.host().traffic.of(protocol).queries.begin();
        Self {
            router,
            protocol,
            watched: cx.slow_query.map(|threshold| (threshold, subject())),
            waited: Duration::ZERO,
            waiting_since: None,
            returned: 0,
            failure: None,
            plan: None,
        }
    }

    pub async fn wait<T, E: Display>(
        &mut self,
        step: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        self.waiting_since.get_or_insert_with(Instant::now);
        let outcome = step.await;
        (self.waited, self.waiting_since) = (self.took(), None);
        outcome.inspect_err(|error| self.failure = Some(error.to_string()))
    }

    pub async fn take<T, E: Display>(
        &mut self,
        batch: impl Future<Output = Result<Option<Vec<T>>, E>>,
    ) -> Result<Option<Vec<T>>, E> {
        let batch = self.wait(batch).await?;
        self.returned += batch.as_ref().map_or(0, Vec::len) as u64;
        Ok(batch)
    }

    pub fn took(&self) -> Duration {
        self.waited + self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn is_slow(&self) -> bool {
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
        let (millis, door, returned) =
            (took.as_millis() as u64, self.protocol.name(), self.returned);
        let request = match self.watched.take().filter(|_| is_slow) {
            Some((_, Subject::Pipeline(request))) => *request,
            Some((_, Subject::Sql { database, text })) => {
                let sql = json(&*text);
                return tracing::warn!(target: "slow_query", millis, door, database, returned, error, sql = %sql, "slow query");
            }
            None => return,
        };
        let variables = Some(request.variables).filter(|variables| !variables.is_empty());
        let (pipeline, variables) = (json(request.pipeline), variables.map(json));
        let plan = self.plan.take().map(json);
        tracing::warn!(
            target: "slow_query",
            millis,
            door,
            collection = request.collection.as_str(),
            returned,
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
