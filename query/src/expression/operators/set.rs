//! Arrays as sets. A union or an intersection comes out sorted.

use sonde_model::order::compare;

use super::*;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$setUnion", Any, union),
    Operator::new("$setIntersection", Any, intersection),
    Operator::strict("$setDifference", 2, difference),
    Operator::new("$setIsSubset", Exactly(2), is_subset),
    Operator::new("$setEquals", Any, equals).checked(|arguments| {
        ensure!(arguments.len() >= 2, 17045, "$setEquals needs at least two arguments");
        Ok(())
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

    /// The member that is equal to `value`.
    fn get(&self, value: &Bson) -> Option<&'a Bson> {
        self.0.binary_search_by(|known| compare(known, value)).ok().map(|at| self.0[at])
    }

    fn has_all(&self, items: &[Bson]) -> bool {
        items.iter().all(|item| self.get(item).is_some())
    }
}

fn union(call: Call<'_>) -> Result<Value> {
    let mut all = Vec::new();
    for argument in call.args() {
        let Some(items) = argument.present() else { return NULL };
        all.extend(items.array(17043)?);
    }
    list(Set::of(all).0)
}

fn intersection(call: Call<'_>) -> Result<Value> {
    let mut common: Option<Vec<&Bson>> = None;
    for argument in call.args() {
        let Some(items) = argument.present() else { return NULL };
        let next = Set::of(items.array(17047)?);
        match &mut common {
            Some(common) => common.retain(|item| next.get(item).is_some()),
            None => common = Some(next.0),
        }
    }
    list(common.unwrap_or_default())
}

fn difference(call: Call<'_>) -> Result<Value> {
    let items = call.arg(0).array(17048)?;
    let others = Set::of(call.arg(1).array(17049)?);
    let distinct = Set::of(items);
    let is_first = |item| distinct.get(item).is_some_and(|first| std::ptr::eq(first, item));
    list(items.iter().filter(|item| others.get(item).is_none() && is_first(*item)))
}

fn is_subset(call: Call<'_>) -> Result<Value> {
    let items = call.arg(0).array(17046)?;
    answer(Set::of(call.arg(1).array(17042)?).has_all(items))
}

fn equals(call: Call<'_>) -> Result<Value> {
    let first = call.arg(0).array(17044)?;
    let set = Set::of(first);
    for argument in call.args().skip(1) {
        let other = argument.array(17044)?;
        if !set.has_all(other) || !Set::of(other).has_all(first) {
            return answer(false);
        }
    }
    answer(true)
}
