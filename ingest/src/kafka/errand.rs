//! Blocking work that a member must not wait for, since it has a group to attend to.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

/// If it is dropped, the work ends unheard.
pub(super) struct Errand<T>(Receiver<Result<T, String>>);

impl<T: Send + 'static> Errand<T> {
    pub(super) fn start(work: impl FnOnce() -> Result<T, String> + Send + 'static) -> Self {
        let (sender, outcome) = mpsc::channel();
        let thread = std::thread::Builder::new().name("kafka-errand".into());
        // A thread that cannot start drops the sender, which `outcome` reports.
        thread.spawn(move || sender.send(work()).ok()).ok();
        Self(outcome)
    }

    /// `None` while the work goes on.
    pub(super) fn outcome(&self, patience: Duration) -> Option<Result<T, String>> {
        match self.0.recv_timeout(patience) {
            Ok(outcome) => Some(outcome),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err("a thread failed to run".into())),
        }
    }
}
