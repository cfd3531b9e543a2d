//! Where a new owner of partitions reads on from, and with which counters.

use super::commits::Commit;
use super::progress::{Furthest, Progress};

/// Of one topic.
pub(super) struct Takeover {
    pub topic: String,
    pub topic_id: Option<String>,
    /// Each one's number, committed offset and progress.
    pub partitions: Vec<(i32, Option<i64>, Progress)>,
    /// These must be committed first, since the group's own are missing or of an earlier topic.
    /// Each owner moves only its own partitions, so none needs to know what the others have seen.
    pub moves: Vec<Commit>,
}

impl Takeover {
    /// `furthest` includes the commits' notes. Returns `None` if there is no `topic_id` although
    /// the broker has given one before.
    pub(super) fn plan(
        topic: &str,
        partitions: &[i32],
        commits: &[Commit],
        furthest: &Furthest,
        topic_id: Option<String>,
    ) -> Option<Self> {
        let id = topic_id.as_deref();
        if id.is_none() && furthest.has_id(topic) {
            return None;
        }
        let (mut taken, mut moves) = (Vec::new(), Vec::new());
        for &partition in partitions {
            let before = furthest.get(topic, partition);
            let commit = commits.iter().find(|it| it.partition == partition && it.topic == topic);
            let mut progress = before.cloned().unwrap_or_default();
            id.into_iter().for_each(|id| progress.move_to(id));
            let offset = match commit {
                Some(commit) => commit.is_stale(before, id).then_some(0),
                // The source is new and has a start, or its group has been deleted or has expired.
                None => Some(progress.next()).filter(|&next| next > 0),
            };
            if let (Some(commit), None) = (commit, offset) {
                progress.begin_at(commit.offset);
            }
            if let Some(offset) = offset {
                let (topic, progress) = (topic.into(), Some(progress.clone()));
                moves.push(Commit { topic, partition, offset, progress });
            }
            taken.push((partition, commit.map(|commit| commit.offset), progress));
        }
        Some(Self { topic: topic.into(), topic_id, partitions: taken, moves })
    }
}

#[cfg(test)]
mod tests {
    use super::super::progress::Counters;
    use super::*;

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
        let commit =
            |partition, progress| Commit { topic: "t".into(), partition, offset: 3, progress };
        let mut known = Furthest::default();
        (0..)
            .zip([old(5), new(2), old(5), new(2), old(5), new(2)])
            .for_each(|(at, it)| known.offer("t", at, it));
        let commits = [
            // The catalog is behind the commit.
            commit(0, Some(new(3))),
            // A consumer of the old topic committed after the rewind.
            commit(1, Some(old(9))),
            // Someone else's, before the rewind and after it.
            commit(2, None),
            commit(3, None),
        ];
        known.read_notes(&commits);
        let all = [0, 1, 2, 3, 4, 5, 6];
        let takeover = Takeover::plan("t", &all, &commits, &known, Some("new".into())).unwrap();
        let moves = Vec::from_iter(takeover.moves.iter().map(|it| (it.partition, it.offset)));
        assert_eq!(moves, [(1, 0), (2, 0), (5, 2)]);
        let progress = Vec::from_iter(takeover.partitions.into_iter().map(|it| it.2));
        assert_eq!(progress[..6], [new(3), new(2), new(0), new(2), new(0), new(2)]);
        assert!(Takeover::plan("t", &all, &commits, &known, None).is_none());
    }
}
