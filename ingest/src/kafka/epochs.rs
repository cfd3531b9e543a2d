//! Gives each owner of a partition a higher [`Epoch`] than the last, so that the shards can refuse
//! a consumer that was paused with a write in hand.
//!
//! The order comes from the group's generation, which the broker gives with the partitions. A
//! number claimed afterwards would not do: the old owner might be paused before its claim.
//!
//! A group that is deleted or expires counts from 1 again, and would be fenced for good. That
//! shows when a fenced consumer joins afresh and is still below the one that fenced it, and it then
//! ends the source's era. The era is read before joining and checked after, so that an old
//! generation never passes under a new era.

use bson::DateTime;
use sonde_cluster::clock::Instant;
use sonde_cluster::{Epoch, Router};

use super::CATALOG_PATIENCE;
use crate::Source;

pub(super) struct Epochs {
    router: Router,
    source: u32,
    /// That of the session.
    era: u32,
    turn: i64,
    fenced_by: Option<Epoch>,
}

impl Epochs {
    pub(super) fn new(router: Router, source: u32) -> Self {
        Self { router, source, era: 0, turn: 0, fenced_by: None }
    }

    fn latest_era(&self) -> u32 {
        let catalog = self.router.catalog();
        let source = catalog.records::<Source>().find(|source| source.id == self.source);
        let recorded = source.map_or(0, |source| source.era);
        recorded.max(self.era).max(self.fenced_by.map_or(0, |epoch| epoch.era))
    }

    /// Call it before joining the group.
    pub(super) fn begin_session(&mut self) {
        self.era = self.latest_era();
    }

    /// Call it between sessions.
    pub(super) fn note_fence(&mut self, epoch: Epoch) {
        self.fenced_by = Some(epoch);
    }

    /// The epoch for partitions given in `generation`, or `None` if it takes a new session to get
    /// one. It refreshes the cached catalog.
    pub(super) async fn next(&mut self, generation: i32) -> Result<Option<Epoch>, String> {
        let briefly = || self.router.until(Some(Instant::now() + CATALOG_PATIENCE));
        briefly().refresh().await;
        if self.latest_era() != self.era {
            return Ok(None);
        }
        // A static member that restarts keeps its generation, and only the clock outlives it. One
        // that was set back is fenced by its own past, which also ends the era.
        self.turn = DateTime::now().timestamp_millis().max(self.turn + 1);
        let epoch = Epoch { era: self.era, generation, turn: self.turn };
        if self.fenced_by.is_some_and(|fence| epoch < fence) {
            let ended = Source::end_era(&briefly(), self.source, self.era).await;
            ended.map_err(|why| format!("its consumer group has been made anew, and {why}"))?;
            return Ok(None);
        }
        self.fenced_by = None;
        Ok(Some(epoch))
    }
}
