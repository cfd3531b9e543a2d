//! Keeps a consumer that has lost a partition from undoing what the next one wrote.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::ids::Epoch;

/// One of those that a source reads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Partition {
    /// Of the source's only topic.
    Number(i32),
    /// Of one of the topics that its pattern matches.
    Of(String, i32),
}

/// Says which consumer a write comes from, and which partitions its records do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fence {
    pub source: u32,
    pub epoch: Epoch,
    pub partitions: Vec<Partition>,
}

/// The highest epoch that has written from each partition of each source, sorted by those two.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Fences(Vec<((u32, Partition), Epoch)>);

impl Fences {
    fn position(&self, key: &(u32, Partition)) -> std::result::Result<usize, usize> {
        self.0.binary_search_by(|known| known.0.cmp(key))
    }

    /// Refuses an overtaken writer, and otherwise records its epoch.
    pub fn check(&mut self, fence: &Fence) -> Result<()> {
        let keys = || fence.partitions.iter().map(|partition| (fence.source, partition.clone()));
        let highest = keys().filter_map(|key| Some(self.0[self.position(&key).ok()?].1)).max();
        if let Some(epoch) = highest.filter(|&highest| highest > fence.epoch) {
            return Err(Error::Fenced { epoch });
        }
        keys().for_each(|key| self.raise(key, fence.epoch));
        Ok(())
    }

    /// Takes on another shard's, with its chunk.
    pub fn absorb(&mut self, other: Self) {
        other.0.into_iter().for_each(|(key, epoch)| self.raise(key, epoch));
    }

    fn raise(&mut self, key: (u32, Partition), epoch: Epoch) {
        match self.position(&key) {
            Ok(at) => self.0[at].1 = epoch.max(self.0[at].1),
            Err(at) => self.0.insert(at, (key, epoch)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_owner_of_the_same_partition_fences_a_writer() {
        let mut fences = Fences::default();
        let mut passes = |source, (era, generation, turn), partitions: &[i32]| {
            let epoch = Epoch { era, generation, turn };
            let partitions = partitions.iter().copied().map(Partition::Number).collect();
            fences.check(&Fence { source, epoch, partitions }).is_ok()
        };
        assert!(passes(1, (0, 5, 20), &[0, 1]) && passes(1, (0, 5, 20), &[1]));
        assert!(!passes(1, (0, 5, 19), &[1]) && !passes(1, (0, 4, 99), &[2, 0]));
        assert!(passes(1, (0, 3, 0), &[2]), "a refused write must leave no mark");
        assert!(passes(2, (0, 1, 0), &[0]));
        assert!(passes(1, (1, 1, 0), &[0]) && !passes(1, (0, 6, 99), &[0]));
    }

    #[test]
    fn stored_fences_tell_topics_apart_and_may_name_none() {
        let epoch = |generation| Epoch { era: 0, generation, turn: 0 };
        let stored = bson::doc! { "all": [[[1, 0], bson::serialize_to_bson(&epoch(5)).unwrap()]] };
        let mut stored = stored.to_vec().unwrap();
        let mut passes = |generation, partition| {
            let mut state: std::collections::BTreeMap<String, Fences> =
                bson::deserialize_from_slice(&stored).unwrap();
            let fence = Fence { source: 1, epoch: epoch(generation), partitions: vec![partition] };
            let outcome = state.get_mut("all").unwrap().check(&fence);
            stored = bson::serialize_to_vec(&state).unwrap();
            outcome.is_ok()
        };
        let of = |topic: &str| Partition::Of(topic.into(), 0);
        assert!(!passes(4, Partition::Number(0)));
        assert!(passes(3, of("a")) && passes(2, of("b")) && !passes(2, of("a")));
    }
}
