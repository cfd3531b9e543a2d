//! Adds one summary to its group, with the result that adding its readings would have.

use sonde_model::{Kind, Summary};

use super::aggregator::{Aggregator, End};
use crate::accumulator::{Accumulator, Reads, States};
use crate::expression::Expr;
use crate::scan::bounds;
use crate::scan::rank::Ranker;
use crate::scan::stats::RawReason;
use crate::scan::summary_view::SummaryView;
use crate::value::{Scalar, Value};

/// Part of what a summary gives one accumulator.
enum Contribution {
    Summary(Kind, Summary),
    Repeated(Scalar, u32),
    /// The value of the reading at this time.
    Endpoint(Scalar, i64),
}

/// What one summary gives each accumulator, by its index. Nothing is added until the summary is known
/// to serve them all.
#[derive(Default)]
pub(in crate::scan) struct Contributions(Vec<(usize, Contribution)>);

impl Contributions {
    /// `runs_backward` says that later readings have the lower ranks.
    pub fn gather<'g>(
        &mut self,
        accumulators: &'g [Accumulator],
        entry: &SummaryView<'_>,
        runs_backward: bool,
    ) -> Result<(), RawReason<'g>> {
        self.0.clear();
        for (index, accumulator) in accumulators.iter().enumerate() {
            let mut add = |contribution| self.0.push((index, contribution));
            let served = match End::read_by(accumulator, runs_backward) {
                Some(end) => value_at_end(&accumulator.argument, end, entry)
                    .map(|value| add(Contribution::Endpoint(value.into(), end.of(entry.time())))),
                None if accumulator.needs_rank() => None,
                None => contributions(accumulator, entry, add),
            };
            served.ok_or_else(|| unserved(accumulator))?;
        }
        Ok(())
    }

    pub fn add_to(
        &self,
        all: &mut [Box<dyn States>],
        group: usize,
        device: &[u8],
        ranker: &mut Ranker<'_>,
    ) {
        for (index, contribution) in &self.0 {
            let states = &mut all[*index];
            match contribution {
                Contribution::Summary(kind, summary) => states.add_summary(group, *kind, summary),
                Contribution::Repeated(value, times) => {
                    value.with(|it| states.add_repeated(group, it, *times))
                }
                Contribution::Endpoint(value, time) => {
                    value.with(|it| states.add(group, it, ranker.of_time(device, *time)))
                }
            }
        }
    }
}

impl<'g> Aggregator<'_, 'g> {
    /// Adds all the entry's readings, or none if its summary is not enough.
    pub fn add_entry(&mut self, entry: &SummaryView<'_>) -> Result<(), RawReason<'g>> {
        let (group, runs_backward) = (self.group, self.runs_backward());
        self.pending.gather(&group.accumulators, entry, runs_backward)?;
        let at = match &group.key[0] {
            Expr::Field(path) if self.by_device && entry.is_plain_device(path) => {
                self.groups.find_key(self.ranker.tuple(entry.device()))
            }
            _ => {
                let values = group.key.iter().map(|part| entry.constant(part));
                let values = values.collect::<Option<Vec<_>>>().ok_or(RawReason::VaryingKey)?;
                self.groups.find(group.id(values.into_iter()))
            }
        };
        self.pending.add_to(&mut self.groups.states, at, entry.device(), &mut self.ranker);
        Ok(())
    }
}

/// Why a summary did not serve an accumulator.
fn unserved(accumulator: &Accumulator) -> RawReason<'_> {
    match (accumulator.reads(), &accumulator.argument) {
        (Reads::Sequence | Reads::Values, _) => RawReason::EveryValue(&accumulator.field),
        (_, Expr::Field(path)) => RawReason::UnsummarisedValues(path.as_str()),
        (_, argument) if argument.computes() => RawReason::Computed(&accumulator.field),
        _ => RawReason::WholeDocuments(&accumulator.field),
    }
}

/// An expression's value for the reading at one end of an entry.
fn value_at_end(expr: &Expr, end: End, entry: &SummaryView<'_>) -> Option<Value> {
    match expr {
        Expr::Field(path) => {
            let mut value = None;
            entry.parts(path, |part| {
                let Summary { before, after, first, last, .. } = part.summary;
                if let (0, cell) = end.pick((before, first), (after, last)) {
                    value = Some(part.value(cell)?);
                }
                Some(())
            })?;
            Some(value)
        }
        Expr::Object(_) | Expr::Array(_) => {
            bounds::assemble(expr, |inner| value_at_end(inner, end, entry))
        }
        _ => entry.constant(expr),
    }
}

/// Calls `add` with what an entry gives an accumulator that needs no ranks and ignores a missing
/// field. `None` if the summary is not enough.
#[inline]
fn contributions(
    accumulator: &Accumulator,
    entry: &SummaryView<'_>,
    mut add: impl FnMut(Contribution),
) -> Option<()> {
    let Expr::Field(path) = &accumulator.argument else {
        add(Contribution::Repeated(
            entry.constant(&accumulator.argument)?.into(),
            entry.readings(),
        ));
        return Some(());
    };
    let parts = entry.parts(path, |part| {
        let is_only_counted = part.kind == Kind::String && accumulator.reads() == Reads::Presence;
        if is_only_counted || (part.has_cells() && accumulator.reads() != Reads::Values) {
            add(Contribution::Summary(part.kind, part.summary));
        } else if part.kind != Kind::String || accumulator.reads() != Reads::Total {
            add(Contribution::Repeated(Some(part.constant()?).into(), part.summary.count));
        }
        Some(())
    });
    parts.map(drop)
}
