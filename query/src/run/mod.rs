//! Runs a plan, off the async threads.
//!
//! A `cursor` makes attempts, as `admission` lets it. An `attempt` runs the shard part in `lanes` on this node and by
//! `remote` calls on the others, and the `merger` joins their outputs. All wait while their reader
//! is behind, and stop when it leaves.

mod admission;
mod attempt;
mod batches;
mod context;
mod cursor;
mod documents;
mod found;
mod host;
mod lanes;
mod merger;
mod meter;
mod remote;
mod shard;
mod threads;

pub use admission::Admission;
pub use context::{Context, Owned, Reader, Terms};
pub use cursor::{Cursor, plan};
pub use found::Found;
pub use threads::{CORES, Threads};
