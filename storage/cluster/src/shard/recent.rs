//! A collection's latest writes, kept in memory while an alert's evaluator keeps asking for them.
//!
//! They are only a short cut. A reader that has missed some is told which buckets have changed.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use crate::clock::Instant;

const MAX_BYTES: usize = 4 << 20;
const LEASE: Duration = Duration::from_secs(10);

pub(super) struct RecentWrites {
    asked_at: Instant,
    /// It has every write after this log index.
    after: u64,
    batches: VecDeque<(u64, Bytes)>,
    bytes: usize,
}

impl RecentWrites {
    pub fn new(after: u64) -> Self {
        Self { asked_at: Instant::now(), after, batches: VecDeque::new(), bytes: 0 }
    }

    pub fn is_wanted(&self) -> bool {
        self.asked_at.elapsed() < LEASE
    }

    pub fn push(&mut self, index: u64, batch: &[u8]) {
        if self.bytes + batch.len() > MAX_BYTES {
            return self.forget_through(index);
        }
        self.batches.push_back((index, Bytes::copy_from_slice(batch)));
        self.bytes += batch.len();
    }

    /// The encoded batches after log index `seen`, if it has them all.
    pub fn since(&mut self, seen: u64) -> Option<Vec<Bytes>> {
        self.asked_at = Instant::now();
        self.forget_through(seen);
        (self.after == seen).then(|| self.batches.iter().map(|(_, batch)| batch.clone()).collect())
    }

    fn forget_through(&mut self, index: u64) {
        self.after = self.after.max(index);
        while let Some((_, batch)) = self.batches.pop_front_if(|it| it.0 <= index) {
            self.bytes -= batch.len();
        }
    }
}
