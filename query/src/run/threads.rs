//! The threads that run queries. All that starts a query thread, or blocks one, is in this file.
//!
//! They are apart from the blocking pool that Raft and ingest use, so queries cannot crowd those
//! out. There is always another to be had, so a query that waits for a subquery cannot deadlock.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{io, thread};

use sonde_cluster::clock;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::error::{Error, Result};
use crate::memory::STACK_BYTES;
use crate::stage::Task;

/// How often a blocked thread checks whether its query should go on.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub static CORES: LazyLock<usize> = LazyLock::new(clock::cores);

/// A runtime that is used for its pool of threads and its timer.
static POOL: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(1)
        .max_blocking_threads(1 << 20)
        .thread_keep_alive(Duration::from_secs(60))
        .thread_name("query")
        .thread_stack_size(STACK_BYTES)
        .on_thread_start(lower_priority)
        .enable_time()
        .build()
});

/// Gives the thread a third of another's share of a busy core. Only Linux sets that by thread.
fn lower_priority() {
    #[cfg(target_os = "linux")]
    let _refusal_is_harmless = rustix::process::nice(5);
}

fn pool() -> Result<&'static Runtime> {
    POOL.as_ref().map_err(|why| Error::internal(format!("cannot start query threads: {why}")))
}

/// One node's share of the threads.
#[derive(Clone, Default)]
pub struct Threads {
    pub(super) stopping: Arc<AtomicBool>,
    /// Every running thread holds a receiver.
    running: watch::Sender<()>,
}

impl Threads {
    /// `work` sees the caller's runtime as the current one.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        let runtime = Handle::current();
        let running = self.running.subscribe();
        if clock::is_simulated() {
            return Ok(clock::spawn_blocking(move || (work(), running).0));
        }
        Ok(pool()?.spawn_blocking(move || {
            let _held = (runtime.enter(), running);
            work()
        }))
    }

    /// Runs work that may take long or recurse deeply, such as evaluating an expression.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        self.spawn(work)?.await.map_err(|_| failed())
    }

    /// Cancels every query, and waits for their threads.
    pub async fn stop(&self) {
        self.stopping.store(true, Relaxed);
        self.idle().await;
    }

    /// Waits until none is running.
    pub async fn idle(&self) {
        self.running.closed().await;
    }
}

/// The error for a thread that panicked.
pub(super) fn failed() -> Error {
    Error::internal("a query thread failed")
}

/// As `StageContext::fork_join`.
pub fn fork_join<'a>(others: Vec<Task<'a>>, own: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    let runtime = Handle::try_current().ok();
    thread::scope(|scope| {
        let spawn = |task: Task<'a>| {
            let runtime = runtime.as_ref();
            let run = move || {
                let _for_subqueries = runtime.map(Handle::enter);
                task()
            };
            thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, run).ok()
        };
        let threads: Vec<_> = others.into_iter().filter_map(spawn).collect();
        let outcome = own();
        let joined = threads.into_iter().map(|it| it.join().unwrap_or_else(|_| Err(failed())));
        joined.fold(outcome, Result::and)
    })
}

/// Blocks a query thread on a future that ends by itself when the query does.
pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    if clock::is_simulated() { clock::block_on(future) } else { Handle::current().block_on(future) }
}

/// Blocks a query thread on `future`, until that is ready or `check` fails.
pub(super) fn block_on_checked<T>(
    future: impl Future<Output = T>,
    check: impl Fn() -> Result<()>,
) -> Result<T> {
    let mut future = std::pin::pin!(future);
    let wait = async {
        loop {
            match tokio::time::timeout(CHECK_INTERVAL, &mut future).await {
                Ok(value) => return Result::<T>::Ok(value),
                Err(_) => check()?,
            }
        }
    };
    if clock::is_simulated() { clock::block_on(wait) } else { pool()?.block_on(wait) }
}
