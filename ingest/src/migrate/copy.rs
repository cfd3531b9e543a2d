//! One run of a migration: plan what is new, copy what is unfinished, and look for changes.

use std::cell::Cell;
use std::sync::Arc;

use bson::{Bson, Document, doc};
use futures::{StreamExt, TryStreamExt, stream};
use mongodb::raw_batch_cursor::RawBatch;
use sonde_cluster::{clock, encode_batch};
use sonde_model::{Batch, Expiry, MILLI_NANOS, Projection};

use super::checkpoint::{Checkpoint, Counts, Entry};
use super::convert::{Converted, Converter};
use super::error::{Error, Result, blocking, retry};
use super::fingerprint::{Digests, fingerprint};
use super::partition::{self, KeyIndex, PlanOptions};
use super::source::{Source, documents};
use super::target::{self, Target};
use crate::letters::into_pieces;

pub enum Event<'a> {
    Note(&'a str),
    /// So many more documents are to be read than was known, or fewer.
    Expect(i64),
    Read(u64),
}

/// All but `copied` and `read` cover earlier runs too.
#[derive(Debug, Default)]
pub struct Outcome {
    pub slices: u64,
    /// The slices that this run copied, and the documents it read for that, retries included.
    pub copied: u64,
    pub read: u64,
    pub counts: Counts,
    /// Readings that added nothing to the collection's count, since they were the same as another.
    pub repeated: u64,
    /// Slices that the source could not count or read again, or whose count changed again.
    pub unverified: u64,
}

pub struct MongoCopy<'a, T> {
    pub source: &'a Source,
    pub target: &'a T,
    pub converter: Arc<Converter>,
    pub options: PlanOptions,
    pub workers: usize,
    /// How many milliseconds the source keeps a reading, if that was carried over.
    pub source_retention: Option<u64>,
    /// Whether to copy again the slices that are done.
    pub restarts: bool,
    pub observer: &'a dyn Fn(Event<'_>),
}

impl<T: Target> MongoCopy<'_, T> {
    pub async fn run(&self) -> Result<Outcome> {
        let mut checkpoint = Checkpoint::open(self.target, self.identity(), self.restarts).await?;
        let is_done = |entry: &&Entry| entry.done.get().is_some();
        if !checkpoint.entries.is_empty() {
            let done = checkpoint.entries.iter().filter(is_done).count();
            self.note(&format!(
                "Resuming: {done} of {} slices are done.",
                checkpoint.entries.len()
            ));
        }
        let plan = partition::plan(self.source, self.options, &checkpoint.cutoffs()).await?;
        plan.notes.iter().for_each(|note| self.note(note));
        checkpoint.extend(plan.slices).await?;

        let (earlier, unfinished): (Vec<_>, Vec<_>) = checkpoint.entries.iter().partition(is_done);
        let mut read = self.copy(&checkpoint, &unfinished).await?;
        // A live source gains keys below the cut-off too. One more copy must do: it may never rest.
        let (grown, uncounted) = self.find_changed(&unfinished, Self::has_other_count).await;
        let documents = earlier.iter().filter_map(|it| it.done.get()).map(|it| it.documents as i64);
        (self.observer)(Event::Expect(documents.sum()));
        let (reopened, unread) = self.find_changed(&earlier, Self::has_other_fingerprint).await;
        let changed = [&grown[..], &reopened].concat();
        read += self.copy(&checkpoint, &changed).await?;
        let (changing, unchecked) = self.find_changed(&changed, Self::has_other_count).await;

        let mut counts = Counts::default();
        checkpoint.entries.iter().filter_map(|entry| entry.done.get()).for_each(|it| counts += it);
        let repeated = match self.converter.spec {
            // Once readings expire, the collection's count no longer tells.
            Some(_) if self.source_retention.is_none() || earlier.is_empty() => {
                let expected = checkpoint.baseline + counts.written;
                expected.saturating_sub(target::count(self.target).await?)
            }
            _ => 0,
        };
        Ok(Outcome {
            slices: checkpoint.entries.len() as u64,
            copied: (unfinished.len() + reopened.len()) as u64,
            read,
            counts,
            repeated: repeated.min(counts.written),
            unverified: uncounted + unread + unchecked + changing.len() as u64,
        })
    }

    fn note(&self, note: &str) {
        (self.observer)(Event::Note(note));
    }

    fn identity(&self) -> String {
        let identity = doc! {
            "from": &self.source.name,
            "uuid": self.source.uuid.clone(),
            "into": i64::from(self.target.id()),
            "filter": &self.source.filter,
            "idType": self.options.id_type.map(|it| it.name()),
            "unwind": self.converter.reshape.unwind.clone(),
            "keepId": self.converter.reshape.keeps_id,
        };
        Bson::from(identity).into_relaxed_extjson().to_string()
    }

    /// Copies slices in parallel. Returns how many documents it read, retries included.
    async fn copy(&self, checkpoint: &Checkpoint<'_, T>, entries: &[&Entry]) -> Result<u64> {
        (self.observer)(Event::Expect(entries.iter().map(|it| it.slice.estimate as i64).sum()));
        let read = &Cell::new(0);
        let copy = async |entry: &Entry| {
            let counts = retry(async || {
                let mut counts = Counts::default();
                let copied = self.copy_slice(checkpoint, entry, &mut counts).await;
                read.update(|read| read + counts.documents);
                if let Err(Error::Transient(why)) = &copied {
                    self.note(&format!("Slice {} failed, and starts again: {why}", entry.number));
                    (self.observer)(Event::Expect(counts.documents as i64));
                }
                copied.map(|()| counts)
            });
            let counts = counts.await?;
            (self.observer)(Event::Expect(counts.documents as i64 - entry.slice.estimate as i64));
            checkpoint.mark_done(entry, counts).await
        };
        let copies = stream::iter(entries).map(|entry| copy(entry));
        copies.buffer_unordered(self.workers).try_collect::<()>().await?;
        Ok(read.get())
    }

    async fn copy_slice(
        &self,
        checkpoint: &Checkpoint<'_, T>,
        entry: &Entry,
        counts: &mut Counts,
    ) -> Result<()> {
        let expiry = self.target.expiry().await?;
        let digests = Arc::new(checkpoint.digests(entry).await?);
        let store_readings = async |reply| {
            let (converted, counts) = self.convert(reply, expiry, digests.clone()).await?;
            for batch in converted.batches {
                let encoded = blocking(move || Ok(encode_batch(&batch))).await?;
                self.target.write_batch(encoded.into()).await?;
            }
            checkpoint.add_digests(entry, &converted.digests).await?;
            self.store_letters(converted.letters).await.map(|()| counts)
        };
        let mut reader = self.source.read(&entry.slice.range).await?;
        while let Some(reply) = reader.next().await? {
            let stored = match self.converter.spec {
                Some(_) => store_readings(reply).await,
                None => self.store_documents(&reply).await,
            };
            let stored = match stored {
                // An hour has expired meanwhile, and the next try sets its readings aside.
                Err(Error::Permanent(why)) if self.target.expiry().await? != expiry => {
                    return Err(Error::Transient(why));
                }
                stored => stored?,
            };
            *counts += stored;
            (self.observer)(Event::Read(stored.documents));
        }
        Ok(())
    }

    /// Whether the source is due to delete every reading that the collection is too late for.
    fn is_overdue_before(&self, expiry: Expiry) -> bool {
        let now = clock::now().timestamp_millis();
        self.source_retention.is_some_and(|retention| {
            expiry != Expiry::NONE
                && expiry.raw.start() / MILLI_NANOS <= now.saturating_sub_unsigned(retention)
        })
    }

    /// Readings before the watermark become dead letters, unless the source is due to delete them.
    async fn convert(
        &self,
        reply: RawBatch,
        expiry: Expiry,
        copied: Arc<Digests>,
    ) -> Result<(Converted, Counts)> {
        let is_overdue = self.is_overdue_before(expiry);
        let converter = self.converter.with_expiry(if is_overdue { Expiry::NONE } else { expiry });
        blocking(move || {
            let documents = documents(&reply)?;
            let mut converted = converter.convert(&documents, &copied);
            let Converted { batches, letters, outdated, .. } = &mut converted;
            let expired = batches.iter_mut().map(|batch| remove_expired(batch, expiry)).sum();
            batches.retain(|batch| !batch.is_empty());
            let counts = Counts {
                documents: documents.len() as u64,
                written: batches.iter().map(|batch| batch.len() as u64).sum::<u64>() + *outdated,
                rejected: letters.len() as u64 - *outdated,
                expired,
                outdated: *outdated,
                fingerprint: fingerprint(&documents),
            };
            Ok((converted, counts))
        })
        .await
    }

    async fn store_documents(&self, reply: &RawBatch) -> Result<Counts> {
        let documents = documents(reply)?;
        let bytes: Vec<_> = documents.iter().map(|document| document.as_bytes()).collect();
        let refused = target::write_all(self.target, self.target.name().as_str(), &bytes).await?;
        let letter = |(at, why): &(usize, String)| {
            documents.get(*at).map(|it| self.converter.letter(it, 0, it.as_bytes(), why))
        };
        let letters: Vec<_> = refused.iter().filter_map(letter).collect();
        let fingerprint = fingerprint(&documents);
        let (documents, rejected) = (documents.len() as u64, letters.len() as u64);
        self.store_letters(letters).await?;
        let written = documents.saturating_sub(rejected);
        Ok(Counts { documents, written, rejected, fingerprint, ..Counts::default() })
    }

    async fn store_letters(&self, letters: Vec<Document>) -> Result<()> {
        let pieces = Vec::from_iter(letters.into_iter().flat_map(into_pieces));
        target::store(self.target, self.target.name().rejected().as_str(), &pieces).await
    }

    /// The slices that have changed since they were copied, and how many could not be checked.
    async fn find_changed<'e>(
        &self,
        entries: &[&'e Entry],
        has_changed: impl AsyncFn(&Self, &Entry) -> Result<bool>,
    ) -> (Vec<&'e Entry>, u64) {
        let checks = stream::iter(entries).map(|entry| has_changed(self, entry));
        let outcomes: Vec<_> = checks.buffered(self.workers).collect().await;
        let changed = entries.iter().zip(&outcomes).filter(|(_, it)| matches!(it, Ok(true)));
        let failed = outcomes.iter().filter(|outcome| outcome.is_err()).count();
        (changed.map(|(entry, _)| *entry).collect(), failed as u64)
    }

    async fn has_other_count(&self, entry: &Entry) -> Result<bool> {
        let count = self.source.count(&entry.slice.range).await?;
        Ok(entry.done.get().is_none_or(|copied| copied.documents != count))
    }

    async fn has_other_fingerprint(&self, entry: &Entry) -> Result<bool> {
        let copied = entry.done.get().unwrap_or_default();
        let now = retry(async || {
            let mut reader = self.source.read(&entry.slice.range).await?;
            let mut sum = 0_i64;
            while let Some(reply) = reader.next().await? {
                sum =
                    sum.wrapping_add(blocking(move || Ok(fingerprint(&documents(&reply)?))).await?);
            }
            Ok(sum)
        });
        let now = now.await;
        (self.observer)(Event::Read(copied.documents));
        Ok(now? != copied.fingerprint)
    }
}

/// Returns how many readings it removed.
fn remove_expired(batch: &mut Batch, expiry: Expiry) -> u64 {
    let expired = batch.time.iter().filter(|&&time| expiry.refuses(time)).count();
    if expired > 0 {
        let kept = (0..batch.len() as u32).filter(|&row| !expiry.refuses(batch.time[row as usize]));
        *batch = batch.take(&Vec::from_iter(kept), &Projection::All);
    }
    expired as u64
}
