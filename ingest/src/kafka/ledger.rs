//! Copies progress to the catalog, which keeps it when the broker is down or forgets the group.
//! Ingest does not depend on that, so what the catalog cannot take now waits for a later write.

use std::time::Duration;

use parking_lot::Mutex;
use sonde_cluster::clock::Instant;
use sonde_cluster::{GroupId, Router};

use super::progress::Furthest;
use super::{CATALOG_PATIENCE, SourceSettings};
use crate::Source;

/// After a failure, so that few writes wait for a catalog that does not answer.
const REST: Duration = Duration::from_secs(3);

pub(super) struct Ledger {
    router: Router,
    source: u32,
    topic: String,
    start: Furthest,
    unrecorded: Mutex<Furthest>,
    failed: Mutex<Option<Instant>>,
}

impl Ledger {
    pub(super) fn new(router: Router, source: u32, settings: &SourceSettings) -> Self {
        let (topic, start) = (settings.topic.clone(), settings.start_progress());
        Self {
            router,
            source,
            topic,
            start,
            unrecorded: Mutex::default(),
            failed: Mutex::default(),
        }
    }

    /// All that this node knows without asking.
    pub(super) fn known(&self) -> Furthest {
        let mut known = self.start.clone();
        known.merge(self.unrecorded.lock().clone());
        known.merge(self.recorded());
        known
    }

    fn recorded(&self) -> Furthest {
        let catalog = self.router.catalog();
        let source = catalog.records::<Source>().find(|source| source.id == self.source);
        source.map(|source| Furthest::load(&source.progress, &self.topic)).unwrap_or_default()
    }

    /// Takes progress whose records are durable, and tries briefly to record all that waits.
    pub(super) async fn record(&self, progress: Furthest) {
        let waiting = {
            let mut unrecorded = self.unrecorded.lock();
            unrecorded.merge(progress);
            unrecorded.clone()
        };
        if waiting.is_empty()
            || self.router.primary(GroupId::Catalog).is_err()
            || self.failed.lock().is_some_and(|at| at.elapsed() < REST)
        {
            return;
        }
        let router = self.router.until(Some(Instant::now() + CATALOG_PATIENCE));
        match Source::record_progress(&router, self.source, waiting.to_document()).await {
            Ok(()) => self.unrecorded.lock().subtract(&waiting),
            Err(error) => {
                tracing::debug!(%error, "a source's counters will be recorded later");
                *self.failed.lock() = Some(Instant::now());
            }
        }
    }
}
