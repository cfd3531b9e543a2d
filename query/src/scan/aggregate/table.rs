//! Adds a table's rows to their groups, an accumulator at a time.

use std::rc::Rc;

use sonde_model::Kind;

use super::aggregator::{Aggregator, End};
use super::keys::Grouping;
use crate::accumulator::{Accumulator, By, Function, Pick, States};
use crate::error::Result;
use crate::expression::Expr;

use crate::scan::table::Table;

use crate::value::Scalar;
use crate::vector::{Codes, Run, Runs, Vector, loops};

impl Aggregator<'_, '_> {
    pub fn add_rows(&mut self, table: &Rc<Table<'_>>) -> Result<()> {
        /// Memory is counted after this many rows at most, each of which may have made a group.
        const MAX_ROWS: usize = 1 << 16;
        let group = self.group;
        let unranked = group.accumulators.iter().filter(|it| !it.needs_rank());
        let at_once = group
            .key
            .iter()
            .chain(unranked.map(|it| &it.argument))
            .map(|it| table.rows_at_once(it));
        for table in table.chunks(at_once.fold(MAX_ROWS, usize::min)) {
            self.scan.host.check()?;
            let grouping = self.find_groups(&table)?;
            for (index, accumulator) in group.accumulators.iter().enumerate() {
                if accumulator.needs_rank() {
                    self.add_ranked(index, &table, &grouping.runs)?;
                } else {
                    let values = table.evaluate(&accumulator.argument)?;
                    add_values(&mut *self.groups.states[index], values, &grouping, table.len());
                }
            }
            self.groups.account()?;
        }
        Ok(())
    }

    /// If ranks matter, each run also has one device, and its rows are in their order.
    fn find_groups(&mut self, table: &Rc<Table<'_>>) -> Result<Grouping> {
        if let [Expr::Field(path)] = &self.group.key[..]
            && self.by_device
            && table.is_plain_device(path)?
        {
            let devices =
                table.runs.iter().map(|run| self.ranker.tuple(table.devices.get(run.code)));
            let found = table.runs.iter().zip(self.groups.find_keys(devices));
            return Ok(Grouping::of_runs(found.map(|(run, code)| Run { code, ..*run }).collect()));
        }
        let key =
            self.group.key.iter().map(|part| table.evaluate(part)).collect::<Result<Vec<_>>>()?;
        let breaks = self.group.needs_rank().then_some(&table.runs[..]);
        Ok(Grouping::new(&key, table.len(), breaks, self.group, &mut self.groups))
    }

    /// Adds rows with their ranks to the accumulator at `index`.
    fn add_ranked(&mut self, index: usize, table: &Rc<Table<'_>>, runs: &[Run]) -> Result<()> {
        let accumulator = &self.group.accumulators[index];
        let at_once = table.rows_at_once(&accumulator.argument);
        let (mut chosen, mut runs) = (table.clone(), runs.to_vec());
        if let Some(rows) = self.contenders(accumulator, table, &runs)? {
            // A reading that fails must fail the query wherever its run happens to end.
            for part in failing_parts(&accumulator.argument) {
                table.chunks(at_once).try_for_each(|chunk| chunk.evaluate(part).map(drop))?;
            }
            runs = Run::select(&runs, &rows);
            chosen = table.select(rows);
        }
        let mut groups = Run::ranges(&runs).flat_map(|(group, rows)| rows.map(move |_| group));
        for chunk in chosen.chunks(at_once) {
            let (values, times) = (chunk.evaluate(&accumulator.argument)?, chunk.times()?);
            for ((row, device), group) in chunk.row_devices().enumerate().zip(groups.by_ref()) {
                let rank = self.ranker.of_reading(device, times[row], chunk.place(row));
                values.get(row).with(|value| self.groups.states[index].add(group, value, rank));
            }
        }
        Ok(())
    }

    /// The rows that an accumulator could keep, unless it may keep any.
    fn contenders(
        &self,
        accumulator: &Accumulator,
        table: &Rc<Table<'_>>,
        runs: &[Run],
    ) -> Result<Option<Vec<u32>>> {
        let at_end = |end: End, count: usize| -> Result<_> {
            // A sort sees only milliseconds, within which these ranks then run the other way.
            if self.runs_backward() != self.scan.readings.newest_first {
                let dates = Vector::of_cells(Kind::Date, loops::to_millis(table.times()?))
                    .to_cells(table.len());
                return Ok(dates.map(|it| it.contenders(runs, count, end == End::Latest)));
            }
            let ends = Run::ranges(runs).flat_map(|(_, rows)| {
                let count = count.min(rows.len());
                end.pick(rows.start..rows.start + count, rows.end - count..rows.end)
            });
            Ok(Some(ends.map(|row| row as u32).collect()))
        };
        match &accumulator.function {
            Function::Pick(Pick { by: By::Rank, greatest, size }) => at_end(
                if *greatest == self.runs_backward() { End::Earliest } else { End::Latest },
                size.most(),
            ),
            Function::Pick(Pick { by: By::Sort(keys), greatest, size }) => {
                // The argument is the output, and then each value to sort by.
                let Some(&by @ Expr::Field(_)) = accumulator.argument.children().get(1) else {
                    return Ok(None);
                };
                let Vector::Cells(cells) = table.evaluate(by)? else { return Ok(None) };
                Ok(Some(cells.contenders(runs, size.most(), keys[0].descending != *greatest)))
            }
            _ => self.end(accumulator).map_or(Ok(None), |end| at_end(end, 1)),
        }
    }
}

/// The parts of an expression that may fail, outside any object or array that only holds them.
fn failing_parts(expr: &Expr) -> Vec<&Expr> {
    match expr {
        Expr::Object(_) | Expr::Array(_) => {
            expr.children().into_iter().flat_map(failing_parts).collect()
        }
        _ => Vec::from_iter(expr.computes().then_some(expr)),
    }
}

/// Adds a value for each row of `runs` to its run's group, for an accumulator that needs no ranks.
pub(in crate::scan) fn add_runs(states: &mut dyn States, values: Vector, runs: &[Run]) {
    add_values(
        states,
        values,
        &Grouping::of_runs(runs.into()),
        runs.last().map_or(0, |run| run.end as usize),
    );
}

/// Adds the values of `len` rows to an accumulator that needs no ranks.
fn add_values(states: &mut dyn States, values: Vector, grouping: &Grouping, len: usize) {
    let runs = &grouping.runs[..];
    if let Vector::Runs(Runs { values, runs: own }) = &values
        && grouping.is_in_order()
    {
        return add_repeats(states, values, own, runs);
    }
    let cells = if matches!(values, Vector::Constant(_)) { None } else { values.to_cells(len) };
    match grouping.arrange(cells.map_or(values, Vector::Cells)) {
        Vector::Constant(value) => value.with(|value| states.add_constant(runs, value)),
        Vector::Cells(cells) if cells.exceptions.is_empty() => {
            states.add_runs(runs, cells.kind, &cells.cells)
        }
        Vector::Cells(cells) => {
            let (regular, left) = cells.without_exceptions(runs);
            states.add_runs(&left, cells.kind, &regular);
            let mut rest = &cells.exceptions[..];
            for run in runs {
                let own;
                (own, rest) = rest.split_at(rest.iter().take_while(|it| it.0 < run.end).count());
                for same in own.chunk_by(|a, b| a.1.is_same(&b.1)) {
                    same[0].1.with(|value| {
                        states.add_repeated(run.code as usize, value, same.len() as u32)
                    });
                }
            }
        }
        other => {
            let Codes { values, codes } = other.to_codes(len);
            for (group, rows) in Run::ranges(runs) {
                for same in codes[rows].chunk_by(|a, b| a == b) {
                    values[same[0] as usize]
                        .with(|value| states.add_repeated(group, value, same.len() as u32));
                }
            }
        }
    }
}

/// Adds runs of `values` to runs of groups. It counts each value within a group first.
fn add_repeats(states: &mut dyn States, values: &[Scalar], runs: &[Run], groups: &[Run]) {
    let (mut counts, mut seen) = (vec![0; values.len()], Vec::new());
    let (mut at, mut row) = (0, 0);
    for group in groups {
        while row < group.end {
            let (code, end) = (runs[at].code as usize, runs[at].end.min(group.end));
            seen.extend((counts[code] == 0).then_some(code));
            counts[code] += end - row;
            at += usize::from(end == runs[at].end);
            row = end;
        }
        for code in seen.drain(..) {
            let times = std::mem::take(&mut counts[code]);
            values[code].with(|value| states.add_repeated(group.code as usize, value, times));
        }
    }
}
