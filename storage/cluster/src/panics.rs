//! The panics that a node survives.
//!
//! A node ends at any other, since it may hold half-changed state. But the libraries for Parquet, SQL
//! and PostgreSQL's messages panic on some input, and share no state with the node.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local! {
    static IS_CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// For the panic hook: whether this thread's panic will be caught.
pub fn is_contained() -> bool {
    IS_CONTAINED.get()
}

/// Runs a call into such a library. `None` if it panics.
pub fn contain<T>(call: impl FnOnce() -> T) -> Option<T> {
    let before = IS_CONTAINED.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(call));
    IS_CONTAINED.set(before);
    outcome.ok()
}

/// For a thread that runs nothing else, and whose runtime catches its tasks' panics.
pub fn contain_all_on_this_thread() {
    IS_CONTAINED.set(true);
}
