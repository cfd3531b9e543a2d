//! Reads a replica. A [`Snapshot`] pins the heads and RocksDB at one instant, a [`Scan`] merges one
//! period of them, and each [`Blocks`] that it yields is decoded only as far as its reader asks:
//!
//! ```text
//! let snapshot = replica.snapshot();
//! for period in snapshot.periods(collection, time)? {
//!     for blocks in snapshot.scan(collection, period, &devices, time, &projection)? {
//!         let summaries = blocks?.summaries(Width::Hour, &projection)?;
//! ```

mod blocks;
mod documents;
mod scan;
mod snapshot;
mod source;

pub use blocks::Blocks;
pub use scan::Scan;
pub use snapshot::Snapshot;
pub(crate) use source::Source;
