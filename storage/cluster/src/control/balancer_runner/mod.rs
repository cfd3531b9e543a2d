//! Runs the balancer on the catalog's primary: measures the shards, asks for a plan, carries it out.
//!
//! It keeps nothing that matters. The catalog checks each split, merge and move as it is applied,
//! and the next primary begins with a survey of its own.

mod migrations;
mod monitor;

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;

use self::monitor::{LoadMonitor, Observation};
use crate::catalog::Change;
use crate::clock::Instant;
use crate::control::balancer::{Balancer, Plan};
use crate::error::{Error, Result};
use crate::ids::GroupId;
use crate::router::Router;
use crate::router::stats::FindSplitPoints;

const TICK: Duration = Duration::from_millis(200);
const ROUND: Duration = Duration::from_secs(1);
/// With no writes, and no change for a minute.
const IDLE_ROUND: Duration = Duration::from_secs(5);
const IDLE_AFTER: Duration = Duration::from_secs(60);
/// A round waits this many times as long as the shards took to report: at rest, and with work to do.
const REST_FACTOR: u32 = 50;
const WORK_FACTOR: u32 = 4;
/// A report that took longer was held up, as by an election, and must not stop balancing for minutes.
const MAX_COST: Duration = Duration::from_secs(1);
/// A new shard or a change of zones counts as work for this long, since a plan waits for more.
const NEW_GOALS_PERIOD: Duration = Duration::from_secs(10);
const FAILURE_BACKOFF: Duration = Duration::from_secs(3);
const MAX_CONCURRENT_SPLITS: usize = 4;

pub(super) async fn run(router: &Router) -> Error {
    loop {
        if router.host.replicas.leads(GroupId::Catalog) {
            let mut runner =
                Runner { router, balancer: Balancer::default(), monitor: LoadMonitor::new() };
            runner.run().await;
        }
        tokio::time::sleep(TICK).await;
    }
}

struct Runner<'a> {
    router: &'a Router,
    balancer: Balancer,
    monitor: LoadMonitor,
}

impl Runner<'_> {
    /// Returns when this node is no longer the catalog's primary.
    async fn run(&mut self) {
        let (mut goals, mut goals_changed) = (self.router.catalog(), Instant::now());
        while self.router.host.replicas.leads(GroupId::Catalog) {
            let (is_working, is_written) = self.round().await.unwrap_or_else(|error| {
                tracing::debug!("the balancer: {error}");
                (false, true)
            });
            let (ended, cost) = (Instant::now(), self.monitor.cost.min(MAX_COST));
            loop {
                let catalog = self.router.catalog();
                self.monitor.observe(&catalog);
                let is_draining = catalog.shards.iter().any(|shard| shard.is_draining);
                if !migrations::has_same_goals(&goals, &catalog) {
                    (goals, goals_changed) = (catalog, Instant::now());
                }
                let is_idle = !is_written && self.monitor.unchanged_for() > IDLE_AFTER;
                let pause = match () {
                    () if is_working || goals_changed >= ended => cost * WORK_FACTOR,
                    () if is_draining || goals_changed.elapsed() < NEW_GOALS_PERIOD => {
                        ROUND.max(cost * WORK_FACTOR)
                    }
                    () if is_idle => IDLE_ROUND.max(cost * REST_FACTOR),
                    () => ROUND.max(cost * REST_FACTOR),
                };
                let is_due = ended.elapsed() + TICK >= pause;
                tokio::time::sleep(TICK).await;
                if is_due {
                    break;
                }
            }
        }
    }

    /// Returns whether there was anything to do, and whether anything is being written.
    async fn round(&mut self) -> Result<(bool, bool)> {
        let catalog = self.router.catalog();
        for shard in catalog.shards.iter().filter(|shard| catalog.is_drained(shard)) {
            self.router.change(Change::RemoveShard { shard: shard.id }).await?;
            tracing::info!("shard {} is drained, and has been removed", shard.id);
        }
        let Some(observation) = self.monitor.survey(self.router).await else {
            return Ok((true, true));
        };
        // With many chunks this takes long enough to hold up the node's other duties.
        let mut balancer = std::mem::take(&mut self.balancer);
        let planning = move || Ok((balancer.plan(&observation.survey), balancer, observation));
        let (plan, balancer, observation) = crate::error::blocking(planning).await?;
        self.balancer = balancer;
        let reshaped =
            self.split(&observation, &plan).await.and(self.merge(&observation, &plan).await);
        let outcome = migrations::carry_out(self.router, &observation, &plan.moves).await;
        outcome
            .begun
            .into_iter()
            .for_each(|chunks| self.monitor.carry_write_rates(&observation, chunks));
        if outcome.has_failed {
            tokio::time::sleep(FAILURE_BACKOFF).await;
        }
        reshaped.map(|()| (!plan.is_empty(), observation.is_written))
    }

    async fn split(&mut self, observation: &Observation, plan: &Plan) -> Result<()> {
        let (router, mut calls) = (self.router, Vec::new());
        for split in &plan.splits {
            let (collection, chunk) = observation.chunk(split.chunk);
            let (shard, range) = (chunk.shard, chunk.range.clone());
            let (measure, shares) = (split.measure, split.shares.clone());
            let call = FindSplitPoints { shard, collection: collection.id, range, measure, shares };
            calls.push(async move {
                router.primary(GroupId::Shard(shard))?;
                router.call_primary(GroupId::Shard(shard), call).await
            });
        }
        let found: Vec<_> =
            futures::stream::iter(calls).buffered(MAX_CONCURRENT_SPLITS).collect().await;
        let (mut points, mut outcome) = (BTreeMap::<_, Vec<_>>::new(), Ok(()));
        for (split, cuts) in plan.splits.iter().zip(found) {
            let (collection, chunk) = observation.chunk(split.chunk);
            let is_inside = |cut: &_| chunk.range.min < *cut && *cut < chunk.range.max;
            match cuts.map(|cuts| Vec::from_iter(cuts.into_iter().filter(is_inside))) {
                Ok(cuts) if cuts.is_empty() => self.monitor.note_unsplittable(observation, split),
                Ok(cuts) => {
                    let (what, pieces) = (collection.describe(&chunk.range), cuts.len() + 1);
                    tracing::debug!("splitting {what} into {pieces}, by {:?}", split.measure);
                    points.entry(collection.id).or_default().extend(cuts);
                }
                Err(error) => outcome = Err(error),
            }
        }
        for (collection, points) in points {
            outcome = outcome.and(router.change(Change::Split { collection, points }).await);
        }
        outcome
    }

    async fn merge(&self, observation: &Observation, plan: &Plan) -> Result<()> {
        for chunks in &plan.merges {
            let ((collection, range), catalog) = (observation.range(chunks), self.router.catalog());
            let current = catalog.collection_with(collection.id)?.map()?.overlapping(&range);
            // Someone may have split one by hand since the survey.
            if !catalog.balancing.is_off && current == collection.map()?.overlapping(&range) {
                tracing::debug!("merging {}", collection.describe(&range));
                self.router.change(Change::Merge { collection: collection.id, range }).await?;
            }
        }
        Ok(())
    }
}
