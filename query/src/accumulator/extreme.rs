//! `$min` and `$max`, over values of any type but null.

use std::cmp::Ordering;

use bson::Bson;
use sonde_model::order::{compare, compare_doubles};
use sonde_model::{Dictionary, Kind, Summary};

use super::States;
use crate::value::{Scalar, compare_representations, present};

pub(super) fn minima() -> Box<dyn States> {
    Box::new(Extremes { wanted: Ordering::Less, held: Vec::new(), boxed_bytes: 0 })
}

pub(super) fn maxima() -> Box<dyn States> {
    Box::new(Extremes { wanted: Ordering::Greater, held: Vec::new(), boxed_bytes: 0 })
}

struct Extremes {
    wanted: Ordering,
    held: Vec<Scalar>,
    boxed_bytes: usize,
}

impl States for Extremes {
    fn grow_to(&mut self, groups: usize) {
        self.held.resize_with(groups, Scalar::default);
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, _: &[u8]) {
        let Some(value) = present(value) else { return };
        let beats = |held: &Bson| match compare(value, held) {
            Ordering::Equal => compare_representations(value, held).is_lt(),
            order => order == self.wanted,
        };
        let wins = match &self.held[group] {
            Scalar::Boxed(held) => beats(held),
            held => held.value().as_ref().is_none_or(beats),
        };
        if wins {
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

    fn partial(&self, group: usize) -> Bson {
        self.finish(group)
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
