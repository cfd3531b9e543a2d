//! Makes a new cluster of one stopped node's folder, when most of the others are gone for good.
//!
//! 1. Each replica applies all of its log.
//! 2. The new catalog is fitted to what the replicas hold, and stored as the plan.
//! 3. Each replica takes the plan's ranges, and becomes its shard's only member.
//!
//! No node starts from the folder in between, and each step may be repeated. The new cluster has a new
//! id, and tells any node that calls it by the old one to stop.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use sonde_engine::Resources;
use sonde_model::{KeyRange, ShardId};

use crate::catalog::{self, Catalog, CatalogCache, Holdings};
use crate::disk_space::DiskSpace;
use crate::error::{Error, Result};
use crate::host::Disk;
use crate::host::folder::{self, Folder};
use crate::ids::{GroupId, MemberId};
use crate::raft::{self, Log, StateMachine};
use crate::shard::Shard;
use crate::version;

const MEMORY_BYTES: usize = 64 << 20;

/// What a recovery starts from.
pub struct Survivor {
    /// The addresses of the nodes that it does without.
    pub others: Vec<String>,
    /// The shards that it has a replica of, and those that it has none of.
    pub kept: Vec<ShardId>,
    pub lost: Vec<ShardId>,
}

/// `announce` is called before anything changes, and may stop it by returning false. `detach` is as for a
/// restore. Returns the new catalog.
pub async fn recover(
    data: &Path,
    announce: impl FnOnce(&Survivor) -> bool,
    detach: impl Fn(&mut Catalog) -> Result<()>,
) -> Result<Option<Catalog>> {
    let no_node = || {
        Error::DataFolder(format!(
            "{} is no node's folder; give the --data of a data node",
            data.display()
        ))
    };
    if !data.join(folder::IDENTITY).exists() {
        return Err(no_node());
    }
    let folder = Folder::lock_or(data, "is in use by a running node; stop it, and run this again")?;
    let interrupted = folder.recovery_plan();
    let (node, copy) = match interrupted.clone() {
        Some(plan) => (plan.nodes.first().ok_or_else(no_node)?.id, plan),
        None => folder.owner()?.ok_or_else(no_node)?,
    };
    version::check(&version::supported(), copy.cluster_version)?;
    let is_here = |&shard: &ShardId| folder.group(GroupId::Shard(shard)).is_dir();
    let (kept, lost) = copy.shards.iter().map(|shard| shard.id).partition(is_here);
    let others =
        copy.nodes.iter().filter(|it| it.id != node).map(|it| it.address.clone()).collect();
    if !announce(&Survivor { others, kept, lost }) {
        return Ok(None);
    }

    let resources = Resources::new(MEMORY_BYTES);
    let log = Log::open(&folder.log(), &resources, MEMORY_BYTES / 8)?;
    let room = Arc::new(DiskSpace::new(data, None, MEMORY_BYTES as u64));
    let disk = Disk { node, incarnations: Vec::new(), resources, log, room, folder };
    let plan = match interrupted {
        Some(plan) => plan,
        None => {
            disk.folder.save_identity(node, &copy).await?;
            disk.folder.note_recovery(None).await?;
            let mut plan = plan(&disk, copy).await?;
            detach(&mut plan)?;
            disk.folder.note_recovery(Some(&plan)).await?;
            plan
        }
    };
    fail::fail_point!("recover-after-plan");
    for placement in &plan.placements {
        take_over(&disk, &plan, (placement.group, placement.founder)).await?;
    }
    disk.folder.claim(node, &plan).await?;
    disk.folder.make_private()?;
    disk.folder.end_recovery().map(|()| Some(plan))
}

async fn replay(
    disk: &Disk,
    cache: &CatalogCache,
    ids: (GroupId, MemberId),
) -> Result<Option<(Arc<dyn StateMachine>, bool)>> {
    let replayed =
        raft::replay_alone(ids, disk.replica_config(ids.0, cache.clone()), &disk.log).await;
    replayed.map_err(|why| {
        disk.folder.problem(format!(
            "has a replica of {} that cannot be read ({why}); to do without it, move {} elsewhere and \
             run this again",
            ids.0,
            disk.folder.group(ids.0).display()
        ))
    })
}

fn as_shard(machine: Arc<dyn StateMachine>) -> Option<Arc<Shard>> {
    (machine as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()
}

async fn plan(disk: &Disk, copy: Catalog) -> Result<Catalog> {
    // The catalog's replica may be ahead of the node's copy, and then offers itself to this.
    let cache = CatalogCache::new(copy);
    let own = |group| Some((group, cache.get().placement(group)?.member_on(disk.node)?));
    let is_here = |ids: &(GroupId, MemberId)| disk.folder.group(ids.0).is_dir();
    if let Some(ids) = own(GroupId::Catalog).filter(is_here) {
        replay(disk, &cache, ids).await?;
    }
    let (mut kept, mut holdings) = (BTreeSet::new(), Holdings::new());
    for id in Vec::from_iter(cache.get().shards.iter().map(|shard| shard.id)) {
        let Some(ids) = own(GroupId::Shard(id)).filter(is_here) else { continue };
        if let Some((machine, is_whole)) = replay(disk, &cache, ids).await? {
            kept.insert(id);
            holdings.extend(as_shard(machine).filter(|_| is_whole).map(|it| (id, it.holdings())));
        }
    }
    if cache.get().node(disk.node).is_none() {
        return Err(disk.folder.problem("is of a node that was removed; use another node's"));
    }
    catalog::recovered(Catalog::clone(&cache.get()), disk.node, &kept, &holdings)
}

/// A group that the plan begins anew has another member, of which there is no log.
async fn take_over(disk: &Disk, plan: &Catalog, ids: (GroupId, MemberId)) -> Result<()> {
    let cache = CatalogCache::new(Catalog::default());
    let machine = replay(disk, &cache, ids).await?.and_then(|(machine, _)| as_shard(machine));
    let (Some(shard), GroupId::Shard(id)) = (machine, ids.0) else {
        return Ok(());
    };
    for collection in plan.collections.iter() {
        let ranges = collection.chunks.iter().flat_map(|map| map.on(id)).cloned().collect();
        shard.assume_ownership(collection.id, KeyRange::union(ranges));
    }
    raft::flush_changed(&*shard)?;
    drop(shard);
    let path = disk.replica_config(ids.0, cache).current(ids.1);
    let path = path.ok_or_else(|| Error::storage("a replica has gone"))?;
    raft::bootstrap(ids, path, &disk.resources, &disk.log).await
}
