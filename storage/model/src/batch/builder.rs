//! Grows a batch, a row or a batch at a time.

use foldhash::HashMap;

use super::{Batch, Column, Field, FieldId, MAX_FIELDS, ShapeId, shape_bytes};
use crate::dictionary::Interner;
use crate::keyspace::ShardKey;

/// A parser interns a row's parts, then pushes the row. Ids stay valid for the builder's life, so
/// a parser that expects the last message's shape allocates nothing.
#[derive(Debug, Default)]
pub struct BatchBuilder {
    batch: Batch,
    devices: Interner,
    fields: HashMap<Field, FieldId>,
    shapes: HashMap<Vec<FieldId>, ShapeId>,
    /// One for each column.
    texts: Vec<Interner>,
    has_long_path: bool,
    /// Empty lists with room, for columns that are expected.
    spare_cells: HashMap<Field, Vec<i64>>,
}

impl BatchBuilder {
    #[inline]
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// Interns a device, given as the concatenated [`crate::key`]s of its values.
    #[inline(always)]
    pub fn device(&mut self, tuple: &[u8]) -> u32 {
        self.devices.intern(&mut self.batch.devices, tuple)
    }

    pub fn find_device(&self, key: &[u8]) -> Option<u32> {
        self.devices.find(&self.batch.devices, key).ok()
    }

    pub fn field(&mut self, field: &Field) -> FieldId {
        if let Some(&id) = self.fields.get(field) {
            return id;
        }
        let id = self.batch.columns.len() as FieldId;
        self.fields.insert(field.clone(), id);
        let cells = self.spare_cells.remove(field).unwrap_or_default();
        self.batch.columns.push(Column { cells, ..Column::new(field.clone()) });
        self.texts.push(Interner::default());
        self.has_long_path |= field.path.is_too_long();
        id
    }

    /// Whether a row of these fields is within the limits, even if its device and time are yet to
    /// be added. [`Self::push_document`] decides on any other.
    #[inline]
    pub fn surely_admits(&self, fields: &[FieldId]) -> bool {
        let is_long = |&id: &FieldId| self.batch.columns[id as usize].field.path.is_too_long();
        fields.len() + 2 <= MAX_FIELDS && !(self.has_long_path && fields.iter().any(is_long))
    }

    /// Interns a shape. No path in it may hold another, and a document's fields are adjacent.
    pub fn shape(&mut self, fields: &[FieldId]) -> ShapeId {
        if let Some(&id) = self.shapes.get(fields) {
            return id;
        }
        let id = self.batch.shapes.len() as ShapeId;
        self.shapes.insert(fields.to_vec(), id);
        self.batch.shapes.push(fields.to_vec());
        id
    }

    /// The cell for a value of a field that has a dictionary.
    #[inline]
    pub fn text(&mut self, field: FieldId, bytes: &[u8]) -> i64 {
        let dictionary = &mut self.batch.columns[field as usize].dictionary;
        self.texts[field as usize].intern(dictionary, bytes).into()
    }

    /// Adds a row, with a cell for each field of `shape` that has cells.
    #[inline(always)]
    pub fn push(&mut self, device: u32, time: i64, shape: ShapeId, cells: &[(FieldId, i64)]) {
        let row = self.batch.len() as u32;
        for &(field, cell) in cells {
            self.batch.columns[field as usize].push(row, cell);
        }
        self.batch.device.push(device);
        self.batch.time.push(time);
        self.batch.shape.push(shape);
    }

    /// Adds every row of a finished batch. Returns how much [`Batch::heap_bytes`] has grown, found
    /// without a look at the columns that `other` lacks.
    pub fn append(&mut self, other: &Batch) -> usize {
        let offset = self.batch.len() as u32;
        let (old_columns, old_shapes) = (self.batch.columns.len(), self.batch.shapes.len());
        let (mut before, mut after) = (self.batch.devices.heap_bytes(), 16 * other.len());
        let ids: Vec<FieldId> = other.columns.iter().map(|c| self.field(&c.field)).collect();
        // Frees the recycled lists that this batch has not used, since no later one may use them.
        self.spare_cells.clear();
        for (source, &id) in other.columns.iter().zip(&ids) {
            if (id as usize) < old_columns {
                before += self.batch.columns[id as usize].heap_bytes();
            }
            let codes: Vec<i64> =
                source.dictionary.iter().map(|text| self.text(id, text)).collect();
            let column = &mut self.batch.columns[id as usize];
            column.rows.append(&source.rows, offset);
            if source.field.kind.has_dictionary() {
                column.cells.extend(source.cells.iter().map(|&code| codes[code as usize]));
            } else {
                column.cells.extend_from_slice(&source.cells);
            }
            after += column.heap_bytes();
        }
        let renumber =
            |shape: &[FieldId]| shape.iter().map(|&f| ids[f as usize]).collect::<Vec<_>>();
        let shapes: Vec<ShapeId> = other.shapes.iter().map(|s| self.shape(&renumber(s))).collect();
        // A fleet's batches name the same devices in the same order, which spares hashing them.
        let mut next = 0;
        let renumber = |device| {
            let code =
                if self.batch.devices.has_at(next, device) { next } else { self.device(device) };
            next = code + 1;
            code
        };
        let devices: Vec<u32> = other.devices.iter().map(renumber).collect();
        self.batch.shape.extend(other.shape.iter().map(|&shape| shapes[shape as usize]));
        self.batch.device.extend(other.device.iter().map(|&device| devices[device as usize]));
        self.batch.time.extend_from_slice(&other.time);
        after += self.batch.shapes[old_shapes..].iter().map(|it| shape_bytes(it)).sum::<usize>();
        after + self.batch.devices.heap_bytes() - before
    }

    /// An empty builder with this one's memory, for as many rows like its own.
    pub fn recycled(self) -> Self {
        fn emptied<T>(mut list: Vec<T>) -> Vec<T> {
            list.clear();
            list
        }
        let Batch { device, time, shape, columns, .. } = self.batch;
        let usual = columns.into_iter().filter(|column| 2 * column.cells.len() > time.len());
        let spare_cells = usual.map(|column| (column.field, emptied(column.cells))).collect();
        let (device, time, shape) = (emptied(device), emptied(time), emptied(shape));
        let batch = Batch { device, time, shape, ..Batch::default() };
        Self { batch, spare_cells, ..Self::default() }
    }

    /// The pushed rows, with their devices keyed for a collection's shard key.
    pub fn finish(mut self, shard_key: ShardKey) -> Batch {
        if shard_key.is_hashed() {
            self.batch.devices =
                self.batch.devices.iter().map(|it| shard_key.device_key(it)).collect();
        }
        self.batch
    }

    /// The appended rows, whose devices are keyed already.
    pub fn into_batch(self) -> Batch {
        self.batch
    }
}
