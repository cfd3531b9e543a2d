//! A topic's id, which tells it from an earlier topic of its name. rdkafka has no safe call for it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as native;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

/// By name.
pub(super) type TopicIds = BTreeMap<String, String>;

/// A topic is left out if it is missing, or the broker is silent or too old to give ids. It blocks.
pub(super) fn ask<'a, C: ConsumerContext>(
    consumer: &BaseConsumer<C>,
    topics: impl IntoIterator<Item = &'a String>,
    patience: Duration,
) -> TopicIds {
    let names = Vec::from_iter(topics.into_iter().filter_map(|it| CString::new(it.as_str()).ok()));
    let (mut pointers, mut ids) =
        (Vec::from_iter(names.iter().map(|it| it.as_ptr())), TopicIds::new());
    if names.is_empty() {
        return ids;
    }
    let (client, millis) = (consumer.client().native_ptr(), patience.as_millis().max(1) as i32);
    // SAFETY: the client and the names are alive. The request copies `topics` and `options`, and
    // keeps its own reference to the queue. Each thing made here is destroyed once, and
    // destroying a null event does nothing.
    unsafe {
        let operation = native::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_DESCRIBETOPICS;
        let options = native::rd_kafka_AdminOptions_new(client, operation);
        native::rd_kafka_AdminOptions_set_request_timeout(options, millis, ptr::null_mut(), 0);
        let topics =
            native::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        let queue = native::rd_kafka_queue_new(client);
        native::rd_kafka_DescribeTopics(client, topics, options, queue);
        let event = native::rd_kafka_queue_poll(queue, millis);
        read(event, &mut ids);
        native::rd_kafka_event_destroy(event);
        native::rd_kafka_queue_destroy(queue);
        native::rd_kafka_TopicCollection_destroy(topics);
        native::rd_kafka_AdminOptions_destroy(options);
    }
    ids
}

/// # Safety
///
/// `event` must be null or alive.
unsafe fn read(event: *mut native::rd_kafka_event_t, ids: &mut TopicIds) -> Option<()> {
    // SAFETY: each pointer is checked before it is used, and lives as long as the event.
    unsafe {
        let result = native::rd_kafka_event_DescribeTopics_result(event.as_mut()?).as_ref()?;
        let mut count = 0;
        let topics = native::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        for topic in (0..count).map(|at| *topics.add(at)) {
            if !native::rd_kafka_TopicDescription_error(topic).is_null() {
                continue;
            }
            let id = native::rd_kafka_TopicDescription_topic_id(topic).as_ref()?;
            let high = native::rd_kafka_Uuid_most_significant_bits(id);
            let low = native::rd_kafka_Uuid_least_significant_bits(id);
            if (high, low) != (0, 0) {
                let name = CStr::from_ptr(native::rd_kafka_TopicDescription_name(topic));
                ids.insert(name.to_string_lossy().into(), format!("{high:016x}{low:016x}"));
            }
        }
    }
    Some(())
}
