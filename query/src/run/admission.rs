//! Decides which of a node's queries run now, and which wait.
//!
//! Every query reserves a little memory and starts, because nothing tells beforehand that it is
//! small. One that proves not to be must have a *slot*, of which there are few. If none is free, its
//! attempt is dropped, and it queues for a slot while holding no memory. So small queries never wait
//! behind large ones, and the large ones that run have memory enough to finish.
//!
//! There are two kinds of slot. A *long* query holds one until its first rows are ready, by when it
//! has gathered all that it will. A *streaming* query, which has more rows than its first batch,
//! holds one until it has made the last, which a slow reader can put off for minutes.

use std::sync::Arc;

use futures::future::OptionFuture;
use sonde_cluster::memory::{
    LargeTask, MemoryBudget, OPEN_QUERY_BYTES, Pool, Pressure, Queue, Reservation,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::CORES;
use crate::error::Result;

/// A long query uses every core, but one that runs for minutes should not hold up all the others.
const MIN_LONG_QUERIES: usize = 4;
/// With less for its stages, a query would spend its time on spilling.
const MIN_STAGE_BYTES: usize = 8 << 20;
/// Streaming queries leave the memory of so many open queries to those that have just started.
const STARTING_QUERIES: usize = 4;
const MAX_WAITING: usize = 1024;

/// Holds a slot until it is dropped.
pub(super) struct Permit {
    _slot: OwnedSemaphorePermit,
    _large_task: Option<LargeTask>,
}

pub struct Admission {
    open: Pool,
    pub(super) long: Slots,
    pub(super) streaming: Slots,
}

pub(super) struct Slots {
    free: Arc<Semaphore>,
    count: u32,
    queue: Queue,
    /// Set if a slot's holder counts as a large task.
    pressure: Option<Pressure>,
}

impl Admission {
    pub fn new(memory: &MemoryBudget) -> Self {
        let fitting = memory.query_stages() / MIN_STAGE_BYTES;
        let open = memory.queries.size() / OPEN_QUERY_BYTES;
        let long = (*CORES).max(MIN_LONG_QUERIES).min(fitting).max(2);
        Self {
            open: memory.queries.clone(),
            long: Slots::new("long queries", long, Some(memory.pressure.clone())),
            streaming: Slots::new("streaming queries", open - STARTING_QUERIES, None),
        }
    }

    /// Waits for memory that a query or an edit holds outside its stages.
    pub async fn reserve(&self, bytes: usize) -> Result<Reservation> {
        Ok(self.open.reserve(bytes).await?)
    }

    /// Whether queries wait in vain for what idle cursors hold.
    pub(super) fn is_starved(&self) -> bool {
        self.open.queue().is_starved() || self.streaming.queue.is_starved()
    }

    pub fn queues(&self) -> [&Queue; 2] {
        [&self.long.queue, &self.streaming.queue]
    }
}

impl Slots {
    fn new(work: &'static str, count: usize, pressure: Option<Pressure>) -> Self {
        let (free, queue) = (Arc::new(Semaphore::new(count)), Queue::new(work, MAX_WAITING));
        Self { free, count: count as u32, queue, pressure }
    }

    pub(super) fn try_take(&self) -> Option<Permit> {
        let _slot = self.free.clone().try_acquire_owned().ok()?;
        let _large_task = match &self.pressure {
            Some(pressure) => Some(pressure.try_start()?),
            None => None,
        };
        Some(Permit { _slot, _large_task })
    }

    /// Waits for one slot, or for `all` of them.
    pub(super) async fn take(&self, all: bool) -> Result<Option<Permit>> {
        let count = if all { self.count } else { 1 };
        let slot = self.queue.wait(self.free.clone().acquire_many_owned(count)).await?;
        let _large_task = OptionFuture::from(self.pressure.as_ref().map(Pressure::start)).await;
        Ok(slot.ok().map(|_slot| Permit { _slot, _large_task }))
    }
}
