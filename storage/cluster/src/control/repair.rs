//! Mends this node's replicas that are damaged, or that a fault has stopped.
//!
//! | If the group has | The replica is |
//! |---|---|
//! | Another member that is sound | Replaced with a copy of that one's |
//! | No other member, or only damaged ones | Salvaged: all that can be read is copied, and the rest is marked as lost. The primary then writes again what another can read |
//! | Other members that are down | Left as it is, until they are back |
//!
//! Either way it runs on until its replacement has been checked. After a salvage the damaged files are
//! kept too, for as long as anything is marked as lost.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryFutureExt};
use serde::{Deserialize, Serialize};

use crate::clock::{self, Instant};
use crate::data::damage::rewrite_from_others;
use crate::error::{Error, Result, blocking};
use crate::host::Disk;
use crate::ids::{GroupId, MemberId, NodeId};
use crate::raft::{FilePiece, Group, Replacement, StateMachine};
use crate::router::Router;
use crate::rpc::{Method, Responses};
use crate::shard::Shard;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The pause after an attempt doubles from the first to the second, while the replica stays unsound.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(300)];

/// Asks a member for its replica's files, once it has applied so many entries.
#[derive(Serialize, Deserialize)]
pub(crate) struct FetchReplica {
    group: GroupId,
    entries: u64,
}

impl Method for FetchReplica {
    const NAME: &str = "fetch-replica";
    type Response = FilePiece;
}

impl FetchReplica {
    pub(crate) fn handle(self, router: Router) -> Responses<FilePiece> {
        let checkpoint = async move {
            let (group, disk) = (router.host.replicas.group(self.group)?, router.host.disk()?);
            group.await_applied_soon(self.entries).await?;
            if group.is_damaged() || !group.voters().contains(&group.member) {
                return Err(Error::Unavailable("the other replica is not whole either".into()));
            }
            disk.room.check_unexhausted(&router.host.address)?;
            group.flush().await?;
            group.checkpoint(disk.folder.new_checkpoint()?).await?.into_pieces()
        };
        checkpoint.try_flatten_stream().boxed()
    }
}

/// A member of this node that needs mending.
struct Unsound {
    group: GroupId,
    member: MemberId,
    running: Option<Arc<Group>>,
    /// Whether it has blocks that fail their checksums, and so is not salvaged yet.
    has_bad_blocks: bool,
}

pub(super) async fn run(router: &Router) -> Error {
    let Ok(disk) = router.host.disk() else { return std::future::pending().await };
    // When each group may next be tried, and how long the pause before that is.
    let mut attempts = BTreeMap::<GroupId, (Instant, Duration)>::new();
    loop {
        let unsound_replicas = unsound_replicas(router);
        attempts.retain(|group, (at, _)| {
            unsound_replicas.iter().any(|it| it.group == *group) || at.elapsed() < PAUSES[1]
        });
        for replica in unsound_replicas {
            let (group, last) = (replica.group, attempts.get(&replica.group).copied());
            if last.is_some_and(|(at, _)| Instant::now() < at) {
                continue;
            }
            match mend(router, disk, replica).await {
                Ok(false) => continue,
                Ok(true) => {}
                Err(error) => {
                    tracing::warn!("this node's replica of {group} is not mended yet: {error}")
                }
            }
            let pause = last.map_or(PAUSES[0], |(_, pause)| PAUSES[1].min(2 * pause));
            attempts.insert(group, (Instant::now() + pause, pause));
        }
        free_room(router, disk).await;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn unsound_replicas(router: &Router) -> Vec<Unsound> {
    let replicas = &router.host.replicas;
    let running =
        replicas.groups().into_iter().filter(|group| group.is_damaged()).map(|group| Unsound {
            group: group.id,
            member: group.member,
            has_bad_blocks: group.machine().replica().read_failure().is_some(),
            running: Some(group),
        });
    // One that has lost its files or its log is a new member's to replace.
    let stopped = replicas.stopped().into_iter().filter(|it| !it.is_lost).map(|it| Unsound {
        group: it.group,
        member: it.member,
        running: None,
        has_bad_blocks: it.is_damaged,
    });
    running.chain(stopped).collect()
}

/// Returns false if there is nothing to try just now.
async fn mend(router: &Router, disk: &Disk, replica: Unsound) -> Result<bool> {
    let Unsound { group, member, .. } = replica;
    let others = others(router, &replica);
    let sound = Vec::from_iter(others.iter().filter(|it| it.1 == Some(true)).map(|it| it.0));
    let can_salvage = replica.has_bad_blocks && others.iter().all(|it| it.1 == Some(false));
    if disk.room.shortage().is_some() {
        return Ok(false);
    } else if sound.is_empty() && !can_salvage {
        let primary = replica.running.filter(|it| it.leads().is_some() && !replica.has_bad_blocks);
        let (GroupId::Shard(shard), Some(primary)) = (group, primary) else { return Ok(false) };
        return rewrite_from_others(router, shard, &primary).await.map(|()| true);
    }
    let _hold = replica.running.as_ref().map(|group| group.hold_log());
    let failure = replica
        .running
        .as_ref()
        .and_then(|it| it.machine().replica().read_failure().map(String::from));
    failure
        .iter()
        .for_each(|why| tracing::warn!("this node's replica of {group} is damaged: {why}"));
    if sound.is_empty() {
        let aside = disk.folder.damaged(group).join(clock::object_id().to_hex());
        let replacement = salvage(router, disk, &replica).await?;
        fs::create_dir_all(disk.folder.damaged(group)).map_err(Error::storage)?;
        router.host.replicas.replace((group, member), replacement, Some(&aside)).await?;
        router.host.replicas.group(group)?.recover_alone().await?;
        tracing::warn!("salvaged what could be read of this node's replica of {group}");
    } else {
        let source = sound[clock::random::<u32>() as usize % sound.len()];
        let entries =
            disk.log.trimmed(group)?.max(replica.running.as_ref().map_or(0, |it| it.applied()));
        let pieces = router.open(source, FetchReplica { group, entries })?;
        let pieces = pieces.map(|piece| match disk.room.shortage() {
            Some(shortage) => Err(Error::DiskFull(shortage.explain("this node"))),
            None => piece,
        });
        let replacement =
            Replacement::receive(disk.folder.new_checkpoint()?, pieces, disk.resources.clone())
                .await?;
        router.host.replicas.replace((group, member), replacement, None).await?;
        tracing::info!("mended this node's replica of {group} from node {source}");
    }
    Ok(true)
}

/// The nodes of a group's other voters, each with whether its replica is sound, unless it is down.
fn others(router: &Router, replica: &Unsound) -> Vec<(NodeId, Option<bool>)> {
    let group = replica.group;
    let (catalog, reports) =
        (router.catalog(), router.host.peers.reports(|it| Some(it.is_sound(group))));
    let placed = || catalog.placement(group).into_iter().flat_map(|at| at.all()).collect();
    let nodes = replica
        .running
        .as_ref()
        .map_or_else(placed, |it| it.voters())
        .into_iter()
        .map(MemberId::node);
    let others = nodes.filter(|&node| Some(node) != router.node_id());
    others.map(|node| (node, reports.iter().find(|it| it.0 == node).map(|it| it.1))).collect()
}

async fn salvage(router: &Router, disk: &Disk, replica: &Unsound) -> Result<Replacement> {
    let checkpoint = match &replica.running {
        Some(group) => {
            // Entries that are replayed on the copy could need what it lacks.
            group.flush().await.ok();
            Some(group.checkpoint(disk.folder.new_checkpoint()?).await?)
        }
        None => None,
    };
    let stopped =
        || disk.replica_config(replica.group, router.host.cache.clone()).current(replica.member);
    let damaged = checkpoint.as_ref().map(|it| it.path().to_owned()).or_else(stopped);
    let damaged = damaged.ok_or_else(|| Error::storage("its files are gone"))?;
    let (path, resources) = (disk.folder.new_checkpoint()?, disk.resources.clone());
    blocking(move || Replacement::salvage(&damaged, path, &resources)).await
}

/// Deletes the damaged files of replicas that are whole again. A full node also deletes the collections
/// that have been dropped, since it may be too far behind its shards' logs to hear that from them.
async fn free_room(router: &Router, disk: &Disk) {
    let (catalog, is_full) = (router.catalog(), disk.room.shortage().is_some());
    for group in router.host.replicas.groups() {
        let aside = disk.folder.damaged(group.id);
        if !group.is_damaged() && aside.exists() {
            blocking(move || fs::remove_dir_all(aside).map_err(Error::storage)).await.ok();
        }
        if let Some(shard) = group.machine_as::<Shard>().filter(|_| is_full)
            && disk.room.check_unexhausted("").is_ok()
        {
            let dropped = Vec::from_iter(
                shard.collections().into_iter().filter(|&it| catalog.has_dropped(it)),
            );
            let delete = move || {
                Ok(dropped.into_iter().try_for_each(|it| shard.replica().delete_flushed(it))?)
            };
            blocking(delete).await.unwrap_or_else(|error| tracing::warn!("{}: {error}", group.id));
        }
    }
}
