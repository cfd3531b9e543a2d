//! MongoDB aggregation pipelines over sharded readings and plain collections.
//!
//! ```text
//! pipeline -> stages -> plan -+-> shard part: scan, filter, group, top k -+-> merger part -> cursor
//!                             +-> shard part: ...                        -+
//! ```
//!
//! Four modules define the language, a document at a time: `expression`, `filter`, `accumulator`
//! and `stage`. Whatever they answer is the answer. `plan` picks the shards and divides the stages
//! between them and the merger, and `run` gives each part a thread. `scan` is the fast way through
//! a shard's readings: hourly summaries, then 5-minute summaries, then columns. Each step takes
//! only what it can answer exactly, and leaves the rest to the next.
//! `output` stores results for `$merge` and `$out`, and `job` keeps them current, window by window.
//!
//! # The plan never changes the answer
//!
//! Every row carries a *rank*: bytes that give its place in the stream. A reading's rank is its
//! time and device, a group's is its key, and `$sort` puts its keys in front of the rank so far.
//! So ties fall the same way on any number of shards, and `$first` is just the value of least
//! rank, which needs no sorting. Where equal values differ in type, such as `25` and `25.0` as a
//! group's key or its `$max`, the narrowest type stands for them.

mod accumulator;
mod error;
mod expression;
mod filter;
mod job;
mod memory;
mod output;
mod plan;
mod run;
mod scan;
mod spill;
mod stage;
#[cfg(test)]
mod tests;
mod value;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::{Bson, Document};
use sonde_cluster::{ReadFrom, Router};
use sonde_model::{Namespace, TimeRange};

pub use error::{Error, ErrorKind};
pub use job::{JobSettings, JobStatus, Jobs};
pub use run::Cursor;

use expression::Variables;
use memory::Budget;
use output::Output;
use plan::Plan;
use run::{Context, Threads};

/// How long a query's results wait for a reader that takes none. It is MongoDB's cursor timeout.
const PATIENCE: Duration = Duration::from_secs(600);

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
}

impl Request {
    pub fn new(collection: Namespace, pipeline: Vec<Bson>) -> Self {
        let (variables, timeout, deadline, read_from) = Default::default();
        Self { collection, pipeline, variables, timeout, deadline, read_from }
    }

    fn bind(&self) -> Result<Variables, Error> {
        let now = Some(bson::DateTime::now().into());
        Variables::default().with_constant("NOW", now).with_let(&self.variables)
    }
}

/// Runs a node's queries. Together they may hold a quarter of its memory.
#[derive(Clone)]
pub struct Queries {
    router: Router,
    budget: Budget,
    threads: Threads,
    patience: Duration,
    /// A `$merge` reads what it is about to change, so they take turns, a batch at a time.
    merge_turn: Arc<tokio::sync::Mutex<()>>,
}

impl Queries {
    pub fn new(router: Router) -> Self {
        let budget = Budget::new(usize::try_from(router.memory() / 4).unwrap_or(usize::MAX));
        let budget = budget.spilling_to(router.scratch());
        Self {
            router,
            budget,
            threads: Threads::default(),
            patience: PATIENCE,
            merge_turn: Arc::default(),
        }
    }

    /// Cancels all queries, now and from now on, and waits until none reads the node's storage.
    pub async fn shutdown(&self) {
        self.threads.stop().await;
    }

    /// Starts a query, which sees every write acknowledged before the call. One that ends in
    /// `$merge` or `$out` returns once its results are durable, with none left in the cursor.
    pub async fn aggregate(&self, request: Request) -> Result<Cursor, Error> {
        let (plan, output) = self.plan(&request).await?;
        let mut cursor = run::start(plan, self.context(&request, false)).await?;
        if let Some(output) = output {
            output.write(&mut cursor, self).await?;
        }
        Ok(cursor)
    }

    /// Runs a query to its end, and describes its plan and what it read. It stores nothing.
    pub async fn explain(&self, request: Request) -> Result<Document, Error> {
        let (plan, output) = self.plan(&request).await?;
        let mut description = plan.describe();
        if let (Some(_), Ok(stages)) = (output, description.get_array_mut("mergerPart")) {
            stages.extend(request.pipeline.last().cloned());
        }
        description.extend(run::measure(plan, self.context(&request, true)).await?);
        Ok(description)
    }

    /// The plan for all of a pipeline but a last `$merge` or `$out`, and that stage.
    async fn plan(&self, request: &Request) -> Result<(Plan, Option<Output>), Error> {
        let (request, router) = (request.clone(), self.router.clone());
        // Planning folds constants, which can be as much work as any expression.
        let plan = move || {
            let (Request { collection, pipeline, .. }, variables) = (&request, request.bind()?);
            let output = pipeline.last().map(|last| Output::parse(last, collection, &variables));
            let output = output.transpose()?.flatten();
            let stages = &pipeline[..pipeline.len() - usize::from(output.is_some())];
            Ok((Plan::new(collection, stages, &variables, &router)?, output))
        };
        self.threads.run(plan).await?
    }

    /// Starts a query that has no output stage.
    async fn read(&self, request: &Request) -> Result<Cursor, Error> {
        run::start(self.plan(request).await?.0, self.context(request, false)).await
    }

    /// A summary of each device's readings within `time`.
    async fn summarise(&self, collection: &Namespace, time: TimeRange) -> Result<Cursor, Error> {
        let plan = Plan::summary_by_device(collection, time, &self.router);
        run::start(plan, Context::new(self, collection.clone(), None, false)).await
    }

    fn context(&self, request: &Request, explained: bool) -> Context {
        Context::new(self, request.collection.clone(), request.timeout, explained)
    }
}
