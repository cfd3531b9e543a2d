//! Takes records from librdkafka many at a time.
//!
//! `BaseConsumer::poll` reads the clock several times and allocates for every record. Here the
//! partitions are forwarded to a queue of their own, which is read in batches, while `poll` goes
//! on serving the group's events. So a consumer that leaves this queue alone stays in its group,
//! and librdkafka stops fetching once the queue is full: that is the source's back-pressure.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::bindings as native;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::types::RDKafkaRespErr;

/// Enough to spread the cost of a call, and few enough to stay in the processor's cache.
const BATCH: usize = 512;

pub(super) struct Record<'a> {
    pub partition: i32,
    pub offset: i64,
    pub millis: Option<i64>,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

pub(super) enum Fetched<'a> {
    Record(Record<'a>),
    /// Everything before `offset` has been delivered, and there is no more as yet.
    End {
        partition: i32,
        offset: i64,
    },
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

    /// Waits up to `timeout` for a full batch, and visits what came. Returns whether any did.
    pub(super) fn take(&self, timeout: Duration, mut visit: impl FnMut(Fetched<'_>)) -> bool {
        let mut messages = [ptr::null_mut(); BATCH];
        let (queue, timeout) = (self.queue.as_ptr(), timeout.as_millis() as i32);
        // SAFETY: the queue is alive, and `messages` has room for as many as are asked for.
        let count = unsafe {
            native::rd_kafka_consume_batch_queue(queue, timeout, messages.as_mut_ptr(), BATCH)
        };
        for &message in &messages[..count.max(0) as usize] {
            // SAFETY: each of these messages is ours until it is destroyed, once, and `visit`
            // cannot keep what it borrows from one.
            unsafe {
                visit(read(&*message));
                native::rd_kafka_message_destroy(message);
            }
        }
        count > 0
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
            })
        }
        RDKafkaRespErr::RD_KAFKA_RESP_ERR__PARTITION_EOF => Fetched::End { partition, offset },
        // SAFETY: a message with an error has a text, which lives as long as the message.
        _ => Fetched::Error(
            unsafe { CStr::from_ptr(native::rd_kafka_message_errstr(message)) }
                .to_string_lossy()
                .into(),
        ),
    }
}
