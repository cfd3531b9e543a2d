//! One run of a plan: its shards here, one call to each other node, and the merger.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bson::Document;
use futures::future::{try_join, try_join_all};
use parking_lot::Mutex;
use sonde_cluster::clock::Instant;
use sonde_cluster::memory::{OPEN_QUERY_BYTES, Reservation};
use sonde_cluster::{NodeId, Route};
use tokio::task::JoinHandle;

use super::admission::Permit;
use super::batches::{Receiver, Sender};
use super::found::Found;
use super::meter::Meter;
use super::remote::Call;
use super::shard::Outputs;
use super::{Owned, lanes, merger};
use crate::error::{Error, Result};
use crate::plan::Plan;

/// How often a query that has no slot is asked whether it has become long.
const WATCH_EVERY: Duration = Duration::from_millis(5);
/// A query is long after this much of [`Meter::work`]. Unlike time, that does not grow with the load.
const LONG_WORK: i64 = 100_000;
/// For work that the meter does not see: long expressions, and what other nodes have yet to report.
const LONG_TIME: Duration = Duration::from_millis(500);

pub struct Attempt {
    pub plan: Arc<Plan>,
    context: Owned,
    documents: Receiver<Found>,
    threads: Vec<JoinHandle<()>>,
    started: Instant,
    /// The thread that makes the rows owns it.
    streaming_slot: Weak<Mutex<Option<Permit>>>,
}

impl Attempt {
    /// `number` counts from 0, and varies the members that a secondary read asks.
    pub async fn start(
        plan: Plan,
        context: Owned,
        number: usize,
        reserved: Option<Reservation>,
    ) -> Result<Self> {
        let slot = Arc::new(Mutex::new(None));
        let streaming_slot = Arc::downgrade(&slot);
        let (plan, mut nodes) = (Arc::new(plan), BTreeMap::<NodeId, Vec<Route>>::new());
        for &(shard, _) in &plan.targets {
            let route = sonde_cluster::route(&context.router, shard, context.read_from, number);
            let route = route.map_err(Error::of_read)?;
            nodes.entry(route.node).or_default().push(route);
        }
        let own = context.router.node_id().and_then(|own| nodes.remove(&own)).unwrap_or_default();
        let calls = nodes.into_iter().map(|(node, all)| Call::open(node, all, &plan, &context.0));
        let (shards, calls) =
            try_join(lanes::open(&own, &plan, &context), try_join_all(calls)).await?;

        let merge = move |plan: &Plan, mut streams: Vec<Outputs<'_>>, sender: &Sender<_>| {
            let _held_until_the_last_row = slot;
            streams.extend(calls.into_iter().map(|call| Box::new(call) as Outputs<'_>));
            merge(plan, streams, sender)
        };
        let (documents, threads) =
            lanes::spawn(&plan, shards, &context.0, reserved, context.patience, || (), merge)?;
        Ok(Self { plan, context, documents, threads, started: Instant::now(), streaming_slot })
    }

    pub async fn next_batch(&mut self) -> Result<Option<Vec<Found>>> {
        self.context.lifetime.in_time(self.documents.next()).await
    }

    /// As [`Self::next_batch`], but `None` as soon as the query has proved to be long.
    pub async fn next_batch_if_short(&mut self) -> Option<Result<Option<Vec<Found>>>> {
        loop {
            if let Ok(batch) = tokio::time::timeout(WATCH_EVERY, self.next_batch()).await {
                return Some(batch);
            } else if self.context.meter.work() >= LONG_WORK
                || self.context.budget.held() >= OPEN_QUERY_BYTES
                || self.started.elapsed() >= LONG_TIME
            {
                return None;
            }
        }
    }

    /// Where to keep a slot until the last row is made. `None` if it has been.
    pub fn streaming_slot(&self) -> Option<Arc<Mutex<Option<Permit>>>> {
        self.streaming_slot.upgrade().filter(|_| !self.documents.has_ended())
    }

    pub fn trace(&self) -> (Arc<Plan>, Arc<Meter>) {
        (self.plan.clone(), self.context.meter.clone())
    }

    /// What it read and sent, once it has ended.
    pub async fn measure(self) -> Result<Document> {
        lanes::join(self.threads).await?;
        let mut measurements = self.context.meter.describe();
        measurements.insert("bytesSpilled", self.context.budget.spilled() as i64);
        Ok(measurements)
    }
}

fn merge(plan: &Plan, mut streams: Vec<Outputs<'_>>, sender: &Sender<Found>) -> Result<()> {
    let context = sender.context();
    let rows = merger::run(plan, &mut streams, context)?;
    let mut scratch = Vec::new();
    let mut finish = |document| match context.encodes {
        true => Found::encode(document, &mut scratch),
        false => Found::Document(document),
    };
    let found = rows.map(|row| context.check().and(row).map(|row| finish(row.document)));
    sender.send_all(found, Found::footprint)?;
    // Shards with a limit of their own get to reach it, so that counts do not vary by race.
    if context.meter.is_explained && plan.shard_part.is_limited() {
        streams.into_iter().flatten().map_while(Result::ok).for_each(drop);
    }
    Ok(())
}
