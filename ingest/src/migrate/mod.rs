//! Copies a MongoDB collection, in slices of `_id` that parallel workers copy, retry and mark done
//! independently. It runs in the client.
//!
//! ```text
//! Source -> partition -> Ledger -> copy -> verify
//!           a plan       in Sonde  raw BSON to batches
//! ```
//!
//! The greatest key of each type at planning is the *cut-off*. Slices cover everything up to it,
//! with no gap and no overlap, and a later run plans what lies beyond. A slice is marked done only
//! once its readings and dead letters are durable. Copying it twice adds only what is new, so a failure
//! or a change at the source is answered by copying the slice again. A run counts the slices that it
//! has just copied, and compares those of earlier runs with their fingerprints.

mod convert;
mod copy;
mod fault;
mod fingerprint;
mod layout;
mod ledger;
mod partition;
mod range;
mod source;
mod target;
mod ttl;

pub use convert::Converter;
pub use copy::{Event, Migration, Outcome};
pub use fault::Fault;
pub use layout::{Layout, LayoutOptions};
pub use partition::{Plan, PlanOptions, Slice, Strategy};
pub use range::{IdType, Range};
pub use source::Source;
pub use target::Target;
