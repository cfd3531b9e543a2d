//! What a node can be asked to do. The protocols translate to these functions, and hold no logic of
//! their own.
//!
//! An operation takes a [`Context`] and a request, most often a message of `v1`. It asks
//! `cx.rights` whether the caller may touch what the request names, and calls the crates below.
//! For example, `sonde chunk split` and a driver's `split` both end in:
//!
//! ```text
//! chunks::split(cx, SplitChunkRequest { collection, at_json }) -> SplitChunkResponse
//! ```
//!
//! An operation on the whole cluster checks no right itself: its row in `access::rules` has done so
//! before any adapter sees the request.

pub mod alerts;
pub mod backups;
pub mod balancer;
pub mod chunks;
pub mod cluster;
pub mod collections;
mod context;
pub mod edits;
pub mod export;
pub mod import;
pub mod influx;
pub mod insert;
pub mod jobs;
pub mod letter_caps;
pub mod metrics;
mod misplaced_readings;
pub mod queries;
mod query_timer;
pub mod replay;
mod request_memory;
mod rights;
pub mod shard_keys;
pub mod sign_in;
pub mod sources;
pub mod sql;
pub mod users;
pub mod write;
pub mod zones;

use sonde_cluster::memory::Reservation;

use crate::error::{Kind, Result};

pub use context::Context;
pub use request_memory::{RequestMemory, SMALL_REQUEST_BYTES, TRANSFER_TIMEOUT};
pub use rights::Caller;

const MAX_NAME: usize = 128;

/// Runs work that blocks or computes at length away from the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Kind::Internal.error(error))
}

/// As [`blocking`], for work that grows `reserved` as it finds out what its input needs.
async fn blocking_within<T: Send + 'static>(
    reserved: &Reservation,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let reserved = reserved.clone();
    blocking(move || reserved.charging(work)).await
}

/// A name is typed on command lines, and a source's becomes part of its consumer group's.
pub fn check_name(noun: &str, name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_alphanumeric() || matches!(c, '.' | '_' | '-');
    if (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_allowed) {
        return Ok(());
    }
    Err(Kind::Invalid.error(format!(
        "{name:?} is not a {noun} name; use 1 to {MAX_NAME} letters, digits, dots, dashes \
         and underscores"
    )))
}
