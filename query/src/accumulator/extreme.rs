//! Accumulators that keep one value: `$min`, `$max`, `$first` and `$last`.

use std::cmp::Ordering;

use bson::Bson;
use sonde_model::order::compare;
use sonde_model::{Dictionary, Kind, Summary};

use super::{States, binary, downcast};
use crate::value::{Scalar, compare_representations, present};
use crate::vector::loops::{self, double_order};

/// Keeps, for each group, the `T` that compares with all others as `wanted` says.
pub(super) struct Best<T> {
    wanted: Ordering,
    held: Vec<T>,
    boxed_bytes: usize,
}

/// `$min` or `$max`, over values of any type but null.
pub(super) type MinOrMax = Best<Scalar>;
/// `$first` or `$last`, which holds a rank and its value. No row's rank is empty.
pub(super) type FirstOrLast = Best<(Box<[u8]>, Scalar)>;

impl<T> Best<T> {
    pub fn new(wanted: Ordering) -> Self {
        Self { wanted, held: Vec::new(), boxed_bytes: 0 }
    }
}

impl States for MinOrMax {
    fn grow_to(&mut self, groups: usize) {
        self.held.resize_with(groups, Scalar::default);
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, _: &[u8]) {
        let Some(value) = present(value) else { return };
        let beats = |held: &Bson| match compare(value, held) {
            Ordering::Equal => compare_representations(value, held).is_lt(),
            order => order == self.wanted,
        };
        if self.held[group].test(beats).unwrap_or(true) {
            self.boxed_bytes -= self.held[group].heap_bytes();
            self.held[group] = Some(value.clone()).into();
            self.boxed_bytes += self.held[group].heap_bytes();
        }
    }

    fn add_repeated(&mut self, group: usize, value: Option<&Bson>, _: u32) {
        self.add(group, value, &[]);
    }

    #[inline]
    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        /// Fewer cells than this are not worth a call to the vector loop.
        const FEW: usize = 32;
        let wanted = self.wanted;
        let better = |held: i64, cell: i64| {
            let order = match kind {
                Kind::Double => double_order(cell).cmp(&double_order(held)),
                _ => cell.cmp(&held),
            };
            // Of two zeros, the positive one stands for both, as in `add`.
            if order == wanted || (order.is_eq() && held < 0) { cell } else { held }
        };
        let pick = |(least, greatest)| if wanted == Ordering::Less { least } else { greatest };
        let best = match kind {
            _ if cells.len() < FEW => cells.iter().copied().reduce(better),
            Kind::Double => {
                match pick(loops::range(cells, double_order)) {
                    // These stand for every NaN and both zeros.
                    order @ (i64::MIN | 0) => cells
                        .iter()
                        .copied()
                        .filter(|&cell| double_order(cell) == order)
                        .reduce(better),
                    order => Some(order ^ ((order >> 63) & i64::MAX)),
                }
            }
            _ => Some(pick(loops::range(cells, |cell| cell))),
        };
        let Some(best) = best else { return };

        match &mut self.held[group] {
            Scalar::Cell(same, held) if *same == kind => *held = better(*held, best),
            held @ Scalar::Missing if kind != Kind::Null => *held = Scalar::Cell(kind, best),
            _ => self.add(group, kind.value(best, &Dictionary::default()).as_ref(), &[]),
        }
    }

    #[inline(always)]
    fn add_summary(&mut self, group: usize, kind: Kind, summary: &Summary) {
        let best = if self.wanted == Ordering::Less { summary.min } else { summary.max };
        match &mut self.held[group] {
            held @ Scalar::Missing if kind != Kind::Null => *held = Scalar::Cell(kind, best),
            _ => self.add_cells(group, kind, &[best]),
        }
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        self.add(group, Some(partial), &[]);
        Some(())
    }

    fn merge_all(&mut self, other: Box<dyn States>, groups: &[u32]) -> Option<()> {
        for (&into, value) in groups.iter().zip(downcast::<Self>(other)?.held) {
            match value {
                Scalar::Cell(kind, cell) => self.add_cells(into as usize, kind, &[cell]),
                other => other.with(|value| self.add(into as usize, value, &[])),
            }
        }
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        self.held[group].value().unwrap_or(Bson::Null)
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.held[..]) + self.boxed_bytes
    }
}

impl States for FirstOrLast {
    fn grow_to(&mut self, groups: usize) {
        self.held.resize_with(groups, Default::default);
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, rank: &[u8]) {
        let held = &mut self.held[group];
        if held.0.is_empty() || rank.cmp(&held.0) == self.wanted {
            self.boxed_bytes -= held.0.len() + held.1.heap_bytes();
            *held = (rank.into(), value.cloned().into());
            self.boxed_bytes += held.0.len() + held.1.heap_bytes();
        }
    }

    fn partial(&self, group: usize) -> Bson {
        Bson::Array(vec![binary(&self.held[group].0), self.finish(group)])
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        let [Bson::Binary(rank), value] = &partial.as_array()?[..] else { return None };
        self.add(group, Some(value), &rank.bytes);
        Some(())
    }

    fn merge_all(&mut self, other: Box<dyn States>, groups: &[u32]) -> Option<()> {
        for (&into, (rank, value)) in groups.iter().zip(downcast::<Self>(other)?.held) {
            value.with(|value| self.add(into as usize, value, &rank));
        }
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        self.held[group].1.value().unwrap_or(Bson::Null)
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.held[..]) + self.boxed_bytes
    }
}
