//! What a node can be asked to do, in no protocol's terms. Adapters translate to this, and hold
//! no logic of their own.

mod backup;
mod balancer;
mod chunks;
mod collections;
mod documents;
mod export;
mod files;
mod insert;
mod letter_caps;
mod lookalikes;
mod metrics;
mod queries;
mod received;
mod replay;
mod rights;
mod shard_keys;
mod status;
mod users;
mod write;
mod zones;

use std::sync::Arc;
use std::time::Duration;

use bson::Document;
use parking_lot::Mutex;
use sonde_cluster::Change;
use sonde_cluster::admin;
use sonde_cluster::clock::Instant;
use sonde_cluster::memory::{MemoryBudget, Reservation};
use sonde_cluster::{Catalog, Collection, Protocol, Router, WriteConcern};
use sonde_ingest::{SourceSettings, SourceStatus, Sources};
use sonde_model::Namespace;
use sonde_query::{JobSettings, JobStatus, Jobs, Queries, Request};

pub use crate::error::{Error, Kind, Result};
pub use balancer::{BalancerStatus, Drain, MoveStatus};
pub use chunks::{Bounds, ChunkStatus};
pub use collections::{CollectionOptions, shard_key_warning};
pub use documents::Inserted;
pub use files::{Imported, import_options};
pub use queries::Cursor;
pub use received::{Received, SMALL_REQUEST_BYTES, TRANSFER_TIMEOUT};
pub use replay::Replayed;
pub use rights::Caller;
pub use status::CollectionStatus;
pub use users::{FIRST_ADMIN, wrong_password};
pub use write::{MAX_WRITE_BYTES, Payload, Written};
pub use zones::ZoneStatus;

use crate::access::{AuthPolicy, Passwords, Throttle};
use sonde_ingest::Source;

const MAX_NAME: usize = 128;

#[derive(Clone)]
pub struct Operations {
    caller: Caller,
    auth: AuthPolicy,
    passwords: Arc<Passwords>,
    throttle: Arc<Throttle>,
    /// The cached catalog has every change of a user that was made before this.
    rights_confirmed: Arc<Mutex<Option<Instant>>>,
    router: Router,
    queries: Queries,
    sources: Sources,
    jobs: Jobs,
    door: Protocol,
    slow_query: Option<Duration>,
    scrapes: metrics::Scrapes,
}

impl Operations {
    pub fn new(router: Router, queries: Queries, sources: Sources, jobs: Jobs) -> Self {
        let (door, slow_query, scrapes) = (Protocol::Grpc, None, metrics::Scrapes::new());
        let (caller, passwords) = (Caller::Trusted, Arc::default());
        Self {
            caller,
            auth: AuthPolicy::default(),
            passwords,
            throttle: Arc::default(),
            rights_confirmed: Arc::default(),
            router,
            queries,
            sources,
            jobs,
            door,
            slow_query,
            scrapes,
        }
    }

    /// Its writes and queries are counted as that door's.
    pub fn through(&self, door: Protocol) -> Self {
        Self { door, ..self.clone() }
    }

    /// Logs the queries that take this long.
    pub fn with_slow_query(self, slow_query: Option<Duration>) -> Self {
        Self { slow_query, ..self }
    }

    /// Retries through elections until then.
    pub fn until(&self, deadline: Option<Instant>) -> Self {
        Self { router: self.router.until(deadline), ..self.clone() }
    }

    pub fn with_concern(&self, concern: WriteConcern) -> Self {
        Self { router: self.router.with_concern(concern), ..self.clone() }
    }

    /// Waits so long at most for each election, and in [`Self::await_copies`].
    pub fn with_patience(&self, patience: Option<Duration>) -> Self {
        Self { router: self.router.with_patience(patience), ..self.clone() }
    }

    /// The least write concern that makes so many copies. Writes return at a majority all the
    /// same, and [`Self::await_copies`] waits for the rest.
    pub fn with_copies(&self, copies: usize) -> Result<Self> {
        const UNSATISFIABLE_WRITE_CONCERN: i32 = 100;
        let catalog = self.router.catalog();
        let voters = catalog.nodes.len().min(catalog.replicas as usize);
        if copies > voters {
            let message = format!(
                "the write concern asks for {copies} copies, and a shard has {voters}; ask for a \
                 majority, or add nodes"
            );
            return Err(Error {
                code: UNSATISFIABLE_WRITE_CONCERN,
                ..Kind::Conflict.error(message)
            });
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

    /// The folder for files that have no names.
    pub fn scratch(&self) -> std::path::PathBuf {
        self.router.host().scratch.clone()
    }

    /// With the changes made through other nodes, if the catalog can be reached.
    pub async fn catalog(&self) -> Arc<Catalog> {
        self.router.refresh().await
    }

    pub async fn aggregate(&self, request: Request) -> Result<Cursor> {
        self.allow_query(&request)?;
        Ok(self.run_query(request).await?)
    }

    pub async fn explain(&self, request: Request) -> Result<Document> {
        self.allow_query(&request)?;
        Ok(self.explain_query(request).await?)
    }

    pub async fn add_source(
        &self,
        name: &str,
        settings: SourceSettings,
        collection: &Namespace,
        options: &CollectionOptions,
    ) -> Result<Arc<Collection>> {
        // A refused source should leave no collection behind, so what can be checked comes first.
        check_name("source", name)?;
        settings.check()?;
        if self.router.sync().await?.record::<Source>(name).is_some() {
            return Err(Kind::AlreadyExists.error(format!(
                "source {name:?} exists; remove it first, or choose another name"
            )));
        }
        self.sources.check_group(&settings)?;
        let settings = Sources::fix_start(settings).await?;
        let collection = self.ensure_collection(collection, options).await?;
        Source::add(&self.router, name, &collection.name, settings.to_document()).await?;
        Ok(collection)
    }

    pub async fn sources(&self) -> Vec<SourceStatus> {
        let all = self.sources.status().await.into_iter();
        all.filter(|source| self.may_read(&source.collection)).collect()
    }

    pub async fn pause_source(&self, name: &str) -> Result<()> {
        Ok(self.sources.pause(name).await?)
    }

    pub async fn resume_source(&self, name: &str) -> Result<()> {
        Ok(self.sources.resume(name).await?)
    }

    pub async fn skip_batch(&self, source: &str, at: sonde_ingest::TopicOffset) -> Result<i64> {
        Ok(self.sources.skip(source, at).await?)
    }

    pub async fn remove_source(&self, name: &str) -> Result<()> {
        Ok(self.sources.remove(name).await?)
    }

    pub async fn create_job(
        &self,
        name: &str,
        from: &Namespace,
        into: &Namespace,
        settings: JobSettings,
    ) -> Result<()> {
        self.allow_job_between(from, into)?;
        check_name("job", name)?;
        Ok(self.jobs.create(name, from, into, settings).await?)
    }

    pub async fn jobs(&self) -> Result<Vec<JobStatus>> {
        let all = self.jobs.status().await?.into_iter();
        Ok(all.filter(|job| self.may_read(&job.from) && self.may_read(&job.into)).collect())
    }

    pub async fn run_job(&self, name: &str, all: bool) -> Result<u64> {
        self.allow_job(name).await?;
        Ok(self.jobs.run(name, all).await?)
    }

    pub async fn drop_job(&self, name: &str) -> Result<()> {
        self.allow_job(name).await?;
        Ok(self.jobs.remove(name).await?)
    }

    pub async fn remove_node(&self, name: &str) -> Result<()> {
        Ok(admin::remove_node(&self.router, name).await?)
    }

    pub async fn set_replicas(&self, replicas: u32) -> Result<()> {
        Ok(self.router.change(Change::SetReplicas { replicas }).await?)
    }

    pub async fn compact(&self) -> Result<()> {
        Ok(admin::compact(&self.router).await?)
    }
}

/// Runs work that blocks or computes at length away from the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Kind::Internal.error(error))
}

/// As [`blocking`], for work that grows `reserved` as it finds out what its input needs.
async fn blocking_within<T: Send + 'static>(
    reserved: &Reservation,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let reserved = reserved.clone();
    blocking(move || reserved.charging(work)).await
}

/// A name is typed on command lines, and a source's becomes part of its consumer group's.
pub fn check_name(noun: &str, name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_alphanumeric() || matches!(c, '.' | '_' | '-');
    if (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Kind::Invalid.error(format!(
        "{name:?} is not a {noun} name; use 1 to {MAX_NAME} letters, digits, dots, dashes \
         and underscores"
    )))
}
