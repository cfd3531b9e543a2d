//! Decodes messages into the rows and dead letters of the next write, and says when that is due.

use std::sync::Arc;
use std::time::Duration;

use bson::{DateTime, Document, doc};
use sonde_cluster::Collection;
use sonde_cluster::clock::Instant;
use sonde_model::Origin;

use super::letter_quota::LetterQuota;
use super::member::Member;
use super::progress::Counters;
use super::schemas::SchemaFetcher;
use super::stall::Cause;
use super::write::{Interrupt, Write};
use crate::decode::{DecodeError, Decoder, Decoding, Envelope, Headers};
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
/// The least that a reading takes, however short its message.
const ROW_BYTES: usize = 32;
/// A longer message may hold more values than the source has memory for, so it reserves that.
const LARGE_MESSAGE_BYTES: usize = 32 << 10;

/// A message, and its place in its broker.
pub struct Message<'a> {
    pub partition: i32,
    pub offset: i64,
    /// Tells apart two topics that had one name.
    pub topic_id: Option<&'a str>,
    pub value: &'a [u8],
    /// How many more bytes it had, if it was too large to be held.
    pub omitted_bytes: usize,
    /// Why it is a dead letter, whatever it holds.
    pub refusal: Option<&'a str>,
    pub envelope: Envelope<'a>,
}

impl Message<'_> {
    /// The `_id` of what is stored of an item as a document.
    fn origin(&self, item: u32) -> Document {
        doc! {
            "topic": self.envelope.topic,
            "partition": self.partition,
            "offset": self.offset,
            "item": item as i32,
            "timestamp": self.envelope.millis.map(DateTime::from_millis),
            "topicId": self.topic_id,
        }
    }
}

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
    /// It takes a quarter of the source's memory, and the write in flight another.
    pub fn new(member: &'a Member) -> Result<Self, Interrupt> {
        let catalog = member.router.catalog();
        let name = &member.source.collection;
        let collection =
            catalog.collection(name).ok_or_else(|| format!("{name} does not exist"))?;
        let settings = member.entry.settings().ok_or(Interrupt::Rejoin)?;
        let decoding = settings.decoding().map_err(Interrupt::other)?;
        let registry = settings.registry().map_err(Interrupt::other)?;
        let is_unsplit = collection.spec.is_some() && collection.chunks.is_none();
        Ok(Self {
            member,
            collection: collection.clone(),
            decoder: Decoder::with(collection.spec.as_ref(), decoding.clone()),
            decoding,
            schemas: registry.map(|registry| SchemaFetcher::new(registry.into())),
            quota: LetterQuota::new(member.router.clone(), name.clone()),
            dead_letters: Vec::new(),
            received_bytes: 0,
            memory_bytes: 0,
            max_memory_bytes: (member.memory_bytes() / 4).max(1 << 20),
            first_record_at: None,
            is_sampling: is_unsplit && catalog.shards.len() > 1,
        })
    }

    /// Decodes a message, and returns what to count for it. `None` if its schema has yet to come:
    /// offer it again, before any other. If its dead letters have no room, its good readings are
    /// written all the same, and count when it comes again.
    #[inline]
    pub fn add(&mut self, message: &Message<'_>) -> Option<Result<Counters, Cause>> {
        let Message { value, envelope, .. } = message;
        if let Some(schemas) = &mut self.schemas
            && !schemas.supply(&mut self.decoder, value, envelope, &self.member.health)
        {
            return None;
        }
        if self.first_record_at.is_none() {
            self.first_record_at = Some(Instant::now());
            // If expiry passes a reading after this, its write fails and the record comes again.
            if let Some(current) = self.member.router.catalog().collection(&self.collection.name) {
                self.decoder.set_retention(current.retention());
            }
        }
        let first_row = self.decoder.rows();
        let counters = self.decode(message);
        self.received_bytes += value.len();
        self.memory_bytes += value.len().max(counters.stored as usize * ROW_BYTES);
        if counters.rejected > 0 || self.collection.spec.is_none() {
            // Documents get their origin as `_id`, so that a replay gives them the same.
            let documents = self.decoder.documents();
            documents.add_ids(first_row, |item| message.origin(item));
            self.memory_bytes += documents.len().saturating_sub(first_row) * DOCUMENT_OVERHEAD;
            self.memory_bytes += DOCUMENT_GROWTH * value.len();
        }
        Some(if counters.rejected > 0 {
            self.add_letters(message).map(|()| counters)
        } else {
            Ok(counters)
        })
    }

    #[inline]
    fn decode(&mut self, message: &Message<'_>) -> Counters {
        let (first_row, skipped) = (self.decoder.rows(), self.decoder.skipped());
        let before = self.decoder.counts();
        let &Message { partition, offset, value, envelope, .. } = message;
        let place = Origin::new(envelope.topic.unwrap_or_default(), partition, offset);
        let envelope = Envelope { place: Some(place), ..envelope };
        let mut decode = || match (message.omitted_bytes, message.refusal) {
            (0, None) => self.decoder.message(value, &envelope),
            (0, Some(why)) => self.decoder.reject(0, 0, why.to_owned().into(), value),
            _ => self.decoder.reject(0, 0, DecodeError::MessageTooLarge, value),
        };
        match value.len() > LARGE_MESSAGE_BYTES {
            true => self.member.router.host().memory.decoding.empty().charging(decode),
            false => decode(),
        }
        let after = self.decoder.counts();
        let stored = (self.decoder.rows() - first_row) as u64;
        let rejected = self.decoder.rejections().len() as u64;
        Counters {
            stored,
            rejected,
            skipped: (self.decoder.skipped() - skipped).max((stored + rejected == 0).into()),
            device_from_key: after.device_from_key - before.device_from_key,
            time_from_record: after.time_from_record - before.time_from_record,
            ..Counters::default()
        }
    }

    /// Makes dead letters of what was rejected in the message: all, or none if they have no room.
    fn add_letters(&mut self, message: &Message<'_>) -> Result<(), Cause> {
        let rejections = std::mem::take(self.decoder.rejections());
        let Message { value, envelope, omitted_bytes, .. } = message;
        let headers = envelope.headers.map(Headers::to_vec).unwrap_or_default();
        let key = envelope.key.unwrap_or_default();
        let mut letters =
            letters::of_record(key, value, &headers, rejections, |it| message.origin(it));
        if let ([letter], 1..) = (&mut letters[..], omitted_bytes) {
            letter.insert("length", (value.len() + omitted_bytes) as i64);
        }
        letters.iter_mut().for_each(|letter| _ = letter.insert("source", &self.member.source.name));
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
        self.decoder.rows() >= readings
            || self.memory_bytes + self.decoder.transformed_bytes() >= bytes
            || self.decoder.is_crowded()
    }

    /// `has_heard_all` is whether every partition has delivered something.
    pub fn is_due(&self, has_heard_all: bool) -> bool {
        let Some(since) = self.first_record_at else { return false };
        let linger = match self.is_sampling {
            false => LINGER,
            true if has_heard_all => SAMPLE_LINGER,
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
