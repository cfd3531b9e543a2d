//! The merger's end of a call.

use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use sonde_cluster::clock::Instant;
use sonde_cluster::rpc::Responses;
use sonde_cluster::{NodeId, Route};
use sonde_model::ShardId;

use super::RunShardPart;
use super::wire::{self, Frame, Question};
use crate::error::{Error, ErrorKind, Result};
use crate::plan::Plan;
use crate::run::batches::CHECK_EVERY;
use crate::run::shard::Output;
use crate::run::{Context, lanes, threads};

/// The joined outputs of one node's shards, for a thread that may block.
pub struct Call {
    shards: Vec<ShardId>,
    context: Arc<Context>,
    /// `None` after the last.
    frames: Option<Responses<Bytes>>,
    /// What is left of the latest frame.
    outputs: Bytes,
}

impl Call {
    /// Returns once the node's shards have all accepted.
    pub async fn open(
        node: NodeId,
        routes: Vec<Route>,
        plan: &Plan,
        context: &Arc<Context>,
    ) -> Result<Self> {
        let shards: Vec<_> = routes.iter().map(|route| route.shard).collect();
        let limit = context.lifetime.limit;
        let question = Question {
            name: context.collection.clone(),
            subject: plan.recipe.subject.clone(),
            routes,
            time: limit.map(|it| (it.end.saturating_duration_since(Instant::now()), it.given)),
            is_explained: context.meter.is_explained,
            is_subquery: context.admission.is_none(),
        };
        let question = wire::encode(&question, &[wire::encode_work(&plan.recipe.work)?])?;
        let accept = async {
            let frames = context.router.open(node, RunShardPart(question));
            let mut frames = frames.map_err(|why| Error::unreachable(&shards, why))?;
            Ok((frames.next().await, frames))
        };
        let (first, frames) = lanes::by_deadline(&shards, context, accept).await?;
        let (context, frames) = (context.clone(), Some(frames));
        let mut call = Self { shards, context, frames, outputs: Bytes::new() };
        call.receive(first).map(|()| call)
    }

    fn receive(&mut self, frame: Option<sonde_cluster::Result<Bytes>>) -> Result<()> {
        let lost = |why: &dyn std::fmt::Display| Error::unreachable(&self.shards, why);
        let mut bytes =
            frame.ok_or_else(|| lost(&"the answer ended early"))?.map_err(|why| lost(&why))?;
        let Frame { counts, bytes_spilled, failure, is_last } = wire::take_header(&mut bytes)?;
        match failure {
            // Had this node cancelled it, it would not be listening.
            Some(error) if error.kind() == ErrorKind::Cancelled => {
                return Err(lost(&"the node is stopping"));
            }
            Some(error) => return Err(error),
            None => {}
        }
        counts.into_iter().for_each(|counts| self.context.meter.add(counts));
        self.context.budget.count_spilled(bytes_spilled);
        self.frames.take_if(|_| is_last);
        self.outputs = bytes;
        Ok(())
    }

    fn next_output(&mut self) -> Result<Option<Output>> {
        while self.outputs.is_empty() {
            let Some(frames) = &mut self.frames else { return Ok(None) };
            self.context.check()?;
            if let Some(frame) = threads::wait(CHECK_EVERY, frames.next())? {
                self.receive(frame)?;
            }
        }
        wire::take_output(&mut self.outputs).map(Some)
    }
}

impl Iterator for Call {
    type Item = Result<Output>;

    fn next(&mut self) -> Option<Result<Output>> {
        let output = self.next_output();
        if output.is_err() {
            (self.frames, self.outputs) = (None, Bytes::new());
        }
        output.transpose()
    }
}
