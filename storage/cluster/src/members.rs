//! The members of Raft groups that this node hosts.

use std::path::PathBuf;
use std::sync::Arc;

use sonde_engine::{Replica, Resources};
use sonde_model::ShardId;
use tokio::sync::watch;

use crate::catalog::{Catalog, CatalogMachine, Change};
use crate::error::{Error, Result, blocking};
use crate::folder::Folder;
use crate::raft::{Group, GroupId, Log, Refusal, Reply};
use crate::record;
use crate::shard::{Command, Shard};

pub(crate) struct CatalogMember {
    pub group: Group,
    pub current: watch::Receiver<Arc<Catalog>>,
}

pub(crate) struct ShardMember {
    pub group: Group,
    pub shard: Arc<Shard>,
}

pub(crate) struct Members {
    pub catalog: CatalogMember,
    /// Indexed by shard id.
    pub shards: Vec<ShardMember>,
    pub log: Log,
    /// Last, so that the lock outlives the databases.
    pub folder: Folder,
}

async fn open_replica(path: PathBuf, resources: &Resources) -> Result<Replica> {
    let resources = resources.clone();
    blocking(move || Ok(Replica::open(&path, &resources)?)).await
}

impl CatalogMember {
    pub async fn start(folder: &Folder, log: &Log, resources: &Resources) -> Result<Self> {
        let replica = open_replica(folder.catalog(), resources).await?;
        let (sender, current) = watch::channel(Arc::default());
        let machine = Arc::new(CatalogMachine { replica, current: sender });
        let group = Group::start(GroupId::Catalog, folder.identity.node_id, log, machine).await?;
        Ok(Self { group, current })
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.current.borrow().clone()
    }

    pub async fn change(&self, change: Change) -> Result<()> {
        accepted(self.group.propose(record::encode(&change, &[])?.into()).await?)
    }
}

impl ShardMember {
    pub async fn start(
        id: ShardId,
        folder: &Folder,
        log: &Log,
        resources: &Resources,
    ) -> Result<Self> {
        let shard = Arc::new(Shard::new(id, open_replica(folder.shard(id), resources).await?));
        let node = folder.identity.node_id;
        Ok(Self { group: Group::start(GroupId::Shard(id), node, log, shard.clone()).await?, shard })
    }

    pub async fn command(&self, command: &Command) -> Result<()> {
        accepted(self.group.propose(record::encode(command, &[])?.into()).await?)
    }
}

pub(crate) fn accepted(reply: Reply) -> Result<()> {
    reply.map_err(|refusal| match refusal {
        Refusal::Error(error) => error,
        Refusal::Unadopted => Error::Unavailable("the shard is not ready; try again".into()),
    })
}

impl Members {
    pub fn shard(&self, id: ShardId) -> Result<&ShardMember> {
        let member = self.shards.get(id.0 as usize);
        member.ok_or_else(|| Error::NotFound(format!("there is no shard {id}; see `sonde status`")))
    }

    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.shards.iter().map(|member| &member.group).chain([&self.catalog.group])
    }

    /// Deletes the drafts whose writers ended with the last run of this node.
    pub async fn abandon_drafts(&self) -> Result<()> {
        for member in self.shards.iter().filter(|member| member.shard.has_drafts()) {
            member.command(&Command::Abandon { draft: None }).await?;
        }
        Ok(())
    }

    /// Deletes the data of collections that the catalog has dropped, also after a crash between
    /// the two.
    pub async fn finish_drops(&self) -> Result<()> {
        let catalog = self.catalog.catalog();
        for member in &self.shards {
            for collection in member.shard.collections() {
                if catalog.has_dropped(collection) {
                    member.command(&Command::Drop { collection }).await?;
                }
            }
        }
        Ok(())
    }
}
