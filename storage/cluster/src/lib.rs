//! Shards and the catalog as Raft groups, and the router over them.
//!
//! A [`Node`] hosts a member of the **catalog**, which records nodes, shards, collections, chunks
//! and sources, and a member of each **shard**, which holds data. All groups share one log and one
//! fsync. That log is the only write-ahead log: a write is acknowledged once it is committed there
//! and applied to the shard's head, and a flush, which is Raft's snapshot, lets the log be trimmed.
//!
//! The [`Router`] splits each batch by the catalog's chunk map. The map is only advice, though:
//! what a shard owns is part of the shard's own replicated state, checked as each entry is applied.
//!
//! Applying an entry is deterministic. It succeeds, or is refused as it would be on every member,
//! or meets a local fault, which stops the group and is reported by [`Node::failure`].

mod catalog;
mod error;
mod folder;
mod members;
mod node;
mod raft;
mod record;
mod router;
mod shard;
mod upkeep;

pub use catalog::{Catalog, Collection, Job, NodeRecord, Source};
pub use error::{Error, Result};
pub use node::{Node, NodeOptions};
pub use router::{Draft, Router, ShardReader, ShardStatus};
pub use shard::ShardSnapshot;
pub use sonde_engine::{Tally, encode_batch};
