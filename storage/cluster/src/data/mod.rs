//! Reads and changes a collection's contents, on whichever shards hold them.

pub(crate) mod changes;
pub(crate) mod corrections;
mod documents;
mod readings;
pub(crate) mod sizes;
mod swaps;
mod zones;

pub use changes::*;
pub use corrections::*;
pub use documents::*;
pub use readings::*;
pub use sizes::*;
pub use swaps::*;
pub use zones::*;
