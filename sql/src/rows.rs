//! A running query's results.

use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use tokio::sync::mpsc;
use tokio_util::sync::DropGuard;

use crate::error::{Error, Result, state};
use crate::threads::Task;

/// How long results wait for a reader that takes none, as a pipeline's do.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// Dropping it cancels the query.
pub struct Rows {
    /// The batches have these columns, though perhaps in other types that cast to these.
    pub schema: SchemaRef,
    batches: mpsc::Receiver<RecordBatch>,
    task: Option<Task<()>>,
    _stop: Option<DropGuard>,
}

impl Rows {
    pub(crate) fn start(schema: SchemaRef, mut stream: SendableRecordBatchStream) -> Result<Self> {
        let (sender, batches) = mpsc::channel(1);
        let task = Task::spawn(async move {
            while let Some(batch) = stream.try_next().await? {
                if batch.num_rows() > 0 && sender.send_timeout(batch, IDLE_TIMEOUT).await.is_err() {
                    return Err(Error::new(
                        state::QUERY_CANCELED,
                        "no rows were taken for 10 minutes; run the statement again",
                    ));
                }
            }
            Ok(())
        })?;
        Ok(Self { schema, batches, task: Some(task), _stop: None })
    }

    pub(crate) fn holding(self, stop: DropGuard) -> Self {
        Self { _stop: Some(stop), ..self }
    }

    /// One or more rows, or `None` at the end.
    pub async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if let Some(batch) = self.batches.recv().await {
            return Ok(Some(batch));
        }
        let Some(task) = &mut self.task else { return Ok(None) };
        let outcome = task.join().await;
        self.task = None;
        outcome.map(|()| None)
    }
}
