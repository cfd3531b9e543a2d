//! The shards' end of a call.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use sonde_cluster::memory::OPEN_QUERY_BYTES;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::RunShardPart;
use super::wire::{self, Frame, Question};
use crate::Queries;
use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::lifetime::TimeLimit;
use crate::plan::{Plan, Recipe};
use crate::run::batches::{Receiver, Sender};
use crate::run::shard::Outputs;
use crate::run::{Owned, Reader, Terms, lanes, merger};

impl Queries {
    /// Has this node run the parts of other nodes' queries that read its shards.
    pub(crate) fn serve_shard_parts(&self) {
        let queries = self.clone();
        self.router.serve_stream(move |RunShardPart(question), _| {
            let queries = queries.clone();
            let start = stream::once(async move { Answer::start(&queries, question).await });
            let frames = start.flat_map(|answer| stream::unfold(Some(answer), next_frame));
            let unsent = |why: Error| sonde_cluster::Error::Invalid(why.to_string());
            frames.map(move |frame| frame.map_err(unsent)).boxed()
        });
    }
}

async fn next_frame(
    answer: Option<Result<Answer>>,
) -> Option<(Result<Bytes>, Option<Result<Answer>>)> {
    let failure = match answer? {
        Ok(mut answer) => match answer.next().await {
            Ok((frame, outputs)) => {
                return Some((
                    wire::encode(&frame, &outputs),
                    (!frame.is_last).then_some(Ok(answer)),
                ));
            }
            Err(error) => error,
        },
        Err(error) => error,
    };
    Some((wire::encode(&Frame { failure: Some(failure), ..Frame::default() }, &[]), None))
}

/// A shard part in progress, which stops when this is dropped.
struct Answer {
    context: Owned,
    /// `None` once the caller has been told.
    accepted: Option<oneshot::Receiver<()>>,
    outputs: Receiver<Vec<u8>>,
    threads: Vec<JoinHandle<()>>,
}

impl Answer {
    async fn start(queries: &Queries, mut bytes: Bytes) -> Result<Self> {
        let Question { name, subject, routes, time, is_explained, is_subquery } =
            wire::take_header(&mut bytes)?;
        let limit = time.and_then(|(left, given)| TimeLimit::from_now(left, given));
        let context = Owned::new(
            queries,
            name,
            Terms { reader: Reader::OtherNode, limit, is_explained, ..Terms::default() },
        );
        context.check()?;
        // It is refused at once, since its query may hold what another node's query waits for.
        let needed = if is_subquery { 0 } else { OPEN_QUERY_BYTES };
        let reserved = context.router.host().memory.query_parts.reserve(needed).await;
        let shards = Vec::from_iter(routes.iter().map(|route| route.shard));
        let reserved = reserved.map_err(|why| Error::unreachable(&shards, why))?;
        let variables = Variables::within(context.lifetime.clone());
        let plan = context.threads.run(move || {
            let work = Arc::new(wire::decode_work(bytes, variables)?);
            Plan::new(Recipe { subject, work })
        });
        let plan = Arc::new(plan.await??);
        let shards = lanes::open(&routes, &plan, &context).await?;

        // The merger keeps the usual time, so this ends only a part that starves others.
        let patience = (!is_subquery).then_some(Duration::MAX);
        let (accept, accepted) = oneshot::channel();
        let accept = move || accept.send(()).unwrap_or_default();
        let send = move |plan: &Plan, lanes: Vec<Outputs<'_>>, sender: &Sender<_>| {
            let outputs = merger::join(plan.merge, lanes);
            sender.send_all(outputs.map(|output| wire::encode_output(output?)), Vec::len)
        };
        let (outputs, threads) =
            lanes::spawn(&plan, shards, &context.0, Some(reserved), patience, accept, send)?;
        Ok(Self { context, accepted: Some(accepted), outputs, threads })
    }

    async fn next(&mut self) -> Result<(Frame, Vec<Vec<u8>>)> {
        // A refusal comes as the outputs' failure.
        if let Some(accepted) = self.accepted.take()
            && accepted.await.is_ok()
        {
            return Ok(Default::default());
        }
        let outputs = self.outputs.next().await?.unwrap_or_default();
        let mut frame = Frame { is_last: self.outputs.has_ended(), ..Frame::default() };
        if frame.is_last {
            if self.context.meter.is_explained {
                lanes::join(std::mem::take(&mut self.threads)).await?;
            }
            frame.bytes_spilled = self.context.budget.spilled();
        }
        frame.counts = Some(self.context.meter.take());
        Ok((frame, outputs))
    }
}
