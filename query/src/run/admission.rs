//! Decides which of a node's queries run now, and which wait.
//!
//! Every query reserves a little memory and starts at once, because nothing tells beforehand that it
//! is small. One that proves to be long must have a *slot*, of which there are few. If none is free,
//! its attempt is dropped, and it queues for a slot while holding nothing. So small queries never
//! wait behind long ones, and the long ones that run have memory enough to finish.
//!
//! A query gives up its slot when its first rows are ready. It has gathered all that it will by then,
//! and a slow reader must not keep others waiting.

use std::sync::Arc;
use std::time::Duration;

use sonde_cluster::memory::{MemoryBudget, OPEN_QUERY_BYTES, Pool, Queue, Reservation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::CORES;
use crate::error::Result;

/// A long query uses every core, but one that runs for minutes should not hold up all the others.
const MIN_SLOTS: usize = 4;
/// With less for its stages, a query would spend its time on spilling.
const MIN_SLOT_BYTES: usize = 8 << 20;
const MAX_WAITING: usize = 1024;
/// Once queries have waited this long for memory with none served, idle cursors are ended.
const STARVATION: Duration = Duration::from_secs(5);

pub type Slots = OwnedSemaphorePermit;

pub struct Admission {
    open: Pool,
    slots: Arc<Semaphore>,
    slot_count: u32,
    queue: Queue,
}

impl Admission {
    pub fn new(memory: &MemoryBudget) -> Self {
        let count = (*CORES).max(MIN_SLOTS).min(memory.query_stages() / MIN_SLOT_BYTES).max(2);
        Self {
            open: memory.queries.clone(),
            slots: Arc::new(Semaphore::new(count)),
            slot_count: count as u32,
            queue: Queue::new("long queries", MAX_WAITING),
        }
    }

    /// Reserves what any running query needs.
    pub async fn open(&self) -> Result<Reservation> {
        Ok(self.open.reserve(OPEN_QUERY_BYTES).await?)
    }

    pub(super) fn free_slot(&self) -> Option<Slots> {
        self.slots.clone().try_acquire_owned().ok()
    }

    /// Waits for one slot, or for all of them if the query must run `alone`.
    pub(super) async fn slots(&self, alone: bool) -> Result<Option<Slots>> {
        let count = if alone { self.slot_count } else { 1 };
        Ok(self.queue.wait(self.slots.clone().acquire_many_owned(count)).await?.ok())
    }

    pub(super) fn is_starved(&self) -> bool {
        self.open.queue().stalled_for() >= STARVATION
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }
}
