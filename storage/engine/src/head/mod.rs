//! The head: what has been written since the last flush. It is an LSM tree's memtable.
//!
//! A replica has one active head, which takes writes, and a list of frozen ones that await their
//! flush. Cloning a head is cheap, and gives a snapshot in which later writes do not show.
//!
//! A delete starts a new head, so that its tombstone hides all older heads and none of its own:
//!
//! ```text
//! write a, write b, delete b, write b    frozen [a, b]    active [tombstone b, b]
//! ```

mod documents;
mod readings;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use documents::DocumentBuffer;
pub(crate) use readings::{HeadRun, ReadingBuffer};
use sonde_model::{CollectionId, Expiry, Hour, Region};

use crate::segment::SummarySegment;

#[derive(Clone, Default)]
pub(crate) struct Head {
    /// Numbers the replica's heads since it opened.
    pub head_number: u64,
    pub collections: BTreeMap<CollectionId, Writes>,
    /// Collections whose stored data this head's flush deletes.
    pub dropped: Vec<CollectionId>,
    /// Whether it should be flushed soon, however small it is.
    pub is_urgent: bool,
}

/// One collection's part of a head.
#[derive(Clone, Default)]
pub(crate) struct Writes {
    pub readings: Option<ReadingBuffer>,
    /// Summaries of expired readings, from a migration or a delete of some buckets.
    pub expired: BTreeMap<Hour, Vec<Arc<SummarySegment>>>,
    pub documents: DocumentBuffer,
    pub state_pages: DocumentBuffer,
    /// A region that is deleted from everything older than this head.
    pub tombstone: Option<Region>,
    /// Watermarks for compaction to apply once this head is flushed.
    pub expiry: Option<Expiry>,
}

impl Head {
    pub fn writes(&mut self, collection: CollectionId) -> &mut Writes {
        self.collections.entry(collection).or_default()
    }

    pub fn readings(&self) -> impl Iterator<Item = &ReadingBuffer> {
        self.collections.values().flat_map(|writes| &writes.readings)
    }

    pub fn bytes(&self) -> usize {
        self.collections.values().map(Writes::bytes).sum()
    }
}

impl Writes {
    pub fn add_expired(&mut self, segments: Vec<SummarySegment>) {
        for segment in segments {
            self.expired.entry(segment.hour()).or_default().push(Arc::new(segment));
        }
    }

    fn bytes(&self) -> usize {
        let expired: usize = self.expired.values().flatten().map(|it| it.bytes()).sum();
        let readings = self.readings.as_ref().map_or(0, |buffer| buffer.bytes);
        readings + expired + self.documents.bytes
    }
}
