//! Adds all of a segment's hourly summaries to their groups, an accumulator at a time.
//!
//! It is what [`Fold::add_entry`] would do for each, where that is the same for all: the range covers
//! them, there is no filter, and each field that is read has one type.

use sonde_model::ColumnSummaries;

use super::Scan;
use super::entry::Entries;
use super::fold::Fold;
use super::latest::End;
use crate::accumulator::{Accumulator, Reads, States};
use crate::expression::Expr;
use crate::stage::Group;
use crate::value::{Scalar, Value};

/// Where an accumulator finds its values.
enum Source<'a> {
    Constant(&'a Value),
    Statistics(&'a ColumnSummaries),
    Edge(&'a ColumnSummaries, End),
}

impl Source<'_> {
    /// Adds each of the `chosen` entries to the one of `groups` beside it.
    fn add(
        &self,
        (chosen, groups): (&[u32], &[u32]),
        states: &mut dyn States,
        (scan, group, entries): (&Scan<'_>, &Group, &Entries<'_>),
    ) {
        match *self {
            Self::Constant(value) => {
                for (&at, &number) in chosen.iter().zip(groups) {
                    let times = entries.get(at as usize).readings();
                    states.add_repeated(number as usize, value.as_ref(), times);
                }
            }
            Self::Statistics(column) => states.add_summaries(groups, column, chosen),
            Self::Edge(column, end) => {
                let cells = if end == End::Earliest { &column.first } else { &column.last };
                let (order, mut rank) = (group.order.as_ref(), Vec::new());
                for (&at, &number) in chosen.iter().zip(groups) {
                    let entry = entries.get(at as usize);
                    scan.identity.write_rank(
                        order,
                        entry.device(),
                        end.of(entry.time()),
                        &mut rank,
                    );
                    let value = Scalar::Cell(column.field.kind, cells[at as usize]).value();
                    states.add(number as usize, value.as_ref(), &rank);
                }
            }
        }
    }
}

impl Fold<'_, '_> {
    /// Returns whether it could. If not, nothing was added.
    pub fn sweep(&mut self, entries: &Entries<'_>) -> bool {
        let (scan, group, summaries) = (self.scan, self.group, entries.summaries);
        let is_keyed = match &group.key[..] {
            [Expr::Field(path)] => self.by_device && entries.is_plain_device(path),
            key => key.iter().all(|part| matches!(part, Expr::Constant(_))),
        };
        if !is_keyed
            || !scan.filter.accepts_everything()
            || !(0..summaries.len()).all(|at| scan.readings.time.covers(entries.get(at).time()))
        {
            return false;
        }
        let sources = group.accumulators.iter().map(|it| self.source(it, entries));
        let Some(sources) = sources.collect::<Option<Vec<_>>>() else { return false };

        scan.context.meter.hourly_summaries.add(summaries.len());
        let mut chosen: Vec<u32> = (0..summaries.len() as u32).collect();
        if let Some(top_k) = self.top_k.filter(|_| self.by_device && entries.blocks.are_whole()) {
            let mut trial = group.accumulators[top_k.accumulator].states();
            trial.grow_to(chosen.len());
            let source = &sources[top_k.accumulator];
            source.add((&chosen, &chosen), &mut *trial, (scan, group, entries));
            chosen = trial.estimates(chosen.len()).map_or(chosen, |all| top_k.admit(&all));
        }
        let groups = if self.by_device {
            let devices = chosen.iter().map(|&at| entries.get(at as usize).device());
            self.groups.find_keys(devices.map(|device| scan.identity.tuple(device)))
        } else {
            let key = group.key.iter().filter_map(|part| entries.get(0).constant(part));
            vec![self.groups.find(group.id(key)) as u32; chosen.len()]
        };
        for (source, states) in sources.iter().zip(&mut self.groups.states) {
            source.add((&chosen, &groups), &mut **states, (scan, group, entries));
        }
        true
    }

    fn source<'a>(
        &self,
        accumulator: &'a Accumulator,
        entries: &Entries<'a>,
    ) -> Option<Source<'a>> {
        match (&accumulator.argument, accumulator.reads()) {
            (Expr::Constant(value), _) if !accumulator.needs_rank() => {
                Some(Source::Constant(value))
            }
            (Expr::Field(path), Reads::Total | Reads::Extremes) => {
                entries.uniform(path).map(Source::Statistics)
            }
            (Expr::Field(path), _) => {
                let (column, end) = (entries.uniform(path)?, self.end(accumulator)?);
                let gaps = if end == End::Earliest { &column.before } else { &column.after };
                gaps.iter().all(|&gap| gap == 0).then_some(Source::Edge(column, end))
            }
            _ => None,
        }
    }
}
