//! What the threads of one query share.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bson::{Document, doc};

use sonde_cluster::Router;
use sonde_model::Namespace;

use super::shard::Output;
use crate::error::{Error, ErrorKind, Result, code};
use crate::memory::Budget;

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

pub struct Context {
    pub(super) router: Router,
    /// The collection that the query runs on.
    pub(super) collection: Namespace,
    pub budget: Budget,
    pub summaries_read: Counter,
    /// Raw readings that summaries did not answer for or rule out.
    pub readings_read: Counter,
    pub documents_read: Counter,
    rows_to_merger: Counter,
    /// `None` unless the query is being explained, since weighing a row means encoding it.
    bytes_to_merger: Option<Counter>,
    stopped: AtomicBool,
}

impl Context {
    pub fn new(router: Router, collection: Namespace, budget: Budget, explained: bool) -> Self {
        Self {
            router,
            collection,
            budget,
            summaries_read: Counter::default(),
            readings_read: Counter::default(),
            documents_read: Counter::default(),
            rows_to_merger: Counter::default(),
            bytes_to_merger: explained.then(Counter::default),
            stopped: AtomicBool::new(false),
        }
    }

    pub(super) fn is_explained(&self) -> bool {
        self.bytes_to_merger.is_some()
    }

    pub(super) fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    /// Fails once nobody wants the query's rows.
    pub fn check(&self) -> Result<()> {
        match self.stopped.load(Relaxed) {
            true => {
                Err(Error::new(ErrorKind::Cancelled, code::INTERRUPTED, "the query was cancelled"))
            }
            false => Ok(()),
        }
    }

    pub(super) fn count_sent(&self, output: &Output) {
        if let Some(bytes) = &self.bytes_to_merger {
            self.rows_to_merger.add(1);
            bytes.add(output.encoded_len());
        }
    }

    pub(super) fn measurements(&self) -> Document {
        doc! {
            "summariesRead": self.summaries_read.get(),
            "readingsRead": self.readings_read.get(),
            "documentsRead": self.documents_read.get(),
            "rowsToMerger": self.rows_to_merger.get(),
            "bytesToMerger": self.bytes_to_merger.as_ref().map_or(0, Counter::get),
        }
    }
}
