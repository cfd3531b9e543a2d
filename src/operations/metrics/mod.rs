//! A node's metrics: its own, and the cluster's as it sees them.

mod cluster;
mod node;
mod page;
mod process;

use sonde_cluster::clock::{self, Instant};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use self::page::Page;
use super::Operations;

/// However many scrape, the other nodes and the brokers are asked no more often than this.
const FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Scrapes {
    started: SystemTime,
    /// The part of the page that takes asking, and when it was made.
    latest: Arc<tokio::sync::Mutex<Option<(Instant, String)>>>,
}

impl Scrapes {
    pub fn new() -> Self {
        Self { started: clock::now().to_system_time(), latest: Arc::default() }
    }
}

impl Operations {
    /// In Prometheus's text format. What cannot be learnt within a few seconds is left out.
    pub async fn metrics(&self) -> String {
        let surveyed = self.survey().await;
        let mut page = Page::default();
        node::describe(&mut page, &self.router);
        node::describe_queues(&mut page, self.memory(), self.queries.queues());
        process::describe(&mut page, self.scrapes.started);
        page.into_text() + &surveyed
    }

    async fn survey(&self) -> String {
        let mut latest = self.scrapes.latest.lock().await;
        if let Some((_, text)) = latest.as_ref().filter(|(made, _)| made.elapsed() < FRESH_FOR) {
            return text.clone();
        }
        let (cluster, disk) = tokio::join!(
            cluster::survey(self),
            node::survey_disk(self.router.host().data_folder())
        );
        let text = disk.into_text() + &cluster.into_text();
        *latest = Some((Instant::now(), text.clone()));
        text
    }
}
