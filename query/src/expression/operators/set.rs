//! Arrays as sets. A union or an intersection comes out sorted.

use bson::Bson;
use sonde_model::order::compare;

use super::{NULL, Operator, Syntax, all_present, answer, array};
use crate::error::{Error, Result};
use crate::value::{Value, present};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$setUnion", Syntax::Any, union),
    Operator::new("$setIntersection", Syntax::Any, intersection),
    Operator::new("$setDifference", Syntax::Exactly(2), difference),
    Operator::new("$setIsSubset", Syntax::Exactly(2), is_subset),
    Operator::new("$setEquals", Syntax::Any, equals).checked(|arguments| {
        let refuse = || Error::invalid(17045, "$setEquals needs at least two arguments");
        (arguments.len() >= 2).then_some(()).ok_or_else(refuse)
    }),
];

/// Sorted, with the first of each run of equal values.
struct Set<'a>(Vec<&'a Bson>);

impl<'a> Set<'a> {
    fn of(items: impl IntoIterator<Item = &'a Bson>) -> Self {
        let mut items: Vec<_> = items.into_iter().collect();
        items.sort_by(|a, b| compare(a, b));
        items.dedup_by(|a, b| compare(a, b).is_eq());
        Self(items)
    }

    fn find(&self, value: &Bson) -> Option<usize> {
        self.0.binary_search_by(|known| compare(known, value)).ok()
    }

    fn has_all(&self, items: &[Bson]) -> bool {
        items.iter().all(|item| self.find(item).is_some())
    }

    fn into_value(self) -> Result<Value> {
        Ok(Some(self.0.into_iter().cloned().collect()))
    }
}

fn union(arguments: &[Value]) -> Result<Value> {
    let mut all = Vec::new();
    for argument in arguments {
        let Some(items) = present(argument.as_ref()) else { return NULL };
        all.extend(array("$setUnion", 17043, items)?);
    }
    Set::of(all).into_value()
}

fn intersection(arguments: &[Value]) -> Result<Value> {
    let mut common: Option<Set<'_>> = None;
    for argument in arguments {
        let Some(items) = present(argument.as_ref()) else { return NULL };
        let next = Set::of(array("$setIntersection", 17047, items)?);
        match &mut common {
            Some(common) => common.0.retain(|item| next.find(item).is_some()),
            None => common = Some(next),
        }
    }
    common.unwrap_or(Set(Vec::new())).into_value()
}

fn difference(arguments: &[Value]) -> Result<Value> {
    let Some([items, others]) = all_present(arguments) else { return NULL };
    let items = array("$setDifference", 17048, items)?;
    let (distinct, others) = (Set::of(items), Set::of(array("$setDifference", 17049, others)?));
    let is_first = |item| distinct.find(item).is_some_and(|at| std::ptr::eq(distinct.0[at], item));
    Ok(Some(
        items
            .iter()
            .filter(|item| others.find(item).is_none() && is_first(*item))
            .cloned()
            .collect(),
    ))
}

fn is_subset(arguments: &[Value]) -> Result<Value> {
    let items = array("$setIsSubset", 17046, &arguments[0])?;
    answer(Set::of(array("$setIsSubset", 17042, &arguments[1])?).has_all(items))
}

fn equals(arguments: &[Value]) -> Result<Value> {
    let first = array("$setEquals", 17044, &arguments[0])?;
    let set = Set::of(first);
    for argument in &arguments[1..] {
        let other = array("$setEquals", 17044, argument)?;
        if !set.has_all(other) || !Set::of(other).has_all(first) {
            return answer(false);
        }
    }
    answer(true)
}
