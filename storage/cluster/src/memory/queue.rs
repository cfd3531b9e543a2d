//! A bound on how many may wait for something, and for how long.

use crate::clock::Instant;
use std::time::Duration;

use parking_lot::Mutex;

/// Shorter than the time limits that clients and proxies usually have, so that they hear the reason.
const MAX_WAIT: Duration = Duration::from_secs(25);

/// A queue that has served nobody for this long is starved.
const STARVATION: Duration = Duration::from_secs(5);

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

#[derive(Default)]
struct State {
    waiting: usize,
    refused: u64,
    /// Since when there has been demand, with nobody served.
    stalled_since: Option<Instant>,
    last_refusal: Option<Instant>,
}

impl State {
    fn has_demand(&self) -> bool {
        self.waiting > 0
            || self.last_refusal.is_some_and(|it| it.elapsed() < Duration::from_secs(1))
    }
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
        Self { work, capacity, state: Mutex::default() }
    }

    /// Waits for `grant`, unless the queue is full or that takes too long.
    pub async fn wait<T>(&self, grant: impl Future<Output = T>) -> Result<T, Overloaded> {
        let mut grant = std::pin::pin!(grant);
        // Otherwise Tokio could pause a busy task here, which would pass for a lack of room.
        let first_poll = tokio::task::unconstrained(futures::future::poll_immediate(&mut grant));
        let granted = match first_poll.await {
            Some(granted) => granted,
            None => {
                let _place = self.join().ok_or_else(|| self.refuse())?;
                tokio::time::timeout(MAX_WAIT, grant).await.map_err(|_| self.refuse())?
            }
        };
        let mut state = self.state.lock();
        state.stalled_since = (state.waiting > 0).then(Instant::now);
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

    /// Whether work keeps coming and none is served. Whoever holds a grant idly should then let go.
    pub fn is_starved(&self) -> bool {
        let state = self.state.lock();
        state.has_demand() && state.stalled_since.is_some_and(|it| it.elapsed() >= STARVATION)
    }

    fn join(&self) -> Option<Place<'_>> {
        let mut state = self.state.lock();
        if !state.has_demand() || state.stalled_since.is_none() {
            state.stalled_since = Some(Instant::now());
        }
        if state.waiting == self.capacity {
            return None;
        }
        state.waiting += 1;
        Some(Place(self))
    }

    pub fn refuse(&self) -> Overloaded {
        let mut state = self.state.lock();
        state.refused += 1;
        state.last_refusal = Some(Instant::now());
        Overloaded { work: self.work }
    }
}
