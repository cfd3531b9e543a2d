//! The outputs of `$resample` that treat a field as a series in time.

use bson::{Bson, doc};
use sonde_model::order::compare;
use sonde_model::series::{self, counted, is_reset};
use sonde_model::{Kind, cell_to_f64};

use super::{Part, Piece, Resample, Sample};
use crate::expression::Expr;
use crate::filter::Filter;
use crate::value::{Number, Scalar, present};

#[derive(Clone, Debug)]
pub struct Series {
    pub method: Method,
    pub input: Input,
}

/// Which readings have a value of a series, and what that is.
#[derive(Clone, Debug)]
pub enum Input {
    /// Those for which it gives a number.
    Number(Expr),
    /// Those for which it gives anything but null.
    Value(Expr),
    /// The same readings, with 1 if it gives this, and otherwise 0.
    Equals(Expr, Bson),
    /// All readings, with 1 or 0. One on which the filter fails does not match.
    Matches(Filter),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// `$timeWeightedAvg`
    Mean,
    /// `$timeIn`
    Duration,
    /// `$locf`
    Held,
    /// `$linearFill`
    Interpolated,
    Increase,
    Resets,
    /// For jobs: the times of the nearest values `before` the range and `after` it.
    Neighbours,
    /// For alerts: the `pairs` of neighbours whose values differ, from the `first` value that was read to
    /// the `last`. Reading goes on outside the range until a value is 0.
    Changes,
    /// The same for neighbours that are more than so many milliseconds apart, until any value.
    Gaps(i64),
}

impl Method {
    /// Whether a value counts after its reading, for as long as it holds.
    pub fn holds(self) -> bool {
        matches!(self, Self::Mean | Self::Duration | Self::Held)
    }

    /// Whether a value after the range can change a result.
    pub fn looks_ahead(self) -> bool {
        !self.holds() && self != Self::Resets
    }

    /// Whether it needs more of a piece in that interval than the first and last value.
    pub fn needs_totals(self, is_within: bool) -> bool {
        match self {
            Self::Held | Self::Interpolated | Self::Neighbours => false,
            Self::Changes | Self::Gaps(_) => true,
            _ => is_within,
        }
    }

    /// Whether a part outside the range makes it needless to look further.
    pub fn is_settled_by(self, part: &Part) -> bool {
        self != Self::Changes || part.first.number() == 0.0 || !part.pairs.is_empty()
    }

    /// Whether its result lists two neighbours.
    #[inline]
    fn lists(self, millis: [i64; 2], values: [f64; 2]) -> bool {
        match self {
            Self::Changes => values[0] != values[1],
            Self::Gaps(longest) => millis[1] - millis[0] > longest,
            _ => false,
        }
    }
}

impl Input {
    /// The series' value, given that of the expression.
    pub fn admit(&self, value: Option<&Bson>) -> Option<Scalar> {
        let value = present(value)?;
        match self {
            Self::Equals(_, wanted) => {
                Some(Scalar::double(f64::from(compare(value, wanted).is_eq())))
            }
            Self::Number(_) => Number::of(value).map(|it| Scalar::double(it.to_double())),
            Self::Value(_) | Self::Matches(_) => Some(Some(value.clone()).into()),
        }
    }
}

impl Series {
    /// The part of one or more values, which are the cells of doubles.
    pub fn part_of(&self, millis: &[i64], cells: &[i64], max_gap: i64) -> Part {
        let sample =
            |at: usize| Sample { millis: millis[at], value: Scalar::Cell(Kind::Double, cells[at]) };
        let mut part = Part {
            first: sample(0),
            last: sample(millis.len() - 1),
            has_pair: millis.len() > 1,
            ..Part::default()
        };
        let duration = part.last.millis - part.first.millis;
        match self.method {
            Method::Mean | Method::Duration => {
                part.area = series::area(millis, cells, max_gap);
                part.held = match duration <= max_gap {
                    true => duration,
                    false => millis.windows(2).map(|pair| (pair[1] - pair[0]).min(max_gap)).sum(),
                };
            }
            Method::Increase | Method::Resets => {
                let (resets, increase) = series::count_up(cells);
                part.resets = resets;
                part.increase =
                    increase.unwrap_or_else(|| part.last.number() - part.first.number());
            }
            Method::Changes | Method::Gaps(_) => {
                let pairs = (1..millis.len()).map(|at| {
                    ([millis[at - 1], millis[at]], [cells[at - 1], cells[at]].map(cell_to_f64))
                });
                part.pairs.extend(pairs.filter(|it| self.method.lists(it.0, it.1)).map(|it| it.0));
            }
            Method::Held | Method::Interpolated | Method::Neighbours => {}
        }
        part
    }

    /// Extends a part with the one that follows it.
    pub(super) fn append(&self, part: &mut Part, next: Part, max_gap: i64) {
        let (millis, values) =
            ([part.last.millis, next.first.millis], [part.last.number(), next.first.number()]);
        let held = (millis[1] - millis[0]).min(max_gap);
        part.area += if held > 0 { values[0] * held as f64 + next.area } else { next.area };
        part.held += held + next.held;
        part.increase += counted(values[0], values[1]) + next.increase;
        part.resets += u32::from(is_reset(values[0], values[1])) + next.resets;
        part.pairs.extend(self.method.lists(millis, values).then_some(millis));
        part.pairs.extend(next.pairs);
        (part.last, part.has_pair) = (next.last, true);
    }

    /// Appends its result for each interval. Its parts are at `index` in a device's sorted `pieces`.
    pub(super) fn finish(
        &self,
        stage: &Resample,
        pieces: &[Piece],
        index: usize,
        results: &mut Vec<Scalar>,
    ) {
        let parts = Vec::from_iter(
            pieces.iter().filter_map(|it| Some((it.interval, it.parts[index].as_ref()?))),
        );
        match self.method {
            Method::Mean => results.extend(held_totals(stage, &parts).map(|it| {
                it.map_or(Scalar::NULL, |(area, held)| Scalar::double(area / held as f64))
            })),
            Method::Duration => results.extend(held_totals(stage, &parts).map(|it| {
                it.map_or(Scalar::NULL, |(area, _)| Scalar::Cell(Kind::Int64, area.round() as i64))
            })),
            Method::Increase => results
                .extend(increases(stage, &parts).map(|it| it.map_or(Scalar::NULL, Scalar::double))),
            Method::Resets => results
                .extend(resets(stage, &parts).map(|count| Scalar::Cell(Kind::Int32, count.into()))),
            Method::Held | Method::Interpolated => self.values_at_starts(stage, &parts, results),
            Method::Neighbours => {
                let before = parts.iter().rfind(|it| it.0 < 0).map(|it| it.1.last.millis);
                let after = parts.iter().find(|it| it.0 > 0).map(|it| it.1.first.millis);

                results.push(Some(doc! { "before": before, "after": after }.into()).into());
            }
            Method::Changes | Method::Gaps(_) => {
                let all = parts.into_iter().map(|it| it.1.clone()).reduce(|mut all, next| {
                    self.append(&mut all, next, stage.max_gap);
                    all
                });
                let describe = |all: Part| {
                    let pairs = Bson::from_iter(all.pairs.as_flattened().iter().copied());
                    doc! { "first": all.first.millis, "matches": all.first.number() != 0.0, "pairs": pairs, "last": all.last.millis }
                };
                results.push(Some(all.map(describe).into()).into());
            }
        }
    }

    fn values_at_starts(
        &self,
        stage: &Resample,
        parts: &[(i32, &Part)],
        results: &mut Vec<Scalar>,
    ) {
        let mut passed = 0;
        results.extend(stage.grid.edges()[..stage.grid.len()].iter().map(|&start| {
            passed += parts[passed..].iter().take_while(|it| it.1.first.millis < start).count();
            let before = passed.checked_sub(1).map(|at| &parts[at].1.last);
            let after = parts.get(passed).map(|it| &it.1.first);
            match (self.method, before, after) {
                (Method::Held, ..) if start > stage.now => Scalar::NULL,
                (.., Some(after)) if after.millis == start => after.value.clone(),
                (Method::Held, Some(before), _) if start - before.millis < stage.max_gap => {
                    before.value.clone()
                }
                (Method::Interpolated, Some(before), Some(after))
                    if after.millis - before.millis <= stage.max_gap =>
                {
                    let share =
                        (start - before.millis) as f64 / (after.millis - before.millis) as f64;
                    Scalar::double(before.number() + (after.number() - before.number()) * share)
                }
                _ => Scalar::NULL,
            }
        }));
    }
}

/// For each interval in which a value held: each value times how long it did, and how long any did.
fn held_totals(
    stage: &Resample,
    parts: &[(i32, &Part)],
) -> impl Iterator<Item = Option<(f64, i64)>> + use<> {
    let mut totals = vec![(0.0, 0); stage.grid.len()];
    for (at, &(interval, part)) in parts.iter().enumerate() {
        if let Some(total) =
            totals.get_mut(interval as usize).filter(|_| part.first.millis < stage.now)
        {
            *total = (total.0 + part.area, total.1 + part.held);
        }
        let next = parts.get(at + 1).map_or(i64::MAX, |it| it.1.first.millis);
        let end = next.min(part.last.millis.saturating_add(stage.max_gap)).min(stage.now);
        for (interval, held) in stage.grid.overlaps(interval, part.last.millis, end) {
            totals[interval] =
                (totals[interval].0 + part.last.number() * held as f64, totals[interval].1 + held);
        }
    }
    totals.into_iter().map(|total| (total.1 > 0).then_some(total))
}

fn increases(
    stage: &Resample,
    parts: &[(i32, &Part)],
) -> impl Iterator<Item = Option<f64>> + use<> {
    let mut totals = vec![None; stage.grid.len()];
    let mut add = |interval: usize, amount: f64| {
        totals.get_mut(interval).into_iter().for_each(|total| *total.get_or_insert(0.0) += amount);
    };
    for (at, &(interval, part)) in parts.iter().enumerate() {
        if part.has_pair {
            add(interval as usize, part.increase);
        }
        let Some((_, next)) = parts.get(at + 1) else { continue };
        let (from, to) = (part.last.millis, next.first.millis);
        let change = counted(part.last.number(), next.first.number());
        if from == to {
            add(interval as usize, change);
        }
        for (interval, millis) in stage.grid.overlaps(interval, from, to) {
            add(interval, change * (millis as f64 / (to - from) as f64));
        }
    }
    totals.into_iter()
}

/// A reset counts in the interval of the reading that shows it.
fn resets(stage: &Resample, parts: &[(i32, &Part)]) -> impl Iterator<Item = u32> + use<> {
    let mut counts = vec![0; stage.grid.len()];
    for (at, &(interval, part)) in parts.iter().enumerate() {
        let follows_reset = at > 0 && is_reset(parts[at - 1].1.last.number(), part.first.number());
        if let Some(count) = counts.get_mut(interval as usize) {
            *count += part.resets + u32::from(follows_reset);
        }
    }
    counts.into_iter()
}
