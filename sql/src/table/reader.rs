//! Runs one statement's pipelines, on the node's own runtime.

use std::fmt;
use std::sync::OnceLock;

use bson::{Bson, Document, doc};
use futures::Stream;
use parking_lot::Mutex;
use sonde_cluster::ReadFrom;
use sonde_query::{OnExpired, Queries, Request, ResultRow};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::error::{Error, Result, state};
use crate::pipeline::Pipeline;

type Rows = Result<Vec<ResultRow>>;

pub struct Reader {
    queries: Queries,
    runtime: Handle,
    read_from: ReadFrom,
    /// It depends on the plan, so it is set after the tables are made.
    pub on_expired: OnceLock<OnExpired>,
    /// For a statement that is explained, what each pipeline will have read.
    reports: Option<Mutex<Vec<JoinHandle<Result<Document>>>>>,
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}

impl Reader {
    pub fn new(queries: Queries, runtime: Handle, read_from: ReadFrom, is_explained: bool) -> Self {
        let reports = is_explained.then(Mutex::default);
        Self { queries, runtime, read_from, on_expired: OnceLock::new(), reports }
    }

    /// Dropping the stream cancels the pipeline.
    pub(super) fn read(&self, pipeline: &Pipeline) -> impl Stream<Item = Rows> + use<> {
        let names = (0..pipeline.columns.len()).map(|at| format!("c{at}"));
        let mut request =
            Request::new(pipeline.collection.clone(), pipeline.stages_giving(names.clone()));
        request.read_from = self.read_from;
        request.on_expired = self.on_expired.get().cloned().unwrap_or_default();
        request.encodes = true;
        let row_if_empty = pipeline.row_if_empty.clone().map(|row| names.zip(row).collect());
        let (queries, is_explained) = (self.queries.clone(), self.reports.is_some());
        let (sender, mut receiver) = mpsc::channel(1);
        let task = self.runtime.spawn(async move {
            let outcome = send_all(&queries, request, row_if_empty, is_explained, &sender).await;
            if let Err(error) = &outcome {
                drop(sender.send(Err(error.clone())).await);
            }
            outcome
        });
        self.reports.iter().zip([task]).for_each(|(reports, task)| reports.lock().push(task));
        futures::stream::poll_fn(move |context| receiver.poll_recv(context))
    }

    /// The keys of a pipeline's explain, for all that were run. Counts are summed, and lists joined.
    pub async fn report(&self) -> Result<Document> {
        let tasks =
            self.reports.as_ref().map(|it| std::mem::take(&mut *it.lock())).unwrap_or_default();
        let mut total = Document::new();
        for task in tasks {
            for (key, more) in
                task.await.map_err(|why| Error::new(state::INTERNAL_ERROR, why))??
            {
                let joined = match total.get(&key) {
                    Some(known) => join(known, more, key.ends_with("Part")),
                    None => more,
                };
                total.insert(key, joined);
            }
        }
        Ok(if total.is_empty() {
            doc! { "summariesRead": 0, "readingsRead": 0, "documentsRead": 0 }
        } else {
            total
        })
    }
}

/// Gives the pipeline's explain, if it is explained.
async fn send_all(
    queries: &Queries,
    request: Request,
    mut row_if_empty: Option<Document>,
    is_explained: bool,
    sender: &mpsc::Sender<Rows>,
) -> Result<Document> {
    let mut cursor = None;
    let run = async {
        let rows = cursor.insert(match is_explained {
            true => Box::pin(queries.aggregate_explained(request)).await?,
            false => Box::pin(queries.aggregate(request)).await?,
        });
        while let Some(batch) = rows.next_rows().await? {
            row_if_empty.take_if(|_| !batch.is_empty());
            drop(sender.send(Ok(batch)).await);
        }
        if let Some(row) = row_if_empty {
            drop(sender.send(Ok(vec![ResultRow::Document(row)])).await);
        }
        Ok::<_, Error>(())
    };
    let has_ended = tokio::select! {
        biased;
        ended = run => ended.map(|()| true)?,
        () = sender.closed() => false,
    };
    Ok(match cursor.filter(|_| is_explained) {
        Some(cursor) if has_ended => cursor.explain().await?,
        cursor => cursor.and_then(|it| it.describe()).unwrap_or_default(),
    })
}

fn join(known: &Bson, more: Bson, keeps_repeats: bool) -> Bson {
    match (known, more) {
        (Bson::Int64(a), Bson::Int64(b)) => (a + b).into(),
        (Bson::Int32(a), Bson::Int32(b)) => a.saturating_add(b).into(),
        (Bson::Boolean(a), Bson::Boolean(b)) => (*a && b).into(),
        (Bson::String(a), Bson::String(b)) if *a != b => format!("{a}; {b}").into(),
        (Bson::Array(a), Bson::Array(b)) => a
            .iter()
            .cloned()
            .chain(b.into_iter().filter(|it| keeps_repeats || !a.contains(it)))
            .collect(),
        (_, other) => other,
    }
}
