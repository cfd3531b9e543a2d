//! Takes records from librdkafka many at a time.
//!
//! `BaseConsumer::poll` reads the clock several times and allocates for every record. Here the
//! partitions are forwarded to a queue of their own, which is read in batches, while `poll` goes
//! on serving the group's events. So a consumer that leaves this queue alone stays in its group,
//! and librdkafka stops fetching once the queue is full: that is the source's back-pressure.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};

use rdkafka::TopicPartitionList;
use rdkafka::bindings as native;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::types::RDKafkaRespErr;

use super::POLL_INTERVAL;
use super::headers::RecordHeaders;
use crate::decode::Envelope;

/// Enough to spread the cost of a call, and few enough to stay in the processor's cache.
const BATCH_MESSAGES: usize = 512;

pub struct Record<'a> {
    pub offset: i64,
    pub millis: Option<i64>,
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub is_tombstone: bool,
    pub headers: RecordHeaders<'a>,
}

impl Record<'_> {
    #[inline]
    pub fn envelope<'e>(&'e self, topic: &'e str) -> Envelope<'e> {
        Envelope {
            topic: Some(topic),
            key: Some(self.key).filter(|key| !key.is_empty()),
            millis: self.millis,
            is_record: true,
            is_tombstone: self.is_tombstone,
            headers: Some(&self.headers),
            ..Envelope::default()
        }
    }
}

/// A batch of records that fails its checksum, cannot be unpacked, or has impossible offsets.
pub struct CorruptBatch {
    /// Its first offset. `None` if the broker could not read it either, and so sent none of it.
    pub base_offset: Option<i64>,
    /// An offset from which a fetch meets it.
    pub offset: i64,
    pub cause: String,
}

pub enum Fetched<'a> {
    /// What follows is of this topic and partition.
    Partition(&'a str, i32),
    Record(Record<'a>),
    /// Everything before this offset has been delivered, and there is no more as yet.
    End(i64),
    Corrupt(CorruptBatch),
    Error(String),
}

pub struct RecordQueue<'a, C: ConsumerContext> {
    consumer: &'a BaseConsumer<C>,
    queue: NonNull<native::rd_kafka_queue_t>,
    messages: [*mut native::rd_kafka_message_t; BATCH_MESSAGES],
    /// The `messages` that are not yet accepted. They are ours until each is destroyed.
    unread: Range<usize>,
    /// The partitions that [`Self::start`] began to fetch.
    started: Vec<(NonNull<native::rd_kafka_topic_t>, i32)>,
}

impl<'a, C: ConsumerContext> RecordQueue<'a, C> {
    pub fn new(consumer: &'a BaseConsumer<C>) -> KafkaResult<Self> {
        // SAFETY: the client is alive.
        let queue = unsafe { native::rd_kafka_queue_new(consumer.client().native_ptr()) };
        let queue = NonNull::new(queue);
        let queue =
            queue.ok_or_else(|| KafkaError::ClientCreation("cannot make a queue".into()))?;
        let messages = [ptr::null_mut(); BATCH_MESSAGES];
        Ok(Self { consumer, queue, messages, unread: 0..0, started: Vec::new() })
    }

    /// Sends these partitions' records here. Call it before they are assigned.
    pub fn forward(&self, partitions: &TopicPartitionList) {
        let client = self.consumer.client().native_ptr();
        for element in partitions.elements() {
            let Ok(topic) = CString::new(element.topic()) else { continue };
            // SAFETY: the client, the name and the queue are alive. Destroying `own` gives up only
            // this handle: the partition keeps its queue, and that keeps a reference to this one.
            unsafe {
                let number = element.partition();
                let own = native::rd_kafka_queue_get_partition(client, topic.as_ptr(), number);
                if !own.is_null() {
                    native::rd_kafka_queue_forward(own, self.queue.as_ptr());
                    native::rd_kafka_queue_destroy(own);
                }
            }
        }
    }

    /// Fetches these partitions from their offsets, for a client with no group. An assignment would
    /// need one, which a broker's ACLs may refuse.
    pub fn start(&mut self, partitions: &TopicPartitionList) -> KafkaResult<()> {
        let client = self.consumer.client().native_ptr();
        // SAFETY: it only reads this thread's last error.
        let failure =
            || KafkaError::MessageConsumption(unsafe { native::rd_kafka_last_error() }.into());
        for element in partitions.elements() {
            let (name, number) = (CString::new(element.topic())?, element.partition());
            let offset = element.offset().to_raw().ok_or_else(failure)?;
            // SAFETY: the client, the name and the queue are alive. The topic's handle is destroyed
            // once: here, or when this is dropped.
            unsafe {
                let topic = native::rd_kafka_topic_new(client, name.as_ptr(), ptr::null_mut());
                let topic = NonNull::new(topic).ok_or_else(failure)?;
                let queue = self.queue.as_ptr();
                if native::rd_kafka_consume_start_queue(topic.as_ptr(), number, offset, queue) != 0
                {
                    let error = failure();
                    native::rd_kafka_topic_destroy(topic.as_ptr());
                    return Err(error);
                }
                self.started.push((topic, number));
            }
        }
        Ok(())
    }

    /// The partition's earliest offset and its end as of its last fetch, or negative numbers.
    pub fn watermarks(&self, topic: &str, partition: i32) -> Range<i64> {
        let (mut low, mut high) = (-1, -1);
        let Ok(topic) = CString::new(topic) else { return low..high };
        let client = self.consumer.client().native_ptr();
        let name = topic.as_ptr();
        // SAFETY: the client and the name are alive, and the call only fills the two numbers.
        unsafe {
            native::rd_kafka_get_watermark_offsets(client, name, partition, &mut low, &mut high)
        };
        low..high
    }

    /// A batch's checksum does not cover its first offset. If that is damaged, librdkafka goes on
    /// from past the partition's end, is refused, and starts the partition again.
    fn check_offset(&self, topic: &str, partition: i32, offset: i64) -> Option<CorruptBatch> {
        let Range { start, end } = self.watermarks(topic, partition);
        (0..=offset).contains(&end).then(|| CorruptBatch {
            base_offset: Some(offset),
            offset: start.max(0),
            cause: format!("it claims offset {offset}, past the partition's end"),
        })
    }

    /// Whether all that was taken from librdkafka has been accepted.
    pub fn is_drained(&self) -> bool {
        self.unread.is_empty()
    }

    /// Discards what has not been accepted.
    pub fn clear(&mut self) {
        for index in self.unread.by_ref() {
            // SAFETY: the message is still ours, and its client is alive.
            unsafe { native::rd_kafka_message_destroy(self.messages[index]) }
        }
    }

    /// Waits up to [`POLL_INTERVAL`] for a full batch, and offers what came. What `accept` declines
    /// is offered again by the next call, with all after it. Returns whether there was anything.
    pub fn poll(&mut self, mut accept: impl FnMut(Fetched<'_>) -> bool) -> bool {
        if self.is_drained() {
            let timeout = POLL_INTERVAL.as_millis() as i32;
            let (queue, into) = (self.queue.as_ptr(), self.messages.as_mut_ptr());
            // SAFETY: the queue is alive, and `messages` has room for as many as are asked for.
            let count = unsafe {
                native::rd_kafka_consume_batch_queue(queue, timeout, into, BATCH_MESSAGES)
            };
            self.unread = 0..count.max(0) as usize;
        }
        let has_any = !self.is_drained();
        // A batch's topics were all alive at once, so their addresses tell them apart.
        let mut current = None;
        let mut name = String::new();
        // The offset that follows the last record, and so needs no check.
        let mut expected = None;
        for &message in &self.messages[self.unread.clone()] {
            // SAFETY: the message is ours until it is destroyed, once. It keeps its topic alive,
            // and `accept` cannot keep what it borrows from either.
            unsafe {
                let (topic, partition) = ((*message).rkt, (*message).partition);
                if current != Some((topic, partition)) && !topic.is_null() {
                    current = Some((topic, partition));
                    expected = None;
                    let text = CStr::from_ptr(native::rd_kafka_topic_name(topic));
                    name = text.to_string_lossy().into();
                    accept(Fetched::Partition(&name, partition));
                }
                let mut fetched = read(&*message);
                if let Fetched::Record(Record { offset, .. }) = fetched {
                    if expected != Some(offset)
                        && let Some(batch) = self.check_offset(&name, partition, offset)
                    {
                        fetched = Fetched::Corrupt(batch);
                    } else {
                        expected = Some(offset.saturating_add(1));
                    }
                }
                if !accept(fetched) {
                    break;
                }
                self.unread.start += 1;
                native::rd_kafka_message_destroy(message);
            }
        }
        has_any
    }
}

impl<C: ConsumerContext> Drop for RecordQueue<'_, C> {
    fn drop(&mut self) {
        self.clear();
        for (topic, number) in self.started.drain(..) {
            // SAFETY: the handle is ours, and the partition was started with it.
            unsafe {
                native::rd_kafka_consume_stop(topic.as_ptr(), number);
                native::rd_kafka_topic_destroy(topic.as_ptr());
            }
        }
        // SAFETY: the handle is ours, and the client outlives it.
        unsafe { native::rd_kafka_queue_destroy(self.queue.as_ptr()) }
    }
}

/// # Safety
///
/// `message` must be one that librdkafka delivered, in its place.
unsafe fn read(message: &native::rd_kafka_message_t) -> Fetched<'_> {
    let bytes = |start: *mut c_void, length: usize| match start.is_null() {
        true => &[][..],
        // SAFETY: a key or a payload is that long, and lives as long as its message.
        false => unsafe { std::slice::from_raw_parts(start.cast::<u8>(), length) },
    };
    let offset = message.offset;
    match message.err {
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR => {
            // SAFETY: the message is alive, and the timestamp's type need not be asked for.
            let millis = unsafe { native::rd_kafka_message_timestamp(message, ptr::null_mut()) };
            Fetched::Record(Record {
                offset,
                millis: (millis >= 0).then_some(millis),
                key: bytes(message.key, message.key_len),
                value: bytes(message.payload, message.len),
                is_tombstone: message.payload.is_null(),
                // SAFETY: the caller's promise is the one that this needs.
                headers: unsafe { RecordHeaders::of(message) },
            })
        }
        RDKafkaRespErr::RD_KAFKA_RESP_ERR__PARTITION_EOF => Fetched::End(offset),
        code => {
            // SAFETY: a message with an error has a text, which lives as long as the message.
            let cause = unsafe { CStr::from_ptr(native::rd_kafka_message_errstr(message)) };
            let cause = cause.to_string_lossy().into();
            let base_offset = match code {
                RDKafkaRespErr::RD_KAFKA_RESP_ERR__BAD_MSG
                | RDKafkaRespErr::RD_KAFKA_RESP_ERR__BAD_COMPRESSION
                | RDKafkaRespErr::RD_KAFKA_RESP_ERR__NOT_IMPLEMENTED => Some(offset),
                RDKafkaRespErr::RD_KAFKA_RESP_ERR_INVALID_MSG
                | RDKafkaRespErr::RD_KAFKA_RESP_ERR_INVALID_RECORD => None,
                _ => return Fetched::Error(cause),
            };
            Fetched::Corrupt(CorruptBatch { base_offset, offset, cause })
        }
    }
}
