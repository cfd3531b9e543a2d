//! The state of the cluster, as its nodes tell it now.

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::DateTime;
use futures::future::join_all;
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use sonde_engine::{DataStats, Replica};
use sonde_model::{CollectionId, ShardId};

use super::warnings;
use crate::catalog::{Catalog, NodeRecord, Placement, ShardRecord};
use crate::clock;
use crate::error::Result;
use crate::ids::{GroupId, MemberId, NodeId};
use crate::router::Router;
use crate::router::stats::ChunkStats;
use crate::router::stats::FetchChunkStats;
use crate::rpc::Method;
use crate::rpc::StoppedReplica;

/// Counting may scan an hour, so only a few shards do it at once.
const COUNTS_AT_ONCE: usize = 4;
const MAX_LISTED_DAMAGE: usize = 10;

#[derive(Clone, Debug)]
pub struct ClusterStatus {
    pub catalog: Arc<Catalog>,
    pub nodes: Vec<NodeStatus>,
    pub catalog_group: GroupStatus,
    pub shards: Vec<ShardStatus>,
    /// Each with the command that mends it.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct NodeStatus {
    pub record: NodeRecord,
    pub is_up: bool,
    /// `None` while it is down.
    pub version: Option<String>,
    /// What its wall clock said, unless it is down.
    pub clock: Option<DateTime>,
    /// Of shards.
    pub replicas: usize,
    pub primaries: usize,
}

#[derive(Clone, Debug)]
pub struct ShardStatus {
    pub id: ShardId,
    pub zone: Option<String>,
    pub is_draining: bool,
    pub group: GroupStatus,
    pub chunks: usize,
    /// Empty if no member answered.
    pub collections: Vec<(CollectionId, DataStats)>,
    /// Why its counts may be too low, if no primary gave them.
    pub uncounted: Option<String>,
    /// Readings a second, over the last ten seconds.
    pub writes: f64,
}

#[derive(Clone, Debug)]
pub struct GroupStatus {
    /// It rises with each election.
    pub term: u64,
    pub members: Vec<MemberStatus>,
}

#[derive(Clone, Debug)]
pub struct MemberStatus {
    pub node: NodeId,
    pub address: String,
    pub role: Role,
    pub is_voter: bool,
    /// How many committed log entries it has not applied.
    pub lag: Option<u64>,
    /// What stopped it, and the remedy.
    pub fault: Option<String>,
    /// What it cannot read, though it runs.
    pub damage: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Primary,
    Secondary,
    /// It is being brought up to date, and has no vote yet.
    Learner,
    Stopped,
    Down,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Secondary => "secondary",
            Self::Learner => "learner",
            Self::Stopped => "stopped",
            Self::Down => "down",
        }
    }
}

impl GroupStatus {
    pub fn primary(&self) -> Option<&MemberStatus> {
        self.members.iter().find(|member| member.role == Role::Primary)
    }

    pub fn voters(&self) -> impl Iterator<Item = &MemberStatus> {
        self.members.iter().filter(|member| member.is_voter)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Describe;

#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    running: Vec<Running>,
    stopped: Vec<StoppedReplica>,
    /// Why it has started no replica.
    waiting: Option<String>,
    version: Option<String>,
    clock: Option<DateTime>,
}

#[derive(Serialize, Deserialize)]
struct Running {
    group: GroupId,
    member: MemberId,
    leads: bool,
    term: u64,
    committed: u64,
    applied: u64,
    voters: Vec<MemberId>,
    damage: Vec<String>,
}

impl Method for Describe {
    const NAME: &str = "describe";
    type Response = Description;
}

impl Describe {
    pub(crate) async fn handle(self, router: Router) -> Result<Description> {
        let running = router.host.replicas.groups().into_iter().map(|group| Running {
            group: group.id,
            member: group.member,
            leads: group.leads().is_some(),
            term: group.term(),
            committed: group.committed(),
            applied: group.applied(),
            voters: group.voters(),
            damage: describe_damage(&router.catalog(), group.machine().replica()),
        });
        let (running, stopped) = (running.collect(), router.host.replicas.stopped());
        let version = Some(env!("CARGO_PKG_VERSION").into());
        let waiting = router.host.state.waiting.lock().clone();
        Ok(Description { running, stopped, waiting, version, clock: Some(clock::now()) })
    }
}

fn describe_damage(catalog: &Catalog, replica: &Replica) -> Vec<String> {
    let unmended = replica.read_failure().map(|why| {
        format!(
            "a block ({why}). Keep its files: it is copied from another replica, or else its \
             readings are salvaged. If this stays, see \"A damaged block\" in the runbook"
        )
    });
    let lost = replica.lost_segments();
    let more = lost.len().checked_sub(MAX_LISTED_DAMAGE).filter(|&it| it > 0);
    let listed = lost.iter().take(MAX_LISTED_DAMAGE).map(|it| catalog.describe_damage(it));
    unmended
        .into_iter()
        .chain(listed)
        .chain(more.map(|more| format!("{more} more segments")))
        .collect()
}

/// It waits for no election: what cannot be asked just now shows as down.
pub async fn status(router: &Router) -> ClusterStatus {
    // A count that met the caller's deadline would pass for an empty shard.
    let router = &router.until(None);
    let mut status = with_counts(router, roles(router).await, true).await;
    status.warnings.extend(warnings::of_load(&status));
    status
}

/// Adds to [`roles`] the counts that take no merging. A reading that was sent again
/// counts again, until its hour is compacted.
pub async fn with_rough_counts(router: &Router, roles: ClusterStatus) -> ClusterStatus {
    with_counts(router, roles, false).await
}

async fn with_counts(router: &Router, mut status: ClusterStatus, is_exact: bool) -> ClusterStatus {
    let shards = stream::iter(std::mem::take(&mut status.shards));
    let counted = shards.map(|shard| count(router, shard, is_exact));
    status.shards = counted.buffered(COUNTS_AT_ONCE).collect().await;
    status
}

/// [`status`] without the counts, which can take a while.
pub async fn roles(router: &Router) -> ClusterStatus {
    let catalog = router.latest_or_cached_catalog().await;
    let describe = async |id| Some((id, router.call(id, Describe).await.ok()?));
    let told = join_all(catalog.nodes.iter().map(|node| describe(node.id))).await;
    let told: BTreeMap<_, _> = told.into_iter().flatten().collect();
    let group = |id| group_status(catalog.placement(id), &catalog, &told);
    let chunks = || catalog.collections.iter().flat_map(|it| &it.chunks).flat_map(|it| it.chunks());
    let shard = |&ShardRecord { id, ref zone, is_draining }| ShardStatus {
        id,
        zone: zone.clone(),
        is_draining,
        group: group(GroupId::Shard(id)),
        chunks: chunks().filter(|chunk| chunk.shard == id).count(),
        collections: Vec::new(),
        uncounted: None,
        writes: 0.0,
    };
    let shards: Vec<_> = catalog.shards.iter().map(shard).collect();
    let node = |record: &NodeRecord| {
        let members = shards.iter().flat_map(|shard| &shard.group.members);
        let held = members.filter(|member| member.node == record.id);
        NodeStatus {
            record: record.clone(),
            is_up: told.contains_key(&record.id),
            version: told.get(&record.id).and_then(|node| node.version.clone()),
            clock: told.get(&record.id).and_then(|node| node.clock),
            replicas: held.clone().count(),
            primaries: held.filter(|member| member.role == Role::Primary).count(),
        }
    };
    let (nodes, catalog_group) =
        (catalog.nodes.iter().map(node).collect(), group(GroupId::Catalog));
    let wrong_cluster = router.host.state.check_own_cluster().err().map(|error| error.to_string());
    let mut status = ClusterStatus { catalog, nodes, catalog_group, shards, warnings: vec![] };
    status.warnings = wrong_cluster.into_iter().chain(warnings::of(&status)).collect();
    status.warnings.extend(router.host.explain_full(|_| true));
    for node in &status.catalog.nodes {
        let waiting = told.get(&node.id).and_then(|told| told.waiting.as_ref());
        status.warnings.extend(waiting.map(|why| format!("{} is waiting: {why}", node.address)));
    }
    status
}

async fn count(router: &Router, mut shard: ShardStatus, is_exact: bool) -> ShardStatus {
    let mut members: Vec<_> = shard.group.members.iter().collect();
    members.sort_by_key(|member| (member.role, member.lag));
    shard.uncounted = Some(match shard.group.primary() {
        Some(primary) => format!("shard {} does not answer on {}", shard.id, primary.address),
        None => format!("shard {} has no primary", shard.id),
    });
    for member in members.into_iter().filter(|member| member.role <= Role::Secondary) {
        let call =
            FetchChunkStats { shard: shard.id, generation: router.catalog().generation, is_exact };
        if let Ok(chunks) = router.call(member.node, call).await {
            let mut tallies = BTreeMap::<_, DataStats>::new();
            for ChunkStats { collection, weight, .. } in chunks {
                *tallies.entry(collection).or_default() += weight.stats.totals;
                shard.writes += weight.writes[0];
            }
            shard.collections = tallies.into_iter().collect();
            shard.uncounted.take_if(|_| member.role == Role::Primary);
            break;
        }
    }
    shard
}

fn group_status(
    placement: Option<&Placement>,
    catalog: &Catalog,
    told: &BTreeMap<NodeId, Description>,
) -> GroupStatus {
    let Some(placement) = placement else { return GroupStatus { term: 0, members: Vec::new() } };
    let running = |member: MemberId| {
        let mut all = told.get(&member.node())?.running.iter();
        all.find(|each| (each.group, each.member) == (placement.group, member))
    };
    let latest =
        placement.all().filter_map(running).max_by_key(|it| (it.term, it.leads, it.committed));
    let member = |id: MemberId| {
        let is_voter = latest.is_none_or(|latest| latest.voters.contains(&id));
        let stopped = told.get(&id.node()).map(|node| {
            node.stopped.iter().find(|each| (each.group, each.member) == (placement.group, id))
        });
        let role = match (running(id), stopped) {
            (_, None) => Role::Down,
            (_, Some(Some(_))) => Role::Stopped,
            _ if latest.is_some_and(|latest| latest.leads && latest.member == id) => Role::Primary,
            (Some(_), _) if is_voter => Role::Secondary,
            _ => Role::Learner,
        };
        Some(MemberStatus {
            node: id.node(),
            address: catalog.node(id.node())?.address.clone(),
            role,
            is_voter,
            lag: latest
                .zip(running(id))
                .map(|(latest, own)| latest.committed.saturating_sub(own.applied)),
            fault: stopped.flatten().map(|stopped| stopped.why.clone()),
            damage: running(id).map(|it| it.damage.clone()).unwrap_or_default(),
        })
    };
    let mut members: Vec<_> = placement.all().filter_map(member).collect();
    members.sort_by_key(|member| member.node);
    GroupStatus { term: latest.map_or(0, |latest| latest.term), members }
}
