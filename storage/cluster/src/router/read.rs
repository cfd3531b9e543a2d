//! Finding the shards and the members for a read, and opening them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sonde_model::{CollectionId, DeviceSet, KeyRange, ShardId, TimeRange};

use super::Router;
use super::calls::unavailable;
use super::delivery;
use crate::catalog::{Catalog, Collection};
use crate::error::{Error, Result};
use crate::ids::{GroupId, NodeId};
use crate::raft::Group;
use crate::rpc::Method;
use crate::rpc::NodeReport;
use crate::shard::{Shard, ShardSnapshot};

/// A secondary that knows itself to be more entries behind than this defers to its primary.
const MAX_LAG: u64 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadFrom {
    /// Sees every write acknowledged before it began.
    #[default]
    Primary,
    /// May miss the latest writes, and needs no majority.
    Secondary,
}

/// The member that a shard is to be read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub shard: ShardId,
    pub node: NodeId,
    from: ReadFrom,
}

/// A replica that is as current as its [`Route`] asks.
pub struct ShardReader {
    shard: Arc<Shard>,
    collection: CollectionId,
    ranges: Vec<KeyRange>,
}

impl ShardReader {
    /// Fails whole with [`Error::Stale`], before any row, unless the shard owns every range. It shows
    /// nothing outside them.
    pub fn snapshot(&self) -> Result<ShardSnapshot<'_>> {
        self.shard.snapshot(self.collection, &self.ranges)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HasSubMillisecondTimes {
    shard: ShardId,
    collection: CollectionId,
}

impl Method for HasSubMillisecondTimes {
    const NAME: &str = "has-fine-times";
    type Response = bool;
}

impl HasSubMillisecondTimes {
    pub(crate) async fn handle(self, router: Router) -> Result<bool> {
        Ok(caught_up_primary(&router, self.shard).await?.has_fine_times(self.collection))
    }
}

impl Collection {
    /// The shards that may hold readings of `devices` within `time`, each with its chunks that may.
    pub fn target(&self, devices: &DeviceSet, time: TimeRange) -> Vec<(ShardId, Vec<KeyRange>)> {
        let wanted = match &self.spec {
            Some(spec) => spec.ranges(devices, time),
            None => vec![KeyRange::all()],
        };
        self.chunks.as_ref().map_or_else(Vec::new, |chunks| chunks.target(&wanted))
    }
}

/// Whether any reading's time has been finer than the millisecond that pipelines see.
pub async fn has_fine_times(router: &Router, collection: &Collection) -> Result<bool> {
    let mut retries = router.retries();
    // No shard refuses this question, so an old map would overlook a new one.
    router.latest_or_cached_catalog().await;
    'map: loop {
        let collection = delivery::cached_collection(router, collection)?;
        for (shard, _) in collection.target(&DeviceSet::all(), TimeRange::ALL) {
            let call = HasSubMillisecondTimes { shard, collection: collection.id };
            match router.call_primary(GroupId::Shard(shard), call).await {
                Ok(false) => {}
                Err(drained @ Error::Stale(_)) => {
                    retries.after(drained).await?;
                    continue 'map;
                }
                answer => return answer,
            }
        }
        return Ok(false);
    }
}

/// Chooses a member for a read's `attempt`, counted from 0. A secondary read prefers this node,
/// and after a failure tries the primary and the other secondaries in turn.
pub fn route(router: &Router, shard: ShardId, from: ReadFrom, attempt: usize) -> Result<Route> {
    let (group, catalog) = (GroupId::Shard(shard), router.catalog());
    let primary = router.primary(group);
    let mut secondaries = Vec::new();
    if from == ReadFrom::Secondary && (attempt.is_multiple_of(2) || primary.is_err()) {
        let serves =
            |report: &NodeReport| (!report.is_stopping && report.is_sound(group)).then_some(());
        secondaries.extend(router.host.peers.reports(serves).into_iter().map(|peer| peer.0));
        let first = shard.0 as usize % secondaries.len().max(1);
        secondaries.rotate_left(first);
        secondaries.splice(..0, router.node_id());
        let members = catalog.placement(group).map_or(&[][..], |at| &at.members);
        secondaries.retain(|&node| {
            members.iter().any(|member| member.node() == node)
                && primary.as_ref().ok() != Some(&node)
        });
    }
    match secondaries.get(attempt / 2 % secondaries.len().max(1)) {
        Some(&node) => Ok(Route { shard, node, from }),
        None => {
            let node = primary.map_err(|why| unavailable(group, why))?;
            Ok(Route { shard, node, from: ReadFrom::Primary })
        }
    }
}

/// Opens a shard that was routed to this node. It makes one attempt.
pub async fn read(
    router: &Router,
    route: Route,
    collection: CollectionId,
    ranges: Vec<KeyRange>,
) -> Result<ShardReader> {
    check_whole(router, collection, &ranges).await?;
    let shard = match route.from {
        ReadFrom::Primary => caught_up_primary(router, route.shard).await,
        ReadFrom::Secondary => secondary(router, route.shard, collection),
    };
    let shard = shard.map_err(|why| unavailable(GroupId::Shard(route.shard), why))?;
    Ok(ShardReader { shard, collection, ranges })
}

/// Refuses ranges that are known to lack readings.
async fn check_whole(router: &Router, collection: CollectionId, ranges: &[KeyRange]) -> Result<()> {
    let loss = |catalog: Arc<Catalog>| {
        let loss = catalog.loss_within(catalog.collection_with(collection).ok()?, ranges)?;
        Some(Error::Conflict(loss.explanation.clone()))
    };
    if loss(router.catalog()).is_none() {
        return Ok(());
    }
    // It may have just been accepted, through another node.
    loss(Box::pin(router.latest_or_cached_catalog()).await).map_or(Ok(()), Err)
}

/// This node's replica, if it is the primary, with every acknowledged write applied.
pub(crate) async fn caught_up_primary(router: &Router, shard: ShardId) -> Result<Arc<Shard>> {
    router.host.replicas.group(GroupId::Shard(shard))?.catch_up().await?;
    // Only now, since catching up may have replaced it.
    let (group, shard) = router.host.replicas.shard(shard)?;
    check_sound(&group).map(|()| shard)
}

fn secondary(router: &Router, id: ShardId, collection: CollectionId) -> Result<Arc<Shard>> {
    let (group, shard) = router.host.replicas.shard(id)?;
    match group.lag() {
        // It cannot tell whether it has missed a first write or a whole chunk's arrival.
        _ if !shard.collections().contains(&collection) => {}
        _ if (group.is_damaged() || router.host.replicas.shortage().is_some())
            && router.primary(group.id).is_ok_and(|it| Some(it) != router.node_id()) => {}
        Some(lag) if lag > MAX_LAG && router.primary(group.id).is_ok() => {}
        Some(_) if group.voters().contains(&group.member) => {
            return check_sound(&group).map(|()| shard);
        }
        _ => {}
    }
    Err(Error::Unavailable("the secondary has not caught up".into()))
}

fn check_sound(group: &Group) -> Result<()> {
    group.fault().map_or(Ok(()), |why| Err(Error::Unavailable(format!("a replica failed: {why}"))))
}
