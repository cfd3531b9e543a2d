//! The cluster's nodes, and which of them should hold each group.

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use sonde_model::ShardId;

use super::{Balancing, Catalog, ShardRecord};
use crate::error::{Error, Result};
use crate::ids::{GroupId, MemberId, NodeId};
use crate::{clock, version};

/// Each shard is a RocksDB, with its files and its threads' work.
pub const MAX_SHARDS: u32 = 256;
/// More would only slow writes down.
pub const MAX_REPLICAS: u32 = 7;

/// Small enough to move in seconds, and large enough that a terabyte has few chunks.
const CHUNK_SIZE: u64 = 64 << 20;

/// A node with data. Routers are not recorded.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub id: NodeId,
    pub address: String,
    pub zone: Option<String>,
    #[serde(default)]
    pub rack: Option<String>,
    /// The newest cluster version that it can take part in, or 0 until it has said.
    #[serde(default)]
    pub version: u32,
    /// It is forgotten once every group has retired it. Until then it goes on voting.
    pub is_leaving: bool,
    /// What it chose when it asked to join, so that asking again makes no second node.
    pub(crate) token: ObjectId,
    /// The id of its latest start. A folder that does not list it is an older copy.
    #[serde(rename = "run")]
    pub(crate) incarnation: Option<ObjectId>,
}

/// Where a group should be. The group's primary changes its Raft membership to match.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub group: GroupId,
    /// The one member that may begin the group's log.
    pub founder: MemberId,
    /// The first should be the primary.
    pub members: Vec<MemberId>,
    /// These keep their data until the group has done without them.
    pub retiring: Vec<MemberId>,
}

impl Placement {
    pub fn new(group: GroupId, founder: MemberId) -> Self {
        Self { group, founder, members: vec![founder], retiring: Vec::new() }
    }

    pub fn all(&self) -> impl Iterator<Item = MemberId> {
        self.members.iter().chain(&self.retiring).copied()
    }

    pub fn member_on(&self, node: NodeId) -> Option<MemberId> {
        self.all().find(|member| member.node() == node)
    }
}

impl Catalog {
    /// A new cluster's, with everything on its first node.
    pub(crate) fn first(
        address: String,
        zone: Option<String>,
        shards: u32,
        replicas: u32,
    ) -> Result<Self> {
        if !(1..=MAX_SHARDS).contains(&shards) {
            return Err(Error::Invalid(format!("--shards must be from 1 to {MAX_SHARDS}")));
        }
        let token = clock::object_id();
        let shard = |id| ShardRecord { id: ShardId(id), zone: None, is_draining: false };
        let mut catalog = Self {
            cluster_id: token.to_hex(),
            shards: (0..shards).map(shard).collect(),
            shards_made: shards,
            cluster_version: version::FIRST,
            expiry_time: Some(clock::now()),
            balancing: Balancing { chunk_size: CHUNK_SIZE, ..Balancing::default() },
            ..Self::default()
        };
        set_replicas(&mut catalog, replicas)?;
        join(&mut catalog, token, address, zone, None);
        let founder = MemberId::new(catalog.nodes[0].id, 0);
        let groups = [GroupId::Catalog].into_iter();
        let groups = groups.chain(catalog.shards.iter().map(|shard| GroupId::Shard(shard.id)));
        catalog.placements = groups.map(|group| Placement::new(group, founder)).collect();
        Ok(catalog)
    }

    pub fn node(&self, id: NodeId) -> Option<&NodeRecord> {
        self.nodes.iter().find(|node| node.id == id)
    }

    /// The newest cluster version that all nodes have, and at least the current one.
    pub(crate) fn common_version(&self) -> u32 {
        self.nodes.iter().map(|node| node.version).min().unwrap_or(0).max(self.cluster_version)
    }

    pub fn is_replicated(&self, shard: ShardId) -> bool {
        self.placement(GroupId::Shard(shard)).is_some_and(|at| at.all().count() > 1)
    }

    pub(crate) fn placement(&self, group: GroupId) -> Option<&Placement> {
        self.placements.iter().find(|placement| placement.group == group)
    }
}

pub(super) fn node_mut(catalog: &mut Catalog, id: NodeId) -> Result<&mut NodeRecord> {
    let missing = || Error::NotFound(format!("there is no node {id}; see `sonde node list`"));
    catalog.nodes.iter_mut().find(|node| node.id == id).ok_or_else(missing)
}

/// A new node at an old one's address is that one with an empty disk, so it replaces it.
pub(super) fn join(
    catalog: &mut Catalog,
    token: ObjectId,
    address: String,
    zone: Option<String>,
    rack: Option<String>,
) {
    if catalog.nodes.iter().any(|node| node.token == token) {
        return;
    }
    catalog.nodes.iter_mut().for_each(|node| node.is_leaving |= node.address == address);
    catalog.nodes_joined += 1;
    let id = NodeId(catalog.nodes_joined);
    catalog.nodes.push(NodeRecord {
        id,
        address,
        zone,
        rack,
        version: 0,
        is_leaving: false,
        token,
        incarnation: None,
    });
    forget_departed(catalog);
}

pub(super) fn remove_node(catalog: &mut Catalog, id: NodeId) -> Result<()> {
    node_mut(catalog, id)?.is_leaving = true;
    if catalog.nodes.iter().all(|node| node.is_leaving) {
        let message = "that is the last node; start another with --join, then remove this one";
        return Err(Error::Conflict(message.into()));
    }
    let staying =
        |zone| catalog.nodes.iter().any(|it| !it.is_leaving && it.zone.as_ref() == Some(zone));
    let mut zones =
        catalog.shards.iter().filter_map(|shard| Some((shard.id, shard.zone.as_ref()?)));
    let own = catalog.node(id).and_then(|node| node.zone.as_ref());
    if let Some((shard, zone)) = zones.find(|&(_, zone)| own == Some(zone) && !staying(zone)) {
        return Err(Error::Conflict(format!(
            "that is the last node of the zone {zone:?}, which shard {shard} must stay in; \
             start another with --zone, or run `sonde shard drain {shard}` first"
        )));
    }
    forget_departed(catalog);
    Ok(())
}

pub(super) fn set_replicas(catalog: &mut Catalog, replicas: u32) -> Result<()> {
    if !(1..=MAX_REPLICAS).contains(&replicas) {
        return Err(Error::Invalid(format!("a shard can have 1 to {MAX_REPLICAS} replicas")));
    }
    catalog.replicas = replicas;
    Ok(())
}

pub(super) fn place(
    catalog: &mut Catalog,
    generation: u32,
    placements: Vec<Placement>,
) -> Result<()> {
    if generation != catalog.generation {
        return Err(Error::Conflict("the cluster changed during the planning".into()));
    }
    catalog.placements = placements;
    Ok(())
}

pub(super) fn retire(catalog: &mut Catalog, group: GroupId, members: &[MemberId]) {
    for placement in catalog.placements.iter_mut().filter(|placement| placement.group == group) {
        placement.retiring.retain(|member| !members.contains(member));
    }
    forget_departed(catalog);
}

pub(super) fn forget_departed(catalog: &mut Catalog) {
    let is_needed = |id| catalog.placements.iter().any(|group| group.member_on(id).is_some());
    catalog.nodes.retain(|node| !node.is_leaving || is_needed(node.id));
}
