//! Accumulators that keep one value: `$min`, `$max`, `$first` and `$last`.

use std::cmp::Ordering;

use bson::Bson;
use sonde_model::order::{compare, compare_doubles};
use sonde_model::{Dictionary, Kind, Summary};

use super::{States, binary};
use crate::value::{Scalar, compare_representations, present};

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

    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        let wanted = self.wanted;
        let better = |held: i64, cell: i64| {
            let order = match kind {
                Kind::Double => {
                    compare_doubles(f64::from_bits(cell as u64), f64::from_bits(held as u64))
                }
                _ => cell.cmp(&held),
            };
            if order == wanted { cell } else { held }
        };
        let Some(best) = cells.iter().copied().reduce(better) else { return };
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

    fn finish(&self, group: usize) -> Bson {
        self.held[group].1.value().unwrap_or(Bson::Null)
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.held[..]) + self.boxed_bytes
    }
}
