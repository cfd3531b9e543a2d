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
use std::sync::Arc;
use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::bindings as native;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult};
use rdkafka::types::RDKafkaRespErr;

use super::headers::RecordHeaders;
use crate::decode::Envelope;

/// Enough to spread the cost of a call, and few enough to stay in the processor's cache.
const BATCH: usize = 512;

pub(super) struct Record<'a> {
    pub partition: i32,
    pub offset: i64,
    pub millis: Option<i64>,
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub headers: RecordHeaders<'a>,
}

impl Record<'_> {
    #[inline]
    pub(super) fn envelope(&self) -> Envelope<'_> {
        Envelope {
            key: Some(self.key).filter(|key| !key.is_empty()),
            millis: self.millis,
            is_record: true,
            headers: Some(&self.headers),
            ..Envelope::default()
        }
    }
}

/// A batch of records that fails its checksum, cannot be unpacked, or has impossible offsets.
pub(super) struct BadBatch {
    pub partition: i32,
    /// Its first offset. `None` if the broker could not read it either, and so sent none of it.
    pub base_offset: Option<i64>,
    /// An offset from which a fetch meets it.
    pub offset: i64,
    pub cause: String,
}

pub(super) enum Fetched<'a> {
    /// What follows is of this topic.
    Topic(&'a str),
    Record(Record<'a>),
    /// Everything before `offset` has been delivered, and there is no more as yet.
    End {
        partition: i32,
        offset: i64,
    },
    BadBatch(BadBatch),
    Error(String),
}

pub(super) struct RecordQueue<C: ConsumerContext> {
    queue: NonNull<native::rd_kafka_queue_t>,
    /// librdkafka requires a client to outlive its queues.
    consumer: Arc<BaseConsumer<C>>,
}

// SAFETY: librdkafka's queues lock themselves, and may be used from any thread.
unsafe impl<C: ConsumerContext> Send for RecordQueue<C> {}
// SAFETY: as above.
unsafe impl<C: ConsumerContext> Sync for RecordQueue<C> {}

impl<C: ConsumerContext> RecordQueue<C> {
    pub(super) fn new(consumer: Arc<BaseConsumer<C>>) -> Option<Self> {
        // SAFETY: the client is alive.
        let queue = unsafe { native::rd_kafka_queue_new(consumer.client().native_ptr()) };
        Some(Self { queue: NonNull::new(queue)?, consumer })
    }

    /// Starts to read these partitions, with a consumer that is in no group.
    pub(super) fn assign(
        consumer: Arc<BaseConsumer<C>>,
        partitions: &TopicPartitionList,
    ) -> KafkaResult<Self> {
        let unmade = || KafkaError::ClientCreation("cannot make a queue".into());
        let queue = Self::new(consumer).ok_or_else(unmade)?;
        partitions.elements().iter().for_each(|it| queue.attract(it.topic(), it.partition()));
        queue.consumer.assign(partitions)?;
        Ok(queue)
    }

    /// Sends a partition's records here. Call it before the partition is assigned.
    pub(super) fn attract(&self, topic: &str, partition: i32) {
        let Ok(topic) = CString::new(topic) else { return };
        let client = self.consumer.client().native_ptr();
        // SAFETY: the client, the name and the queue are alive. Destroying `source` gives up only
        // this handle: the partition keeps its queue, and that keeps a reference to this one.
        unsafe {
            let source = native::rd_kafka_queue_get_partition(client, topic.as_ptr(), partition);
            if !source.is_null() {
                native::rd_kafka_queue_forward(source, self.queue.as_ptr());
                native::rd_kafka_queue_destroy(source);
            }
        }
    }

    /// The partition's earliest offset and its end as of its last fetch, or negative numbers.
    pub(super) fn watermarks(&self, topic: &str, partition: i32) -> Range<i64> {
        let (client, mut low, mut high) = (self.consumer.client().native_ptr(), -1, -1);
        let Ok(topic) = CString::new(topic) else { return low..high };
        // SAFETY: the client and the name are alive, and the call only fills the two numbers.
        unsafe {
            native::rd_kafka_get_watermark_offsets(
                client,
                topic.as_ptr(),
                partition,
                &mut low,
                &mut high,
            );
        }
        low..high
    }

    /// A batch's checksum does not cover its first offset. If that is damaged, librdkafka goes on
    /// from past the partition's end, is refused, and starts the partition again.
    fn check_offset(&self, topic: &str, record: &Record<'_>) -> Result<(), BadBatch> {
        let Range { start, end } = self.watermarks(topic, record.partition);
        if end < 0 || record.offset < end {
            return Ok(());
        }
        Err(BadBatch {
            partition: record.partition,
            base_offset: Some(record.offset),
            offset: start.max(0),
            cause: format!("it claims offset {}, past the partition's end", record.offset),
        })
    }

    pub(super) fn reader(&self) -> Reader<'_, C> {
        Reader { queue: self, messages: [ptr::null_mut(); BATCH], unread: 0..0 }
    }
}

/// Holds what was taken from a queue until it is accepted.
pub(super) struct Reader<'a, C: ConsumerContext> {
    queue: &'a RecordQueue<C>,
    messages: [*mut native::rd_kafka_message_t; BATCH],
    /// The messages that are ours, until each is destroyed.
    unread: Range<usize>,
}

impl<C: ConsumerContext> Reader<'_, C> {
    /// Whether it holds nothing that was fetched earlier.
    pub(super) fn is_drained(&self) -> bool {
        self.unread.is_empty()
    }

    /// Waits up to `timeout` for a full batch, and offers what came. What `accept` declines is
    /// offered again by the next call, with all after it. Returns whether there was anything.
    pub(super) fn take(
        &mut self,
        timeout: Duration,
        mut accept: impl FnMut(Fetched<'_>) -> bool,
    ) -> bool {
        if self.unread.is_empty() {
            let (queue, timeout) = (self.queue.queue.as_ptr(), timeout.as_millis() as i32);
            let messages = self.messages.as_mut_ptr();
            // SAFETY: the queue is alive, and `messages` has room for as many as are asked for.
            let count =
                unsafe { native::rd_kafka_consume_batch_queue(queue, timeout, messages, BATCH) };
            self.unread = 0..count.max(0) as usize;
        }
        // A batch's topics were all alive at once, so their addresses tell them apart.
        let (has_any, mut topic) = (!self.unread.is_empty(), ptr::null_mut());
        let mut name = String::new();
        // The partition and the offset that follow the last record, and so need no check.
        let mut expected = None;
        for &message in &self.messages[self.unread.clone()] {
            // SAFETY: the message is ours until it is destroyed, once. It keeps its topic alive,
            // and `accept` cannot keep what it borrows from either.
            unsafe {
                if (*message).rkt != topic && !(*message).rkt.is_null() {
                    topic = (*message).rkt;
                    let text = CStr::from_ptr(native::rd_kafka_topic_name(topic));
                    name = text.to_string_lossy().into();
                    expected = None;
                    accept(Fetched::Topic(&name));
                }
                let mut fetched = read(&*message);
                if let Fetched::Record(record) = &fetched {
                    if expected != Some((record.partition, record.offset))
                        && let Err(batch) = self.queue.check_offset(&name, record)
                    {
                        fetched = Fetched::BadBatch(batch);
                    } else {
                        expected = Some((record.partition, record.offset.saturating_add(1)));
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

impl<C: ConsumerContext> Drop for Reader<'_, C> {
    fn drop(&mut self) {
        for &message in &self.messages[self.unread.clone()] {
            // SAFETY: these are still ours, and the queue keeps their client alive.
            unsafe { native::rd_kafka_message_destroy(message) }
        }
    }
}

impl<C: ConsumerContext> Drop for RecordQueue<C> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the client is dropped after it.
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
    let (partition, offset) = (message.partition, message.offset);
    match message.err {
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR => {
            // SAFETY: the message is alive, and the timestamp's type need not be asked for.
            let millis = unsafe { native::rd_kafka_message_timestamp(message, ptr::null_mut()) };
            let (key, value) =
                (bytes(message.key, message.key_len), bytes(message.payload, message.len));
            Fetched::Record(Record {
                partition,
                offset,
                millis: (millis >= 0).then_some(millis),
                key,
                value,
                // SAFETY: the caller's promise is the one that this needs.
                headers: unsafe { RecordHeaders::of(message) },
            })
        }
        RDKafkaRespErr::RD_KAFKA_RESP_ERR__PARTITION_EOF => Fetched::End { partition, offset },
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
            Fetched::BadBatch(BadBatch { partition, base_offset, offset, cause })
        }
    }
}
