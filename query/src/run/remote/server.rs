//! The shards' end of a call.

use std::sync::Arc;

use futures::{StreamExt, TryFutureExt, stream};
use sonde_cluster::memory::OPEN_QUERY_BYTES;

use super::wire::{self, Frame, RunShardPart};
use crate::Queries;
use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::lifetime::TimeLimit;
use crate::plan::Plan;
use crate::run::context::{ContextGuard, QueryOptions, ResultDestination};
use crate::run::output;
use crate::run::workers::{LocalShards, Workers};

impl Queries {
    /// Has this node run the parts of other nodes' queries that read its shards.
    pub(crate) fn serve_shard_parts(&self) {
        let queries = self.clone();
        self.router.serve_stream(move |request, _| {
            let frames = RunningPart::start(queries.clone(), request).map_ok(|part| {
                let outputs = stream::try_unfold(part, RunningPart::next_frame);
                stream::iter([Ok(Frame::default())]).chain(outputs)
            });
            frames.try_flatten_stream().map(Ok).boxed()
        });
    }
}

/// A shard part in progress, which stops when this is dropped.
struct RunningPart {
    _outer: ContextGuard,
    context: ContextGuard,
    workers: Workers<Vec<u8>>,
}

impl RunningPart {
    /// Returns once every shard has accepted.
    async fn start(queries: Queries, request: RunShardPart) -> Result<Self> {
        let RunShardPart { query, pipeline, collection, routing, routes, is_nested, .. } = request;
        let options = QueryOptions {
            consumer: if is_nested { ResultDestination::Stage } else { ResultDestination::Merger },
            limit: request.time.and_then(|(left, given)| TimeLimit::from_now(left, given)),
            is_explained: request.is_explained,
            ..QueryOptions::default()
        };
        let context = ContextGuard::new(&queries, collection.name.clone(), options);
        context.check()?;
        // This pool refuses at once, since the query may hold what another node's query waits for.
        let needed = if is_nested { 0 } else { OPEN_QUERY_BYTES };
        let reserved = context.router.host().memory.query_parts.reserve(needed).await;
        let shards = Vec::from_iter(routes.iter().map(|route| route.shard));
        let reserved = reserved.map_err(|why| Error::unreachable(&shards, why))?;
        let mut query = Arc::unwrap_or_clone(query);
        query.variables = Variables::within(context.lifetime.clone());
        let plan = context.threads.run(move || {
            let query = wire::decode_pipeline(&pipeline, query)?;
            Plan::new(Arc::new(query), collection, |_| routing)
        });
        let plan = Arc::new(plan.await??);
        let outer = context;
        let context = outer.attempt_context(&plan.query);
        let local = LocalShards::open(&routes, &plan, &context.0, Some(reserved)).await?;
        let mut workers = local.spawn(|plan, _, streams, sender| {
            let outputs = output::merge(plan.merge, streams);
            sender.send_all(outputs.map(|output| wire::encode_output(output?)), Vec::len)
        })?;
        if (&mut workers.accepted).await.is_err() {
            workers.output.next().await?;
        }
        Ok(Self { _outer: outer, context, workers })
    }

    async fn next_frame(mut self) -> Result<Option<(Frame, Self)>> {
        if self.workers.output.has_ended() {
            return Ok(None);
        }
        let outputs = self.workers.output.next().await?.unwrap_or_default().concat().into();
        let is_last = self.workers.output.has_ended();
        if is_last && self.context.options.is_explained {
            self.workers.join().await?;
        }
        let bytes_spilled = if is_last { self.context.budget.spilled() } else { 0 };
        let stats = self.context.stats.take();
        Ok(Some((Frame { outputs, stats, bytes_spilled, is_last }, self)))
    }
}
