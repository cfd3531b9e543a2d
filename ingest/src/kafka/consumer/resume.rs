//! Where the new owner of a partition reads on from, and with which counters.

use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use tokio::runtime::Handle;

use super::partition::Partition;
use crate::kafka::client::{BROKER_TIMEOUT, Partitions, TopicPartition, topics};
use crate::kafka::commits::{self, Commit, Commits};
use crate::kafka::watcher::TopicWatcher;
use crate::source::member::Member;
use crate::source::progress::{Progress, ProgressMap};
use crate::source::write::Interrupt;

/// Loads the state of newly assigned partitions. If a commit is missing or is of an earlier topic,
/// it commits the right offset and has the session rejoin. Each owner resets only its own
/// partitions, so none needs to know what the others have seen.
pub fn load<'a>(
    member: &'a Member,
    consumer: &BaseConsumer<impl ConsumerContext>,
    watcher: &TopicWatcher,
    assigned: Partitions,
) -> Result<Vec<Partition<'a>>, Interrupt> {
    let unreachable = |error| format!("cannot reach the group's commits: {error}");
    let committed = commits::fetch(consumer, &assigned, &member.label, BROKER_TIMEOUT);
    let committed = committed.map_err(unreachable)?;
    let mut known = member.entry.progress();
    known.merge(commits::progress(&committed));
    let ids = watcher.topic_ids(topics(&assigned));

    let mut partitions = Vec::new();
    let mut resets = Commits::new();
    for key in assigned {
        let topic = &key.topic;
        let id = ids.get(topic).cloned();
        let commit = committed.get(&key);
        let (progress, reset) = plan(&key, commit, &known, id.as_deref())
            .ok_or_else(|| format!("the broker did not give the id of the topic {topic:?}"))?;
        if let Some(offset) = reset {
            resets.insert(key.clone(), Commit { offset, progress: Some(progress.clone()) });
        }
        let position = commit.map(|commit| commit.offset);
        partitions.push(Partition::new(&member.source, key, id, position, progress));
    }
    let rewound = resets.iter().filter(|(_, commit)| commit.offset == 0);
    for topic in topics(&rewound.map(|(key, _)| key.clone()).collect()) {
        let source = &member.source.name;
        tracing::warn!(source, topic, "the topic is new, and is read from its start");
    }
    if !resets.is_empty() {
        // This comes before the catalog's copy, so that a crash in between only repeats it.
        let list = commits::to_list(&resets, &member.label).map_err(unreachable)?;
        consumer.commit(&list, CommitMode::Sync).map_err(unreachable)?;
    }
    member.entry.add_progress(partitions.iter().map(|it| (it.key.clone(), it.progress.clone())));
    Handle::current().block_on(member.entry.save_progress());
    if resets.is_empty() { Ok(partitions) } else { Err(Interrupt::Rejoin) }
}

/// A partition's progress, and the offset to reset it to if its commit will not do. Returns `None`
/// if there is no `topic_id` although the broker has given one before.
fn plan(
    key: &TopicPartition,
    commit: Option<&Commit>,
    known: &ProgressMap,
    topic_id: Option<&str>,
) -> Option<(Progress, Option<i64>)> {
    let before = known.0.get(key);
    let mut progress = before.cloned().unwrap_or_default();
    match topic_id {
        Some(id) => progress.move_to(id),
        None if known.has_id(&key.topic) => return None,
        None => {}
    }
    let reset = match commit {
        Some(commit) if commit.is_stale(before, topic_id) => Some(0),
        Some(commit) => {
            progress.begin_at(commit.offset);
            None
        }
        // The source is new and has a start, or its group has been deleted or has expired.
        None => Some(progress.next).filter(|&next| next > 0),
    };
    Some((progress, reset))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::progress::Counters;

    fn counted(mut progress: Progress, topic: &str, records: i64) -> Progress {
        progress.move_to(topic);
        for offset in 0..records {
            progress.count(offset, None, Counters { stored: 1, ..Counters::default() });
        }
        progress
    }

    #[test]
    fn the_furthest_counters_go_on_and_only_offsets_of_an_earlier_topic_are_rewound() {
        let old = |records| counted(Progress::default(), "old", records);
        let new = |records| counted(old(5), "new", records);
        let commit = |progress| Some(Commit { offset: 3, progress });
        let key = TopicPartition::new("t", 0);
        for (saved, commit, expected) in [
            // The catalog is behind the commit.
            (old(5), commit(Some(new(3))), (new(3), None)),
            // A consumer of the old topic committed after the rewind.
            (new(2), commit(Some(old(9))), (new(2), Some(0))),
            // Someone else's, before the rewind and after it.
            (old(5), commit(None), (new(0), Some(0))),
            (new(2), commit(None), (new(2), None)),
            // The group has no commit.
            (old(5), None, (new(0), None)),
            (new(2), None, (new(2), Some(2))),
        ] {
            let mut known = ProgressMap([(key.clone(), saved)].into());
            known.merge(commit.iter().filter_map(|it| Some((key.clone(), it.progress.clone()?))));
            assert_eq!(plan(&key, commit.as_ref(), &known, Some("new")), Some(expected));
            assert_eq!(plan(&key, commit.as_ref(), &known, None), None);
        }
        assert_eq!(plan(&key, None, &ProgressMap::default(), Some("new")).unwrap().1, None);
    }
}
