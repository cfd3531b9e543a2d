//! What a query and its subqueries have read and sent.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bson::{Document, doc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::shard::Output;

/// Some reasons name a field, and there may be any number of those.
const MAX_REASONS: usize = 20;

#[derive(Debug, Default)]
pub struct Counter(AtomicUsize);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count, Relaxed);
    }

    fn get(&self) -> i64 {
        self.0.load(Relaxed) as i64
    }
}

#[derive(Default)]
pub struct Meter {
    /// What is costly to measure is measured only then.
    pub(super) is_explained: bool,
    pub hours: Counter,
    pub hourly_summaries: Counter,
    pub bucket_summaries: Counter,
    pub blocks_decoded: Counter,
    /// Raw readings that summaries did not answer for or rule out.
    pub readings: Counter,
    pub documents: Counter,
    pub subqueries: Counter,
    rows_to_merger: Counter,
    bytes_to_merger: Counter,
    reasons: Mutex<BTreeSet<String>>,
}

/// What another node's meter has counted.
#[derive(Serialize, Deserialize)]
pub struct Counts {
    counters: Vec<usize>,
    reasons: BTreeSet<String>,
}

impl Meter {
    pub(super) fn new(is_explained: bool) -> Self {
        Self { is_explained, ..Self::default() }
    }

    fn counters(&self) -> [&Counter; 9] {
        [
            &self.hours,
            &self.hourly_summaries,
            &self.bucket_summaries,
            &self.blocks_decoded,
            &self.readings,
            &self.documents,
            &self.subqueries,
            &self.rows_to_merger,
            &self.bytes_to_merger,
        ]
    }

    /// What has been read, weighed so that each unit takes about as long as a raw reading.
    pub(super) fn work(&self) -> i64 {
        let summaries = self.hourly_summaries.get() + self.bucket_summaries.get();
        self.readings.get() + summaries + 10 * self.documents.get() + 1000 * self.subqueries.get()
    }

    /// Starts again from nothing.
    pub(super) fn take(&self) -> Counts {
        let counters = self.counters().map(|counter| counter.0.swap(0, Relaxed)).into();
        Counts { counters, reasons: std::mem::take(&mut self.reasons.lock()) }
    }

    pub(super) fn add(&self, counts: Counts) {
        self.counters().iter().zip(counts.counters).for_each(|(own, count)| own.add(count));
        counts.reasons.into_iter().for_each(|reason| self.note_raw(|| reason));
    }

    /// Records why summaries would not do.
    pub fn note_raw(&self, reason: impl FnOnce() -> String) {
        if self.is_explained {
            let mut reasons = self.reasons.lock();
            reasons.insert(reason());
            if reasons.len() > MAX_REASONS {
                reasons.pop_last();
            }
        }
    }

    pub(super) fn count_sent(&self, output: &Output) {
        if self.is_explained {
            self.rows_to_merger.add(1);
            self.bytes_to_merger.add(output.encoded_len());
        }
    }

    pub(super) fn describe(&self) -> Document {
        let (hourly, buckets) = (self.hourly_summaries.get(), self.bucket_summaries.get());
        let mut description = doc! {
            "hoursVisited": self.hours.get(),
            "summariesRead": hourly + buckets,
            "hourlySummariesRead": hourly,
            "bucketSummariesRead": buckets,
            "blocksDecoded": self.blocks_decoded.get(),
            "readingsRead": self.readings.get(),
        };
        if self.readings.get() > 0 {
            description.insert("whyNotSummaries", Vec::from_iter(self.reasons.lock().clone()));
        }
        description.extend(doc! {
            "documentsRead": self.documents.get(),
            "subqueries": self.subqueries.get(),
            "rowsToMerger": self.rows_to_merger.get(),
            "bytesToMerger": self.bytes_to_merger.get(),
        });
        description
    }
}
