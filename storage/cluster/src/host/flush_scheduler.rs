//! Decides when to flush and compact, and slows writers down when the heads fill their memory.

use crate::clock::Instant;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use sonde_engine::{Effort, HeadLoad};
use tokio::sync::Notify;

use crate::error::{Error, Result, blocking};
use crate::host::Replicas;
use crate::memory::Pressure;
use crate::raft::Group;

const TICK: Duration = Duration::from_millis(250);
/// No write for this long means that the node has time to tidy up.
const IDLE: Duration = Duration::from_secs(1);
/// After this long, even a small head is flushed.
const ASLEEP: Duration = Duration::from_secs(60);
/// Readers sort the head themselves, which is cheap below this many rows.
const LARGE_HEAD_ROWS: usize = 50_000;
/// After this long, a head of this many rows is flushed, so that its size is no longer a guess.
const RESTING: Duration = Duration::from_secs(3);
const SMALL_HEAD_ROWS: usize = 2_000;
/// About a million readings. Keeps a head from growing with the length of an import.
const FULL_HEAD_BYTES: usize = 64 << 20;
/// Bounds the log that a restart replays for one group.
const MAX_UNFLUSHED_BYTES: u64 = 64 << 20;

pub(crate) struct FlushScheduler {
    replicas: Arc<Replicas>,
    /// For all heads together. A flush begins at half, so that writes go on beside it.
    head_share: usize,
    pressure: Pressure,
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
        || head.active_bytes >= FULL_HEAD_BYTES
        || (head.is_urgent && unflushed_bytes > 0)
        || (head.active_rows >= SMALL_HEAD_ROWS && quiet >= RESTING)
        || (head.active_rows >= LARGE_HEAD_ROWS && (quiet >= IDLE || is_read_often))
        || (unflushed_bytes > 0 && quiet >= ASLEEP)
}

/// Whether a group's head has filled again before its last flush has ended, or waits for its turn.
fn is_flush_behind(head: HeadLoad) -> bool {
    (head.is_flushing && head.active_bytes >= FULL_HEAD_BYTES)
        || head.active_bytes + head.frozen_bytes >= 2 * FULL_HEAD_BYTES
}

fn head_load(group: &Group) -> HeadLoad {
    group.machine().replica().head_load()
}

impl FlushScheduler {
    pub fn new(replicas: Arc<Replicas>, head_share: usize, pressure: Pressure) -> Self {
        Self {
            replicas,
            head_share,
            pressure,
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
            let (mut bytes, mut largest, mut is_behind) = (0, 0, false);
            for head in self.replicas.groups().iter().map(|group| head_load(group)) {
                bytes += head.held_bytes();
                largest = largest.max(head.active_bytes);
                is_behind |= is_flush_behind(head);
            }
            if bytes >= self.head_budget() / 2 || largest >= FULL_HEAD_BYTES {
                self.wants_flush.notify_one();
            }
            if bytes < self.head_budget() && !is_behind {
                return Ok(());
            }
            // Dropping a collection frees memory too, with no flush.
            tokio::time::timeout(TICK, flushed).await.ok();
        }
    }

    /// Runs until [`Self::stop`]. A fault is left with its group, for the steward to find.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.run_flushes(), self.run_compactions());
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

    fn head_budget(&self) -> usize {
        self.pressure.limit(self.head_share)
    }

    fn quiet(&self) -> Duration {
        self.last_write.lock().elapsed()
    }

    fn sound_groups(&self) -> impl Iterator<Item = Arc<Group>> {
        self.replicas.groups().into_iter().filter(|group| group.fault().is_none())
    }

    /// A flush or a compaction that meets the end of the disk stops its replica, and so its reads.
    fn check_unexhausted(&self) -> Result<()> {
        self.replicas.disk.iter().try_for_each(|disk| disk.room.check_unexhausted("a node"))
    }

    fn next_to_flush(&self) -> Option<Arc<Group>> {
        let heads: Vec<_> = self.sound_groups().map(|group| (head_load(&group), group)).collect();
        let is_full =
            heads.iter().map(|(h, _)| h.held_bytes()).sum::<usize>() >= self.head_budget() / 2;
        // The log takes more room than what it is flushed to, and a drop frees none before a flush.
        let unflushed: u64 = heads.iter().map(|(_, group)| group.unflushed_bytes()).sum();
        let is_short = self.replicas.disk.as_ref().is_some_and(|disk| {
            disk.room.shortage().is_some() || unflushed >= disk.room.max_unflushed_bytes()
        });
        let is_due = |(head, group): &(HeadLoad, Arc<Group>)| {
            is_full
                || (is_short && group.unflushed_bytes() > 0)
                || is_flush_due(*head, group.unflushed_bytes(), self.quiet())
        };
        heads.into_iter().filter(is_due).max_by_key(|(head, _)| head.held_bytes()).map(|due| due.1)
    }

    async fn run_flushes(&self) {
        while !self.is_stopping() {
            if self.check_unexhausted().is_err() {
                tokio::time::sleep(TICK).await;
                continue;
            }
            match self.next_to_flush() {
                Some(group) => self.flush(&group).await.unwrap_or_else(|e| group.note_fault(&e)),
                None => drop(tokio::time::timeout(TICK, self.wants_flush.notified()).await),
            }
            self.release_spares();
            for group in self.sound_groups() {
                group.trim(false).await.unwrap_or_else(|error| group.note_fault(&error));
            }
        }
    }

    /// Memory is kept for writes to come only while they keep coming, and heads have plenty.
    fn release_spares(&self) {
        let groups = self.replicas.groups();
        let bytes: usize = groups.iter().map(|group| head_load(group).held_bytes()).sum();
        if bytes > self.head_budget() / 2 || self.quiet() >= IDLE {
            groups.iter().for_each(|group| group.machine().replica().release_spare());
        }
    }

    async fn flush(&self, group: &Group) -> Result<()> {
        group.flush().await?;
        self.has_flushed.notify_waiters();
        self.wants_compaction.notify_one();
        Ok(())
    }

    async fn run_compactions(self: &Arc<Self>) {
        let mut is_tidy = false;
        while !self.is_stopping() {
            if self.check_unexhausted().is_err() {
                tokio::time::sleep(TICK).await;
                continue;
            }
            let has_new_runs =
                tokio::time::timeout(TICK, self.wants_compaction.notified()).await.is_ok();
            is_tidy &= !has_new_runs;
            let effort = if !is_tidy && self.quiet() >= IDLE && self.next_to_flush().is_none() {
                is_tidy = true;
                Effort::Idle
            } else if has_new_runs {
                Effort::Busy
            } else {
                continue;
            };
            let _large_task = self.pressure.start().await;
            if let Err(error) = self.compact(effort).await {
                tracing::error!("a compaction failed: {error}");
            }
        }
    }

    async fn compact(self: &Arc<Self>, effort: Effort) -> Result<()> {
        let this = self.clone();
        blocking(move || {
            let mut outcome = Ok(());
            for group in this.sound_groups() {
                let compacted =
                    group
                        .machine()
                        .replica()
                        .compact(effort, Instant::now().into_std(), &|| this.is_stopping());
                let compacted = compacted.map_err(Error::from).inspect_err(|e| group.note_fault(e));
                outcome = outcome.and(compacted);
            }
            match &this.replicas.disk {
                Some(disk) if effort != Effort::Busy => outcome.and(disk.log.reclaim()),
                _ => outcome,
            }
        })
        .await
    }

    /// `trims_all` of the flushed log, or only what no other member needs.
    pub async fn flush_all(&self, trims_all: bool) -> Result<()> {
        self.check_unexhausted()?;
        for group in self.sound_groups() {
            self.flush(&group).await?;
            group.trim(trims_all || group.voters() == [group.member]).await?;
        }
        Ok(())
    }

    /// Flushes, merges every hour into one run, and gives back the space.
    pub async fn compact_fully(self: &Arc<Self>) -> Result<()> {
        self.flush_all(true).await?;
        self.compact(Effort::Full).await
    }
}
