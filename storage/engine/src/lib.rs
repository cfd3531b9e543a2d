//! One replica's data: a log-structured store for readings and documents, on RocksDB.
//!
//! A [`Replica`] has no write-ahead log of its own. Its owner logs each write first, in Raft, and
//! replays the log after a crash.
//!
//! 1. A written batch is appended to the in-memory **head**, and is visible at once.
//! 2. A **flush** sorts the head and writes one **run** for each **period**: an hour, a day or a span
//!    of 32 days. A run is a list of immutable **segments**: neighbouring devices in compressed
//!    columns, with their summaries. One device's part of a segment is a **block**. The runs enter
//!    the **directory** in one atomic write, together with the device index, plain documents and the
//!    owner's state.
//! 3. A **scan** walks a period's runs and the head side by side. It decodes and deduplicates only
//!    the blocks of one device that overlap in time, so the summaries of all blocks simply add.
//! 4. **Compaction** is that same scan, written back as one run. It widens hours into days, and days
//!    into spans, until blocks are large.
//! 5. A **range tombstone** hides a region in all older runs, until compaction cuts it out of them.
//! 6. **Expiry** has compaction rewrite old hours as **summary segments**, which have no readings,
//!    and delete still older hours.
//! 7. A **scrub** reads every block to find damage. **Salvage** copies what can still be read.
//!
//! For example, device `a` reports at 12:10 and 12:20, and sends 12:10 again after a flush:
//!
//! ```text
//! write, write, flush    hour 12: run 0 [a 12:10, a 12:20]
//! write, flush           hour 12: run 0 [a 12:10, a 12:20], run 1 [a 12:10]    a scan gives two
//! compact                hour 12: run 2 [a 12:10, a 12:20]
//! ```
//!
//! Each folder imports only from those to its left. `docs/internals/format.md` has the stored bytes.
//!
//! ```text
//! codec <- store <- segment <- directory <- head <- read <- stats <- replica
//! ```

mod codec;
mod directory;
mod error;
mod harness;
mod head;
mod read;
mod replica;
mod segment;
mod stats;
mod store;

pub use codec::batch::{decode_batch, encode_batch};
pub use directory::DeviceIndex;
pub use error::{Damage, Error, Result};
pub use harness::SegmentHarness;
pub use read::{Blocks, Scan, Snapshot};
pub use replica::{Effort, Exported, Extent, FrozenHead, HeadLoad, Now, Replica, decode_batches};
pub use segment::{Series, SummarySegment};
pub use stats::{Accuracy, DataStats, RangeStats};
pub use store::Resources;
