//! Runs the sources that the catalog lists, and answers for them.
//!
//! [`Sources`] is the interface: status, pause, changes, skips and removal. Behind it, `supervisor.rs`
//! keeps a thread running for each source, and `status.rs` puts the nodes' reports together.
//! `brokers.rs` chooses between `kafka/` and `mqtt/`.

mod brokers;
mod status;
mod supervisor;

use std::time::Duration;

use futures::future::join_all;
use sonde_cluster::clock::Instant;
use sonde_cluster::{Catalog, NodeRecord, Router};

use self::status::Report;
pub use self::status::{SourceConsumer, SourcePartition, SourceState, SourceStatus};
use self::supervisor::{ConsumerSupervisor, Request};
use crate::source::member::{BROKER_TIMEOUT, POLL_INTERVAL};
use crate::source::record::{Source, found};
use crate::source::settings::SourceSettings;
use crate::source::stall::{Skip, TopicOffset};
use crate::source::{catalog, web};
use crate::{Error, Result, kafka};

/// How long adding an MQTT source waits for its subscription, and how long if that is failing.
const SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(20);
const SUBSCRIBE_RETRIES: Duration = Duration::from_secs(5);
/// How long a skip waits for its member to commit the new offset.
const SKIP_TIMEOUT: Duration = Duration::from_secs(20);

/// Keeps a consumer running for each source in the catalog, if this node has data.
#[derive(Clone)]
pub struct Sources {
    router: Router,
    supervisor: ConsumerSupervisor,
}

impl Sources {
    /// Call it inside the tokio runtime.
    pub fn start(router: Router) -> Self {
        Self { supervisor: ConsumerSupervisor::start(router.clone()), router }
    }

    /// Every source in the catalog. The data nodes ask the brokers for their latest offsets,
    /// waiting briefly.
    pub async fn status(&self) -> Vec<SourceStatus> {
        let catalog = catalog::with_timeout(&self.router).latest_or_cached_catalog().await;
        if catalog.records::<Source>().next().is_none() {
            return Vec::new();
        }
        let answers = self.reports(&catalog).await;
        let sources = catalog.records::<Source>();
        sources.map(|source| status::describe(&catalog, source, &answers)).collect()
    }

    /// The same for the sources of one collection. It asks nobody if there are none.
    pub async fn status_of(&self, collection: &sonde_model::Namespace) -> Vec<SourceStatus> {
        if self.router.catalog().records::<Source>().all(|source| source.collection != *collection)
        {
            return Vec::new();
        }
        self.status().await.into_iter().filter(|source| source.collection == *collection).collect()
    }

    /// The address and the reports of each node that answers.
    async fn reports<'c>(&self, catalog: &'c Catalog) -> Vec<(&'c str, Vec<Report>)> {
        let ask = |node: &NodeRecord| {
            tokio::time::timeout(2 * BROKER_TIMEOUT, self.router.call(node.id, Request::Report))
        };
        let answers = catalog.nodes.iter().zip(join_all(catalog.nodes.iter().map(ask)).await);
        answers.filter_map(|(node, answer)| Some((&*node.address, answer.ok()?.ok()?))).collect()
    }

    /// Refuses a new source that would divide a topic's messages with an existing one.
    pub fn check_group(&self, settings: &SourceSettings) -> Result<()> {
        let property = settings.group_property();
        let Some(group) = settings.property(property) else { return Ok(()) };
        let catalog = self.router.catalog();
        for source in catalog.records::<Source>() {
            let theirs = SourceSettings::from_document(&source.settings);
            let is_same_broker = settings.is_mqtt()
                && web::split(&theirs.brokers).2 == web::split(&settings.brokers).2;
            if (is_same_broker || theirs.shares_topic(settings))
                && theirs.group(&catalog.cluster_id, source.id) == group
            {
                return Err(sonde_cluster::Error::Conflict(format!(
                    "source {:?} already reads {} in the group {group:?}, and each message would \
                     reach only one of the two; leave out -X {property}, or choose another",
                    source.name, theirs.topic
                ))
                .into());
            }
        }
        Ok(())
    }

    /// Gives a new source's settings the positions that their `start` means now.
    pub async fn fix_start(settings: SourceSettings) -> Result<SourceSettings> {
        if settings.is_mqtt() {
            Ok(settings)
        } else {
            blocking(move || settings.resolve_start()).await
        }
    }

    /// An MQTT broker keeps messages only for a subscriber. So this waits until a new source has
    /// subscribed, and fails if it cannot.
    pub async fn await_subscription(&self, name: &str) -> Result<()> {
        let began = Instant::now();
        loop {
            // It may have been removed meanwhile.
            let Some(status) = self.status().await.into_iter().find(|it| it.name == name) else {
                return Ok(());
            };
            let why = match status.error {
                _ if !status.consumers.is_empty() => return Ok(()),
                Some(why) if began.elapsed() > SUBSCRIBE_RETRIES => why,
                None if began.elapsed() > SUBSCRIBE_TIMEOUT => {
                    "no node has connected; see `sonde status`".into()
                }
                _ => {
                    tokio::time::sleep(POLL_INTERVAL).await;
                    continue;
                }
            };
            return Err(Error::Invalid(format!(
                "the source cannot subscribe, so it is not added: {why}"
            )));
        }
    }

    /// Changes how a source reads its messages. Returns once every node that can be reached has
    /// committed what it read the old way.
    pub async fn change(&self, name: &str, change: impl FnOnce(&mut SourceSettings)) -> Result<()> {
        let source =
            found(name, self.router.latest_catalog().await?.record::<Source>(name).cloned())?;
        let mut settings = SourceSettings::from_document(&source.settings);
        change(&mut settings);
        settings.check_decoding()?;
        Source::set_settings(&self.router, &source, settings.to_document()).await?;
        self.await_stop(Some(source.id)).await;
        Ok(())
    }

    /// Removes a source from the catalog, and returns once every node that can be reached has
    /// stopped writing. Any other stops when it hears of it.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let source =
            self.router.latest_catalog().await?.record::<Source>(name).map(|source| source.id);
        Source::remove(&self.router, name).await?;
        self.await_stop(source).await;
        Ok(())
    }

    /// Returns once every node that can be reached has stopped writing, as [`Self::remove`] does.
    pub async fn pause(&self, name: &str) -> Result<()> {
        Source::set_paused(&self.router, name, true).await?;
        let source = self.router.catalog().record::<Source>(name).map(|source| source.id);
        self.await_stop(source).await;
        Ok(())
    }

    async fn await_stop(&self, source: Option<u32>) {
        let generation = self.router.catalog().generation();
        if let Some(source) = source {
            self.broadcast(Request::AwaitStop { source, generation }).await;
        }
    }

    pub async fn resume(&self, name: &str) -> Result<()> {
        Ok(Source::set_paused(&self.router, name, false).await?)
    }

    /// Gives up the corrupt batch that a partition waits `at`. Returns the offset after the batch,
    /// once the source has recorded that it goes on from there.
    pub async fn skip(&self, name: &str, at: TopicOffset) -> Result<i64> {
        let catalog = self.router.latest_catalog().await?;
        let source = catalog.record::<Source>(name).ok_or_else(|| {
            Error::Invalid(format!("there is no source {name:?}; see `sonde source list`"))
        })?;
        let reports = async || {
            let all = self.reports(&catalog).await.into_iter().flat_map(|(_, reports)| reports);
            Vec::from_iter(all.filter(|report| report.source == source.id))
        };
        if !reports().await.iter().flat_map(|it| &it.stalls).any(|it| it.is_corrupt_at(&at)) {
            return Err(Error::Invalid(format!(
                "source {name:?} does not wait at a corrupt batch at {at}; see `sonde source list`"
            )));
        }
        let settings = SourceSettings::from_document(&source.settings);
        let start = at.clone();
        let resume_at = blocking(move || kafka::find_end(&settings, &start)).await?;
        let skip = Skip { at: at.clone(), resume_at };
        self.broadcast(Request::Skip { source: source.id, skip }).await;
        let has_skipped = |report: &Report| {
            report.progress.iter().any(|(key, it)| *key == at.key() && it.next >= resume_at)
        };
        let began = Instant::now();
        while !reports().await.iter().any(has_skipped) {
            if began.elapsed() > SKIP_TIMEOUT {
                let why =
                    format!("source {name:?} has not moved past {at}; see `sonde source list`");
                return Err(sonde_cluster::Error::Unavailable(why).into());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(resume_at)
    }

    async fn broadcast(&self, request: Request) {
        let catalog = self.router.catalog();
        join_all(catalog.nodes.iter().map(|node| self.router.call(node.id, request.clone()))).await;
    }

    /// Gives the writes in flight a moment to finish, and stops. Call it before the node does.
    pub async fn shutdown(&self) {
        self.supervisor.close().await;
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let joined = tokio::task::spawn_blocking(work).await;
    joined.map_err(|error| sonde_cluster::Error::Unavailable(error.to_string()))?
}
