//! Clients' pipelines.

use bson::Document;
use sonde_query::{Request, ResultRow};

use super::Context;
use super::query_timer::{QueryTimer, Subject};
use crate::error::Result;

/// A query's results. Dropping it cancels the query.
pub struct Cursor {
    rows: sonde_query::Cursor,
    timer: QueryTimer,
}

impl Cursor {
    /// One or more documents, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<Document>>> {
        Ok(self.timer.take(self.rows.next_batch()).await?)
    }

    /// The next batch, with each document still encoded if the request asked for that.
    pub async fn next_rows(&mut self) -> Result<Option<Vec<ResultRow>>> {
        Ok(self.timer.take(self.rows.next_rows()).await?)
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        if self.timer.is_slow() {
            self.timer.plan = self.rows.describe();
        }
    }
}

pub async fn aggregate(cx: &Context, request: Request) -> Result<Cursor> {
    cx.rights.allow_query(&request)?;
    let mut timer = QueryTimer::begin(cx, || Subject::Pipeline(Box::new(request.clone())));
    let rows = timer.wait(Box::pin(cx.queries.aggregate(request))).await?;
    Ok(Cursor { rows, timer })
}

pub async fn explain(cx: &Context, request: Request) -> Result<Document> {
    cx.rights.allow_query(&request)?;
    let mut timer = QueryTimer::begin(cx, || Subject::Pipeline(Box::new(request.clone())));
    let plan = timer.wait(Box::pin(cx.queries.explain(request))).await?;
    timer.plan = timer.is_slow().then(|| plan.clone());
    Ok(plan)
}

/// All the rows of one of the node's own queries, which is neither checked nor timed.
pub(super) async fn all(cx: &Context, request: Request) -> Result<Vec<Document>> {
    let mut cursor = cx.queries.aggregate(request).await?;
    let mut rows = Vec::new();
    while let Some(batch) = cursor.next_batch().await? {
        rows.extend(batch);
    }
    Ok(rows)
}
