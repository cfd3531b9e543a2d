//! Runs a `$group` straight on a shard's summaries and columns, without making documents.
//!
//! An [`Aggregator`] holds the groups. It takes each segment by the first of these that is exact:
//!
//! | File | Adds | When |
//! |---|---|---|
//! | `bulk` | All the hourly summaries, an accumulator at a time | Every one of them answers, and in the same way |
//! | `aggregator` | One summary at a time | All its readings match and have one key, and it has what each accumulator needs |
//! | `decoded` | Decoded columns | Otherwise |
//!
//! `endpoints` chooses fewer blocks to give it where only each device's first or last reading
//! counts.

mod aggregator;
mod bulk;
mod decoded;
mod endpoints;

use super::Scan;
use super::stats::RawReason;
use crate::error::Result;
use crate::stage::{Group, GroupTable, Sort, TopKThreshold};
use aggregator::Aggregator;

impl Scan<'_> {
    /// `next` is a sort that follows on this shard's finished groups. Groups that its limit would
    /// drop may be left out.
    pub fn group<'g>(&self, group: &'g Group, next: Option<&Sort>) -> Result<GroupTable<'g>> {
        if group.order.as_ref().is_some_and(|sort| !self.keys.can_rank_by(sort)) {
            self.stats.note_raw(RawReason::OtherOrder);
            let rows = self.matching_rows()?;
            return GroupTable::of(group, rows, self.host.budget(), &|| self.host.check());
        }
        let mut aggregator = Aggregator::new(self, group, None);
        if aggregator.try_endpoints()? {
            return Ok(aggregator.groups);
        }
        let hours = self.hours()?;
        let top_k = next.filter(|_| hours.len() == 1).and_then(|it| TopKThreshold::new(group, it));
        let new = || Aggregator::new(self, group, top_k.as_ref());
        let mut own = new();
        for helper in self.in_parallel(self.blocks(hours, &self.readings.devices), &mut own, new)? {
            helper.groups.into_partials().try_for_each(|partial| own.groups.merge(partial?))?;
        }
        Ok(own.groups)
    }
}
