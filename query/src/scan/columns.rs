//! Makes one vector of a path's columns, of which there is one for each type that it has.

use sonde_model::{Column, Kind};

use crate::value::Scalar;
use crate::vector::{CellsBuilder, Codes, Vector, loops};

/// `otherwise` has the value of the rows that are in none of the columns.
pub(super) fn to_vector(mut columns: Vec<Column>, otherwise: Vector, len: usize) -> Vector {
    columns.sort_by_key(|column| (is_plain(column.field.kind), column.cells.len()));
    let is_mostly_text = |plain: &Column| {
        columns
            .iter()
            .any(|it| it.field.kind.has_dictionary() && it.cells.len() > plain.cells.len())
    };
    let usual = columns
        .last()
        .filter(|it| (is_plain(it.field.kind) && !is_mostly_text(it)) || it.cells.len() == len);
    let Some(kind) = usual.map(|it| it.field.kind) else {
        return if columns.is_empty() { otherwise } else { to_codes(columns, &otherwise, len) };
    };
    let Some(mut usual) = columns.pop() else { return otherwise };
    if kind.has_dictionary() {
        let codes = Codes { values: values(&mut usual).into(), codes: usual.cells.into() };
        // A state or a site seldom changes, and every later step is then taken once for each run.
        let sample = &codes.codes[..len.min(512)];
        let has_long_runs = 16 * loops::count_changes(sample) < sample.len();
        return if has_long_runs { Vector::Runs(codes.to_runs()) } else { Vector::Codes(codes) };
    } else if !is_plain(kind) {
        return Vector::Constant(value(&usual, 0));
    } else if usual.cells.len() == len {
        return Vector::of_cells(kind, usual.cells);
    }
    let other = |row: usize| match columns.iter().find_map(|it| Some((it, it.cell(row)?))) {
        Some((column, cell)) => value(column, cell),
        None => otherwise.get(row).into_owned(),
    };
    let (mut cells, mut next) = (CellsBuilder::new(kind, len), 0);
    usual.rows.iter().zip(&usual.cells).for_each(|(row, &cell)| {
        (next..row as usize).for_each(|row| cells.push(other(row)));
        cells.push(Scalar::Cell(kind, cell));
        next = row as usize + 1;
    });
    (next..len).for_each(|row| cells.push(other(row)));
    cells.finish()
}

/// Whether a kind's cells are its values, and may differ.
fn is_plain(kind: Kind) -> bool {
    !kind.has_dictionary() && !matches!(kind, Kind::Null | Kind::Missing)
}

fn value(column: &Column, cell: i64) -> Scalar {
    column.field.kind.value(cell, &column.dictionary).into()
}

/// The values that a column's cells are then indexes into.
fn values(column: &mut Column) -> Vec<Scalar> {
    /// A dictionary is the whole segment's. Of a larger one, only the entries in use are decoded.
    const SMALL: usize = 32;
    let count = if column.field.kind.has_dictionary() { column.dictionary.len() } else { 0 };
    if (1..=SMALL).contains(&count) {
        return (0..count as i64).map(|code| value(column, code)).collect();
    }
    let (mut values, mut codes) = (Vec::new(), vec![None; count]);
    let mut cells = std::mem::take(&mut column.cells);
    for cell in &mut cells {
        let mut add = || {
            values.push(value(column, *cell));
            values.len() as i64 - 1
        };
        *cell = if count == 0 { add() } else { *codes[*cell as usize].get_or_insert_with(add) };
    }
    column.cells = cells;
    values
}

fn to_codes(columns: Vec<Column>, otherwise: &Vector, len: usize) -> Vector {
    let Codes { values: all, codes } = otherwise.to_codes(len);
    let (mut all, mut codes) = (all.to_vec(), codes.to_vec());
    for mut column in columns {
        let first = all.len() as i64;
        match column.field.kind {
            Kind::Null | Kind::Missing => all.push(value(&column, 0)),
            _ => all.extend(values(&mut column)),
        }
        column
            .rows
            .iter()
            .zip(&column.cells)
            .for_each(|(row, code)| codes[row as usize] = first + code);
    }
    Vector::of_codes(all, codes)
}
