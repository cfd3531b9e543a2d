//! Picking and ordering a batch's rows.

use foldhash::HashMap;

use super::{Batch, Column, Dictionary, FieldId, Presence, Projection};

/// Numbers the codes that it meets from 0, in order of first appearance.
struct Renumbering {
    new: Table,
    old: Vec<u32>,
}

enum Table {
    /// By old code. It is faster, unless the codes are far more than those that will be met.
    Dense(Vec<u32>),
    Sparse(HashMap<u32, u32>),
}

impl Renumbering {
    const UNSEEN: u32 = u32::MAX;

    /// For `uses` of codes below `limit`.
    fn new(limit: usize, uses: usize) -> Self {
        let new = match limit / 16 <= uses {
            true => Table::Dense(vec![Self::UNSEEN; limit]),
            false => Table::Sparse(HashMap::default()),
        };
        Self { new, old: Vec::new() }
    }

    #[inline(always)]
    fn map(&mut self, old: u32) -> u32 {
        let new = match &mut self.new {
            Table::Dense(table) => &mut table[old as usize],
            Table::Sparse(table) => table.entry(old).or_insert(Self::UNSEEN),
        };
        if *new == Self::UNSEEN {
            *new = self.old.len() as u32;
            self.old.push(old);
        }
        *new
    }

    /// The new codes of some rows, and the numbering.
    fn all(codes: &[u32], limit: usize, rows: &[u32]) -> (Vec<u32>, Self) {
        let mut numbering = Self::new(limit, rows.len());
        if limit == 1 {
            numbering.old.extend(rows.first().map(|_| 0));
            return (vec![0; rows.len()], numbering);
        }
        // Gathering in a loop of its own lets the processor overlap the cache misses.
        let mut taken: Vec<u32> = rows.iter().map(|&row| codes[row as usize]).collect();
        taken.iter_mut().for_each(|code| *code = numbering.map(*code));
        (taken, numbering)
    }

    fn entries(&self, source: &Dictionary) -> Dictionary {
        self.old.iter().map(|&code| source.get(code)).collect()
    }
}

impl Batch {
    /// A batch of the given rows in the given order, with only what those rows use.
    pub fn take(&self, rows: &[u32], projection: &Projection) -> Self {
        let (device, devices) = Renumbering::all(&self.device, self.devices.len(), rows);
        let (shape, shapes) = Renumbering::all(&self.shape, self.shapes.len(), rows);
        let mut fields = Renumbering::new(self.columns.len(), rows.len());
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

    /// Fills the empty columns with the cells that `rows` have in `sources`.
    fn gather(&mut self, sources: &[&Column], source_len: usize, rows: &[u32]) {
        let partial = self.shapes_with(|id| sources[id as usize].is_partial(source_len));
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
                let mut codes = Renumbering::new(source.dictionary.len(), column.cells.len());
                column.cells.iter_mut().for_each(|cell| *cell = codes.map(*cell as u32).into());
                column.dictionary = codes.entries(&source.dictionary);
            }
        }
    }

    /// Groups a large batch's rows by device, keeping each device's rows in their order.
    ///
    /// Sorting a head takes several times as long if every row of a device is in another cache
    /// line. A batch is small enough to sort within the cache, once for all replicas.
    pub fn clustered(self) -> Self {
        const FEW_ROWS: usize = 4096;
        if self.len() < FEW_ROWS.max(2 * self.devices.len()) {
            return self;
        }
        let (rows, _) = self.sort_by_device(&self.all_rows());
        self.take(&rows, &Projection::All)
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
        let mut order: Vec<u32> = present.map(|(id, _)| id).collect();
        self.devices.sort(&mut order);
        let counts = order.iter().map(|&device| next[device as usize]).collect();
        let mut start = 0;
        for device in order {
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
