//! Work that a member's thread starts and then polls, since it must keep serving its broker.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use tokio::task::JoinSet;

/// Holds at most one running task. Dropping it aborts a future, and discards a thread's result.
pub struct TaskSlot<T, E = String> {
    result: Option<Receiver<Result<T, E>>>,
    future: JoinSet<()>,
}

impl<T: Send + 'static, E: From<String> + Send + 'static> TaskSlot<T, E> {
    pub fn new() -> Self {
        Self { result: None, future: JoinSet::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.result.is_none()
    }

    pub fn spawn(&mut self, work: impl Future<Output = Result<T, E>> + Send + 'static) {
        let (sender, result) = mpsc::channel();
        *self = Self { result: Some(result), future: JoinSet::new() };
        self.future.spawn(async move { drop(sender.send(work.await)) });
    }

    /// Runs `work` on a thread of its own, which a shutdown does not wait for.
    pub fn spawn_blocking(&mut self, work: impl FnOnce() -> Result<T, E> + Send + 'static) {
        let (sender, result) = mpsc::channel();
        self.result = Some(result);
        // A thread that cannot start drops the sender, which `poll` reports.
        let thread = std::thread::Builder::new().name("source-task".into());
        thread.spawn(move || drop(sender.send(work()))).ok();
    }

    /// Takes the task's result, if it comes within `timeout`. The slot is then idle.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<T>, E> {
        let result = match self.result.as_ref().map(|it| it.recv_timeout(timeout)) {
            None | Some(Err(RecvTimeoutError::Timeout)) => return Ok(None),
            Some(Err(_)) => Err("a background task was abandoned".to_owned().into()),
            Some(Ok(result)) => result,
        };
        self.result = None;
        result.map(Some)
    }
}
