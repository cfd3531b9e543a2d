//! Runs a `$group` straight on a shard's summaries and columns, without making documents.
//!
//! An [`Aggregator`] holds the groups. It takes readings by the first of these that is exact:
//!
//! | File | Adds | When |
//! |---|---|---|
//! | `bulk` | A segment's summaries, an accumulator at a time | Each field that is read has one type there |
//! | `entry` | One summary at a time | All its readings match and have one key, and it has what each accumulator needs |
//! | `table` | Decoded columns | Otherwise |
//!
//! `keys` finds the groups of many rows or summaries at once. `endpoints` chooses fewer blocks where
//! only each device's first or last reading counts.

mod aggregator;
mod bulk;
mod endpoints;
mod entry;
mod keys;
mod table;

use super::Scan;
use super::stats::RawReason;
use crate::error::Result;
use crate::stage::{Group, GroupTable, Sort, TopKThreshold};
use aggregator::Aggregator;
pub(super) use aggregator::End;
pub(super) use entry::Contributions;
pub(super) use table::add_runs;

impl Scan<'_> {
    /// `next` is a sort that follows on this shard's finished groups. Groups that its limit would
    /// drop may be left out.
    pub fn group<'g>(&self, group: &'g Group, next: Option<&Sort>) -> Result<GroupTable<'g>> {
        let mut order = group.order.iter().flat_map(|sort| &sort.keys);
        if !order.all(|key| self.stages.can_rank_by(key, &self.readings.spec)) {
            self.stats.note_raw(RawReason::OtherOrder);
            let rows = self.matching_rows()?;
            return GroupTable::of(group, rows, self.host.budget(), &|| self.host.check());
        } else if !self.stages.is_empty() && self.stages.resample().is_none() {
            self.stats.note_raw(RawReason::NoGroup);
        }
        let mut aggregator = Aggregator::new(self, group, None);
        if self.stages.is_empty() && aggregator.try_endpoints()? {
            return Ok(aggregator.groups);
        }
        let periods = self.periods()?;
        let top_k =
            next.filter(|_| periods.len() == 1).and_then(|it| TopKThreshold::new(group, it));
        let new = || Aggregator::new(self, group, top_k.as_ref());
        let mut own = new();
        for helper in self.feed(periods, &mut own, new)? {
            own.groups.merge_table(helper.groups)?;
        }
        Ok(own.groups)
    }
}
