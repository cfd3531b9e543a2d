//! Why a partition waits while the others go on, and how the user is told.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::letter_quota::QuotaError;
use super::progress::TopicPartition;
use super::record::Source;

/// A place in a topic. It is written `TOPIC/PARTITION@OFFSET`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicOffset {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
}

impl TopicOffset {
    pub(crate) fn key(&self) -> TopicPartition {
        TopicPartition::new(&self.topic, self.partition)
    }
}

impl fmt::Display for TopicOffset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}@{}", self.topic, self.partition, self.offset)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stall {
    pub at: TopicOffset,
    pub cause: Cause,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Cause {
    /// A batch cannot be read, for this reason of librdkafka's.
    Corrupt(String),
    /// A record's dead letters, of so many bytes, cannot be kept.
    DeadLetters(u64, QuotaError),
}

/// The user's command to give up the corrupt batch that a partition waits `at`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Skip {
    pub at: TopicOffset,
    pub resume_at: i64,
}

impl Stall {
    pub fn is_corrupt_at(&self, at: &TopicOffset) -> bool {
        self.at == *at && matches!(self.cause, Cause::Corrupt(_))
    }

    pub fn describe(&self, source: &Source) -> String {
        let TopicOffset { topic, partition, offset } = &self.at;
        format!(
            "partition {partition} of {topic} waits at offset {offset}, where {}",
            self.why(source)
        )
    }

    /// The cause and the remedy.
    pub fn why(&self, Source { name, collection, .. }: &Source) -> String {
        let (at, letters) = (&self.at, collection.rejected());
        match &self.cause {
            Cause::Corrupt(cause) => format!(
                "a batch is corrupt ({cause}); repair the broker's log, or give up that batch with \
                 `sonde source skip {name} {at}`"
            ),
            Cause::DeadLetters(_, QuotaError::Full { max_bytes }) => format!(
                "a message is rejected and {letters} is full, at its cap of {max_bytes} bytes; \
                 make room with `sonde rejected replay {collection}` or `sonde delete {letters} \
                 --filter JSON`, raise the cap with `sonde rejected cap {collection} SIZE`, or \
                 give up the oldest letters with `sonde rejected cap {collection} --when-full \
                 drop-oldest`"
            ),
            Cause::DeadLetters(_, QuotaError::Unmeasured { cause }) => {
                format!("a message is rejected and its dead letter cannot be kept yet: {cause}")
            }
        }
    }

    /// A sentence for each corrupt batch. Dead letters have one remedy, which is given once.
    pub fn describe_all<'a>(all: impl Iterator<Item = &'a Self>, source: &Source) -> Vec<String> {
        let (corrupt, held): (Vec<_>, Vec<_>) =
            all.partition(|stall| matches!(stall.cause, Cause::Corrupt(_)));
        let described = corrupt.iter().chain(held.first()).map(|stall| stall.describe(source));
        let others = (held.len() > 1)
            .then(|| format!("{} partitions in all wait for room for dead letters", held.len()));
        described.chain(others).collect()
    }
}
