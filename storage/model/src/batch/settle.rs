//! Makes each reading count once: rows of one identity merge, field by field, the later winning.
//!
//! Merging is associative, so it does not matter which copies meet first, in the head, on a read
//! or in a compaction.

use foldhash::HashSet;

use super::{Batch, Column, Field, FieldId, Kind, Path, Projection};

/// A device with a stuck clock and ever-new names grows one reading without end. Past this many
/// copies of this many leaves, a row for each step of the merge would take quadratic memory.
const MANY_COPIES: usize = 16;
const MANY_LEAVES: usize = 64;

pub struct Settled {
    pub batch: Batch,
    /// How many rows changed a value that an earlier row of the same identity had.
    pub overwrites: u64,
}

/// A field of one row, with its cell, or 0 where the kind has none.
type Leaf = (FieldId, i64);

impl Batch {
    /// Settles a batch whose rows are in order of device, and of arrival within a device.
    pub fn settle(mut self) -> Settled {
        let pairs = self.time.array_windows().zip(self.device.array_windows());
        if pairs.fold(true, |all, ([t, u], [a, b])| all & ((t < u) | (a != b))) {
            return Settled { batch: self, overwrites: 0 };
        }
        let mut winners = Vec::with_capacity(self.len());
        let mut overwrites = 0;
        let mut rows: Vec<(i64, u32)> = Vec::new();
        for block in self.blocks().collect::<Vec<_>>() {
            rows.clear();
            rows.extend(block.map(|row| (self.time[row], row as u32)));
            rows.sort();
            for copies in rows.chunk_by(|a, b| a.0 == b.0) {
                let mut winner = copies[0].1;
                for (nth, &(_, newer)) in copies.iter().enumerate().skip(1) {
                    if copies.len() - nth > MANY_COPIES
                        && self.shape[winner as usize] != self.shape[newer as usize]
                        && self.shapes[self.shape[winner as usize] as usize].len() > MANY_LEAVES
                    {
                        let rest = copies[nth..].iter().map(|copy| copy.1 as usize);
                        let (merged, changes) = self.merge_many(winner as usize, rest);
                        (winner, overwrites) = (merged as u32, overwrites + changes);
                        break;
                    }
                    let (merged, changed) = self.merge_rows(winner as usize, newer as usize);
                    winner = merged as u32;
                    overwrites += u64::from(changed);
                }
                winners.push(winner);
            }
        }
        Settled { batch: self.take(&winners, &Projection::All), overwrites }
    }

    /// Makes each row replace any older reading of its identity, in place of merging into it.
    pub fn into_replacements(mut self) -> Self {
        let mark = self.find_or_add(Field { path: Path::from_joined(""), kind: Kind::Replacement });
        self.shapes.iter_mut().for_each(|shape| shape.insert(0, mark));
        self
    }

    /// 1 if the row's first leaf marks it as a replacement, else 0.
    fn marks(&self, row: usize) -> usize {
        let first = self.shapes[self.shape[row] as usize].first();
        first.is_some_and(|&id| self.field(id).kind == Kind::Replacement).into()
    }

    /// The row that holds the merge, added if need be, and whether an older value changed.
    fn merge_rows(&mut self, older: usize, newer: usize) -> (usize, bool) {
        if self.marks(newer) > 0 {
            let kept = self.leaves(newer);
            return (newer, self.leaves(older).iter().any(|leaf| !kept.contains(leaf)));
        } else if self.shape[older] == self.shape[newer] {
            let (mut id_differs, mut rest_differs) = (false, false);
            for &id in &self.shapes[self.shape[older] as usize] {
                let column = &self.columns[id as usize];
                if column.cell(older) != column.cell(newer) {
                    *(if is_id(&column.field) { &mut id_differs } else { &mut rest_differs }) =
                        true;
                }
            }
            match (id_differs, rest_differs) {
                (_, false) => return (older, false),
                (false, true) => return (newer, true),
                (true, true) => {}
            }
        }
        let mut marks = self.leaves(older);
        let mut merged = marks.split_off(self.marks(older));
        let mut changed = false;
        for leaf in self.leaves(newer) {
            if !is_id(self.field(leaf.0)) {
                changed |= self.overlay(&mut merged, leaf);
            }
        }
        (self.push_leaves(older, &[marks, merged].concat()), changed)
    }

    /// As [`Self::merge_rows`] for each of `newer` in turn, but it adds one row in all.
    fn merge_many(&mut self, oldest: usize, newer: impl Iterator<Item = usize>) -> (usize, u64) {
        let mut marks = self.leaves(oldest);
        let mut merged = marks.split_off(self.marks(oldest));
        let (mut met, mut overwrites) = (HashSet::default(), 0);
        merged.iter().for_each(|leaf| meet(&self.field(leaf.0).path, &mut met));
        for row in newer {
            let (leaves, mut changed) = (self.leaves(row), false);
            if self.marks(row) > 0 {
                let kept: HashSet<_> = leaves.iter().collect();
                changed = marks.iter().chain(&merged).any(|leaf| !kept.contains(leaf));
                (marks, merged) = (leaves[..1].to_vec(), leaves[1..].to_vec());
                merged.iter().for_each(|leaf| meet(&self.field(leaf.0).path, &mut met));
            } else {
                for leaf in leaves {
                    if is_id(self.field(leaf.0)) {
                        continue;
                    }
                    match self.place_if_new(&self.field(leaf.0).path, &merged, &met) {
                        Some(at) => merged.insert(at, leaf),
                        None => changed |= self.overlay(&mut merged, leaf),
                    }
                    meet(&self.field(leaf.0).path, &mut met);
                }
            }
            overwrites += u64::from(changed);
        }
        (self.push_leaves(oldest, &[marks, merged].concat()), overwrites)
    }

    /// Where [`Self::overlay`] would put a path that was never `met`, found without its searches.
    fn place_if_new(&self, path: &Path, leaves: &[Leaf], met: &HashSet<String>) -> Option<usize> {
        if met.contains(path.joined()) {
            return None;
        }
        let Some(parent) = parents(path).find(|parent| met.contains(*parent)) else {
            return Some(leaves.len());
        };
        let parent = Path::from_joined(parent);
        let last = leaves.iter().rposition(|leaf| parent.holds(&self.field(leaf.0).path))?;
        (self.field(leaves[last].0).path != parent).then_some(last + 1)
    }

    fn field(&self, id: FieldId) -> &Field {
        &self.columns[id as usize].field
    }

    fn leaves(&self, row: usize) -> Vec<Leaf> {
        let shape = &self.shapes[self.shape[row] as usize];
        shape.iter().map(|&id| (id, self.columns[id as usize].cell(row).unwrap_or(0))).collect()
    }

    /// Writes one leaf into a row's leaves. Returns whether that changed a value.
    fn overlay(&mut self, leaves: &mut Vec<Leaf>, new: Leaf) -> bool {
        let is_fence = |id: FieldId| self.field(id).kind == Kind::Fence;
        if let Some(same) = leaves.iter_mut().find(|leaf| leaf.0 == new.0 && !is_fence(new.0)) {
            return std::mem::replace(same, new) != new;
        }
        let path = &self.field(new.0).path;
        let is_replaced = |leaf: &Leaf| path.holds(&self.field(leaf.0).path);
        if let Some(at) = leaves.iter().position(is_replaced) {
            leaves.retain(|leaf| !is_replaced(leaf));
            leaves.insert(at, new);
            return true;
        }
        let is_scalar_above =
            |leaf: &Leaf| !is_fence(leaf.0) && self.field(leaf.0).path.holds(path);
        if let Some(at) = leaves.iter().position(is_scalar_above) {
            let fence = Field { path: self.field(leaves[at].0).path.clone(), kind: Kind::Fence };
            leaves.splice(at..=at, [(self.find_or_add(fence), 0), new]);
            return true;
        }
        // A new field goes last in the deepest document that it shares with the others.
        let shared = |leaf: &Leaf| {
            self.field(leaf.0).path.names().zip(path.names()).take_while(|(a, b)| a == b).count()
        };
        let after = (0..leaves.len()).max_by_key(|&at| shared(&leaves[at]));
        leaves.insert(after.map_or(0, |at| at + 1), new);
        false
    }

    fn find_or_add(&mut self, field: Field) -> FieldId {
        let found = self.columns.iter().position(|column| column.field == field);
        found.unwrap_or_else(|| {
            self.columns.push(Column::new(field));
            self.columns.len() - 1
        }) as FieldId
    }

    /// Adds a row with the identity of row `like`.
    fn push_leaves(&mut self, like: usize, leaves: &[Leaf]) -> usize {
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

/// The joined paths of the documents that hold a path, innermost first.
fn parents(path: &Path) -> impl Iterator<Item = &str> {
    path.joined().rmatch_indices('\0').map(|(at, _)| &path.joined()[..at])
}

fn meet(path: &Path, met: &mut HashSet<String>) {
    if !met.contains(path.joined()) {
        met.extend(parents(path).chain([path.joined()]).map(String::from));
    }
}

/// Drivers make up a new `_id` for each send, so the first one stays.
fn is_id(field: &Field) -> bool {
    field.path.root() == "_id"
}
