//! Decides which of a node's queries run now, and which wait.
//!
//! Every query reserves a little memory and starts, because nothing tells beforehand that it is
//! small. One that proves not to be must have a *slot*, of which there are few. If none is free,
//! its attempt is dropped, and it queues for a slot while holding nothing. So small queries never
//! wait behind large ones, and the large ones that run have memory enough to finish.
//!
//! There are two kinds of slot. A *long* query holds one until its first rows are ready, by when it
//! has gathered all that it will. A *streaming* query, which has more rows than its first batch,
//! holds one until it has made the last, which a slow reader can put off for minutes.
//!
//! A query that needs both kinds queues for one, and takes the other only if that is free. If it is
//! not, the query gives the first back and queues for the other.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use sonde_cluster::memory::{
    LargeTask, MemoryBudget, OPEN_QUERY_BYTES, Pool, Pressure, Queue, Reservation,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::threads::CORES;
use crate::error::{Error, Resource, Result};

/// A long query uses every core, but one that runs for minutes should not hold up all the others.
const MIN_LONG_QUERIES: usize = 4;
/// With less for its stages, a query would spend its time on spilling.
const MIN_STAGE_BYTES: usize = 8 << 20;
/// Streaming queries leave the memory of so many open queries to those that have just started.
const STARTING_QUERIES: usize = 4;
const MAX_WAITING: usize = 1024;
/// How long a query may go from one queue to the other, if it never finds both kinds of slot free.
const BOTH_SLOTS_TIMEOUT: Duration = Duration::from_secs(50);

const LONG: usize = 0;
const STREAMING: usize = 1;

/// Holds a slot until it is dropped.
pub(super) struct Permit {
    _slot: OwnedSemaphorePermit,
    _large_task: Option<LargeTask>,
}

pub struct Admission {
    open: Pool,
    /// The long slots, and the streaming slots.
    slots: [SlotPool; 2],
}

struct SlotPool {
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
        let long = SlotPool::new("long queries", long, Some(memory.pressure.clone()));
        let streaming = SlotPool::new("streaming queries", open - STARTING_QUERIES, None);
        Self { open: memory.queries.clone(), slots: [long, streaming] }
    }

    /// Waits for memory that a query or an edit holds outside its stages.
    pub async fn reserve(&self, bytes: usize) -> Result<Reservation> {
        Ok(self.open.reserve(bytes).await?)
    }

    /// Whether queries wait in vain for what idle cursors hold.
    pub(super) fn is_starved(&self) -> bool {
        self.open.queue().is_starved() || self.slots[STREAMING].queue.is_starved()
    }

    pub fn queues(&self) -> [&Queue; 2] {
        self.slots.each_ref().map(|pool| &pool.queue)
    }
}

impl SlotPool {
    fn new(work: &'static str, count: usize, pressure: Option<Pressure>) -> Self {
        let free = Arc::new(Semaphore::new(count));
        Self { free, count: count as u32, queue: Queue::new(work, MAX_WAITING), pressure }
    }

    fn try_take(&self, count: u32) -> Option<Permit> {
        let _slot = self.free.clone().try_acquire_many_owned(count).ok()?;
        let _large_task = match &self.pressure {
            Some(pressure) => Some(pressure.try_start()?),
            None => None,
        };
        Some(Permit { _slot, _large_task })
    }

    async fn take(&self, count: u32) -> Result<Option<Permit>> {
        let slot = self.queue.wait(self.free.clone().acquire_many_owned(count)).await?;
        let _large_task = OptionFuture::from(self.pressure.as_ref().map(Pressure::start)).await;
        Ok(slot.ok().map(|_slot| Permit { _slot, _large_task }))
    }
}

/// One query's slots of each kind.
#[derive(Default)]
pub(super) struct Slots {
    /// How many its attempts have proved to need.
    needed: [u32; 2],
    /// Those that it has waited for, until its next attempt claims them.
    held: [Option<Permit>; 2],
}

fn kind(resource: Resource) -> usize {
    if resource == Resource::StreamingSlot { STREAMING } else { LONG }
}

impl Slots {
    pub fn take_held(&mut self, resource: Resource) -> Option<Permit> {
        self.held[kind(resource)].take()
    }

    /// Gives the slot that the query has waited for, or a free one.
    pub fn claim(&mut self, admission: &Admission, resource: Resource) -> Result<Permit> {
        let kind = kind(resource);
        self.needed[kind] = self.needed[kind].max(1);
        let slot = self.held[kind].take().or_else(|| admission.slots[kind].try_take(1));
        slot.ok_or_else(|| Error::busy(resource))
    }

    pub fn release(&mut self) {
        self.held = Default::default();
    }

    /// Queues for what an attempt lacked, and returns with every slot that the query needs. For
    /// lack of memory that is all the long slots, so that it runs alone. It gets that chance once.
    pub async fn wait_for(&mut self, admission: &Admission, lacking: Resource) -> Result<()> {
        let refusal = || Error::busy(lacking).without_retry();
        let all = admission.slots[LONG].count;
        if lacking == Resource::Memory && std::mem::replace(&mut self.needed[LONG], all) == all {
            return Err(refusal());
        }
        let (mut awaited, mut other) = (kind(lacking), 1 - kind(lacking));
        let take_both = async {
            loop {
                self.release();
                self.held[awaited] =
                    admission.slots[awaited].take(self.needed[awaited].max(1)).await?;
                if self.needed[other] == 0 {
                    return Ok(());
                } else if let Some(permit) = admission.slots[other].try_take(self.needed[other]) {
                    self.held[other] = Some(permit);
                    return Ok(());
                }
                (awaited, other) = (other, awaited);
            }
        };
        tokio::time::timeout(BOTH_SLOTS_TIMEOUT, take_both).await.map_err(|_| refusal())?
    }
}

#[cfg(test)]
mod tests {
    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn a_query_holds_no_slot_while_it_queues_for_another() {
        let admission = Admission::new(&MemoryBudget::new(256 << 20, Default::default()));
        let [long, streaming] = &admission.slots;
        let mut slots = Slots::default();
        drop(slots.claim(&admission, Resource::LongSlot));
        let [all_long, all_streaming] = [long, streaming].map(|pool| pool.try_take(pool.count));
        assert!(slots.claim(&admission, Resource::StreamingSlot).is_err());

        let mut waiting = Box::pin(slots.wait_for(&admission, Resource::StreamingSlot));
        assert!(poll!(&mut waiting).is_pending());
        drop(all_streaming);
        assert!(poll!(&mut waiting).is_pending());
        assert_eq!(streaming.free.available_permits(), streaming.count as usize);
        drop(all_long);
        waiting.await.unwrap();
        assert!(slots.held.iter().all(Option::is_some));
    }
}
