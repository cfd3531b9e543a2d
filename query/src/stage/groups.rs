//! A `$group` in progress: keys as bytes, and a flat array of states for each accumulator.
//!
//! When memory runs short, all groups go to disk as a run of partial groups in order of key, and the
//! table starts anew. At the end the runs merge, which brings each group's parts together.

use std::collections::BinaryHeap;
use std::iter::Peekable;

use bson::{Bson, Document, doc};
use sonde_model::key;

use super::keys::KeyIndex;
use super::{Group, Row, Rows, Sort, TopKThreshold, bounds};
use crate::accumulator::States;
use crate::error::{Error, Result};
use crate::expression::{CancelCheck, Scope};
use crate::memory::{Budget, Reservation};
use crate::spill::{self, Runs, Sorted, failed};
use crate::value::{Scalar, compare_representations};

/// Spilled groups are finished in tables of about this size.
const FINISHING_BYTES: usize = 8 << 10;

/// One group's unfinished states, on their way to the merger.
#[derive(Clone, Debug)]
pub struct PartialGroup {
    pub id: Bson,
    pub states: Vec<Bson>,
}

impl PartialGroup {
    pub fn encode(self) -> Result<Vec<u8>> {
        spill::encode(&doc! { "id": self.id, "states": Bson::Array(self.states) })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut fields = spill::decode(bytes)?.into_iter().map(|(_, value)| value);
        match (fields.next(), fields.next()) {
            (Some(id), Some(Bson::Array(states))) => Ok(Self { id, states }),
            _ => Err(Error::internal("a spilled group is damaged")),
        }
    }
}

pub struct GroupTable<'a> {
    group: &'a Group,
    keys: KeyIndex,
    /// A group's `_id`, where decoding its key might give another representation.
    ids: Vec<Scalar>,
    id_bytes: usize,
    /// One for each accumulator.
    pub states: Vec<Box<dyn States>>,
    scratch: Vec<u8>,
    budget: Budget,
    reservation: Reservation,
    spilled: Option<Runs>,
    /// The groups that [`Self::split_off`] took, ascending.
    taken: Vec<u32>,
}

/// Whether decoding the value's key is sure to give it back.
pub fn is_plain(value: &Bson) -> bool {
    match value {
        Bson::String(_) | Bson::Int32(_) | Bson::DateTime(_) => true,
        Bson::Null | Bson::Boolean(_) | Bson::ObjectId(_) => true,
        Bson::Document(fields) => fields.values().all(|v| v.as_document().is_none() && is_plain(v)),
        _ => false,
    }
}

impl<'a> GroupTable<'a> {
    pub fn new(group: &'a Group, budget: &Budget) -> Self {
        Self {
            group,
            keys: KeyIndex::default(),
            ids: Vec::new(),
            id_bytes: 0,
            states: group.accumulators.iter().map(|accumulator| accumulator.states()).collect(),
            scratch: Vec::new(),
            budget: budget.clone(),
            reservation: budget.reserve("$group"),
            spilled: None,
            taken: Vec::new(),
        }
    }

    pub fn of(
        group: &'a Group,
        input: Rows<'_>,
        budget: &Budget,
        check: CancelCheck<'_>,
    ) -> Result<Self> {
        let mut groups = Self::new(group, budget);
        for row in input {
            groups.add(row?, check)?;
        }
        Ok(groups)
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    fn add(&mut self, mut row: Row, check: CancelCheck<'_>) -> Result<()> {
        if let Some(sort) = &self.group.order {
            row.rank = sort.rank(&row);
        }
        let scope = Scope::cancellable(&row.document, check)?;
        let key = self.group.key.iter().map(|expr| expr.evaluate(&scope));
        let at = self.find(self.group.id(key.collect::<Result<Vec<_>>>()?.into_iter()));
        for (accumulator, states) in self.group.accumulators.iter().zip(&mut self.states) {
            states.add(at, accumulator.argument.evaluate(&scope)?.as_ref(), &row.rank);
        }
        self.account()
    }

    pub fn merge(&mut self, partial: PartialGroup) -> Result<()> {
        self.absorb(partial)?;
        self.account()
    }

    /// Takes over the groups that another thread has gathered.
    pub fn merge_table(&mut self, mut other: Self) -> Result<()> {
        if other.spilled.is_some() {
            return other.into_partials().try_for_each(|partial| self.merge(partial?));
        }
        let find = |(at, id): (u32, &Scalar)| match id.value() {
            Some(id) => self.find(id) as u32,
            None => self.find_key(other.keys.get(at)) as u32,
        };
        let groups = Vec::from_iter((0..).zip(&other.ids).map(find));
        for (states, more) in self.states.iter_mut().zip(std::mem::take(&mut other.states)) {
            more.check()?;
            states
                .merge_all(more, &groups)
                .ok_or_else(|| Error::internal("groups of two kinds met"))?;
        }
        drop(other);
        self.account()
    }

    fn absorb(&mut self, partial: PartialGroup) -> Result<()> {
        let at = self.find(partial.id);
        for (states, state) in self.states.iter_mut().zip(&partial.states) {
            states.merge(at, state).ok_or_else(|| Error::internal("a partial group is damaged"))?;
        }
        Ok(())
    }

    /// The number of the group with this `_id`, which is added if it is new.
    pub fn find(&mut self, id: Bson) -> usize {
        let mut bytes = std::mem::take(&mut self.scratch);
        bytes.clear();
        key::append(&id, &mut bytes);
        let known = self.keys.len();
        let at = self.intern(&bytes);
        self.scratch = bytes;
        let held = &mut self.ids[at];
        if is_plain(&id) {
            *held = Scalar::Missing;
        } else if at == known {
            *held = Some(id).into();
            self.id_bytes += held.heap_bytes();
        } else if held.value().is_some_and(|held| compare_representations(&id, &held).is_lt()) {
            *held = Some(id).into();
        }
        at
    }

    /// As [`Self::find`], for an `_id` that is exactly what its key decodes to.
    #[inline]
    pub fn find_key(&mut self, key: &[u8]) -> usize {
        let at = self.intern(key);
        self.ids[at] = Scalar::Missing;
        at
    }

    /// As [`Self::find_key`], for many keys.
    pub fn find_keys<'k>(&mut self, keys: impl Iterator<Item = &'k [u8]>) -> Vec<u32> {
        let numbers: Vec<u32> = keys.map(|key| self.keys.number(key)).collect();
        let (known, all) = (self.ids.len(), self.keys.len());
        for &at in numbers.iter().filter(|&&at| (at as usize) < known) {
            self.ids[at as usize] = Scalar::Missing;
        }
        self.ids.resize_with(all, Scalar::default);
        self.states.iter_mut().for_each(|states| states.grow_to(all));
        numbers
    }

    #[inline]
    fn intern(&mut self, key: &[u8]) -> usize {
        let at = self.keys.number(key) as usize;
        if at == self.ids.len() {
            self.ids.push(Scalar::Missing);
            self.states.iter_mut().for_each(|states| states.grow_to(at + 1));
        }
        at
    }

    /// Spills the groups if they have outgrown their memory, after which their numbers mean nothing.
    pub fn account(&mut self) -> Result<()> {
        let bytes = self.checked_bytes()?;
        if !self.reservation.try_grow_to(bytes) {
            self.spilled = Some(self.spill()?);
        }
        Ok(())
    }

    /// The memory that the groups take. Fails if an accumulator has refused a value.
    fn checked_bytes(&self) -> Result<usize> {
        self.states.iter().try_for_each(|states| states.check())?;
        let states: usize = self.states.iter().map(|states| states.heap_bytes()).sum();
        let ids = size_of_val(&self.ids[..]) + self.id_bytes;
        Ok(self.keys.heap_bytes() + ids + states)
    }

    /// Moves the groups to a new run, and returns all runs so far.
    fn spill(&mut self) -> Result<Runs> {
        let mut runs = self.spilled.take().unwrap_or_else(|| Runs::new(&self.budget));
        let mut order: Vec<u32> = (0..self.keys.len() as u32).collect();
        self.keys.sort(&mut order);
        runs.write(order.iter().map(|&at| Ok((self.keys.get(at), self.partial(at)?.encode()?))))?;
        *self = Self::new(self.group, &self.budget);
        Ok(runs)
    }

    fn partial(&self, at: u32) -> Result<PartialGroup> {
        let states = self.states.iter().map(|states| states.partial(at as usize)).collect();
        Ok(PartialGroup { id: self.id(at)?, states })
    }

    fn id(&self, at: u32) -> Result<Bson> {
        let stored = self.ids[at as usize].value();
        let id = stored.or_else(|| key::value_at(self.keys.get(at), 0));
        id.ok_or_else(|| Error::internal("a group's key is damaged"))
    }

    /// A group that has spilled may come in several parts.
    pub fn into_partials(mut self) -> impl Iterator<Item = Result<PartialGroup>> {
        let spilled = self.spilled.take().map(Runs::merge).into_iter().flatten();
        let held = (0..self.keys.len() as u32).map(move |at| self.partial(at));
        held.chain(spilled.map(|record| PartialGroup::decode(&record?.1)))
    }

    /// Moves the groups with some keys to a table of their own. The rest can then only be finished.
    pub fn split_off(&mut self, is_chosen: impl Fn(&[u8]) -> bool) -> Result<Self> {
        let mut chosen = Self::new(self.group, &self.budget);
        if self.spilled.is_some() {
            for record in self.spill()?.merge() {
                let (key, partial) = record?;
                let table = if is_chosen(&key) { &mut chosen } else { &mut *self };
                table.merge(PartialGroup::decode(&partial)?)?;
            }
        } else {
            self.taken = self.numbers().filter(|&at| is_chosen(self.keys.get(at))).collect();
            self.taken.iter().try_for_each(|&at| chosen.merge(self.partial(at)?))?;
        }
        Ok(chosen)
    }

    /// The numbers of the groups in memory that have not been split off.
    fn numbers(&self) -> impl Iterator<Item = u32> {
        let mut taken = self.taken.iter().peekable();
        (0..self.keys.len() as u32).filter(move |at| taken.next_if_eq(&at).is_none())
    }

    /// The finished groups, in order of key.
    pub fn into_rows(mut self) -> Rows<'a> {
        if self.spilled.is_none() {
            let all = self.numbers().collect();
            return self.finish(all);
        }
        let mut records = match self.spill() {
            Ok(runs) => runs.merge().peekable(),
            Err(error) => return failed(error),
        };
        let tables = std::iter::from_fn(move || {
            records.peek()?;
            Some(Self::new(self.group, &self.budget).refill(&mut records))
        });
        Box::new(tables.flat_map(move |table| table.map_or_else(failed, Self::into_rows)))
    }

    /// Takes the next few groups, each with all its parts.
    fn refill(mut self, records: &mut Peekable<Sorted>) -> Result<Self> {
        while let Some((key, partial)) = records.next().transpose()? {
            self.absorb(PartialGroup::decode(&partial)?)?;
            let bytes = self.checked_bytes()?;
            self.reservation.grow_to(bytes)?;
            let is_whole = matches!(records.peek(), Some(Ok((next, _))) if *next != key);
            if is_whole && bytes >= FINISHING_BYTES {
                break;
            }
        }
        Ok(self)
    }

    /// As [`Self::into_rows`], but groups that `next` would leave out may never become documents.
    pub fn into_rows_for(self, next: Option<&Sort>) -> Result<Rows<'a>> {
        Ok(match next.map(|sort| self.best(sort)).transpose()?.flatten() {
            Some(best) => self.finish(best),
            None => self.into_rows(),
        })
    }

    /// The groups that `sort` keeps, if it has a limit and its keys are whole output fields.
    fn best(&self, sort: &Sort) -> Result<Option<Vec<u32>>> {
        let output = |name: &str| match name {
            "_id" => Some(None),
            _ => self.group.accumulators.iter().position(|a| a.field == name).map(Some),
        };
        let outputs: Option<Vec<_>> = sort.keys.iter().map(|k| output(k.path.as_str())).collect();
        let limit =
            sort.limit.filter(|&limit| limit < self.keys.len() / 2 && self.spilled.is_none());
        let (Some(limit), Some(outputs)) = (limit, outputs) else { return Ok(None) };
        let mut best = BinaryHeap::<(Vec<u8>, u32)>::new();
        let mut rank = Vec::new();
        'groups: for at in self.candidates(sort).unwrap_or_else(|| self.numbers().collect()) {
            let cutoff = best.peek().filter(|_| best.len() == limit).map(|worst| &worst.0);
            rank.clear();
            for (key, output) in sort.keys.iter().zip(&outputs) {
                let value = match output {
                    Some(accumulator) => self.states[*accumulator].finish(at as usize),
                    None => self.id(at)?,
                };
                key.append(Some(&value), &mut rank);
                if cutoff.is_some_and(|cutoff| rank > *cutoff) {
                    continue 'groups;
                }
            }
            rank.extend(self.keys.get(at));
            best.push((std::mem::take(&mut rank), at));
            if best.len() > limit {
                rank = best.pop().unwrap_or_default().0;
            }
        }
        Ok(Some(best.into_iter().map(|(_, at)| at).collect()))
    }

    /// The groups that `sort` may keep, if its first key is an accumulator's number.
    fn candidates(&self, sort: &Sort) -> Option<Vec<u32>> {
        let top_k = TopKThreshold::new(self.group, sort)?;
        let all = self.states[top_k.accumulator].estimates(self.keys.len())?;
        let (numbers, estimates): (Vec<_>, Vec<_>) =
            self.numbers().map(|at| (at, all[at as usize])).unzip();
        Some(top_k.admit(&estimates).into_iter().map(|nth| numbers[nth as usize]).collect())
    }

    fn finish(self, mut chosen: Vec<u32>) -> Rows<'a> {
        self.keys.sort(&mut chosen);
        Box::new(chosen.into_iter().map(move |at| {
            let mut document = Document::new();
            if self.group.shows_key {
                document.insert("_id", self.id(at)?);
            }
            for (accumulator, states) in self.group.accumulators.iter().zip(&self.states) {
                document.insert(&accumulator.field, states.finish(at as usize));
            }
            bounds::check(document.values())?;
            Ok(Row { rank: self.keys.get(at).into(), document })
        }))
    }
}
