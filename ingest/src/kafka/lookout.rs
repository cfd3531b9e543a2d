//! Notices a topic that was deleted and made again, in which the old offsets mean nothing.
//!
//! A source's progress holds the id of the topic that its group's commits belong to. Each write
//! first asks for the id, so that no record of a new topic is taken for one of the old.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::{Offset, error::KafkaError};

use super::topic::{self, Quiet, Unanswered};
use super::{BROKER_PATIENCE, SourceSettings, topic_id};

pub(super) struct Lookout {
    topic: String,
    /// A client of its own, since on the member's a question would wait behind a fetch.
    client: BaseConsumer<Quiet>,
}

impl Lookout {
    pub(super) fn new(settings: &SourceSettings) -> Result<Self, KafkaError> {
        let mut config = settings.config(0);
        config.remove("group.id").remove("group.instance.id");
        Ok(Self { topic: settings.topic.clone(), client: config.create_with_context(Quiet)? })
    }

    /// The topic's id, if the broker gives one and it is not `known`. It blocks. Silence loses
    /// nothing: whenever a new id is heard, the topic is read from its start.
    pub(super) fn new_id(&self, known: Option<&str>) -> Option<String> {
        // Unread, its complaints about connections would pile up.
        while self.client.poll(Duration::ZERO).is_some() {}
        let id = topic_id::ask(&self.client, &self.topic, BROKER_PATIENCE / 2);
        id.filter(|id| Some(id.as_str()) != known)
    }

    /// Moves the commits of `member`'s group to the start of every partition.
    pub(super) fn rewind<C: ConsumerContext>(
        &self,
        member: &BaseConsumer<C>,
    ) -> Result<(), Unanswered> {
        let starts =
            topic::partitions(&self.client, &self.topic, Offset::Offset(0), BROKER_PATIENCE)?;
        Ok(member.commit(&starts, CommitMode::Sync)?)
    }
}
