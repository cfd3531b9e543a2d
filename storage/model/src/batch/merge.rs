//! Merges copies of a reading field by field, the later winning: [`crate::OnConflict::Merge`].

use foldhash::HashSet;

use super::{Batch, Field, FieldId, Kind, Leaf, Path};

/// A device with a stuck clock and ever-new names grows one reading without end. Past this many
/// copies of this many leaves, a row for each step of the merge would take quadratic memory.
const MANY_COPIES: usize = 16;
const MANY_LEAVES: usize = 64;

/// Merges one or more rows, given oldest first. Returns the row that holds the result, which is
/// added if need be, and how many of the rows changed an older value.
pub(super) fn merge_copies(batch: &mut Batch, copies: &[usize]) -> (usize, u64) {
    let mut winner = copies[0];
    let mut overwrites = 0;
    for (nth, &newer) in copies.iter().enumerate().skip(1) {
        if copies.len() - nth > MANY_COPIES
            && batch.shape[winner] != batch.shape[newer]
            && batch.shapes[batch.shape[winner] as usize].len() > MANY_LEAVES
        {
            let (merged, changes) = merge_many(batch, winner, &copies[nth..]);
            return (merged, overwrites + changes);
        }
        let (merged, changed) = merge_rows(batch, winner, newer);
        winner = merged;
        overwrites += u64::from(changed);
    }
    (winner, overwrites)
}

/// The row that holds the merge, added if need be, and whether an older value changed.
fn merge_rows(batch: &mut Batch, older: usize, newer: usize) -> (usize, bool) {
    if batch.shape[older] == batch.shape[newer] {
        let shape = batch.shapes[batch.shape[older] as usize].iter();
        let columns = shape.map(|&id| &batch.columns[id as usize]);
        let (mut id_differs, mut rest_differs) = (false, false);
        for column in columns.filter(|column| column.cell(older) != column.cell(newer)) {
            id_differs |= column.field.is_id();
            rest_differs |= !column.field.is_id();
        }
        match (id_differs, rest_differs) {
            (_, false) => return (older, false),
            (false, true) => return (newer, true),
            (true, true) => {}
        }
    }
    let mut merged = batch.leaves(older);
    let mut changed = false;
    for leaf in overlaying_leaves(batch, newer) {
        changed |= overlay(batch, &mut merged, leaf);
    }
    (batch.push_leaves(older, &merged), changed)
}

/// As [`merge_rows`] for each of `newer` in turn, but it adds one row in all.
fn merge_many(batch: &mut Batch, oldest: usize, newer: &[usize]) -> (usize, u64) {
    let mut merged = batch.leaves(oldest);
    let mut overwrites = 0;
    let mut seen = HashSet::default();
    merged.iter().for_each(|leaf| add_seen(&batch.field(leaf.0).path, &mut seen));
    for &row in newer {
        let mut changed = false;
        for leaf in overlaying_leaves(batch, row) {
            match place_if_new(batch, &batch.field(leaf.0).path, &merged, &seen) {
                Some(at) => merged.insert(at, leaf),
                None => changed |= overlay(batch, &mut merged, leaf),
            }
            add_seen(&batch.field(leaf.0).path, &mut seen);
        }
        overwrites += u64::from(changed);
    }
    (batch.push_leaves(oldest, &merged), overwrites)
}

/// The leaves that a row writes over an older one's. Drivers make up a new `_id` for each
/// send, so the first one stays.
fn overlaying_leaves(batch: &Batch, row: usize) -> Vec<Leaf> {
    let mut leaves = batch.leaves(row);
    leaves.retain(|leaf| !batch.field(leaf.0).is_id() && batch.field(leaf.0).kind != Kind::Missing);
    leaves
}

/// Where [`overlay`] would put a path that was never `seen`, found without its searches.
fn place_if_new(
    batch: &Batch,
    path: &Path,
    leaves: &[Leaf],
    seen: &HashSet<String>,
) -> Option<usize> {
    if seen.contains(path.joined()) {
        return None;
    }
    let Some(parent) = parents(path).find(|parent| seen.contains(*parent)) else {
        return Some(leaves.len());
    };
    let parent = Path::from_joined(parent);
    let last = leaves.iter().rposition(|leaf| parent.holds(&batch.field(leaf.0).path))?;
    (batch.field(leaves[last].0).path != parent).then_some(last + 1)
}

/// Writes one leaf into a row's leaves. Returns whether that changed a value.
fn overlay(batch: &mut Batch, leaves: &mut Vec<Leaf>, new: Leaf) -> bool {
    let is_marker = |id: FieldId| batch.field(id).kind == Kind::ReplacedScalar;
    if let Some(same) = leaves.iter_mut().find(|leaf| leaf.0 == new.0 && !is_marker(new.0)) {
        return std::mem::replace(same, new) != new;
    }
    let path = &batch.field(new.0).path;
    let is_replaced = |leaf: &Leaf| path.holds(&batch.field(leaf.0).path);
    if let Some(at) = leaves.iter().position(is_replaced) {
        leaves.retain(|leaf| !is_replaced(leaf));
        leaves.insert(at, new);
        return true;
    }
    let is_scalar_above = |leaf: &Leaf| !is_marker(leaf.0) && batch.field(leaf.0).path.holds(path);
    if let Some(at) = leaves.iter().position(is_scalar_above) {
        let marker =
            Field { path: batch.field(leaves[at].0).path.clone(), kind: Kind::ReplacedScalar };
        leaves.splice(at..=at, [(batch.find_or_add(marker), 0), new]);
        return true;
    }
    // A new field goes last in the deepest document that it shares with the others.
    let shared = |leaf: &Leaf| {
        batch.field(leaf.0).path.names().zip(path.names()).take_while(|(a, b)| a == b).count()
    };
    let after = (0..leaves.len()).max_by_key(|&at| shared(&leaves[at]));
    leaves.insert(after.map_or(0, |at| at + 1), new);
    false
}

/// The joined paths of the documents that hold a path, innermost first.
fn parents(path: &Path) -> impl Iterator<Item = &str> {
    path.joined().rmatch_indices('\0').map(|(at, _)| &path.joined()[..at])
}

fn add_seen(path: &Path, seen: &mut HashSet<String>) {
    if !seen.contains(path.joined()) {
        seen.extend(parents(path).chain([path.joined()]).map(String::from));
    }
}
