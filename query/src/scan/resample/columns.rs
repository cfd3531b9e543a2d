//! A series' parts, from a table's columns.

use std::rc::Rc;

use sonde_model::Kind;

use crate::error::Result;
use crate::scan::table::Table;
use crate::stage::resample::{Input, Part, Series};
use crate::value::{Scalar, present};
use crate::vector::{Run, Vector, loops};

/// Calls `each` with the code and the part of each run that has a value. `dates` are the rows' times.
pub(super) fn parts(
    series: &Series,
    table: &Rc<Table<'_>>,
    dates: &[i64],
    runs: &[Run],
    max_gap: i64,
    mut each: impl FnMut(usize, Part),
) -> Result<()> {
    let values = match &series.input {
        Input::Number(expr) | Input::Value(expr) | Input::Equals(expr, _) => {
            table.evaluate(expr)?
        }
        Input::Matches(filter) => Vector::of_cells(
            Kind::Bool,
            table.matches(filter)?.into_iter().map(i64::from).collect(),
        ),
    };
    let (mut numbers, has_value) = numbers(&series.input, &values, table.len());
    let rows = has_value.map(|flags| loops::rows(&flags));
    let kept;
    let (dates, runs) = match &rows {
        None => (dates, runs),
        Some(rows) => {
            numbers = loops::gather(&numbers, rows).into();
            kept = (loops::gather(dates, rows), Run::select(runs, rows));
            (&kept.0[..], &kept.1[..])
        }
    };
    for (code, own) in Run::ranges(runs) {
        let mut part = series.part_of(&dates[own.clone()], &numbers[own.clone()], max_gap);
        if let Input::Value(_) = series.input {
            let value = |at: usize| {
                values.get(rows.as_ref().map_or(at, |rows| rows[at] as usize)).into_owned()
            };
            (part.first.value, part.last.value) = (value(own.start), value(own.end - 1));
        }
        each(code, part);
    }
    Ok(())
}

/// Each row's value as the cell of a double, and which rows have one if not all do.
fn numbers(input: &Input, values: &Vector, len: usize) -> (Rc<Vec<i64>>, Option<Vec<bool>>) {
    let cell = |value: &Scalar| match input {
        Input::Value(_) => value.with(|it| present(it).map(|_| 0)),
        _ => match value.with(|it| input.admit(it))? {
            Scalar::Cell(Kind::Double, cell) => Some(cell),
            _ => None,
        },
    };
    let Vector::Cells(cells) = values else { return by_code(values, len, cell) };
    let mut numbers = match (input, cells.kind) {
        (Input::Value(_), Kind::Null) | (Input::Equals(..), _) => {
            return by_code(values, len, cell);
        }
        (Input::Value(_), _) | (Input::Number(_), Kind::Double) => cells.cells.clone(),
        (Input::Matches(_), _) | (_, Kind::Int32 | Kind::Int64) => {
            loops::map(&cells.cells, |it| (it as f64).to_bits() as i64).into()
        }
        _ => return by_code(values, len, cell),
    };
    if cells.exceptions.is_empty() {
        return (numbers, None);
    }
    let (own, mut has_value) = (Rc::make_mut(&mut numbers), vec![true; len]);
    for (row, value) in cells.exceptions.iter() {
        match cell(value) {
            Some(cell) => own[*row as usize] = cell,
            None => has_value[*row as usize] = false,
        }
    }
    (numbers, Some(has_value))
}

fn by_code(
    values: &Vector,
    len: usize,
    cell: impl Fn(&Scalar) -> Option<i64>,
) -> (Rc<Vec<i64>>, Option<Vec<bool>>) {
    let codes = values.to_codes(len);
    let (cells, has_value): (Vec<_>, Vec<_>) =
        codes.values.iter().map(cell).map(|it| (it.unwrap_or(0), it.is_some())).unzip();
    (
        loops::look_up(&cells, &codes.codes).into(),
        has_value.contains(&false).then(|| loops::look_up(&has_value, &codes.codes)),
    )
}
