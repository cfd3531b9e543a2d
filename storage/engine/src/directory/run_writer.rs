//! Writes a run of any size in bounded memory, and yet makes it appear all at once.
//!
//! Segments go to RocksDB as they are made, but nothing refers to them until the final commit adds
//! their run to the directory. Until then the run has a marker in [`Table::Staged`], by which the
//! next start finds and deletes what a crash left.

use rocksdb::WriteBatch;
use sonde_model::Batch;

use super::Run;
use crate::codec::bytes::FORMAT;
use crate::error::Result;
use crate::segment::SummarySegment;
use crate::store::Store;
use crate::store::keys::{RunKey, Table};

/// Segments are handed to RocksDB once they take this much. Splitting a span has 32 writers open.
const WRITE_BYTES: usize = 512 << 10;

pub(crate) struct RunWriter<'a> {
    store: &'a Store,
    pub run: Run,
    pending: WriteBatch,
}

impl<'a> RunWriter<'a> {
    /// `run` is empty, and has a new id.
    pub fn new(store: &'a Store, run: Run) -> Self {
        let mut pending = WriteBatch::default();
        pending.put(run.key.encode(Table::Staged), [FORMAT]);
        Self { store, run, pending }
    }

    /// Adds a sorted batch, which follows the run's earlier ones, as its next segment.
    pub fn add(&mut self, batch: &Batch) -> Result<()> {
        self.run.put_segment(self.run.segments.len() as u32, batch, &mut self.pending);
        self.write_if_full()
    }

    pub fn add_expired(&mut self, segment: &SummarySegment) -> Result<()> {
        self.run.put_expired(self.run.segments.len() as u32, segment, &mut self.pending);
        self.write_if_full()
    }

    fn write_if_full(&mut self) -> Result<()> {
        if self.pending.size_in_bytes() >= WRITE_BYTES {
            self.store.write(std::mem::take(&mut self.pending))?;
        }
        Ok(())
    }

    /// Writes the last segments, and adds to `commit` what makes the run visible.
    pub fn finish(self, commit: &mut WriteBatch) -> Result<()> {
        commit.delete(self.run.key.encode(Table::Staged));
        self.run.store(commit);
        self.store.write(self.pending)
    }

    /// Deletes the segments of a run that will never be committed.
    pub fn discard(store: &Store, run: RunKey) -> Result<()> {
        let mut batch = WriteBatch::default();
        for table in Table::SEGMENT {
            batch.delete_range(run.segment(table, 0), run.segment(table, u32::MAX));
        }
        batch.delete(run.encode(Table::Staged));
        store.write(batch)
    }

    /// Deletes the runs that were being written at a crash.
    pub fn discard_unfinished(store: &Store) -> Result<()> {
        let staged = store.view().range(Table::Staged.bounds()).map_keys(RunKey::decode)?;
        staged.into_iter().try_for_each(|run| Self::discard(store, run))
    }
}
