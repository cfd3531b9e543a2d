//! The directory: the records that say which segments count, as an LSM tree's manifest does.
//!
//! A [`Run`] holds readings of one hour, day or span. Runs that overlap in time are ordered by
//! *sequence*, where higher is newer.
//!
//! A [`RunWriter`] stores a run's segments first, and one atomic write of its directory entry then
//! makes them visible. A [`RangeTombstone`] has a sequence too, and hides data only in lower ones:
//!
//! ```text
//! sequence 4    run          a, b, c      b is hidden here
//! sequence 7    tombstone    b
//! sequence 7    run          b            written after the delete, so it is visible
//! ```
//!
//! A [`Visibility`] is what the tombstones leave of a run.
//! The [`DeviceIndex`] gives each device's first and last hour, so that a query can skip the rest.

mod device_index;
mod run;
mod run_writer;
mod tombstone;
mod visibility;

pub use device_index::DeviceIndex;
pub(crate) use run::Run;
pub(crate) use run_writer::RunWriter;
pub(crate) use tombstone::RangeTombstone;
pub(crate) use visibility::Visibility;
