//! Where the clients of a run record what happens to them.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::history::History;
use super::readings::LANES;

pub struct Journal {
    start: Instant,
    history: Mutex<History>,
    slots: [AtomicU32; LANES as usize],
    is_over: AtomicBool,
}

impl Journal {
    pub fn new() -> Self {
        let (history, slots, is_over) = Default::default();
        Self { start: Instant::now(), history, slots, is_over }
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap()
    }

    /// A lane's next slot, from 1. It is also the version of the write that opens it.
    pub fn advance(&self, lane: u32) -> u32 {
        self.slots[lane as usize].fetch_add(1, Ordering::Relaxed) + 1
    }

    pub fn slot(&self, lane: u32) -> u32 {
        self.slots[lane as usize].load(Ordering::Relaxed)
    }

    /// Tells the clients to finish.
    pub fn close(&self) {
        self.is_over.store(true, Ordering::Relaxed);
    }

    pub fn is_open(&self) -> bool {
        !self.is_over.load(Ordering::Relaxed)
    }
}
