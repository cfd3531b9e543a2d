//! Bounds on what one expression may build, so that no pipeline exhausts the memory or the stack.

use bson::Bson;

use crate::error::{Error, ErrorKind, Result, code};
use crate::value::footprint;

/// MongoDB's limit too, though its values are smaller.
const MAX_BYTES: usize = 100 << 20;
/// Twice what can be stored. Values are cloned, compared and dropped by recursion.
const MAX_DEPTH: usize = 200;
/// The bytes that may pass through one evaluation. A query's deadline is not checked during one,
/// so this is what ends nested loops over large arrays.
const MAX_WORK: u64 = 64 << 30;

const EXCEEDED_MEMORY_LIMIT: i32 = 146;

/// Measures values that are held together.
#[derive(Default)]
pub(super) struct Meter {
    bytes: usize,
}

impl Meter {
    #[inline]
    pub fn add(&mut self, value: Option<&Bson>) -> Result<()> {
        match value {
            Some(value @ (Bson::Array(_) | Bson::Document(_))) if !fits(value, MAX_DEPTH) => {
                let message = format!("an expression nests a value over {MAX_DEPTH} levels deep");
                Err(Error::invalid(code::OVERFLOW, message))
            }
            _ => self.reserve(value.map_or(size_of::<Bson>(), footprint)),
        }
    }

    /// Counts bytes that are about to be allocated.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > MAX_BYTES {
            return Err(too_much("builds a value of over 100 MiB"));
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

pub(super) fn check_work(bytes: u64) -> Result<()> {
    if bytes > MAX_WORK { Err(too_much("does too much work on one document")) } else { Ok(()) }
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
