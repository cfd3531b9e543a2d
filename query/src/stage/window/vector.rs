//! Window functions on vectors whose rows are sorted by partition, and then by a date.

use std::ops::Range;

use sonde_model::{Kind, cell_to_f64};

use super::Column;
use super::output::{Method, Output};
use super::series::Ties;
use super::sliding::joined;
use crate::accumulator::Function;
use crate::error::Result;
use crate::stage::{StageContext, bounds};
use crate::value::{Number, Scalar};
use crate::vector::loops::double_order;
use crate::vector::{Cells, CellsBuilder, Run, Vector};

const NULL: Scalar = Scalar::Cell(Kind::Null, 0);

/// The rows that a function runs on.
#[derive(Clone, Copy)]
struct Partitions<'a> {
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

    /// Whether its results take no more memory than its input.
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
            Partitions { runs, len: runs.last().map_or(0, |run| run.end as usize), dates };
        match self.on_cells(input, partitions) {
            Some(results) => Ok(results),
            None => self.row_by_row(input, partitions, host),
        }
    }

    fn on_cells(&self, input: &Vector, partitions: Partitions<'_>) -> Option<Vector> {
        let count = |rows: usize| Scalar::from(Some(Number::integer(rows as i128, false).into()));
        let function = match &self.method {
            Method::Shift { by, default } => {
                return Some(shift(
                    &input.to_cells(partitions.len)?,
                    partitions,
                    *by,
                    Some(default.clone()).into(),
                ));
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
        let input = &input.to_cells(partitions.len)?;
        match function {
            Function::Average => self.average(input, partitions),
            _ if !input.exceptions.is_empty() => None,
            Function::Sum => self.sum(input, partitions),
            Function::Min => self.extreme(input, partitions, |later, earlier| later < earlier),
            Function::Max if self.frame.slides() => {
                self.extreme(input, partitions, |later, earlier| later >= earlier)
            }
            Function::Max => self.extreme(input, partitions, |later, earlier| later > earlier),
            _ => None,
        }
    }

    /// `start` is given a partition's rows, and returns the function of its windows. Their rows count
    /// from the partition's first.
    #[inline]
    fn each_window<F: FnMut(Range<usize>) -> Scalar>(
        &self,
        Partitions { runs, len, dates }: Partitions<'_>,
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

    fn average(&self, input: &Cells, partitions: Partitions<'_>) -> Option<Vector> {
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
                (_, 0.0) => NULL,
                (sum, count) => Scalar::double(sum / count),
            }
        })
    }

    fn sum(&self, input: &Cells, partitions: Partitions<'_>) -> Option<Vector> {
        let zero = || Scalar::Cell(Kind::Int32, 0);
        match input.kind {
            Kind::Double => self.each_window(partitions, Kind::Double, |rows| {
                let cells = &input.cells[rows];
                let mut total = joined(|row| cell_to_f64(cells[row]), |a, b| a + b);
                move |rows: Range<usize>| match (rows.is_empty(), total(rows)) {
                    (true, _) => zero(),
                    (false, sum) => Scalar::double(sum),
                }
            }),
            Kind::Int32 => self.each_window(partitions, Kind::Int32, |rows| {
                let cells = &input.cells[rows];
                let mut total = joined(|row| cells[row], |a, b| a + b);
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

    /// `wins` is given the sort keys of a later value and an earlier one.
    fn extreme(
        &self,
        input: &Cells,
        partitions: Partitions<'_>,
        wins: impl Fn(i64, i64) -> bool + Copy,
    ) -> Option<Vector> {
        let kind = Some(input.kind).filter(|&kind| kind != Kind::Null)?;
        let key = move |cell| if kind == Kind::Double { double_order(cell) } else { cell };
        let better = move |earlier: Option<i64>, later| match earlier.zip(later) {
            Some((a, b)) if wins(key(b), key(a)) => later,
            _ => earlier.or(later),
        };
        self.each_window(partitions, kind, |rows| {
            let cells = &input.cells[rows];
            let mut best = joined(|row| Some(cells[row]), better);
            move |rows| best(rows).map_or(NULL, |cell| Scalar::Cell(kind, cell))
        })
    }

    /// Runs the function's cursor over each partition.
    fn row_by_row(
        &self,
        input: &Vector,
        partitions: Partitions<'_>,
        host: &dyn StageContext,
    ) -> Result<Vector> {
        let mut reservation = host.budget().reserve("a partition of $setWindowFields");
        let bytes = 4 * size_of::<Scalar>() * partitions.len;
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
            reservation.grow_to(bytes + self.working_bytes(&input, &positions)?)?;
            let mut cursor = self.start(Column::new(input), &positions, &tied)?;
            for row in 0..rows.len() {
                let result = cursor(row)?;
                bounds::check([&result].into_iter())?;
                results.push(Some(result).into());
            }
        }
        Ok(Vector::of_scalars(results))
    }
}

/// The value `by` rows on in the same partition, or `default` where there is none.
fn shift(input: &Cells, partitions: Partitions<'_>, by: i64, default: Scalar) -> Vector {
    let mut results = CellsBuilder::new(input.kind, partitions.len);
    for (_, rows) in Run::ranges(partitions.runs) {
        let distance = usize::try_from(by.unsigned_abs()).unwrap_or(usize::MAX).min(rows.len());
        let pad =
            |results: &mut CellsBuilder| (0..distance).for_each(|_| results.push(default.clone()));
        if by < 0 {
            pad(&mut results);
            results.extend(input, rows.start..rows.end - distance);
        } else {
            results.extend(input, rows.start + distance..rows.end);
            pad(&mut results);
        }
    }
    let mut results = results.into_cells();
    // A row that lacks the input gives the default too.
    for (_, value) in std::rc::Rc::make_mut(&mut results.exceptions) {
        if matches!(value, Scalar::Missing) {
            *value = default.clone();
        }
    }
    Vector::Cells(results)
}
