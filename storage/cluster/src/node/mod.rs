//! Starts and stops a node, takes and restores backups, and recovers a cluster from one node.
//!
//! [`Node::open`] locks the data folder, learns the node's identity (from the folder, by joining, or
//! by founding a cluster), starts the replicas that the catalog places here, and spawns the flush
//! scheduler and the controller. The caller then serves [`Node::endpoint`] to the other nodes.

pub mod backup;
mod endpoint;
mod join;
pub(crate) mod recover;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use sonde_engine::Resources;
use tokio::task::{AbortHandle, JoinHandle};

use crate::catalog::CatalogCache;
use crate::control::{self, Controller};
use crate::disk_space::DiskSpace;
use crate::error::{Error, Result, blocking};
use crate::host::folder::{self, Folder};
use crate::host::{Disk, FlushScheduler, Host, Replicas};
use crate::memory::{MemoryBudget, Pressure};
use crate::raft::{ClientSession, Log};
use crate::router::Router;
use crate::rpc::{Connection, Endpoint, GrpcTransport, Peers, Transport, Witness};

/// More than the log of a full head, after which that log is trimmed.
const MAX_LOG_BUFFER_BYTES: u64 = 16 << 20;

#[derive(Clone, Debug)]
pub struct NodeOptions {
    /// A router keeps only temporary files there.
    pub data: PathBuf,
    /// Where others reach this node.
    pub address: String,
    /// Other nodes' addresses. With none, an empty folder founds a new cluster.
    pub join: Vec<String>,
    pub zone: Option<String>,
    /// A shard's replicas are kept in different racks.
    pub rack: Option<String>,
    /// The cluster versions that it can take part in.
    pub versions: RangeInclusive<u32>,
    pub is_router_only: bool,
    /// These two shape a new cluster, and mean nothing to an existing one.
    pub shards: u32,
    pub replicas: u32,
    pub memory: u64,
    /// Where the process reports how much of that it has taken.
    pub pressure: Pressure,
    /// Sets the whole cluster's.
    pub chunk_size: Option<u64>,
    /// Writes stop when less of the disk is free. By default it suits the memory and the disk.
    pub disk_reserve: Option<u64>,
    /// The share of its time that it spends looking for damaged blocks.
    pub scrub_percent: u32,
}

impl NodeOptions {
    /// For a node that nothing else will call.
    pub fn alone(data: PathBuf, shards: u32, memory: u64) -> Self {
        let (address, join) = ("127.0.0.1:0".into(), Vec::new());
        Self {
            data,
            address,
            join,
            zone: None,
            rack: None,
            versions: crate::version::supported(),
            is_router_only: false,
            shards,
            replicas: 1,
            memory,
            pressure: Pressure::default(),
            chunk_size: None,
            disk_reserve: None,
            scrub_percent: 1,
        }
    }
}

pub struct Node {
    router: Router,
    flush_scheduler: JoinHandle<()>,
    controller: AbortHandle,
    end: Shared<BoxFuture<'static, Result<()>>>,
}

impl Node {
    /// Locks the data folder and recovers it, or joins or founds a cluster. It does not wait for
    /// other members, which cannot call until [`Self::endpoint`] is served.
    pub async fn open(options: NodeOptions) -> Result<Self> {
        Self::open_with(options, Arc::new(GrpcTransport::default())).await
    }

    /// The same, with the transport for its calls to other nodes.
    pub async fn open_with(options: NodeOptions, transport: Arc<dyn Transport>) -> Result<Self> {
        let others = options.join.iter().filter(|seed| **seed != options.address);
        let seeds =
            others.map(|seed| Connection::new(&*transport, seed)).collect::<Result<Vec<_>>>()?;
        let memory = MemoryBudget::new(options.memory, options.pressure.clone());
        let (disk, catalog) = if options.is_router_only {
            (None, join::join(&seeds, &options, None).await?)
        } else {
            let folder = Folder::lock(&options.data)?;
            let (node, catalog) = join::identify(&folder, &options, &seeds, &*transport).await?;
            folder.make_private()?;
            let resources = Resources::new(memory.cache());
            let room =
                Arc::new(DiskSpace::new(&options.data, options.disk_reserve, options.memory));
            let most = (room.max_unflushed_bytes() / 2).min(MAX_LOG_BUFFER_BYTES);
            let buffer_bytes = memory.log_buffer().min(most as usize);
            let log = Log::open(&folder.log(), &resources, buffer_bytes)?;
            let incarnations = folder.begin_incarnation().await?;
            (Some(Disk { node, incarnations, resources, log, room, folder }), catalog)
        };
        if options.join.is_empty() && catalog.shards.len() != options.shards as usize {
            let shards = catalog.shards.len();
            tracing::info!("keeping the cluster's {shards} shards: --shards shapes only a new one");
        }
        let scratch = options.data.join(folder::SCRATCH);
        std::fs::create_dir_all(&scratch).map_err(Error::storage)?;

        let own = disk.as_ref().map(|disk| disk.node);
        let witness = match disk.as_ref().and_then(|disk| Some((disk, *disk.incarnations.last()?)))
        {
            Some((disk, start)) => {
                Witness::new(start, disk.log.count_syncs(start), disk.folder.witness()?)
            }
            None => Witness::default(),
        };
        let (cluster, versions) = (catalog.cluster_id.clone(), options.versions.clone());
        let peers = Arc::new(Peers::new(cluster, own, versions, witness, transport));
        let cache = CatalogCache::new(catalog);
        let replicas = Arc::new(Replicas::new(disk, peers.clone(), cache.clone()));
        let flush_scheduler = Arc::new(FlushScheduler::new(
            replicas.clone(),
            memory.heads(),
            memory.pressure.clone(),
        ));
        let NodeOptions { address, zone, rack, chunk_size, scrub_percent, .. } = options;
        let router = Router::new(Arc::new(Host {
            address,
            memory,
            scratch,
            cache,
            peers,
            flush_scheduler: flush_scheduler.clone(),
            replicas,
            session: ClientSession::new(),
            handlers: Default::default(),
            traffic: Default::default(),
            state: Default::default(),
            ping_now: Default::default(),
            backups: Default::default(),
            expiry_clock: Default::default(),
        }));
        endpoint::serve_methods(&router);
        let flush_scheduler = tokio::spawn(flush_scheduler.run());
        let controller =
            Controller { router: router.clone(), zone, rack, chunk_size, scrub_percent };
        controller.open().await.inspect_err(|_| router.host.flush_scheduler.stop())?;
        let controller = tokio::spawn(controller.run(seeds));
        let (controller, end) = (controller.abort_handle(), controller);
        let end = end.map(|ended| ended.map_err(Error::storage)?).boxed().shared();
        Ok(Self { router, flush_scheduler, controller, end })
    }

    pub fn router(&self) -> Router {
        self.router.clone()
    }

    /// Answers other nodes. It must be served at this node's address.
    pub fn endpoint(&self) -> Arc<dyn Endpoint> {
        self.router.host.clone()
    }

    /// Fetches the catalog's latest changes from every node that answers a ping.
    pub async fn catch_up(&self) {
        control::ping_all(&self.router).await;
    }

    /// Resolves only if the node should exit: it has been retired, or cannot go on. A fault in one
    /// replica stops only that replica.
    pub async fn end(&self) -> Result<()> {
        self.end.clone().await
    }

    /// The first step of a clean stop, while the peer service still runs: other nodes take over
    /// the groups that this one leads. It goes on routing.
    pub async fn transfer_leadership(&self) {
        control::transfer_leadership(&self.router).await;
    }

    /// Flushes and stops. The folder is free again once every [`Router`] has been dropped too.
    pub async fn shutdown(self) -> Result<()> {
        let node = self.router.host;
        self.controller.abort();
        self.end.await.ok();
        node.flush_scheduler.stop();
        self.flush_scheduler.await.map_err(Error::storage)?;
        let flushed = node.flush_scheduler.flush_all(false).await;
        node.replicas.shutdown().await;
        node.handlers.clear();
        flushed?;
        blocking(move || node.replicas.disk.iter().try_for_each(|disk| disk.log.reclaim())).await
    }
}
