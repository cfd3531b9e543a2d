//! Reads a range for its migration: all that it holds at one instant, then every write since.

use std::fs::File;
use std::mem::take;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sonde_engine::encode_batch;
use sonde_model::{
    Batch, BatchBuilder, CollectionId, DeviceSet, Hour, KeyRange, Projection, ShardKey, TimeRange,
    Width,
};

use crate::error::{Error, Result};
use crate::record;
use crate::shard::{Command, Corrections, Shard, ShardSnapshot, Step};

/// Small enough that the recipient's other writes never wait long behind one.
const PAGE_BYTES: usize = 2 << 20;
const PAGE_ROWS: usize = 1 << 16;
/// Stands for the length of a file that could not be written to.
const BROKEN: u64 = u64::MAX;

/// One entry's worth for the recipient.
pub(crate) struct Page {
    pub step: Step,
    pub payload: Vec<u8>,
}

/// Takes a page, or fails to end the reading.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Page) -> Result<()>;

/// The entries that have changed a collection since its snapshot. They wait in a temporary file, so
/// a long copy under heavy writes takes no memory.
pub(crate) struct WriteCapture {
    pub collection: CollectionId,
    range: KeyRange,
    file: File,
    written: AtomicU64,
    read: AtomicU64,
}

impl WriteCapture {
    pub fn new(collection: CollectionId, range: KeyRange, scratch: &Path) -> Result<Arc<Self>> {
        let file = tempfile::tempfile_in(scratch).map_err(Error::storage)?;
        Ok(Arc::new(Self { collection, range, file, written: 0.into(), read: 0.into() }))
    }

    /// A failure fails the migration's attempt, and not the write.
    pub(in crate::shard) fn record(&self, entry: &[u8]) {
        let at = self.written.load(Ordering::Acquire);
        let length = entry.len() as u64;
        if at != BROKEN {
            let written = (self.file.write_all_at(&length.to_le_bytes(), at))
                .and_then(|()| self.file.write_all_at(entry, at + 8));
            self.written.store(written.map_or(BROKEN, |()| at + 8 + length), Ordering::Release);
        }
    }

    /// Gives all that the range holds. Later writes are captured for as long as this lives.
    pub fn read_range(self: &Arc<Self>, shard: &Shard, sink: Sink<'_>) -> Result<()> {
        let mut attached = shard.capture.lock();
        *attached = Arc::downgrade(self);
        let snapshot = self.snapshot(shard)?;
        drop(attached);
        let mut pages = Pager { is_snapshot: true, ..Pager::new(sink) };
        if shard.shard_key(self.collection).is_none() {
            return pages.replace_documents(&snapshot, self.range.clone());
        }
        let (expiry, devices) = (snapshot.expiry(), DeviceSet::all());
        let first = expiry.summaries.min(expiry.raw).start().max(TimeRange::ALL.first);
        let kept = TimeRange { first, ..TimeRange::ALL };
        for period in snapshot.periods(self.collection, kept)? {
            for blocks in
                snapshot.scan(self.collection, period, &devices, kept, &Projection::All)?
            {
                let blocks = blocks?;
                // An expired hour goes as summaries, whether or not its readings are gone yet. A wider
                // period goes as readings, which the recipient's compaction expires.
                if blocks.are_expired()
                    || (period.width() == Width::Hour && period.first() < expiry.raw)
                {
                    blocks.summary_segment()?.encode(&mut pages.summaries);
                    pages.flush_if_full()?;
                } else {
                    pages.add_readings(&blocks.extract_where(|_, time| kept.contains(time))?)?;
                }
            }
        }

        pages.flush()
    }

    /// Gives the range's part of the writes since the last call, in their order.
    pub fn read_writes(&self, shard: &Shard, sink: Sink<'_>) -> Result<()> {
        let end = self.written.load(Ordering::Acquire);
        if end == BROKEN {
            return Err(Error::storage("the writes to a moving chunk do not fit on the disk"));
        }
        let key = shard.shard_key(self.collection);
        let mut pages = Pager::new(sink);
        let mut at = self.read.swap(end, Ordering::AcqRel);
        while at < end {
            let entry = self.entry_at(at).map_err(Error::storage)?;
            at += 8 + entry.len() as u64;
            match (record::decode(&entry)?, key) {
                ((Command::CorrectReadings { .. }, payload), Some(key)) => {
                    let corrections = Corrections::decode(payload)?;
                    let rows = self.rows_within(key, &corrections.expected);
                    if !rows.is_empty() {
                        pages.send(Step::Correct, corrections.take(&rows).encode()?)?;
                    }
                }
                ((Command::DeleteBuckets { mut buckets, .. }, _), Some(key)) => {
                    buckets.retain(|it| self.range.contains(&key.point(&it.of.device, it.of.hour)));
                    if !buckets.is_empty() {
                        pages.send(Step::DeleteBuckets { buckets }, Vec::new())?;
                    }
                }
                ((_, payload), Some(key)) => {
                    let batch = sonde_engine::decode_batch(payload)?;
                    pages.add_readings(
                        &batch.take(&self.rows_within(key, &batch), &Projection::All),
                    )?;
                }
                // Its documents may be newer than the entry, but the later entries all follow.
                ((Command::Publish { ids, .. }, _), None) => {
                    pages.replace_documents(&self.snapshot(shard)?, ids)?;
                }
                ((Command::SwapDocuments { written, .. }, payload), None) => {
                    pages.documents.extend(payload.iter().take(written as usize));
                }
                ((_, payload), None) => pages.documents.extend(payload),
            }
            pages.flush_if_full()?;
        }
        pages.flush()
    }

    fn snapshot<'a>(&self, shard: &'a Shard) -> Result<ShardSnapshot<'a>> {
        shard.snapshot(self.collection, std::slice::from_ref(&self.range))
    }

    fn entry_at(&self, at: u64) -> std::io::Result<Vec<u8>> {
        let mut length = [0; 8];
        self.file.read_exact_at(&mut length, at)?;
        let mut entry = vec![0; u64::from_le_bytes(length) as usize];
        self.file.read_exact_at(&mut entry, at + 8).map(|()| entry)
    }

    fn rows_within(&self, key: ShardKey, batch: &Batch) -> Vec<u32> {
        let is_within = |&row: &u32| {
            let (device, time) = batch.identity(row as usize);
            self.range.contains(&key.point(device, Hour::of(time)))
        };
        (0..batch.len() as u32).filter(is_within).collect()
    }
}

/// Joins small pieces into pages.
struct Pager<'a> {
    summaries: Vec<u8>,
    readings: BatchBuilder,
    documents: Vec<u8>,
    /// The `_id`s that the recipient must delete before it stores `documents`.
    cleared: Option<KeyRange>,
    is_snapshot: bool,
    sink: Sink<'a>,
}

impl<'a> Pager<'a> {
    fn new(sink: Sink<'a>) -> Self {
        let (summaries, readings, documents, cleared) = Default::default();
        Self { summaries, readings, documents, cleared, is_snapshot: false, sink }
    }

    fn add_readings(&mut self, batch: &Batch) -> Result<()> {
        // Only readings that share a device and time make a segment larger than an entry may be.
        if batch.heap_bytes() > 8 * PAGE_BYTES && batch.len() > PAGE_ROWS {
            let rows = Vec::from_iter(0..batch.len() as u32);
            let mut parts = rows.chunks(PAGE_ROWS).map(|it| batch.take(it, &Projection::All));
            return parts.try_for_each(|part| self.add_readings(&part));
        }
        self.readings.append(batch);
        self.flush_if_full()
    }

    fn replace_documents(&mut self, snapshot: &ShardSnapshot<'_>, ids: KeyRange) -> Result<()> {
        self.flush()?;
        self.cleared = Some(ids.clone());
        for document in snapshot.documents(&ids) {
            self.documents.extend(document?);
            self.flush_if_full()?;
        }
        self.flush()
    }

    /// Sends a page of its own, after all that was added.
    fn send(&mut self, step: Step, payload: Vec<u8>) -> Result<()> {
        self.flush()?;
        (self.sink)(Page { step, payload })
    }

    fn flush_if_full(&mut self) -> Result<()> {
        let bytes =
            self.summaries.len() + self.readings.batch().heap_bytes() + self.documents.len();
        if bytes >= PAGE_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if !self.summaries.is_empty() {
            (self.sink)(Page { step: Step::CopySummaries, payload: take(&mut self.summaries) })?;
        }
        let batch = take(&mut self.readings).into_batch();
        let payload =
            if batch.is_empty() { take(&mut self.documents) } else { encode_batch(&batch) };
        if payload.is_empty() && self.cleared.is_none() {
            return Ok(());
        }
        let step = Step::Copy { cleared: self.cleared.take(), is_snapshot: self.is_snapshot };
        (self.sink)(Page { step, payload })
    }
}
