//! A share of memory that work reserves from, first come first served.
//!
//! One reservation at a time may *overdraw* its pool, by any amount. So work that is larger than the
//! pool can run, and reservations that all need to grow cannot wait for each other for ever: the one
//! that overdraws never waits again. A pool thus holds at most its size plus one piece of work.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use super::pressure::Overdraft;
use super::{LargeTask, Overloaded, Pressure, Queue};

/// A semaphore's permit stands for this many bytes.
const UNIT: usize = 1 << 10;

#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    bytes: usize,
    max_value_bytes: usize,
    room: Arc<Semaphore>,
    overdraft: Arc<Semaphore>,
    queue: Queue,
    pressure: Pressure,
    /// Whether an overdraft counts as a large task.
    takes_turns: bool,
}

/// Reserved memory. It is given back when the last clone is dropped.
#[derive(Clone)]
pub struct Reservation {
    pool: Pool,
    /// What it was made with.
    pub(super) base_bytes: usize,
    held: Arc<Mutex<Held>>,
}

#[derive(Default)]
struct Held {
    units: usize,
    permits: Vec<OwnedSemaphorePermit>,
    overdraft: Option<Overdraft>,
    large_task: Option<LargeTask>,
}

impl Pool {
    pub(super) fn new(
        queue: Queue,
        bytes: usize,
        max_value_bytes: usize,
        pressure: Pressure,
        takes_turns: bool,
    ) -> Self {
        let room = Arc::new(Semaphore::new((bytes / UNIT).min(u32::MAX as usize)));
        let overdraft = Arc::new(Semaphore::new(1));
        Self(Arc::new(Shared {
            bytes,
            max_value_bytes,
            room,
            overdraft,
            queue,
            pressure,
            takes_turns,
        }))
    }

    pub async fn reserve(&self, bytes: usize) -> Result<Reservation, Overloaded> {
        let reservation = Reservation { base_bytes: bytes, ..self.empty() };
        self.0.queue.wait(reservation.grow_to(bytes)).await?;
        Ok(reservation)
    }

    /// For work that is bounded otherwise, but may meet a large value.
    pub fn empty(&self) -> Reservation {
        Reservation { pool: self.clone(), base_bytes: 0, held: Arc::default() }
    }

    pub fn size(&self) -> usize {
        self.0.bytes
    }

    pub fn queue(&self) -> &Queue {
        &self.0.queue
    }
}

impl Reservation {
    /// Waits for as long as it takes, since the work has begun and cannot be refused.
    pub async fn grow_to(&self, bytes: usize) {
        let (pool, mut held) = (&self.pool.0, self.held.lock().await);
        let units = bytes.div_ceil(UNIT);
        if let Some(overdraft) = &mut held.overdraft {
            return overdraft.grow_to(bytes);
        } else if units <= held.units {
            return;
        }
        let mut is_overdrawn = false;
        let more = u32::try_from(units - held.units).unwrap_or(u32::MAX);
        let permit = tokio::select! {
            biased;
            permit = pool.room.clone().acquire_many_owned(more), if bytes <= pool.bytes => permit,
            permit = pool.overdraft.clone().acquire_owned() => {
                is_overdrawn = true;
                permit
            }
        };
        // Neither semaphore is ever closed.
        held.permits.extend(permit);
        held.units = units;
        if is_overdrawn {
            held.overdraft = Some(pool.pressure.overdraft(bytes));
            if pool.takes_turns {
                held.large_task = Some(pool.pressure.start_soon().await);
            }
        }
    }

    /// The most memory that one value may take once it is parsed.
    pub(super) fn max_value_bytes(&self) -> usize {
        self.pool.0.max_value_bytes
    }
}

#[cfg(test)]
mod tests {
    use futures::poll;

    use super::*;

    fn pool(waiting: usize) -> Pool {
        Pool::new(Queue::new("tests", waiting), 10 * UNIT, usize::MAX, Pressure::default(), false)
    }

    #[tokio::test]
    async fn work_waits_for_room_and_is_refused_once_the_queue_is_full() {
        let pool = pool(1);
        let within = pool.reserve(10 * UNIT).await.unwrap();
        let _overdrawn = pool.reserve(100 * UNIT).await.unwrap();
        let mut waiting = std::pin::pin!(pool.reserve(UNIT));
        assert!(poll!(&mut waiting).is_pending());
        assert!(pool.reserve(UNIT).await.is_err());
        assert_eq!((pool.queue().waiting(), pool.queue().refused()), (1, 1));
        drop(within);
        assert!(waiting.await.is_ok());
        assert_eq!(pool.queue().waiting(), 0);
    }

    #[tokio::test]
    async fn reservations_that_all_need_to_grow_do_so_in_turn() {
        let pool = pool(0);
        let first = pool.reserve(5 * UNIT).await.unwrap();
        let second = pool.reserve(5 * UNIT).await.unwrap();
        first.grow_to(20 * UNIT).await;
        let mut growing = std::pin::pin!(second.grow_to(20 * UNIT));
        assert!(poll!(&mut growing).is_pending());
        first.grow_to(50 * UNIT).await;
        drop(first);
        growing.await;
    }
}
