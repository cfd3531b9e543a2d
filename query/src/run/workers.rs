//! Runs a shard part on this node's shards.
//!
//! The shards are dealt to worker threads, one for each core at most. The first worker also
//! consumes the outputs of all, so a query that reads little takes one thread on any number of
//! shards.

use std::sync::Arc;

use futures::future::try_join_all;
use sonde_cluster::memory::Reservation;
use sonde_cluster::{Route, ShardReader};
use sonde_model::ShardId;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use super::channel::{Receiver, Sender, channel};
use super::context::Context;
use super::output::{ShardOutput, ShardOutputs};
use super::shard::ShardRunner;
use super::threads::{self, CORES};
use crate::error::{Error, Result, shard_names};
use crate::plan::Plan;

/// Those of a plan's shards that were routed to this node, open for reading.
pub struct LocalShards {
    readers: Vec<(ShardId, ShardReader)>,
    plan: Arc<Plan>,
    context: Arc<Context>,
    /// It is held until every worker has ended.
    reserved: Option<Reservation>,
}

pub struct Workers<T> {
    /// Resolves once every shard has taken its snapshot. If one refuses, `output` tells why.
    pub accepted: oneshot::Receiver<()>,
    pub output: Receiver<T>,
    threads: Vec<JoinHandle<()>>,
}

impl LocalShards {
    pub async fn open(
        routes: &[Route],
        plan: &Arc<Plan>,
        context: &Arc<Context>,
        reserved: Option<Reservation>,
    ) -> Result<Self> {
        let open = |route: Route| async move {
            let target = plan.routing.targets.iter().find(|target| target.0 == route.shard);
            let (Some(collection), Some((shard, ranges))) = (plan.collection.id, target) else {
                return Err(Error::internal("a shard was routed to, but is not in the plan"));
            };
            let read = sonde_cluster::read(&context.router, route, collection, ranges.clone());
            // On the heap, since each future that wraps it would hold its state twice.
            let read = Box::pin(async { read.await.map_err(Error::of_read) });
            Ok((*shard, await_shards(&[*shard], context, read).await?))
        };
        let readers = try_join_all(routes.iter().copied().map(open)).await?;
        Ok(Self { readers, plan: plan.clone(), context: context.clone(), reserved })
    }

    /// Starts the workers. The first calls `consume` with the outputs of each, unless a shard
    /// refuses.
    pub fn spawn<T: Send + 'static>(
        self,
        consume: impl FnOnce(&Plan, &Context, Vec<ShardOutputs<'_>>, &Sender<T>) -> Result<()>
        + Send
        + 'static,
    ) -> Result<Workers<T>> {
        let Self { mut readers, plan, context, reserved } = self;
        let per_worker = readers.len().div_ceil(if plan.input.is_small() { 1 } else { *CORES });
        // A worker accepts by dropping its end of this channel.
        let (refuse, mut refusals) = mpsc::unbounded_channel();
        let mut threads = Vec::new();
        let mut others = Vec::new();
        while readers.len() > per_worker {
            let own = readers.split_off(readers.len() - per_worker);
            let (sender, receiver) = channel(&context, false);
            others.insert(0, receiver);
            let (plan, refuse, reserved) = (plan.clone(), refuse.clone(), reserved.clone());
            threads.push(context.threads.spawn(move || {
                let _held = reserved;
                let runner = ShardRunner { plan: &plan, context: sender.context() };
                let snapshots = match runner.snapshots(&own) {
                    Ok(snapshots) => snapshots,
                    Err(refusal) => return drop(refuse.send(refusal)),
                };
                drop(refuse);
                let sent = runner.run(&snapshots, |it| sender.send_all(it, ShardOutput::footprint));
                sent.unwrap_or_else(|error| sender.fail(error));
            })?);
        }
        drop(refuse);
        let (accept, accepted) = oneshot::channel();
        let (sender, output) = channel(&context, true);
        threads.push(context.threads.spawn(move || {
            let _held = reserved;
            let context = sender.context();
            let runner = ShardRunner { plan: &plan, context };
            let run = || {
                context.check()?;
                let snapshots = runner.snapshots(&readers)?;
                threads::block_on(refusals.recv()).map_or(Ok(()), Err)?;
                accept.send(()).unwrap_or_default();
                runner.run(&snapshots, |own| {
                    let others = others.into_iter().map(|it| Box::new(it.into_items()) as _);
                    consume(&plan, context, [own].into_iter().chain(others).collect(), &sender)
                })
            };
            run().unwrap_or_else(|error| sender.fail(error));
            context.lifetime.stop();
        })?);
        Ok(Workers { accepted, output, threads })
    }
}

impl<T> Workers<T> {
    /// Waits for the threads to end, after which the query's counts are final.
    pub async fn join(&mut self) -> Result<()> {
        try_join_all(self.threads.drain(..)).await.map(drop).map_err(|_| threads::failed())
    }
}

/// Waits for shards to accept a query, until its deadline or its time limit at most.
pub async fn await_shards<T>(
    shards: &[ShardId],
    context: &Context,
    accept: impl Future<Output = Result<T>>,
) -> Result<T> {
    let accept = context.lifetime.awaiting(|| shard_names(shards), accept);
    let Some(deadline) = context.options.deadline else { return accept.await };
    let late = |_| Error::unreachable(shards, "no answer before the deadline");
    tokio::time::timeout_at(deadline, accept).await.map_err(late)?
}
