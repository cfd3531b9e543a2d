//! Where a new owner of partitions reads on from, and with which counters.

use super::commits::Commit;
use super::progress::{Furthest, Progress};

pub(super) struct Takeover {
    pub topic_id: Option<String>,
    pub partitions: Vec<(i32, Progress)>,
    /// These must be committed first, since the group's own are of an earlier topic. Each owner
    /// rewinds only its own partitions, so none needs to know what the others have seen.
    pub rewinds: Vec<Commit>,
}

impl Takeover {
    /// Returns `None` if there is no `topic_id` although the broker has given one before.
    pub(super) fn plan(
        partitions: &[i32],
        commits: &[Commit],
        known: &Furthest,
        topic_id: Option<String>,
    ) -> Option<Self> {
        let (id, mut furthest) = (topic_id.as_deref(), known.clone());
        for commit in commits {
            commit.progress.iter().for_each(|note| furthest.offer(commit.partition, note.clone()));
        }
        if id.is_none() && furthest.values().any(|progress| progress.topic_id().is_some()) {
            return None;
        }
        let is_remade = furthest.values().any(|any| any.has_moved() || any.is_stale(id));
        let (mut taken, mut rewinds) = (Vec::new(), Vec::new());
        for &partition in partitions {
            let before = furthest.get(partition);
            let must_rewind = match commits.iter().find(|commit| commit.partition == partition) {
                Some(commit) => commit.is_stale(before, id),
                // `auto.offset.reset` might skip the beginning of the new topic.
                None => before.map_or(is_remade, |before| before.is_stale(id)),
            };
            let mut progress = before.cloned().unwrap_or_default();
            id.into_iter().for_each(|id| progress.move_to(id));
            if must_rewind {
                rewinds.push(Commit { partition, offset: 0, progress: Some(progress.clone()) });
            }
            taken.push((partition, progress));
        }
        Some(Self { topic_id, partitions: taken, rewinds })
    }

    /// The progress that goes beyond what is `known`.
    pub(super) fn news(&self, known: &Furthest) -> Furthest {
        let mut news = Furthest::default();
        self.partitions.iter().for_each(|(number, progress)| news.offer(*number, progress.clone()));
        news.subtract(known);
        news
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
        let commit = |partition, progress| Commit { partition, offset: 3, progress };
        let mut known = Furthest::default();
        (0..)
            .zip([old(5), new(2), old(5), new(2), old(5)])
            .for_each(|(at, it)| known.offer(at, it));
        let commits = [
            // The catalog is behind the commit.
            commit(0, Some(new(3))),
            // A consumer of the old topic committed after the rewind.
            commit(1, Some(old(9))),
            // Someone else's, before the rewind and after it.
            commit(2, None),
            commit(3, None),
        ];
        let all = [0, 1, 2, 3, 4, 5];
        let takeover = Takeover::plan(&all, &commits, &known, Some("new".into())).unwrap();
        assert_eq!(Vec::from_iter(takeover.rewinds.iter().map(|it| it.partition)), [1, 2, 4, 5]);
        let expected = [new(3), new(2), new(0), new(2), new(0)];
        assert_eq!(takeover.partitions[..5], Vec::from_iter((0..5).zip(expected)));
        assert!(Takeover::plan(&all, &commits, &known, None).is_none());
    }
}
