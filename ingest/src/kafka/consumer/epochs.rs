//! Gives each owner of a partition a higher [`Epoch`] than the last, so that the shards can fence
//! a consumer that froze in the middle of a write and has lost its partitions since.
//!
//! The order comes from the group's generation, which the broker gives with the partitions. A
//! number claimed afterwards would not do: the old owner might freeze before its claim.
//!
//! A group that is deleted or expires counts its generations from 1 again, and would be fenced for
//! good. A fenced consumer that rejoins and is still below the epoch that fenced it knows this has
//! happened, and raises the source's *era*, which outranks the generation. The era is read before
//! joining and checked after, so that an old generation never passes under a new era.

use sonde_cluster::Epoch;
use sonde_cluster::clock;

use crate::source::catalog;
use crate::source::member::Member;
use crate::source::write::Interrupt;

#[derive(Default)]
pub struct Epochs {
    /// The era in which the session joined.
    era: u32,
    turn: i64,
    /// The epoch that fenced the last session. Set it between sessions.
    pub fenced_by: Option<Epoch>,
}

impl Epochs {
    fn latest_era(&self, member: &Member) -> u32 {
        member.entry.era().max(self.era).max(self.fenced_by.map_or(0, |epoch| epoch.era))
    }

    /// Call it before joining the group.
    pub fn begin_session(&mut self, member: &Member) {
        self.era = self.latest_era(member);
    }

    /// The epoch for partitions assigned in `generation`. It refreshes the cached catalog.
    pub async fn next(&mut self, member: &Member, generation: i32) -> Result<Epoch, Interrupt> {
        catalog::with_timeout(&member.router).latest_or_cached_catalog().await;
        if self.latest_era(member) != self.era {
            return Err(Interrupt::Rejoin);
        }
        // A static member that restarts keeps its generation, so the clock orders its runs. If the
        // clock was set back, the member is fenced by its own past, which also ends the era.
        self.turn = clock::now().timestamp_millis().max(self.turn + 1);
        let epoch = Epoch { era: self.era, generation, turn: self.turn };
        if self.fenced_by.is_some_and(|fence| epoch < fence) {
            let ended = member.entry.end_era(self.era).await;
            ended.map_err(|why| format!("its consumer group has been made anew, and {why}"))?;
            return Err(Interrupt::Rejoin);
        }
        self.fenced_by = None;
        Ok(epoch)
    }
}
