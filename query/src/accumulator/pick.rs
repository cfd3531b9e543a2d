//! Accumulators that keep values in some order: all of them (`$push`, `$concatArrays`), or the `n`
//! at one end (`$firstN`, `$lastN`, `$minN`, `$maxN`, `$top`, `$bottom`, `$topN`, `$bottomN`).
//!
//! Each value gets a key of bytes, and a group keeps those whose keys are least.

use std::cmp::Ordering;

use bson::{Bson, Document};
use sonde_model::{Kind, key};

use super::{States, binary, elements};
use crate::error::{Error, Result};
use crate::expression::{Expr, Scope, Variables};
use crate::value::{Argument, Scalar, SortKey, compare_representations, invert, natural, present};
use crate::vector::loops;

/// Which values to keep: the first or last `size` in the order `by`.
#[derive(Clone, Debug)]
pub struct Pick {
    pub by: By,
    /// Which end of that order to keep.
    pub greatest: bool,
    pub size: Size,
}

#[derive(Clone, Debug)]
pub enum By {
    Rank,
    Value,
    Sort(Vec<SortKey>),
}

#[derive(Clone, Debug)]
pub enum Size {
    /// The result is a value, not an array.
    One,
    Fixed(usize),
    /// Computed from the fields of the group's `_id`.
    ByGroup(Expr),
}

impl Size {
    pub(super) fn parse(source: &Bson, variables: &Variables) -> Result<Self> {
        match Expr::parse(source, variables)? {
            Expr::Constant(value) => positive(value.as_ref(), 7548606).map(Self::Fixed),
            computed => Ok(Self::ByGroup(computed)),
        }
    }

    /// How many values may be kept, for any group.
    pub fn most(&self) -> usize {
        match self {
            Self::One => 1,
            Self::Fixed(size) => *size,
            Self::ByGroup(_) => usize::MAX,
        }
    }
}

fn positive(value: Option<&Bson>, code: i32) -> Result<usize> {
    let wanted = "a whole number above 0, constant or computed from _id";
    Argument::new("n", value).read(code, wanted, |n| natural(n).filter(|&n| n > 0))
}

impl Pick {
    /// Whether the argument is an array: the value, its sort fields, and the `_id` if `n` reads it.
    pub(super) fn has_parts(&self) -> bool {
        matches!(self.by, By::Sort(_)) || matches!(self.size, Size::ByGroup(_))
    }

    /// Writes the key of one row's argument, and gives its value. `None` if the row does not count.
    pub fn candidate<'a>(
        &self,
        argument: Option<&'a Bson>,
        rank: &[u8],
        key: &mut Vec<u8>,
    ) -> Option<&'a Bson> {
        let (value, fields) = match argument {
            Some(Bson::Array(parts)) if self.has_parts() => parts.split_first()?,
            _ => (argument.unwrap_or(&Bson::Null), &[][..]),
        };
        key.clear();
        match &self.by {
            By::Rank => key.extend(rank),
            By::Value => key::append(present(Some(value))?, key),
            By::Sort(order) => {
                order.iter().zip(fields).for_each(|(by, field)| by.append(Some(field), key));
                let start = key.len();
                key.extend(rank);
                // Ties run the way the sort does, so that by time `$top` is `$first` or `$last`.
                if order.last().is_some_and(|by| by.descending) {
                    invert(&mut key[start..]);
                }
            }
        }
        if self.greatest {
            invert(key);
        }
        Some(value)
    }

    /// The result for the kept values, given in order of key.
    pub fn result(&self, mut values: Vec<Bson>) -> Bson {
        if let Size::One = self.size {
            return values.pop().unwrap_or(Bson::Null);
        } else if self.greatest && !matches!(self.by, By::Value) {
            values.reverse();
        }
        values.into()
    }

    fn size_for(&self, argument: Option<&Bson>) -> Result<usize> {
        let Size::ByGroup(size) = &self.size else { return Ok(self.size.most()) };
        let id = argument.and_then(|parts| parts.as_array()?.last()?.as_document());
        positive(size.evaluate(&Scope::of(id.unwrap_or(&Document::new())))?.as_ref(), 7548607)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Takes {
    Anything,
    /// Leaves out missing values.
    Existing,
    /// Also refuses all but arrays, and joins those.
    Arrays,
}

pub(super) struct Picks {
    pick: Pick,
    takes: Takes,
    groups: Vec<Kept>,
    item_bytes: usize,
    key: Vec<u8>,
    error: Option<Error>,
}

/// Gathers twice `size` items and then keeps the better half, so each costs O(1).
#[derive(Default)]
struct Kept {
    /// 0 until the first row.
    size: usize,
    items: Vec<Item>,
    /// Whether no key above that of `items[size - 1]` can be kept.
    pruned: bool,
}

struct Item {
    key: Box<[u8]>,
    value: Scalar,
}

impl Item {
    fn value(&self) -> Bson {
        self.value.value().unwrap_or(Bson::Null)
    }

    fn compare(&self, other: &Self) -> Ordering {
        self.key
            .cmp(&other.key)
            .then_with(|| compare_representations(&self.value(), &other.value()))
    }

    fn footprint(&self) -> usize {
        // Doubled for the spare room in its vector.
        2 * size_of::<Self>() + self.key.len() + self.value.heap_bytes()
    }
}

impl Picks {
    pub fn new(pick: Pick) -> Self {
        let takes = Takes::Anything;
        Self { pick, takes, groups: Vec::new(), item_bytes: 0, key: Vec::new(), error: None }
    }

    /// Keeps all values in order of rank, for `$push` or, if it flattens, `$concatArrays`.
    pub fn all(flatten: bool) -> Self {
        let all = Pick { by: By::Rank, greatest: false, size: Size::Fixed(i64::MAX as usize) };
        Self { takes: if flatten { Takes::Arrays } else { Takes::Existing }, ..Self::new(all) }
    }

    /// Adds a value with the key `self.key`, unless enough better ones are known.
    fn offer(&mut self, group: usize, value: &Bson) {
        let Kept { size, items, pruned } = &mut self.groups[group];
        if *pruned && self.key[..] > items[*size - 1].key[..] {
            return;
        }
        let item = Item { key: self.key[..].into(), value: Some(value.clone()).into() };
        self.item_bytes += item.footprint();
        items.push(item);
        if items.len() / 2 >= *size {
            items.select_nth_unstable_by(*size - 1, Item::compare);
            self.item_bytes -= items.drain(*size..).map(|item| item.footprint()).sum::<usize>();
            *pruned = true;
        }
    }

    fn try_add(&mut self, group: usize, argument: Option<&Bson>, rank: &[u8]) -> Result<()> {
        if self.groups[group].size == 0 {
            self.groups[group].size = self.pick.size_for(argument)?;
        }
        match (self.takes, argument) {
            (Takes::Existing | Takes::Arrays, None) => return Ok(()),
            (Takes::Arrays, Some(value)) => elements("$concatArrays", value).map(drop)?,
            _ => {}
        }
        if let Some(value) = self.pick.candidate(argument, rank, &mut self.key) {
            self.offer(group, value);
        }
        Ok(())
    }

    fn best(&self, group: usize) -> Vec<&Item> {
        let mut items: Vec<_> = self.groups[group].items.iter().collect();
        items.sort_by(|a, b| a.compare(b));
        items.truncate(self.groups[group].size);
        items
    }
}

impl States for Picks {
    fn grow_to(&mut self, groups: usize) {
        self.groups.resize_with(groups, Kept::default);
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, rank: &[u8]) {
        if let Err(error) = self.try_add(group, value, rank) {
            self.error.get_or_insert(error);
        }
    }

    /// Only a pick by value is given cells.
    fn add_cells(&mut self, group: usize, kind: Kind, cells: &[i64]) {
        let keys = loops::sort_keys(cells, kind, self.pick.greatest);
        let cutoff = loops::cutoff(&keys, self.pick.size.most());
        for (&cell, _) in cells.iter().zip(keys).filter(|(_, key)| *key <= cutoff) {
            self.add(group, Scalar::Cell(kind, cell).value().as_ref(), &[]);
        }
    }

    /// The size, all the keys, their lengths, and the values.
    fn partial(&self, group: usize) -> Bson {
        let best = self.best(group);
        let (mut keys, mut lengths) = (Vec::new(), Vec::new());
        for item in &best {
            keys.extend_from_slice(&item.key);
            lengths.extend((item.key.len() as u32).to_le_bytes());
        }
        let size = self.groups[group].size as i64;
        let values = best.iter().map(|i| i.value());
        Bson::Array(vec![size.into(), binary(&keys), binary(&lengths), values.collect()])
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        let [size, Bson::Binary(keys), Bson::Binary(lengths), values] = &partial.as_array()?[..]
        else {
            return None;
        };
        let size = usize::try_from(size.as_i64()?).ok()?;
        let mut keys = &keys.bytes[..];
        if size == 0 {
            return Some(());
        } else if self.groups[group].size == 0 {
            self.groups[group].size = size;
        }
        for (length, value) in lengths.bytes.as_chunks().0.iter().zip(values.as_array()?) {
            let key = keys.split_off(..u32::from_le_bytes(*length) as usize)?;
            key.clone_into(&mut self.key);
            self.offer(group, value);
        }
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        let mut values = Vec::new();
        for item in self.best(group) {
            match item.value() {
                Bson::Array(items) if self.takes == Takes::Arrays => values.extend(items),
                value => values.push(value),
            }
        }
        self.pick.result(values)
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.groups[..]) + self.item_bytes
    }

    fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }
}
