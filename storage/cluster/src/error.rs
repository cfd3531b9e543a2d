//! Why a call to the cluster failed, and whether a write may have been stored.

use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

/// Each message is ready for a user: it names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    AlreadyExists(String),
    /// The request is sound, but something else must happen first.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    DataFolder(String),
    /// Nothing was written, so a retry is safe.
    #[error("{0}")]
    Unavailable(String),
    /// The write may have happened. Sending readings again is harmless.
    #[error("{0}")]
    OutcomeUnknown(String),
    /// A shard refused the whole request, because it was routed by an outdated chunk map.
    #[error("{0}")]
    Stale(String),
    /// The write carried a [`crate::Fence`] that a consumer with this epoch has overtaken.
    #[error("a newer consumer has taken the partition over")]
    Fenced { epoch: crate::ids::Epoch },
    /// A disk that the write needs is full. Other shards may have stored their parts of it.
    #[error("{0}")]
    DiskFull(String),
    /// Two nodes' versions cannot work together.
    #[error("{0}")]
    Incompatible(String),
    /// The caller's cluster has been replaced by `sonde recover`, so the caller must stop.
    #[error("{0}")]
    Superseded(String),
    #[error("storage fault: {0}")]
    Storage(String),
}

impl Error {
    pub(crate) fn storage(cause: impl std::fmt::Display) -> Self {
        Self::Storage(cause.to_string())
    }
}

impl From<sonde_engine::Error> for Error {
    fn from(error: sonde_engine::Error) -> Self {
        Self::storage(error)
    }
}

/// Runs blocking or long work on another thread, so that it holds up no async task.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    crate::clock::spawn_blocking(work).await.map_err(Error::storage)?
}
