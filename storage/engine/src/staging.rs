//! Writes runs of any size in bounded memory, and yet makes them appear all at once.
//!
//! Segments go to RocksDB as they are made, but nothing refers to them until the final write adds
//! their runs to the directory. Until then each run has a marker, by which the next start finds and
//! deletes what a crash left.

use parking_lot::Mutex;
use rocksdb::WriteBatch;
use sonde_model::{Batch, CollectionId, Hour, OnConflict};

use crate::codec::bytes::{FORMAT, Reader, put_varint};
use crate::directory::Run;
use crate::error::Result;
use crate::keys::{self, RunKey, Space};
use crate::segment::Remnant;
use crate::store::{Store, View};

const WRITE_BYTES: usize = 2 << 20;

/// Hands out run ids, none twice in a replica's life.
pub(crate) struct RunIds(Mutex<u64>);

impl RunIds {
    pub fn load(view: &View) -> Result<Self> {
        let stored = view.get(keys::NEXT_RUN)?.map(|value| Reader::tagged(&value)?.varint());
        Ok(Self(Mutex::new(stored.transpose()?.unwrap_or(0))))
    }

    pub fn take(&self, store: &Store) -> Result<u64> {
        let mut next = self.0.lock();
        let (mut value, mut batch) = (vec![FORMAT], WriteBatch::default());
        put_varint(&mut value, *next + 1);
        batch.put(keys::NEXT_RUN, value);
        store.write(batch)?;
        *next += 1;
        Ok(*next - 1)
    }
}

pub(crate) struct Staging<'a> {
    store: &'a Store,
    /// The id of every run staged here; they differ in collection or hour.
    pub id: u64,
    pending: WriteBatch,
}

impl<'a> Staging<'a> {
    pub fn new(store: &'a Store, ids: &RunIds) -> Result<Self> {
        Ok(Self { store, id: ids.take(store)?, pending: WriteBatch::default() })
    }

    /// Begins a run that is newer than all others.
    pub fn begin(&mut self, collection: CollectionId, hour: Hour, rule: OnConflict) -> Run {
        let key = RunKey { collection, hour, number: self.id };
        self.pending.put(key.encode(Space::Staged), [FORMAT]);
        Run::new(key, self.id, rule)
    }

    /// Adds a settled batch, which follows the run's earlier ones, as its next segment.
    pub fn add(&mut self, run: &mut Run, batch: &Batch) -> Result<()> {
        run.put_segment(run.segments(), batch, &mut self.pending);
        self.write_if_full()
    }

    pub fn add_remnant(&mut self, run: &mut Run, remnant: &Remnant) -> Result<()> {
        run.put_remnant(run.segments(), remnant, &mut self.pending);
        self.write_if_full()
    }

    fn write_if_full(&mut self) -> Result<()> {
        if self.pending.size_in_bytes() >= WRITE_BYTES {
            self.store.write(std::mem::take(&mut self.pending))?;
        }
        Ok(())
    }

    /// Adds to `commit` what makes `runs` part of the replica.
    pub fn finish(self, runs: &[Run], commit: &mut WriteBatch) -> Result<()> {
        for run in runs {
            commit.delete(run.key.encode(Space::Staged));
            commit.put(run.directory_key(), run.encode());
        }
        self.store.write(self.pending)
    }
}

/// Deletes a run that will never be committed.
pub(crate) fn discard(store: &Store, run: RunKey) -> Result<()> {
    let mut batch = WriteBatch::default();
    for space in Space::SEGMENT {
        batch.delete_range(run.segment(space, 0), run.segment(space, u32::MAX));
    }
    batch.delete(run.encode(Space::Staged));
    store.write(batch)
}

pub(crate) fn discard_unfinished(store: &Store) -> Result<()> {
    let staged =
        store.view().range(Space::Staged.bounds()).map_all(|key, _| RunKey::decode(key))?;
    staged.into_iter().try_for_each(|run| discard(store, run))
}
