//! Counts what a query and its subqueries read and send, for explain and for admission.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bson::{Document, doc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sonde_model::Width;

/// Some reasons name a field, and there may be any number of those.
const MAX_REASONS: usize = 20;
const COUNTERS: usize = Counter::BytesToMerger as usize + 1;

#[derive(Clone, Copy)]
pub enum Counter {
    Periods,
    SpanSummaries,
    DailySummaries,
    HourlySummaries,
    BucketSummaries,
    /// Readings that were decoded to compute summaries that are not stored.
    ReadingsSummarised,
    BlocksDecoded,
    /// Raw readings that summaries did not answer for or rule out.
    Readings,
    Documents,
    Subqueries,
    RowsToMerger,
    BytesToMerger,
}

impl Counter {
    pub(super) fn summaries(width: Width) -> Self {
        match width {
            Width::Span => Self::SpanSummaries,
            Width::Day => Self::DailySummaries,
            Width::Hour => Self::HourlySummaries,
            Width::Bucket => Self::BucketSummaries,
        }
    }
}

/// Why raw readings were read where summaries were wanted.
#[derive(Clone, Copy, thiserror::Error, Debug, PartialEq, Eq)]
pub(super) enum RawReason<'a> {
    #[error("the time range starts or ends inside a 5-minute bucket")]
    UnalignedRange,
    #[error(
        "the pipeline needs the readings themselves; summaries serve a $group straight after the $match"
    )]
    NoGroup,
    #[error("the $group follows a $sort by something other than the device and the time")]
    OtherOrder,
    #[error("an interval starts or ends inside a 5-minute bucket")]
    UnalignedInterval,
    #[error("a stage other than $match comes before the $resample")]
    StageBeforeResample,
    #[error("in some buckets the $match may pass only some readings")]
    PartialMatch,
    #[error("the group's _id may change within a 5-minute bucket")]
    VaryingKey,
    #[error("in some buckets {0} holds text, arrays, documents or decimals that vary")]
    UnsummarisedValues(&'a str),
    #[error("{0:?} needs every value, which summaries do not keep")]
    EveryValue(&'a str),
    #[error("{0:?} is computed from each reading")]
    Computed(&'a str),
    #[error("{0:?} takes whole documents, which summaries do not keep")]
    WholeDocuments(&'a str),
}

#[derive(Default)]
pub struct QueryStats {
    /// Reasons and what is sent to the merger are costly to record, and are recorded only then.
    pub is_explained: bool,
    counters: [AtomicUsize; COUNTERS],
    reasons: Mutex<BTreeSet<String>>,
}

/// What another node has counted since its last report.
#[derive(Default, Serialize, Deserialize)]
pub struct StatsDelta {
    counters: [usize; COUNTERS],
    reasons: BTreeSet<String>,
}

impl QueryStats {
    pub fn new(is_explained: bool) -> Self {
        Self { is_explained, ..Self::default() }
    }

    pub fn add(&self, counter: Counter, count: usize) {
        self.counters[counter as usize].fetch_add(count, Relaxed);
    }

    fn get(&self, counter: Counter) -> i64 {
        self.counters[counter as usize].load(Relaxed) as i64
    }

    fn summaries(&self) -> i64 {
        let widths = [Width::Span, Width::Day, Width::Hour, Width::Bucket];
        widths.into_iter().map(|width| self.get(Counter::summaries(width))).sum()
    }

    /// What has been read, weighted so that each unit takes about as long as a raw reading.
    pub fn cost(&self) -> i64 {
        let others = 10 * self.get(Counter::Documents) + 1000 * self.get(Counter::Subqueries);
        self.get(Counter::Readings) + self.summaries() + others
    }

    /// Returns the counts, and resets them.
    pub fn take(&self) -> StatsDelta {
        let counters = self.counters.each_ref().map(|counter| counter.swap(0, Relaxed));
        StatsDelta { counters, reasons: std::mem::take(&mut self.reasons.lock()) }
    }

    pub fn merge(&self, delta: StatsDelta) {
        for (counter, count) in self.counters.iter().zip(delta.counters) {
            counter.fetch_add(count, Relaxed);
        }
        delta.reasons.into_iter().for_each(|reason| self.note_raw(reason));
    }

    /// Records a [`RawReason`], or its text from another node.
    pub(super) fn note_raw(&self, reason: impl ToString) {
        if self.is_explained {
            let mut reasons = self.reasons.lock();
            reasons.insert(reason.to_string());
            if reasons.len() > MAX_REASONS {
                reasons.pop_last();
            }
        }
    }

    pub fn describe(&self) -> Document {
        let mut description = doc! {
            "hoursVisited": self.get(Counter::Periods),
            "summariesRead": self.summaries(),
            "spanSummariesRead": self.get(Counter::SpanSummaries),
            "dailySummariesRead": self.get(Counter::DailySummaries),
            "hourlySummariesRead": self.get(Counter::HourlySummaries),
            "bucketSummariesRead": self.get(Counter::BucketSummaries),
            "readingsSummarised": self.get(Counter::ReadingsSummarised),
            "blocksDecoded": self.get(Counter::BlocksDecoded),
            "readingsRead": self.get(Counter::Readings),
        };
        if self.is_explained && self.get(Counter::Readings) > 0 {
            description.insert("whyNotSummaries", Vec::from_iter(self.reasons.lock().clone()));
        }
        description.insert("documentsRead", self.get(Counter::Documents));
        description.insert("subqueries", self.get(Counter::Subqueries));
        if self.is_explained {
            description.insert("rowsToMerger", self.get(Counter::RowsToMerger));
            description.insert("bytesToMerger", self.get(Counter::BytesToMerger));
        }
        description
    }
}
