//! Calls of librdkafka that the rdkafka crate does not wrap.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr;
use std::time::Duration;

use rdkafka::bindings as native;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

/// A topic's id tells it from an earlier topic of the same name. The key is the name.
pub type TopicIds = BTreeMap<String, String>;

/// A consumer's place in its group.
#[derive(Default)]
pub struct Membership {
    pub generation: Option<i32>,
    /// The consumer has joined, and has not yet sent its LeaveGroup.
    pub is_member: bool,
}

pub fn membership(consumer: &BaseConsumer<impl ConsumerContext>) -> Membership {
    // SAFETY: the client is alive. The metadata is a copy of our own, which is checked before it is
    // used and destroyed once, and the member's id is a C string that lives as long.
    unsafe {
        let metadata = native::rd_kafka_consumer_group_metadata(consumer.client().native_ptr());
        if metadata.is_null() {
            return Membership::default();
        }
        let generation = native::rd_kafka_consumer_group_metadata_generation_id(metadata);
        let id = native::rd_kafka_consumer_group_metadata_member_id(metadata);
        let is_member = id.as_ref().is_some_and(|&first| first != 0);
        native::rd_kafka_consumer_group_metadata_destroy(metadata);
        Membership { generation: (generation >= 0).then_some(generation), is_member }
    }
}

/// Gives a client its token for `OAUTHBEARER`, which is valid until `expires`, in milliseconds since
/// 1970. `extensions` are names and values in turn.
pub fn set_token(
    consumer: &BaseConsumer<impl ConsumerContext>,
    token: &str,
    expires: i64,
    extensions: &[String],
) -> Result<(), String> {
    let c_string = |text: &str| CString::new(text).map_err(|_| "it holds a NUL".to_owned());
    let token = c_string(token)?;
    let extensions: Vec<_> = extensions.iter().map(|it| c_string(it)).collect::<Result<_, _>>()?;
    let mut pointers = Vec::from_iter(extensions.iter().map(|it| it.as_ptr()));
    let mut why = [0_u8; 256];
    // SAFETY: the client and the strings are alive, and are copied. The error fits in `why`.
    let code = unsafe {
        native::rd_kafka_oauthbearer_set_token(
            consumer.client().native_ptr(),
            token.as_ptr(),
            expires,
            c"sonde".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            why.as_mut_ptr().cast(),
            why.len(),
        )
    };
    match code {
        native::rd_kafka_resp_err_t::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        _ => Err(CStr::from_bytes_until_nul(&why).unwrap_or_default().to_string_lossy().into()),
    }
}

/// A topic is left out if it is missing, or the broker is silent or too old to give ids. It blocks.
pub fn topic_ids<'a>(
    consumer: &BaseConsumer<impl ConsumerContext>,
    topics: impl IntoIterator<Item = &'a str>,
    timeout: Duration,
) -> TopicIds {
    let names = Vec::from_iter(topics.into_iter().filter_map(|it| CString::new(it).ok()));
    let mut pointers = Vec::from_iter(names.iter().map(|it| it.as_ptr()));
    let mut ids = TopicIds::new();
    if names.is_empty() {
        return ids;
    }
    let client = consumer.client().native_ptr();
    let millis = timeout.as_millis().max(1) as i32;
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
        read_topic_ids(event, &mut ids);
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
unsafe fn read_topic_ids(event: *mut native::rd_kafka_event_t, ids: &mut TopicIds) -> Option<()> {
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
