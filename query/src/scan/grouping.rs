//! A `$group` straight on a shard's readings.

use sonde_engine::Blocks;
use sonde_model::Span;

use super::Scan;
use super::entry::{Entries, Entry};
use super::fold::Fold;
use super::reason::{self, Obstacle};
use super::share::{SUMMARY_WORK, Share, share_out};
use crate::accumulator::{Accumulator, Reads};
use crate::error::Result;
use crate::stage::{Group, GroupTable, Sort, TopKThreshold};

/// Each thread has groups of its own to merge, which only pays while they are few.
const FEW_GROUPS: usize = 50_000;

impl Share for Fold<'_, '_> {
    fn add(&mut self, blocks: &Blocks<'_>) -> Result<usize> {
        let (scan, known) = (self.scan, self.groups.len());
        let decoded = scan.fold_blocks(blocks, self.group, self)?;
        // Merging a new group would take several times as long as its summary did.
        let lasting = blocks.len().saturating_sub(2 * self.groups.len().saturating_sub(known));
        let is_repeated = self.by_device && !(self.top_k.is_some() && blocks.are_whole());
        Ok(decoded + if is_repeated { 0 } else { SUMMARY_WORK * lasting })
    }

    fn is_light(&self) -> bool {
        self.groups.len() <= FEW_GROUPS
    }
}

impl Scan<'_> {
    /// `shards` is how many shards the query is running on at once. Groups may be left out that
    /// `next`, a sort of this shard's finished groups, would leave out.
    pub fn group<'g>(
        &self,
        group: &'g Group,
        next: Option<&Sort>,
        shards: usize,
    ) -> Result<GroupTable<'g>> {
        if group.order.as_ref().is_some_and(|sort| !self.identity.orders(sort)) {
            self.context.meter.note_raw(|| reason::FOREIGN_ORDER.into());
            let (rows, context) = (self.matching_rows()?, self.context);
            return GroupTable::of(group, rows, &context.budget, &|| context.check());
        } else if let Some(groups) = self.group_ends(group)? {
            return Ok(groups);
        }
        let hours = self.hours()?;
        let top_k =
            next.filter(|_| hours.len() == 1).and_then(|sort| TopKThreshold::new(group, sort));
        let new = || {
            let mut fold = Fold::new(self, group);
            fold.top_k = top_k.as_ref();
            fold
        };
        let (blocks, mut fold) = (self.blocks(hours, &self.readings.devices), new());
        for other in share_out(blocks, shards, &mut fold, new)? {
            other.groups.into_partials().try_for_each(|partial| fold.groups.merge(partial?))?;
        }
        Ok(fold.groups)
    }

    /// Returns how many readings it had to decode.
    fn fold_blocks(
        &self,
        blocks: &Blocks<'_>,
        group: &Group,
        fold: &mut Fold<'_, '_>,
    ) -> Result<usize> {
        let hourly = blocks.summaries(Span::Hour, &self.named)?;
        let entries = Entries::new(&hourly, blocks, &self.paths);
        if fold.sweep(&entries) {
            return fold.groups.account().map(|()| 0);
        }
        // Five minutes are seldom any more constant than an hour in what they measure.
        let is_hopeless = |accumulator: &Accumulator| {
            accumulator.reads() == Reads::Sequence
                || accumulator.argument.computes() && !self.identity.decides(&accumulator.argument)
        };
        let tries_buckets = !group.accumulators.iter().any(is_hopeless);
        let mut add = |entry: &Entry<'_>, all_match: bool, is_last_chance: bool| {
            let added = if all_match { fold.add_entry(entry) } else { Err(Obstacle::Selection) };
            if let Some(obstacle) = added.err().filter(|_| is_last_chance) {
                self.note_obstacle(obstacle, entry, group);
            }
            added.is_ok()
        };
        let all = self.stretches(blocks);
        let mut left = self.sift_entries(&entries, Span::Hour, &all, |entry, all_match| {
            add(entry, all_match, !tries_buckets)
        });
        if tries_buckets {
            left = self.sift(blocks, Span::Bucket, &left, |entry, all_match| {
                add(entry, all_match, true)
            })?;
        }
        let matches = self.read(blocks, &left)?;
        matches.iter().try_for_each(|matches| fold.add_matches(matches))?;
        fold.groups.account()?;
        Ok(matches.map_or(0, |matches| matches.batch.len()))
    }
}
