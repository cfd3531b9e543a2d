//! Decides when to flush and compact, and slows writers down when the heads fill their memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sonde_engine::{Effort, HeadLoad};
use tokio::sync::Notify;

use crate::error::{Error, Result, blocking};
use crate::members::Members;
use crate::raft::Group;

const TICK: Duration = Duration::from_millis(250);
/// No write for this long means that the node has time to tidy up.
const IDLE: Duration = Duration::from_secs(1);
/// After this long, even a small head is flushed.
const ASLEEP: Duration = Duration::from_secs(60);
/// Readers sort the head themselves, which is cheap below this many rows.
const LARGE_HEAD_ROWS: usize = 50_000;
/// Bounds the log that a restart replays for one group.
const MAX_UNFLUSHED_BYTES: u64 = 64 << 20;

pub(crate) struct Upkeep {
    members: Arc<Members>,
    /// For all heads together. A flush begins at half, so that writes go on beside it.
    head_budget: usize,
    last_write: Mutex<Instant>,
    is_stopping: AtomicBool,
    wants_flush: Notify,
    wants_compaction: Notify,
    has_flushed: Notify,
}

/// Whether a group should flush for a reason of its own.
fn is_flush_due(head: HeadLoad, unflushed_bytes: u64, quiet: Duration) -> bool {
    let is_read_often = head.rows_scanned >= 4 * head.active_rows;
    unflushed_bytes >= MAX_UNFLUSHED_BYTES
        || (head.active_rows >= LARGE_HEAD_ROWS && (quiet >= IDLE || is_read_often))
        || (unflushed_bytes > 0 && quiet >= ASLEEP)
}

fn head_load(group: &Group) -> HeadLoad {
    group.machine().replica().head_load()
}

impl Upkeep {
    pub fn new(members: Arc<Members>, head_budget: usize) -> Self {
        Self {
            members,
            head_budget,
            last_write: Mutex::new(Instant::now()),
            is_stopping: AtomicBool::new(false),
            wants_flush: Notify::new(),
            wants_compaction: Notify::new(),
            has_flushed: Notify::new(),
        }
    }

    /// Waits until there is room for a write.
    pub async fn admit(&self) -> Result<()> {
        loop {
            let flushed = self.has_flushed.notified();
            if self.is_stopping() {
                return Err(Error::Unavailable("the server is stopping; try again".into()));
            }
            *self.last_write.lock() = Instant::now();
            let heads = self.members.groups().map(head_load);
            let bytes: usize = heads.map(|head| head.active_bytes + head.frozen_bytes).sum();
            if bytes >= self.head_budget / 2 {
                self.wants_flush.notify_one();
            }
            if bytes < self.head_budget {
                return Ok(());
            }
            // Dropping a collection frees memory too, with no flush.
            tokio::time::timeout(TICK, flushed).await.ok();
        }
    }

    /// Runs until [`Self::stop`], or a fault.
    pub async fn run(self: Arc<Self>) -> Result<()> {
        let stop_on_fault = |outcome: Result<()>| outcome.inspect_err(|_| self.stop());
        let (flushes, compactions) =
            tokio::join!(async { stop_on_fault(self.run_flushes().await) }, async {
                stop_on_fault(self.run_compactions().await)
            },);
        flushes.and(compactions)
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.wants_flush.notify_one();
        self.wants_compaction.notify_one();
        self.has_flushed.notify_waiters();
    }

    fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }

    fn quiet(&self) -> Duration {
        self.last_write.lock().elapsed()
    }

    fn next_to_flush(&self) -> Option<&Group> {
        let heads: Vec<_> = self.members.groups().map(|group| (group, head_load(group))).collect();
        let is_full =
            heads.iter().map(|(_, h)| h.active_bytes).sum::<usize>() >= self.head_budget / 2;
        let is_due = |(group, head): &(&Group, HeadLoad)| {
            is_full || is_flush_due(*head, group.unflushed_bytes(), self.quiet())
        };
        heads.into_iter().filter(is_due).max_by_key(|(_, head)| head.active_bytes).map(|due| due.0)
    }

    async fn run_flushes(&self) -> Result<()> {
        while !self.is_stopping() {
            match self.next_to_flush() {
                Some(group) => self.flush(group).await?,
                None => drop(tokio::time::timeout(TICK, self.wants_flush.notified()).await),
            }
        }
        Ok(())
    }

    async fn flush(&self, group: &Group) -> Result<()> {
        group.flush().await?;
        self.has_flushed.notify_waiters();
        self.wants_compaction.notify_one();
        Ok(())
    }

    async fn run_compactions(self: &Arc<Self>) -> Result<()> {
        let mut is_tidy = false;
        while !self.is_stopping() {
            let has_new_runs =
                tokio::time::timeout(TICK, self.wants_compaction.notified()).await.is_ok();
            is_tidy &= !has_new_runs;
            if !is_tidy && self.quiet() >= IDLE && self.next_to_flush().is_none() {
                self.compact(Effort::Idle).await?;
                is_tidy = true;
            } else if has_new_runs {
                self.compact(Effort::Busy).await?;
            }
        }
        Ok(())
    }

    async fn compact(self: &Arc<Self>, effort: Effort) -> Result<()> {
        let this = self.clone();
        blocking(move || {
            for group in this.members.groups() {
                group.machine().replica().compact(effort, &|| this.is_stopping())?;
            }
            if effort == Effort::Busy { Ok(()) } else { this.members.log.reclaim() }
        })
        .await
    }

    pub async fn flush_all(&self) -> Result<()> {
        for group in self.members.groups() {
            self.flush(group).await?;
        }
        Ok(())
    }

    /// Flushes, merges every hour into one run, and gives back the space.
    pub async fn compact_fully(self: &Arc<Self>) -> Result<()> {
        self.flush_all().await?;
        self.compact(Effort::Full).await
    }
}
