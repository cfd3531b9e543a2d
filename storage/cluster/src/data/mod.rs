//! Reads and changes a collection's contents, on whichever shards hold them.
//!
//! | File | For |
//! |---|---|
//! | `readings` | [`write_readings`]: divides a batch by the chunk map, and delivers each part |
//! | `documents` | Writes to a plain collection, and replacing a range of one all at once |
//! | `swaps`, `corrections` | Conditional writes to documents and to readings |
//! | `changes`, `sizes` | What has changed since a log index, and how large a plain collection is |
//! | `fields` | The paths and types that a collection has had |
//! | `damage` | Readings that a replica has lost: getting them from another, or giving them up |
//! | `zones` | Keeps dead letters and job outputs in their source's zone |

pub(crate) mod changes;
pub(crate) mod corrections;
pub(crate) mod damage;
mod documents;
pub(crate) mod fields;
mod readings;
pub(crate) mod sizes;
mod swaps;
mod zones;

pub use changes::*;
pub use corrections::*;
pub use damage::accept_loss;
pub use documents::*;
pub use fields::*;
pub use readings::*;
pub use sizes::*;
pub use swaps::*;
pub use zones::*;
