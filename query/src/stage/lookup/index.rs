//! The candidates of an as-of join, by the values that must be equal, and each list in the sort's order.

use std::cmp::Ordering;
use std::rc::Rc;

use bson::{Bson, doc};
use foldhash::HashMap;
use sonde_model::order::compare;
use sonde_model::{Kind, key};

use super::as_of::AsOf;
use crate::error::{ErrorKind, Result};
use crate::expression::{Expr, Variables};
use crate::memory::Reservation;
use crate::stage::subquery::Subquery;
use crate::stage::{Row, StageContext, apply_all, parse_pipeline};
use crate::value::{Scalar, Value, present, whole};
use crate::vector::{Codes, Vector, loops};

/// With more candidates, each row runs a query of its own.
const MAX_CANDIDATES: i64 = 500_000;

#[derive(Debug)]
pub struct AsOfIndex {
    join: AsOf,
    lists: HashMap<Vec<u8>, Candidates>,
    /// What a row can get: no match, and then each candidate in an array.
    results: Vec<Scalar>,
    _reservation: Reservation,
}

#[derive(Debug, Default)]
struct Candidates {
    positions: Vec<Bson>,
    /// The positions in milliseconds, for as long as all are dates.
    dates: Vec<i64>,
    results: Vec<u32>,
}

impl AsOfIndex {
    /// `None` if the candidates are too many, or unlike what a search assumes.
    pub(super) fn load(
        join: &AsOf,
        subquery: &Subquery,
        variables: &Variables,
        host: &dyn StageContext,
    ) -> Result<Option<Self>> {
        match Self::try_load(join, subquery, variables, host) {
            // It may have failed on a document that no row matches.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Invalid | ErrorKind::Conflict | ErrorKind::MemoryLimit
                ) =>
            {
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn try_load(
        join: &AsOf,
        subquery: &Subquery,
        variables: &Variables,
        host: &dyn StageContext,
    ) -> Result<Option<Self>> {
        let run = |rest: &[Bson]| {
            subquery.with_stages([&join.filters, rest].concat()).run(None, variables, host)
        };
        let count =
            run(&[doc! { "$limit": MAX_CANDIDATES + 1 }.into(), doc! { "$count": "n" }.into()])?
                .next()
                .transpose()?;
        if count.and_then(|it| whole(it.get("n")?)) > Some(MAX_CANDIDATES) {
            return Ok(None);
        }
        let reshapes = parse_pipeline(&join.reshapes, &variables.for_reparse())?;
        let (mut lists, mut results) = (
            HashMap::<_, Candidates>::default(),
            vec![Scalar::from(Some(Bson::Array(Vec::new())))],
        );
        let (mut reservation, mut bytes) = (host.budget().reserve("$lookup"), 0);
        for document in run(std::slice::from_ref(&join.sort))? {
            let document = document?;
            let mut values = Vec::from_iter(join.conditions.iter().map(|it| it.0.value(&document)));
            let position = values
                .pop()
                .flatten()
                .filter(|it| present(Some(it)).is_some() && it.as_array().is_none());
            let Some((position, key)) =
                position.zip(key_of(join, values.iter().map(Option::as_ref)))
            else {
                return Ok(None);
            };
            let row = Box::new(std::iter::once(Ok(Row { rank: Vec::new(), document })));
            let matches = apply_all(&reshapes, row, host)?.map(|row| Ok(Bson::from(row?.document)));
            let result = Scalar::from(Some(Bson::Array(matches.collect::<Result<_>>()?)));
            bytes += if lists.contains_key(&key) {
                0
            } else {
                size_of::<Candidates>() + 4 * size_of::<Bson>()
            };
            bytes += 2 * size_of::<Bson>() + key.len() + result.heap_bytes();
            if !reservation.try_grow_to(bytes) {
                return Ok(None);
            }
            let list = lists.entry(key).or_default();
            list.dates.extend(position.as_datetime().map(|date| date.timestamp_millis()));
            list.positions.push(position);
            list.results.push(results.len() as u32);
            results.push(result);
        }
        Ok(Some(Self { join: join.clone(), lists, results, _reservation: reservation }))
    }

    /// The expressions on a row that find its match.
    pub fn operands(&self) -> impl Iterator<Item = &Expr> {
        self.join.conditions.iter().map(|it| &it.1)
    }

    /// A row's matches, given the values of the operands. `None` if only a query can tell.
    pub(super) fn find(&self, values: &[Value]) -> Option<Value> {
        let (bound, equal) = values.split_last()?;
        let list = self.lists.get(&key_of(&self.join, equal.iter().map(Option::as_ref))?);
        Some(self.results[list.map_or(0, |it| self.search(it, bound.as_ref())) as usize].value())
    }

    /// The same for `len` rows.
    pub fn find_all(&self, values: &[Vector], len: usize) -> Option<Vector> {
        let (bounds, equal) = values.split_last()?;
        let equal = Vec::from_iter(equal.iter().map(|it| it.to_codes(len)));
        let mut ends = Vec::from_iter(
            equal.iter().flat_map(|it| loops::run_ends(&it.codes)).chain([len as u32]),
        );
        ends.sort_unstable();
        ends.dedup();
        let dates =
            bounds.to_cells(len).filter(|it| it.kind == Kind::Date && it.exceptions.is_empty());
        // Numbers the results that these rows get.
        let (mut used, mut codes_of) = (Vec::new(), HashMap::default());
        let mut code = |result: u32| {
            *codes_of.entry(result).or_insert_with(|| {
                used.push(self.results[result as usize].clone());
                used.len() as i64 - 1
            })
        };
        let mut codes = Vec::with_capacity(len);
        for end in ends.into_iter().map(|end| end as usize) {
            let values = Vec::from_iter(
                equal.iter().map(|it| it.values[it.codes[end - 1] as usize].value()),
            );
            match (self.lists.get(&key_of(&self.join, values.iter().map(Option::as_ref))?), &dates)
            {
                (None, _) => codes.resize(end, code(0)),
                (Some(list), Some(dates)) if list.dates.len() == list.positions.len() => {
                    while codes.len() < end {
                        let rest = &dates.cells[codes.len()..end];
                        let fails = |position: &i64, bound: &i64| self.fails(position.cmp(bound));
                        let at = list.dates.partition_point(|it| fails(it, &rest[0]));
                        // Neighbouring rows mostly get the same match.
                        let (before, own) =
                            (at.checked_sub(1).map(|at| &list.dates[at]), list.dates.get(at));
                        let is_same = |bound: &&i64| {
                            before.is_none_or(|it| fails(it, bound))
                                && own.is_none_or(|it| !fails(it, bound))
                        };
                        let count = rest.iter().take_while(is_same).count();
                        codes.resize(
                            codes.len() + count,
                            code(list.results.get(at).copied().unwrap_or(0)),
                        );
                    }
                }
                (Some(list), _) => {
                    for row in codes.len()..end {
                        codes.push(code(bounds.get(row).with(|bound| self.search(list, bound))));
                    }
                }
            }
        }
        Some(Vector::Codes(Codes { values: Rc::new(used), codes: Rc::new(codes) }))
    }

    fn search(&self, list: &Candidates, bound: Option<&Bson>) -> u32 {
        // A missing value compares as an undefined one does.
        let bound = bound.unwrap_or(&Bson::Undefined);
        list.results
            .get(list.positions.partition_point(|it| self.fails(compare(it, bound))))
            .copied()
            .unwrap_or(0)
    }

    /// Whether a candidate does not match, given how its position compares with the bound.
    #[inline]
    fn fails(&self, order: Ordering) -> bool {
        if order.is_eq() {
            !self.join.is_inclusive
        } else {
            order.is_gt() == self.join.is_descending
        }
    }
}

/// `None` for a value that `localField` or `foreignField` would match in other ways than by equality.
fn key_of<'a>(join: &AsOf, values: impl Iterator<Item = Option<&'a Bson>>) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    for (at, value) in values.enumerate() {
        match (value, at == 0 && join.has_local_field) {
            (Some(Bson::Array(_) | Bson::Undefined), true) => return None,
            (value, true) => key::append(value.unwrap_or(&Bson::Null), &mut bytes),
            (value, false) => key::append(value.unwrap_or(&Bson::Undefined), &mut bytes),
        }
    }
    Some(bytes)
}
