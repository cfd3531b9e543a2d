//! Decides when to flush and compact, and slows writers down when the heads fill their memory.
//!
//! Different replicas flush at once, and compact at once, as far as there are cores and memory.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::stream::{self, FuturesUnordered};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use sonde_engine::{Effort, HeadLoad, Now};
use sonde_model::{Hour, MILLI_NANOS};
use tokio::sync::Notify;

use crate::clock::{self, Instant};
use crate::error::{Error, Result, blocking};
use crate::host::Replicas;
use crate::ids::GroupId;
use crate::memory::Pressure;
use crate::raft::Group;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// With no write for this long, the node flushes large heads and compacts thoroughly.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// With no write for this long, any head is flushed, so that its log can go.
const FLUSH_ANY_HEAD_AFTER: Duration = Duration::from_secs(60);
/// Readers sort the head themselves, which is cheap below this many rows.
const LARGE_HEAD_ROWS: usize = 50_000;
/// With no write for this long, a head of `SMALL_HEAD_ROWS` is flushed, so that its size is known.
const FLUSH_SMALL_HEAD_AFTER: Duration = Duration::from_secs(3);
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
    cores: usize,
    last_write: Mutex<Instant>,
    is_stopping: AtomicBool,
    wants_flush: Notify,
    wants_compaction: Notify,
    has_flushed: Notify,
}

/// Whether a group should flush for a reason of its own.
fn is_flush_due(head: HeadLoad, unflushed_bytes: u64, idle_time: Duration) -> bool {
    let is_read_often = head.rows_scanned >= 4 * head.active_rows;
    unflushed_bytes >= MAX_UNFLUSHED_BYTES
        || head.active_bytes >= FULL_HEAD_BYTES
        || (head.is_urgent && unflushed_bytes > 0)
        || (head.active_rows >= SMALL_HEAD_ROWS && idle_time >= FLUSH_SMALL_HEAD_AFTER)
        || (head.active_rows >= LARGE_HEAD_ROWS && (idle_time >= IDLE_AFTER || is_read_often))
        || (unflushed_bytes > 0 && idle_time >= FLUSH_ANY_HEAD_AFTER)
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
            cores: clock::cores(),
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
            let heads = Vec::from_iter(self.replicas.groups().iter().map(|it| head_load(it)));
            let bytes: usize = heads.iter().map(HeadLoad::held_bytes).sum();
            let has_full_head = heads.iter().any(|head| head.active_bytes >= FULL_HEAD_BYTES);
            if bytes >= self.head_budget() / 2 || has_full_head {
                self.wants_flush.notify_one();
            }
            if bytes < self.head_budget() && !heads.into_iter().any(is_flush_behind) {
                return Ok(());
            }
            // Dropping a collection frees memory too, with no flush.
            tokio::time::timeout(POLL_INTERVAL, flushed).await.ok();
        }
    }

    /// Runs until [`Self::stop`]. A fault is left with its group, for the controller to find.
    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.run_flushes(), self.run_trims(), self.run_compactions());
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

    /// How many flushes may run at once, and how many compactions. Each has working memory outside
    /// any share, so there is one only for each two full heads that the budget has room for.
    fn concurrency(&self) -> usize {
        (self.head_budget() / (2 * FULL_HEAD_BYTES)).clamp(1, self.cores)
    }

    fn idle_time(&self) -> Duration {
        self.last_write.lock().elapsed()
    }

    fn healthy_groups(&self) -> impl Iterator<Item = Arc<Group>> {
        self.replicas.groups().into_iter().filter(|group| group.fault().is_none())
    }

    /// A flush or a compaction that meets the end of the disk stops its replica, and so its reads.
    fn check_unexhausted(&self) -> Result<()> {
        self.replicas.disk.iter().try_for_each(|disk| disk.room.check_unexhausted("a node"))
    }

    /// The largest head that is due. Groups that are `flushing` are about to free their memory and
    /// their log, so they do not count: otherwise one full budget would flush several small heads.
    fn next_to_flush(&self, flushing: &BTreeSet<GroupId>) -> Option<Arc<Group>> {
        let waiting = self.healthy_groups().filter(|group| !flushing.contains(&group.id));
        let heads: Vec<_> = waiting.map(|group| (head_load(&group), group)).collect();
        let is_full =
            heads.iter().map(|(h, _)| h.held_bytes()).sum::<usize>() >= self.head_budget() / 2;
        // The log takes more room than what it is flushed to, and a drop frees none before a flush.
        let unflushed: u64 = heads.iter().map(|(_, group)| group.unflushed_bytes()).sum();
        let is_short = self.replicas.disk.as_ref().is_some_and(|disk| {
            disk.room.shortage().is_some() || unflushed >= disk.room.max_unflushed_bytes()
        });
        let is_due = |(head, group): &(HeadLoad, Arc<Group>)| {
            is_full
                // Readings that are written again count for a lost segment once they are flushed.
                || (group.is_damaged() && group.unflushed_bytes() > 0 && self.idle_time() >= IDLE_AFTER)
                || (is_short && group.unflushed_bytes() > 0)
                || is_flush_due(*head, group.unflushed_bytes(), self.idle_time())
        };
        // A group can be due while its first entry since a flush is still being applied. Flushing
        // it would return at once, and the caller would spin.
        let flushable = heads.into_iter().filter(|(_, group)| group.can_flush());
        flushable.filter(is_due).max_by_key(|(head, _)| head.held_bytes()).map(|due| due.1)
    }

    async fn run_flushes(&self) {
        let mut flushing = BTreeSet::new();
        let mut flushes = FuturesUnordered::new();
        while !self.is_stopping() {
            self.release_spares();
            while flushing.len() < self.concurrency()
                && self.check_unexhausted().is_ok()
                && let Some(group) = self.next_to_flush(&flushing)
            {
                flushing.insert(group.id);
                flushes.push(async move {
                    let flushed = self.flush(&group, false).await;
                    flushed.unwrap_or_else(|error| group.note_fault(&error));
                    group.id
                });
            }
            tokio::select! {
                biased;
                Some(id) = flushes.next() => { flushing.remove(&id); }
                _ = tokio::time::timeout(POLL_INTERVAL, self.wants_flush.notified()) => {}
            }
        }
        flushes.count().await;
    }

    /// Deletes the flushed log that members have caught up with since its flush.
    async fn run_trims(&self) {
        while !self.is_stopping() {
            for group in self.healthy_groups().filter(|_| self.check_unexhausted().is_ok()) {
                group.trim(false).await.unwrap_or_else(|error| group.note_fault(&error));
            }
            tokio::time::timeout(POLL_INTERVAL, self.has_flushed.notified()).await.ok();
        }
    }

    /// Memory is kept for writes to come only while they keep coming, and heads have plenty.
    fn release_spares(&self) {
        let groups = self.replicas.groups();
        let bytes: usize = groups.iter().map(|group| head_load(group).held_bytes()).sum();
        if bytes > self.head_budget() / 2 || self.idle_time() >= IDLE_AFTER {
            groups.iter().for_each(|group| group.machine().replica().release_spare());
        }
    }

    /// Flushes a group, and trims all of its flushed log, or only what no other member needs.
    async fn flush(&self, group: &Group, trims_all: bool) -> Result<()> {
        let large_task = self.pressure.start_now();
        group.flush().await?;
        drop(large_task);
        self.has_flushed.notify_waiters();
        self.wants_compaction.notify_one();
        group.trim(trims_all).await
    }

    async fn run_compactions(self: &Arc<Self>) {
        let mut is_compacted = false;
        while !self.is_stopping() {
            if self.check_unexhausted().is_err() {
                tokio::time::sleep(POLL_INTERVAL).await;
                continue;
            }
            let has_new_runs =
                tokio::time::timeout(POLL_INTERVAL, self.wants_compaction.notified()).await.is_ok();
            is_compacted &= !has_new_runs;
            let is_flushed = || self.next_to_flush(&BTreeSet::new()).is_none();
            let effort = if !is_compacted && self.idle_time() >= IDLE_AFTER && is_flushed() {
                is_compacted = true;
                Effort::Idle
            } else if has_new_runs {
                Effort::Busy
            } else {
                continue;
            };
            let _large_task = self.pressure.start_soon().await;
            match self.compact(effort).await {
                Ok(has_more) => is_compacted &= !has_more,
                Err(error) => tracing::error!("a compaction failed: {error}"),
            }
        }
    }

    /// Compacts every replica. Returns whether any has work left, or else the first error.
    async fn compact(self: &Arc<Self>, effort: Effort) -> Result<bool> {
        let compact = |group: Arc<Group>| {
            let this = self.clone();
            let hour = Hour::of(clock::now().timestamp_millis().saturating_mul(MILLI_NANOS));
            let now = Now { instant: Instant::now().into_std(), hour };
            blocking(move || {
                let compacted =
                    group.machine().replica().compact(effort, now, &|| this.is_stopping());
                // Damage is mended while the replica runs.
                let note = |error: &Error| (!group.is_damaged()).then(|| group.note_fault(error));
                compacted.map_err(Error::from).inspect_err(|error| _ = note(error))
            })
        };
        let is_readable = |group: &Arc<Group>| group.machine().replica().read_failure().is_none();
        let compactions = Vec::from_iter(self.healthy_groups().filter(is_readable).map(compact));
        let outcomes: Vec<_> =
            stream::iter(compactions).buffer_unordered(self.concurrency()).collect().await;
        let replicas = self.replicas.clone();
        let reclaimed = match effort {
            Effort::Busy => Ok(()),
            _ => blocking(move || replicas.disk.iter().try_for_each(|it| it.log.reclaim())).await,
        };
        let has_more =
            outcomes.into_iter().try_fold(false, |any, more| more.map(|more| any | more))?;
        reclaimed.map(|()| has_more)
    }

    /// Flushes every replica. It trims all of the flushed log, or only what no other member needs.
    pub async fn flush_all(&self, trims_all: bool) -> Result<()> {
        self.check_unexhausted()?;
        let flushes = Vec::from_iter(self.healthy_groups().map(|group| async move {
            self.flush(&group, trims_all || group.voters() == [group.member]).await
        }));
        stream::iter(flushes).buffer_unordered(self.concurrency()).try_collect().await
    }

    /// Flushes, merges every period into one run, and gives back the space.
    pub async fn compact_fully(self: &Arc<Self>) -> Result<()> {
        self.flush_all(true).await?;
        self.compact(Effort::Full).await.map(drop)
    }
}
