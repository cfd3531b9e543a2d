//! The names of nodes, Raft groups and their members, and the epochs of consumers.

use std::fmt;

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
pub struct MemberId(pub u64);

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

/// Orders the owners of a partition: whoever gains it has a higher epoch than whoever had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    /// The source's [`crate::Source::era`].
    pub era: u32,
    /// The consumer group's, which rises whenever a partition moves to another node.
    pub generation: i32,
    /// Orders the turns that one node has within a generation, as when it restarts.
    pub turn: i64,
}
