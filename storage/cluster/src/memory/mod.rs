//! A node's memory budget: how `--memory` is divided, and how work reserves its part.
//!
//! Each kind of work has a fixed share, so a flood of one kind cannot stop another. Work that a
//! client starts reserves from a [`Pool`] before it allocates. If the pool is full, the work waits
//! in a bounded [`Queue`], and is then refused with [`Overloaded`], which is safe to retry.
//!
//! A write passes through three shares, always in this order, so waiting cannot form a cycle:
//!
//! ```text
//! requests (its bytes as sent) -> decoding or small writes (its columns and log entries) -> heads
//! ```
//!
//! The shares add up to a little more than the whole, because heads are flushed at half of theirs
//! and stages spill at three quarters. [`Pressure`] keeps the whole when all are full at once.

mod charge;
mod pool;
mod pressure;
mod queue;

pub use charge::{TooLarge, charge, charge_value};
pub use pool::{Pool, Reservation};
pub use pressure::{LargeTask, Pressure};
pub use queue::{Overloaded, Queue};

/// What a query that has started is taken to hold outside its stages: the segment that it is
/// reading, and the batches on their way to its reader.
pub const OPEN_QUERY_BYTES: usize = 2 << 20;
/// However little memory a node has, a client may have a few cursors open.
const MIN_OPEN_QUERIES: usize = 12;
/// A request that waits holds what its connection has buffered.
const MAX_WAITING_REQUESTS: usize = 256;
const MAX_WAITING: usize = 1024;

pub struct MemoryBudget {
    total: usize,
    pub pressure: Pressure,
    /// Large requests, as they were sent.
    pub requests: Pool,
    /// Writes that are being decoded, or are on their way to the log.
    pub decoding: Pool,
    /// The same for small writes, which must not queue behind large ones.
    pub small_writes: Pool,
    /// Queries that this node's clients have started.
    pub queries: Pool,
    /// Parts of other nodes' queries. In one pool with the above, two nodes could wait for each other.
    pub query_parts: Pool,
}

impl MemoryBudget {
    pub fn new(total: u64, pressure: Pressure) -> Self {
        let total = usize::try_from(total).unwrap_or(usize::MAX);
        let pool = |work, bytes, waiting, takes_turns| {
            Pool::new(Queue::new(work, waiting), bytes, total / 4, pressure.clone(), takes_turns)
        };
        let open_queries = percent(total, 10).max(MIN_OPEN_QUERIES * OPEN_QUERY_BYTES);
        Self {
            total,
            requests: pool("large requests", percent(total, 5), MAX_WAITING_REQUESTS, false),
            decoding: pool("writes", percent(total, 7), MAX_WAITING, true),
            small_writes: pool("small writes", percent(total, 1), MAX_WAITING, false),
            queries: pool("open queries", open_queries, MAX_WAITING, false),
            query_parts: pool("parts of queries", open_queries, 0, false),
            pressure,
        }
    }

    /// `--memory`.
    pub fn total(&self) -> usize {
        self.total
    }

    /// For all unflushed writes. Writers wait when it is full.
    pub(crate) fn heads(&self) -> usize {
        percent(self.total, 30)
    }

    /// For RocksDB's block cache, which all replicas share.
    pub(crate) fn cache(&self) -> usize {
        percent(self.total, 10)
    }

    /// For each of the log's two write buffers.
    pub(crate) fn log_buffer(&self) -> usize {
        percent(self.total, 3)
    }

    /// For what queries' stages gather. Beyond it they spill to disk, or fail.
    pub fn query_stages(&self) -> usize {
        percent(self.total, 25)
    }

    /// For all sources together.
    pub fn sources(&self) -> usize {
        percent(self.total, 10)
    }
}

fn percent(total: usize, share: usize) -> usize {
    total / 100 * share
}
