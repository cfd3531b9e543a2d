//! What the threads of one query share.

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use sonde_cluster::clock::Instant;
use sonde_cluster::{ReadFrom, Router};
use sonde_model::Namespace;

use super::Admission;
use super::meter::Meter;
use super::threads::Threads;
use crate::Queries;
use crate::error::{Error, Result};
use crate::lifetime::{Lifetime, TimeLimit};
use crate::memory::Budget;
use crate::plan::{OnExpired, Subject, Work};

/// Who takes a query's rows.
#[derive(Clone, Copy, Default)]
pub enum Reader {
    #[default]
    Client,
    /// Its own `$merge` or `$out`, which must not be cut off halfway.
    Output,
    /// The merger of a query that this is a shard part of.
    OtherNode,
}

/// What a caller chooses about how its query runs.
#[derive(Clone, Default)]
pub struct Terms {
    pub reader: Reader,
    pub limit: Option<TimeLimit>,
    /// Until when it waits for shards.
    pub deadline: Option<Instant>,
    pub read_from: ReadFrom,
    pub is_explained: bool,
    pub snaps: bool,
    pub on_expired: OnExpired,
    pub encodes: bool,
}

#[derive(Clone)]
pub struct Context {
    /// It retries until the deadline or the time limit, whichever is first.
    pub(crate) router: Router,
    /// The collection that the query runs on.
    pub(crate) collection: Namespace,
    pub budget: Budget,
    /// `None` for a subquery, which runs on what its query was given.
    pub(crate) admission: Option<Arc<Admission>>,
    /// Shared with its subqueries.
    pub meter: Arc<Meter>,
    pub lifetime: Arc<Lifetime>,
    pub(crate) threads: Threads,
    reader: Reader,
    pub(super) deadline: Option<Instant>,
    pub(super) read_from: ReadFrom,
    /// Its time range is widened to whole buckets. A subquery's is not.
    pub(super) snaps: bool,
    /// An attempt has the rule for the query's subqueries.
    pub(super) on_expired: OnExpired,
    /// Its results leave as BSON. A subquery's do not.
    pub(super) encodes: bool,
    /// How long its results wait for their reader. `None` for a subquery, which ends with its query.
    pub(super) patience: Option<Duration>,
    /// Its reader is one of the query threads, and so can do its planning.
    pub(super) has_thread: bool,
    /// Why the query failed, in case its reader was too far behind to be told.
    pub(super) failure: OnceLock<Error>,
    /// The cached catalog is known to show all that was done before the outermost query began.
    is_synced: Arc<AtomicBool>,
}

/// A context that is stopped when this is dropped.
pub struct Owned(pub(super) Arc<Context>);

impl Deref for Owned {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.lifetime.stop();
    }
}

impl Owned {
    pub fn new(queries: &Queries, collection: Namespace, terms: Terms) -> Self {
        let Terms { reader, limit, deadline, read_from, is_explained, snaps, on_expired, encodes } =
            terms;
        let ends = deadline.into_iter().chain(limit.map(|limit| limit.end));
        Self(Arc::new(Context {
            router: queries.router.until(ends.min()),
            collection,
            budget: queries.budget.for_query(),
            admission: Some(queries.admission.clone()),
            meter: Arc::new(Meter::new(is_explained)),
            lifetime: Arc::new(Lifetime::new(limit, queries.threads.stopping.clone())),
            threads: queries.threads.clone(),
            reader,
            deadline,
            read_from,
            snaps,
            on_expired,
            encodes,
            patience: Some(queries.patience),
            has_thread: false,
            failure: OnceLock::new(),
            is_synced: Arc::default(),
        }))
    }
}

impl Context {
    /// Something that shares this query's bounds, and ends with it.
    fn part(&self) -> Self {
        Self { lifetime: Arc::new(self.lifetime.part()), failure: OnceLock::new(), ..self.clone() }
    }

    /// For one attempt. What an earlier one read is not counted.
    pub(super) fn attempt(&self, work: &Work) -> Owned {
        let mut attempt = Self { on_expired: self.on_expired.for_subqueries(work), ..self.part() };
        if self.patience.is_some() {
            attempt.meter = Arc::new(Meter::new(self.meter.is_explained));
        }
        Owned(Arc::new(attempt))
    }

    /// For a stage's subquery, which shares this query's counts too.
    pub(super) fn within(&self, collection: Namespace) -> Owned {
        Owned(Arc::new(Self {
            collection,
            admission: None,
            patience: None,
            has_thread: true,
            snaps: false,
            encodes: false,
            ..self.part()
        }))
    }

    /// For reading what the query's output is about to change.
    pub(crate) fn target(&self, collection: Namespace) -> Owned {
        self.target_with(collection, OnExpired::ByStages)
    }

    pub(crate) fn target_with(&self, collection: Namespace, on_expired: OnExpired) -> Owned {
        let (read_from, snaps, encodes) = (ReadFrom::Primary, false, false);
        Owned(Arc::new(Self {
            collection,
            admission: None,
            patience: None,
            read_from,
            snaps,
            on_expired,
            encodes,
            ..self.part()
        }))
    }

    /// Resolves the name as [`Router::find`] does, but asks the catalog once at most for a query
    /// and all its subqueries.
    pub(super) async fn subject(&self) -> Result<Subject> {
        let is_synced = self.is_synced.load(Relaxed);
        let cached = Subject::of(&self.collection, &self.router.catalog());
        if cached.has_chunks() || is_synced {
            return Ok(cached);
        }
        let sync = async { Ok(self.router.sync().await?) };
        let catalog = self.lifetime.awaiting(|| "the catalog".into(), sync).await?;
        self.is_synced.store(true, Relaxed);
        Ok(Subject::of(&self.collection, &catalog))
    }

    /// Whether other queries wait in vain for what this one holds while its reader is idle.
    pub(super) fn is_in_the_way(&self) -> bool {
        match self.reader {
            Reader::Client => self.admission.as_ref().is_some_and(|it| it.is_starved()),
            Reader::OtherNode => self.router.host().memory.query_parts.queue().is_starved(),
            Reader::Output => false,
        }
    }

    /// Fails once the query's time is up, or nobody wants its rows.
    pub fn check(&self) -> Result<()> {
        self.lifetime.check()
    }
}
