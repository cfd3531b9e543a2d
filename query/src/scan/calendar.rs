//! Evaluates an expression of the time alone, once for each range of time in which it is constant.
//!
//! Such a range is a *step*: a day, for `{$dateTrunc: {unit: "day"}}` in some zone. Every device has
//! the same steps, so a scan learns each once. It guesses that a step is as long as the one before,
//! and searches for its ends only where that fails, as when the clocks change.

use foldhash::HashMap;
use parking_lot::RwLock;
use sonde_model::{Kind, MILLI_NANOS, TimeRange, value};

use super::bounds;
use crate::expression::Expr;
use crate::value::{Scalar, millis};
use crate::vector::{Run, Vector, loops};

/// Periods come one after another, so old steps are forgotten once there are this many.
const MAX_STEPS: usize = 1 << 16;
/// An expression that has this many steps of under a second is evaluated for each reading instead.
const MAX_SHORT_STEPS: usize = 8;
/// A search for a step's end goes about a year at most.
const MAX_REACH_MILLIS: i64 = 1 << 35;

/// The steps of each expression that a scan has asked for, by the expression's address.
#[derive(Default)]
pub(super) struct Calendar(RwLock<HashMap<usize, Steps>>);

#[derive(Clone, Copy)]
struct Step {
    time: TimeRange,
    code: u32,
}

#[derive(Default)]
struct Steps {
    /// Ascending and disjoint. Two that touch have different codes.
    steps: Vec<Step>,
    values: Vec<Scalar>,
    /// The code of each value, by its bytes.
    codes: HashMap<Option<Vec<u8>>, u32>,
    /// The step that was learnt last.
    latest: Option<TimeRange>,
    short_steps: usize,
}

impl Calendar {
    /// The expression's value at each of `times`, which ascend within each of `devices`. `None` if it
    /// changes too often, or fails.
    pub fn evaluate(&self, expr: &Expr, times: &[i64], devices: &[Run]) -> Option<Vector> {
        if let Some(bins) = Bins::of(expr) {
            return bins.evaluate(times, devices);
        }
        let address = std::ptr::from_ref(expr).addr();
        if let Some(known) = self.0.read().get(&address).and_then(|it| it.evaluate(times, devices))
        {
            return Some(known);
        }
        let mut all = self.0.write();
        let steps = all.entry(address).or_default();
        steps.forget_if_full();
        divide(times, devices, |time| steps.learn(expr, time))?;
        steps.evaluate(times, devices)
    }

    /// The expression's value throughout each range, where it has one. `None` as above.
    pub fn throughout(
        &self,
        expr: &Expr,
        ranges: impl Iterator<Item = TimeRange>,
    ) -> Option<(Vec<Scalar>, Vec<Option<u32>>)> {
        if let Some(bins) = Bins::of(expr) {
            let (mut values, mut known) = (Vec::new(), HashMap::default());
            let mut last = None::<Step>;
            let code = |range: TimeRange| {
                let step = last.filter(|it| it.time.contains(range.first)).unwrap_or_else(|| {
                    let (start, time) = bins.containing(range.first);
                    let code = *known.entry(start).or_insert_with(|| {
                        values.push(Scalar::Cell(Kind::Date, start));
                        values.len() as u32 - 1
                    });
                    Step { time, code }
                });
                last = Some(step);
                step.time.covers(range).then_some(step.code)
            };
            let codes = ranges.map(code).collect();
            return Some((values, codes));
        }
        let mut all = self.0.write();
        let steps = all.entry(std::ptr::from_ref(expr).addr()).or_default();
        steps.forget_if_full();
        let mut numbering = Numbering::default();
        let (mut codes, mut known) = (Vec::new(), None::<Step>);
        for range in ranges {
            let first = match known.filter(|it| it.time.contains(range.first)) {
                Some(same) => same,
                None => *known.insert(steps.learn(expr, range.first)?),
            };
            let mut step = first;
            while step.code == first.code && step.time.last < range.last {
                step = steps.learn(expr, step.time.last + 1)?;
            }
            codes.push(
                (step.code == first.code).then(|| numbering.local(first.code, &steps.values)),
            );
        }
        Some((numbering.values, codes))
    }
}

/// Numbers anew the values that one table uses.
#[derive(Default)]
struct Numbering {
    values: Vec<Scalar>,
    /// By the code among all values.
    codes: Vec<Option<u32>>,
}

impl Numbering {
    #[inline]
    fn local(&mut self, code: u32, all: &[Scalar]) -> u32 {
        if self.codes.len() < all.len() {
            self.codes.resize(all.len(), None);
        }
        *self.codes[code as usize].get_or_insert_with(|| {
            self.values.push(all[code as usize].clone());
            self.values.len() as u32 - 1
        })
    }
}

/// Divides times into runs, given the step that holds any time.
#[inline]
fn divide(
    times: &[i64],
    devices: &[Run],
    mut step_at: impl FnMut(i64) -> Option<Step>,
) -> Option<Vec<Run>> {
    let mut runs = Vec::new();
    for (_, mut rows) in Run::ranges(devices) {
        while !rows.is_empty() {
            let rest = &times[rows.clone()];
            let Step { time, code } = step_at(rest[0])?;
            rows.start += loops::count_up_to(rest, time.last);
            Run::push(&mut runs, rows.start, code);
        }
    }
    Some(runs)
}

/// The nanoseconds of some whole milliseconds.
fn nanos(first: i64, last: i64) -> TimeRange {
    let start = |millis: i64| millis.saturating_mul(MILLI_NANOS);
    TimeRange { first: start(first), last: start(last).saturating_add(MILLI_NANOS - 1) }
        .intersection(TimeRange::ALL)
}

/// Steps of one length, each of whose value is its start. They need no learning.
#[derive(Clone, Copy)]
struct Bins {
    origin: i64,
    length: i64,
}

impl Bins {
    fn of(expr: &Expr) -> Option<Self> {
        let Expr::Call(_, arguments) = expr else { return None };
        let (origin, length) =
            expr.fixed_bins().filter(|_| matches!(arguments[0], Expr::Field(_)))?;
        Some(Self { origin, length })
    }

    /// A bin's start in milliseconds, and its times.
    #[inline]
    fn containing(self, time: i64) -> (i64, TimeRange) {
        let start = millis(time) - (millis(time) - self.origin).rem_euclid(self.length);
        (start, nanos(start, start + self.length - 1))
    }

    fn evaluate(self, times: &[i64], devices: &[Run]) -> Option<Vector> {
        let ends =
            || Run::ranges(devices).flat_map(|(_, rows)| [times[rows.start], times[rows.end - 1]]);
        let (first, last) = (self.containing(ends().min()?).0, self.containing(ends().max()?).0);
        let count = (last - first) / self.length + 1;
        if count > times.len() as i64 {
            return Some(Vector::of_cells(
                Kind::Date,
                times.iter().map(|&it| self.containing(it).0).collect(),
            ));
        }
        let runs = divide(times, devices, |time| {
            let code = (millis(time) - first) / self.length;
            let start = first + code * self.length;
            Some(Step { time: nanos(start, start + self.length - 1), code: code as u32 })
        })?;
        let values = (0..count).map(|code| Scalar::Cell(Kind::Date, first + code * self.length));
        Some(Vector::of_runs(values.collect(), runs))
    }
}

impl Steps {
    fn forget_if_full(&mut self) {
        if self.steps.len() > MAX_STEPS {
            *self = Self::default();
        }
    }

    /// `None` unless every time is in a step that has been learnt.
    fn evaluate(&self, times: &[i64], devices: &[Run]) -> Option<Vector> {
        let mut numbering = Numbering::default();
        let mut next = 0;
        let runs = divide(times, devices, |time| {
            if !self.steps.get(next).is_some_and(|it| it.time.contains(time)) {
                next = self.steps.partition_point(|it| it.time.last < time);
            }
            let step = self.steps.get(next).filter(|it| it.time.first <= time)?;
            next += 1;
            Some(Step { code: numbering.local(step.code, &self.values), ..*step })
        })?;
        Some(Vector::of_runs(numbering.values, runs))
    }

    /// The step that holds a time, which is learnt if need be.
    fn learn(&mut self, expr: &Expr, time: i64) -> Option<Step> {
        let mut at = self.steps.partition_point(|it| it.time.last < time);
        if let Some(known) = self.steps.get(at).filter(|it| it.time.first <= time) {
            return Some(*known);
        } else if self.short_steps > MAX_SHORT_STEPS {
            return None;
        }
        let (before, after) =
            (at.checked_sub(1).map(|at| self.steps[at]), self.steps.get(at).copied());
        let gap = TimeRange {
            first: before.map_or(TimeRange::ALL.first, |it| it.time.last + 1),
            last: after.map_or(TimeRange::ALL.last, |it| it.time.first - 1),
        };
        let Some((found, value)) = self.guess(expr, time, gap).or_else(|| search(expr, time, gap))
        else {
            // The expression fails somewhere, so no more is learnt of it.
            self.short_steps = usize::MAX;
            return None;
        };
        let mut step = Step { time: found, code: self.code_of(value)? };
        if let Some(after) =
            after.filter(|it| it.code == step.code && it.time.first - 1 == found.last)
        {
            step.time.last = after.time.last;
            self.steps.remove(at);
        }
        if let Some(before) =
            before.filter(|it| it.code == step.code && it.time.last + 1 == found.first)
        {
            step.time.first = before.time.first;
            at -= 1;
            self.steps.remove(at);
        }
        self.steps.insert(at, step);
        self.latest = Some(step.time);
        self.short_steps += usize::from(millis(found.last) - millis(found.first) < 999);
        Some(step)
    }

    /// Tries a step that is as long as the latest, and lies a whole number of such steps from it.
    fn guess(&self, expr: &Expr, time: i64, gap: TimeRange) -> Option<(TimeRange, Scalar)> {
        let (origin, end) = self.latest.map(|it| (millis(it.first), millis(it.last)))?;
        let guessed =
            Bins { origin, length: end - origin + 1 }.containing(time).1.intersection(gap);
        Some((guessed, bounds::throughout(expr, guessed)?))
    }

    fn code_of(&mut self, value: Scalar) -> Option<u32> {
        let bytes = value.with(|value| value.map(value::to_bytes)).transpose().ok()?;
        Some(*self.codes.entry(bytes).or_insert_with(|| {
            self.values.push(value);
            self.values.len() as u32 - 1
        }))
    }
}

/// Finds how far around a time, within `gap`, the expression is constant.
fn search(expr: &Expr, time: i64, gap: TimeRange) -> Option<(TimeRange, Scalar)> {
    let now = millis(time);
    let value = bounds::throughout(expr, nanos(now, now))?;
    let reach = |range: &dyn Fn(i64) -> TimeRange, most: i64| {
        let (mut known, mut beyond) = (0, most.min(MAX_REACH_MILLIS) + 1);
        while beyond - known > 1 {
            let tried = known.midpoint(beyond);
            match bounds::throughout(expr, range(tried)) {
                Some(_) => known = tried,
                None => beyond = tried,
            }
        }
        known
    };
    let back = reach(&|it| nanos(now - it, now), now - millis(gap.first));
    let ahead = reach(&|it| nanos(now, now + it), millis(gap.last) - now);
    Some((nanos(now - back, now + ahead), value))
}
