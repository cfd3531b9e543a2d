//! One replica's data, on RocksDB.
//!
//! A [`Replica`] has no log of its own: whoever writes to it has logged the write first, and
//! replays it after a crash.
//!
//! 1. A written batch joins the in-memory **head** in arrival order, and is visible at once.
//! 2. A **flush** sorts the head and appends, for each hour, a **run** of immutable **segments**:
//!    neighbouring devices in compressed columns, with their summaries. One device's part of a
//!    segment is a **block**. The runs enter the **directory** in one atomic write, together with
//!    each device's first and last hour (the **roster**), plain documents and the caller's state.
//! 3. A **scan** walks an hour's runs and the head side by side. Blocks of one device that overlap
//!    in time are decoded and settled by the collection's rule; all others pass through undecoded, so
//!    their summaries simply add.
//! 4. **Compaction** is that same scan, written back as one run.
//! 5. An **erasure** hides a region in all older runs, until a compaction has cut it out of them.
//! 6. **Expiry** has a compaction rewrite old hours as **remnants**, which are segments with their
//!    summaries and no readings, and delete still older ones. A segment that is smaller than its
//!    summaries would be stays as it is.
//!
//! A [`Snapshot`] takes the head and RocksDB at one instant. `docs/format.md` has the bytes.

mod blocks;
mod codec;
mod compaction;
mod directory;
mod documents;
mod erasure;
mod error;
mod expiry;
mod flush;
mod head;
mod keys;
mod pieces;
mod probe;
mod profile;
mod replica;
mod rewrite;
mod roster;
mod scan;
mod segment;
mod snapshot;
mod staging;
mod store;
mod tally;

pub use blocks::Blocks;
pub use codec::entry::{decode_batch, encode_batch};
pub use compaction::Effort;
pub use error::{Error, Result};
pub use flush::Frozen;
pub use probe::Probe;
pub use replica::{HeadLoad, Replica};
pub use roster::Roster;
pub use scan::Scan;
pub use segment::Remnant;
pub use snapshot::Snapshot;
pub use store::Resources;
pub use tally::{Census, Rigour, Tally};
