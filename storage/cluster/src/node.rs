//! Starting and stopping a node.

use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use sonde_engine::Resources;
use tokio::task::{AbortHandle, JoinHandle};
use tonic::transport::ClientTlsConfig;

use crate::catalog::CatalogCache;
use crate::error::{Error, Result, blocking};
use crate::folder::{self, Folder};
use crate::join;
use crate::members::{Disk, Members};
use crate::memory::{MemoryBudget, Pressure};
use crate::peers::wire::peer_server::PeerServer;
use crate::peers::{Link, Peers};
use crate::raft::{Log, Tickets};
use crate::room::Room;
use crate::router::{Parts, Router};
use crate::service::{PeerService, Service};
use crate::steward::{self, Steward};
use crate::upkeep::Upkeep;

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
            is_router_only: false,
            shards,
            replicas: 1,
            memory,
            pressure: Pressure::default(),
            chunk_size: None,
            disk_reserve: None,
        }
    }
}

pub struct Node {
    router: Router,
    upkeep: JoinHandle<()>,
    steward: AbortHandle,
    end: Shared<BoxFuture<'static, Result<()>>>,
}

impl Node {
    /// Locks the data folder and recovers it, or joins or founds a cluster. It does not wait for
    /// other members, which cannot call until [`Self::peer_service`] is served.
    pub async fn open(options: NodeOptions) -> Result<Self> {
        Self::open_with_tls(options, None).await
    }

    /// `tls` is for its calls to other nodes. Whoever serves the peer service checks their calls.
    pub async fn open_with_tls(options: NodeOptions, tls: Option<ClientTlsConfig>) -> Result<Self> {
        let others = options.join.iter().filter(|seed| **seed != options.address);
        let seeds = others.map(|seed| Link::new(seed, tls.as_ref())).collect::<Result<Vec<_>>>()?;
        let memory = MemoryBudget::new(options.memory, options.pressure.clone());
        let (disk, catalog) = if options.is_router_only {
            (None, join::join(&seeds, &options, None).await?)
        } else {
            let folder = Folder::lock(&options.data)?;
            let (node, catalog) = join::identify(&folder, &options, &seeds).await?;
            folder.make_private()?;
            let resources = Resources::new(memory.cache());
            let room = Arc::new(Room::new(&options.data, options.disk_reserve, options.memory));
            let most = (room.max_unflushed_bytes() / 2).min(MAX_LOG_BUFFER_BYTES);
            let buffer_bytes = memory.log_buffer().min(most as usize);
            let log = Log::open(&folder.log(), &resources, buffer_bytes)?;
            let runs = folder.begin_run().await?;
            (Some(Disk { node, runs, resources, log, room, folder }), catalog)
        };
        if options.join.is_empty() && catalog.shards.len() != options.shards as usize {
            let shards = catalog.shards.len();
            tracing::info!("keeping the cluster's {shards} shards: --shards shapes only a new one");
        }
        let scratch = options.data.join(folder::SCRATCH);
        std::fs::create_dir_all(&scratch).map_err(Error::storage)?;

        let own = disk.as_ref().map(|disk| disk.node);
        let peers = Arc::new(Peers::new(catalog.cluster_id.clone(), own).with_tls(tls));
        let cache = CatalogCache::new(catalog);
        let members = Arc::new(Members::new(disk, peers.clone(), cache.clone()));
        let upkeep =
            Arc::new(Upkeep::new(members.clone(), memory.heads(), memory.pressure.clone()));
        let NodeOptions { address, zone, chunk_size, .. } = options;
        let (tickets, standing, wants_news) =
            (Tickets::new(), Default::default(), Default::default());
        let router = Router::new(Parts {
            address,
            memory,
            scratch,
            cache,
            peers,
            tickets,
            doors: Default::default(),
            standing,
            wants_news,
            backups: Default::default(),
            expiry_clock: Default::default(),
            upkeep: upkeep.clone(),
            members,
        });
        let upkeep = tokio::spawn(upkeep.run());
        let steward = Steward { router: router.clone(), zone, chunk_size };
        steward.open().await.inspect_err(|_| router.node.upkeep.stop())?;
        let steward = tokio::spawn(steward.run(seeds));
        let (steward, end) = (steward.abort_handle(), steward);
        let end = end.map(|ended| ended.map_err(Error::storage)?).boxed().shared();
        Ok(Self { router, upkeep, steward, end })
    }

    pub fn router(&self) -> Router {
        self.router.clone()
    }

    /// The gRPC service that other nodes call, which must be served at this node's address.
    pub fn peer_service(&self, services: Vec<Arc<dyn Service>>) -> PeerServer<PeerService> {
        PeerService::server(self.router(), services)
    }

    /// Fetches the catalog's latest changes from every node that answers a ping.
    pub async fn catch_up(&self) {
        steward::greet(&self.router).await;
    }

    /// Resolves only if the node should exit: it has been retired, or cannot go on. A fault in one
    /// replica stops only that replica.
    pub async fn end(&self) -> Result<()> {
        self.end.clone().await
    }

    /// The first step of a clean stop, while the peer service still runs: other nodes take over
    /// the groups that this one leads. It goes on routing.
    pub async fn step_aside(&self) {
        steward::step_aside(&self.router).await;
    }

    /// Flushes and stops. The folder is free again once every [`Router`] has been dropped too.
    pub async fn shutdown(self) -> Result<()> {
        let node = self.router.node;
        self.steward.abort();
        self.end.await.ok();
        node.upkeep.stop();
        self.upkeep.await.map_err(Error::storage)?;
        let flushed = node.upkeep.flush_all(false).await;
        node.members.shutdown().await;
        flushed?;
        blocking(move || node.members.disk.iter().try_for_each(|disk| disk.log.reclaim())).await
    }
}
