//! Spreads background work, such as jobs, over the data nodes, and runs this node's share.
//!
//! Only the catalog's primary assigns work, so nodes that disagree on who is up cannot fight over
//! it. A node that has lost some may not know yet. Each assignment raises the work's epoch, and
//! both the catalog and the output's shard refuse an older one.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use sonde_cluster::clock::Instant;
use sonde_cluster::rpc::Method;
use sonde_cluster::{Catalog, Entity, Error as Cluster, GroupId, NodeId, Router};
use sonde_model::ShardId;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use crate::error::{Error, ErrorKind, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// A call to the catalog that takes longer is made by a node that has been cut off.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(3);

/// A log index for each shard.
pub type LogIndexes = Vec<(ShardId, u64)>;

pub fn index_of(indexes: &LogIndexes, shard: ShardId) -> u64 {
    indexes.iter().find(|it| it.0 == shard).map_or(0, |it| it.1)
}

/// A record in the catalog of work that one node does at a time.
pub trait Assigned: Entity {
    /// Never reused.
    fn id(&self) -> u32;
    fn name(&self) -> &str;
    fn epoch(&self) -> u32;
    fn runner(&self) -> Option<NodeId>;
    fn reassigned(self, epoch: u32, runner: NodeId) -> Self;

    /// Whether it still exists, and has not been assigned again since this copy was read.
    fn is_current(&self, catalog: &Catalog) -> bool {
        catalog.record::<Self>(self.name()).is_some_and(|known| known.epoch() == self.epoch())
    }

    /// The `latest` record, unless it is of another epoch than this.
    fn same_epoch(&self, latest: Option<Self>) -> Result<Self, Cluster> {
        let fenced =
            || Cluster::Conflict(format!("the {} was dropped, or a newer run has it", Self::KIND));
        latest.filter(|latest| latest.epoch() == self.epoch()).ok_or_else(fenced)
    }
}

/// Does the work of one record, in one epoch.
pub trait Worker: Send + Sync + 'static {
    type Record: Assigned;

    fn record(&self) -> &Self::Record;
    /// If it ends, the work starts again in a new epoch.
    fn run(self: Arc<Self>) -> BoxFuture<'static, ()>;
}

type Start<W> = Box<dyn Fn(<W as Worker>::Record) -> Result<W> + Send + Sync>;

pub struct Scheduler<W: Worker> {
    pub router: Router,
    start: Start<W>,
    /// By the record's id. `None` once the node is stopping.
    running: Mutex<Option<BTreeMap<u32, Running<W>>>>,
}

struct Running<W> {
    worker: Arc<W>,
    task: JoinHandle<()>,
}

impl<W: Worker> Scheduler<W> {
    pub fn new(
        router: Router,
        start: impl Fn(W::Record) -> Result<W> + Send + Sync + 'static,
    ) -> Self {
        Self { router, start: Box::new(start), running: Mutex::new(Some(BTreeMap::new())) }
    }

    /// Follows the catalog, and which nodes are up, until the node stops.
    pub async fn run(self: Arc<Self>) {
        let mut catalog = self.router.watch_catalog();
        let mut last_error = None;
        loop {
            let outcome = self.assign_all().await.and(self.reconcile().await);
            let error = outcome.err().map(|error| error.to_string());
            if let Some(why) = error.as_ref().filter(|_| error != last_error) {
                tracing::warn!("cannot start the {}s: {why}", W::Record::KIND);
            }
            last_error = error;
            if let Ok(Err(_)) = tokio::time::timeout(POLL_INTERVAL, catalog.changed()).await {
                return;
            }
        }
    }

    pub fn leads_catalog(&self) -> bool {
        self.router.primary(GroupId::Catalog).is_ok_and(|it| Some(it) == self.router.node_id())
    }

    /// On the catalog's primary, gives each record to its preferred node among those that are up.
    async fn assign_all(&self) -> Result<()> {
        let catalog = self.router.catalog();
        if !self.leads_catalog() {
            return Ok(());
        }
        let up = catalog.nodes.iter().filter(|node| !node.is_leaving && self.router.is_up(node.id));
        let up = Vec::from_iter(up.map(|node| node.id));
        for record in Vec::from_iter(catalog.records::<W::Record>()) {
            if let Some(node) =
                preferred_node(record.id(), &up).filter(|&it| Some(it) != record.runner())
            {
                self.assign(record, node).await?;
            }
        }
        Ok(())
    }

    /// Gives it to a node under a new epoch, which fences whoever ran it before. `None` if it has
    /// been dropped or assigned since `record` was read.
    async fn assign(&self, record: &W::Record, node: NodeId) -> Result<Option<W::Record>> {
        let assign = |catalog: &Catalog, old| {
            Ok(Some(record.same_epoch(old)?.reassigned(catalog.next_id(), node)))
        };
        match self.brief_router().update_record(record.name(), assign).await {
            Err(Cluster::Conflict(_)) => return Ok(None),
            outcome => outcome?,
        }
        Ok(self
            .router
            .catalog()
            .record::<W::Record>(record.name())
            .filter(|it| it.runner() == Some(node))
            .cloned())
    }

    /// Starts and stops workers until they are those that the cached catalog gives this node.
    async fn reconcile(&self) -> Result<()> {
        let mut running = self.running.lock().await;
        let (Some(running), Some(own)) = (running.as_mut(), self.router.node_id()) else {
            return Ok(());
        };
        let catalog = self.router.catalog();
        let lost = running.extract_if(.., |_, it| {
            it.task.is_finished() || !it.worker.record().is_current(&catalog)
        });
        stop(lost.map(|(_, running)| running).collect()).await;
        for record in
            Vec::from_iter(catalog.records::<W::Record>().filter(|it| it.runner() == Some(own)))
        {
            // A new epoch fences what this node had in flight before a restart, and it comes
            // with the latest progress, which pings do not carry.
            if !running.contains_key(&record.id())
                && let Some(record) = self.assign(record, own).await?
            {
                let worker = Arc::new((self.start)(record)?);
                let task = tokio::spawn(worker.clone().run());
                running.insert(worker.record().id(), Running { worker, task });
            }
        }
        Ok(())
    }

    /// The worker of a record, if the latest catalog gives it to this node.
    pub async fn worker(&self, name: &str) -> Result<Option<Arc<W>>> {
        if self.brief_router().latest_catalog().await.is_err() {
            return Ok(None);
        }
        match self.reconcile().await {
            Err(error) if is_transient(&error) => return Ok(None),
            outcome => outcome?,
        }
        let running = self.running.lock().await;
        let mut workers = running.iter().flat_map(BTreeMap::values).map(|it| &it.worker);
        Ok(workers.find(|worker| worker.record().name() == name).cloned())
    }

    /// Calls the node that has a record, again for as long as that answers `None` since the work is
    /// moving. The request must be safe to repeat.
    pub async fn call<T, M>(&self, name: &str, request: M) -> Result<T>
    where
        M: Method<Response = Result<Option<T>>> + Clone,
    {
        let (router, kind) = (&self.router, W::Record::KIND);
        let mut retries = router.retries();
        loop {
            let response =
                match named::<W::Record>(&*router.latest_catalog().await?, name)?.runner() {
                    Some(node) => router.call(node, request.clone()).await,
                    None => Ok(Ok(None)),
                };
            let why = match response.map(Result::transpose) {
                Ok(Some(outcome)) => return outcome,
                Ok(None) => Cluster::Unavailable("it is moving to another node".into()),
                Err(why) => why,
            };
            let explain =
                |why| format!("the {kind} {name:?} is not available ({why}); see `sonde status`");
            retries.after(why).await.map_err(|why| Cluster::Unavailable(explain(why)))?;
        }
    }

    fn brief_router(&self) -> Router {
        self.router.until(Some(Instant::now() + CATALOG_TIMEOUT))
    }

    pub async fn shutdown(&self) {
        let running = self.running.lock().await.take();
        stop(running.into_iter().flat_map(BTreeMap::into_values).collect()).await;
    }
}

pub fn named<'a, T: Entity>(catalog: &'a Catalog, name: &str) -> Result<&'a T, Cluster> {
    let kind = T::KIND;
    catalog.record(name).ok_or_else(|| {
        Cluster::NotFound(format!("there is no {kind} {name:?}; see `sonde {kind} list`"))
    })
}

/// Whether an error is about the cluster's state, and so would meet any other work too.
pub fn is_transient(error: &Error) -> bool {
    use ErrorKind::{Cancelled, Conflict, DiskFull, OutcomeUnknown, Unavailable};
    matches!(error.kind(), Unavailable | OutcomeUnknown | Cancelled | Conflict | DiskFull)
}

/// Rendezvous hashing: when a node comes or goes, only the work that prefers it moves.
fn preferred_node(id: u32, nodes: &[NodeId]) -> Option<NodeId> {
    nodes.iter().copied().max_by_key(|node| {
        let mut hasher = DefaultHasher::new();
        (id, node).hash(&mut hasher);
        hasher.finish()
    })
}

async fn stop<W>(all: Vec<Running<W>>) {
    all.iter().for_each(|running| running.task.abort());
    for running in all {
        drop(running.task.await);
    }
}
