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
mod memory;
mod plan;
mod run;
mod scan;
mod spill;
mod stage;
#[cfg(test)]
mod tests;
mod value;

use std::time::Duration;

use bson::{Bson, Document};
use sonde_cluster::Router;
use sonde_model::Namespace;

pub use error::{Error, ErrorKind};
pub use run::Cursor;

use expression::Variables;
use memory::Budget;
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
}

impl Request {
    pub fn new(collection: Namespace, pipeline: Vec<Bson>) -> Self {
        Self { collection, pipeline, variables: Document::new(), timeout: None }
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
}

impl Queries {
    pub fn new(router: Router) -> Self {
        let budget = Budget::new(usize::try_from(router.memory() / 4).unwrap_or(usize::MAX));
        let budget = budget.spilling_to(router.scratch());
        Self { router, budget, threads: Threads::default(), patience: PATIENCE }
    }

    /// Cancels all queries, now and from now on, and waits until none reads the node's storage.
    pub async fn shutdown(&self) {
        self.threads.stop().await;
    }

    /// Starts a query, which sees every write acknowledged before the call.
    pub async fn aggregate(&self, request: Request) -> Result<Cursor, Error> {
        let variables = request.bind()?;
        let plan = Plan::new(&request.collection, &request.pipeline, &variables, &self.router)?;
        run::start(plan, self.context(&request, false)).await
    }

    /// Runs a query to its end, and describes its plan and what it read.
    pub async fn explain(&self, request: Request) -> Result<Document, Error> {
        let variables = request.bind()?;
        let plan = Plan::new(&request.collection, &request.pipeline, &variables, &self.router)?;
        let mut description = plan.describe();
        description.extend(run::measure(plan, self.context(&request, true)).await?);
        Ok(description)
    }

    fn context(&self, request: &Request, explained: bool) -> Context {
        Context::new(self, request.collection.clone(), request.timeout, explained)
    }
}
