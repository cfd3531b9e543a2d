//! `$addToSet` and `$setUnion`. MongoDB promises no order; these ascend.

use std::collections::BTreeMap;

use bson::Bson;
use sonde_model::key;

use super::{States, elements};
use crate::error::{Error, Result};
use crate::value::{Scalar, compare_representations};

type Set = BTreeMap<Box<[u8]>, Scalar>;

/// A member's place in its tree, whose nodes are about half full.
const MEMBER_BYTES: usize = 2 * size_of::<(Box<[u8]>, Scalar)>();
/// A tree allocates a whole node for its first member.
const ROOT_BYTES: usize = 5 * MEMBER_BYTES;

pub(super) fn sets(flatten: bool) -> Box<dyn States> {
    Box::new(Sets { flatten, ..Sets::default() })
}

#[derive(Default)]
struct Sets {
    flatten: bool,
    sets: Vec<Set>,
    member_bytes: usize,
    key: Vec<u8>,
    fault: Option<Error>,
}

impl Sets {
    fn insert(&mut self, group: usize, value: &Bson) {
        self.key.clear();
        key::append(value, &mut self.key);
        if let Some(held) = self.sets[group].get_mut(&self.key[..]) {
            let is_narrower = |held: &Bson| compare_representations(value, held).is_lt();
            let replace = match &*held {
                Scalar::Boxed(held) => is_narrower(held),
                held => held.value().as_ref().is_some_and(is_narrower),
            };
            if replace {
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
            Err(error) => self.fault = Some(error),
        }
    }

    fn add_repeated(&mut self, group: usize, value: Option<&Bson>, _: u32) {
        self.add(group, value, &[]);
    }

    fn partial(&self, group: usize) -> Bson {
        self.finish(group)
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
        self.fault.clone().map_or(Ok(()), Err)
    }
}
