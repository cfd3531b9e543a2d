//! Shards and the catalog as Raft groups on many nodes, and the router over them.
//!
//! A [`Node`] hosts members of groups: of the **catalog**, which records nodes, placements,
//! collections, chunks, sources and jobs, and of the **shards**, which hold data. A node's members
//! share one log and one fsync. That log is the only write-ahead log: a write is acknowledged once
//! a majority has it there and the primary has applied it, and a flush, which is Raft's snapshot,
//! lets the log be trimmed.
//!
//! The [`Router`] splits each batch by its cached chunk map, and sends each part to the shard's
//! primary, again and again through an election. The map is only advice, though: what a shard owns
//! is part of the shard's own replicated state, checked as each entry is applied.
//!
//! Applying an entry is deterministic. It succeeds, or is refused as it would be on every member,
//! or meets a local fault, which stops that member alone.
//!
//! ```text
//! peers <- raft <- catalog, shard <- members, upkeep, balancer <- router <- steward <- service <- node
//! ```

mod backup;
#[doc(hidden)]
pub mod balancer;
mod catalog;
mod error;
mod expiry_clock;
mod folder;
mod ids;
mod join;
mod latency;
mod members;
pub mod memory;
mod node;
mod peers;
mod permissions;
mod raft;
mod record;
mod room;
mod router;
mod service;
mod shard;
mod standing;
mod steward;
mod upkeep;

pub use backup::{Backup, BackupFile, BackupWriter, Contents, Piece, Restored, restore};
pub use catalog::{ALL_DATABASES, Right, User, UserChange};
pub use catalog::{Balancing, Migration, Move, ShardRecord, ZoneRange};
pub use catalog::{Catalog, Collection, Job, MAX_REPLICAS, MAX_SHARDS, NodeRecord, Source};
pub use error::{Error, Result};
pub use folder::request_admin_reset;
pub use ids::{GroupId, NodeId, new_object_id};
pub use latency::Latency;
pub use node::{Node, NodeOptions};
pub use peers::Frames;
pub use peers::wire::peer_server::PeerServer;
pub use router::{ChunkWeight, Draft, ReadFrom, Retries, Route, Router, ShardReader, WriteConcern};
pub use router::{ClusterStatus, GroupStatus, MemberStatus, NodeStatus, Role, ShardStatus};
pub use router::{Door, Traffic, Unflushed, Writing};
pub use router::{Revision, Swap};
pub use service::{PeerService, Service};
pub use shard::{Corrections, CorrectionsBuilder, Identity, InsertGuard};
pub use shard::{Epoch, Fence, Partition, ShardSnapshot, Weight};
pub use sonde_engine::{Tally, encode_batch};
