//! A row as a list of leaves, for the few rows that deduplication must take apart and rebuild.

use super::{Batch, Column, Field, FieldId};

/// A field of one row, with its cell, or 0 where the kind has none.
pub(super) type Leaf = (FieldId, i64);

impl Batch {
    #[inline]
    pub(super) fn field(&self, id: FieldId) -> &Field {
        &self.columns[id as usize].field
    }

    /// A row's leaves, without its marks.
    pub(super) fn leaves(&self, row: usize) -> Vec<Leaf> {
        let shape = self.shapes[self.shape[row] as usize].iter();
        let fields = shape.filter(|&&id| !self.field(id).kind.is_mark());
        fields.map(|&id| (id, self.columns[id as usize].cell(row).unwrap_or(0))).collect()
    }

    pub(super) fn find_or_add(&mut self, field: Field) -> FieldId {
        let found = self.columns.iter().position(|column| column.field == field);
        found.unwrap_or_else(|| {
            self.columns.push(Column::new(field));
            self.columns.len() - 1
        }) as FieldId
    }

    /// Adds a row with the device and time of row `like`.
    pub(super) fn push_leaves(&mut self, like: usize, leaves: &[Leaf]) -> usize {
        let row = self.len();
        for &(id, cell) in leaves {
            let column = &mut self.columns[id as usize];
            if column.field.kind.has_cells() {
                column.push(row as u32, cell);
            }
        }
        // Merged rows mostly share a few shapes. One that is missed here only costs space.
        let fields: Vec<FieldId> = leaves.iter().map(|leaf| leaf.0).collect();
        let mut recent = (0..self.shapes.len()).rev().take(64);
        let shape = recent.find(|&shape| self.shapes[shape] == fields).unwrap_or_else(|| {
            self.shapes.push(fields);
            self.shapes.len() - 1
        });
        self.shape.push(shape as u32);
        self.device.push(self.device[like]);
        self.time.push(self.time[like]);
        row
    }
}
