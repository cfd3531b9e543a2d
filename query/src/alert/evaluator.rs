//! The worker that keeps one collection's episodes current, for one epoch.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use super::Environment;
use super::episode::Store;
use super::feed::Feed;
use super::health::Health;
use super::pass::{Pass, Shared};
use super::record::{GroupProgress, RuleGroup};
use super::rule::spec_of;
use super::watermark::Watermark;
use crate::Queries;
use crate::error::Result;
use crate::schedule::Worker;

const RESTART_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Evaluator(Shared);

impl Worker for Evaluator {
    type Record = RuleGroup;

    fn record(&self) -> &RuleGroup {
        &self.0.group
    }

    fn run(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let Shared { group, queries, health, .. } = &self.0;
            let mut saved = group.progress.clone();
            let Err(error) = self.follow(&mut saved).await else { return };
            tracing::warn!("the alerts on {} start again: {error}", group.from);
            saved.last_error = Some(error.to_string());
            health.lock().error.clone_from(&saved.last_error);
            drop(group.record_progress(&queries.router, &saved).await);
            tokio::time::sleep(RESTART_PAUSE).await;
        })
    }
}

impl Evaluator {
    pub fn new(group: RuleGroup, queries: Queries, environment: Arc<dyn Environment>) -> Self {
        let catalog = queries.router.catalog();
        let node = catalog
            .nodes
            .iter()
            .find(|node| Some(node.id) == group.runner)
            .map(|node| node.address.clone());
        let health = Health {
            node: node.unwrap_or_default(),
            error: group.progress.last_error.clone(),
            alerts: Vec::new(),
        };
        Self(Shared { group, queries, environment, feed: Feed::default(), health: health.into() })
    }

    pub fn health(&self) -> Health {
        let health = self.0.health.lock().clone();
        Health { error: health.error.or_else(|| self.0.feed.error.lock().clone()), ..health }
    }

    /// Runs until something fails. `saved` stays what the catalog has.
    async fn follow(&self, saved: &mut GroupProgress) -> Result<()> {
        let Shared { group, queries, environment, feed, .. } = &self.0;
        let catalog = queries.router.catalog();
        let store = Store {
            queries: queries.clone(),
            name: group.into.clone(),
            spec: spec_of(&catalog, &group.from)?,
        };
        store.write(group.epoch, Vec::new()).await?;
        let collection = catalog.existing(&group.from)?.id;
        // A backup copies shards moments apart, so its episodes may be of readings that it lacks.
        let is_restored = saved.cluster_id.as_ref().is_some_and(|id| *id != catalog.cluster_id);
        let mut start = GroupProgress {
            cluster_id: Some(catalog.cluster_id.clone()),
            last_error: None,
            ..saved.clone()
        };
        if is_restored {
            start.seen.clear();
        }
        let (mut pass, watermark) =
            (Pass::new(&self.0, collection, store, start.clone(), is_restored), Watermark::new());
        tokio::select! {
            () = watermark.follow(&**environment, &group.from) => Ok(()),
            () = feed.follow(&queries.router, collection, start, &watermark) => Ok(()),
            outcome = Box::pin(pass.repeat(saved)) => outcome,
        }
    }
}
