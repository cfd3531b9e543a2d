//! Backs work off while the process is near its budget, whatever the reservations say.
//!
//! The shares cannot bound everything: one write may overdraw its pool, and libraries hold buffers
//! of their own. So the binary reports the resident set here. While that is high, *large tasks*
//! (long queries, flushes, compactions, and writes that overdraw) run one at a time, and the shares that can go to disk
//! (heads, and queries' stages) shrink.

use crate::clock::Instant;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, watch};

/// Pressure is high from this share of the budget. The rest is for the tasks that have begun.
const HIGH_PERCENT: usize = 75;
/// Under high pressure, a share that can go to disk is divided by this.
const SHRINK_FACTOR: usize = 4;
/// A large task waits no longer for the others, since one of them may be waiting for it.
const MAX_DELAY: Duration = Duration::from_secs(5);

/// With no reports, as in a library or a test, pressure is never high.
#[derive(Clone, Debug, Default)]
pub struct Pressure {
    state: watch::Sender<State>,
    /// Keeps the large tasks that wait in order.
    line: Arc<Mutex<()>>,
}

#[derive(Debug, Default)]
struct State {
    /// These two are as last reported, and 0 if they never were.
    resident: usize,
    budget: usize,
    /// What reservations hold beyond their pools. Much of it is not yet resident when it is granted.
    overdrawn: usize,
    large_tasks: usize,
}

impl State {
    fn is_high(&self) -> bool {
        self.budget > 0 && self.resident + self.overdrawn >= self.budget / 100 * HIGH_PERCENT
    }

    fn has_room(&self) -> bool {
        !self.is_high() || self.large_tasks == 0
    }
}

/// Counts as running until it is dropped.
#[derive(Debug)]
pub struct LargeTask(watch::Sender<State>);

impl Drop for LargeTask {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.large_tasks -= 1);
    }
}

/// Adds to the pressure until it is dropped.
pub(super) struct Overdraft(watch::Sender<State>, usize);

impl Overdraft {
    pub fn grow_to(&mut self, bytes: usize) {
        let more = bytes.saturating_sub(self.1);
        self.0.send_modify(|state| state.overdrawn += more);
        self.1 += more;
    }
}

impl Drop for Overdraft {
    fn drop(&mut self) {
        self.0.send_modify(|state| state.overdrawn -= self.1);
    }
}

impl Pressure {
    pub(super) fn overdraft(&self, bytes: usize) -> Overdraft {
        let mut overdraft = Overdraft(self.state.clone(), 0);
        overdraft.grow_to(bytes);
        overdraft
    }

    /// Call it every few milliseconds: it also wakes the tasks that have waited long enough.
    pub fn report(&self, resident: usize, budget: usize) {
        self.state.send_modify(|state| (state.resident, state.budget) = (resident, budget));
    }

    /// How much may be used now of a share that can go to disk.
    pub fn limit(&self, share: usize) -> usize {
        if self.state.borrow().is_high() { share / SHRINK_FACTOR } else { share }
    }

    /// `None` if the task would have to wait.
    pub fn try_start(&self) -> Option<LargeTask> {
        let _first = self.line.try_lock().ok()?;
        let has_room = self.state.borrow().has_room();
        has_room.then(|| self.start_now())
    }

    pub async fn start(&self) -> LargeTask {
        let _first = self.line.lock().await;
        let since = Instant::now();
        let may_start = |state: &State| state.has_room() || since.elapsed() >= MAX_DELAY;
        self.state.subscribe().wait_for(may_start).await.ok();
        self.start_now()
    }

    /// As [`Self::start`], but the limit covers the whole wait, however many are ahead. It is for
    /// work that holds up other work.
    pub async fn start_soon(&self) -> LargeTask {
        let since = Instant::now();
        let mut reports = self.state.subscribe();
        let timeout = async { reports.wait_for(|_| since.elapsed() >= MAX_DELAY).await.is_ok() };
        tokio::select! {
            biased;
            task = self.start() => task,
            _ = timeout => self.start_now(),
        }
    }

    /// For a task that must not wait, such as a flush.
    pub fn start_now(&self) -> LargeTask {
        self.state.send_modify(|state| state.large_tasks += 1);
        LargeTask(self.state.clone())
    }
}

#[cfg(test)]
mod tests {
    use futures::poll;

    use super::*;

    #[tokio::test]
    async fn large_tasks_take_turns_only_while_pressure_is_high() {
        let pressure = Pressure::default();
        let running = [pressure.start().await, pressure.try_start().unwrap()];
        assert_eq!(pressure.limit(400), 400);

        pressure.report(900, 1000);
        assert_eq!(pressure.limit(400), 100);
        assert!(pressure.try_start().is_none());
        let mut next = std::pin::pin!(pressure.start());
        assert!(poll!(&mut next).is_pending());
        drop(running);
        let _alone = next.await;

        let mut last = std::pin::pin!(pressure.start());
        assert!(poll!(&mut last).is_pending());
        pressure.report(100, 1000);
        assert!(poll!(&mut last).is_ready());
    }
}
