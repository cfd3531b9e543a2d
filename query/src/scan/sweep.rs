//! Adds all of a segment's hourly summaries to their groups, an accumulator at a time.
//!
//! It is what [`Fold::add_entry`] would do for each, where that is the same for all: the range covers
//! them, there is no filter, and each field that is read has one type.

use sonde_model::{ColumnSummaries, TimeRange};

use super::entry::Entries;
use super::fold::Fold;
use super::latest::End;
use crate::accumulator::{Accumulator, Reads};
use crate::expression::Expr;
use crate::value::{Scalar, Value};

/// Where an accumulator finds its values.
enum Source<'a> {
    Constant(&'a Value),
    Statistics(&'a ColumnSummaries),
    Edge(&'a ColumnSummaries, End),
}

impl Fold<'_, '_> {
    /// Returns whether it could. If not, nothing was added.
    pub fn sweep(&mut self, entries: &Entries<'_>) -> bool {
        let (scan, group, summaries) = (self.scan, self.group, entries.summaries);
        let time =
            |at| TimeRange { first: summaries.first_time[at], last: summaries.last_time[at] };
        let is_keyed = match &group.key[..] {
            [Expr::Field(path)] => self.by_device && entries.is_plain_device(path),
            key => key.iter().all(|part| matches!(part, Expr::Constant(_))),
        };
        if !is_keyed
            || !scan.filter.accepts_everything()
            || !(0..summaries.len()).all(|at| scan.readings.time.covers(time(at)))
        {
            return false;
        }
        let sources = group.accumulators.iter().map(|it| self.source(it, entries));
        let Some(sources) = sources.collect::<Option<Vec<_>>>() else { return false };

        scan.context.meter.hourly_summaries.add(summaries.len());
        let device = |at: usize| entries.blocks.device(summaries.device[at] as usize);
        let groups = if self.by_device {
            self.groups.find_keys((0..summaries.len()).map(|at| scan.identity.tuple(device(at))))
        } else {
            let key = group.key.iter().filter_map(|part| entries.get(0).constant(part));
            vec![self.groups.find(group.id(key)) as u32; summaries.len()]
        };
        let mut rank = Vec::new();
        for (source, states) in sources.into_iter().zip(&mut self.groups.states) {
            match source {
                Source::Constant(value) => {
                    states.add_each(&groups, value.as_ref(), &summaries.readings)
                }
                Source::Statistics(column) => states.add_summaries(&groups, column),
                Source::Edge(column, end) => {
                    let cells = if end == End::Earliest { &column.first } else { &column.last };
                    for (at, (&number, &cell)) in groups.iter().zip(cells).enumerate() {
                        let order = group.order.as_ref();
                        scan.identity.write_rank(order, device(at), end.of(time(at)), &mut rank);
                        let value = Scalar::Cell(column.field.kind, cell).value();
                        states.add(number as usize, value.as_ref(), &rank);
                    }
                }
            }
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
