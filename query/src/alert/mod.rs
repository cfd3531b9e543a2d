//! Alerts: rules that find *episodes* in a collection's readings, record them and call a webhook.
//!
//! An episode is a device's unbroken run of matching readings, or a silence. The episodes are a
//! function of the stored readings, and one node's evaluator keeps `DB.COLL.alerts` equal to it:
//!
//! ```text
//! shards -> feed -+-> batches -> tracker ---- late readings ---+
//!                 |                 |                          v
//!                 +-> changed hours | -----------------------> scan
//!                                   v                          |
//!                               recorder <---------------------+
//!                                   +-> DB.COLL.alerts -> outbox -> webhook
//! ```
//!
//! | Module | Job |
//! |---|---|
//! | `rule`, `record` | What a user chooses, and what the catalog keeps |
//! | `run` | Runs of readings, and how they line up with recorded episodes |
//! | `episode`, `recorder` | An episode as it is stored; and when it changes and is worth a notification |
//! | `feed`, `watermark` | What the shards have changed; and how far the sources have been read |
//! | `tracker` | Follows each device through readings that come in order, with no query |
//! | `scan` | Reads a range again, wherever the tracker cannot tell what a change means |
//! | `outbox` | Calls the webhook |
//! | `reconciler` | Gives each change to the tracker or to a scan, and stores what they find |
//! | `pass`, `evaluator`, `health` | The loop over all of these, and its state as `alert list` shows it |
//!
//! An episode is durable, with its id and its events, before the webhook hears of it. After any failure
//! the evaluator starts again from what is stored, in a new epoch that fences its own earlier writes.

mod episode;
mod evaluator;
mod feed;
mod health;
mod outbox;
mod pass;
mod reconciler;
mod record;
mod recorder;
mod rule;
mod run;
mod scan;
mod tracker;
mod watermark;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bson::{Document, doc};
use futures::FutureExt;
use futures::future::{BoxFuture, join, join_all};
use serde::{Deserialize, Serialize};
use sonde_cluster::clock::{self, Instant};
use sonde_cluster::rpc::Method;
use sonde_model::Namespace;
use tokio::task::AbortHandle;

use crate::Queries;
use crate::error::{ErrorKind, Result};
use crate::schedule::{Scheduler, named};
use crate::value::civil::DAY;
use evaluator::Evaluator;
use health::Health;
pub use record::Alert;
use record::RuleGroup;
use rule::Condition;
pub use rule::Rule;
pub use watermark::PartitionLag;

/// How long `create` waits for the evaluator to take a new alert up.
const START_TIMEOUT: Duration = Duration::from_secs(30);
const GROUP_INTERVAL: Duration = Duration::from_secs(2);
const DRY_RUN_MILLIS: i64 = 7 * DAY;
const DRY_RUN_EPISODES: usize = 1000;

/// What alerts need from outside the cluster's storage.
pub trait Environment: Send + Sync + 'static {
    /// Posts JSON. The error must not quote the URL.
    fn post(&self, url: &str, body: String) -> BoxFuture<'static, Result<(), String>>;
    /// Each partition that a source reads into the collection. `None` if a broker did not say.
    fn lags(&self, collection: &Namespace) -> BoxFuture<'static, Option<Vec<PartitionLag>>>;
}

/// The cluster's alerts, from any node.
#[derive(Clone)]
pub struct Alerts {
    queries: Queries,
    scheduler: Arc<Scheduler<Evaluator>>,
    task: AbortHandle,
}

#[derive(Clone, Debug)]
pub struct AlertStatus {
    pub alert: Alert,
    /// The address of the node that evaluates it.
    pub node: String,
    /// How many episodes are open.
    pub firing: u64,
    /// Whether it has read all the readings, also the old ones.
    pub is_current: bool,
    /// Why it is not being evaluated.
    pub last_error: Option<String>,
    pub webhook_error: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct GetHealth {
    group: String,
}

impl Method for GetHealth {
    const NAME: &str = "alert-health";
    /// `None` from a node that does not evaluate the group.
    type Response = Result<Option<Health>>;
}

async fn get_health(
    scheduler: Arc<Scheduler<Evaluator>>,
    request: GetHealth,
) -> Result<Option<Health>> {
    Ok(scheduler.worker(&request.group).await?.map(|evaluator| evaluator.health()))
}

impl Alerts {
    /// A data node evaluates its share of the alerts from now on.
    pub fn start(queries: Queries, environment: Arc<dyn Environment>) -> Self {
        let own = queries.clone();
        let start = move |group| Ok(Evaluator::new(group, own.clone(), environment.clone()));
        let scheduler = Arc::new(Scheduler::new(queries.router.clone(), start));
        let own = scheduler.clone();
        queries.router.serve(move |request: GetHealth, _| get_health(own.clone(), request).map(Ok));
        let task = tokio::spawn(join(scheduler.clone().run(), keep_groups(scheduler.clone())))
            .abort_handle();
        Self { queries, scheduler, task }
    }

    /// Returns once readings that are written from now on count as new. Old ones are read in the background.
    pub async fn create(
        &self,
        name: &str,
        from: &Namespace,
        rule: Rule,
        webhook: Option<String>,
    ) -> Result<()> {
        let router = &self.queries.router;
        Condition::compile(&self.queries, from, &rule).await?;
        let id = Alert::create(router, name, from, rule, webhook).await?;
        RuleGroup::update(router, from).await?;
        let began = Instant::now();
        while began.elapsed() < START_TIMEOUT
            && self.health(from).await.is_ok_and(|it| it.error.is_none() && it.of(id).is_none())
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// How many episodes a rule finds in the last week, and the latest of them. It stores nothing.
    pub async fn dry_run(&self, from: &Namespace, rule: Rule) -> Result<(u64, Vec<Document>)> {
        let condition = Condition::compile(&self.queries, from, &rule).await?;
        let (spec, now) =
            (rule::spec_of(&self.queries.router.catalog(), from)?, clock::now().timestamp_millis());
        let week = now - DRY_RUN_MILLIS..now + 1;
        let timelines = scan::timelines(
            &self.queries,
            (from, &spec),
            &[&condition],
            None,
            &week,
            10 * scan::MAX_CHANGES,
        )
        .await?;
        let mut found = Vec::new();
        for (device, timelines) in &timelines {
            let runs = timelines.iter().flatten().flat_map(|it| it.runs(&condition));
            found.extend(
                runs.filter(|run| run.depends_on(&week) && run.has_fired(&condition, now))
                    .map(|run| (run, device)),
            );
        }
        found.sort_by_key(|(run, _)| std::cmp::Reverse(run.since));
        let describe = |(run, device): &(run::Run, &Vec<u8>)| {
            doc! {
                "device": episode::device_value(&spec, device),
                "state": episode::State::of(Some(run)).name(),
                "since": bson::DateTime::from_millis(run.since),
                "until": run.until.map(bson::DateTime::from_millis),
            }
        };
        Ok((found.len() as u64, found.iter().take(DRY_RUN_EPISODES).map(describe).collect()))
    }

    /// Its episodes stay.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let router = &self.queries.router;
        let from = Alert::named(&*router.latest_catalog().await?, name)?.from.clone();
        router
            .update_record(name, |catalog, _| named::<Alert>(catalog, name).map(|_| None::<Alert>))
            .await?;
        Ok(RuleGroup::update(router, &from).await?)
    }

    async fn health(&self, from: &Namespace) -> Result<Health> {
        self.scheduler.call(from.as_str(), GetHealth { group: from.to_string() }).await
    }

    /// In order of name.
    pub async fn status(&self) -> Result<Vec<AlertStatus>> {
        let catalog = self.queries.router.latest_catalog().await?;
        let groups = Vec::from_iter(catalog.records::<RuleGroup>());
        let mut calls = Vec::new();
        for group in &groups {
            calls.push(self.health(&group.from));
        }
        let healths =
            BTreeMap::from_iter(groups.iter().map(|it| &it.from).zip(join_all(calls).await));
        let describe = |alert: &Alert| {
            let health = match healths.get(&alert.from) {
                Some(Ok(health)) => health.clone(),
                Some(Err(why)) if why.kind() != ErrorKind::NotFound => {
                    Health { error: Some(why.to_string()), ..Health::default() }
                }
                _ => Health::default(),
            };
            let own = health.of(alert.id).cloned().unwrap_or_default();
            AlertStatus {
                alert: alert.clone(),
                node: health.node,
                firing: own.firing,
                is_current: own.is_current && health.error.is_none(),
                last_error: health.error.or(own.error),
                webhook_error: own.webhook_error,
            }
        };
        Ok(catalog.records::<Alert>().map(describe).collect())
    }

    pub async fn shutdown(&self) {
        self.task.abort();
        self.scheduler.shutdown().await;
    }
}

/// Finishes what a `create` or a `remove` left undone when its node failed.
async fn keep_groups(scheduler: Arc<Scheduler<Evaluator>>) {
    loop {
        tokio::time::sleep(GROUP_INTERVAL).await;
        let outdated = RuleGroup::outdated(&scheduler.router.catalog());
        for from in if scheduler.leads_catalog() { outdated } else { Vec::new() } {
            if let Err(why) = RuleGroup::update(&scheduler.router, &from).await {
                tracing::warn!("cannot start the alerts on {from}: {why}");
            }
        }
    }
}
