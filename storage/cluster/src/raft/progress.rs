//! How far a member has applied and flushed its log, and how much of that log it should keep.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::encoding::Applied;

/// What replaying an entry costs however small it is, counted as bytes.
const ENTRY_BYTES: u64 = 1024;
/// A member that has applied no entry for this long is not waited for.
const APPLY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Progress {
    /// How many entries have been applied.
    applied: watch::Sender<u64>,
    unflushed_bytes: AtomicU64,
    /// How many entries every member has, as far as the primary last said.
    replicated: AtomicU64,
    flushes: Mutex<Flushes>,
}

#[derive(Default)]
struct Flushes {
    last: Option<Applied>,
    /// For each flush whose log may still be kept: the entries up to it, and the bytes it covered.
    marks: VecDeque<(u64, u64)>,
}

impl Progress {
    pub fn start_from(&self, flushed: &Applied) {
        self.applied.send_replace(flushed.entries());
        self.take_unflushed_bytes();
        self.note_flush(flushed, 0);
    }

    pub fn applied(&self) -> u64 {
        *self.applied.borrow()
    }

    pub fn note_applied(&self, index: u64) {
        self.applied.send_replace(index + 1);
    }

    pub async fn await_applied(&self, entries: u64) {
        // `self` holds the sender, so the channel cannot close.
        self.applied.subscribe().wait_for(|applied| *applied >= entries).await.ok();
    }

    /// Waits for as long as entries keep being applied. Returns whether `entries` of them have been.
    pub async fn await_while_applying(&self, entries: u64) -> bool {
        let mut applied = self.applied.subscribe();
        while *applied.borrow_and_update() < entries {
            if tokio::time::timeout(APPLY_TIMEOUT, applied.changed()).await.is_err() {
                return false;
            }
        }
        true
    }

    pub fn count_entry(&self, bytes: usize) {
        self.unflushed_bytes.fetch_add(bytes as u64 + ENTRY_BYTES, Ordering::Relaxed);
    }

    pub fn unflushed_bytes(&self) -> u64 {
        self.unflushed_bytes.load(Ordering::Relaxed)
    }

    pub fn take_unflushed_bytes(&self) -> u64 {
        self.unflushed_bytes.swap(0, Ordering::Relaxed)
    }

    pub fn flushed(&self) -> Option<Applied> {
        self.flushes.lock().last.clone()
    }

    /// Ignores a flush that is older than a snapshot installed meanwhile.
    pub fn note_flush(&self, flushed: &Applied, log_bytes: u64) {
        let mut flushes = self.flushes.lock();
        if flushed.entries() > flushes.last.as_ref().map_or(0, Applied::entries) {
            flushes.marks.push_back((flushed.entries(), log_bytes));
            flushes.last = Some(flushed.clone());
        }
    }

    pub fn replicated(&self) -> u64 {
        self.replicated.load(Ordering::Relaxed)
    }

    pub fn set_replicated(&self, entries: u64) {
        self.replicated.store(entries, Ordering::Relaxed);
    }

    /// How many entries may be trimmed: the flushed ones, less up to `keep_bytes` of those that
    /// some member lacks. A member that needs more is sent a snapshot.
    pub fn trimmable(&self, keep_bytes: u64) -> u64 {
        let mut flushes = self.flushes.lock();
        let replicated = self.replicated();
        let mut kept: u64 = flushes.marks.iter().map(|mark| mark.1).sum();
        let mut trimmable = 0;
        while let Some(&(entries, bytes)) = flushes.marks.front()
            && (entries <= replicated || kept >= keep_bytes)
        {
            (trimmable, kept) = (entries, kept - bytes);
            flushes.marks.pop_front();
        }
        trimmable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_member_is_waited_for_and_a_halted_one_is_not() {
        let progress = Progress::default();
        let apply = async {
            for index in 0..10 {
                tokio::time::sleep(APPLY_TIMEOUT / 2).await;
                progress.note_applied(index);
            }
        };
        assert_eq!(tokio::join!(progress.await_while_applying(10), apply), (true, ()));
        assert!(!progress.await_while_applying(11).await);
    }
}
