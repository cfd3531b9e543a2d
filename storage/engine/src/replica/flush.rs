//! Makes frozen heads durable: writes their segments, then commits all that refers to them at once.

use std::collections::BTreeMap;

use fail::fail_point;
use rocksdb::WriteBatch;
use sonde_model::{CollectionId, Hour, KeyRange, OnConflict, Period};

use super::{FrozenHead, Replica, expiry};
use crate::codec::bytes::tag;
use crate::directory::{DeviceIndex, RangeTombstone, Run, RunWriter};
use crate::error::Result;
use crate::head::{Head, Writes};
use crate::store::Store;
use crate::store::keys::{self, Table};

/// A smaller buffer is not worth keeping for its memory, since it grows again at little cost.
const MIN_RECYCLED_BYTES: usize = 32 << 20;

impl Replica {
    /// Durably stores what was frozen together with the caller's `state`: both, or neither.
    pub fn flush(&self, frozen: FrozenHead, state: &[u8]) -> Result<()> {
        let _alone = self.flushing.lock();
        let is_due = |head: &&Head| head.head_number <= frozen.head_number;
        let due: Vec<Head> = self.heads.read().frozen.iter().filter(is_due).cloned().collect();
        if due.is_empty() {
            return Ok(());
        }
        fail_point!("flush-before-write");
        let mut flush = Flush::default();
        for (&collection, writes) in due.iter().flat_map(|head| &head.collections) {
            flush.add(&self.store, collection, writes)?;
        }
        let Flush { mut commit, device_indexes, periods } = flush;
        for (collection, index) in device_indexes {
            index.store(&self.store.view(), collection, &mut commit)?;
        }
        let dropped = Vec::from_iter(due.iter().flat_map(|head| head.dropped.clone()));
        let mut unreclaimed = Vec::new();
        for &collection in &dropped {
            let runs = Table::Directory.collection_bounds(collection);
            unreclaimed.extend(self.store.view().range(runs).peek()?.map(|_| collection));
            for table in Table::data().chain([Table::StatePages]) {
                let (from, before) = table.collection_bounds(collection);
                commit.delete_range(from, before);
            }
        }
        commit.put(keys::STATE, tag(state));
        {
            let mut heads = self.heads.write();
            self.store.write(commit)?;
            heads.frozen.drain(..due.len());
            for &(collection, period) in &periods {
                heads.changes(collection).periods.insert(period);
            }
        }
        for collection in &dropped {
            self.stats.lock().remove(collection);
            let mut heads = self.heads.write();
            heads.changes.remove(collection);
            heads.changed_documents.remove(collection);
        }
        let flushed = due.into_iter().flat_map(|head| head.collections);
        let mut buffers = flushed.filter_map(|(id, writes)| Some((id, writes.readings?)));
        *self.spare.lock() = buffers.find(|(_, buffer)| buffer.bytes >= MIN_RECYCLED_BYTES);
        drop(buffers);
        self.unreclaimed.lock().extend(unreclaimed);
        periods.into_iter().for_each(|(collection, period)| self.backlog.add(collection, period));
        fail_point!("flush-before-sync");
        self.store.sync()
    }
}

#[derive(Default)]
struct Flush {
    commit: WriteBatch,
    /// The entries to merge into each collection's stored index.
    device_indexes: BTreeMap<CollectionId, DeviceIndex>,
    /// The periods that gain a run.
    periods: Vec<(CollectionId, Period)>,
}

impl Flush {
    /// Writes the segments of one collection's part of a head, and adds the rest to the commit.
    fn add(&mut self, store: &Store, collection: CollectionId, writes: &Writes) -> Result<()> {
        let sequence = store.take_run_id()?;
        if let Some(region) = writes.tombstone.clone() {
            RangeTombstone { sequence, region }.store(collection, &mut self.commit);
        }
        if let Some(watermarks) = writes.expiry {
            expiry::store(collection, sequence, watermarks, &mut self.commit);
        }
        let index = self.device_indexes.entry(collection).or_default();
        if let Some(buffer) = &writes.readings {
            for period in buffer.periods(Hour::ALL) {
                let mut writer =
                    RunWriter::new(store, Run::new(collection, period, sequence, buffer.rule));
                for sorted in buffer.whole_run(period) {
                    writer.run.overwrites += sorted.overwrites;
                    index.push_blocks(&sorted.batch);
                    writer.add(&sorted.batch)?;
                }
                writer.finish(&mut self.commit)?;
                self.periods.push((collection, period));
            }
        }

        for (&hour, segments) in &writes.expired {
            // The hour may have a run of readings too, so this one needs an id of its own.
            let id = store.take_run_id()?;
            // Summary segments are never deduplicated, so any rule will do.
            let mut writer =
                RunWriter::new(store, Run::new(collection, hour.into(), id, OnConflict::default()));
            writer.run.is_expired = true;
            for segment in segments {
                segment.index.devices.iter().for_each(|device| index.push((device, hour, hour)));
                writer.add_expired(segment)?;
            }
            writer.finish(&mut self.commit)?;
            self.periods.push((collection, hour.into()));
        }
        let tables = [Table::Documents, Table::StatePages];
        for (table, buffer) in tables.into_iter().zip([&writes.documents, &writes.state_pages]) {
            for (id, value) in buffer.range(&KeyRange::all()) {
                match value {
                    Some(value) => self.commit.put(table.key(collection, id), tag(value)),
                    None => self.commit.delete(table.key(collection, id)),
                }
            }
        }
        Ok(())
    }
}
