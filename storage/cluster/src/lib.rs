//! Shards and the catalog as Raft groups on many nodes, and the router over them.
//!
//! A [`Node`] hosts members of groups: of the **catalog**, which is the map of the cluster, and of
//! the **shards**, which hold data. A node's members share one log and one fsync. That log is the
//! only write-ahead log: a write is acknowledged once a majority has it there and the primary has
//! applied it. A flush is Raft's snapshot, and lets the log be trimmed.
//!
//! Applying an entry is deterministic. It succeeds, or is refused as it would be on every member,
//! or meets a local fault, which stops that member alone.
//!
//! Each folder imports only from those above it:
//!
//! | Folder | Job |
//! |---|---|
//! | `memory` | The node's memory budget |
//! | `rpc` | The one way in which nodes call each other |
//! | `raft` | A replicated state machine, of any kind |
//! | `catalog` | The state machine of nodes, placements, collections and chunks |
//! | `shard` | The state machine of one shard's data |
//! | `host` | What this node holds: its folder, its replicas, and their flushes |
//! | `router` | Finds a chunk's shard and that shard's primary, sends, and retries |
//! | `admin` | What an operator asks for: collections, chunks, nodes, status |
//! | `data` | Writes to a collection, and small reads from its shards' primaries. Start at [`data::write_readings`] |
//! | `control` | Placement, balancing, migrations, expiry and repair: decisions, and the loops that apply them |
//! | `node` | Start-up, joining, shutdown, backups and recovery |

pub mod admin;
mod catalog;
pub mod clock;
mod control;
pub mod data;
mod disk_space;
mod error;
mod host;
mod ids;
pub mod memory;
mod node;
pub mod panics;
mod raft;
mod record;
mod router;
pub mod rpc;
mod shard;
pub mod version;

pub use admin::{ClusterStatus, GroupStatus, MemberStatus, NodeStatus, Role, ShardStatus};
pub use catalog::{Balancing, Change, EndedMigration, Migration, ShardRecord, ZoneRange};
pub use catalog::{Catalog, Collection, MAX_REPLICAS, MAX_SHARDS, NodeRecord};
pub use catalog::{Entity, Loss, Record, References};
pub use control::balancer;
pub use data::{OnMismatch, Revision, Staging, Swap, SwapOptions};
pub use error::{Error, Result};
pub use host::folder::request_admin_reset;
pub use host::{Host, Latency, Protocol, Traffic, TrafficMeter, Unflushed, Writing};
pub use ids::{Epoch, GroupId, NodeId};
pub use node::recover::{Survivor, recover};
pub use node::{Node, NodeOptions, backup};
pub use router::read::{has_fine_times, read, route};
pub use router::{ChunkStats, ReadFrom, Retries, Route, Router, ShardReader, WriteConcern, weigh};
pub use shard::{Changed, ChunkLoad, Fence, Partition, ShardSnapshot};
pub use shard::{Corrections, CorrectionsBuilder, Identity, InsertGuard};
pub use sonde_engine::{Damage, DataStats, encode_batch};
