//! Orders rows by their values: the equality of [`crate::OnConflict::Keep`], and the order of ties.
//!
//! A row is compared as the list of its leaves, sorted by path and without `_id`. Values compare as
//! in MongoDB, with the keys of any documents in them sorted. So the result depends neither on how
//! a reading was spelled nor on the batch that holds it.

use std::cmp::Ordering;

use super::{Batch, FieldId, Kind, cell_to_f64};
use crate::value::{self, order};

pub(super) struct ValueOrder {
    /// For each column, the place of its path among the batch's paths.
    path_ranks: Vec<u32>,
    /// For each shape, the fields that count, in order of path.
    shapes: Vec<Vec<FieldId>>,
}

impl ValueOrder {
    /// The order is valid only for the rows that the batch has now.
    pub fn new(batch: &Batch) -> Self {
        let path = |id: &FieldId| &batch.field(*id).path;
        let mut by_path = Vec::from_iter(0..batch.columns.len() as FieldId);
        by_path.sort_unstable_by_key(path);
        let mut path_ranks = vec![0; by_path.len()];
        for (rank, same) in (0..).zip(by_path.chunk_by(|a, b| path(a) == path(b))) {
            same.iter().for_each(|&id| path_ranks[id as usize] = rank);
        }
        let mut shapes = batch.shapes_with(|id| {
            let field = batch.field(id);
            !field.is_id()
                && !matches!(field.kind, Kind::Mark(_) | Kind::ReplacedScalar | Kind::Missing)
        });
        shapes
            .iter_mut()
            .for_each(|shape| shape.sort_unstable_by_key(|&id| path_ranks[id as usize]));
        Self { path_ranks, shapes }
    }

    /// Compares two rows that have the same device and time.
    pub fn compare(&self, batch: &Batch, a: usize, b: usize) -> Ordering {
        let [of_a, of_b] = [a, b].map(|row| &self.shapes[batch.shape[row] as usize]);
        let mut leaves = of_a.iter().zip(of_b).map(|(&left, &right)| {
            let by_path = self.path_ranks[left as usize].cmp(&self.path_ranks[right as usize]);
            by_path.then_with(|| compare_leaves(batch, (a, left), (b, right)))
        });
        leaves.find(|order| order.is_ne()).unwrap_or_else(|| of_a.len().cmp(&of_b.len()))
    }
}

/// Each leaf is a row and one of its fields.
fn compare_leaves(batch: &Batch, a: (usize, FieldId), b: (usize, FieldId)) -> Ordering {
    if a.1 == b.1 {
        let column = &batch.columns[a.1 as usize];
        let (left, right) = (column.cell(a.0).unwrap_or(0), column.cell(b.0).unwrap_or(0));
        let text = |cell: i64| column.dictionary.get(cell as u32);
        match column.field.kind {
            _ if left == right => return Ordering::Equal,
            Kind::Double => return order::compare_doubles(cell_to_f64(left), cell_to_f64(right)),
            Kind::String => return text(left).cmp(text(right)),
            Kind::Other => {}
            _ => return left.cmp(&right),
        }
    }
    let [left, right] = [a, b].map(|(row, field)| {
        let mut value = batch.value(row, field).unwrap_or_default();
        value::sort_keys(&mut value);
        value
    });
    order::compare(&left, &right)
}
