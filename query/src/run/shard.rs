//! Runs a shard part on one worker's shards.

use itertools::Itertools;
use sonde_cluster::{ShardReader, ShardSnapshot};
use sonde_model::ShardId;

use super::context::Context;
use super::output::{self, ShardOutput, ShardOutputs};
use super::threads::CORES;
use crate::error::{Error, Result};
use crate::plan::{Input, Plan, Step};
use crate::scan::{Counter, Scan, ScanHost, documents};
use crate::stage::{GroupTable, Rows, Stage, apply_all};

#[derive(Clone, Copy)]
pub struct ShardRunner<'a> {
    pub plan: &'a Plan,
    pub context: &'a Context,
}

impl<'a> ShardRunner<'a> {
    /// Fails if any shard refuses.
    pub fn snapshots(
        self,
        readers: &[(ShardId, ShardReader)],
    ) -> Result<Vec<(ShardId, ShardSnapshot<'_>)>> {
        let mut snapshots = Vec::with_capacity(readers.len());
        for (shard, reader) in readers {
            let snapshot = reader.snapshot().map_err(Error::of_read)?;
            if let Some(readings) = self.plan.input.readings() {
                readings.check_watermarks(snapshot.expiry())?;
            }
            snapshots.push((*shard, snapshot));
        }
        Ok(snapshots)
    }

    /// Hands the shards' merged outputs to `consume`. They borrow scans, so they cannot be
    /// returned.
    pub fn run(
        self,
        snapshots: &[(ShardId, ShardSnapshot<'_>)],
        consume: impl FnOnce(ShardOutputs<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { plan, context } = self;
        let host = ScanHost {
            context,
            stats: &context.stats,
            split_devices: plan.routing.split_devices.as_ref(),
            threads: *CORES / plan.routing.shard_count.max(1),
        };
        let steps =
            if matches!(plan.input, Input::Readings(_)) { &plan.shard_part[..] } else { &[] };
        let scans = snapshots.iter().map(|(shard, snapshot)| {
            let scan =
                |(collection, readings)| Scan::new(snapshot, collection, readings, steps, host);
            let input = plan.collection.id.zip(plan.input.readings());
            input
                .map(scan)
                .transpose()
                .map_err(|error| error.on_shard(*shard, &context.router.catalog()))
        });
        let scans = scans.collect::<Result<Vec<_>>>()?;

        let mut streams = Vec::<ShardOutputs<'_>>::new();
        for ((shard, snapshot), scan) in snapshots.iter().zip(&scans) {
            let named = |error: Error| error.on_shard(*shard, &context.router.catalog());
            let outputs =
                ShardRunner { plan, context }.read(snapshot, scan.as_ref()).map_err(named)?;
            streams.push(Box::new(outputs.map(move |it| self.count_sent(it.map_err(named)?))));
        }
        consume(output::merge(plan.merge, streams))
    }

    fn count_sent(self, output: ShardOutput) -> Result<ShardOutput> {
        let stats = &self.context.stats;
        self.context.check()?;
        if stats.is_explained {
            stats.add(Counter::RowsToMerger, 1);
            stats.add(Counter::BytesToMerger, output.encoded_len());
        }
        Ok(output)
    }

    /// One shard's outputs.
    fn read(
        self,
        snapshot: &'a ShardSnapshot<'a>,
        scan: Option<&'a Scan<'a>>,
    ) -> Result<ShardOutputs<'a>> {
        let Self { plan, context } = self;
        let rows = match (&plan.input, scan) {
            (Input::Documents(ids), _) => documents(snapshot, ids, context, &context.stats)?,
            (_, None) => Box::new(std::iter::empty()),
            (Input::Summaries(_, grain), Some(scan)) => {
                scan.summary_rows(*grain, plan.routing.split_devices.as_ref())?
            }
            (Input::Readings(_), Some(scan)) => return self.scan_readings(scan),
        };

        self.run_steps(0, rows)
    }

    /// After the steps that it runs on columns, the scan runs a `$group` or a limited `$sort` too.
    fn scan_readings(self, scan: &'a Scan<'a>) -> Result<ShardOutputs<'a>> {
        let (steps, at) = (&self.plan.shard_part, scan.steps_taken());
        if self.context.options.encodes
            && self.plan.passes_readings_on()
            && let Some(rows) = scan.encoded_rows(steps)?
        {
            return Ok(Box::new(rows.map_ok(|(rank, bytes)| ShardOutput::Encoded { rank, bytes })));
        }
        match steps.get(at).map(|step| &step.stage) {
            Some(Stage::Group(group)) => {
                let next = steps.get(at + 1).and_then(Step::as_sort);
                self.after_group(
                    at,
                    scan.group(group, next.filter(|_| self.plan.group_split.is_none()))?,
                )
            }
            Some(Stage::Sort(sort)) if sort.limit.is_some() => {
                self.run_steps(at + 1, scan.top(sort)?)
            }
            _ => self.run_steps(at, scan.rows()?),
        }
    }

    /// Runs the shard part's steps from `first` on.
    fn run_steps(self, first: usize, rows: Rows<'a>) -> Result<ShardOutputs<'a>> {
        let Self { plan, context } = self;
        // The next `$group` in which the merger has a share.
        let shared = plan.split_group().filter(|(step, _)| *step >= first).or(plan.partial_group());
        let own = &plan.shard_part[first..shared.map_or(plan.shard_part.len(), |(step, _)| step)];
        let rows = apply_all(own.iter().map(|step| &step.stage), rows, context)?;
        let Some((step, group)) = shared else {
            return Ok(Box::new(rows.map_ok(ShardOutput::Row)));
        };
        self.after_group(step, GroupTable::of(group, rows, &context.budget, &|| context.check())?)
    }

    /// Goes on from the groups that `step` has gathered on one shard.
    fn after_group(self, step: usize, mut groups: GroupTable<'a>) -> Result<ShardOutputs<'a>> {
        if self.plan.partial_group().is_some_and(|(last, _)| last == step) {
            return Ok(Box::new(groups.into_partials().map_ok(ShardOutput::Group)));
        }
        let Some(split) = self.plan.group_split.as_ref().filter(|split| split.step == step) else {
            return self.finish_groups(step, groups);
        };
        let unfinished = groups.split_off(|key| split.is_split(key))?.into_partials();
        let finished = self.finish_groups(step, groups)?;
        Ok(Box::new(unfinished.map_ok(ShardOutput::SplitGroup).chain(finished)))
    }

    /// Finishes groups of `step` that have all their rows, and runs the steps after it.
    pub fn finish_groups(self, step: usize, groups: GroupTable<'a>) -> Result<ShardOutputs<'a>> {
        let next_sort = self.plan.shard_part.get(step + 1).and_then(Step::as_sort);
        self.run_steps(step + 1, groups.into_rows_for(next_sort)?)
    }
}
