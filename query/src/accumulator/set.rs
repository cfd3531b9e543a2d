//! `$addToSet` and `$setUnion`. MongoDB promises no order; these ascend.

use std::collections::BTreeMap;

use bson::Bson;
use foldhash::HashSet;
use sonde_model::{Kind, key};

use super::{States, elements};
use crate::error::{Error, Result};
use crate::value::{Scalar, compare_representations};

type Set = BTreeMap<Box<[u8]>, Scalar>;

/// A member's place in its tree, whose nodes are about half full.
const MEMBER_BYTES: usize = 2 * size_of::<(Box<[u8]>, Scalar)>();
/// A tree allocates a whole node for its first member.
const ROOT_BYTES: usize = 5 * MEMBER_BYTES;

#[derive(Default)]
pub(super) struct Sets {
    flatten: bool,
    sets: Vec<Set>,
    member_bytes: usize,
    key: Vec<u8>,
    error: Option<Error>,
}

impl Sets {
    pub fn new(flatten: bool) -> Self {
        Self { flatten, ..Self::default() }
    }

    fn insert(&mut self, group: usize, value: &Bson) {
        self.key.clear();
        key::append(value, &mut self.key);
        if let Some(held) = self.sets[group].get_mut(&self.key[..]) {
            if held.test(|held| compare_representations(value, held).is_lt()) == Some(true) {
                *held = Some(value.clone()).into();
            }
        } else {
            let member = Scalar::from(Some(value.clone()));
            self.member_bytes += MEMBER_BYTES + self.key.len() + member.heap_bytes();
            self.sets[group].insert(self.key[..].into(), member);
        }
    }
}

impl States for Sets {
    fn grow_to(&mut self, groups: usize) {
        self.sets.resize_with(groups, Set::new);
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, _: &[u8]) {
        let Some(value) = value else { return };
        if !self.flatten {
            return self.insert(group, value);
        }
        match elements("$setUnion", value) {
            Ok(items) => items.iter().for_each(|item| self.insert(group, item)),
            Err(error) => self.error = Some(error),
        }
    }

    fn add_repeated(&mut self, group: usize, value: Option<&Bson>, _: u32) {
        self.add(group, value, &[]);
    }

    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        let mut seen = HashSet::default();
        for &cell in cells.iter().filter(|&&cell| seen.insert(cell)) {
            self.add(group, Scalar::Cell(kind, cell).value().as_ref(), &[]);
        }
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        partial.as_array()?.iter().for_each(|member| self.insert(group, member));
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        self.sets[group].values().filter_map(Scalar::value).collect()
    }

    fn heap_bytes(&self) -> usize {
        self.sets.len() * (size_of::<Set>() + ROOT_BYTES) + self.member_bytes
    }

    fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }
}
