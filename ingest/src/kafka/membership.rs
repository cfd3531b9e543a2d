//! A consumer's place in its group. rdkafka has no safe call for it.
#![allow(unsafe_code)]

use rdkafka::bindings as native;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

#[derive(Default)]
pub(super) struct Membership {
    pub generation: Option<i32>,
    /// It has joined, and has not yet sent its goodbye.
    pub is_member: bool,
}

impl Membership {
    pub(super) fn of<C: ConsumerContext>(consumer: &BaseConsumer<C>) -> Self {
        // SAFETY: the client is alive. The metadata is a copy of our own, which is checked before
        // it is used and destroyed once, and the member's id is a C string that lives as long.
        unsafe {
            let metadata = native::rd_kafka_consumer_group_metadata(consumer.client().native_ptr());
            if metadata.is_null() {
                return Self::default();
            }
            let generation = native::rd_kafka_consumer_group_metadata_generation_id(metadata);
            let id = native::rd_kafka_consumer_group_metadata_member_id(metadata);
            let is_member = id.as_ref().is_some_and(|&first| first != 0);
            native::rd_kafka_consumer_group_metadata_destroy(metadata);
            Self { generation: (generation >= 0).then_some(generation), is_member }
        }
    }
}
