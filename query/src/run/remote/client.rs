//! The merger's end of a call.

use std::sync::Arc;

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use sonde_cluster::clock::Instant;
use sonde_cluster::rpc::Responses;
use sonde_cluster::{NodeId, Route};
use sonde_model::ShardId;

use super::wire::{self, Frame, RunShardPart};
use crate::error::{Error, ErrorKind, Result};
use crate::plan::Plan;
use crate::run::context::Context;
use crate::run::output::ShardOutput;
use crate::run::{threads, workers};

/// The merged outputs of one node's shards, for a thread that may block.
pub struct RemoteShards {
    shards: Vec<ShardId>,
    context: Arc<Context>,
    /// `None` after the last frame, or a failure.
    frames: Option<Responses<Result<Frame>>>,
    /// What is left of the latest frame.
    outputs: Bytes,
}

impl RemoteShards {
    /// Returns once the node's shards have all accepted.
    pub async fn open(
        node: NodeId,
        routes: Vec<Route>,
        plan: &Plan,
        context: &Arc<Context>,
    ) -> Result<Self> {
        let shards: Vec<_> = routes.iter().map(|route| route.shard).collect();
        let limit = context.lifetime.limit;
        let request = RunShardPart {
            query: plan.query.clone(),
            pipeline: wire::encode_pipeline(&plan.query)?,
            collection: plan.collection.clone(),
            routing: plan.routing.share(&shards),
            routes,
            time: limit.map(|it| (it.end.saturating_duration_since(Instant::now()), it.given)),
            is_explained: context.options.is_explained,
            is_nested: context.admission().is_none(),
        };
        let frames = context.router.open(node, request);
        let mut frames = frames.map_err(|why| Error::unreachable(&shards, why))?;
        let first = workers::await_shards(&shards, context, frames.next().map(Ok)).await?;
        let mut remote =
            Self { shards, context: context.clone(), frames: None, outputs: Bytes::new() };
        remote.receive(first, frames).map(|()| remote)
    }

    fn receive(
        &mut self,
        frame: Option<sonde_cluster::Result<Result<Frame>>>,
        rest: Responses<Result<Frame>>,
    ) -> Result<()> {
        let lost = |why: &str| Error::unreachable(&self.shards, why);
        let frame = match frame {
            None => Err(lost("the answer ended early")),
            Some(Err(why)) => Err(lost(&why.to_string())),
            // Had this node cancelled the query, it would not be listening.
            Some(Ok(Err(it))) if it.kind() == ErrorKind::Cancelled => {
                Err(lost("the node is stopping"))
            }
            Some(Ok(frame)) => frame,
        }?;
        self.context.stats.merge(frame.stats);
        self.context.budget.count_spilled(frame.bytes_spilled);
        self.frames = (!frame.is_last).then_some(rest);
        self.outputs = frame.outputs;
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<ShardOutput>> {
        while self.outputs.is_empty() {
            let Some(mut frames) = self.frames.take() else { return Ok(None) };
            self.context.check()?;
            let frame = threads::block_on_checked(frames.next(), || self.context.check())?;
            self.receive(frame, frames)?;
        }
        wire::take_output(&mut self.outputs).map(Some)
    }
}

impl Iterator for RemoteShards {
    type Item = Result<ShardOutput>;

    fn next(&mut self) -> Option<Result<ShardOutput>> {
        let output = self.next_output();
        output.inspect_err(|_| (self.frames, self.outputs) = (None, Bytes::new())).transpose()
    }
}
