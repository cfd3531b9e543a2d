//! A node's open cursors. Any of its owner's connections may go on with one, as a driver's
//! pool does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document, RawDocumentBuf, doc};
use parking_lot::Mutex;
use rand::Rng;
use sonde_cluster::clock::{self, Instant};

use super::command::{Command, Fields, integer};
use super::results::{MAX_BATCH_BYTES, Results};
use crate::error::{Code, Result};

/// MongoDB's.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const FIRST_BATCH_SIZE: usize = 101;
/// A waiting query holds a few batches of rows, so a node has one cursor for this much memory.
const MEMORY_PER_CURSOR: u64 = 4 << 20;
/// Many clients may each be sent a batch at once, so one is a small part of the memory.
const BATCHES_PER_MEMORY: u64 = 512;

#[derive(Clone)]
pub struct Cursors {
    open: Arc<Mutex<HashMap<i64, OpenCursor>>>,
    /// The signed-in user, who cannot see other users' cursors.
    user: Option<String>,
    limit: usize,
    batch_bytes: usize,
}

struct OpenCursor {
    owner: Option<String>,
    namespace: String,
    results: Arc<tokio::sync::Mutex<Results>>,
    used: Instant,
}

impl OpenCursor {
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.results) == 1
    }
}

/// What a command asks of its first batch.
#[derive(Default)]
pub struct FirstBatch {
    pub size: Option<i64>,
    pub is_last: bool,
}

impl FirstBatch {
    /// From the `cursor` option, which every command but `find` has.
    pub fn of(command: Command<'_>) -> Result<Self> {
        let size = command.fields.nested("cursor")?.map(|cursor| cursor.count("batchSize"));
        Ok(Self { size: size.transpose()?.flatten(), is_last: false })
    }
}

impl Cursors {
    pub fn new(memory: u64) -> Self {
        Self {
            open: Arc::default(),
            user: None,
            limit: (memory / MEMORY_PER_CURSOR).clamp(8, 4096) as usize,
            batch_bytes: (memory / BATCHES_PER_MEMORY).min(MAX_BATCH_BYTES as u64) as usize,
        }
    }

    pub fn of(&self, user: Option<&str>) -> Self {
        Self { user: user.map(String::from), ..self.clone() }
    }

    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    /// Gives the first batch, and keeps the rest.
    pub async fn open(
        &self,
        namespace: String,
        mut results: Results,
        first: FirstBatch,
    ) -> Result<RawDocumentBuf> {
        let size = first.size.map_or(FIRST_BATCH_SIZE, |size| size as usize);
        // With `singleBatch`, what does not fit is lost, so the batch is as large as MongoDB's.
        let bytes = if first.is_last { MAX_BATCH_BYTES } else { self.batch_bytes };
        let batch = results.batch("firstBatch", size, bytes).await?;
        let is_done = first.is_last || results.is_exhausted();
        let id = if is_done { 0 } else { self.keep(namespace.clone(), results) };
        batch.into_reply(id, &namespace)
    }

    /// Keeps a cursor open. At the limit, the longest idle is closed: its client has likely left
    /// it.
    fn keep(&self, namespace: String, results: Results) -> i64 {
        let mut open = self.open.lock();
        if open.len() >= self.limit {
            let oldest = open.iter().min_by_key(|(_, it)| (!it.is_idle(), it.used));
            if let Some(id) = oldest.map(|(&id, _)| id) {
                open.remove(&id);
            }
        }
        // At random, so that an id from before a restart or from another node finds nothing.
        let id = clock::rng().random_range(1..i64::MAX);
        let results = Arc::new(tokio::sync::Mutex::new(results));
        open.insert(
            id,
            OpenCursor { owner: self.user.clone(), namespace, results, used: Instant::now() },
        );
        id
    }

    pub async fn get_more(&self, command: Command<'_>) -> Result<RawDocumentBuf> {
        command.allow(&["collection", "batchSize"])?;
        let id = command.fields.required("getMore", Fields::integer)?;
        let collection = command.fields.required("collection", Fields::text)?;
        let namespace = format!("{}.{collection}", command.database);
        let size = command.fields.count("batchSize")?.filter(|&size| size > 0);
        let results = self.find(id, &namespace)?;
        let mut results = results.lock().await;
        // Another call may have had it meanwhile, and failed.
        self.find(id, &namespace)?;

        let mut guard = BatchGuard { cursors: self, id, keeps_cursor: false };
        let batch = results
            .batch("nextBatch", size.map_or(usize::MAX, |it| it as usize), self.batch_bytes)
            .await?;
        guard.keeps_cursor = !results.is_exhausted();
        let id = if guard.keeps_cursor { id } else { 0 };
        batch.into_reply(id, &namespace)
    }

    fn find(&self, id: i64, namespace: &str) -> Result<Arc<tokio::sync::Mutex<Results>>> {
        match self.open.lock().get(&id).filter(|open| open.owner == self.user) {
            Some(open) if open.namespace == namespace => Ok(open.results.clone()),
            Some(open) => {
                let message = format!("cursor id {id} is of {}, not {namespace}", open.namespace);
                Err(Code::Unauthorized.error(message))
            }
            None => Err(Code::CursorNotFound.error(format!(
                "cursor id {id} not found. A cursor ends after 10 idle minutes, or when its \
                     node has {} newer ones; run the query again, and close cursors when done",
                self.limit
            ))),
        }
    }

    pub fn kill(&self, command: Command<'_>) -> Result<Document> {
        let ids = command.fields.required("cursors", Fields::array)?.iter().filter_map(integer);
        let mut open = self.open.lock();
        let (killed, unknown): (Vec<_>, Vec<_>) = ids.partition(|id| {
            open.get(id).is_some_and(|it| it.owner == self.user) && open.remove(id).is_some()
        });
        Ok(doc! {
            "cursorsKilled": Bson::from(killed),
            "cursorsNotFound": Bson::from(unknown),
            "cursorsAlive": [],
            "cursorsUnknown": [],
        })
    }

    pub fn close_idle(&self, now: Instant) {
        let is_live = |it: &OpenCursor| !it.is_idle() || now.duration_since(it.used) < IDLE_TIMEOUT;
        self.open.lock().retain(|_, open| is_live(open));
    }
}

/// Closes a cursor unless its batch was completed. One that failed or was abandoned has lost rows.
struct BatchGuard<'a> {
    cursors: &'a Cursors,
    id: i64,
    keeps_cursor: bool,
}

impl Drop for BatchGuard<'_> {
    fn drop(&mut self) {
        let mut all = self.cursors.open.lock();
        match all.get_mut(&self.id) {
            Some(open) if self.keeps_cursor => open.used = Instant::now(),
            _ => drop(all.remove(&self.id)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cursors_are_bounded_in_number_and_in_idle_time() {
        let (cursors, start) = (Cursors::new(0), Instant::now());
        let keep = || cursors.keep("a.b".into(), Results::of(vec![doc! {}]));
        let ids: Vec<_> = (0..cursors.limit).map(|_| keep()).collect();
        let _in_use = cursors.find(ids[0], "a.b").unwrap();
        keep();
        let is_open = |at: usize| cursors.find(ids[at], "a.b").is_ok();
        assert_eq!((cursors.count(), [0, 1, 2].map(is_open)), (cursors.limit, [true, false, true]));
        assert!(cursors.find(ids[2], "a.c").is_err());
        cursors.close_idle(start + IDLE_TIMEOUT - Duration::from_secs(1));
        assert_eq!(cursors.count(), cursors.limit);
        cursors.close_idle(Instant::now() + IDLE_TIMEOUT);
        assert_eq!((cursors.count(), is_open(0)), (1, true));
    }
}
