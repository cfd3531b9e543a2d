//! Gathers records into the next write, and makes that write durable.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Document, doc};
use sonde_cluster::{Collection, Epoch, Fence, Router};

use super::commits::Commit;
use super::progress::{Counters, Furthest, Progress};
use super::queue::Record;
use super::takeover::Takeover;
use crate::decode::{Decoder, Envelope, Rejection, Rows};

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
/// A long array of bad items would otherwise make dead letters a thousand times its size.
const LETTERS_PER_RECORD: usize = 100;
/// A dead letter too large to store would stop its source for good.
const LETTER_BYTES: usize = 15 << 20;
const LETTER_KEY_BYTES: usize = 64 << 10;
const LETTER_REASON_CHARS: usize = 2000;

#[derive(Clone, Default)]
struct Partition {
    progress: Progress,
    has_counted: bool,
    /// The offset to commit once what is gathered is durable.
    next: Option<i64>,
    /// Assigned, with no record or end seen since.
    is_awaited: bool,
}

struct Topic {
    name: String,
    id: Option<String>,
}

/// The records of one assignment of partitions.
pub(super) struct Intake {
    topic: Topic,
    collection: Arc<Collection>,
    /// By number.
    partitions: Vec<Partition>,
    decoder: Decoder,
    dead_letters: Vec<Document>,
    bytes: usize,
    max_bytes: usize,
    since: Option<Instant>,
    is_sampling: bool,
}

impl Intake {
    pub(super) fn new(topic: &str, collection: Arc<Collection>, max_bytes: usize) -> Self {
        Self {
            topic: Topic { name: topic.into(), id: None },
            decoder: Decoder::new(collection.spec.as_ref()),
            collection,
            partitions: Vec::new(),
            dead_letters: Vec::new(),
            bytes: 0,
            max_bytes,
            since: None,
            is_sampling: false,
        }
    }

    /// Expects the partitions that were taken over.
    pub(super) fn assign(&mut self, takeover: Takeover, is_sampling: bool) {
        (self.is_sampling, self.topic.id) = (is_sampling, takeover.topic_id);
        for (number, progress) in takeover.partitions {
            let length = self.partitions.len().max(number as usize + 1);
            self.partitions.resize(length, Partition::default());
            let partition = &mut self.partitions[number as usize];
            (partition.progress, partition.is_awaited) = (progress, true);
        }
    }

    #[inline]
    pub(super) fn add(&mut self, record: &Record<'_>) {
        let Some(partition) = self.partitions.get_mut(record.partition as usize) else { return };
        let (rows, before) = (self.decoder.rows(), self.decoder.counts());
        let key = Some(record.key).filter(|key| !key.is_empty());
        let envelope = Envelope { origin: 0, key, millis: record.millis, is_record: true };
        self.decoder.message(record.value, &envelope);
        let after = self.decoder.counts();
        let (stored, rejected) = (self.decoder.rows() - rows, self.decoder.rejections().len());
        let counters = Counters {
            stored: stored as u64,
            rejected: rejected as u64,
            skipped: u64::from(stored + rejected == 0),
            device_from_key: after.device_from_key - before.device_from_key,
            time_from_record: after.time_from_record - before.time_from_record,
        };
        partition.has_counted |= partition.progress.count(record.offset, record.millis, counters);
        (partition.next, partition.is_awaited) = (Some(record.offset + 1), false);
        self.since.get_or_insert_with(Instant::now);
        self.bytes += record.value.len();
        if rejected > 0 || self.collection.spec.is_none() {
            self.identify(record, rows);
        }
    }

    /// Gives the record's documents ids that a replay will give them again.
    fn identify(&mut self, record: &Record<'_>, first_row: usize) {
        for (item, document) in (0..).zip(self.decoder.documents().iter_mut().skip(first_row)) {
            if !document.contains_key("_id") {
                let fields =
                    std::mem::replace(document, doc! { "_id": origin(&self.topic, record, item) });
                document.extend(fields);
            }
            self.bytes += DOCUMENT_OVERHEAD;
        }
        let rejections = self.decoder.rejections();
        if rejections.len() > LETTERS_PER_RECORD {
            let others = rejections.len() - LETTERS_PER_RECORD;
            rejections.truncate(LETTERS_PER_RECORD);
            let last = &mut rejections[LETTERS_PER_RECORD - 1];
            last.reason += &format!(" ({others} more were rejected; this is the whole message)");
            last.bytes = record.value.to_vec();
        }
        for rejection in rejections.drain(..) {
            self.dead_letters.push(dead_letter(&self.topic, record, rejection));
            self.bytes += 2 * DOCUMENT_OVERHEAD;
        }
        self.bytes += DOCUMENT_GROWTH * record.value.len();
    }

    /// Notes a partition's end, which lies past its last record after a transaction's marker.
    pub(super) fn reach(&mut self, partition: i32, offset: i64) {
        if let Some(partition) = self.partitions.get_mut(partition as usize) {
            (partition.next, partition.is_awaited) = (Some(offset), false);
        }
    }

    pub(super) fn topic_id(&self) -> Option<&str> {
        self.topic.id.as_deref()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.since.is_none()
    }

    pub(super) fn is_full(&self) -> bool {
        let (readings, bytes) = match self.is_sampling {
            true => (SAMPLE_READINGS, 2 * self.max_bytes),
            false => (WRITE_READINGS, self.max_bytes),
        };
        self.decoder.rows() >= readings || self.bytes >= bytes
    }

    pub(super) fn is_due(&self) -> bool {
        let Some(since) = self.since else {
            return self.partitions.iter().any(|partition| partition.next.is_some());
        };
        let linger = match self.is_sampling {
            false => LINGER,
            true if self.partitions.iter().any(|partition| partition.is_awaited) => SAMPLE_PATIENCE,
            true => SAMPLE_LINGER,
        };
        self.is_full() || since.elapsed() >= linger
    }

    /// Takes what is gathered, with the offsets that it makes safe to commit.
    pub(super) fn take(&mut self) -> (Write, Vec<Commit>) {
        let (mut counted, mut commits) = (Furthest::default(), Vec::new());
        for (number, partition) in (0..).zip(&mut self.partitions) {
            let Some(offset) = partition.next.take() else { continue };
            let progress = partition.progress.clone();
            if std::mem::take(&mut partition.has_counted) {
                counted.offer(number, progress.clone());
            }
            commits.push(Commit { partition: number, offset, progress: Some(progress) });
        }
        let partitions = commits.iter().map(|commit| commit.partition).collect();
        let rows = self.decoder.finish().rows;
        self.is_sampling &= rows.is_empty();
        (self.bytes, self.since) = (0, None);
        let (collection, dead_letters) =
            (self.collection.clone(), std::mem::take(&mut self.dead_letters));
        (Write { collection, rows, dead_letters, partitions, counted }, commits)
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

fn dead_letter(topic: &Topic, record: &Record<'_>, mut rejection: Rejection) -> Document {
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
    rejection.bytes.truncate(LETTER_BYTES);
    letter.insert("bytes", binary(rejection.bytes));
    letter
}

/// All that must be durable before some offsets are committed.
pub(super) struct Write {
    collection: Arc<Collection>,
    rows: Rows,
    dead_letters: Vec<Document>,
    partitions: Vec<i32>,
    counted: Furthest,
}

impl Write {
    /// Returns the progress that has now come true.
    pub(super) async fn make_durable(
        self,
        router: &Router,
        source: u32,
        epoch: Epoch,
    ) -> Result<Furthest, sonde_cluster::Error> {
        let router = router.with_fence(Fence { source, epoch, partitions: self.partitions });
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
            Rows::Readings(batch) => router.write_readings(&collection, batch).await?,
            Rows::Documents(documents) => router.write_documents(&collection, documents).await?,
        }
        if !self.dead_letters.is_empty() {
            let rejected = router.ensure_collection(&name.rejected(), None).await?;
            router.write_documents(&rejected, self.dead_letters).await?;
        }
        Ok(self.counted)
    }
}
