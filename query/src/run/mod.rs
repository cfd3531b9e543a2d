//! Runs a plan, off the async threads.
//!
//! The targeted shards are dealt into *lanes*, one for each core at most, and each lane gets a
//! thread. The first lane's also runs the merger part, so a query that reads little takes one thread
//! on any number of shards. All wait while their reader is behind, and stop when it leaves.

mod batches;
mod context;
mod documents;
mod host;
mod merger;
mod meter;
mod shard;
mod threads;

use std::sync::Arc;

use bson::Document;
use futures::future::try_join_all;
use sonde_cluster::ShardReader;
use tokio::task::JoinHandle;

pub use context::Context;
pub use threads::{CORES, STACK_BYTES, Threads};

use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::value::document_footprint;
use batches::{Receiver, Sender};
use shard::{Output, Outputs};

/// A query's results. Dropping it cancels the query.
pub struct Cursor {
    documents: Receiver<Document>,
    context: Arc<Context>,
    threads: Vec<JoinHandle<()>>,
}

impl Cursor {
    /// One or more documents, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Document>>, Error> {
        self.context.in_time(self.documents.next()).await
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.context.stop();
    }
}

/// Runs the plan to its end, and reports what it read and sent.
pub async fn measure(plan: Plan, context: Context) -> Result<Document> {
    let mut cursor = start(plan, context).await?;
    let mut returned = 0;
    while let Some(batch) = cursor.next_batch().await? {
        returned += batch.len() as i64;
    }
    for thread in cursor.threads.drain(..) {
        thread.await.map_err(|_| Error::internal("a query thread failed"))?;
    }
    let mut measurements = cursor.context.meter.describe();
    measurements.insert("bytesSpilled", cursor.context.budget.spilled() as i64);
    measurements.insert("rowsReturned", returned);
    Ok(measurements)
}

pub async fn start(plan: Plan, context: Context) -> Result<Cursor> {
    let reads = plan.collection.iter().flat_map(|&collection| {
        let router = &context.router;
        plan.targets.iter().map(move |(id, ranges)| async move {
            router.read(router.route(*id, Default::default(), 0)?, collection, ranges.clone()).await
        })
    });
    let reads = try_join_all(reads);
    let mut readers = context.in_time(async { Ok(reads.await?) }).await?;
    let lanes = if plan.shard_part.input.is_small() { 1 } else { *CORES };
    let lane_len = readers.len().div_ceil(lanes);

    let (plan, context) = (Arc::new(plan), Arc::new(context));
    let (mut threads, mut others) = (Vec::new(), Vec::new());
    while readers.len() > lane_len {
        let lane = readers.split_off(readers.len() - lane_len);
        let ((sender, receiver), plan) = (batches::channel(&context, None), plan.clone());
        others.insert(0, receiver);
        threads.push(context.threads.spawn(move || {
            let send = |outputs: Outputs<'_>| sender.send_all(outputs, Output::footprint);
            shard::run(&plan, &lane, sender.context(), send).unwrap_or_else(|e| sender.fail(e));
        })?);
    }
    let (sender, documents) = batches::channel(&context, context.patience);
    threads.push(context.threads.spawn(move || {
        merge(&plan, &readers, others, &sender).unwrap_or_else(|error| sender.fail(error));
        sender.context().stop();
    })?);
    Ok(Cursor { documents, context, threads })
}

/// Runs the first lane and the merger part.
fn merge(
    plan: &Plan,
    lane: &[ShardReader],
    others: Vec<Receiver<Output>>,
    sender: &Sender<Document>,
) -> Result<()> {
    let context = sender.context();
    context.check()?;
    shard::run(plan, lane, context, |own| {
        let others = others.into_iter().map(|other| Box::new(other.into_items()) as Outputs<'_>);
        let mut lanes: Vec<_> = [own].into_iter().chain(others).collect();
        let rows = merger::run(plan, &mut lanes, context)?;
        let documents = rows.map(|row| context.check().and(row).map(|row| row.document));
        sender.send_all(documents, document_footprint)?;
        // Shards with a limit of their own get to reach it, so that counts do not vary by race.
        if context.meter.is_explained && plan.shard_part.is_limited() {
            lanes.into_iter().flatten().map_while(Result::ok).for_each(drop);
        }
        Ok(())
    })
}
