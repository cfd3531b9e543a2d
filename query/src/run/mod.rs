//! Runs a plan, off the async threads.
//!
//! The merger's thread also runs the first shard's part, so a query on one shard takes one thread.
//! Every other shard gets its own. All wait while their reader is behind, and stop when it leaves.

mod batches;
mod context;
mod host;
mod merger;
mod shard;

use std::sync::Arc;

use bson::Document;
use tokio::task::{JoinHandle, spawn_blocking};

pub use context::Context;

use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::value::document_footprint;
use batches::Receiver;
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
        self.documents.next().await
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
    let mut measurements = cursor.context.measurements();
    measurements.insert("rowsReturned", returned);
    Ok(measurements)
}

pub async fn start(plan: Plan, context: Context) -> Result<Cursor> {
    let mut readers = Vec::new();
    if let Some(collection) = plan.collection {
        for (shard, ranges) in &plan.targets {
            readers
                .push((collection, context.router.read(*shard, collection, ranges.clone()).await?));
        }
    }
    let (plan, context) = (Arc::new(plan), Arc::new(context));
    let (mut readers, mut threads, mut others) = (readers.into_iter(), Vec::new(), Vec::new());
    let first = readers.next();
    for (collection, reader) in readers {
        let ((sender, receiver), plan, context) =
            (batches::channel(), plan.clone(), context.clone());
        others.push(receiver);
        threads.push(spawn_blocking(move || {
            let send = |outputs: Outputs<'_>| sender.send_all(outputs, Output::footprint);
            let run = || shard::run(&plan, collection, &reader.snapshot()?, &context, send);
            run().unwrap_or_else(|error| sender.fail(error));
        }));
    }

    let ((sender, documents), shared) = (batches::channel(), context.clone());
    threads.push(spawn_blocking(move || {
        let merge = |own: Outputs<'_>| {
            let others =
                others.into_iter().map(|other| Box::new(other.into_items()) as Outputs<'_>);
            let mut shards: Vec<_> = [own].into_iter().chain(others).collect();
            let rows = merger::run(&plan, &mut shards, &shared)?;
            let documents = rows.map(|row| Ok(row?.document));
            sender.send_all(documents, document_footprint)?;
            // Shards with a limit of their own get to reach it, so that counts do not vary by race.
            if shared.is_explained() && plan.shard_part.is_limited() {
                shards.into_iter().flatten().map_while(Result::ok).for_each(drop);
            }
            Ok(())
        };
        let run = || match &first {
            Some((id, reader)) => shard::run(&plan, *id, &reader.snapshot()?, &shared, merge),
            None => merge(Box::new(std::iter::empty())),
        };
        let outcome = run();
        shared.stop();
        outcome.unwrap_or_else(|error| sender.fail(error));
    }));
    Ok(Cursor { documents, context, threads })
}
