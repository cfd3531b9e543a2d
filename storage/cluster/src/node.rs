//! Starting and stopping a node.

use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, select_all, try_join_all};
use sonde_engine::Resources;

use crate::catalog::{Change, NodeRecord};
use crate::error::{Error, Result, blocking};
use crate::folder::Folder;
use crate::members::{CatalogMember, Members, ShardMember};
use crate::raft::Log;
use crate::router::Router;
use crate::upkeep::Upkeep;

/// Each shard is a RocksDB, with its files and its threads' work.
const MAX_SHARDS: u32 = 256;

// Shares of `--memory`, in percent. The log has two buffers.
const HEADS_SHARE: u64 = 35;
const CACHE_SHARE: u64 = 12;
const LOG_BUFFER_SHARE: u64 = 3;

#[derive(Clone, Debug)]
pub struct NodeOptions {
    pub data: PathBuf,
    /// Where others reach this node.
    pub address: String,
    /// These two shape a new cluster, and mean nothing to an existing one.
    pub shards: u32,
    pub replicas: u32,
    pub memory: u64,
}

pub struct Node {
    router: Router,
    upkeep: Shared<BoxFuture<'static, Result<()>>>,
}

impl Node {
    /// Locks the data folder and recovers it. The node is ready when this returns.
    pub async fn open(options: NodeOptions) -> Result<Self> {
        let NodeOptions { data, address, shards, replicas, memory } = options;
        if !(1..=MAX_SHARDS).contains(&shards) || replicas == 0 {
            let limits =
                format!("--shards must be from 1 to {MAX_SHARDS}, and --replicas at least 1");
            return Err(Error::Invalid(limits));
        }
        let share = |percent: u64| (memory / 100 * percent) as usize;
        let folder = Folder::open(&data)?;
        let resources = Resources::new(share(CACHE_SHARE));
        let log = Log::open(&folder.log(), &resources, share(LOG_BUFFER_SHARE).min(64 << 20))?;

        let catalog = CatalogMember::start(&folder, &log, &resources).await?;
        let cluster_id = folder.identity.cluster_id.clone();
        catalog.change(Change::Found { cluster_id, shards, replicas }).await?;
        let node = NodeRecord { id: folder.identity.node_id, address };
        catalog.change(Change::SetNode { node }).await?;
        let ids = catalog.catalog().shards.clone();
        if ids.len() != shards as usize {
            tracing::info!(
                "keeping the cluster's {} shards: --shards shapes only a new one",
                ids.len()
            );
        }
        let starts = ids.into_iter().map(|id| ShardMember::start(id, &folder, &log, &resources));
        let shards = try_join_all(starts).await?;
        folder.sync()?;

        let members = Arc::new(Members { catalog, shards, log, folder });
        members.finish_drops().await?;
        members.abandon_drafts().await?;
        let upkeep = Arc::new(Upkeep::new(members.clone(), share(HEADS_SHARE)));
        let task = tokio::spawn(upkeep.clone().run()).map(|run| run.map_err(Error::storage)?);
        Ok(Self { router: Router { members, upkeep, memory }, upkeep: task.boxed().shared() })
    }

    pub fn router(&self) -> Router {
        self.router.clone()
    }

    /// Resolves only if a fault has stopped part of the node, which should then exit.
    pub async fn failure(&self) -> Error {
        let groups = select_all(self.router.members.groups().map(|group| group.stopped().boxed()));
        tokio::select! {
            biased;
            (error, ..) = groups => error,
            Err(error) = self.upkeep.clone() => error,
        }
    }

    /// Flushes and stops. The folder is free again once every [`Router`] has been dropped too.
    pub async fn shutdown(self) -> Result<()> {
        let Router { members, upkeep, .. } = self.router;
        upkeep.stop();
        self.upkeep.await?;
        upkeep.flush_all().await?;
        try_join_all(members.groups().map(|group| group.shutdown())).await?;
        blocking(move || members.log.reclaim()).await
    }
}
