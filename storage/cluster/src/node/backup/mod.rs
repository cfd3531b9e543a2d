//! Copies a running cluster into a folder, and makes a new cluster of such a folder.
//!
//! ```text
//! hold moves ── catalog ── a checkpoint of each shard ── catalog ── release ── read the files
//! ```
//!
//! Shards are copied at different instants, which is sound for two reasons. No chunk moves in
//! between, so each is in exactly one copy. And sources' and jobs' progress is from the first
//! catalog, so the shards have all that it counts, and what they have beyond it is only stored or
//! run again. All else is from the second catalog, which knows every collection and epoch that a
//! shard may have met.
//!
//! The hold and the checkpoints are leases, which lapse when the node that takes the backup falls
//! silent. Safety does not rest on them: the two catalogs show whether a chunk has moved.

mod calls;
mod manifest;
mod restore;
mod take;
mod target;
mod writer;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) use self::calls::{Checkpoint, ReadPiece, Renew, Verify};
pub use self::restore::{Restored, restore};
pub use self::take::{Backup, backup};
pub use self::writer::BackupWriter;

/// The file that holds the catalog. Each shard's files are in a folder of its own.
const CATALOG: &str = "catalog";

/// What a backup consists of.
#[derive(Clone, Debug)]
pub struct Contents {
    /// The storage format of its files.
    pub format: u64,
    pub cluster_id: String,
    /// It has every write that was acknowledged before this.
    pub taken_at: bson::DateTime,
    pub files: Vec<BackupFile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackupFile {
    /// Within the backup's folder.
    pub path: String,
    pub bytes: u64,
}

/// The next bytes of one file. An empty file has one empty piece.
#[derive(Clone, Debug)]
pub struct Piece {
    pub path: String,
    pub data: Bytes,
    /// Of `data`, from the node that read it.
    pub crc32: u32,
}

fn shard_folder(shard: sonde_model::ShardId) -> String {
    format!("shard-{shard}/")
}
