//! The members of Raft groups that this node hosts.

use std::collections::BTreeMap;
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
use crate::raft::{Group, Log, MakeMachine, ReplicaConfig};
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

pub(crate) struct Replicas {
    running: RwLock<BTreeMap<GroupId, Arc<Group>>>,
    stopped: Mutex<Vec<StoppedReplica>>,
    peers: Arc<Peers>,
    cache: CatalogCache,
    pub disk: Option<Disk>,
}

impl Replicas {
    pub fn new(disk: Option<Disk>, peers: Arc<Peers>, cache: CatalogCache) -> Self {
        Self { running: RwLock::default(), stopped: Mutex::default(), peers, cache, disk }
    }

    pub fn groups(&self) -> Vec<Arc<Group>> {
        self.running.read().values().cloned().collect()
    }

    pub fn stopped(&self) -> Vec<StoppedReplica> {
        self.stopped.lock().clone()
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
        let starts = new.filter_map(|new| Some(self.start(disk, new, wanted(new.group)?)));
        join_all(starts.collect::<Vec<_>>()).await;
        Ok(())
    }

    async fn start(&self, disk: &Disk, placement: &Placement, member: MemberId) {
        let (id, cache) = (placement.group, self.cache.clone());
        let make: MakeMachine = match id {
            GroupId::Catalog => {
                Box::new(move |replica| Arc::new(CatalogMachine::new(replica, cache.clone())))
            }
            GroupId::Shard(shard) => Box::new(move |replica| Arc::new(Shard::new(shard, replica))),
        };
        let (resources, room) = (disk.resources.clone(), disk.room.clone());
        let config = ReplicaConfig { path: disk.folder.group(id), resources, room, make };
        let ids = (member, placement.founder);
        match Group::start(id, ids, config, &disk.log, self.peers.clone()).await {
            Ok(group) => drop(self.running.write().insert(id, Arc::new(group))),
            Err(error) => {
                let is_lost = matches!(error, Error::DataFolder(_));
                self.note_stop(StoppedReplica {
                    group: id,
                    member,
                    why: error.to_string(),
                    is_lost,
                });
            }
        }
    }

    /// Stops each member that has met a fault, so that the others take over from it.
    pub async fn stop_faulty(&self) {
        for group in self.groups() {
            let Some(why) = group.fault() else { continue };
            self.note_stop(StoppedReplica {
                group: group.id,
                member: group.member,
                why,
                is_lost: false,
            });
            self.running.write().remove(&group.id);
            group.shutdown().await;
        }
    }

    fn note_stop(&self, mut stopped: StoppedReplica) {
        let StoppedReplica { group, why, is_lost, .. } = &stopped;
        let folder = self.disk.as_ref().map(|disk| disk.folder.group(*group)).unwrap_or_default();
        let members = self.cache.get().placement(*group).map_or(1, |at| at.all().count());
        let remedy = match (members > 2, is_lost) {
            (false, true) => {
                "no majority can replace it, so put its files back, or restore the whole cluster"
                    .into()
            }
            (false, false) => "no majority can replace it, so keep its files; mend the cause and \
                               restart the node, or restore the whole cluster"
                .into(),
            (true, true) => "it will be copied from the other replicas".into(),
            (true, false) => format!(
                "mend the cause and restart the node; if its files are damaged, first delete {} \
                 and it will be copied from the other replicas",
                folder.display()
            ),
        };
        stopped.why = format!("{why}; {remedy}");
        tracing::error!("this node's replica of {} has stopped: {}", stopped.group, stopped.why);
        self.stopped.lock().push(stopped);
    }

    pub async fn shutdown(&self) {
        let groups = std::mem::take(&mut *self.running.write());
        join_all(groups.values().map(|group| group.shutdown())).await;
    }
}
