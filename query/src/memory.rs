//! The memory that a node's queries share.
//!
//! A stage that can spill does so once its query holds half of that memory, or all queries together
//! hold three quarters. The rest is left for stages that cannot spill. A query in which one of those
//! finds no room is run again alone, and fails only if it needs more than all of the memory.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use sonde_cluster::memory::Pressure;

use crate::error::{Error, ErrorKind, Resource, Result, code};

/// The stack of a query thread, which fits the longest pipeline with the deepest expressions. Only
/// the pages in use take memory.
pub const STACK_BYTES: usize = 32 << 20;
/// Reservations move in steps of this size, so that most rows touch no shared counter.
const STEP: usize = 16 << 10;
/// However busy the node, a stage may hold the memory divided by this before it spills. Otherwise
/// its runs would be too short to be worth writing.
const MIN_SHARE_DIVISOR: usize = 128;

/// One query's view of the node's memory.
#[derive(Clone, Debug)]
pub struct Budget {
    limit: usize,
    pressure: Pressure,
    scratch: Arc<Path>,
    node: Arc<AtomicUsize>,
    query: Arc<Usage>,
}

#[derive(Debug, Default)]
struct Usage {
    held: AtomicUsize,
    spilled: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let scratch = std::env::temp_dir().into();
        Self {
            limit,
            pressure: Pressure::default(),
            scratch,
            node: Arc::default(),
            query: Arc::default(),
        }
    }

    pub fn spilling_to(self, folder: impl Into<PathBuf>) -> Self {
        Self { scratch: folder.into().into(), ..self }
    }

    /// Has stages spill sooner while `pressure` is high.
    pub fn under(self, pressure: Pressure) -> Self {
        Self { pressure, ..self }
    }

    /// The same memory, for a query that holds none yet.
    pub fn for_query(&self) -> Self {
        Self { query: Arc::default(), ..self.clone() }
    }

    /// An empty reservation for a stage.
    pub fn reserve(&self, stage: &'static str) -> Reservation {
        Reservation { budget: self.clone(), stage, bytes: 0 }
    }

    /// The bytes that the query's stages hold.
    pub fn held(&self) -> usize {
        self.query.held.load(Relaxed)
    }

    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub fn count_spilled(&self, bytes: usize) {
        self.query.spilled.fetch_add(bytes, Relaxed);
    }

    /// The bytes that the query has written to disk.
    pub fn spilled(&self) -> usize {
        self.query.spilled.load(Relaxed)
    }
}

/// The memory that one stage holds, which is released on drop.
#[derive(Debug)]
pub struct Reservation {
    budget: Budget,
    stage: &'static str,
    bytes: usize,
}

impl Reservation {
    /// Grows to at least `bytes`, for a stage that cannot spill.
    pub fn grow_to(&mut self, bytes: usize) -> Result<()> {
        if !self.grow(bytes) || self.is_small() || self.budget.node.load(Relaxed) <= self.limit() {
            return Ok(());
        } else if self.budget.held() <= self.limit() {
            return Err(Error::busy(Resource::Memory));
        }
        let message = format!(
            "{} needs more than the {} MiB that running queries share, and cannot spill this to \
             disk; narrow the $match, gather fewer values, or give the server more --memory",
            self.stage,
            self.limit() >> 20
        );
        Err(Error::new(ErrorKind::MemoryLimit, code::MEMORY_LIMIT, message))
    }

    /// Grows to at least `bytes`. If it returns false, the stage must spill and [`Self::release`].
    pub fn try_grow_to(&mut self, bytes: usize) -> bool {
        !self.grow(bytes) || !self.exceeds(self.limit() / 2)
    }

    /// Whether keeping what it holds would leave the query's other stages too little to work in.
    pub fn should_spill(&self) -> bool {
        self.exceeds(self.limit() / 4)
    }

    /// Keeps the reservation until `items` is dropped.
    pub fn hold_for<I: Iterator>(self, items: I) -> impl Iterator<Item = I::Item> {
        items.inspect(move |_| {
            let _held = &self;
        })
    }

    /// Gives back what it holds over `bytes`.
    pub fn shrink_to(&mut self, bytes: usize) {
        let spare = self.bytes.saturating_sub(bytes.next_multiple_of(STEP));
        self.bytes -= spare;
        self.budget.node.fetch_sub(spare, Relaxed);
        self.budget.query.held.fetch_sub(spare, Relaxed);
    }

    pub fn release(&mut self) {
        self.shrink_to(0);
    }

    fn limit(&self) -> usize {
        self.budget.limit
    }

    fn is_small(&self) -> bool {
        self.bytes <= STEP.max(self.limit() / MIN_SHARE_DIVISOR)
    }

    fn exceeds(&self, query_limit: usize) -> bool {
        let Budget { node, query, limit, pressure, .. } = &self.budget;
        !self.is_small()
            && (query.held.load(Relaxed) > query_limit
                || node.load(Relaxed) > pressure.limit(*limit) / 4 * 3)
    }

    /// Grows to at least `bytes` without a check. Returns whether it grew.
    fn grow(&mut self, bytes: usize) -> bool {
        if bytes <= self.bytes {
            return false;
        }
        let more = bytes.next_multiple_of(STEP) - self.bytes;
        self.bytes += more;
        self.budget.node.fetch_add(more, Relaxed);
        self.budget.query.held.fetch_add(more, Relaxed);
        true
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release();
    }
}
