//! Gives readings that differ only in the order of their top-level fields one shape.

use foldhash::HashMap;

use super::{Batch, FieldId, Kind, ShapeId};
use crate::collection::ReadingsSpec;

impl Batch {
    /// Puts each row's top-level fields in [`ReadingsSpec::field_order`]. The order within a
    /// nested document stays, since MongoDB compares documents by it.
    pub fn sort_fields(&mut self, spec: &ReadingsSpec) {
        let order = self.columns.iter().map(|column| {
            let is_hidden = matches!(column.field.kind, Kind::Missing | Kind::Mark(_));
            (is_hidden, (!is_hidden).then(|| spec.field_order(column.field.path.root())))
        });
        let order = Vec::from_iter(order);
        let mut ids: HashMap<Vec<FieldId>, ShapeId> = HashMap::default();
        let mut new_ids = Vec::with_capacity(self.shapes.len());
        for mut shape in std::mem::take(&mut self.shapes) {
            shape.sort_by_key(|&id| order[id as usize]);
            new_ids.push(*ids.entry(shape).or_insert_with_key(|shape| {
                self.shapes.push(shape.clone());
                self.shapes.len() as ShapeId - 1
            }));
        }
        self.shape.iter_mut().for_each(|shape| *shape = new_ids[*shape as usize]);
    }
}
