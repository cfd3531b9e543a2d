//! A topic's id, which tells it from an earlier topic of its name. rdkafka has no safe call for it.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as native;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

/// `None` if the topic is missing, or the broker is silent or too old to give ids. It blocks.
pub(super) fn ask<C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topic: &str,
    patience: Duration,
) -> Option<String> {
    let topic = CString::new(topic).ok()?;
    let (client, millis) = (consumer.client().native_ptr(), patience.as_millis().max(1) as i32);
    // SAFETY: the client and the name are alive. The request copies `topics` and `options`, and
    // keeps its own reference to the queue. Each thing made here is destroyed once, and
    // destroying a null event does nothing.
    unsafe {
        let operation = native::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
        let options = native::rd_kafka_AdminOptions_new(client, operation);
        native::rd_kafka_AdminOptions_set_request_timeout(options, millis, ptr::null_mut(), 0);
        let topics = native::rd_kafka_TopicCollection_of_topic_names(&mut topic.as_ptr(), 1);
        let queue = native::rd_kafka_queue_new(client);
        native::rd_kafka_DescribeTopics(client, topics, options, queue);
        let event = native::rd_kafka_queue_poll(queue, millis);
        let id = read(event);
        native::rd_kafka_event_destroy(event);
        native::rd_kafka_queue_destroy(queue);
        native::rd_kafka_TopicCollection_destroy(topics);
        native::rd_kafka_AdminOptions_destroy(options);
        id
    }
}

/// # Safety
///
/// `event` must be null or alive.
unsafe fn read(event: *mut native::rd_kafka_event_t) -> Option<String> {
    // SAFETY: each pointer is checked before it is used, and lives as long as the event.
    unsafe {
        let result = native::rd_kafka_event_DescribeTopics_result(event.as_mut()?).as_ref()?;
        let mut count = 0;
        let topics = native::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        if count == 0 || !native::rd_kafka_TopicDescription_error(*topics).is_null() {
            return None;
        }
        let id = native::rd_kafka_TopicDescription_topic_id(*topics).as_ref()?;
        let high = native::rd_kafka_Uuid_most_significant_bits(id);
        let low = native::rd_kafka_Uuid_least_significant_bits(id);
        ((high, low) != (0, 0)).then(|| format!("{high:016x}{low:016x}"))
    }
}
