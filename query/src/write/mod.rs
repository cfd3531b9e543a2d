//! The one way in which stored rows change: optimistic concurrency control, a row at a time.
//!
//! A [`Row`] is a document or a reading. A writer reads rows with an ordinary query, and computes a
//! [`ChangeSet`], in which each change says what it expects to find. The shard applies a change only
//! if that still holds. The others are [`Conflicts`], which the writer reads and computes again
//! after a random pause. So each row changes atomically through whichever node, and the log holds
//! only results: no replica evaluates an update.
//!
//! ```text
//! node A, $inc   reads n=1   expects 1, writes 2   applied
//! node B, $inc   reads n=1   expects 1, writes 2   conflict   reads n=2   expects 2, writes 3
//! ```
//!
//! [`Writer::write`] is that loop, and updates, deletes and `$merge` are its [`Mutation`]s. An
//! insert expects no row, so its conflict is final: a duplicate key.

mod changes;
mod row;

use std::collections::HashSet;
use std::time::Duration;

use bson::Bson;
use sonde_cluster::clock::{self, Instant};
use sonde_cluster::{Collection, OnMismatch, data};
use sonde_model::Namespace;

use crate::error::{Error, ErrorKind, Result};
use crate::run::Context;
pub use changes::ChangeSet;
use changes::Page;
pub use row::{Key, Row, device_key, id_key, id_of, open_rows, read_batch, with_id_first};

/// How many bytes of rows are read before any is changed. Each commit waits for a disk.
pub const BATCH_BYTES: usize = 4 << 20;
pub const DUPLICATE_KEY: i32 = 11000;
const WRITE_CONFLICT: i32 = 112;
/// How long a writer retries a row that other writers keep changing first.
const CONFLICT_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_BACKOFF: Duration = Duration::from_millis(2);
const MAX_BACKOFF: Duration = Duration::from_millis(100);

/// The rows that were no longer as they had been read.
#[derive(Default)]
pub struct Conflicts {
    pub keys: HashSet<Key>,
    /// The same rows' `_id`s, if they are documents.
    pub ids: Vec<Bson>,
}

pub trait Mutation {
    /// Reads the rows again, and computes their changes from what they hold now.
    async fn recompute(&mut self, conflicts: Conflicts) -> Result<ChangeSet>;
}

pub struct Writer<'a> {
    context: &'a Context,
    /// How many changes the shards have applied. They stay after an error.
    pub applied: u64,
}

impl<'a> Writer<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, applied: 0 }
    }

    /// Applies `changes` a page at a time, and recomputes each page's conflicts until none is left.
    pub async fn write(
        &mut self,
        collection: &Collection,
        mut changes: ChangeSet,
        mutation: &mut impl Mutation,
    ) -> Result<()> {
        let mut failure = changes.failure.take();
        while let Some(page) = changes.next_page(self.context).await? {
            let mut conflicts = Conflicts::default();
            self.commit_page(collection, page, &mut conflicts).await?;
            let mut backoff = ConflictBackoff::default();
            while !conflicts.keys.is_empty() {
                backoff.wait(&collection.name).await?;
                let mut retry = mutation.recompute(conflicts).await?;
                failure = retry.failure.take().or(failure);
                conflicts = self.commit(collection, retry).await?;
            }
        }
        failure.map_or(Ok(()), Err)
    }

    /// Proposes each of `changes` once.
    pub async fn commit(
        &mut self,
        collection: &Collection,
        mut changes: ChangeSet,
    ) -> Result<Conflicts> {
        let mut conflicts = Conflicts::default();
        while let Some(page) = changes.next_page(self.context).await? {
            self.commit_page(collection, page, &mut conflicts).await?;
        }
        Ok(conflicts)
    }

    async fn commit_page(
        &mut self,
        collection: &Collection,
        page: Page,
        conflicts: &mut Conflicts,
    ) -> Result<()> {
        let router = &self.context.router;
        match page {
            Page::Readings(corrections) => {
                let unmet =
                    data::correct_readings(router, collection, corrections, &mut self.applied);
                conflicts.keys.extend(unmet.await?);
            }
            Page::Documents(swaps, options) => {
                let unmet = data::swap_documents(router, collection, &swaps, options).await?;
                if unmet.is_empty() || options.on_mismatch != OnMismatch::Abort {
                    self.applied += (swaps.len() - unmet.len()) as u64;
                }
                for id in unmet.into_iter().map(|at| swaps[at].id()) {
                    conflicts.keys.insert(id_key(&id));
                    conflicts.ids.push(id);
                }
            }
        }
        Ok(())
    }
}

/// Spreads out writers that want the same row, with exponential backoff and full jitter.
#[derive(Default)]
pub struct ConflictBackoff {
    first_conflict: Option<Instant>,
    max_pause: Duration,
}

impl ConflictBackoff {
    pub async fn wait(&mut self, name: &Namespace) -> Result<()> {
        if self.first_conflict.get_or_insert_with(Instant::now).elapsed() > CONFLICT_TIMEOUT {
            let message = format!(
                "other writers kept changing a document of {name} first for {CONFLICT_TIMEOUT:?}; \
                 try again, or spread the writes over more documents"
            );
            return Err(Error::new(ErrorKind::Conflict, WRITE_CONFLICT, message));
        }
        self.max_pause = (2 * self.max_pause).clamp(MIN_BACKOFF, MAX_BACKOFF);
        tokio::time::sleep(self.max_pause.mul_f64(clock::random())).await;
        Ok(())
    }
}

/// Rewords an error that came after some changes were applied.
pub fn after_partial_write(error: &Error, message: String) -> Error {
    match error.kind() {
        // That kind would tell the caller that it is safe to repeat the write.
        ErrorKind::Unavailable => sonde_cluster::Error::OutcomeUnknown(message).into(),
        kind => Error::new(kind, error.code(), message),
    }
}

/// Tools look for these words, so they are MongoDB's.
pub fn duplicate_key(name: &Namespace, id: &Bson) -> Error {
    let message = format!(
        "E11000 duplicate key error collection: {name} index: _id_ dup key: {{ _id: {id} }}; use \
         another _id, or update that document"
    );
    Error::new(ErrorKind::AlreadyExists, DUPLICATE_KEY, message)
}
