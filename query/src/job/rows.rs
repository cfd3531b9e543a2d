//! What a job finds in its output collection.

use bson::{Bson, Document, bson};
use sonde_model::{Expiry, MILLI_NANOS, Namespace};

use super::window::Windows;
use crate::error::{Error, ErrorKind, Result, code};
use crate::write::read_batch;
use crate::{Queries, Request};

async fn aggregate(
    into: &Namespace,
    stages: Vec<Bson>,
    queries: &Queries,
) -> Result<Vec<Document>> {
    let mut cursor = queries.aggregate(Request::new(into.clone(), stages)).await?;
    Ok(read_batch(&mut cursor, usize::MAX).await?.unwrap_or_default())
}

/// The start of each window that has rows, ascending.
pub(super) async fn window_starts(into: &Namespace, queries: &Queries) -> Result<Vec<i64>> {
    let stages =
        vec![bson!({ "$group": { "_id": "$_id.window" } }), bson!({ "$sort": { "_id": 1 } })];
    let rows = aggregate(into, stages, queries).await?;
    Ok(rows
        .iter()
        .filter_map(|row| Some(row.get_datetime("_id").ok()?.timestamp_millis()))
        .collect())
}

/// Refuses a collection that is in use for something else, or whose rows would count twice.
pub(super) async fn check_output(
    from: &Namespace,
    into: &Namespace,
    windows: &Windows,
    queries: &Queries,
) -> Result<()> {
    let catalog = queries.router.latest_catalog().await?;
    // The catalog has its own words for a readings collection and another job's output.
    if catalog.collection(into).is_none_or(|found| found.spec.is_some())
        || catalog.owner_of(into).is_some()
    {
        return Ok(());
    }
    let refuse = |what: &str| {
        let message = format!("{into} holds {what}; give --into a new or empty collection");
        Err(Error::new(ErrorKind::Conflict, code::ILLEGAL_OPERATION, message))
    };
    let is_foreign = bson!({ "$or": [
        { "$ne": ["$_id", { "window": "$_id.window", "key": "$_id.key" }] },
        { "$ne": [{ "$type": "$_id.window" }, "date"] },
    ] });
    let stages = vec![bson!({ "$match": { "$expr": is_foreign } }), bson!({ "$limit": 1 })];
    if !aggregate(into, stages, queries).await?.is_empty() {
        return refuse("documents that are not a job's rows");
    }
    let expiry = catalog.collection(from).map(|from| from.retention().expiry);
    let Some(expiry) = expiry.filter(|expiry| *expiry != Expiry::NONE) else { return Ok(()) };
    let starts = window_starts(into, queries).await?;
    let has_expired = starts.first().is_some_and(|&it| it < expiry.raw.start() / MILLI_NANOS);
    if has_expired && !windows.are_those_of(&starts)? {
        return refuse(
            "an earlier job's rows for expired readings, and this job's windows might overlap them",
        );
    }
    Ok(())
}
