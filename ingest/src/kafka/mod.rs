//! The catalog's Kafka sources. Every data node is a member of each one's consumer group.
//!
//! ```text
//! Sources -> Crew (each node's) -> Member (each source's) -> Session -> Intake -> the shards
//! ```

mod batch_end;
mod commits;
mod crew;
mod epochs;
mod errand;
mod events;
mod headers;
mod health;
mod intake;
mod ledger;
mod letter_quota;
mod lookout;
mod member;
mod membership;
mod polling;
mod progress;
mod queue;
mod record;
mod registry;
mod sample;
mod schemas;
mod session;
mod settings;
mod stalls;
mod start;
mod status;
mod subscription;
mod takeover;
mod topic;
mod topic_id;

use std::time::Duration;

use futures::future::join_all;
use sonde_cluster::clock::Instant;
use sonde_cluster::{Catalog, NodeRecord, Router};

use self::crew::{Crew, Request};
pub use self::record::Source;
pub(crate) use self::registry::Registry;
pub use self::sample::Sample;
pub use self::settings::SourceSettings;
use self::stalls::Skip;
pub use self::stalls::TopicOffset;
pub use self::start::Position;
use self::status::Report;
pub use self::status::{SourceConsumer, SourcePartition, SourceState, SourceStatus};
use crate::{Error, Result};

/// How long a status or a stop waits for a broker.
const BROKER_PATIENCE: Duration = Duration::from_secs(2);
/// How long a source waits for the catalog, before it makes do without.
const CATALOG_PATIENCE: Duration = Duration::from_secs(1);
/// How long a skip waits for its member to commit the new offset.
const SKIP_TIMEOUT: Duration = Duration::from_secs(20);

/// Keeps a consumer running for each source in the catalog, if this node has data.
#[derive(Clone)]
pub struct Sources {
    router: Router,
    crew: Crew,
}

impl Sources {
    /// Call it inside the tokio runtime.
    pub fn start(router: Router) -> Self {
        Self { crew: Crew::start(router.clone()), router }
    }

    /// Every source in the catalog. The data nodes ask the brokers for their latest offsets,
    /// waiting briefly.
    pub async fn status(&self) -> Vec<SourceStatus> {
        let catalog = self.router.until(Some(Instant::now() + CATALOG_PATIENCE)).refresh().await;
        if catalog.records::<Source>().next().is_none() {
            return Vec::new();
        }
        let answers = self.reports(&catalog).await;
        catalog
            .records::<Source>()
            .map(|source| status::describe(&catalog, source, &answers))
            .collect()
    }

    /// The address and the reports of each node that answers.
    async fn reports<'c>(&self, catalog: &'c Catalog) -> Vec<(&'c str, Vec<Report>)> {
        let ask = |node: &NodeRecord| {
            tokio::time::timeout(2 * BROKER_PATIENCE, self.crew.ask(node.id, Request::Report))
        };
        let answers = catalog.nodes.iter().zip(join_all(catalog.nodes.iter().map(ask)).await);
        answers.filter_map(|(node, answer)| Some((&*node.address, answer.ok()?.ok()?))).collect()
    }

    /// Refuses a new source that would divide a topic's messages with an existing one.
    pub fn check_group(&self, settings: &SourceSettings) -> Result<()> {
        let Some(group) = settings.property("group.id") else { return Ok(()) };
        let catalog = self.router.catalog();
        for source in catalog.records::<Source>() {
            let theirs = SourceSettings::from_document(&source.settings);
            if theirs.shares_topic(settings)
                && theirs.group(&catalog.cluster_id, source.id) == group
            {
                return Err(sonde_cluster::Error::Conflict(format!(
                    "source {:?} already reads {} in the group {group:?}, and each message would \
                     reach only one of the two; leave out -X group.id, or choose another",
                    source.name, theirs.topic
                ))
                .into());
            }
        }
        Ok(())
    }

    /// Gives a new source's settings the positions that their `start` means now.
    pub async fn fix_start(settings: SourceSettings) -> Result<SourceSettings> {
        let fixed = tokio::task::spawn_blocking(move || settings.fix_start()).await;
        fixed.map_err(|error| sonde_cluster::Error::Unavailable(error.to_string()))?
    }

    /// Removes a source from the catalog, and returns once every node that can be reached has
    /// stopped writing. Any other stops when it hears of it.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let source = self.router.sync().await?.record::<Source>(name).map(|source| source.id);
        Source::remove(&self.router, name).await?;
        if let Some(source) = source {
            self.tell_all(Request::Stop { source }).await;
        }
        Ok(())
    }

    /// Returns once every node that can be reached has stopped writing, as [`Self::remove`] does.
    pub async fn pause(&self, name: &str) -> Result<()> {
        Source::set_paused(&self.router, name, true).await?;
        let catalog = self.router.catalog();
        if let Some(source) = catalog.record::<Source>(name) {
            self.tell_all(Request::Pause { source: source.id, layout: catalog.generation() }).await;
        }
        Ok(())
    }

    pub async fn resume(&self, name: &str) -> Result<()> {
        Ok(Source::set_paused(&self.router, name, false).await?)
    }

    /// Gives up the corrupt batch that a partition waits `at`. Returns the offset after the batch,
    /// once the source has recorded that it goes on from there.
    pub async fn skip(&self, name: &str, at: TopicOffset) -> Result<i64> {
        let catalog = self.router.sync().await?;
        let source = catalog.record::<Source>(name).ok_or_else(|| {
            Error::Invalid(format!("there is no source {name:?}; see `sonde source list`"))
        })?;
        let reports = async || {
            let all = self.reports(&catalog).await.into_iter().flat_map(|(_, reports)| reports);
            Vec::from_iter(all.filter(|report| report.source == source.id))
        };
        if !reports().await.iter().any(|report| report.is_stalled(&at)) {
            return Err(Error::Invalid(format!(
                "source {name:?} does not wait at a corrupt batch at {at}; see `sonde source list`"
            )));
        }
        let (settings, start) = (SourceSettings::from_document(&source.settings), at.clone());
        let group = settings.group(&catalog.cluster_id, source.id);
        let found = tokio::task::spawn_blocking(move || batch_end::find(&settings, &group, &start));
        let resume_at =
            found.await.map_err(|error| sonde_cluster::Error::Unavailable(error.to_string()))??;
        let skip = Skip { at: at.clone(), resume_at };
        self.tell_all(Request::Skip { source: source.id, skip: skip.clone() }).await;
        let began = Instant::now();
        while !reports().await.iter().any(|report| report.has_done(&skip)) {
            if began.elapsed() > SKIP_TIMEOUT {
                let why =
                    format!("source {name:?} has not moved past {at}; see `sonde source list`");
                return Err(sonde_cluster::Error::Unavailable(why).into());
            }
            tokio::time::sleep(session::TICK).await;
        }
        Ok(resume_at)
    }

    async fn tell_all(&self, request: Request) {
        let catalog = self.router.catalog();
        join_all(catalog.nodes.iter().map(|node| self.crew.ask(node.id, request.clone()))).await;
    }

    /// Gives the writes in flight a moment to finish, and stops. Call it before the node does.
    pub async fn shutdown(&self) {
        self.crew.close().await;
    }
}
