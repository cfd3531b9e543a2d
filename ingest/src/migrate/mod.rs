//! Copies a MongoDB collection, in slices of `_id` that parallel workers copy, retry and mark done
//! independently. It runs in the client, and reaches Sonde through a [`Target`].
//!
//! ```text
//! layout.rs       partition/       copy.rs                                  checkpoint.rs
//! choose fields   plan slices      read a slice, convert.rs, write it       mark it done
//! ```
//!
//! The greatest key of each type at planning is the *cut-off*. Slices cover everything up to it,
//! with no gap and no overlap. For ids 1 to 300,000 a first run may plan `..100001`,
//! `100001..200001` and `200001..=300000`, and a later run plans what lies beyond 300,000.
//!
//! A slice is marked done only once its readings and dead letters are durable. Copying it twice
//! adds only what is new, so a failure or a change at the source is answered by copying it again.
//! To find changes, a run counts the slices that it has just copied, and compares those of earlier
//! runs with their fingerprints.

mod checkpoint;
mod convert;
mod copy;
mod error;
mod fingerprint;
mod layout;
mod partition;
mod range;
mod source;
mod target;
mod ttl;

pub use checkpoint::Counts;
pub use convert::Converter;
pub use copy::{Event, MongoCopy, Outcome};
pub use error::Error as MigrateError;
pub use layout::{Layout, LayoutOptions};
pub use partition::{Plan, PlanOptions, Slice, Strategy};
pub use range::{IdType, Range};
pub use source::Source;
pub use target::Target;
