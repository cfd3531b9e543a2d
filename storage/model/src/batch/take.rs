//! Picking and ordering a batch's rows.

use foldhash::HashMap;

use super::{Batch, Column, Dictionary, FieldId, Presence, Projection};

/// Numbers the codes that it meets from 0, in order of first appearance.
#[derive(Default)]
struct Renumbering {
    new: HashMap<u32, u32>,
    old: Vec<u32>,
    /// Codes mostly come in runs, which then skip the table.
    last: Option<(u32, u32)>,
}

impl Renumbering {
    #[inline]
    fn map(&mut self, old: u32) -> u32 {
        if let Some((_, new)) = self.last.filter(|last| last.0 == old) {
            return new;
        }
        let new = *self.new.entry(old).or_insert_with(|| {
            self.old.push(old);
            self.old.len() as u32 - 1
        });
        self.last = Some((old, new));
        new
    }

    fn all(codes: &[u32], rows: &[u32]) -> (Vec<u32>, Self) {
        // Gathering in a loop of its own lets the processor overlap the cache misses.
        let mut taken: Vec<u32> = rows.iter().map(|&row| codes[row as usize]).collect();
        let mut numbering = Self::default();
        taken.iter_mut().for_each(|code| *code = numbering.map(*code));
        (taken, numbering)
    }

    fn entries(&self, source: &Dictionary) -> Dictionary {
        let mut taken = Dictionary::default();
        for &code in &self.old {
            taken.push(source.get(code));
        }
        taken
    }
}

impl Batch {
    /// A batch of the given rows in the given order, with only what those rows use.
    pub fn take(&self, rows: &[u32], projection: &Projection) -> Self {
        let (device, devices) = Renumbering::all(&self.device, rows);
        let (shape, shapes) = match self.shapes.len() {
            1 => (vec![0; rows.len()], Renumbering::all(&self.shape, &rows[..rows.len().min(1)]).1),
            _ => Renumbering::all(&self.shape, rows),
        };
        let mut fields = Renumbering::default();
        let mut project = |shape: u32| {
            let all = self.shapes[shape as usize].iter();
            let wanted = all.filter(|&&id| projection.keeps(&self.columns[id as usize].field));
            wanted.map(|&id| fields.map(id)).collect()
        };
        let shapes: Vec<Vec<FieldId>> = shapes.old.iter().map(|&shape| project(shape)).collect();
        let sources: Vec<&Column> =
            fields.old.iter().map(|&id| &self.columns[id as usize]).collect();
        let mut taken = Self {
            devices: devices.entries(&self.devices),
            columns: sources.iter().map(|source| Column::new(source.field.clone())).collect(),
            time: rows.iter().map(|&row| self.time[row as usize]).collect(),
            shapes,
            device,
            shape,
        };
        taken.gather(&sources, self.len(), rows);
        taken
    }

    fn gather(&mut self, sources: &[&Column], source_len: usize, rows: &[u32]) {
        let is_partial = |id: &FieldId| {
            let source = sources[*id as usize];
            source.field.kind.has_cells() && source.cells.len() < source_len
        };
        let partial = |shape: &Vec<FieldId>| shape.iter().copied().filter(is_partial).collect();
        let partial: Vec<Vec<FieldId>> = self.shapes.iter().map(partial).collect();
        if partial.iter().any(|fields| !fields.is_empty()) {
            for (at, (&row, &shape)) in rows.iter().zip(&self.shape).enumerate() {
                for &id in &partial[shape as usize] {
                    if let Some(cell) = sources[id as usize].cell(row as usize) {
                        self.columns[id as usize].push(at as u32, cell);
                    }
                }
            }
        }
        for (column, source) in self.columns.iter_mut().zip(sources) {
            if source.cells.len() == source_len {
                column.cells = rows.iter().map(|&row| source.cells[row as usize]).collect();
                column.rows = Presence::all(rows.len());
            }
            if source.field.kind.has_dictionary() {
                let mut codes = Renumbering::default();
                column.cells.iter_mut().for_each(|cell| *cell = codes.map(*cell as u32).into());
                column.dictionary = codes.entries(&source.dictionary);
            }
        }
    }

    /// Orders rows by device key, keeping each device's rows in their order. Also returns how many
    /// rows each device has.
    pub fn sort_by_device(&self, rows: &[u32]) -> (Vec<u32>, Vec<u32>) {
        // A table over all devices is faster, unless the rows are far fewer than they are.
        if rows.len() < self.devices.len() / 16 {
            let mut sorted = rows.to_vec();
            sorted.sort_by_key(|&row| self.identity(row as usize).0);
            let same = |a: &u32, b: &u32| self.device[*a as usize] == self.device[*b as usize];
            let counts = sorted.chunk_by(same).map(|block| block.len() as u32).collect();
            return (sorted, counts);
        }
        let mut next = vec![0u32; self.devices.len()];
        rows.iter().for_each(|&row| next[self.device[row as usize] as usize] += 1);
        let present = (0..).zip(&next).filter(|(_, count)| **count > 0);
        let mut order: Vec<(&[u8], u32)> =
            present.map(|(id, _)| (self.devices.get(id), id)).collect();
        order.sort();
        let counts = order.iter().map(|&(_, device)| next[device as usize]).collect();
        let mut start = 0;
        for (_, device) in order {
            start += std::mem::replace(&mut next[device as usize], start);
        }
        let mut sorted = vec![0; rows.len()];
        for &row in rows {
            let at = &mut next[self.device[row as usize] as usize];
            sorted[*at as usize] = row;
            *at += 1;
        }
        (sorted, counts)
    }
}
