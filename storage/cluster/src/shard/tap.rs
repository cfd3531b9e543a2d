//! Reads a range for its migration: all that it holds at one instant, then every write since.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sonde_engine::encode_batch;
use sonde_model::{
    Batch, BatchBuilder, CollectionId, DeviceSet, Hour, KeyRange, Projection, ShardKey, TimeRange,
};

use super::{Command, Corrections, Shard, ShardSnapshot, Step};
use crate::error::{Error, Result};
use crate::record;

/// Small enough that the recipient's other writes never wait long behind one.
const PAGE_BYTES: usize = 2 << 20;
const PAGE_ROWS: usize = 1 << 16;
const BROKEN: u64 = u64::MAX;

/// One entry's worth for the recipient.
pub(crate) struct Page {
    pub step: Step,
    pub payload: Vec<u8>,
}

/// Takes a page, or fails to end the reading.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Page) -> Result<()>;

/// The entries that a collection has accepted, in a temporary file, so that a long copy under heavy
/// writes takes no memory.
pub(crate) struct Tap {
    pub(super) collection: CollectionId,
    range: KeyRange,
    file: File,
    written: AtomicU64,
    read: AtomicU64,
}

impl Tap {
    pub fn new(collection: CollectionId, range: KeyRange, scratch: &Path) -> Result<Arc<Self>> {
        let file = tempfile::tempfile_in(scratch).map_err(Error::storage)?;
        Ok(Arc::new(Self { collection, range, file, written: 0.into(), read: 0.into() }))
    }

    /// A failure spoils the migration's attempt, and not the write.
    pub(super) fn record(&self, entry: &[u8]) {
        let (at, length) = (self.written.load(Ordering::Acquire), entry.len() as u64);
        if at != BROKEN {
            let written = (self.file.write_all_at(&length.to_le_bytes(), at))
                .and_then(|()| self.file.write_all_at(entry, at + 8));
            self.written.store(written.map_or(BROKEN, |()| at + 8 + length), Ordering::Release);
        }
    }

    fn rows_within(&self, key: ShardKey, batch: &Batch) -> Vec<u32> {
        let is_within = |&row: &u32| {
            let (device, time) = batch.identity(row as usize);
            self.range.contains(&key.point(device, Hour::of(time)))
        };
        (0..batch.len() as u32).filter(is_within).collect()
    }

    /// The entries that have come since the last call.
    fn take(&self) -> Result<impl Iterator<Item = Result<Vec<u8>>>> {
        let end = self.written.load(Ordering::Acquire);
        if end == BROKEN {
            return Err(Error::storage("the writes to a moving chunk do not fit on the disk"));
        }
        let mut at = self.read.swap(end, Ordering::AcqRel);
        let next = move |at: &mut u64| {
            let mut length = [0; 8];
            self.file.read_exact_at(&mut length, *at)?;
            let mut entry = vec![0; u64::from_le_bytes(length) as usize];
            self.file.read_exact_at(&mut entry, *at + 8)?;
            *at += 8 + entry.len() as u64;
            std::io::Result::Ok(entry)
        };
        Ok(std::iter::from_fn(move || (at < end).then(|| next(&mut at).map_err(Error::storage))))
    }
}

/// Joins small batches into pages.
struct Pages<'a> {
    pending: BatchBuilder,
    sink: Sink<'a>,
}

impl Pages<'_> {
    fn add(&mut self, batch: &Batch) -> Result<()> {
        // Only readings that share a device and time make a segment larger than an entry may be.
        if batch.heap_bytes() > 8 * PAGE_BYTES && batch.len() > PAGE_ROWS {
            let rows = Vec::from_iter(0..batch.len() as u32);
            return rows
                .chunks(PAGE_ROWS)
                .try_for_each(|it| self.add(&batch.take(it, &Projection::All)));
        }
        self.pending.append(batch);
        if self.pending.batch().heap_bytes() >= PAGE_BYTES { self.finish() } else { Ok(()) }
    }

    fn finish(&mut self) -> Result<()> {
        match std::mem::take(&mut self.pending).into_batch() {
            batch if batch.is_empty() => Ok(()),
            batch => (self.sink)(Page {
                step: Step::Copy { cleared: None },
                payload: encode_batch(&batch),
            }),
        }
    }
}

impl Shard {
    /// Gives all that the tap's range holds. Later writes go to the tap for as long as it lives.
    pub fn read_range(&self, tap: &Arc<Tap>, sink: Sink<'_>) -> Result<()> {
        let (collection, snapshot) = (tap.collection, {
            let mut attached = self.tap.lock();
            *attached = Arc::downgrade(tap);
            self.snapshot(tap.collection, std::slice::from_ref(&tap.range))?
        });
        if self.shard_key(collection).is_none() {
            return read_documents(&snapshot, tap.range.clone(), sink);
        }
        read_remnants(&snapshot, collection, sink)?;
        let (mut pages, devices) =
            (Pages { pending: BatchBuilder::default(), sink }, DeviceSet::all());
        let hours = snapshot.hours(collection, TimeRange::ALL)?;
        for hour in hours.into_iter().filter(|&hour| hour >= snapshot.expiry().raw) {
            for blocks in
                snapshot.scan(collection, hour, &devices, TimeRange::ALL, &Projection::All)?
            {
                pages.add(&blocks?.extract()?)?;
            }
        }
        pages.finish()
    }

    /// Gives the range's part of the writes since the last call, in their order.
    pub fn read_writes(&self, tap: &Tap, sink: Sink<'_>) -> Result<()> {
        let key = self.shard_key(tap.collection);
        let mut pages = Pages { pending: BatchBuilder::default(), sink };
        let mut documents = Vec::new();
        for entry in tap.take()? {
            let entry = entry?;
            match (record::decode(&entry)?, key) {
                ((Command::CorrectReadings { .. }, payload), Some(key)) => {
                    let corrections = Corrections::decode(payload)?;
                    let rows = tap.rows_within(key, &corrections.expected);
                    if !rows.is_empty() {
                        pages.finish()?;
                        let payload = corrections.take(&rows).encode()?;
                        (pages.sink)(Page { step: Step::Correct, payload })?;
                    }
                }
                ((Command::DeleteBuckets { mut buckets, .. }, _), Some(key)) => {
                    buckets.retain(|it| tap.range.contains(&key.point(&it.of.device, it.of.hour)));
                    if !buckets.is_empty() {
                        pages.finish()?;
                        let step = Step::DeleteBuckets { buckets };
                        (pages.sink)(Page { step, payload: Vec::new() })?;
                    }
                }
                ((_, payload), Some(key)) => {
                    let batch = sonde_engine::decode_batch(payload)?;
                    pages.add(&batch.take(&tap.rows_within(key, &batch), &Projection::All))?;
                }
                // Its documents may be newer than the entry, but the later entries all follow.
                ((Command::Publish { ids, .. }, _), None) => {
                    send_documents(&mut documents, &mut None, pages.sink)?;
                    let snapshot =
                        self.snapshot(tap.collection, std::slice::from_ref(&tap.range))?;
                    read_documents(&snapshot, ids, pages.sink)?;
                }
                ((Command::SwapDocuments { written, .. }, payload), None) => {
                    documents.extend(payload.iter().take(written as usize));
                }
                ((_, payload), None) => documents.extend(payload),
            }
            if documents.len() >= PAGE_BYTES {
                send_documents(&mut documents, &mut None, pages.sink)?;
            }
        }
        send_documents(&mut documents, &mut None, pages.sink)?;
        pages.finish()
    }
}

/// Gives the summaries of the hours whose readings have expired, whether or not those are gone yet.
fn read_remnants(
    snapshot: &ShardSnapshot<'_>,
    collection: CollectionId,
    sink: Sink<'_>,
) -> Result<()> {
    let (expiry, devices, mut pending) = (snapshot.expiry(), DeviceSet::all(), Vec::new());
    let mut send = |payload| sink(Page { step: Step::CopyRemnants, payload });
    let hours = snapshot.hours(collection, TimeRange::ALL)?;
    for hour in hours.into_iter().filter(|hour| (expiry.summaries..expiry.raw).contains(hour)) {
        for blocks in snapshot.scan(collection, hour, &devices, TimeRange::ALL, &Projection::All)? {
            blocks?.remnant()?.encode(&mut pending);
            if pending.len() >= PAGE_BYTES {
                send(std::mem::take(&mut pending))?;
            }
        }
    }
    if pending.is_empty() { Ok(()) } else { send(pending) }
}

fn read_documents(snapshot: &ShardSnapshot<'_>, ids: KeyRange, sink: Sink<'_>) -> Result<()> {
    let (mut documents, mut cleared) = (Vec::new(), Some(ids.clone()));
    for document in snapshot.documents(&ids) {
        documents.extend(document?);
        if documents.len() >= PAGE_BYTES {
            send_documents(&mut documents, &mut cleared, sink)?;
        }
    }
    send_documents(&mut documents, &mut cleared, sink)
}

fn send_documents(
    documents: &mut Vec<u8>,
    cleared: &mut Option<KeyRange>,
    sink: Sink<'_>,
) -> Result<()> {
    match (std::mem::take(documents), cleared.take()) {
        (payload, None) if payload.is_empty() => Ok(()),
        (payload, cleared) => sink(Page { step: Step::Copy { cleared }, payload }),
    }
}
