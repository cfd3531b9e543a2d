//! Window functions on vectors whose rows are sorted by partition, and then by a date.

use std::iter::repeat_n;
use std::ops::Range;
use std::rc::Rc;

use sonde_model::{Kind, cell_to_f64};

use super::Column;
use super::aggregate::deviation_of;
use super::output::{Method, Output};
use super::series::Ties;
use super::sliding::joined;
use crate::accumulator::Function;
use crate::error::Result;
use crate::stage::{StageContext, bounds};
use crate::value::{Moments, Number, Scalar, present};
use crate::vector::loops::{self, double_order};
use crate::vector::{Cells, CellsBuilder, Codes, Run, Runs, Vector};

/// The rows that a function runs on.
#[derive(Clone, Copy)]
struct SortedRows<'a> {
    runs: &'a [Run],
    len: usize,
    /// Each row's `sortBy` value. Empty if the function needs none.
    dates: &'a [i64],
}

impl Output {
    /// Whether [`Self::evaluate`] needs the rows' dates.
    pub fn reads_dates(&self) -> bool {
        self.frame.is_range()
            || self.compares_rows()
            || matches!(
                self.method,
                Method::Derivative(_) | Method::Integral(_) | Method::Interpolate
            )
    }

    /// Whether each result is a number or one of its inputs, and not a collection of them.
    pub fn is_small(&self) -> bool {
        use Function::{MergeObjects, Pick, Push, Set};
        !matches!(
            self.method,
            Method::Accumulator(Push { .. } | Set { .. } | MergeObjects | Pick(_))
        )
    }

    /// The result for each row, given the function's input. Each run is a partition.
    pub fn evaluate(
        &self,
        input: &Vector,
        runs: &[Run],
        dates: &[i64],
        host: &dyn StageContext,
    ) -> Result<Vector> {
        let partitions =
            SortedRows { runs, len: runs.last().map_or(0, |run| run.end as usize), dates };
        match self.on_cells(input, partitions) {
            Some(results) => Ok(results),
            None => self.row_by_row(input, partitions, host),
        }
    }

    fn on_cells(&self, input: &Vector, partitions: SortedRows<'_>) -> Option<Vector> {
        let count = |rows: usize| Scalar::from(Some(Number::integer(rows as i128, false).into()));
        let function = match &self.method {
            Method::Shift { by, default } => {
                return Some(shift(input, partitions, *by, Some(default.clone()).into()));
            }
            Method::CarryForward => return Some(carry_forward(input, partitions)),
            &Method::Derivative(unit) => {
                return self.derivative(&doubles(input, partitions)?, partitions, unit?);
            }
            &Method::Integral(unit) => {
                return self.integral(&doubles(input, partitions)?, partitions, unit?);
            }
            Method::Rank(Ties::Ignore) => {
                let numbers =
                    Run::ranges(partitions.runs).flat_map(|(_, rows)| 1..=rows.len() as i64);
                return Some(Vector::of_cells(Kind::Int32, numbers.collect()));
            }
            Method::Accumulator(Function::Count) => {
                return self.each_window(partitions, Kind::Int32, |_| {
                    |rows: Range<usize>| count(rows.len())
                });
            }
            Method::Accumulator(function) => function,
            _ => return None,
        };
        if let &Function::Deviation { sample } = function {
            return self.deviation(&doubles(input, partitions)?, partitions, sample);
        }
        let input = &input.to_cells(partitions.len)?;
        if let Some(results) = self.over_neighbours(function, input, partitions) {
            return Some(Vector::of_cells(Kind::Double, results));
        }
        match function {
            Function::Average => self.average(input, partitions),
            _ if !input.exceptions.iter().all(|it| is_absent(&it.1)) => None,
            Function::Sum => self.sum(input, partitions),
            Function::Min => self.extreme(input, partitions, |later, earlier| later < earlier),
            Function::Max if self.frame.slides() => {
                self.extreme(input, partitions, |later, earlier| later >= earlier)
            }
            Function::Max => self.extreme(input, partitions, |later, earlier| later > earlier),
            _ => None,
        }
    }

    /// For doubles and a window of a few rows, where joining each window afresh in vector instructions
    /// is faster than sliding it.
    fn over_neighbours(
        &self,
        function: &Function,
        input: &Cells,
        partitions: SortedRows<'_>,
    ) -> Option<Vec<i64>> {
        const MAX_NEIGHBOURS: usize = 32;
        let (before, after) =
            self.frame.neighbours().filter(|it| it.0.saturating_add(it.1) <= MAX_NEIGHBOURS)?;
        (input.kind == Kind::Double && input.exceptions.is_empty()).then_some(())?;
        let bits = |number: f64| number.to_bits() as i64;
        let add = move |a, b| bits(cell_to_f64(a) + cell_to_f64(b));
        let whole = |cell, _| cell;
        let frame = (&input.cells[..], partitions.runs, before, after);
        Some(match function {
            Function::Sum => fold_neighbours(frame, add, move |sum, _| add(sum, 0)),
            Function::Average => fold_neighbours(frame, add, move |sum, count| {
                bits(cell_to_f64(add(sum, 0)) / count)
            }),
            Function::Min => fold_neighbours(
                frame,
                |a, b| if double_order(b) < double_order(a) { b } else { a },
                whole,
            ),
            Function::Max => fold_neighbours(
                frame,
                |a, b| if double_order(b) >= double_order(a) { b } else { a },
                whole,
            ),
            _ => return None,
        })
    }

    /// `start` is given a partition's rows, and returns the function of its windows. Their rows count
    /// from the partition's first.
    #[inline]
    fn each_window<F: FnMut(Range<usize>) -> Scalar>(
        &self,
        SortedRows { runs, len, dates }: SortedRows<'_>,
        kind: Kind,
        start: impl Fn(Range<usize>) -> F,
    ) -> Option<Vector> {
        let mut results = CellsBuilder::new(kind, len);
        for (_, rows) in Run::ranges(runs) {
            let mut window =
                self.frame.over_dates(rows.len(), dates.get(rows.clone()).unwrap_or_default())?;
            let mut function = start(rows.clone());
            (0..rows.len()).for_each(|row| results.push(function(window(row))));
        }
        Some(results.finish())
    }

    fn average(&self, input: &Cells, partitions: SortedRows<'_>) -> Option<Vector> {
        // Doubles add longs inexactly.
        let term = |kind, cell| match kind {
            Kind::Double => Some((cell_to_f64(cell), 1.0)),
            Kind::Int32 => Some((cell as f64, 1.0)),
            Kind::Int64 if cell.unsigned_abs() < 1 << 40 => Some((cell as f64, 1.0)),
            Kind::Int64 => None,
            _ => Some((0.0, 0.0)),
        };
        let mut terms = Vec::with_capacity(partitions.len);
        for &cell in input.cells.iter() {
            terms.push(term(input.kind, cell)?);
        }
        for (row, value) in input.exceptions.iter() {
            terms[*row as usize] = match value {
                Scalar::Cell(kind, cell) => term(*kind, *cell)?,
                Scalar::Boxed(value) if Number::of(value).is_some() => return None,
                _ => (0.0, 0.0),
            };
        }
        self.each_window(partitions, Kind::Double, |rows| {
            let terms = &terms[rows];
            let mut total = joined(|row| terms[row], |a: (f64, f64), b| (a.0 + b.0, a.1 + b.1));
            move |rows| match total(rows) {
                (_, 0.0) => Scalar::NULL,
                (sum, count) => Scalar::double(sum / count),
            }
        })
    }

    fn sum(&self, input: &Cells, partitions: SortedRows<'_>) -> Option<Vector> {
        let present = input.flags(|_| true, |_| false);
        match input.kind {
            Kind::Double => self.each_window(partitions, Kind::Double, |rows| {
                let (cells, present) = (&input.cells[rows.clone()], &present[rows]);
                let term = move |row: usize| {
                    (if present[row] { cell_to_f64(cells[row]) } else { 0.0 }, present[row])
                };
                let mut total = joined(term, |a, b| (a.0 + b.0, a.1 | b.1));
                move |rows: Range<usize>| match total(rows) {
                    (sum, true) => Scalar::double(sum),
                    (_, false) => Scalar::Cell(Kind::Int32, 0),
                }
            }),
            Kind::Int32 => self.each_window(partitions, Kind::Int32, |rows| {
                let (cells, present) = (&input.cells[rows.clone()], &present[rows]);
                let mut total =
                    joined(move |row| cells[row] * i64::from(present[row]), |a, b| a + b);
                move |rows| {
                    let sum = total(rows);
                    Scalar::Cell(
                        if i32::try_from(sum).is_ok() { Kind::Int32 } else { Kind::Int64 },
                        sum,
                    )
                }
            }),
            _ => None,
        }
    }

    fn deviation(&self, input: &[f64], partitions: SortedRows<'_>, sample: bool) -> Option<Vector> {
        let slides = self.frame.slides();
        self.each_window(partitions, Kind::Double, |rows| {
            let input = &input[rows];
            let mut moments = joined(move |row| Moments::of(input[row], input[row]), Moments::join);
            move |rows| deviation_of(moments(rows), sample, slides)
        })
    }

    fn derivative(&self, input: &[f64], partitions: SortedRows<'_>, unit: i64) -> Option<Vector> {
        self.each_window(partitions, Kind::Double, |rows| {
            let (input, dates) = (&input[rows.clone()], &partitions.dates[rows]);
            move |Range { start, end }: Range<usize>| match start < end
                && dates[start] != dates[end - 1]
            {
                true => {
                    let slope =
                        (input[end - 1] - input[start]) / (dates[end - 1] - dates[start]) as f64;
                    Scalar::double(slope * unit as f64)
                }
                false => Scalar::NULL,
            }
        })
    }

    fn integral(&self, input: &[f64], partitions: SortedRows<'_>, unit: i64) -> Option<Vector> {
        self.each_window(partitions, Kind::Double, |rows| {
            let (input, dates) = (&input[rows.clone()], &partitions.dates[rows]);
            let area = move |row: usize| {
                (input[row] + input[row + 1]) * (dates[row + 1] - dates[row]) as f64 / 2.0
            };
            let mut areas = joined(area, |a, b| a + b);
            move |rows: Range<usize>| match rows.is_empty() {
                true => Scalar::NULL,
                false => Scalar::double(areas(rows.start..rows.end - 1) / unit as f64),
            }
        })
    }

    /// `wins` is given the sort keys of a later value and an earlier one.
    fn extreme(
        &self,
        input: &Cells,
        partitions: SortedRows<'_>,
        wins: impl Fn(i64, i64) -> bool + Copy,
    ) -> Option<Vector> {
        let kind = Some(input.kind).filter(|&kind| kind != Kind::Null)?;
        let key = move |cell| if kind == Kind::Double { double_order(cell) } else { cell };
        let better = move |earlier: Option<i64>, later| match earlier.zip(later) {
            Some((a, b)) if wins(key(b), key(a)) => later,
            _ => earlier.or(later),
        };
        let present = input.flags(|_| true, |_| false);
        self.each_window(partitions, kind, |rows| {
            let (cells, present) = (&input.cells[rows.clone()], &present[rows]);
            let mut best = joined(move |row| present[row].then_some(cells[row]), better);
            move |rows| best(rows).map_or(Scalar::NULL, |cell| Scalar::Cell(kind, cell))
        })
    }

    /// Runs the function's cursor over each partition.
    fn row_by_row(
        &self,
        input: &Vector,
        partitions: SortedRows<'_>,
        host: &dyn StageContext,
    ) -> Result<Vector> {
        let mut reservation = host.budget().reserve("a partition of $setWindowFields");
        let mut bytes =
            4 * size_of::<Scalar>() * partitions.len + input.boxed_bytes(partitions.len);
        reservation.grow_to(bytes)?;
        let mut inputs = input.to_scalars(partitions.len).into_iter();
        let mut results = Vec::with_capacity(partitions.len);
        for (_, rows) in Run::ranges(partitions.runs) {
            host.check()?;
            let dates = partitions.dates.get(rows.clone()).unwrap_or_default();
            let positions =
                Column::new(dates.iter().map(|&date| Scalar::Cell(Kind::Date, date)).collect());
            let tied =
                Vec::from_iter((0..dates.len()).map(|row| row > 0 && dates[row - 1] == dates[row]));
            let input = Vec::from_iter(inputs.by_ref().take(rows.len()));
            let working_bytes = self.working_bytes(&input, &positions)?;
            reservation.grow_to(bytes + working_bytes)?;
            let mut cursor = self.start(Column::new(input), &positions, &tied)?;
            for row in 0..rows.len() {
                let result = cursor(row)?;
                bounds::check([&result].into_iter())?;
                let result = Scalar::from(Some(result));
                bytes += result.heap_bytes();
                reservation.grow_to(bytes + working_bytes)?;
                results.push(result);
            }
        }
        Ok(Vector::of_scalars(results))
    }
}

/// Joins each row's cell with so many before and after it in its run. `finish` is also given how many
/// were joined.
fn fold_neighbours(
    (cells, runs, before, after): (&[i64], &[Run], usize, usize),
    join: impl Fn(i64, i64) -> i64 + Copy,
    finish: impl Fn(i64, f64) -> i64 + Copy,
) -> Vec<i64> {
    let width = before + 1 + after;
    let mut results = vec![0; cells.len()];
    if cells.len() >= width {
        let full =
            loops::map(&loops::join_neighbours(cells, width, join), |it| finish(it, width as f64));
        results[before..before + full.len()].copy_from_slice(&full);
    }
    for (_, Range { start, end }) in Run::ranges(runs) {
        for row in (start..end.min(start + before)).chain(end.saturating_sub(after).max(start)..end)
        {
            let window = &cells[row.saturating_sub(before).max(start)..end.min(row + after + 1)];
            results[row] =
                finish(window[1..].iter().copied().fold(window[0], join), window.len() as f64);
        }
    }
    results
}

fn is_absent(value: &Scalar) -> bool {
    matches!(value, Scalar::Missing | Scalar::Cell(Kind::Null, _))
}

/// The values, if all are doubles or ints.
fn doubles(input: &Vector, partitions: SortedRows<'_>) -> Option<Vec<f64>> {
    let input = input.to_cells(partitions.len).filter(|it| it.exceptions.is_empty())?;
    match input.kind {
        Kind::Double => Some(loops::map(&input.cells, cell_to_f64)),
        Kind::Int32 => Some(loops::map(&input.cells, |cell| cell as f64)),
        _ => None,
    }
}

/// The last value in the same partition that is neither null nor missing.
fn carry_forward(input: &Vector, partitions: SortedRows<'_>) -> Vector {
    let absent = match input {
        Vector::Cells(cells) => cells.flags(|_| cells.kind == Kind::Null, is_absent),
        _ => input.flags(partitions.len, |it| it.with(|value| present(value).is_none())),
    };
    let mut pieces = Vec::new();
    for (_, rows) in Run::ranges(partitions.runs) {
        let mut start = rows.start;
        for same in absent[rows.clone()].chunk_by(|a, b| a == b) {
            match (same[0], start == rows.start) {
                (false, _) => pieces.push((0, start..start + same.len())),
                (true, true) => pieces.extend(repeat_n((1, 0..1), same.len())),
                (true, false) => pieces.extend(repeat_n((0, start - 1..start), same.len())),
            }
            start += same.len();
        }
    }
    Vector::join(&[(input.clone(), partitions.len), (Vector::Constant(Scalar::NULL), 1)], &pieces)
}

/// The value `by` rows on in the same partition, or `default` where there is none.
fn shift(input: &Vector, partitions: SortedRows<'_>, by: i64, default: Scalar) -> Vector {
    let mut pieces = Vec::new();
    for (_, rows) in Run::ranges(partitions.runs) {
        let distance = usize::try_from(by.unsigned_abs()).unwrap_or(usize::MAX).min(rows.len());
        let padding = repeat_n((1, 0..1), distance);
        match by < 0 {
            true => pieces.extend(padding.chain([(0, rows.start..rows.end - distance)])),
            false => {
                pieces.extend([(0, rows.start + distance..rows.end)].into_iter().chain(padding))
            }
        }
    }
    let parts = [(input.clone(), partitions.len), (Vector::Constant(default.clone()), 1)];
    let mut results = Vector::join(&parts, &pieces);
    // A row that lacks the input gives the default too.
    let replace = |value: &mut Scalar| {
        if matches!(value, Scalar::Missing) {
            *value = default.clone();
        }
    };
    match &mut results {
        Vector::Cells(cells) => {
            Rc::make_mut(&mut cells.exceptions).iter_mut().for_each(|it| replace(&mut it.1))
        }
        Vector::Codes(Codes { values, .. }) | Vector::Runs(Runs { values, .. }) => {
            Rc::make_mut(values).iter_mut().for_each(replace)
        }
        Vector::Constant(value) => replace(value),
    }
    results
}
