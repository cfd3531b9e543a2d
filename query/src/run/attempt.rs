//! One run of a query: its plan, its shards on this node, a call to each other node, and the
//! merger.
//!
//! Each shard is asked for the chunks that this node's map gives it, and refuses before its first
//! row unless it owns them all. The next attempt uses a newer map, so each reading counts once
//! while chunks move. If a secondary refuses, the next attempt goes to its primary.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures::future::{FutureExt, try_join, try_join_all};
use sonde_cluster::clock::Instant;
use sonde_cluster::memory::OPEN_QUERY_BYTES;
use sonde_cluster::{NodeId, Route};

use super::admission::{Admission, Permit, Slots};
use super::context::{Context, ContextGuard, ResultDestination};
use super::merger;
use super::output::ShardOutputs;
use super::remote::RemoteShards;
use super::result::ResultRow;
use super::workers::{LocalShards, Workers};
use crate::error::{Error, Resource, Result};
use crate::plan::{CollectionInfo, Plan, Query, Routing};

/// How often a query that has no slot is checked for having become long.
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A query is long after this much `QueryStats::cost`. Unlike time, that does not grow with the
/// load.
const LONG_COST: i64 = 100_000;
/// The same for work that is not counted: long expressions, and what other nodes have yet to
/// report.
const LONG_TIME: Duration = Duration::from_millis(500);

pub async fn plan(context: &Context, query: Arc<Query>) -> Result<Plan> {
    let catalog = context.catalog(&query).await?;
    let name = context.collection.clone();
    let plan = move || {
        let found = query.find(&name, &catalog);
        let collection = CollectionInfo::new(name, found, &catalog);
        Plan::new(query, collection, |input| Routing::new(found, input))
    };
    // Planning folds constants, which can be as much work as any expression.
    match context.options.consumer {
        ResultDestination::Stage => plan(),
        _ => context.threads.run(plan).await?,
    }
}

pub struct Attempt {
    pub plan: Arc<Plan>,
    pub context: ContextGuard,
    pub workers: Workers<ResultRow>,
    started: Instant,
    /// The merger's thread owns the slot, so it is free as soon as the last row is made.
    streaming_slot: Weak<OnceLock<Permit>>,
}

impl Attempt {
    /// Returns once every other node has accepted. `number` counts from 0, and varies the replicas
    /// that a secondary read asks.
    pub async fn start(context: &Context, query: &Arc<Query>, number: usize) -> Result<Self> {
        context.lifetime.in_time(Self::start_untimed(context, query, number).boxed()).await
    }

    async fn start_untimed(context: &Context, query: &Arc<Query>, number: usize) -> Result<Self> {
        // This comes before planning, which takes a thread and may take much memory.
        let reserved = match context.admission() {
            Some(admission) => Some(admission.reserve(OPEN_QUERY_BYTES).await?),
            None => None,
        };
        let plan = Arc::new(plan(context, query.clone()).await?);
        let context = context.attempt_context(query);
        let mut nodes = BTreeMap::<NodeId, Vec<Route>>::new();
        for &(shard, _) in &plan.routing.targets {
            let route =
                sonde_cluster::route(&context.router, shard, context.options.read_from, number);
            let route = route.map_err(Error::of_read)?;
            nodes.entry(route.node).or_default().push(route);
        }
        let own = context.router.node_id().and_then(|own| nodes.remove(&own)).unwrap_or_default();
        let local = LocalShards::open(&own, &plan, &context.0, reserved);
        let calls = nodes
            .into_iter()
            .map(|(node, routes)| RemoteShards::open(node, routes, &plan, &context.0));
        let (local, remote) = try_join(local, try_join_all(calls)).await?;

        let slot = Arc::new(OnceLock::new());
        let streaming_slot = Arc::downgrade(&slot);
        let workers = local.spawn(move |plan, context, mut streams, results| {
            let _held_until_the_last_row = slot;
            streams.extend(remote.into_iter().map(|node| Box::new(node) as ShardOutputs<'_>));
            merger::run(plan, streams, context, results)
        })?;
        Ok(Self { plan, context, workers, started: Instant::now(), streaming_slot })
    }

    pub async fn next_batch(&mut self) -> Result<Option<Vec<ResultRow>>> {
        self.context.lifetime.in_time(self.workers.output.next()).await
    }

    /// As [`Self::next_batch`], but fails as busy if the query proves to need a slot and none is
    /// free.
    pub async fn first_batch(
        &mut self,
        admission: &Admission,
        slots: &mut Slots,
    ) -> Result<Option<Vec<ResultRow>>> {
        let mut long_slot = slots.take_held(Resource::LongSlot);
        let batch = loop {
            if long_slot.is_some() {
                break self.next_batch().await?;
            } else if let Ok(batch) = tokio::time::timeout(POLL_INTERVAL, self.next_batch()).await {
                break batch?;
            } else if self.is_long() {
                long_slot = Some(slots.claim(admission, Resource::LongSlot)?);
            }
        };
        if let Some(slot) =
            self.streaming_slot.upgrade().filter(|_| !self.workers.output.has_ended())
        {
            drop(slot.set(slots.claim(admission, Resource::StreamingSlot)?));
        }
        Ok(batch)
    }

    fn is_long(&self) -> bool {
        self.context.stats.cost() >= LONG_COST
            || self.context.budget.held() >= OPEN_QUERY_BYTES
            || self.started.elapsed() >= LONG_TIME
    }
}
