//! A node's metrics: its own, and the cluster's as it sees them.
//!
//! There is no registry. Each scrape reads the counters where they are kept, and adds them to a
//! page: `page.single("sonde_head_bytes", "Memory that holds unflushed writes.", bytes)`. The part
//! that takes asking other nodes is cached for a second.

mod cluster;
mod node;
mod page;
mod process;

use std::time::{Duration, SystemTime};

use sonde_cluster::clock::{self, Instant};

use self::page::Page;
use super::Context;

/// However many scrape, the other nodes and the brokers are asked no more often than this.
const CACHE_TTL: Duration = Duration::from_secs(1);

pub(super) struct ScrapeCache {
    started: SystemTime,
    /// The part of the page that takes asking, and when it was made.
    latest: tokio::sync::Mutex<Option<(Instant, String)>>,
}

impl ScrapeCache {
    pub fn new() -> Self {
        Self { started: clock::now().to_system_time(), latest: Default::default() }
    }
}

/// In Prometheus's text format. What cannot be learnt within a few seconds is left out.
pub async fn text(cx: &Context) -> String {
    let collected = collect_cached(cx).await;
    let mut page = Page::default();
    node::describe(&mut page, &cx.router);
    node::describe_queues(&mut page, cx.memory(), cx.queries.queues());
    process::describe(&mut page, cx.scrapes.started);
    page.into_text() + &collected
}

async fn collect_cached(cx: &Context) -> String {
    let mut latest = cx.scrapes.latest.lock().await;
    if let Some((_, text)) = latest.as_ref().filter(|(made, _)| made.elapsed() < CACHE_TTL) {
        return text.clone();
    }
    let folder = cx.router.host().data_folder();
    let (cluster, disk) = tokio::join!(cluster::collect(cx), node::collect_disk(folder));
    let text = disk.into_text() + &cluster.into_text();
    *latest = Some((Instant::now(), text.clone()));
    text
}
