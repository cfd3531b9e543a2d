//! Evaluates a filter on decoded columns. A mask has a flag for each row of a batch.

use bson::Bson;
use sonde_model::{Column, Kind, key};

use super::layout::Role;
use super::vector::{Columns, rows_at_once};
use crate::error::Result;
use crate::filter::{Comparison, Filter, Predicate};
use crate::value::{FieldPath, date, is_true};

/// The `live` rows that match. An `$expr` sees just the rows that it would see row by row.
pub(super) fn evaluate(
    filter: &Filter,
    columns: &Columns<'_>,
    mut live: Vec<bool>,
) -> Result<Vec<bool>> {
    match filter {
        Filter::And(filters) => {
            return filters.iter().try_fold(live, |live, filter| evaluate(filter, columns, live));
        }
        Filter::Or(filters) => {
            let mut failed = live.clone();
            for filter in filters {
                let passed = evaluate(filter, columns, failed.clone())?;
                remove(&mut failed, &passed);
            }
            remove(&mut live, &failed);
        }
        Filter::Not(filter) => {
            let passed = evaluate(filter, columns, live.clone())?;
            remove(&mut live, &passed);
        }
        Filter::Field(path, predicate) => {
            let passed = test_field(path, predicate, columns, &live);
            live.iter_mut().zip(passed).for_each(|(live, passed)| *live &= passed);
        }
        Filter::Expr(expr) => {
            for rows in rows(&live).chunks(rows_at_once(expr)) {
                columns.host.check()?;
                let values = columns.evaluate(expr, rows)?;
                for (at, &row) in rows.iter().enumerate() {
                    live[row as usize] = is_true(values.get(at).as_ref());
                }
            }
        }
    }
    Ok(live)
}

/// The rows whose flags are set. Within a stride it does not branch, since no pattern in them can
/// be foreseen.
pub(super) fn rows(mask: &[bool]) -> Vec<u32> {
    const STRIDE: usize = 32;
    let (mut rows, mut count) = (vec![0; mask.len()], 0);
    for (start, flags) in (0..).step_by(STRIDE).zip(mask.chunks(STRIDE)) {
        if flags.iter().fold(false, |any, flag| any | flag) {
            for (row, &flag) in (start..).zip(flags) {
                rows[count] = row;
                count += usize::from(flag);
            }
        }
    }
    rows.truncate(count);
    rows
}

fn remove(mask: &mut [bool], unwanted: &[bool]) {
    mask.iter_mut().zip(unwanted).for_each(|(flag, unwanted)| *flag &= !unwanted);
}

fn test_field(
    path: &FieldPath,
    predicate: &Predicate,
    columns: &Columns<'_>,
    live: &[bool],
) -> Vec<bool> {
    let batch = &columns.batch;
    let layout = columns.layouts.get(path);
    let by_document = |row: usize| live[row] && predicate.accepts_at(path, &batch.document(row));
    let mut mask = match layout.role {
        Role::Parent => return (0..batch.len()).map(by_document).collect(),
        Role::Time => batch
            .time
            .iter()
            .map(|&time| predicate.accepts(Some(&Bson::DateTime(date(time)))))
            .collect(),
        Role::Device(index) => {
            let accepts = |device| predicate.accepts(key::value_at(device, index.into()).as_ref());
            let passes: Vec<bool> = batch.devices.iter().map(accepts).collect();
            batch.device.iter().map(|&device| passes[device as usize]).collect()
        }
        Role::Ordinary => vec![predicate.accepts(None); batch.len()],
    };
    layout.exact.iter().for_each(|&at| test_column(predicate, &batch.columns[at], &mut mask));
    let mut nested =
        Vec::from_iter(layout.nested.iter().flat_map(|&at| batch.columns[at].rows.iter()));
    nested.sort_unstable();
    nested.dedup();
    nested.into_iter().for_each(|row| mask[row as usize] = by_document(row as usize));
    mask
}

/// Sets the flag of each row that has the column.
fn test_column(predicate: &Predicate, column: &Column, mask: &mut [bool]) {
    let kind = column.field.kind;
    let accepts = |cell| predicate.accepts(kind.value(cell, &column.dictionary).as_ref());
    match (kind, predicate.threshold()) {
        (Kind::Double, Some(threshold)) => {
            compare(column, mask, threshold, |cell| f64::from_bits(cell as u64));
        }
        (Kind::Int32, Some(threshold)) => compare(column, mask, threshold, |c| (c as i32).into()),
        _ if kind.has_dictionary() => {
            let mut known = vec![None; column.dictionary.len()];
            fill(column, mask, |cell| *known[cell as usize].get_or_insert_with(|| accepts(cell)));
        }
        _ => fill(column, mask, accepts),
    }
}

/// One loop for each comparison, so that each compiles to vector instructions.
fn compare(
    column: &Column,
    mask: &mut [bool],
    (comparison, bound): (Comparison, f64),
    number: impl Fn(i64) -> f64,
) {
    match comparison {
        Comparison::Eq => fill(column, mask, |cell| number(cell) == bound),
        Comparison::Gt => fill(column, mask, |cell| number(cell) > bound),
        Comparison::Gte => fill(column, mask, |cell| number(cell) >= bound),
        Comparison::Lt => fill(column, mask, |cell| number(cell) < bound),
        Comparison::Lte => fill(column, mask, |cell| number(cell) <= bound),
    }
}

fn fill(column: &Column, mask: &mut [bool], mut test: impl FnMut(i64) -> bool) {
    if column.cells.len() == mask.len() {
        mask.iter_mut().zip(&column.cells).for_each(|(flag, &cell)| *flag = test(cell));
    } else {
        column.rows.iter().zip(&column.cells).for_each(|(row, &c)| mask[row as usize] = test(c));
    }
}
