//! A `$group` straight on a shard's readings.

use std::thread;

use parking_lot::Mutex;
use sonde_engine::Blocks;
use sonde_model::Span;

use super::Scan;
use super::entry::{Entries, Entry};
use super::fold::Fold;
use super::reason::{self, Obstacle};
use crate::accumulator::{Accumulator, Reads};
use crate::error::{Error, Result};
use crate::run::{CORES, STACK_BYTES};
use crate::stage::{Group, Groups};

/// A scan that has decoded this many readings is worth more threads.
const LONG_SCAN: usize = 100_000;
/// Each thread has groups of its own to merge, which only pays while they are few.
const FEW_GROUPS: usize = 50_000;

impl Scan<'_> {
    /// `shards` is how many shards the query is running on at once.
    pub fn group<'g>(&self, group: &'g Group, shards: usize) -> Result<Groups<'g>> {
        if group.order.as_ref().is_some_and(|sort| !self.identity.orders(sort)) {
            self.context.meter.note_raw(|| reason::FOREIGN_ORDER.into());
            let (rows, context) = (self.matching_rows()?, self.context);
            return Groups::watched(group, rows, &context.budget, &|| context.check());
        } else if let Some(groups) = self.group_ends(group)? {
            return Ok(groups);
        }
        let source = Mutex::new(Some(self.blocks(self.hours()?, &self.readings.devices)));
        // Folds blocks until they run out, or it is `enough`. Returns whether any may be left.
        let work = |fold: &mut Fold<'_, 'g>, enough: fn(usize, usize) -> bool| -> Result<bool> {
            let mut decoded = 0;
            while !enough(decoded, fold.groups.len()) {
                let Some(blocks) = source.lock().as_mut().and_then(Iterator::next) else {
                    return Ok(false);
                };
                let folded = blocks.and_then(|blocks| self.fold_blocks(&blocks, group, fold));
                decoded += folded.inspect_err(|_| *source.lock() = None)?;
            }
            Ok(true)
        };
        let mut fold = Fold::new(self, group);
        if !work(&mut fold, |decoded, groups| decoded >= LONG_SCAN && groups <= FEW_GROUPS)? {
            return Ok(fold.groups);
        }
        thread::scope(|scope| {
            let help = || {
                let mut fold = Fold::new(self, group);
                work(&mut fold, |_, groups| groups > FEW_GROUPS).map(|_| fold.groups)
            };
            // A thread that cannot start leaves its share to the others.
            let spawn =
                |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, help).ok();
            let helpers: Vec<_> = (1..*CORES / shards).filter_map(spawn).collect();
            work(&mut fold, |_, _| false)?;
            for helper in helpers {
                let groups =
                    helper.join().map_err(|_| Error::internal("a scan thread failed"))??;
                groups.into_partials().try_for_each(|partial| fold.groups.merge(partial?))?;
            }
            Ok(fold.groups)
        })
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
