//! The log of every group on a node, in one RocksDB.
//!
//! An append is written at once, so that it can be read, and is reported durable later by one
//! thread, whose every fsync serves all the appends that were waiting.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use bson::oid::ObjectId;
use bytes::Bytes;
use futures::{Stream, TryStreamExt, stream};
use openraft::storage::{IOFlushed, LogState, RaftLogReader, RaftLogStorage};
use rocksdb::{DB, DBCompressionType, DBRawIterator, ReadOptions, WriteBatch};
use serde::de::DeserializeOwned;
use sonde_engine::Resources;
use tokio::sync::mpsc;

use super::encoding::{self, Entry, LogId, LogIdRecord, Vote, VoteRecord};
use super::{Types, recovery};
use crate::error::{Error, Result, blocking};
use crate::ids::{GroupId, MemberId};
use crate::{clock, record};

/// Entries are sent and applied about this many bytes at a time.
const PAGE_BYTES: usize = 2 << 20;

type OnDurable = Box<dyn FnOnce(io::Result<()>) + Send>;

/// A key is the group's number, this byte, and for an entry its index.
#[derive(Clone, Copy)]
enum KeyKind {
    Vote = 0,
    Purged = 1,
    Entry = 2,
    /// The member id that the log belongs to.
    Member = 3,
}

#[derive(Clone)]
pub(crate) struct Log {
    db: Arc<DB>,
    waiting: mpsc::UnboundedSender<OnDurable>,
    fault: Arc<OnceLock<String>>,
    counter: Arc<OnceLock<SyncCounter>>,
}

/// How many fsyncs this start of the node has made, and the key that each of them stores that under.
type SyncCounter = (Vec<u8>, Arc<AtomicU64>);

/// It is beyond every group's keys.
fn syncs_key(incarnation: ObjectId) -> Vec<u8> {
    [&[0xff; 4][..], &incarnation.bytes()].concat()
}

impl Log {
    pub fn open(path: &Path, resources: &Resources, buffer_bytes: usize) -> Result<Self> {
        let mut options = resources.options()?;
        options.set_compression_type(DBCompressionType::None);
        options.set_write_buffer_size(buffer_bytes);
        let db = Arc::new(recovery::open(options, path)?);
        let (waiting, queue) = mpsc::unbounded_channel();
        let fault = Arc::<OnceLock<String>>::default();
        let counter = Arc::<OnceLock<SyncCounter>>::default();
        let syncer = Syncer {
            db: Arc::downgrade(&db),
            queue,
            fault: fault.clone(),
            counter: counter.clone(),
        };
        clock::spawn_thread("log-sync", || syncer.run()).map_err(Error::storage)?;
        Ok(Self { db, waiting, fault, counter })
    }

    /// Counts the fsyncs from now on as those of one start of the node. The count rises only once it
    /// is durable.
    pub fn count_syncs(&self, incarnation: ObjectId) -> Arc<AtomicU64> {
        self.counter.get_or_init(|| (syncs_key(incarnation), Arc::default())).1.clone()
    }

    /// How many fsyncs it holds of a start of the node.
    pub fn syncs(&self, incarnation: ObjectId) -> Result<u64> {
        let key = syncs_key(incarnation);
        if let Some((_, count)) = self.counter.get().filter(|counter| counter.0 == key) {
            return Ok(count.load(Ordering::Acquire));
        }
        let value = self.db.get_pinned(key).map_err(Error::storage)?;
        Ok(value.and_then(|it| it.first_chunk().copied()).map_or(0, u64::from_le_bytes))
    }

    /// How many of a group's entries have been trimmed.
    pub fn trimmed(&self, group: GroupId) -> Result<u64> {
        self.of(group).purged().map(super::entries)
    }

    /// Why the log can no longer be trusted, if it cannot. That stops every group on the node.
    pub fn fault(&self) -> Option<&str> {
        self.fault.get().map(String::as_str)
    }

    fn fail(&self, error: rocksdb::Error) -> Error {
        Error::Storage(self.fault.get_or_init(|| error.to_string()).clone())
    }

    /// Durably deletes all of a group's log.
    pub async fn forget(&self, group: GroupId) -> Result<()> {
        self.of(group).reset(None).await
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

/// The group commit: each fsync serves every write that was waiting when it began.
struct Syncer {
    db: Weak<DB>,
    /// Raft limits how many appends each group has in flight, and so the length of this queue.
    queue: mpsc::UnboundedReceiver<OnDurable>,
    fault: Arc<OnceLock<String>>,
    counter: Arc<OnceLock<SyncCounter>>,
}

impl Syncer {
    /// Returns when the log is closed.
    fn run(mut self) {
        let mut waiting = Vec::new();
        while clock::block_on(self.queue.recv_many(&mut waiting, usize::MAX)) > 0 {
            let Some(db) = self.db.upgrade() else { return };
            // After a failed fsync the kernel may have dropped the pages, so no later one is trusted.
            if self.fault.get().is_none()
                && let Err(why) = sync(&db, self.counter.get())
            {
                self.fault.get_or_init(|| format!("an fsync failed: {why}"));
            }
            drop(db);
            for report in waiting.drain(..) {
                report(self.fault.get().map_or(Ok(()), |why| Err(io::Error::other(why.clone()))));
            }
        }
    }
}

fn sync(db: &DB, counter: Option<&SyncCounter>) -> std::result::Result<(), String> {
    fail::fail_point!("log-sync", |_| Err("the fail point says so".into()));
    fail::fail_point!("skip-fsync", |_| Ok(()));
    let Some((key, count)) = counter else { return db.flush_wal(true).map_err(Into::into) };
    let next = count.load(Ordering::Acquire) + 1;
    db.put(key, next.to_le_bytes()).and_then(|()| db.flush_wal(true))?;
    count.store(next, Ordering::Release);
    Ok(())
}

/// One group's part of the log.
#[derive(Clone)]
pub(super) struct GroupLog {
    log: Log,
    prefix: [u8; 4],
}

impl GroupLog {
    fn key(&self, kind: KeyKind) -> Vec<u8> {
        [&self.prefix[..], &[kind as u8]].concat()
    }

    fn entry_key(&self, index: u64) -> Vec<u8> {
        [&self.key(KeyKind::Entry)[..], &index.to_be_bytes()].concat()
    }

    fn read<T: DeserializeOwned>(&self, kind: KeyKind) -> Result<Option<T>> {
        let value = self.log.db.get_pinned(self.key(kind)).map_err(Error::storage)?;
        value.map(|value| Ok(record::decode(&value)?.0)).transpose()
    }

    pub fn purged(&self) -> Result<Option<LogId>> {
        Ok(self.read::<LogIdRecord>(KeyKind::Purged)?.map(Into::into))
    }

    pub fn member(&self) -> Result<Option<MemberId>> {
        let value = self.log.db.get_pinned(self.key(KeyKind::Member)).map_err(Error::storage)?;
        value.map(|value| record::unwrap(&value)).transpose()
    }

    /// Durably makes it the empty log of a new member, or of none.
    pub async fn reset(&self, member: Option<MemberId>) -> Result<()> {
        let fill = move |log: &Self, batch: &mut WriteBatch| {
            batch.delete_range(log.key(KeyKind::Vote), log.key(KeyKind::Member));
            match member {
                Some(member) => batch.put(log.key(KeyKind::Member), record::wrap(&member)?),
                None => batch.delete(log.key(KeyKind::Member)),
            }
            Ok(())
        };
        self.write_durably(fill).await.map_err(Error::storage)
    }

    /// Fits the log to a replica that has applied up to `last`, and may have come from another member.
    /// As when Raft installs a snapshot, a log that lacks that entry is dropped.
    pub async fn align_with(&self, last: LogId) -> Result<()> {
        let own = self.entries(last.index, last.index + 1, 1)?.pop().map(|entry| entry.log_id);
        if own == Some(last) || self.purged()? == Some(last) {
            return Ok(());
        }
        let vote = self.read::<VoteRecord>(KeyKind::Vote)?.map(Vote::from);
        let is_behind = vote.is_none_or(|vote| vote.leader_id < last.leader_id);
        let fill = move |log: &Self, batch: &mut WriteBatch| {
            batch.delete_range(log.entry_key(0), log.entry_key(u64::MAX));
            batch.put(log.key(KeyKind::Purged), record::encode(&LogIdRecord::from(last), &[])?);
            if is_behind {
                let vote = VoteRecord::from(Vote { leader_id: last.leader_id, committed: false });
                batch.put(log.key(KeyKind::Vote), record::encode(&vote, &[])?);
            }
            Ok(())
        };
        self.write_durably(fill).await.map_err(Error::storage)
    }

    fn cursor(&self, from: u64, before: u64) -> DBRawIterator<'_> {
        let mut options = ReadOptions::default();
        options.set_iterate_range(self.entry_key(from)..self.entry_key(before));
        options.fill_cache(false);
        self.log.db.raw_iterator_opt(options)
    }

    /// At least one entry, and then more while they are within `max_bytes`.
    fn entries(&self, from: u64, before: u64, max_bytes: usize) -> Result<Vec<Entry>> {
        let mut cursor = self.cursor(from, before.max(from));
        let mut entries = Vec::new();
        let mut bytes = 0;
        cursor.seek_to_first();
        while let Some(value) = cursor.value().filter(|_| bytes < max_bytes) {
            bytes += value.len();
            entries.push(decode(value)?);
            cursor.next();
        }
        cursor.status().map_err(|error| self.log.fail(error))?;
        Ok(entries)
    }

    pub fn state(&self) -> Result<LogState<Types>> {
        let mut cursor = self.cursor(0, u64::MAX);
        cursor.seek_to_last();
        cursor.status().map_err(Error::storage)?;
        let last = cursor.value().map(decode).transpose()?;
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
            this.log.db.write(batch).map_err(|error| this.log.fail(error))
        };
        blocking(write).await.map_err(io::Error::other)
    }

    async fn write_durably(
        &self,
        fill: impl FnOnce(&Self, &mut WriteBatch) -> Result<()> + Send + 'static,
    ) -> io::Result<()> {
        self.write(fill).await?;
        let (report, durable) = tokio::sync::oneshot::channel();
        self.when_durable(Box::new(|outcome| drop(report.send(outcome))))?;
        durable.await.map_err(io::Error::other)?
    }

    fn when_durable(&self, report: OnDurable) -> io::Result<()> {
        self.log.waiting.send(report).map_err(|_| io::Error::other("the log has closed"))
    }
}

fn decode(value: &[u8]) -> Result<Entry> {
    encoding::decode_entry(&Bytes::copy_from_slice(value))
}

fn bounds(range: &impl RangeBounds<u64>) -> (u64, u64) {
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
    (from, before)
}

impl RaftLogReader<Types> for GroupLog {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let (from, before) = bounds(&range);
        self.entries(from, before, usize::MAX).map_err(io::Error::other)
    }

    async fn limited_get_log_entries(&mut self, from: u64, before: u64) -> io::Result<Vec<Entry>> {
        self.entries(from, before, PAGE_BYTES).map_err(io::Error::other)
    }

    async fn entries_stream<R>(&mut self, range: R) -> impl Stream<Item = io::Result<Entry>> + Send
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let (from, before) = bounds(&range);
        let log = &*self;
        let pages = stream::try_unfold(from, move |from| async move {
            if from >= before {
                return Ok(None);
            }
            let page = log.entries(from, before, PAGE_BYTES).map_err(io::Error::other)?;
            let next = page.last().map(|last| last.log_id.index + 1);
            io::Result::Ok(next.map(|next| (stream::iter(page.into_iter().map(Ok)), next)))
        });
        pages.try_flatten()
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.read::<VoteRecord>(KeyKind::Vote).map_err(io::Error::other)?.map(Into::into))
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
        self.write_durably(move |log, batch| {
            batch.put(log.key(KeyKind::Vote), record::encode(&vote, &[])?);
            Ok(())
        })
        .await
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
            batch.put(log.key(KeyKind::Purged), record::encode(&LogIdRecord::from(last), &[])?);
            batch.delete_range(log.entry_key(0), log.entry_key(last.index + 1));
            Ok(())
        })
        .await
    }
}
