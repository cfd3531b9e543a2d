//! A bound on how many may wait for something, and for how long.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Shorter than the time limits that clients and proxies usually have, so that they hear the reason.
const MAX_WAIT: Duration = Duration::from_secs(25);

/// Work was refused before it began.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the server is too busy with {work} to take this on, and nothing was done; try again after a \
     pause, send less at once, or give the server more --memory"
)]
pub struct Overloaded {
    work: &'static str,
}

impl Overloaded {
    /// MongoDB's ExceededTimeLimit, after which its drivers try a read again.
    pub const CODE: i32 = 262;
}

pub struct Queue {
    /// What it is a queue of, in the plural.
    work: &'static str,
    capacity: usize,
    state: Mutex<State>,
}

struct State {
    waiting: usize,
    refused: u64,
    /// When a waiter was last served, or else when the first one came.
    last_progress: Instant,
}

/// A waiter's place, which it gives up when this is dropped.
struct Place<'a>(&'a Queue);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.state.lock().waiting -= 1;
    }
}

impl Queue {
    pub fn new(work: &'static str, capacity: usize) -> Self {
        let state = State { waiting: 0, refused: 0, last_progress: Instant::now() };
        Self { work, capacity, state: Mutex::new(state) }
    }

    /// Waits for `grant`, unless the queue is full or that takes too long.
    pub async fn wait<T>(&self, grant: impl Future<Output = T>) -> Result<T, Overloaded> {
        let mut grant = std::pin::pin!(grant);
        // Otherwise Tokio could pause a busy task here, which would pass for a lack of room.
        let first_poll = tokio::task::unconstrained(futures::future::poll_immediate(&mut grant));
        if let Some(granted) = first_poll.await {
            return Ok(granted);
        }
        let _place = self.join().ok_or_else(|| self.refuse())?;
        let granted = tokio::time::timeout(MAX_WAIT, grant).await.map_err(|_| self.refuse())?;
        self.state.lock().last_progress = Instant::now();
        Ok(granted)
    }

    pub fn work(&self) -> &'static str {
        self.work
    }

    pub fn waiting(&self) -> usize {
        self.state.lock().waiting
    }

    /// How many it has refused since the node started.
    pub fn refused(&self) -> u64 {
        self.state.lock().refused
    }

    /// For how long some have waited while none was served.
    pub fn stalled_for(&self) -> Duration {
        let state = self.state.lock();
        if state.waiting == 0 { Duration::ZERO } else { state.last_progress.elapsed() }
    }

    fn join(&self) -> Option<Place<'_>> {
        let mut state = self.state.lock();
        if state.waiting == self.capacity {
            return None;
        } else if state.waiting == 0 {
            state.last_progress = Instant::now();
        }
        state.waiting += 1;
        Some(Place(self))
    }

    fn refuse(&self) -> Overloaded {
        self.state.lock().refused += 1;
        Overloaded { work: self.work }
    }
}
