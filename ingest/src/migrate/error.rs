//! A migration's errors, and retries of those that are transient.

use std::time::Duration;

pub(super) const MAX_ATTEMPTS: u32 = 10;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A time limit, a lost connection or an election: the same call may yet succeed.
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Permanent(String),
}

pub(super) type Result<T> = std::result::Result<T, Error>;

impl From<bson::error::Error> for Error {
    fn from(error: bson::error::Error) -> Self {
        Self::Permanent(format!("invalid BSON: {error}"))
    }
}

pub(super) async fn retry<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut backoff = FIRST_BACKOFF;
    for _ in 1..MAX_ATTEMPTS {
        match attempt().await {
            Err(Error::Transient(_)) => tokio::time::sleep(backoff).await,
            outcome => return outcome,
        }
        backoff = MAX_BACKOFF.min(backoff * 2);
    }
    attempt().await
}

/// Decoding would otherwise hold up every worker's network traffic.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Permanent(error.to_string()))?
}
