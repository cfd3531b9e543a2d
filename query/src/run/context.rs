//! What the threads of one query share.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sonde_cluster::clock::Instant;
use sonde_cluster::{Catalog, ReadFrom, Router};
use sonde_model::Namespace;

use super::admission::Admission;
use super::threads::Threads;
use crate::Queries;
use crate::error::{Error, Result};
use crate::lifetime::{Lifetime, TimeLimit};
use crate::memory::Budget;
use crate::plan::{OnExpired, Query};
use crate::scan::QueryStats;

/// How long results wait for their reader while other queries are starved of what their query
/// holds.
const STARVED_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// What takes a query's rows.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ResultDestination {
    #[default]
    Client,
    /// The query's own `$merge` or `$out`, which must not be cut off halfway.
    Output,
    /// The merger on another node, of a query that this is a shard part of.
    Merger,
    /// A stage of an outer query, such as `$lookup`, which runs on a query thread.
    Stage,
    /// An outer edit or `$merge`, which reads what it is about to change.
    Writer,
}

/// What a caller chooses about how its query runs.
#[derive(Clone, Copy, Default)]
pub struct QueryOptions {
    pub consumer: ResultDestination,
    pub limit: Option<TimeLimit>,
    /// Until when the query waits for shards.
    pub deadline: Option<Instant>,
    pub read_from: ReadFrom,
    pub is_explained: bool,
    /// The results leave as BSON.
    pub encodes: bool,
}

#[derive(Clone)]
pub struct Context {
    /// It retries until the deadline or the time limit, whichever is first.
    pub(crate) router: Router,
    /// The collection that the query runs on.
    pub(crate) collection: Namespace,
    pub budget: Budget,
    pub lifetime: Arc<Lifetime>,
    pub(crate) threads: Threads,
    pub(super) options: QueryOptions,
    pub(super) stats: Arc<QueryStats>,
    pub(super) subquery_on_expired: OnExpired,
    /// Why the query failed, in case its reader was too far behind to be told.
    pub(super) failure: OnceLock<Error>,
    admission: Arc<Admission>,
    cursor_timeout: Duration,
    /// The cached catalog is known to show all that was done before the outermost query began.
    is_synced: Arc<AtomicBool>,
}

/// A context whose query is cancelled when this is dropped.
pub struct ContextGuard(pub(super) Arc<Context>);

impl Deref for ContextGuard {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        self.lifetime.stop();
    }
}

impl ContextGuard {
    pub fn new(queries: &Queries, collection: Namespace, options: QueryOptions) -> Self {
        let ends = options.deadline.into_iter().chain(options.limit.map(|limit| limit.end));
        Self(Arc::new(Context {
            router: queries.router.until(ends.min()),
            collection,
            budget: queries.budget.for_query(),
            lifetime: Arc::new(Lifetime::new(options.limit, queries.threads.stopping.clone())),
            threads: queries.threads.clone(),
            options,
            stats: Arc::new(QueryStats::new(options.is_explained)),
            subquery_on_expired: OnExpired::default(),
            failure: OnceLock::new(),
            admission: queries.admission.clone(),
            cursor_timeout: queries.cursor_timeout,
            is_synced: Arc::default(),
        }))
    }
}

impl Context {
    /// A context that shares this one's memory, counts and time limit, and ends with it.
    fn child(&self, change: impl FnOnce(&mut Self)) -> ContextGuard {
        let lifetime = Arc::new(self.lifetime.child());
        let mut child = Self { lifetime, failure: OnceLock::new(), ..self.clone() };
        change(&mut child);
        ContextGuard(Arc::new(child))
    }

    /// The context of one attempt. What an earlier attempt read is not counted.
    pub(super) fn attempt_context(&self, query: &Query) -> ContextGuard {
        self.child(|attempt| {
            attempt.subquery_on_expired = query.on_expired.for_subqueries(&query.stages);
            if self.admission().is_some() {
                attempt.stats = Arc::new(QueryStats::new(self.options.is_explained));
            }
        })
    }

    pub(super) fn subquery_context(&self, collection: Namespace) -> ContextGuard {
        self.nested(collection, ResultDestination::Stage, self.options.read_from)
    }

    /// The context for reading what this query or edit is about to change.
    pub(crate) fn target(&self, collection: Namespace) -> ContextGuard {
        self.nested(collection, ResultDestination::Writer, ReadFrom::Primary)
    }

    fn nested(
        &self,
        collection: Namespace,
        consumer: ResultDestination,
        read_from: ReadFrom,
    ) -> ContextGuard {
        self.child(|nested| {
            nested.collection = collection;
            nested.options = QueryOptions { consumer, read_from, encodes: false, ..self.options };
        })
    }

    /// `None` for a nested query, which runs on the memory and slots of its outer one.
    pub(super) fn admission(&self) -> Option<&Admission> {
        let is_nested =
            matches!(self.options.consumer, ResultDestination::Stage | ResultDestination::Writer);
        (!is_nested).then_some(&self.admission)
    }

    /// How long the results may now wait for a reader that takes none. `None` for no limit.
    pub(super) fn idle_timeout(&self) -> Option<Duration> {
        match self.options.consumer {
            ResultDestination::Client if self.admission.is_starved() => {
                Some(self.cursor_timeout.min(STARVED_IDLE_TIMEOUT))
            }
            ResultDestination::Client | ResultDestination::Output => Some(self.cursor_timeout),
            // The merger's node applies the cursor timeout.
            ResultDestination::Merger => self
                .router
                .host()
                .memory
                .query_parts
                .queue()
                .is_starved()
                .then_some(STARVED_IDLE_TIMEOUT),
            ResultDestination::Stage | ResultDestination::Writer => None,
        }
    }

    /// A catalog to plan from. The cached one will do if shards will be asked, since they refuse a
    /// stale map. That a collection is missing or has no chunks yet, only the catalog's primary can
    /// confirm. It is asked once at most for a query and all its subqueries.
    pub(super) async fn catalog(&self, query: &Query) -> Result<Arc<Catalog>> {
        let is_synced = self.is_synced.load(Relaxed);
        let cached = self.router.catalog();
        if is_synced || query.find(&self.collection, &cached).is_some_and(|it| it.chunks.is_some())
        {
            return Ok(cached);
        }
        let sync = async { Ok(self.router.latest_catalog().await?) };
        let catalog = self.lifetime.awaiting(|| "the catalog".into(), sync).await?;
        self.is_synced.store(true, Relaxed);
        Ok(catalog)
    }

    /// Fails once the query's time is up, or nobody wants its rows.
    pub fn check(&self) -> Result<()> {
        self.lifetime.check()
    }
}
