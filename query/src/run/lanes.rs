//! Runs a shard part on this node's shards.
//!
//! They are dealt into *lanes*, one for each core at most, and each lane gets a thread. The first
//! lane's also consumes the outputs of all, so a query that reads little takes one thread on any
//! number of shards.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures::future::try_join_all;
use sonde_cluster::memory::Reservation;
use sonde_cluster::{Route, ShardReader};
use sonde_model::ShardId;
use tokio::task::JoinHandle;

use super::batches::{self, Receiver, Sender};
use super::shard::{self, Output, Outputs};
use super::{CORES, Context};
use crate::error::{Error, Result, named};
use crate::plan::Plan;

pub type Shards = Vec<(ShardId, ShardReader)>;

/// Opens those of a plan's shards that were routed here.
pub async fn open(routes: &[Route], plan: &Plan, context: &Context) -> Result<Shards> {
    let open = |route: Route| async move {
        let target = plan.targets.iter().find(|target| target.0 == route.shard);
        let (Some(collection), Some((shard, ranges))) = (plan.collection, target) else {
            return Err(Error::internal("two nodes plan a query differently; upgrade the older"));
        };
        let read = sonde_cluster::read(&context.router, route, collection, ranges.clone());
        let read = async { read.await.map_err(Error::of_read) };
        Ok((*shard, by_deadline(&[*shard], context, read).await?))
    };
    try_join_all(routes.iter().copied().map(open)).await
}

/// Waits for shards to accept a query until its caller's deadline at most.
pub async fn by_deadline<T>(
    shards: &[ShardId],
    context: &Context,
    accept: impl Future<Output = Result<T>>,
) -> Result<T> {
    let accept = context.lifetime.awaiting(|| named(shards), accept);
    let Some(deadline) = context.deadline else { return accept.await };
    let late = |_| Error::unreachable(shards, "no answer before the deadline");
    tokio::time::timeout_at(deadline, accept).await.map_err(late)?
}

/// Calls `accepted` once every shard has taken its snapshot, and then `consume` with each lane's
/// outputs. So no row is sent if any shard refuses. What is `reserved` is held until every lane has ended.
pub fn spawn<T: Send + 'static>(
    plan: &Arc<Plan>,
    mut shards: Shards,
    context: &Arc<Context>,
    reserved: Option<Reservation>,
    patience: Option<Duration>,
    accepted: impl FnOnce() + Send + 'static,
    consume: impl FnOnce(&Plan, Vec<Outputs<'_>>, &Sender<T>) -> Result<()> + Send + 'static,
) -> Result<(Receiver<T>, Vec<JoinHandle<()>>)> {
    let lanes = if plan.shard_part.input.is_small() { 1 } else { *CORES };
    let lane_len = shards.len().div_ceil(lanes);
    // A lane accepts by dropping its end of this.
    let (refuse, refusals) = mpsc::channel();
    let (mut threads, mut others) = (Vec::new(), Vec::new());
    while shards.len() > lane_len {
        let (lane, refuse) = (shards.split_off(shards.len() - lane_len), refuse.clone());
        let ((sender, receiver), plan) = (batches::channel(context, None), plan.clone());
        others.insert(0, receiver);
        let reserved = reserved.clone();
        threads.push(context.threads.spawn(move || match shard::snapshots(&plan, &lane) {
            Ok(snapshots) => {
                let _held = reserved;
                drop(refuse);
                let send = |outputs: Outputs<'_>| sender.send_all(outputs, Output::footprint);
                let sent = shard::run(&plan, &snapshots, sender.context(), send);
                sent.unwrap_or_else(|error| sender.fail(error));
            }
            Err(refusal) => drop(refuse.send(refusal)),
        })?);
    }
    drop(refuse);
    let ((sender, receiver), plan) = (batches::channel(context, patience), plan.clone());
    threads.push(context.threads.spawn(move || {
        let _held = reserved;
        let first_lane = || {
            sender.context().check()?;
            let snapshots = shard::snapshots(&plan, &shards)?;
            refusals.recv().map_or(Ok(()), Err)?;
            accepted();
            shard::run(&plan, &snapshots, sender.context(), |own| {
                let others = others.into_iter().map(|it| Box::new(it.into_items()) as Outputs<'_>);
                consume(&plan, [own].into_iter().chain(others).collect(), &sender)
            })
        };
        first_lane().unwrap_or_else(|error| sender.fail(error));
        sender.context().lifetime.stop();
    })?);
    Ok((receiver, threads))
}

pub async fn join(threads: Vec<JoinHandle<()>>) -> Result<()> {
    try_join_all(threads).await.map(drop).map_err(|_| Error::internal("a query thread failed"))
}
