//! The group's committed offsets, each with its partition's progress as metadata.
//!
//! The metadata takes the counters to the partition's next owner together with the offset, even
//! while the catalog is down, and says which topic id the offset belongs to. It reads `LABEL JSON`:
//! the source's label comes first, since an earlier source may have used the same group.

use std::collections::BTreeMap;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::{Offset, TopicPartitionList};

use super::client::{Partitions, TopicPartition, list};
use crate::source::progress::Progress;

pub type Commits = BTreeMap<TopicPartition, Commit>;

pub struct Commit {
    pub offset: i64,
    /// `None` if someone else made the commit, as when offsets are reset.
    pub progress: Option<Progress>,
}

impl Commit {
    /// Whether it is for another topic than `id`. If it has no progress to tell, `known` decides.
    pub fn is_stale(&self, known: Option<&Progress>, id: Option<&str>) -> bool {
        self.progress.as_ref().or(known).is_some_and(|progress| progress.is_stale(id))
    }
}

pub fn progress(commits: &Commits) -> impl Iterator<Item = (TopicPartition, Progress)> {
    commits.iter().filter_map(|(key, commit)| Some((key.clone(), commit.progress.clone()?)))
}

pub fn to_list(commits: &Commits, label: &str) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for (key, commit) in commits {
        let mut element = list.add_partition(&key.topic, key.partition);
        element.set_offset(Offset::Offset(commit.offset))?;
        let json = serde_json::to_string(&commit.progress).unwrap_or_default();
        element.set_metadata(format!("{label} {json}"));
    }
    Ok(list)
}

/// The commits of those `partitions` that have one. It blocks.
pub fn fetch(
    consumer: &BaseConsumer<impl ConsumerContext>,
    partitions: &Partitions,
    label: &str,
    timeout: Duration,
) -> KafkaResult<Commits> {
    let committed = consumer.committed_offsets(list(partitions, Offset::Invalid)?, timeout)?;
    let mut commits = Commits::new();
    for element in committed.elements() {
        element.error()?;
        if let Offset::Offset(offset) = element.offset() {
            let own = element.metadata().split_once(' ').filter(|(author, _)| *author == label);
            let progress = own.and_then(|(_, json)| serde_json::from_str(json).ok());
            commits.insert(TopicPartition::of(&element), Commit { offset, progress });
        }
    }
    Ok(commits)
}
