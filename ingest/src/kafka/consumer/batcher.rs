//! Decodes records into the rows and dead letters of the next write, and says when that is due.

use std::sync::Arc;
use std::time::Duration;

use bson::{DateTime, Document, doc};
use sonde_cluster::Collection;
use sonde_cluster::clock::Instant;
use sonde_model::Origin;

use super::letter_quota::LetterQuota;
use super::member::Member;
use super::partition::Partition;
use super::schemas::SchemaFetcher;
use super::stall::Cause;
use super::writer::{Interrupt, Write};
use crate::decode::{Decoder, Decoding, Envelope};
use crate::kafka::client::Record;
use crate::kafka::progress::Counters;
use crate::letters;

/// Enough to spread the cost of a durable write.
const WRITE_READINGS: usize = 60_000;
/// How long a record waits for others to join it.
const LINGER: Duration = Duration::from_millis(50);
/// A collection's first write decides how it is split over the shards, so it should be a fair
/// sample of the devices. It is larger and lingers longer, most of all for a partition that has
/// sent nothing.
const SAMPLE_READINGS: usize = 4 * WRITE_READINGS;
const SAMPLE_LINGER: Duration = Duration::from_secs(1);
const SAMPLE_MAX_LINGER: Duration = Duration::from_secs(5);
/// A document in memory takes about this many times the room of its text, and this much more.
const DOCUMENT_GROWTH: usize = 8;
const DOCUMENT_OVERHEAD: usize = 1024;
/// A longer message may hold more values than the source has memory for, so it reserves that.
const LARGE_MESSAGE_BYTES: usize = 32 << 10;

pub struct Batcher<'a> {
    member: &'a Member,
    collection: Arc<Collection>,
    decoding: Decoding,
    schemas: Option<SchemaFetcher>,
    pub quota: LetterQuota,
    /// Holds the rows of the next write.
    decoder: Decoder,
    dead_letters: Vec<Document>,
    /// The size of the messages, and an estimate of the memory that their rows take.
    received_bytes: usize,
    memory_bytes: usize,
    max_memory_bytes: usize,
    first_record_at: Option<Instant>,
    is_sampling: bool,
}

impl<'a> Batcher<'a> {
    pub fn new(
        member: &'a Member,
        schemas: Option<SchemaFetcher>,
        max_memory_bytes: usize,
    ) -> Result<Self, Interrupt> {
        let catalog = member.router.catalog();
        let name = &member.source.collection;
        let collection =
            catalog.collection(name).ok_or_else(|| format!("{name} does not exist"))?;
        let decoding = member.settings.decoding().map_err(Interrupt::other)?;
        let is_unsplit = collection.spec.is_some() && collection.chunks.is_none();
        Ok(Self {
            member,
            collection: collection.clone(),
            decoder: Decoder::with(collection.spec.as_ref(), decoding.clone()),
            decoding,
            schemas,
            quota: LetterQuota::new(member.router.clone(), name.clone()),
            dead_letters: Vec::new(),
            received_bytes: 0,
            memory_bytes: 0,
            max_memory_bytes,
            first_record_at: None,
            is_sampling: is_unsplit && catalog.shards.len() > 1,
        })
    }

    /// Decodes a record, counts it and advances its partition. Returns false if the record's schema
    /// has yet to come: offer it again, before any other.
    #[inline]
    pub fn add(&mut self, record: &Record<'_>, partition: &mut Partition<'_>) -> bool {
        if let Some(schemas) = &mut self.schemas
            && !schemas.supply(&mut self.decoder, record, &self.member.health)
        {
            return false;
        }
        if self.first_record_at.is_none() {
            self.first_record_at = Some(Instant::now());
            // If expiry passes a reading after this, its write fails and the record comes again.
            if let Some(current) = self.member.router.catalog().collection(&self.collection.name) {
                self.decoder.set_retention(current.retention());
            }
        }
        partition.reach(record.offset);
        let first_row = self.decoder.rows();
        let counters = self.decode(record, partition);
        self.received_bytes += record.value.len();
        self.memory_bytes += record.value.len();
        if counters.rejected > 0 || self.collection.spec.is_none() {
            // Documents get their origin as `_id`, so that a replay gives them the same.
            let documents = self.decoder.documents();
            documents.add_ids(first_row, |item| origin(partition, record, item));
            self.memory_bytes += documents.len().saturating_sub(first_row) * DOCUMENT_OVERHEAD;
            self.memory_bytes += DOCUMENT_GROWTH * record.value.len();
        }
        if counters.rejected > 0
            && let Err(cause) = self.add_letters(record, partition)
        {
            // The record's good readings are written all the same, and count when it comes again.
            partition.stall_at(record.offset, cause);
        } else {
            partition.progress.count(record.offset, record.millis, counters);
            partition.advance(record.offset + 1);
        }
        true
    }

    #[inline]
    fn decode(&mut self, record: &Record<'_>, partition: &Partition<'_>) -> Counters {
        let first_row = self.decoder.rows();
        let before = self.decoder.counts();
        let place = Origin::new(&partition.key.topic, partition.key.partition, record.offset);
        let envelope = Envelope { place: Some(place), ..record.envelope() };
        let mut decode = || self.decoder.message(record.value, &envelope);
        match record.value.len() > LARGE_MESSAGE_BYTES {
            true => self.member.router.host().memory.decoding.empty().charging(decode),
            false => decode(),
        }
        let after = self.decoder.counts();
        let stored = (self.decoder.rows() - first_row) as u64;
        let rejected = self.decoder.rejections().len() as u64;
        Counters {
            stored,
            rejected,
            skipped: u64::from(stored + rejected == 0),
            device_from_key: after.device_from_key - before.device_from_key,
            time_from_record: after.time_from_record - before.time_from_record,
            ..Counters::default()
        }
    }

    /// Makes dead letters of what was rejected in the record: all, or none if they have no room.
    fn add_letters(&mut self, record: &Record<'_>, partition: &Partition<'_>) -> Result<(), Cause> {
        let rejections = std::mem::take(self.decoder.rejections());
        let origin = |item| origin(partition, record, item);
        let headers = record.headers.to_vec();
        let letters = letters::of_record(record.key, record.value, &headers, rejections, origin);
        let size = |letter: &Document| letter.to_vec().map_or(0, |bytes| bytes.len() as u64);
        let bytes = letters.iter().map(size).sum();
        self.quota.reserve(bytes).map_err(|why| Cause::DeadLetters(bytes, why))?;
        for letter in letters {
            let headers = letter.get_array("headers").map_or(0, Vec::len);
            self.memory_bytes += (2 + headers) * DOCUMENT_OVERHEAD;
            self.dead_letters.push(letter);
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.first_record_at.is_none()
    }

    pub fn is_full(&self) -> bool {
        let (readings, bytes) = match self.is_sampling {
            true => (SAMPLE_READINGS, 2 * self.max_memory_bytes),
            false => (WRITE_READINGS, self.max_memory_bytes),
        };
        self.decoder.rows() >= readings || self.memory_bytes >= bytes || self.decoder.is_crowded()
    }

    /// A write with no records is due as soon as it has an offset to commit.
    pub fn is_due(&self, partitions: &[Partition<'_>]) -> bool {
        let Some(since) = self.first_record_at else {
            return partitions.iter().any(|partition| partition.has_advanced);
        };
        let linger = match self.is_sampling {
            false => LINGER,
            true if partitions.iter().all(|partition| partition.has_delivered) => SAMPLE_LINGER,
            true => SAMPLE_MAX_LINGER,
        };
        self.is_full() || since.elapsed() >= linger
    }

    pub fn take(&mut self) -> Write {
        let rows = self.decoder.finish().rows;
        // A schema that the registry did not have may be registered at any time.
        if self.schemas.as_mut().is_some_and(|it| std::mem::take(&mut it.has_given_placeholder)) {
            self.decoder = Decoder::with(self.collection.spec.as_ref(), self.decoding.clone());
        }
        self.is_sampling &= rows.is_empty();
        self.memory_bytes = 0;
        self.first_record_at = None;
        self.quota.unwritten = 0;
        Write {
            collection: self.collection.clone(),
            rows,
            dead_letters: std::mem::take(&mut self.dead_letters),
            received_bytes: std::mem::take(&mut self.received_bytes),
        }
    }
}

/// The topic's id, or failing that the timestamp, tells apart two topics that had one name.
fn origin(partition: &Partition<'_>, record: &Record<'_>, item: u32) -> Document {
    doc! {
        "topic": &partition.key.topic,
        "partition": partition.key.partition,
        "offset": record.offset,
        "item": item as i32,
        "timestamp": record.millis.map(DateTime::from_millis),
        "topicId": &partition.topic_id,
    }
}
