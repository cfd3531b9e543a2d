//! Merges copies of a reading field by field, the later winning: [`crate::OnConflict::Merge`].

use foldhash::HashSet;

use super::{Batch, Field, FieldId, Kind, Leaf, Path};

/// A device with a stuck clock and ever-new names grows one reading without end. Past this many
/// copies of this many leaves, a row for each step of the merge would take quadratic memory.
const MANY_COPIES: usize = 16;
const MANY_LEAVES: usize = 64;

impl Batch {
    /// Merges one or more rows, given oldest first. Returns the row that holds the result, which is
    /// added if need be, and how many of the rows changed an older value.
    pub(super) fn merge_copies(&mut self, copies: &[usize]) -> (usize, u64) {
        let (mut winner, mut overwrites) = (copies[0], 0);
        for (nth, &newer) in copies.iter().enumerate().skip(1) {
            if copies.len() - nth > MANY_COPIES
                && self.shape[winner] != self.shape[newer]
                && self.shapes[self.shape[winner] as usize].len() > MANY_LEAVES
            {
                let (merged, changes) = self.merge_many(winner, &copies[nth..]);
                return (merged, overwrites + changes);
            }
            let (merged, changed) = self.merge_rows(winner, newer);
            winner = merged;
            overwrites += u64::from(changed);
        }
        (winner, overwrites)
    }

    /// The row that holds the merge, added if need be, and whether an older value changed.
    fn merge_rows(&mut self, older: usize, newer: usize) -> (usize, bool) {
        if self.shape[older] == self.shape[newer] {
            let (mut id_differs, mut rest_differs) = (false, false);
            for &id in &self.shapes[self.shape[older] as usize] {
                let column = &self.columns[id as usize];
                if column.cell(older) != column.cell(newer) {
                    *(if column.field.is_id() { &mut id_differs } else { &mut rest_differs }) =
                        true;
                }
            }
            match (id_differs, rest_differs) {
                (_, false) => return (older, false),
                (false, true) => return (newer, true),
                (true, true) => {}
            }
        }
        let mut merged = self.leaves(older);
        let mut changed = false;
        for leaf in self.overlaying_leaves(newer) {
            changed |= self.overlay(&mut merged, leaf);
        }
        (self.push_leaves(older, &merged), changed)
    }

    /// As [`Self::merge_rows`] for each of `newer` in turn, but it adds one row in all.
    fn merge_many(&mut self, oldest: usize, newer: &[usize]) -> (usize, u64) {
        let mut merged = self.leaves(oldest);
        let (mut met, mut overwrites) = (HashSet::default(), 0);
        merged.iter().for_each(|leaf| meet(&self.field(leaf.0).path, &mut met));
        for &row in newer {
            let mut changed = false;
            for leaf in self.overlaying_leaves(row) {
                match self.place_if_new(&self.field(leaf.0).path, &merged, &met) {
                    Some(at) => merged.insert(at, leaf),
                    None => changed |= self.overlay(&mut merged, leaf),
                }
                meet(&self.field(leaf.0).path, &mut met);
            }
            overwrites += u64::from(changed);
        }
        (self.push_leaves(oldest, &merged), overwrites)
    }

    /// The leaves that a row writes over an older one's. Drivers make up a new `_id` for each
    /// send, so the first one stays.
    fn overlaying_leaves(&self, row: usize) -> Vec<Leaf> {
        let mut leaves = self.leaves(row);
        leaves
            .retain(|leaf| !self.field(leaf.0).is_id() && self.field(leaf.0).kind != Kind::Missing);
        leaves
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
