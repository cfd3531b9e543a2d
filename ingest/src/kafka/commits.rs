//! The group's commits, each with a note of its partition's progress.
//!
//! The note takes the counters to the partition's next owner together with the offset, even while
//! the catalog is down, and says which topic of its name the offset belongs to.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaError;
use rdkafka::{Offset, TopicPartitionList};

use super::progress::Progress;
use super::topic::{self, Partitions};

pub(super) struct Commit {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// `None` if someone else made the commit, as when offsets are reset.
    pub progress: Option<Progress>,
}

impl Commit {
    /// Whether it is known to be for another topic than `id`. With no note, `known` decides.
    pub(super) fn is_stale(&self, known: Option<&Progress>, id: Option<&str>) -> bool {
        self.progress.as_ref().or(known).is_some_and(|progress| progress.is_stale(id))
    }
}

#[derive(Clone)]
pub(super) struct Commits {
    /// Begins each note, since an earlier source may have used the same group.
    pub label: String,
}

impl Commits {
    pub(super) fn list(&self, commits: &[Commit]) -> Result<TopicPartitionList, KafkaError> {
        let mut list = TopicPartitionList::new();
        for Commit { topic, partition, offset, progress } in commits {
            let mut element = list.add_partition(topic, *partition);
            element.set_offset(Offset::Offset(*offset))?;
            let note = serde_json::to_string(progress).unwrap_or_default();
            element.set_metadata(format!("{} {note}", self.label));
        }
        Ok(list)
    }

    /// The commits of those `partitions` that have one. It blocks.
    pub(super) fn fetch<C: ConsumerContext>(
        &self,
        consumer: &BaseConsumer<C>,
        partitions: &Partitions,
        patience: Duration,
    ) -> Result<Vec<Commit>, KafkaError> {
        let list = topic::list(partitions, Offset::Invalid)?;
        let mut commits = Vec::new();
        for element in consumer.committed_offsets(list, patience)?.elements() {
            element.error()?;
            if let Offset::Offset(offset) = element.offset() {
                let note = element.metadata().split_once(' ').filter(|note| note.0 == self.label);
                let progress = note.and_then(|note| serde_json::from_str(note.1).ok());
                let (topic, partition) = (element.topic().into(), element.partition());
                commits.push(Commit { topic, partition, offset, progress });
            }
        }
        Ok(commits)
    }
}
