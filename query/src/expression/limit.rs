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
/// So many bytes pass in about a millisecond.
const WORK_BETWEEN_CHECKS: u64 = 1 << 20;

pub(super) const EXCEEDED_MEMORY_LIMIT: i32 = 146;

/// Fails once the query that an expression serves has ended.
pub type CancelCheck<'a> = &'a dyn Fn() -> Result<()>;

pub(super) const UNWATCHED: CancelCheck<'static> = &|| Ok(());

/// Measures values that are held together.
#[derive(Default)]
pub(super) struct Gauge {
    bytes: usize,
}

impl Gauge {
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

/// What one evaluation holds now, over all its levels, and has handled so far.
pub(super) struct Allowance<'a> {
    held: Cell<usize>,
    work: Cell<u64>,
    watch: CancelCheck<'a>,
}

/// Values that count against an allowance until this is dropped.
pub(super) struct Hold<'a> {
    allowance: &'a Allowance<'a>,
    before: usize,
}

impl<'a> Allowance<'a> {
    pub fn new(watch: CancelCheck<'a>) -> Self {
        Self { held: Cell::new(0), work: Cell::new(0), watch }
    }

    pub fn hold(&self) -> Hold<'_> {
        Hold { allowance: self, before: self.held.get() }
    }
}

impl Hold<'_> {
    #[inline]
    pub fn add(&mut self, value: Option<&Bson>) -> Result<()> {
        let Allowance { held, work, watch } = self.allowance;
        let mut gauge = Gauge { bytes: held.get() };
        gauge.add(value)?;
        let before = work.replace(work.get() + (gauge.bytes - held.replace(gauge.bytes)) as u64);
        if work.get() > MAX_WORK {
            return Err(too_much("does too much work on one document"));
        } else if work.get() / WORK_BETWEEN_CHECKS > before / WORK_BETWEEN_CHECKS {
            return watch();
        }
        Ok(())
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.allowance.held.set(self.before);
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
