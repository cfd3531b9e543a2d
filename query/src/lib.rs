//! MongoDB aggregation pipelines over sharded readings and plain collections.
//!
//! ```text
//! pipeline -> plan -+-> shard part: scan, filter, group, top k -+-> merger part -> cursor
//!                   +-> shard part: ...                        -+
//! ```
//!
//! [`Queries::aggregate`] checks a [`Request`], binds its variables and opens a [`Cursor`]. The
//! header of `run/mod.rs` follows the query from there to a segment and back.
//!
//! Each module imports only from the rows above it:
//!
//! | Modules | Job |
//! |---|---|
//! | `error`, `lifetime`, `memory`, `size` | Error codes, cancellation, and a query's limits |
//! | `value`, `expression`, `filter`, `vector`, `accumulator`, `spill`, `stage` | The language. Whatever it answers a document at a time is the answer, which `vector` gives for many at once |
//! | `transform` | The stages that a source or an import runs on each message |
//! | `plan` | Picks the shards, and divides the stages between them and the merger |
//! | `scan` | Reads one shard by the cheapest exact route: the widest summaries that answer, then narrower ones, then columns |
//! | `run` | Threads, calls to other nodes, admission, retries and the cursor |
//! | `write`, `edit`, `output` | Inserts, updates and deletes; `$merge` and `$out` |
//! | `schedule`, `job`, `alert` | Work in the background: results that are kept current, window by window; thresholds and silences |
//!
//! # The plan never changes the answer
//!
//! Every row carries a *rank*: bytes that give its place in the stream. A reading's rank is its
//! time and device, a group's is its key, and `$sort` puts its keys in front of the rank so far.
//! So ties fall the same way on any number of shards, and `$first` is just the value of least
//! rank, which needs no sorting. Where equal values differ in type, such as `25` and `25.0` as a
//! group's key or its `$max`, the narrowest type stands for them.

#[macro_use]
mod macros;

mod accumulator;
mod alert;
mod edit;
mod error;
mod expression;
mod filter;
mod job;
mod lifetime;
mod memory;
mod output;
mod plan;
mod run;
mod scan;
mod schedule;
mod size;
mod spill;
mod stage;
#[cfg(test)]
mod tests;
mod transform;
mod value;
mod vector;
mod write;

use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document};
use sonde_cluster::clock::{self, Instant};
use sonde_cluster::memory::Queue;
use sonde_cluster::{ReadFrom, Router};
use sonde_model::{Namespace, TimeRange};

pub use alert::{Alert, AlertStatus, Alerts, Environment, PartitionLag, Rule};
pub use edit::{Edit, Edited, Version};
pub use error::{Error, ErrorKind};
pub use job::Job;
pub use job::{JobSettings, JobStatus, Jobs};
pub use memory::{Budget, Reservation};
pub use plan::OnExpired;
pub use run::{Cursor, ResultRow};
pub use transform::{Metadata, Outcome, Program, Transform, Transformed};

use expression::Variables;
use lifetime::TimeLimit;
use output::Output;
use plan::{Query, QueryKind};
use run::{Admission, ContextGuard, QueryOptions, ResultDestination, Threads};
use size::Size;

/// How long a query's results wait for a reader that takes none. It is MongoDB's cursor timeout.
const CURSOR_TIMEOUT: Duration = Duration::from_secs(600);

/// A pipeline, and the collection to run it on. A missing collection is empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub collection: Namespace,
    pub pipeline: Vec<Bson>,
    /// MongoDB's `let`: constant expressions, which the pipeline reads as `$$name`.
    pub variables: Document,
    /// The query fails with code 50 if its last row is not ready this long after it starts.
    pub timeout: Option<Duration>,
    /// Until when it waits for shards to elect their primaries.
    pub deadline: Option<Instant>,
    pub read_from: ReadFrom,
    /// Widens the leading `$match`'s time range to whole 5-minute buckets, so that summaries
    /// answer for its edges too.
    pub snaps: bool,
    pub on_expired: OnExpired,
    /// The caller will send the results on as BSON, so the query's own thread encodes them.
    pub encodes: bool,
}

impl Request {
    pub fn new(collection: Namespace, pipeline: Vec<Bson>) -> Self {
        Self {
            collection,
            pipeline,
            variables: Document::new(),
            timeout: None,
            deadline: None,
            read_from: ReadFrom::Primary,
            snaps: false,
            on_expired: OnExpired::ByStages,
            encodes: false,
        }
    }
}

/// Runs a node's queries, and the parts of other nodes' queries that
/// read its shards.
#[derive(Clone)]
pub struct Queries {
    router: Router,
    budget: Budget,
    admission: Arc<Admission>,
    threads: Threads,
    cursor_timeout: Duration,
}

impl Queries {
    pub fn new(router: Router) -> Self {
        let memory = &router.host().memory;
        let budget = Budget::new(memory.query_stages()).under(memory.pressure.clone());
        let budget = budget.spilling_to(&router.host().scratch);
        let admission = Arc::new(Admission::new(memory));
        let threads = Threads::default();
        let queries = Self { router, budget, admission, threads, cursor_timeout: CURSOR_TIMEOUT };
        queries.serve_shard_parts();
        queries
    }

    /// The memory that the node's queries share, for one that holds none yet.
    pub fn budget(&self) -> Budget {
        self.budget.for_query()
    }

    /// Where large queries wait for their turn to run.
    pub fn queues(&self) -> [&Queue; 2] {
        self.admission.queues()
    }

    /// Cancels all queries, now and from now on, and waits until none reads the node's storage.
    pub async fn shutdown(&self) {
        self.threads.stop().await;
    }

    /// Starts a query, which on primaries sees every write acknowledged before the call. One that ends in
    /// `$merge` or `$out` returns once its results are durable, with none left in the cursor.
    pub async fn aggregate(&self, request: Request) -> Result<Cursor, Error> {
        let (context, mut query, output) = self.prepare(request, false).await?;
        if let Some(Output::Merge(merge)) = &output {
            query = merge.with_origins(query, &context).await?;
        }
        let mut cursor = Cursor::open(context, query).await?;
        if let Some(output) = output {
            output.write(&mut cursor).await?;
        }
        Ok(cursor)
    }

    /// What matches a filter, with each reading's time as an int64 of nanoseconds.
    pub async fn export(&self, collection: Namespace, filter: Document) -> Result<Cursor, Error> {
        let request = Request::new(collection, vec![bson::bson!({ "$match": filter })]);
        let (context, query, _) = self.prepare(request, false).await?;
        Cursor::open(context, Query { kind: QueryKind::Export, ..query }).await
    }

    /// Runs a query to its end, and describes its plan and what it read. It stores nothing.
    pub async fn explain(&self, request: Request) -> Result<Document, Error> {
        let last = request.pipeline.last().cloned();
        let (context, query, output) = self.prepare(request, true).await?;
        let mut description = Cursor::open(context, query).await?.explain().await?;
        if let (Some(_), Ok(stages)) = (output, description.get_array_mut("mergerPart")) {
            stages.extend(last);
        }
        Ok(description)
    }

    /// Starts a query that writes nothing, for a caller that wants its rows and then
    /// [`Cursor::explain`].
    pub async fn aggregate_explained(&self, request: Request) -> Result<Cursor, Error> {
        let (context, query, _) = self.prepare(request, true).await?;
        Cursor::open(context, query).await
    }

    /// Finds what is wrong with a query, short of running it.
    async fn check(&self, request: Request) -> Result<(), Error> {
        let (context, query, _) = self.prepare(request, false).await?;
        run::plan(&context, Arc::new(query)).await.map(drop)
    }

    /// Starts the clock, binds the variables, and sets a last `$merge` or `$out` apart.
    async fn prepare(
        &self,
        request: Request,
        is_explained: bool,
    ) -> Result<(ContextGuard, Query, Option<Output>), Error> {
        let Request { collection, pipeline, variables, snaps, on_expired, .. } = request;
        let mut size = Size::default();
        size.add_stages(&pipeline)?;
        size.add_part(&variables)?;
        let output_stage = pipeline.last().and_then(Output::stage).map(|(name, _)| name);
        let has_output = output_stage.is_some();
        let on_expired = match (on_expired, output_stage) {
            // What it replaces may be the last copy of the readings that it would leave out.
            (OnExpired::ByStages, Some(name @ "$out")) => OnExpired::NeededBy(name.into()),
            (chosen, _) => chosen,
        };
        let options = QueryOptions {
            consumer: if has_output {
                ResultDestination::Output
            } else {
                ResultDestination::Client
            },
            limit: request.timeout.and_then(|given| TimeLimit::from_now(given, given)),
            deadline: request.deadline,
            read_from: request.read_from,
            is_explained,
            encodes: request.encodes && !has_output,
        };
        let context = ContextGuard::new(self, collection.clone(), options);
        let now = Some(clock::now().into());
        let builtins = Variables::within(context.lifetime.clone()).with_constant("NOW", now);
        let mut query = Query { snaps, on_expired, ..Query::new(pipeline, builtins) };
        if variables.is_empty() && !has_output {
            return Ok((context, query, None));
        }
        // A `let` and an output stage both evaluate expressions, which needs a query thread.
        let bind = move || -> Result<_, Error> {
            query.variables = query.variables.with_let(&variables)?;
            let parse = |last| Output::parse(last, &collection, &query.variables);
            let output = query.stages.last().map(parse).transpose()?.flatten();
            query.stages.pop_if(|_| output.is_some());
            Ok((query, output))
        };
        let (query, output) = self.threads.run(bind).await??;
        Ok((context, query, output))
    }

    /// Starts a query of a job's or an alert's own making.
    async fn open(
        &self,
        collection: &Namespace,
        stages: Vec<Bson>,
        variables: &Variables,
        on_expired: OnExpired,
    ) -> Result<Cursor, Error> {
        let context = ContextGuard::new(self, collection.clone(), QueryOptions::default());
        Box::pin(Cursor::open(
            context,
            Query { on_expired, ..Query::new(stages, variables.for_reparse()) },
        ))
        .await
    }

    /// A summary of each device's readings within `time`, for a job.
    async fn summarise(&self, collection: &Namespace, time: TimeRange) -> Result<Cursor, Error> {
        let context = ContextGuard::new(self, collection.clone(), QueryOptions::default());
        let kind = QueryKind::SummaryByDevice(time);
        Cursor::open(context, Query { kind, on_expired: OnExpired::Job, ..Query::default() }).await
    }
}
