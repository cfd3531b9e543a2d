//! Adds many summaries of one segment to their groups, an accumulator at a time.
//!
//! This gives what [`Aggregator::add_entry`] would for each. It needs each field that is read to have
//! one type throughout the segment, and each part of the key to be a field or a calendar key.

use std::rc::Rc;

use sonde_model::{ColumnSummaries, Kind, key};

use super::aggregator::{Aggregator, End};
use super::keys::find_each;
use crate::accumulator::{Accumulator, Function, Reads, States, can_use_squares};
use crate::expression::Expr;
use crate::scan::layout::Role;
use crate::scan::rank::Ranker;
use crate::scan::summaries::Candidate;
use crate::scan::summary_view::BlockSummaries;
use crate::value::{Scalar, Value, millis};
use crate::vector::{Codes, Run, Vector};

/// Where an accumulator finds its values.
enum Argument<'a> {
    Constant(&'a Value),
    Statistics(&'a ColumnSummaries),
    Squares(&'a ColumnSummaries),
    /// A field of the reading at one end. It is the time if there is no column.
    Endpoint(Option<&'a ColumnSummaries>, End),
    /// The times of the readings at both ends.
    Times,
}

/// One part of the key: its values, and for each chosen summary the code of the one that it has.
type KeyPart = (Rc<Vec<Scalar>>, Vec<Option<u32>>);

impl Aggregator<'_, '_> {
    /// Adds the candidates that answer, and leaves the rest. Returns false, having added none, if the
    /// candidates are worth trying one at a time instead.
    pub fn try_bulk(
        &mut self,
        entries: &BlockSummaries<'_>,
        candidates: &mut Vec<Candidate>,
    ) -> bool {
        let Self { scan, group, .. } = *self;
        let arguments = group.accumulators.iter().map(|it| self.argument(it, entries));
        let Some(arguments) = arguments.collect::<Option<Vec<_>>>() else {
            // Summaries of these seldom answer, and it takes longer to try each than to decode it.
            return group
                .accumulators
                .iter()
                .any(|it| matches!(it.reads(), Reads::Values | Reads::Sequence));
        };
        let mut chosen = Vec::from_iter(
            candidates.iter().filter(|it| scan.all_match(&it.1)).map(|it| it.0 as u32),
        );
        for argument in &arguments {
            argument.retain_served(&mut chosen);
        }
        let is_by_device = self.by_device
            && matches!(&group.key[..], [Expr::Field(it)] if entries.is_plain_device(it));
        let parts = group
            .key
            .iter()
            .filter(|_| !is_by_device)
            .map(|part| self.key_part(part, entries, &chosen));
        let Some(parts) = parts.collect::<Option<Vec<_>>>() else { return false };
        let key = with_one_key(parts, &mut chosen);

        let mut taken = chosen.iter().peekable();
        candidates.retain(|&(at, _)| taken.next_if_eq(&&(at as u32)).is_none());
        let are_whole_groups =
            is_by_device && entries.blocks.are_whole() && entries.width >= entries.blocks.width();
        if let Some(top_k) = self.top_k.filter(|_| are_whole_groups) {
            // Each summary is a whole group, so those that cannot be among the best are dropped.
            let mut trial = group.accumulators[top_k.accumulator].states();
            trial.grow_to(chosen.len());
            let each_alone = Vec::from_iter(0..chosen.len() as u32);
            arguments[top_k.accumulator].add(
                &mut *trial,
                entries,
                &chosen,
                &each_alone,
                &mut self.ranker,
            );
            if let Some(estimates) = trial.estimates(chosen.len()) {
                chosen =
                    top_k.admit(&estimates).into_iter().map(|nth| chosen[nth as usize]).collect();
            }
        }
        let groups = if is_by_device {
            let devices =
                chosen.iter().map(|&at| self.ranker.tuple(entries.get(at as usize).device()));
            self.groups.find_keys(devices)
        } else {
            find_each(&key, chosen.len(), group, &mut self.groups)
        };
        for (argument, states) in arguments.iter().zip(&mut self.groups.states) {
            argument.add(&mut **states, entries, &chosen, &groups, &mut self.ranker);
        }
        true
    }

    fn argument<'a>(
        &self,
        of: &'a Accumulator,
        entries: &'a BlockSummaries<'_>,
    ) -> Option<Argument<'a>> {
        let readings = self.scan.readings;
        let path = match &of.argument {
            Expr::Constant(value) if !of.needs_rank() => return Some(Argument::Constant(value)),
            Expr::Field(path) => path,
            _ => return None,
        };
        match (entries.role(path), of.reads()) {
            (Role::Time, Reads::Extremes) => Some(Argument::Times),
            (Role::Time, Reads::Presence) => None,
            (Role::Time, _) => Some(Argument::Endpoint(None, self.end(of)?)),
            (_, Reads::Presence | Reads::Total | Reads::Extremes) => {
                entries.uniform(path).map(Argument::Statistics)
            }
            // Expiry keeps no squares, and a query must not tell whether that has happened yet.
            _ if matches!(of.function, Function::Deviation { .. }) => {
                let has_expired = readings
                    .spec
                    .retention
                    .expiry
                    .refuses(*entries.summaries.first_time.iter().min()?);
                entries.uniform(path).filter(|_| !has_expired).map(Argument::Squares)
            }
            _ => Some(Argument::Endpoint(Some(entries.only_column(path)?), self.end(of)?)),
        }
    }

    fn key_part(
        &self,
        part: &Expr,
        entries: &BlockSummaries<'_>,
        chosen: &[u32],
    ) -> Option<KeyPart> {
        let views = chosen.iter().map(|&at| entries.get(at as usize));
        let path = match part {
            Expr::Constant(value) => {
                return Some((vec![value.clone().into()].into(), vec![Some(0); chosen.len()]));
            }
            Expr::Field(path) => path,
            Expr::Call(..) if part.reads_only(&|path| entries.role(path) == Role::Time) => {
                let (values, codes) =
                    self.scan.context.calendar.throughout(part, views.map(|it| it.time()))?;
                return Some((values.into(), codes));
            }
            _ => return None,
        };
        if let Role::Device(index) = entries.role(path) {
            let devices = (0..entries.blocks.len()).map(|block| entries.blocks.device(block));
            let values = entries
                .is_plain_device(path)
                .then(|| devices.map(|it| key::value_at(it, index.into()).into()))?;
            return Some((Rc::new(values.collect()), views.map(|it| Some(it.block())).collect()));
        }
        let column = entries.only_column(path)?;
        let (kind, cells) =
            (column.field.kind, chosen.iter().map(|&at| column.min[at as usize]).collect());
        let Codes { values, codes } = match kind.has_dictionary() {
            true => {
                let values = (0..column.dictionary.len() as i64)
                    .map(|code| kind.value(code, &column.dictionary).into());
                Codes { values: Rc::new(values.collect()), codes: Rc::new(cells) }
            }
            false if chosen.is_empty() => return Some(Default::default()),
            false => Vector::of_cells(kind, cells).to_codes(chosen.len()),
        };
        let is_constant = |at: usize| {
            column.min[at] == column.max[at] && column.count[at] == entries.summaries.readings[at]
        };
        let codes = chosen
            .iter()
            .zip(codes.iter())
            .map(|(&at, &code)| is_constant(at as usize).then_some(code as u32));
        Some((values, codes.collect()))
    }
}

/// Leaves chosen the summaries whose readings all have one key, and returns the parts of those keys.
fn with_one_key(parts: Vec<KeyPart>, chosen: &mut Vec<u32>) -> Vec<Codes> {
    if parts.is_empty() {
        return Vec::new();
    }
    let kept = Vec::from_iter(
        (0..chosen.len()).filter(|&nth| parts.iter().all(|part| part.1[nth].is_some())),
    );
    *chosen = kept.iter().map(|&nth| chosen[nth]).collect();
    let codes = |all: Vec<Option<u32>>| {
        Rc::new(kept.iter().filter_map(|&nth| all[nth]).map(i64::from).collect())
    };
    parts.into_iter().map(|(values, all)| Codes { values, codes: codes(all) }).collect()
}

impl Argument<'_> {
    /// Drops the summaries that lack what it needs.
    fn retain_served(&self, chosen: &mut Vec<u32>) {
        match *self {
            Self::Squares(column) => chosen.retain(|&at| can_use_squares(column, at as usize)),
            Self::Endpoint(Some(column), end) => {
                let gaps = end.pick(&column.before, &column.after);
                let has_value = |at: usize| {
                    !column.field.kind.has_dictionary() || column.min[at] == column.max[at]
                };
                chosen.retain(|&at| gaps[at as usize] == 0 && has_value(at as usize));
            }
            _ => {}
        }
    }

    /// Adds each of the `chosen` summaries to the one of `groups` beside it.
    fn add(
        &self,
        states: &mut dyn States,
        entries: &BlockSummaries<'_>,
        chosen: &[u32],
        groups: &[u32],
        ranker: &mut Ranker<'_>,
    ) {
        let pairs = chosen.iter().zip(groups).map(|(&at, &to)| (at as usize, to as usize));
        match *self {
            Self::Statistics(column) | Self::Squares(column) => {
                states.add_summaries(groups, column, chosen)
            }
            Self::Constant(value) => {
                let mut end = 0;
                let run = |(at, group): (usize, usize)| {
                    end += entries.summaries.readings[at];
                    Run { end, code: group as u32 }
                };
                states.add_constant(&Vec::from_iter(pairs.map(run)), value.as_ref());
            }
            Self::Times => pairs.for_each(|(at, group)| {
                let time = entries.get(at).time();
                states.add_cells(group, Kind::Date, &[millis(time.first), millis(time.last)]);
            }),
            Self::Endpoint(column, end) => pairs.for_each(|(at, group)| {
                let entry = entries.get(at);
                let time = end.of(entry.time());
                let value = match column {
                    Some(it) => {
                        it.field.kind.value(end.pick(&it.first, &it.last)[at], &it.dictionary)
                    }
                    None => Scalar::Cell(Kind::Date, millis(time)).value(),
                };
                states.add(group, value.as_ref(), ranker.of_time(entry.device(), time));
            }),
        }
    }
}
