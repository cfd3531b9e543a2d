//! `$first` and `$last`: the value of the row with the least or greatest rank.

use std::cmp::Ordering;

use bson::Bson;

use super::{States, binary};
use crate::value::Scalar;

pub(super) fn firsts() -> Box<dyn States> {
    Box::new(Edges { wanted: Ordering::Less, held: Vec::new(), boxed_bytes: 0 })
}

pub(super) fn lasts() -> Box<dyn States> {
    Box::new(Edges { wanted: Ordering::Greater, held: Vec::new(), boxed_bytes: 0 })
}

struct Edges {
    wanted: Ordering,
    /// A rank and its value. No row's rank is empty.
    held: Vec<(Box<[u8]>, Scalar)>,
    boxed_bytes: usize,
}

impl States for Edges {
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
