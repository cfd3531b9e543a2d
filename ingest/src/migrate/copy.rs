//! One run of a migration: plan what is new, copy what is unfinished, and look for changes.

use std::cell::Cell;
use std::sync::Arc;

use bson::{Bson, DateTime, Document, doc};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use mongodb::raw_batch_cursor::RawBatch;
use sonde_cluster::encode_batch;
use sonde_model::{Batch, Expiry, MILLI_NANOS, OnConflict, Projection};

use super::convert::Converter;
use super::fault::{Fault, Result, blocking, retry};
use super::fingerprint::{Records, fingerprint};
use super::ledger::{Ledger, Tally};
use super::partition::{self, PlanOptions, Survey};
use super::range::Range;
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
    /// The source's documents up to the cut-off.
    pub documents: u64,
    /// The readings, or plain documents, that they made.
    pub written: u64,
    pub rejected: u64,
    /// Readings that were left out, since the source is due to delete them.
    pub expired: u64,
    /// Readings that added nothing to the collection's count, since they were the same as another.
    pub repeated: u64,
    /// Slices that the source could not count or read again, or whose count changed again.
    pub unverified: u64,
    /// Readings that were updated at the source, and were not copied again, since the
    /// collection would keep both versions.
    pub outdated: u64,
}

pub struct Migration<'a, T> {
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

impl<T: Target> Migration<'_, T> {
    pub async fn run(&self) -> Result<Outcome> {
        let mut ledger = Ledger::open(self.target, self.identity(), self.restarts).await?;
        if !ledger.entries.is_empty() {
            let done = ledger.entries.iter().filter(|entry| entry.done.is_some()).count();
            self.note(&format!("Resuming: {done} of {} slices are done.", ledger.entries.len()));
        }
        let plan = partition::plan(self.source, self.options, &ledger.cutoffs()).await?;
        plan.notes.iter().for_each(|note| self.note(note));
        ledger.extend(plan.slices).await?;

        let (earlier, unfinished): (Vec<_>, Vec<_>) =
            (0..ledger.entries.len()).partition(|&at| ledger.entries[at].done.is_some());
        let read = Cell::new(0);
        self.copy(&mut ledger, &unfinished, &read).await?;
        // A live source gains keys below the cut-off too. Once more must do: it may never rest.
        let (mut changed, mut unverified) = self.recount(&ledger, &unfinished).await;
        for (at, has_changed) in self.compare(&ledger, &earlier).await {
            match has_changed {
                Ok(false) => {}
                Ok(true) => changed.push(at),
                Err(_) => unverified += 1,
            }
        }
        self.copy(&mut ledger, &changed, &read).await?;
        let (still_changing, uncounted) = self.recount(&ledger, &changed).await;

        let Tally { documents, written, rejected, expired, outdated, .. } = ledger.total();
        let repeated = match self.converter.spec {
            // Once readings expire, the collection's count no longer tells.
            Some(_) if self.source_retention.is_none() || earlier.is_empty() => {
                (ledger.baseline + written).saturating_sub(target::stored(self.target).await?)
            }
            _ => 0,
        };
        let reopened = changed.iter().filter(|at| unfinished.binary_search(at).is_err()).count();
        Ok(Outcome {
            slices: ledger.entries.len() as u64,
            copied: (unfinished.len() + reopened) as u64,
            read: read.get(),
            documents,
            written,
            rejected,
            repeated: repeated.min(written),
            expired,
            unverified: unverified + uncounted + still_changing.len() as u64,
            outdated,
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

    /// Adds to `read` the documents that it reads.
    async fn copy(
        &self,
        ledger: &mut Ledger<'_, T>,
        slices: &[usize],
        read: &Cell<u64>,
    ) -> Result<()> {
        let estimate = |at: usize| ledger.entries[at].slice.estimate as i64;
        (self.observer)(Event::Expect(slices.iter().map(|&at| estimate(at)).sum()));
        let shared = &*ledger;
        let copies = stream::iter(slices).map(|&at| async move {
            let slice = &shared.entries[at].slice;
            let tally = retry(async || {
                let mut tally = Tally::default();
                let copied = self.copy_slice(shared, at, &mut tally).await;
                read.update(|read| read + tally.documents);
                if let Err(Fault::Passing(why)) = &copied {
                    self.note(&format!("Slice {at} failed, and starts again: {why}"));
                    (self.observer)(Event::Expect(tally.documents as i64));
                }
                copied.map(|()| tally)
            });
            let tally = tally.await?;
            shared.save_done(at, tally).await?;
            (self.observer)(Event::Expect(tally.documents as i64 - slice.estimate as i64));
            Ok::<_, Fault>((at, tally))
        });
        let done: Vec<_> = copies.buffer_unordered(self.workers).try_collect().await?;
        for (at, tally) in done {
            ledger.entries[at].done = Some(tally);
        }
        Ok(())
    }

    async fn copy_slice(&self, ledger: &Ledger<'_, T>, at: usize, tally: &mut Tally) -> Result<()> {
        let expiry = self.target.expiry().await?;
        let records = Arc::new(ledger.records(at).await?);
        let mut reader = self.source.read(&ledger.entries[at].slice.range).await?;
        while let Some(reply) = reader.next().await? {
            let stored = match self.converter.spec {
                Some(_) => self.store_readings(reply, expiry, records.clone(), ledger, at).await,
                None => self.store_documents(&reply).await,
            };
            let stored = match stored {
                // An hour has expired meanwhile, and the next try sets its readings aside.
                Err(Fault::Lasting(why)) if self.target.expiry().await? != expiry => {
                    return Err(Fault::Passing(why));
                }
                stored => stored?,
            };
            *tally += stored;
            (self.observer)(Event::Read(stored.documents));
        }
        Ok(())
    }

    /// Whether the source is due to delete every reading that the collection is too late for.
    fn is_overdue_before(&self, expiry: Expiry) -> bool {
        let now = DateTime::now().timestamp_millis();
        self.source_retention.is_some_and(|retention| {
            expiry != Expiry::NONE
                && expiry.raw.start() / MILLI_NANOS <= now.saturating_sub_unsigned(retention)
        })
    }

    /// Readings before the watermark become dead letters, unless the source is due to delete them.
    async fn store_readings(
        &self,
        reply: RawBatch,
        expiry: Expiry,
        records: Arc<Records>,
        ledger: &Ledger<'_, T>,
        slice: usize,
    ) -> Result<Tally> {
        let is_overdue = self.is_overdue_before(expiry);
        let converter = self.converter.with_expiry(if is_overdue { Expiry::NONE } else { expiry });
        let keeps_both =
            converter.spec.as_ref().is_some_and(|it| it.on_conflict == OnConflict::Keep);
        let (batches, letters, added, tally) = blocking(move || {
            let documents = documents(&reply)?;
            let (mut added, mut outdated) = (Vec::new(), 0);
            let (mut batches, letters) = converter.readings(&documents, |document| {
                let Some(id) = keeps_both.then(|| converter.identity(document)).flatten() else {
                    return Vec::new();
                };
                let places = records.outdated(id, &converter.checksums(document), &mut added);
                outdated += places.iter().map(|it| it.len() as u64).sum::<u64>();
                places
            });
            let expired = batches.iter_mut().map(|batch| remove_expired(batch, expiry)).sum();
            batches.retain(|batch| !batch.is_empty());
            let tally = Tally {
                documents: documents.len() as u64,
                written: batches.iter().map(|batch| batch.len() as u64).sum::<u64>() + outdated,
                rejected: letters.len() as u64,
                expired,
                outdated,
                fingerprint: fingerprint(&documents),
            };
            let encoded = batches.iter().map(|batch| Bytes::from(encode_batch(batch)));
            Ok((Vec::from_iter(encoded), letters, added, tally))
        })
        .await?;
        ledger.add_records(slice, &added).await?;
        for batch in batches {
            self.target.write_batch(batch).await?;
        }
        self.keep_letters(letters).await.map(|()| tally)
    }

    async fn store_documents(&self, reply: &RawBatch) -> Result<Tally> {
        let documents = documents(reply)?;
        let bytes: Vec<_> = documents.iter().map(|document| document.as_bytes()).collect();
        let refused = target::write_all(self.target, self.target.name().as_str(), &bytes).await?;
        let letter = |(at, why): &(usize, String)| {
            documents.get(*at).map(|it| self.converter.letter(it, 0, it.as_bytes(), why))
        };
        let letters: Vec<_> = refused.iter().filter_map(letter).collect();
        let fingerprint = fingerprint(&documents);
        let (documents, rejected) = (documents.len() as u64, letters.len() as u64);
        self.keep_letters(letters).await?;
        let written = documents.saturating_sub(rejected);
        Ok(Tally { documents, written, rejected, fingerprint, ..Tally::default() })
    }

    async fn keep_letters(&self, letters: Vec<Document>) -> Result<()> {
        let pieces = Vec::from_iter(letters.into_iter().flat_map(into_pieces));
        target::keep(self.target, self.target.name().rejected().as_str(), &pieces).await
    }

    /// Reads slices that are done, and tells whether each has changed since it was copied.
    async fn compare(
        &self,
        ledger: &Ledger<'_, T>,
        slices: &[usize],
    ) -> Vec<(usize, Result<bool>)> {
        let copied = |at: usize| ledger.entries[at].done.unwrap_or_default();
        (self.observer)(Event::Expect(slices.iter().map(|&at| copied(at).documents as i64).sum()));
        let changes = stream::iter(slices).map(|&at| async move {
            let now = retry(async || self.fingerprint(&ledger.entries[at].slice.range).await).await;
            (self.observer)(Event::Read(copied(at).documents));
            (at, now.map(|now| now != copied(at).fingerprint))
        });
        changes.buffered(self.workers).collect().await
    }

    async fn fingerprint(&self, range: &Range) -> Result<u64> {
        let (mut reader, mut sum) = (self.source.read(range).await?, 0_u64);
        while let Some(reply) = reader.next().await? {
            sum = sum.wrapping_add(blocking(move || Ok(fingerprint(&documents(&reply)?))).await?);
        }
        Ok(sum)
    }

    /// The slices that now hold another number of documents, and how many could not be counted.
    async fn recount(&self, ledger: &Ledger<'_, T>, slices: &[usize]) -> (Vec<usize>, u64) {
        let counts = stream::iter(slices).map(|&at| async move {
            (at, self.source.count(&ledger.entries[at].slice.range).await)
        });
        let (mut changed, mut uncounted) = (Vec::new(), 0);
        for (at, count) in counts.buffered(self.workers).collect::<Vec<_>>().await {
            match count {
                Ok(count) if ledger.entries[at].done.is_some_and(|it| it.documents == count) => {}
                Ok(_) => changed.push(at),
                Err(_) => uncounted += 1,
            }
        }
        (changed, uncounted)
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
