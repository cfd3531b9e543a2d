//! Adds all of a segment's hourly summaries to their groups, an accumulator at a time.
//!
//! This gives what [`Aggregator::add_entry`] would for each, where that is the same for all: the
//! time range covers them, there is no filter, and each field that is read has one type.

use sonde_model::ColumnSummaries;

use super::aggregator::{Aggregator, End};
use crate::accumulator::{Accumulator, Reads, States};
use crate::expression::Expr;
use crate::scan::stats::Counter;
use crate::scan::summary_view::BlockSummaries;
use crate::value::{Scalar, Value};

/// Where an accumulator finds its values.
enum Argument<'a> {
    Constant(&'a Value),
    Statistics(&'a ColumnSummaries),
    Endpoint(&'a ColumnSummaries, End),
}

impl Aggregator<'_, '_> {
    /// Returns whether the summaries allowed it. If not, nothing was added.
    pub fn try_bulk(&mut self, entries: &BlockSummaries<'_>) -> bool {
        let Self { scan, group, .. } = *self;
        let count = entries.summaries.len();
        let has_simple_key = match &group.key[..] {
            [Expr::Field(path)] => self.by_device && entries.is_plain_device(path),
            key => key.iter().all(|part| matches!(part, Expr::Constant(_))),
        };
        if !has_simple_key
            || !scan.filter().accepts_everything()
            || !(0..count).all(|at| scan.readings.time.covers(entries.get(at).time()))
        {
            return false;
        }
        let arguments = group.accumulators.iter().map(|it| self.argument(it, entries));
        let Some(arguments) = arguments.collect::<Option<Vec<_>>>() else { return false };
        scan.stats.add(Counter::HourlySummaries, count);

        // Adds each of the `chosen` entries to the one of `groups` beside it.
        let add =
            |argument: &Argument<'_>, states: &mut dyn States, chosen: &[u32], groups: &[u32]| {
                let pairs = chosen.iter().zip(groups).map(|(&at, &to)| (at as usize, to as usize));
                match *argument {
                    Argument::Statistics(column) => states.add_summaries(groups, column, chosen),
                    Argument::Constant(value) => pairs.for_each(|(at, to)| {
                        states.add_repeated(to, value.as_ref(), entries.get(at).readings());
                    }),
                    Argument::Endpoint(column, end) => {
                        let cells = end.pick(&column.first, &column.last);
                        let order = group.order.as_ref();
                        let mut rank = Vec::new();
                        for (at, to) in pairs {
                            let entry = entries.get(at);
                            scan.keys.write_rank(
                                order,
                                entry.device(),
                                end.of(entry.time()),
                                &mut rank,
                            );
                            let value = Scalar::Cell(column.field.kind, cells[at]).value();
                            states.add(to, value.as_ref(), &rank);
                        }
                    }
                }
            };
        let mut chosen: Vec<u32> = (0..count as u32).collect();
        if let Some(top_k) = self.top_k.filter(|_| self.by_device && entries.blocks.are_whole()) {
            // Each summary is a whole group, so those that cannot be among the best are dropped.
            let mut trial = group.accumulators[top_k.accumulator].states();
            trial.grow_to(count);
            add(&arguments[top_k.accumulator], &mut *trial, &chosen, &chosen);
            chosen = trial.estimates(count).map_or(chosen, |all| top_k.admit(&all));
        }
        let groups = if self.by_device {
            let devices = chosen.iter().map(|&at| entries.get(at as usize).device());
            self.groups.find_keys(devices.map(|device| scan.keys.tuple(device)))
        } else {
            let key = group.key.iter().filter_map(|part| entries.get(0).constant(part));
            vec![self.groups.find(group.id(key)) as u32; chosen.len()]
        };
        for (argument, states) in arguments.iter().zip(&mut self.groups.states) {
            add(argument, &mut **states, &chosen, &groups);
        }
        true
    }

    fn argument<'a>(
        &self,
        of: &'a Accumulator,
        entries: &'a BlockSummaries<'_>,
    ) -> Option<Argument<'a>> {
        match (&of.argument, of.reads()) {
            (Expr::Constant(value), _) if !of.needs_rank() => Some(Argument::Constant(value)),
            (Expr::Field(path), Reads::Total | Reads::Extremes) => {
                entries.uniform(path).map(Argument::Statistics)
            }
            (Expr::Field(path), _) => {
                let (column, end) = (entries.uniform(path)?, self.end(of)?);
                let gaps = end.pick(&column.before, &column.after);
                gaps.iter().all(|&gap| gap == 0).then_some(Argument::Endpoint(column, end))
            }
            _ => None,
        }
    }
}
