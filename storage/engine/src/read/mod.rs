//! Reads a replica. A [`Snapshot`] pins the heads and RocksDB at one instant, a [`Scan`] merges one
//! hour of them, and each [`Blocks`] that it yields is decoded only as far as its reader asks:
//!
//! ```text
//! let snapshot = replica.snapshot();
//! for hour in snapshot.hours(collection, time)? {
//!     for blocks in snapshot.scan(collection, hour, &devices, time, &projection)? {
//!         let summaries = blocks?.summaries(Span::Hour, &projection)?;
//! ```

mod blocks;
mod documents;
mod scan;
mod snapshot;

pub use blocks::Blocks;
pub use scan::Scan;
pub(crate) use scan::Source;
pub use snapshot::Snapshot;
