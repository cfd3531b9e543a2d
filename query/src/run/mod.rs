//! Runs a plan on the shards' nodes, and brings the rows back.
//!
//! ```text
//!  Cursor ── Attempt ─┬─ this node:   workers ── shard ── Scan ── segments
//!    ▲                └─ other nodes: remote ─── workers ── shard ── Scan ── segments
//!    └── channel ── merger ◀── the ShardOutputs of them all
//! ```
//!
//! Outward:
//!
//! 1. [`Cursor::open`] starts an `attempt`, which reserves memory (`admission`), makes a `Plan`,
//!    and chooses a replica of each shard.
//! 2. For each other node, `remote` makes one call. That node plans again and takes steps 3 and 4.
//! 3. `workers` opens this node's shards and deals them to at most a thread for each core. Every
//!    shard takes its snapshot before any row is sent, so a refusal can be retried unseen.
//! 4. On each thread, `shard` makes a `Scan` of each snapshot, which reads the segments and the
//!    head through `Snapshot::scan`. The shard part's stages then run on its rows.
//!
//! Back:
//!
//! 5. A shard's `output` is an iterator of rows or partial groups. The first worker merges its own
//!    with those of the other workers and nodes, and the `merger` runs the remaining stages.
//! 6. The results cross a `channel` in batches to [`Cursor::next_rows`] or [`Cursor::next_batch`].
//!
//! Rows are pulled, so every thread waits while the reader is behind, and dropping the cursor stops
//! them all through their [`Context`]. `threads` is the only file that starts a thread or blocks
//! one.

mod admission;
mod attempt;
mod channel;
mod context;
mod cursor;
mod merger;
mod output;
mod remote;
mod result;
mod shard;
mod threads;
mod workers;

pub use admission::Admission;
pub use attempt::plan;
pub use context::{Context, ContextGuard, QueryOptions, ResultDestination};
pub use cursor::Cursor;
pub use result::ResultRow;
pub use threads::Threads;
#[cfg(test)]
pub use threads::fork_join;

use bson::Bson;
use itertools::Itertools;

use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::memory::Budget;
use crate::plan::Query;
use crate::scan::Counter;
use crate::stage::{Documents, StageContext, Task};

/// What a running query offers its stages and scans.
impl StageContext for Context {
    fn budget(&self) -> &Budget {
        &self.budget
    }

    fn check(&self) -> Result<()> {
        self.lifetime.check()
    }

    fn fork_join(&self, others: Vec<Task<'_>>, own: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        threads::fork_join(others, own)
    }

    fn subquery(
        &self,
        collection: &str,
        pipeline: &[Bson],
        variables: &Variables,
    ) -> Result<Documents> {
        let name = format!("{}.{collection}", self.collection.database()).parse();
        let name = name.map_err(|why| Error::invalid(73, format!("{why}")))?;
        let on_expired = self.subquery_on_expired.clone();
        let query = Query { on_expired, ..Query::new(pipeline.into(), variables.clone()) };
        self.stats.add(Counter::Subqueries, 1);
        let mut cursor = Some(threads::block_on(Cursor::open(self.subquery_context(name), query))?);
        let batches = std::iter::from_fn(move || {
            let batch = threads::block_on(cursor.as_mut()?.next_batch());
            cursor.take_if(|_| batch.is_err());
            batch.transpose()
        });
        Ok(Box::new(batches.flatten_ok()))
    }
}
