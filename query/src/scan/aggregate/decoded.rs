//! Adds decoded readings to groups, a run of neighbours with one key at a time.

use std::ops::Range;

use foldhash::HashMap;

use super::aggregator::{Aggregator, End};
use crate::accumulator::Reads;
use crate::error::Result;
use crate::scan::vector::{Columns, Vector, rows_at_once};
use crate::scan::{Matches, mask};

/// Memory is counted after this many readings, each of which may have made a group.
const MAX_ROWS_AT_ONCE: usize = 8192;

/// A group's index, and a range of the matching rows that belong to it.
type KeyRun = (usize, Range<usize>);

impl Aggregator<'_, '_> {
    pub fn add_matches(&mut self, Matches { columns, rows }: &Matches<'_>) -> Result<()> {
        let arguments = self.group.accumulators.iter().map(|accumulator| &accumulator.argument);
        let at_once = self.group.key.iter().chain(arguments).map(rows_at_once).min();
        for rows in rows.chunks(at_once.unwrap_or(usize::MAX).min(MAX_ROWS_AT_ONCE)) {
            self.scan.host.check()?;
            let runs = self.key_runs(columns, rows)?;
            for index in 0..self.group.accumulators.len() {
                self.accumulate(index, columns, rows, &runs)?;
            }
            self.groups.account()?;
        }
        Ok(())
    }

    /// Divides `rows` where the key changes. If ranks matter, each run also has one device.
    fn key_runs(&mut self, columns: &Columns<'_>, rows: &[u32]) -> Result<Vec<KeyRun>> {
        let key = self.group.key.iter().map(|expr| columns.evaluate(expr, rows));
        let key = key.collect::<Result<Vec<_>>>()?;
        let mut changed = vec![false; rows.len() + 1];
        (changed[0], changed[rows.len()]) = (true, true);
        key.iter().for_each(|values| values.mark_changes(&mut changed));
        if self.group.needs_rank() {
            let device = &columns.batch.device;
            for (flag, pair) in changed[1..].iter_mut().zip(rows.windows(2)) {
                *flag |= device[pair[0] as usize] != device[pair[1] as usize];
            }
        }
        let mut by_cell = HashMap::default();
        let run = |ends: &[u32]| {
            let start = ends[0] as usize;
            let mut find = || self.groups.find(self.group.id(key.iter().map(|v| v.get(start))));
            let at = match &key[..] {
                [Vector::Cells(_, cells) | Vector::Codes(_, cells, _)] => {
                    *by_cell.entry(cells[start]).or_insert_with(find)
                }
                _ => find(),
            };
            (at, start..ends[1] as usize)
        };
        Ok(mask::rows(&changed).windows(2).map(run).collect())
    }

    /// Adds `rows` to the accumulator at `index`.
    fn accumulate(
        &mut self,
        index: usize,
        columns: &Columns<'_>,
        rows: &[u32],
        runs: &[KeyRun],
    ) -> Result<()> {
        let accumulator = &self.group.accumulators[index];
        if accumulator.reads() == Reads::Sequence {
            let groups = runs.iter().flat_map(|(at, run)| run.clone().map(|_| *at));
            return self.add_ranked(index, columns, rows, groups);
        } else if accumulator.needs_rank() {
            if accumulator.argument.computes() {
                // A reading that fails must fail the query wherever its run happens to end.
                columns.evaluate(&accumulator.argument, rows)?;
            }
            // Only a run's first or last reading can be its group's.
            let end = self.end(accumulator).unwrap_or(End::Latest);
            let ends =
                Vec::from_iter(runs.iter().map(|(_, run)| rows[end.pick(run.start, run.end - 1)]));
            return self.add_ranked(index, columns, &ends, runs.iter().map(|run| run.0));
        }
        let values = columns.evaluate(&accumulator.argument, rows)?;
        let states = &mut self.groups.states[index];
        for (at, run) in runs.iter().cloned() {
            match &values {
                Vector::Constant(v) => states.add_repeated(at, v.as_ref(), run.len() as u32),
                Vector::Cells(kind, cells) => states.add_cells(at, *kind, &cells[run]),
                _ => run.for_each(|row| states.add(at, values.get(row).as_ref(), &[])),
            }
        }
        Ok(())
    }

    /// Adds each of `rows`, with its rank, to the one of `groups` beside it.
    fn add_ranked(
        &mut self,
        index: usize,
        columns: &Columns<'_>,
        rows: &[u32],
        groups: impl Iterator<Item = usize>,
    ) -> Result<()> {
        let values = columns.evaluate(&self.group.accumulators[index].argument, rows)?;
        let order = self.group.order.as_ref();
        for (nth, (&row, at)) in rows.iter().zip(groups).enumerate() {
            self.scan.keys.write_row_rank(order, &columns.batch, row as usize, &mut self.rank);
            self.groups.states[index].add(at, values.get(nth).as_ref(), &self.rank);
        }
        Ok(())
    }
}
