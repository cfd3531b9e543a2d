//! The memory that a node's queries share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, ErrorKind, Result, code};

/// Reservations move in steps of this size, so that most rows touch no shared counter.
const STEP: usize = 64 << 10;

#[derive(Clone, Debug)]
pub struct Budget {
    limit: usize,
    used: Arc<AtomicUsize>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: Arc::default() }
    }

    /// An empty reservation for a stage.
    pub fn reserve(&self, stage: &'static str) -> Reservation {
        Reservation { budget: self.clone(), stage, bytes: 0 }
    }
}

/// What one stage holds. Dropping it gives that back.
#[derive(Debug)]
pub struct Reservation {
    budget: Budget,
    stage: &'static str,
    bytes: usize,
}

impl Reservation {
    /// Grows to at least `bytes`.
    pub fn cover(&mut self, bytes: usize) -> Result<()> {
        if bytes <= self.bytes {
            return Ok(());
        }
        let more = bytes.next_multiple_of(STEP) - self.bytes;
        self.bytes += more;
        if self.budget.used.fetch_add(more, Relaxed) + more <= self.budget.limit {
            return Ok(());
        }
        let message = format!(
            "{} needs more than the {} MiB that running queries share; narrow the $match, group \
             by fewer values, follow $sort with $limit, or give the server more --memory",
            self.stage,
            self.budget.limit >> 20
        );
        Err(Error::new(ErrorKind::MemoryLimit, code::MEMORY_LIMIT, message))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
