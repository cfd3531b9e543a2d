//! What can go wrong in a migration, and trying again.

use std::time::Duration;

pub(super) const TRIES: u32 = 10;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// A time limit, a lost connection or an election: the same call may yet succeed.
    #[error("{0}")]
    Passing(String),
    #[error("{0}")]
    Lasting(String),
}

pub(super) type Result<T> = std::result::Result<T, Fault>;

impl From<bson::error::Error> for Fault {
    fn from(error: bson::error::Error) -> Self {
        Self::Lasting(format!("invalid BSON: {error}"))
    }
}

pub(super) async fn retry<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut pause = FIRST_PAUSE;
    for _ in 1..TRIES {
        match attempt().await {
            Err(Fault::Passing(_)) => tokio::time::sleep(pause).await,
            outcome => return outcome,
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    attempt().await
}

/// Decoding would otherwise hold up every worker's network traffic.
pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Fault::Lasting(error.to_string()))?
}
