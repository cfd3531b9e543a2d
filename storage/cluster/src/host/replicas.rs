//! The members of Raft groups that this node hosts.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use bson::oid::ObjectId;
use futures::future::join_all;
use parking_lot::{Mutex, RwLock};
use sonde_engine::Resources;
use sonde_model::ShardId;

use crate::catalog::{Catalog, CatalogCache, CatalogMachine, Placement};
use crate::disk_space::{DiskSpace, Shortage};
use crate::error::{Error, Result};
use crate::host::folder::Folder;
use crate::ids::{GroupId, MemberId, NodeId};
use crate::raft::{Group, Log, MakeMachine, Replacement, ReplicaConfig};
use crate::rpc::{Peers, StoppedReplica};
use crate::shard::Shard;

/// What a node has unless it is only a router.
pub(crate) struct Disk {
    pub node: NodeId,
    /// Each start of the node, this one last.
    pub incarnations: Vec<ObjectId>,
    pub resources: Resources,
    pub log: Log,
    pub room: Arc<DiskSpace>,
    /// Last, so that the lock outlives the databases.
    pub folder: Folder,
}

impl Disk {
    pub fn replica_config(&self, group: GroupId, cache: CatalogCache) -> ReplicaConfig {
        let make: MakeMachine = match group {
            GroupId::Catalog => {
                Box::new(move |replica| Arc::new(CatalogMachine::new(replica, cache.clone())))
            }
            GroupId::Shard(shard) => Box::new(move |replica| Arc::new(Shard::new(shard, replica))),
        };
        let (resources, room) = (self.resources.clone(), self.room.clone());
        ReplicaConfig { path: self.folder.group(group), resources, room, make }
    }
}

pub(crate) struct Replicas {
    running: RwLock<BTreeMap<GroupId, Arc<Group>>>,
    stopped: Mutex<Vec<StoppedReplica>>,
    /// Held while members start, stop or get another replica.
    changing: tokio::sync::Mutex<()>,
    peers: Arc<Peers>,
    cache: CatalogCache,
    pub disk: Option<Disk>,
}

impl Replicas {
    pub fn new(disk: Option<Disk>, peers: Arc<Peers>, cache: CatalogCache) -> Self {
        Self {
            running: RwLock::default(),
            stopped: Mutex::default(),
            changing: Default::default(),
            peers,
            cache,
            disk,
        }
    }

    pub fn groups(&self) -> Vec<Arc<Group>> {
        self.running.read().values().cloned().collect()
    }

    pub fn stopped(&self) -> Vec<StoppedReplica> {
        self.stopped.lock().clone()
    }

    /// The groups whose replicas run, but have damaged blocks.
    pub fn damaged(&self) -> Vec<GroupId> {
        self.groups().iter().filter(|group| group.is_damaged()).map(|group| group.id).collect()
    }

    pub fn shortage(&self) -> Option<Shortage> {
        self.disk.as_ref()?.room.shortage()
    }

    pub fn group(&self, id: GroupId) -> Result<Arc<Group>> {
        let running = self.running.read().get(&id).cloned();
        running.ok_or_else(|| Error::Unavailable("the node asked has no replica of it".into()))
    }

    /// Whether this node is the group's primary.
    pub fn leads(&self, id: GroupId) -> bool {
        self.group(id).is_ok_and(|group| group.leads().is_some())
    }

    pub fn shard(&self, id: ShardId) -> Result<(Arc<Group>, Arc<Shard>)> {
        let group = self.group(GroupId::Shard(id))?;
        let shard = group.machine_as().ok_or_else(|| Error::storage("a group is no shard"))?;
        Ok((group, shard))
    }

    /// Starts the members that the catalog places here, and deletes those that it has retired.
    /// The catalog is saved first, so that no later start acts on an older one.
    pub async fn follow(&self, catalog: &Arc<Catalog>) -> Result<()> {
        let Some(disk) = &self.disk else { return Ok(()) };
        let _alone = self.changing.lock().await;
        disk.folder.save_catalog(catalog).await?;
        let wanted = |group| catalog.placement(group)?.member_on(disk.node);
        self.stopped.lock().retain(|stopped| wanted(stopped.group) == Some(stopped.member));
        for group in self.groups().iter().filter(|group| wanted(group.id) != Some(group.member)) {
            self.running.write().remove(&group.id);
            group.shutdown().await;
        }
        for group in disk.folder.groups().into_iter().filter(|&group| wanted(group).is_none()) {
            disk.log.forget(group).await?;
            disk.folder.delete(group).await?;
            tracing::info!("deleted this node's retired replica of {group}");
        }
        let is_new = |placement: &&Placement| {
            let is_stopped = self.stopped.lock().iter().any(|each| each.group == placement.group);
            !is_stopped && self.group(placement.group).is_err()
        };
        let new = catalog.placements.iter().filter(is_new);
        let starts = new
            .filter_map(|new| Some(self.start(disk, new.group, (wanted(new.group)?, new.founder))));
        join_all(starts.collect::<Vec<_>>()).await;
        Ok(())
    }

    /// `ids` are the member, and its group's founder.
    async fn start(&self, disk: &Disk, group: GroupId, ids: (MemberId, MemberId)) {
        let config = disk.replica_config(group, self.cache.clone());
        match Group::start(group, ids, config, &disk.log, self.peers.clone()).await {
            Ok(started) => drop(self.running.write().insert(group, Arc::new(started))),
            Err(error) => {
                let (why, is_lost) = (error.to_string(), matches!(error, Error::DataFolder(_)));
                self.note_stop(StoppedReplica {
                    group,
                    member: ids.0,
                    why,
                    is_lost,
                    is_damaged: !is_lost,
                });
            }
        }
    }

    /// Restarts a member on another replica, and moves the old one `aside` if that is given.
    pub async fn replace(
        &self,
        (group, member): (GroupId, MemberId),
        replacement: Replacement,
        aside: Option<&Path>,
    ) -> Result<()> {
        let (_alone, catalog) = (self.changing.lock().await, self.cache.get());
        let placement = catalog.placement(group).filter(|at| at.all().any(|it| it == member));
        let Some((disk, placement)) = self.disk.as_ref().zip(placement) else { return Ok(()) };
        let running = self.running.write().remove(&group);
        if let Some(running) = running {
            running.shutdown().await;
        }
        let installed = match disk.log.trimmed(group) {
            Ok(trimmed) if trimmed <= replacement.entries => {
                replacement.install(&disk.replica_config(group, self.cache.clone()), member, aside)
            }
            _ => Err(Error::Conflict("the log has been trimmed past the copy".into())),
        };
        self.stopped.lock().retain(|stopped| stopped.group != group);
        self.start(disk, group, (member, placement.founder)).await;
        installed
    }

    /// Stops each member that has met a fault, so that the others take over from it.
    pub async fn stop_faulty(&self) {
        let _alone = self.changing.lock().await;
        for group in self.groups() {
            let Some(why) = group.fault() else { continue };
            let is_damaged = group.machine().replica().read_failure().is_some();
            self.note_stop(StoppedReplica {
                group: group.id,
                member: group.member,
                why,
                is_lost: false,
                is_damaged,
            });
            self.running.write().remove(&group.id);
            group.shutdown().await;
        }
    }

    fn note_stop(&self, mut stopped: StoppedReplica) {
        let members = self.cache.get().placement(stopped.group).map_or(1, |at| at.all().count());
        let remedy = match (members, stopped.is_lost) {
            (3.., true) | (2.., false) => "keep its files: it will be copied from another replica",
            (_, true) => {
                "no majority can replace it, so put its files back, or run `sonde recover`"
            }
            (_, false) => {
                "it has no other replica, so keep its files. If they cannot be salvaged, mend the \
                 cause and restart the node, or restore a backup"
            }
        };
        stopped.why = format!("{}; {remedy}", stopped.why);
        tracing::error!("this node's replica of {} has stopped: {}", stopped.group, stopped.why);
        self.stopped.lock().push(stopped);
    }

    pub async fn shutdown(&self) {
        let groups = std::mem::take(&mut *self.running.write());
        join_all(groups.values().map(|group| group.shutdown())).await;
    }
}
