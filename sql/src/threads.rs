//! The threads that parse, plan and finish SQL, apart from those of ingest and Raft.
//!
//! They hold none of the node's state, so a panic in a library there fails only its statement.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result, state};

/// Fits the deepest statement that is accepted, in a build without optimisation. Only the pages in
/// use take memory.
const STACK_BYTES: usize = 256 << 20;
/// A join that finds no match holds its thread, and a few of those must not hold up other statements.
const MIN_THREADS: usize = 8;

/// Work on those threads, which stops when this is dropped.
pub(crate) struct Task<T>(AbortOnDropHandle<Result<T>>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<Self> {
        static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
            let mut builder = Builder::new_multi_thread();
            builder.thread_name("sql").thread_stack_size(STACK_BYTES).enable_time();
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            builder.worker_threads(cores.max(MIN_THREADS));
            builder.on_thread_start(sonde_cluster::panics::contain_all_on_this_thread).build()
        });
        let runtime = RUNTIME.as_ref().map_err(|why| {
            Error::new(state::OUT_OF_MEMORY, format!("cannot start threads: {why}"))
        })?;
        Ok(Self(AbortOnDropHandle::new(runtime.spawn(work))))
    }

    /// It may be called again only if it was cancelled.
    pub async fn join(&mut self) -> Result<T> {
        (&mut self.0).await.unwrap_or_else(|why| {
            Err(Error::new(
                state::INTERNAL_ERROR,
                format!("the statement met a fault in Sonde, and changed nothing: {why}"),
            ))
        })
    }
}
