//! Adds summaries and columns to groups, with the result that adding their readings would have.

use std::ops::Range;

use foldhash::HashMap;
use sonde_model::{Batch, Kind, Summary};

use super::entry::Entry;
use super::known::{self, assemble};
use super::latest::End;
use super::layout::Layouts;
use super::reason::Obstacle;
use super::vector::{Vector, rows_at_once};
use super::{Matches, Scan, mask};
use crate::accumulator::{Accumulator, Reads};
use crate::error::Result;
use crate::expression::Expr;
use crate::run::Context;
use crate::stage::{Group, GroupTable, TopKThreshold};
use crate::value::{Scalar, Value};

/// Memory is counted after this many readings, each of which may have made a group.
const MAX_PORTION: usize = 8192;

/// Hours come one after another, so few answers about the time are worth keeping at once.
const MAX_KEPT: usize = 1_000;

/// Part of what an entry gives one accumulator.
enum Term {
    Summary(Kind, Summary),
    Repeated(Scalar, u32),
    /// The value of the reading at this time.
    Edge(Scalar, i64),
}

/// Some of a batch's matching rows.
struct Portion<'a> {
    batch: &'a Batch,
    layouts: &'a Layouts<'a>,
    rows: &'a [u32],
    context: &'a Context,
}

impl<'a> Portion<'a> {
    fn values(&self, expr: &Expr, rows: &[u32]) -> Result<Vector<'a>> {
        Vector::of(expr, self.batch, self.layouts, rows, &|| self.context.check())
    }
}

pub(super) struct Fold<'s, 'g> {
    pub scan: &'s Scan<'s>,
    pub group: &'g Group,
    pub groups: GroupTable<'g>,
    /// The `_id` is the device, so a device's key is its group's.
    pub by_device: bool,
    /// Given where the scan has one hour, and nothing else adds to its groups.
    pub top_k: Option<&'s TopKThreshold>,
    /// Held back until every accumulator is known to be served.
    terms: Vec<(usize, Term)>,
    rank: Vec<u8>,
    /// Parts of the key that the time alone decides, by their place and a range of buckets.
    by_time: HashMap<(usize, i64, i64), Option<Scalar>>,
}

impl<'s, 'g> Fold<'s, 'g> {
    pub fn new(scan: &'s Scan<'s>, group: &'g Group) -> Self {
        let by_device =
            matches!(&scan.readings.spec.device_fields[..], [only] if group.is_by(only));
        let groups = GroupTable::new(group, &scan.context.budget);
        let (terms, rank, by_time) = Default::default();
        Self { scan, group, groups, by_device, top_k: None, terms, rank, by_time }
    }

    /// The end of a device's readings that an accumulator takes its value from, if it does so.
    pub fn end(&self, accumulator: &Accumulator) -> Option<End> {
        match (accumulator.reads(), self.scan.readings.newest_first) {
            (Reads::First, false) | (Reads::Last, true) => Some(End::Earliest),
            (Reads::First, true) | (Reads::Last, false) => Some(End::Latest),
            _ => None,
        }
    }

    /// Adds all the entry's readings, or none if its summary is not enough.
    pub fn add_entry(&mut self, entry: &Entry<'_>) -> Result<(), Obstacle> {
        let group = self.group;
        self.terms.clear();
        for (index, accumulator) in group.accumulators.iter().enumerate() {
            let served = match self.end(accumulator) {
                Some(end) => edge(&accumulator.argument, end, entry).map(|value| {
                    self.terms.push((index, Term::Edge(value.into(), end.of(entry.time()))))
                }),
                None if accumulator.needs_rank() => None,
                None => add_terms(accumulator, entry, |term| self.terms.push((index, term))),
            };
            served.ok_or(Obstacle::Accumulator(index))?;
        }
        let at = match &group.key[0] {
            Expr::Field(path) if self.by_device && entry.is_plain_device(path) => {
                self.groups.find_key(self.scan.identity.tuple(entry.device()))
            }
            _ => {
                let values = (0..group.key.len()).map(|index| self.key_part(index, entry));
                let values = values.collect::<Option<Vec<_>>>().ok_or(Obstacle::Key)?;
                self.groups.find(group.id(values.into_iter()))
            }
        };
        for (index, term) in &self.terms {
            let states = &mut self.groups.states[*index];
            match term {
                Term::Summary(kind, summary) => states.add_summary(at, *kind, summary),
                Term::Repeated(value, times) => {
                    states.add_repeated(at, value.value().as_ref(), *times);
                }
                Term::Edge(value, time) => {
                    let order = group.order.as_ref();
                    self.scan.identity.write_rank(order, entry.device(), *time, &mut self.rank);
                    states.add(at, value.value().as_ref(), &self.rank);
                }
            }
        }
        Ok(())
    }

    /// Every device's hour asks the same of the calendar, so the answers are kept.
    fn key_part(&mut self, index: usize, entry: &Entry<'_>) -> Option<Value> {
        let expr = &self.group.key[index];
        if !matches!(expr, Expr::Call(..)) {
            return entry.constant(expr);
        } else if self.by_time.len() > MAX_KEPT {
            self.by_time.clear();
        }
        let (time, field) = (known::whole_buckets(entry.time()), self.scan.time_field());
        let kept = self.by_time.entry((index, time.first, time.last));
        let kept = kept.or_insert_with(|| known::throughout(expr, time, |p| p.as_str() == field));
        kept.as_ref().map(Scalar::value).or_else(|| entry.constant(expr))
    }

    pub fn add_matches(&mut self, Matches { batch, layouts, rows }: &Matches<'_>) -> Result<()> {
        let arguments = self.group.accumulators.iter().map(|accumulator| &accumulator.argument);
        let at_once = self.group.key.iter().chain(arguments).map(rows_at_once).min();
        for rows in rows.chunks(at_once.unwrap_or(usize::MAX).min(MAX_PORTION)) {
            self.scan.context.check()?;
            self.add_portion(&Portion { batch, layouts, rows, context: self.scan.context })?;
            self.groups.account()?;
        }
        Ok(())
    }

    /// Adds decoded readings, a run of neighbours with one key at a time.
    fn add_portion(&mut self, matches: &Portion<'_>) -> Result<()> {
        let (rows, group) = (matches.rows, self.group);
        let key = group.key.iter().map(|expr| matches.values(expr, rows));
        let runs = self.runs(&key.collect::<Result<Vec<_>>>()?, matches);
        for (index, accumulator) in group.accumulators.iter().enumerate() {
            if accumulator.reads() == Reads::Sequence {
                self.add_sequence(index, &runs, matches)?;
                continue;
            } else if accumulator.needs_rank() {
                self.add_edges(index, &runs, matches)?;
                continue;
            }
            let values = matches.values(&accumulator.argument, rows)?;
            let states = &mut self.groups.states[index];
            for (at, run) in runs.iter().cloned() {
                match &values {
                    Vector::Constant(v) => states.add_repeated(at, v.as_ref(), run.len() as u32),
                    Vector::Cells(kind, cells) => states.add_cells(at, *kind, &cells[run]),
                    _ => run.for_each(|row| states.add(at, values.get(row).as_ref(), &[])),
                }
            }
        }
        Ok(())
    }

    /// Ranges of the matching rows, each with its group. Where ranks matter, each has one device.
    fn runs(&mut self, key: &[Vector<'_>], matches: &Portion<'_>) -> Vec<(usize, Range<usize>)> {
        let Portion { batch, rows, .. } = matches;
        let mut changed = vec![false; rows.len() + 1];
        (changed[0], changed[rows.len()]) = (true, true);
        key.iter().for_each(|values| values.mark_changes(&mut changed));
        if self.group.needs_rank() {
            for (flag, pair) in changed[1..].iter_mut().zip(rows.windows(2)) {
                *flag |= batch.device[pair[0] as usize] != batch.device[pair[1] as usize];
            }
        }
        let mut known = HashMap::default();
        let run = |ends: &[u32]| {
            let start = ends[0] as usize;
            let mut find = || self.groups.find(self.group.id(key.iter().map(|v| v.get(start))));
            let at = match key {
                [Vector::Cells(_, cells) | Vector::Codes(_, cells, _)] => {
                    *known.entry(cells[start]).or_insert_with(find)
                }
                _ => find(),
            };
            (at, start..ends[1] as usize)
        };
        mask::rows(&changed).windows(2).map(run).collect()
    }

    fn add_sequence(
        &mut self,
        index: usize,
        runs: &[(usize, Range<usize>)],
        matches @ &Portion { batch, rows, .. }: &Portion<'_>,
    ) -> Result<()> {
        let values = matches.values(&self.group.accumulators[index].argument, rows)?;
        for (at, nth) in runs.iter().flat_map(|(at, run)| run.clone().map(|nth| (*at, nth))) {
            let (order, row) = (self.group.order.as_ref(), rows[nth] as usize);
            self.scan.identity.write_row_rank(order, batch, row, &mut self.rank);
            self.groups.states[index].add(at, values.get(nth).as_ref(), &self.rank);
        }
        Ok(())
    }

    /// Only a run's first or last reading can be its group's.
    fn add_edges(
        &mut self,
        index: usize,
        runs: &[(usize, Range<usize>)],
        matches @ &Portion { batch, rows, .. }: &Portion<'_>,
    ) -> Result<()> {
        let accumulator = &self.group.accumulators[index];
        if accumulator.argument.computes() {
            // A reading that fails must fail the query wherever its run happens to end.
            matches.values(&accumulator.argument, rows)?;
        }
        let earliest = self.end(accumulator) == Some(End::Earliest);
        let edge = |run: &Range<usize>| rows[if earliest { run.start } else { run.end - 1 }];
        let edges: Vec<u32> = runs.iter().map(|(_, run)| edge(run)).collect();
        let values = matches.values(&accumulator.argument, &edges)?;
        for (nth, (&(at, _), &row)) in runs.iter().zip(&edges).enumerate() {
            let order = self.group.order.as_ref();
            self.scan.identity.write_row_rank(order, batch, row as usize, &mut self.rank);
            self.groups.states[index].add(at, values.get(nth).as_ref(), &self.rank);
        }
        Ok(())
    }
}

/// An expression's value for the reading at one end of an entry.
fn edge(expr: &Expr, end: End, entry: &Entry<'_>) -> Option<Value> {
    match expr {
        Expr::Field(path) => {
            let mut value = None;
            entry.parts(path, |part| {
                let Summary { before, after, first, last, .. } = part.summary;
                if let (0, cell) =
                    if end == End::Earliest { (before, first) } else { (after, last) }
                {
                    value = Some(part.value(cell)?);
                }
                Some(())
            })?;
            Some(value)
        }
        Expr::Object(_) | Expr::Array(_) => assemble(expr, |inner| edge(inner, end, entry)),
        _ => entry.constant(expr),
    }
}

/// For an accumulator that needs no ranks, to which a missing field is nothing.
#[inline]
fn add_terms(
    accumulator: &Accumulator,
    entry: &Entry<'_>,
    mut add: impl FnMut(Term),
) -> Option<()> {
    let Expr::Field(path) = &accumulator.argument else {
        add(Term::Repeated(entry.constant(&accumulator.argument)?.into(), entry.readings()));
        return Some(());
    };
    let parts = entry.parts(path, |part| {
        if part.has_cells() && accumulator.reads() != Reads::Values {
            add(Term::Summary(part.kind, part.summary));
        } else if part.kind != Kind::String || accumulator.reads() != Reads::Total {
            add(Term::Repeated(Some(part.constant()?).into(), part.summary.count));
        }
        Some(())
    });
    parts.map(drop)
}
