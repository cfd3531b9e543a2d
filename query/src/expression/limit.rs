//! Bounds on what one expression may build, so that no pipeline exhausts the memory or the stack.

use std::cell::Cell;

use bson::Bson;

use crate::error::{Error, ErrorKind, Result, code};
use crate::value::footprint;

/// What one evaluation may hold at once. MongoDB has this limit for each value.
const MAX_BYTES: usize = 100 << 20;
/// Twice what can be stored. Values are cloned, compared and dropped by recursion.
const MAX_DEPTH: usize = 200;
/// The bytes that may pass through one evaluation. It ends nested loops in a query that has no
/// time limit.
const MAX_WORK: u64 = 64 << 30;
/// How many bytes pass between two checks for cancellation. That takes about a millisecond.
const WORK_BETWEEN_CHECKS: u64 = 1 << 20;

pub(super) const EXCEEDED_MEMORY_LIMIT: i32 = 146;

/// Fails once the query is cancelled or its time is up.
pub type CancelCheck<'a> = &'a dyn Fn() -> Result<()>;

pub(super) const NEVER_CANCELLED: CancelCheck<'static> = &|| Ok(());

/// Adds up the sizes of values that are held together, and fails beyond [`MAX_BYTES`].
#[derive(Default)]
pub(super) struct SizeLimit {
    bytes: usize,
}

impl SizeLimit {
    #[inline]
    pub fn add(&mut self, value: Option<&Bson>) -> Result<()> {
        match value {
            Some(value @ (Bson::Array(_) | Bson::Document(_))) if !fits(value, MAX_DEPTH) => {
                bail!(code::OVERFLOW, "an expression nests a value over {MAX_DEPTH} levels deep")
            }
            _ => self.reserve(value.map_or(size_of::<Bson>(), footprint)),
        }
    }

    /// Counts bytes that are about to be allocated.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES {
            return Err(too_much("holds over 100 MiB of values"));
        }
        Ok(())
    }
}

/// The bytes that one evaluation holds now, over all its levels, and has handled so far.
pub(super) struct Usage<'a> {
    held: Cell<usize>,
    work: Cell<u64>,
    check: CancelCheck<'a>,
}

/// Counts values as held until it is dropped.
pub(super) struct UsageGuard<'a> {
    usage: &'a Usage<'a>,
    before: usize,
}

impl<'a> Usage<'a> {
    pub fn new(check: CancelCheck<'a>) -> Self {
        Self { held: Cell::new(0), work: Cell::new(0), check }
    }

    pub fn hold(&self) -> UsageGuard<'_> {
        UsageGuard { usage: self, before: self.held.get() }
    }
}

impl UsageGuard<'_> {
    #[inline]
    pub fn add(&mut self, value: Option<&Bson>) -> Result<()> {
        let Usage { held, work, check } = self.usage;
        let mut limit = SizeLimit { bytes: held.get() };
        limit.add(value)?;
        let before = work.replace(work.get() + (limit.bytes - held.replace(limit.bytes)) as u64);
        if work.get() > MAX_WORK {
            return Err(too_much("does too much work on one document"));
        } else if work.get() / WORK_BETWEEN_CHECKS > before / WORK_BETWEEN_CHECKS {
            return check();
        }
        Ok(())
    }
}

impl Drop for UsageGuard<'_> {
    fn drop(&mut self) {
        self.usage.held.set(self.before);
    }
}

#[cold]
fn too_much(what: &str) -> Error {
    let message = format!("an expression {what}; use smaller arrays, or $unwind and $group");
    Error::new(ErrorKind::MemoryLimit, EXCEEDED_MEMORY_LIMIT, message)
}

fn fits(value: &Bson, depth: usize) -> bool {
    match value {
        Bson::Array(items) => depth > 0 && items.iter().all(|item| fits(item, depth - 1)),
        Bson::Document(fields) => depth > 0 && fields.values().all(|item| fits(item, depth - 1)),
        _ => true,
    }
}
