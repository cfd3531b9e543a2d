//! Reads a running cluster as the pieces of a backup, and makes a cluster or a collection of those.
//! The `sonde-backup` crate keeps them.
//!
//! ```text
//! hold moves ── catalog ── a checkpoint of each shard ── catalog ── release ── export each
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
mod collection;
mod restore;
mod take;
mod target;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_engine::Extent;
use sonde_model::ShardId;

pub(crate) use self::calls::{Checkpoint, Export, Renew};
pub use self::collection::{PlainCollection, RestoreStep, Stored};
pub use self::restore::{NewCluster, read_catalog};
pub use self::take::{Backup, take};
use crate::error::Result;
pub use crate::host::folder::FORMAT;
use crate::record;

/// Which cluster a backup is of, and when.
#[derive(Clone, Debug)]
pub struct Contents {
    /// The storage format of its pieces.
    pub format: u64,
    pub cluster_id: String,
    /// It has every write that was acknowledged before this.
    pub taken_at: bson::DateTime,
}

/// What a piece holds. Backups store it, by the names of its variants and fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Catalog,
    /// A page of a shard's state and its plain documents.
    State(ShardId),
    Readings(ShardId, Extent),
    /// A file of a shard's RocksDB, which is what format 2 kept.
    File(ShardId, String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Piece {
    /// With the CRC-32 of its data, from the node that read it.
    New(Part, Bytes, u32),
    /// The part at this place among those of the previous backup.
    Unchanged(usize),
}

impl Piece {
    fn new(part: Part, data: impl Into<Bytes>) -> Self {
        let data = data.into();
        let crc32 = crc32fast::hash(&data);
        Self::New(part, data, crc32)
    }
}

impl Part {
    pub fn shard(&self) -> Option<ShardId> {
        match self {
            Self::Catalog => None,
            Self::State(shard) | Self::Readings(shard, _) | Self::File(shard, _) => Some(*shard),
        }
    }

    pub fn encode(&self) -> Result<Bytes> {
        record::wrap(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        record::unwrap(bytes)
    }
}
