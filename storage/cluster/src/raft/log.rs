//! The log of every group on a node, in one RocksDB.
//!
//! An append is written at once, so that it can be read, and is reported durable later by one
//! thread, whose every fsync serves all the appends that were waiting.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::{Arc, Weak, mpsc};

use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use rocksdb::{DB, DBCompressionType, DBRawIterator, DBRecoveryMode, ReadOptions, WriteBatch};
use serde::de::DeserializeOwned;
use sonde_engine::Resources;

use super::encoding::{self, Entry, LogId, LogIdRecord, Vote, VoteRecord};
use super::{GroupId, Types};
use crate::error::{Error, Result, blocking};
use crate::record;

type OnDurable = Box<dyn FnOnce(io::Result<()>) + Send>;

/// A key is the group, one of these, and for an entry its index.
#[derive(Clone, Copy)]
enum Slot {
    Vote = 0,
    Purged = 1,
    Entry = 2,
}

#[derive(Clone)]
pub(crate) struct Log {
    db: Arc<DB>,
    waiting: mpsc::Sender<OnDurable>,
}

impl Log {
    pub fn open(path: &Path, resources: &Resources, buffer_bytes: usize) -> Result<Self> {
        let mut options = resources.options()?;
        options.set_compression_type(DBCompressionType::None);
        options.set_write_buffer_size(buffer_bytes);
        // A torn tail was never acknowledged. Damage anywhere else must stop the node.
        options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
        let db = Arc::new(DB::open(&options, path).map_err(Error::storage)?);
        let (waiting, queue) = mpsc::channel();
        let weak = Arc::downgrade(&db);
        let thread = std::thread::Builder::new().name("log-sync".into());
        thread.spawn(move || sync_until_closed(&weak, &queue)).map_err(Error::storage)?;
        Ok(Self { db, waiting })
    }

    pub(super) fn of(&self, group: GroupId) -> GroupLog {
        let number = match group {
            GroupId::Catalog => 0,
            GroupId::Shard(shard) => shard.0 + 1,
        };
        GroupLog { log: self.clone(), prefix: number.to_be_bytes() }
    }

    /// Gives back the space of trimmed entries.
    pub fn reclaim(&self) -> Result<()> {
        self.db.flush().map_err(Error::storage)?;
        let mut options = rocksdb::CompactOptions::default();
        options.set_bottommost_level_compaction(rocksdb::BottommostLevelCompaction::ForceOptimized);
        self.db.compact_range_opt(None::<&[u8]>, None::<&[u8]>, &options);
        Ok(())
    }
}

fn sync_until_closed(db: &Weak<DB>, queue: &mpsc::Receiver<OnDurable>) {
    // After a failed fsync the kernel may have dropped the pages, so no later one can be trusted.
    let mut outcome = Ok(());
    while let Ok(first) = queue.recv() {
        let waiting: Vec<OnDurable> = [first].into_iter().chain(queue.try_iter()).collect();
        let Some(db) = db.upgrade() else { return };
        outcome = outcome.and_then(|()| db.flush_wal(true));
        drop(db);
        waiting.into_iter().for_each(|report| report(outcome.clone().map_err(io::Error::other)));
    }
}

/// One group's part of the log.
#[derive(Clone)]
pub(super) struct GroupLog {
    log: Log,
    prefix: [u8; 4],
}

impl GroupLog {
    fn key(&self, slot: Slot) -> Vec<u8> {
        [&self.prefix[..], &[slot as u8]].concat()
    }

    fn entry_key(&self, index: u64) -> Vec<u8> {
        [&self.key(Slot::Entry)[..], &index.to_be_bytes()].concat()
    }

    fn read<T: DeserializeOwned>(&self, slot: Slot) -> Result<Option<T>> {
        let value = self.log.db.get_pinned(self.key(slot)).map_err(Error::storage)?;
        value.map(|value| Ok(record::decode(&value)?.0)).transpose()
    }

    pub fn purged(&self) -> Result<Option<LogId>> {
        Ok(self.read::<LogIdRecord>(Slot::Purged)?.map(Into::into))
    }

    fn cursor(&self, from: u64, before: u64) -> DBRawIterator<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_range(self.entry_key(from)..self.entry_key(before));
        options.fill_cache(false);
        self.log.db.raw_iterator_opt(options)
    }

    fn entries(&self, from: u64, before: u64) -> Result<Vec<Entry>> {
        let (mut cursor, mut entries) = (self.cursor(from, before.max(from)), Vec::new());
        cursor.seek_to_first();
        while let Some(value) = cursor.value() {
            entries.push(encoding::decode_entry(value)?);
            cursor.next();
        }
        cursor.status().map_err(Error::storage)?;
        Ok(entries)
    }

    fn state(&self) -> Result<LogState<Types>> {
        let mut cursor = self.cursor(0, u64::MAX);
        cursor.seek_to_last();
        cursor.status().map_err(Error::storage)?;
        let last = cursor.value().map(encoding::decode_entry).transpose()?;
        let purged = self.purged()?;
        Ok(LogState { last_log_id: last.map(|e| e.log_id).or(purged), last_purged_log_id: purged })
    }

    /// Readable on return, but not yet durable.
    async fn write(
        &self,
        fill: impl FnOnce(&Self, &mut WriteBatch) -> Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let this = self.clone();
        let write = move || {
            let mut batch = WriteBatch::default();
            fill(&this, &mut batch)?;
            this.log.db.write(batch).map_err(Error::storage)
        };
        blocking(write).await.map_err(io::Error::other)
    }

    fn when_durable(&self, report: OnDurable) -> io::Result<()> {
        self.log.waiting.send(report).map_err(|_| io::Error::other("the log has closed"))
    }
}

impl RaftLogReader<Types> for GroupLog {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let from = match range.start_bound() {
            Bound::Included(&index) => index,
            Bound::Excluded(&index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let before = match range.end_bound() {
            Bound::Included(&index) => index.saturating_add(1),
            Bound::Excluded(&index) => index,
            Bound::Unbounded => u64::MAX,
        };
        self.entries(from, before).map_err(io::Error::other)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.read::<VoteRecord>(Slot::Vote).map_err(io::Error::other)?.map(Into::into))
    }
}

impl RaftLogStorage<Types> for GroupLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.state().map_err(io::Error::other)
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let vote = VoteRecord::from(*vote);
        self.write(move |log, batch| {
            batch.put(log.key(Slot::Vote), record::encode(&vote, &[])?);
            Ok(())
        })
        .await?;
        let (report, durable) = tokio::sync::oneshot::channel();
        self.when_durable(Box::new(|outcome| drop(report.send(outcome))))?;
        durable.await.map_err(io::Error::other)?
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry, IntoIter: Send> + Send,
    {
        let entries: Vec<Entry> = entries.into_iter().collect();
        self.write(move |log, batch| {
            for entry in &entries {
                batch.put(log.entry_key(entry.log_id.index), encoding::encode_entry(entry)?);
            }
            Ok(())
        })
        .await?;
        self.when_durable(Box::new(|outcome| callback.io_completed(outcome)))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(0, |last| last.index + 1);
        self.write(move |log, batch| {
            batch.delete_range(log.entry_key(from), log.entry_key(u64::MAX));
            Ok(())
        })
        .await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.write(move |log, batch| {
            batch.put(log.key(Slot::Purged), record::encode(&LogIdRecord::from(last), &[])?);
            batch.delete_range(log.entry_key(0), log.entry_key(last.index + 1));
            Ok(())
        })
        .await
    }
}
