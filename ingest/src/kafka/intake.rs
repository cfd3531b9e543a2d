//! Gathers records into the next write, and makes that write durable.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, doc};
use sonde_cluster::clock::Instant;
use sonde_cluster::{Collection, Fence, Protocol, Router};
use sonde_cluster::{admin, data};
use sonde_model::Origin;

use super::commits::Commit;
use super::letter_quota::{LetterQuota, NoRoom, Reservation};
use super::progress::{Counters, Furthest, Progress};
use super::queue::{Fetched, Record};
use super::schemas::Schemas;
use super::takeover::Takeover;
use crate::WHOLE_MESSAGE;
use crate::decode::{Decoder, Decoding, Envelope, Rejection, Rows};
use crate::letters::{LETTER_KEY_BYTES, into_pieces, stored_headers};

/// Enough to spread the cost of a durable write.
const WRITE_READINGS: usize = 60_000;
/// How long a record waits for others to join it.
const LINGER: Duration = Duration::from_millis(50);
/// The write that cuts a collection should be a fair sample of its devices, so it is larger and
/// waits longer: longer still if some partition has not yet been heard from.
const SAMPLE_READINGS: usize = 4 * WRITE_READINGS;
const SAMPLE_LINGER: Duration = Duration::from_secs(1);
const SAMPLE_PATIENCE: Duration = Duration::from_secs(5);
/// A document in memory takes about this many times the room of its text, and this much more.
const DOCUMENT_GROWTH: usize = 8;
const DOCUMENT_OVERHEAD: usize = 1024;
/// A longer message may hold more values than the source has memory for, so it reserves that.
const LARGE_MESSAGE_BYTES: usize = 32 << 10;
/// A long array of bad items would otherwise make dead letters a thousand times its size.
const LETTERS_PER_RECORD: usize = 100;
/// A dead letter too large to store would stop its source for good.
const LETTER_REASON_CHARS: usize = 2000;

#[derive(Clone, Default)]
struct Partition {
    progress: Progress,
    has_counted: bool,
    /// The offset that should come next, which is the one to commit once what is gathered is
    /// durable. It is `i64::MAX` while the partition is read from wherever it begins.
    next: i64,
    has_advanced: bool,
    /// Assigned, with no record or end seen since.
    is_awaited: bool,
}

impl Partition {
    /// Of the offsets before `offset` that did not come, those that no earlier owner has counted.
    fn uncounted(&self, offset: i64) -> Range<i64> {
        self.next.max(self.progress.next())..offset
    }

    #[inline]
    fn advance(&mut self, next: i64) {
        (self.next, self.has_advanced, self.is_awaited) = (next, true, false);
    }
}

struct Topic {
    name: String,
    id: Option<String>,
}

/// What is assigned of one topic.
struct Feed {
    topic: Topic,
    /// By number.
    partitions: Vec<Partition>,
}

/// Offsets that were never delivered: compacted away, a transaction's, or aged out.
struct Gap {
    feed: usize,
    partition: i32,
    offsets: Range<i64>,
}

/// A record that was not taken, since its dead letters have no room.
pub(super) struct Refusal {
    pub partition: i32,
    pub offset: i64,
    pub letter_bytes: u64,
    pub why: NoRoom,
}

/// The records of one assignment of partitions.
pub(super) struct Intake {
    /// In order of name.
    feeds: Vec<Feed>,
    /// The feed that records now come from, if it is in range.
    current: usize,
    gaps: Vec<Gap>,
    router: Router,
    collection: Arc<Collection>,
    decoding: Decoding,
    schemas: Option<Schemas>,
    decoder: Decoder,
    dead_letters: Vec<Document>,
    pub quota: LetterQuota,
    /// Take it after each record, and offer no more of that partition.
    pub refusal: Option<Refusal>,
    /// Of the messages, without what decoding adds.
    received_bytes: usize,
    bytes: usize,
    max_bytes: usize,
    since: Option<Instant>,
    is_sampling: bool,
}

impl Intake {
    pub(super) fn new(
        router: Router,
        collection: Arc<Collection>,
        decoding: Decoding,
        schemas: Option<Schemas>,
        quota: LetterQuota,
        max_bytes: usize,
    ) -> Self {
        Self {
            feeds: Vec::new(),
            current: usize::MAX,
            gaps: Vec::new(),
            decoder: Decoder::with(collection.spec.as_ref(), decoding.clone()),
            router,
            collection,
            decoding,
            schemas,
            dead_letters: Vec::new(),
            quota,
            refusal: None,
            received_bytes: 0,
            bytes: 0,
            max_bytes,
            since: None,
            is_sampling: false,
        }
    }

    /// Expects the partitions that were taken over, of topics in order of name.
    pub(super) fn assign(&mut self, takeovers: Vec<Takeover>, is_sampling: bool) {
        self.is_sampling = is_sampling;
        for Takeover { topic, topic_id, partitions: taken, .. } in takeovers {
            let mut partitions = Vec::new();
            for (number, offset, progress) in taken {
                partitions.resize(partitions.len().max(number as usize + 1), Partition::default());
                let next = offset.unwrap_or(i64::MAX);
                partitions[number as usize] =
                    Partition { progress, next, is_awaited: true, ..Partition::default() };
            }
            self.feeds.push(Feed { topic: Topic { name: topic, id: topic_id }, partitions });
        }
    }

    /// Returns false for a record whose schema has yet to come. Offer it again, before any other.
    #[inline]
    pub(super) fn accept(&mut self, fetched: Fetched<'_>) -> bool {
        match fetched {
            Fetched::Record(record) => {
                while let Some(schemas) = &mut self.schemas
                    && let Some(id) = self.decoder.wanted_schema(record.value, &record.envelope())
                {
                    let Some(schema) = schemas.get(id) else { return false };
                    self.decoder.add_schema(id, schema);
                }
                self.add(&record);
            }
            Fetched::Topic(name) => {
                let found = self.feeds.binary_search_by(|feed| feed.topic.name.as_str().cmp(name));
                self.current = found.unwrap_or(usize::MAX);
            }
            Fetched::End { partition, offset } => self.reach(partition, offset),
            Fetched::BadBatch(_) | Fetched::Error(_) => {}
        }
        true
    }

    #[inline]
    fn add(&mut self, record: &Record<'_>) {
        // A watermark that passes a gathered reading fails its write, and the record comes again.
        if self.since.is_none()
            && let Some(current) = self.router.catalog().collection(&self.collection.name)
        {
            self.decoder.set_retention(current.retention());
        }
        let Some(feed) = self.feeds.get_mut(self.current) else { return };
        let Some(partition) = feed.partitions.get_mut(record.partition as usize) else { return };
        if record.offset > partition.next {
            let offsets = partition.uncounted(record.offset);
            self.gaps.push(Gap { feed: self.current, partition: record.partition, offsets });
        }
        let (rows, before) = (self.decoder.rows(), self.decoder.counts());
        let place = Some(Origin::new(&feed.topic.name, record.partition, record.offset));
        let envelope = Envelope { place, ..record.envelope() };
        let mut decode = || self.decoder.message(record.value, &envelope);
        match record.value.len() > LARGE_MESSAGE_BYTES {
            true => self.router.host().memory.decoding.empty().charging(decode),
            false => decode(),
        }
        let after = self.decoder.counts();
        let (stored, rejected) = (self.decoder.rows() - rows, self.decoder.rejections().len());
        let counters = Counters {
            stored: stored as u64,
            rejected: rejected as u64,
            skipped: u64::from(stored + rejected == 0),
            device_from_key: after.device_from_key - before.device_from_key,
            time_from_record: after.time_from_record - before.time_from_record,
            ..Counters::default()
        };
        self.since.get_or_insert_with(Instant::now);
        self.received_bytes += record.value.len();
        self.bytes += record.value.len();
        if rejected > 0 || self.collection.spec.is_none() {
            self.identify(record, rows);
        }
        let is_taken = rejected == 0 || self.keep_letters(record);
        let partition = &mut self.feeds[self.current].partitions[record.partition as usize];
        if is_taken {
            partition.has_counted |=
                partition.progress.count(record.offset, record.millis, counters);
        }
        // A refused record's good readings are written all the same, and count once when it comes
        // again.
        partition.advance(record.offset + i64::from(is_taken));
    }

    /// Gives the record's documents ids that a replay will give them again.
    fn identify(&mut self, record: &Record<'_>, first_row: usize) {
        let topic = &self.feeds[self.current].topic;
        let documents = self.decoder.documents();
        documents.add_ids(first_row, |item| origin(topic, record, item));
        self.bytes += documents.len().saturating_sub(first_row) * DOCUMENT_OVERHEAD;
        self.bytes += DOCUMENT_GROWTH * record.value.len();
    }

    /// Makes dead letters of what was rejected in the record: all of them, or if they have no room,
    /// none and a [`Refusal`].
    fn keep_letters(&mut self, record: &Record<'_>) -> bool {
        let topic = &self.feeds[self.current].topic;
        let rejections = self.decoder.rejections();
        if rejections.len() > LETTERS_PER_RECORD {
            let others = rejections.len() - LETTERS_PER_RECORD;
            rejections.truncate(LETTERS_PER_RECORD);
            let last = &mut rejections[LETTERS_PER_RECORD - 1];
            last.reason += &format!(" ({others} more were rejected; {WHOLE_MESSAGE}");
            last.bytes = record.value.to_vec();
        }
        let letters = Vec::from_iter(rejections.drain(..).map(|it| dead_letter(topic, record, it)));
        let size = |letter: &Document| letter.to_vec().map_or(0, |bytes| bytes.len() as u64);
        let letter_bytes = letters.iter().map(size).sum();
        if let Err(why) = self.quota.reserve(letter_bytes) {
            let (partition, offset) = (record.partition, record.offset);
            self.refusal = Some(Refusal { partition, offset, letter_bytes, why });
            return false;
        }
        for letter in letters {
            let headers = letter.get_array("headers").map_or(0, Vec::len);
            self.bytes += (2 + headers) * DOCUMENT_OVERHEAD;
            self.dead_letters.push(letter);
        }
        true
    }

    /// Notes a partition's end, which lies past its last record after a transaction's marker.
    fn reach(&mut self, number: i32, offset: i64) {
        let Some(feed) = self.feeds.get_mut(self.current) else { return };
        let Some(partition) = feed.partitions.get_mut(number as usize) else { return };
        if offset > partition.next {
            let offsets = partition.uncounted(offset);
            self.gaps.push(Gap { feed: self.current, partition: number, offsets });
        }
        partition.advance(offset);
    }

    /// The offset that should come next of a partition, once that is known.
    pub(super) fn position(&mut self, topic: &str, number: i32) -> Option<i64> {
        self.partition(topic, number)
            .map(|partition| partition.next)
            .filter(|&next| next < i64::MAX)
    }

    /// Moves a partition past `offsets`, which cannot be read, and counts them.
    pub(super) fn skip(&mut self, topic: &str, number: i32, offsets: Range<i64>) {
        let Some(partition) = self.partition(topic, number) else { return };
        partition.advance(offsets.end);
        partition.progress.skip(offsets);
        partition.has_counted = true;
    }

    fn partition(&mut self, topic: &str, number: i32) -> Option<&mut Partition> {
        let feed = self.feeds.iter_mut().find(|feed| feed.topic.name == topic)?;
        feed.partitions.get_mut(number as usize)
    }

    /// Counts as missed what the gaps so far have below their partitions' `earliest` offsets.
    pub(super) fn count_missed(&mut self, source: &str, earliest: impl Fn(&str, i32) -> i64) {
        // Small transactions leave a gap after each record.
        for gaps in self.gaps.chunk_by(|a, b| (a.feed, a.partition) == (b.feed, b.partition)) {
            let (Feed { topic, partitions }, number) =
                (&mut self.feeds[gaps[0].feed], gaps[0].partition);
            let (partition, earliest) =
                (&mut partitions[number as usize], earliest(&topic.name, number));
            let gone = gaps.iter().map(|gap| gap.offsets.start..gap.offsets.end.min(earliest));
            for offsets in gone.filter(|offsets| !offsets.is_empty()) {
                let missed = offsets.end - offsets.start;
                tracing::warn!(
                    source,
                    topic = topic.name,
                    partition = number,
                    "missed {missed} messages, which aged out before they were read; resuming at \
                     offset {}",
                    offsets.end
                );
                partition.progress.miss(offsets);
                partition.has_counted = true;
            }
        }
        self.gaps.clear();
    }

    /// Each with the id that it had when it was assigned.
    pub(super) fn topics(&self) -> impl Iterator<Item = (String, Option<String>)> {
        self.feeds.iter().map(|feed| (feed.topic.name.clone(), feed.topic.id.clone()))
    }

    fn partitions(&self) -> impl Iterator<Item = &Partition> {
        self.feeds.iter().flat_map(|feed| &feed.partitions)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.since.is_none()
    }

    pub(super) fn is_full(&self) -> bool {
        let (readings, bytes) = match self.is_sampling {
            true => (SAMPLE_READINGS, 2 * self.max_bytes),
            false => (WRITE_READINGS, self.max_bytes),
        };
        self.decoder.rows() >= readings || self.bytes >= bytes || self.decoder.is_crowded()
    }

    pub(super) fn is_due(&self) -> bool {
        let Some(since) = self.since else {
            return self.partitions().any(|partition| partition.has_advanced);
        };
        let linger = match self.is_sampling {
            false => LINGER,
            true if self.partitions().any(|partition| partition.is_awaited) => SAMPLE_PATIENCE,
            true => SAMPLE_LINGER,
        };
        self.is_full() || since.elapsed() >= linger
    }

    /// Takes what is gathered, with the offsets that it makes safe to commit.
    pub(super) fn take(&mut self) -> (Write, Vec<Commit>) {
        let (mut counted, mut commits) = (Furthest::default(), Vec::new());
        for Feed { topic, partitions } in &mut self.feeds {
            for (number, partition) in (0..).zip(partitions).filter(|it| it.1.has_advanced) {
                partition.has_advanced = false;
                let (topic, progress) = (topic.name.clone(), partition.progress.clone());
                if std::mem::take(&mut partition.has_counted) {
                    counted.offer(&topic, number, progress.clone());
                }
                let (offset, progress) = (partition.next, Some(progress));
                commits.push(Commit { topic, partition: number, offset, progress });
            }
        }
        let rows = self.decoder.finish().rows;
        // An id that the registry did not know may be registered at any time.
        if self.schemas.as_mut().is_some_and(Schemas::take_has_given_unknown) {
            self.decoder = Decoder::with(self.collection.spec.as_ref(), self.decoding.clone());
        }
        self.is_sampling &= rows.is_empty();
        (self.bytes, self.since) = (0, None);
        let (collection, dead_letters) =
            (self.collection.clone(), std::mem::take(&mut self.dead_letters));
        let received_bytes = std::mem::take(&mut self.received_bytes);
        let reservation = self.quota.reservation();
        (Write { collection, rows, dead_letters, reservation, counted, received_bytes }, commits)
    }
}

/// The topic's id, or failing that the timestamp, tells apart two topics that had one name.
fn origin(topic: &Topic, record: &Record<'_>, item: u32) -> Document {
    doc! {
        "topic": &topic.name,
        "partition": record.partition,
        "offset": record.offset,
        "item": item as i32,
        "timestamp": record.millis.map(DateTime::from_millis),
        "topicId": &topic.id,
    }
}

fn dead_letter(topic: &Topic, record: &Record<'_>, rejection: Rejection) -> Document {
    let binary = |bytes: Vec<u8>| Bson::from(Binary { subtype: BinarySubtype::Generic, bytes });
    let mut letter = doc! {
        "_id": origin(topic, record, rejection.item),
        "topic": &topic.name,
        "partition": record.partition,
        "offset": record.offset,
        "reason": format!("{:.LETTER_REASON_CHARS$}", rejection.reason),
        "length": rejection.bytes.len() as i64,
    };
    if let Ok(text) = str::from_utf8(&rejection.bytes) {
        letter.insert("preview", format!("{text:.200}"));
    }
    if !record.key.is_empty() {
        letter.insert("key", binary(record.key[..record.key.len().min(LETTER_KEY_BYTES)].to_vec()));
    }
    let headers = stored_headers(&record.headers.to_vec());
    if !headers.is_empty() {
        letter.insert("headers", headers);
    }
    if rejection.bytes != record.value {
        letter.insert("isPart", true);
    }
    letter.insert("bytes", binary(rejection.bytes));
    letter
}

/// All that must be durable before some offsets are committed.
pub(super) struct Write {
    collection: Arc<Collection>,
    rows: Rows,
    dead_letters: Vec<Document>,
    reservation: Reservation,
    counted: Furthest,
    received_bytes: usize,
}

impl Write {
    /// Returns the progress that has now come true.
    pub(super) async fn make_durable(
        self,
        router: &Router,
        fence: Fence,
    ) -> Result<Furthest, sonde_cluster::Error> {
        let router = router.with_fence(fence);
        let writing = router.host().traffic.begin_write(Protocol::Kafka, self.received_bytes);
        let (stored, rejected) = (self.rows.len(), self.dead_letters.len());
        if !self.rows.is_empty() {
            // One action at each: a test has the first announce that the second will sleep.
            fail::fail_point!("source-write-in-hand");
            fail::fail_point!("source-before-write");
        }
        let name = &self.collection.name;
        // The collection may have been cut since the source began.
        let collection = router.catalog().collection(name).unwrap_or(&self.collection).clone();
        match self.rows {
            rows if rows.is_empty() => {}
            Rows::Readings(batch) => data::write_readings(&router, &collection, batch).await?,
            Rows::Documents(documents) => {
                data::write_documents(&router, &collection, documents).await?
            }
        }
        if !self.dead_letters.is_empty() {
            let rejected = admin::ensure_collection(&router, &name.rejected(), None).await?;
            let pieces = self.dead_letters.into_iter().flat_map(into_pieces);
            data::write_documents(&router, &rejected, pieces).await?;
            self.reservation.mark_durable();
        }
        writing.acknowledge(stored, rejected);
        Ok(self.counted)
    }
}
