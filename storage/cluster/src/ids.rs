//! The names of nodes, Raft groups and their members, and new ObjectIds.

use std::fmt;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bson::DateTime;
use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use sonde_model::ShardId;

/// A data folder's number in its cluster, from 1 up. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u32);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum GroupId {
    Catalog,
    Shard(ShardId),
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Catalog => f.write_str("the catalog"),
            Self::Shard(shard) => write!(f, "shard {shard}"),
        }
    }
}

/// One stay of a node in a group. A node that leaves and comes back has forgotten its log and its
/// vote, so Raft must take it for someone else: the stamp tells the two apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct MemberId(pub u64);

impl MemberId {
    pub fn new(node: NodeId, stamp: u32) -> Self {
        Self(u64::from(stamp) << 32 | u64::from(node.0))
    }

    pub fn node(self) -> NodeId {
        NodeId(self.0 as u32)
    }

    pub fn stamp(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// As `ObjectId::new`, which panics on a clock before 1970 or after 2106. Here the seconds wrap.
pub fn new_object_id() -> ObjectId {
    static PROCESS: LazyLock<[u8; 5]> = LazyLock::new(rand::random);
    static COUNTER: AtomicU32 = AtomicU32::new(0);
    let [_, count @ ..] = COUNTER.fetch_add(1, Relaxed).to_be_bytes();
    ObjectId::from_parts((DateTime::now().timestamp_millis() / 1000) as u32, *PROCESS, count)
}
