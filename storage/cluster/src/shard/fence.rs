//! Keeps a consumer that has lost a partition from undoing what the next one wrote.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Says which consumer a write comes from. Whoever gains a partition must have a higher epoch than
/// whoever had it before.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fence {
    pub source: u32,
    pub epoch: u64,
    pub partitions: Vec<i32>,
}

/// The highest epoch that has written from each source's each partition, sorted by those two.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Fences(Vec<((u32, i32), u64)>);

impl Fences {
    fn position(&self, key: (u32, i32)) -> std::result::Result<usize, usize> {
        self.0.binary_search_by_key(&key, |known| known.0)
    }

    /// Refuses an overtaken writer, and otherwise records its epoch.
    pub fn pass(&mut self, fence: &Fence) -> Result<()> {
        let keys = || fence.partitions.iter().map(|&partition| (fence.source, partition));
        let highest = keys().filter_map(|key| Some(self.0[self.position(key).ok()?].1)).max();
        if let Some(epoch) = highest.filter(|&highest| highest > fence.epoch) {
            return Err(Error::Fenced { epoch });
        }
        keys().for_each(|key| self.raise(key, fence.epoch));
        Ok(())
    }

    fn raise(&mut self, key: (u32, i32), epoch: u64) {
        match self.position(key) {
            Ok(at) => self.0[at].1 = epoch.max(self.0[at].1),
            Err(at) => self.0.insert(at, (key, epoch)),
        }
    }
}
