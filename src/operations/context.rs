//! What every operation is given.

use std::sync::Arc;
use std::time::Duration;

use sonde_cluster::clock::Instant;
use sonde_cluster::memory::MemoryBudget;
use sonde_cluster::{Catalog, Collection, Protocol, Router, WriteConcern};
use sonde_ingest::Sources;
use sonde_model::Namespace;
use sonde_query::{Alerts, Jobs, Queries};

use super::metrics::ScrapeCache;
use super::rights::{Authorizer, Caller};
use crate::access::{AuthPolicy, Passwords, Right, Throttle};
use crate::error::{Code, Kind, Result, refuse};
use crate::v1;

/// The node's services, as one request sees them: for its caller, within its deadline, and under
/// its write concern.
#[derive(Clone)]
pub struct Context {
    pub rights: Authorizer,
    pub(super) router: Router,
    pub(super) queries: Queries,
    pub(super) sources: Sources,
    pub(super) jobs: Jobs,
    pub(super) alerts: Alerts,
    pub(super) passwords: Arc<Passwords>,
    pub(super) throttle: Arc<Throttle>,
    pub(super) scrapes: Arc<ScrapeCache>,
    /// The metrics count its writes and queries as this protocol's.
    pub(super) protocol: Protocol,
    /// Queries that take this long are logged.
    pub slow_query: Option<Duration>,
}

impl Context {
    /// The context of the node's own work, which may do anything.
    pub fn new(
        router: Router,
        queries: Queries,
        sources: Sources,
        jobs: Jobs,
        alerts: Alerts,
        auth: AuthPolicy,
    ) -> Self {
        Self {
            rights: Authorizer::new(router.clone(), auth),
            router,
            queries,
            sources,
            jobs,
            alerts,
            passwords: Arc::default(),
            throttle: Arc::default(),
            scrapes: Arc::new(ScrapeCache::new()),
            protocol: Protocol::Grpc,
            slow_query: None,
        }
    }

    /// The context of a client that has just connected.
    pub fn for_client(&self, protocol: Protocol) -> Self {
        Self { protocol, ..self.on_behalf_of(Caller::Anonymous) }
    }

    pub fn on_behalf_of(&self, caller: Caller) -> Self {
        let mut cx = self.clone();
        cx.rights.caller = caller;
        cx
    }

    /// Retries through elections until then.
    pub fn until(&self, deadline: Option<Instant>) -> Self {
        Self { router: self.router.until(deadline), ..self.clone() }
    }

    /// Takes the `write_concern` field of a message.
    pub fn with_concern(&self, concern: i32) -> Result<Self> {
        let concern = match v1::WriteConcern::try_from(concern) {
            Ok(v1::WriteConcern::All) => WriteConcern::All,
            Ok(_) => WriteConcern::Majority,
            Err(_) => refuse!(Kind::Invalid, "the write concern is unknown; use MAJORITY or ALL"),
        };
        Ok(Self { router: self.router.with_concern(concern), ..self.clone() })
    }

    /// Waits so long at most for each election, and in [`Self::await_copies`].
    pub fn with_timeout(&self, timeout: Option<Duration>) -> Self {
        Self { router: self.router.with_patience(timeout), ..self.clone() }
    }

    /// Uses the least write concern that makes so many copies. Writes return at a majority all the
    /// same, and [`Self::await_copies`] waits for the rest.
    pub fn with_copies(&self, copies: usize) -> Result<Self> {
        let catalog = self.router.catalog();
        let voters = catalog.nodes.len().min(catalog.replicas as usize);
        if copies > voters {
            refuse!(
                Code::UnsatisfiableWriteConcern,
                "the write concern asks for {copies} copies, and a shard has {voters}; ask for a \
                 majority, or add nodes"
            );
        }
        let is_majority_enough = copies <= voters / 2 + 1;
        let concern = if is_majority_enough { WriteConcern::Majority } else { WriteConcern::All };
        Ok(Self { router: self.router.with_concern(concern).deferring_concern(), ..self.clone() })
    }

    pub async fn await_copies(&self) -> Result<()> {
        Ok(self.router.await_concern().await?)
    }

    pub fn memory(&self) -> &MemoryBudget {
        &self.router.host().memory
    }

    /// The folder for temporary files.
    pub fn scratch(&self) -> std::path::PathBuf {
        self.router.host().scratch.clone()
    }

    /// Whether more temporary files would eat into the disk's reserve.
    pub fn is_short_of_disk(&self) -> bool {
        self.router.host().is_short_of_disk()
    }

    /// The catalog, with the changes made through other nodes if its primary can be reached.
    pub async fn catalog(&self) -> Arc<Catalog> {
        self.router.latest_or_cached_catalog().await
    }

    /// Finds a collection that the caller may read.
    pub async fn collection(&self, name: &Namespace) -> Result<Arc<Collection>> {
        self.rights.allow(Right::Read, name)?;
        self.router.latest_or_cached_catalog().await;
        let missing = || format!("there is no collection {name}; see `sonde collection list`");
        self.router.find(name).await?.ok_or_else(|| Kind::NotFound.error(missing()))
    }
}
