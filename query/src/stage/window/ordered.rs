//! Window functions that keep their window's values in order, at O(log n) a row.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bson::Bson;
use sonde_model::key;

use super::sliding::incremental;
use super::{Aggregate, Column};
use crate::accumulator::{Pick, elements};
use crate::error::Result;
use crate::value::{Percentiles, Scalar};

pub(super) fn set<'a>(input: Column, flatten: bool) -> Aggregate<'a> {
    let members = move |row: usize| -> Result<Vec<Bson>> {
        match input[row].value() {
            Some(value) if flatten => Ok(elements("$setUnion", &value)?.into()),
            value => Ok(value.into_iter().collect()),
        }
    };
    // Equal values may differ in type, and the earliest in the window stands for them.
    let mut held = BTreeMap::<_, VecDeque<Scalar>>::new();
    incremental(move |leaving, entering| {
        for row in leaving {
            for key in members(row)?.iter().map(key::of) {
                held.entry(key.clone()).and_modify(|equals| drop(equals.pop_front()));
                if held.get(&key).is_some_and(VecDeque::is_empty) {
                    held.remove(&key);
                }
            }
        }
        for row in entering {
            for member in members(row)? {
                held.entry(key::of(&member)).or_default().push_back(Some(member).into());
            }
        }
        Ok(held.values().filter_map(|equals| equals.front()?.value()).collect())
    })
}

pub(super) fn pick(input: Column, pick: &Pick) -> Aggregate<'_> {
    let candidate = move |row: usize| {
        let argument = input[row].value();
        let mut key = Vec::new();
        let value = pick.candidate(argument.as_ref(), &row.to_be_bytes(), &mut key)?.clone();
        Some(((key, row), value))
    };
    let mut held = BTreeSet::new();
    incremental(move |leaving, entering| {
        for (place, _) in leaving.filter_map(&candidate) {
            held.remove(&place);
        }
        held.extend(entering.filter_map(&candidate).map(|(place, _)| place));
        let best = held.iter().take(pick.size.most()).filter_map(|(_, row)| candidate(*row));
        Ok(pick.result(best.map(|(_, value)| value).collect()))
    })
}

/// Sorts the partition's numbers once, and then counts which of them are in the window.
pub(super) fn percentiles<'a>(input: Column, wanted: &'a Percentiles) -> Aggregate<'a> {
    let number = |value: &Scalar| Percentiles::number(value.value().as_ref());
    let mut sorted: Vec<f64> = input.iter().filter_map(number).collect();
    sorted.sort_unstable_by(f64::total_cmp);
    sorted.dedup();
    let mut counts = FenwickTree::new(sorted.len());
    incremental(move |leaving, entering| {
        for (rows, change) in [(leaving, -1), (entering, 1)] {
            for number in input[rows].iter().filter_map(number) {
                counts.add(sorted.partition_point(|&other| other < number), change);
            }
        }
        Ok(wanted.result(counts.total, |place| sorted.get(counts.find(place)).copied()))
    })
}

/// A count for each slot, which can be searched by running total.
struct FenwickTree {
    /// Node `i`, from 1, sums as many slots as its lowest set bit, the last being slot `i - 1`.
    nodes: Vec<u64>,
    total: u64,
}

impl FenwickTree {
    fn new(slots: usize) -> Self {
        Self { nodes: vec![0; slots + 1], total: 0 }
    }

    fn add(&mut self, slot: usize, change: i64) {
        self.total = self.total.wrapping_add_signed(change);
        let mut node = slot + 1;
        while let Some(sum) = self.nodes.get_mut(node) {
            *sum = sum.wrapping_add_signed(change);
            node += 1 << node.trailing_zeros();
        }
    }

    /// The slot of the item that has `place` items before it.
    fn find(&self, mut place: u64) -> usize {
        let mut slot = 0;
        for step in (0..=self.nodes.len().ilog2()).rev().map(|bit| 1 << bit) {
            if let Some(sum) = self.nodes.get(slot + step).filter(|&&sum| sum <= place) {
                place -= sum;
                slot += step;
            }
        }
        slot
    }
}
