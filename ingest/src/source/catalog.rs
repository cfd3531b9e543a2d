//! A consumer's reads and writes of its source's entry in the catalog.
//!
//! The catalog keeps a source's progress for when the broker is down or has forgotten the group.
//! Ingest does not depend on it: progress that the catalog cannot take now is sent with later
//! progress.

use std::time::Duration;

use parking_lot::Mutex;
use sonde_cluster::clock::Instant;
use sonde_cluster::{GroupId, Router};

use super::progress::{Progress, ProgressMap, TopicPartition};
use super::record::Source;
use super::settings::SourceSettings;

/// How long a source waits for the catalog, before it goes on without.
const TIMEOUT: Duration = Duration::from_secs(1);
/// After a failure, so that few offset commits wait for a catalog that does not answer.
const BACKOFF: Duration = Duration::from_secs(3);

/// A router whose calls give up soon on a catalog that does not answer.
pub fn with_timeout(router: &Router) -> Router {
    router.until(Some(Instant::now() + TIMEOUT))
}

pub struct CatalogEntry {
    router: Router,
    source: u32,
    known: Mutex<ProgressMap>,
    /// The part of `known` that the catalog has yet to take.
    unsaved: Mutex<ProgressMap>,
    failed_at: Mutex<Option<Instant>>,
}

impl CatalogEntry {
    pub fn new(router: Router, source: u32, start: ProgressMap) -> Self {
        let known = Mutex::new(start);
        Self { router, source, known, unsaved: Mutex::default(), failed_at: Mutex::default() }
    }

    /// Reads the cached entry. A source that has been removed gives the default.
    fn read<T: Default>(&self, field: impl FnOnce(&Source) -> T) -> T {
        let catalog = self.router.catalog();
        catalog.records::<Source>().find(|it| it.id == self.source).map(field).unwrap_or_default()
    }

    pub fn is_paused(&self) -> bool {
        self.read(|source| source.is_paused)
    }

    pub fn is_removed(&self) -> bool {
        !self.read(|_| true)
    }

    pub fn revision(&self) -> u32 {
        self.read(|source| source.revision)
    }

    /// The settings as they are now.
    pub fn settings(&self) -> Option<SourceSettings> {
        self.read(|source| Some(SourceSettings::from_document(&source.settings)))
    }

    pub fn era(&self) -> u32 {
        self.read(|source| source.era)
    }

    pub async fn end_era(&self, era: u32) -> Result<(), sonde_cluster::Error> {
        Source::end_era(&with_timeout(&self.router), self.source, era).await
    }

    /// Starts an era that no other node has, and returns it.
    pub async fn begin_era(&self) -> Result<u32, sonde_cluster::Error> {
        Source::begin_era(&with_timeout(&self.router), self.source).await
    }

    /// The furthest progress that this node knows without asking another.
    pub fn progress(&self) -> ProgressMap {
        let saved = self.read(|source| ProgressMap::from_document(&source.progress));
        let mut known = self.known.lock();
        known.merge(saved.0);
        known.clone()
    }

    /// Notes progress whose records are durable, for the next [`Self::save_progress`].
    pub fn add_progress(&self, progress: impl IntoIterator<Item = (TopicPartition, Progress)>) {
        let ahead = self.known.lock().merge(progress);
        self.unsaved.lock().merge(ahead.0);
    }

    /// Tries briefly to save all the progress that the catalog lacks.
    pub async fn save_progress(&self) {
        let sent = self.unsaved.lock().clone();
        if sent.0.is_empty()
            || self.router.primary(GroupId::Catalog).is_err()
            || self.failed_at.lock().is_some_and(|at| at.elapsed() < BACKOFF)
        {
            return;
        }
        let router = with_timeout(&self.router);
        match Source::record_progress(&router, self.source, sent.to_document()).await {
            Ok(()) => self.unsaved.lock().0.retain(|key, now| sent.0.get(key) != Some(now)),
            Err(error) => {
                tracing::debug!(%error, "a source's counters will be recorded later");
                *self.failed_at.lock() = Some(Instant::now());
            }
        }
    }
}
