//! A query's results, in batches that fit a reply.

use std::collections::VecDeque;
use std::time::Duration;

use bson::{Document, RawDocumentBuf};
use sonde_cluster::clock::Instant;
use sonde_query::{Request, ResultRow};

use super::MAX_DOCUMENT_BYTES;
use super::batch::Batch;
use crate::error::{Code, Kind, Result, refuse};
use crate::operations::queries::Cursor;
use crate::operations::{Context, queries};

/// Leaves room for the rest of the reply.
pub const MAX_BATCH_BYTES: usize = MAX_DOCUMENT_BYTES - 1024;

/// As in MongoDB, `maxTimeMS` counts the time that a client waits, not the time between its calls.
pub struct TimeLimit {
    given: Option<Duration>,
    spent: Duration,
}

impl TimeLimit {
    pub fn new(given: Option<Duration>) -> Self {
        Self { given, spent: Duration::ZERO }
    }

    pub async fn run<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(given) = self.given else { return work.await };
        let start = Instant::now();
        let outcome = tokio::time::timeout(given.saturating_sub(self.spent), work).await;
        self.spent += start.elapsed();
        outcome.map_err(|_| {
            Kind::Deadline.error(format!(
                "the query exceeded its time limit of {given:?}; narrow it, or raise maxTimeMS"
            ))
        })?
    }
}

/// A query's remaining rows. Dropping them cancels the query.
pub struct Results {
    /// `None` once it has given its last row.
    cursor: Option<Cursor>,
    ready: VecDeque<ResultRow>,
    time_left: TimeLimit,
}

impl Results {
    pub async fn open(
        cx: &Context,
        mut request: Request,
        time_limit: Option<Duration>,
    ) -> Result<Self> {
        request.encodes = true;
        let mut time_left = TimeLimit::new(time_limit);
        let cursor = time_left.run(queries::aggregate(cx, request)).await?;
        Ok(Self { cursor: Some(cursor), ready: VecDeque::new(), time_left })
    }

    pub fn of(documents: Vec<Document>) -> Self {
        let ready = documents.into_iter().map(ResultRow::Document).collect();
        Self { cursor: None, ready, time_left: TimeLimit::new(None) }
    }

    pub fn is_exhausted(&self) -> bool {
        self.cursor.is_none() && self.ready.is_empty()
    }

    /// Waits for more rows, if none is ready.
    async fn refill(&mut self) -> Result<()> {
        let (true, Some(cursor)) = (self.ready.is_empty(), &mut self.cursor) else { return Ok(()) };
        match self.time_left.run(Box::pin(cursor.next_rows())).await? {
            Some(batch) => self.ready = batch.into(),
            None => self.cursor = None,
        }
        Ok(())
    }

    pub async fn next(&mut self) -> Result<Option<Document>> {
        self.refill().await?;
        Ok(self.ready.pop_front().map(ResultRow::into_document).transpose()?)
    }

    /// Up to `size` documents, and within `most_bytes` unless there is only one.
    pub async fn batch(&mut self, name: &str, size: usize, most_bytes: usize) -> Result<Batch> {
        let mut batch = Batch::named(name);
        for _ in 0..size {
            self.refill().await?;
            let fits = match self.ready.front() {
                Some(ResultRow::Encoded(bytes)) => batch.push(check_size(bytes)?, most_bytes),
                Some(ResultRow::Document(it)) => batch.push(encode(it)?.as_bytes(), most_bytes),
                None => false,
            };
            if !fits {
                break;
            }
            self.ready.pop_front();
        }
        Ok(batch)
    }
}

pub fn encode(document: &Document) -> Result<RawDocumentBuf> {
    let encoded = RawDocumentBuf::try_from(document)
        .map_err(|why| Kind::Invalid.error(format!("a result is not valid BSON: {why}")))?;
    check_size(encoded.as_bytes())?;
    Ok(encoded)
}

fn check_size(document: &[u8]) -> Result<&[u8]> {
    if document.len() > MAX_DOCUMENT_BYTES {
        refuse!(
            Code::BSONObjectTooLarge,
            "a result is larger than 16 MiB; ask for fewer fields, or $unwind its arrays"
        );
    }
    Ok(document)
}
