//! Sorts a batch, and makes each reading count once.
//!
//! Rows with the same device and time are a *tie*. Each tie is resolved in two steps:
//!
//! 1. In order of arrival, a row that is marked as a replacement drops older rows.
//! 2. The collection's rule decides on the rest. `Keep` drops the rows that equal an older one, and
//!    `Merge` makes one row of them all. Under both, rows from different places in a broker stay
//!    apart.
//!
//! ```text
//! arrived      {t: 10}  {t: 10.0}  {t: 4}
//! keep         {t: 4}   {t: 10}
//! merge        {t: 4}
//! ```
//!
//! Deduplication is associative, so it does not matter which copies meet first: in the head, on a
//! read or in a compaction. For that, the first row of a resolved tie is marked to replace all that
//! any row of the tie would have.

use super::compare::ValueOrder;
use super::marks::{Marks, Replaces};
use super::merge::merge_copies;
use super::{Batch, Projection};
use crate::collection::OnConflict;

pub struct Deduplicated {
    pub batch: Batch,
    /// How many writes changed or replaced a value that was stored for their device and time.
    pub overwrites: u64,
}

#[derive(Clone, Copy)]
struct Row {
    at: usize,
    marks: Marks,
}

impl Batch {
    /// Sorts and deduplicates a batch whose rows are in order of device, and of arrival within a device.
    /// If it [has ties](Self::has_ties), it must have all of its rows' columns.
    pub fn deduplicate(self, rule: OnConflict) -> Deduplicated {
        if self.is_strictly_ordered() {
            return Deduplicated { batch: self, overwrites: 0 };
        }
        let blocks = Vec::from_iter(self.blocks());
        let mut deduplicator = Deduplicator {
            has_marks: self.columns.iter().any(|column| column.field.kind.is_mark()),
            winners: Vec::with_capacity(self.len()),
            batch: self,
            rule,
            ..Deduplicator::default()
        };
        let mut by_time = Vec::new();
        for block in blocks {
            by_time.clear();
            by_time.extend(block.map(|row| (deduplicator.batch.time[row], row as u32)));
            by_time.sort();
            for tie in by_time.chunk_by(|a, b| a.0 == b.0) {
                match tie {
                    [only] => deduplicator.winners.push(only.1),
                    _ => deduplicator.add_tie(tie.iter().map(|row| row.1 as usize)),
                }
            }
        }
        let Deduplicator { batch, winners, overwrites, .. } = deduplicator;
        Deduplicated { batch: batch.take(&winners, &Projection::All), overwrites }
    }

    /// Whether any two rows share a device and time. The rows must be in order of device.
    pub fn has_ties(&self) -> bool {
        let mut times = Vec::new();
        !self.is_strictly_ordered()
            && self.blocks().any(|block| {
                times.clear();
                times.extend_from_slice(&self.time[block]);
                times.sort();
                times.array_windows().any(|[a, b]| a == b)
            })
    }

    fn is_strictly_ordered(&self) -> bool {
        let pairs = self.time.array_windows().zip(self.device.array_windows());
        pairs.fold(true, |all, ([t, u], [a, b])| all & ((t < u) | (a != b)))
    }
}

#[derive(Default)]
struct Deduplicator {
    /// It gains a row for each result that no row holds yet.
    batch: Batch,
    rule: OnConflict,
    has_marks: bool,
    /// Made at the first tie.
    order: Option<ValueOrder>,
    /// The rows of the current tie that are left, and those that were replaced.
    tie: Vec<Row>,
    replaced: Vec<Row>,
    winners: Vec<u32>,
    overwrites: u64,
}

impl Deduplicator {
    /// `rows` are oldest first.
    fn add_tie(&mut self, rows: impl Iterator<Item = usize>) {
        self.order.get_or_insert_with(|| ValueOrder::new(&self.batch));
        let mut replaces = self.apply_replacements(rows);
        match self.rule {
            OnConflict::Keep => self.drop_repeats(),
            OnConflict::Merge => self.merge(),
        }
        for &Row { at, marks } in &self.tie {
            let marks = Marks { replaces: std::mem::take(&mut replaces), ..marks };
            let winner = if self.has_marks { self.batch.with_marks(at, marks) } else { at };
            self.winners.push(winner as u32);
        }
    }

    /// Divides rows between `tie` and `replaced`. Returns what they replace of any older ones.
    fn apply_replacements(&mut self, rows: impl Iterator<Item = usize>) -> Replaces {
        self.tie.clear();
        self.replaced.clear();
        let mut overall = Replaces::Nothing;
        // The first `checked` rows of `tie` have survived `last`, so the same mark spares them again.
        let (mut last, mut checked) = (Replaces::Nothing, 0);
        for at in rows {
            let marks = if self.has_marks { self.batch.marks(at) } else { Marks::default() };
            let mut replaces = marks.replaces;
            if replaces != Replaces::Nothing {
                let from = if replaces == last { checked } else { 0 };
                if self.tie[from..].iter().any(|older| replaces.includes(&older.marks)) {
                    // Merged rows cannot be taken apart again, so they stay or go together.
                    if self.rule == OnConflict::Merge {
                        replaces = Replaces::All;
                    }
                    let is_replaced = |older: &mut Row| replaces.includes(&older.marks);
                    self.replaced.extend(self.tie.extract_if(.., is_replaced));
                }
                (last, checked) = (marks.replaces, self.tie.len());
            }
            overall = overall.and(replaces);
            self.tie.push(Row { at, marks });
        }
        overall
    }

    /// Sorts the tie, and leaves the oldest of any equal rows.
    fn drop_repeats(&mut self) {
        let Some(order) = &self.order else { return };
        let compare = |a: &Row, b: &Row| {
            let by_origin = a.marks.origin.cmp(&b.marks.origin);
            by_origin.then_with(|| order.compare(&self.batch, a.at, b.at))
        };
        self.tie.sort_by(compare);
        self.tie.dedup_by(|newer, older| compare(newer, older).is_eq());
        self.replaced.sort_by(compare);
        self.replaced.dedup_by(|newer, older| compare(newer, older).is_eq());
        let is_lost = |old: &&Row| self.tie.binary_search_by(|kept| compare(kept, old)).is_err();
        self.overwrites += self.replaced.iter().filter(is_lost).count() as u64;
    }

    /// Leaves one row for each origin. A row that has none joins the next that has, since it may be
    /// the copy of it that format 2 stored. Any others go last, so a later row can still find them.
    fn merge(&mut self) {
        if let (Some(order), Some(old)) = (&self.order, self.replaced.last()) {
            let is_kept = |kept: &Row| order.compare(&self.batch, kept.at, old.at).is_eq();
            self.overwrites += u64::from(!self.tie.iter().any(is_kept));
        }
        let mut next_origin = None;
        for row in self.tie.iter_mut().rev() {
            next_origin = row.marks.origin.or(next_origin);
            row.marks.origin = next_origin;
        }
        self.tie.sort_by_key(|row| (row.marks.origin.is_none(), row.marks.origin));
        let mut merged = Vec::with_capacity(1);
        for copies in self.tie.chunk_by(|a, b| a.marks.origin == b.marks.origin) {
            let rows = Vec::from_iter(copies.iter().map(|row| row.at));
            let (at, overwrites) = merge_copies(&mut self.batch, &rows);
            self.overwrites += overwrites;
            let first = copies[0].marks;
            let is_one_import = copies.iter().all(|row| row.marks.import == first.import);
            let import = first.import.filter(|_| is_one_import);
            merged.push(Row { at, marks: Marks { import, ..first } });
        }
        self.tie = merged;
    }
}
