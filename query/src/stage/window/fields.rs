//! `$setWindowFields`: sorts, cuts the rows into partitions, and adds each function's result.

use std::iter::Peekable;
use std::ops::Range;
use std::sync::Arc;

use bson::Bson;
use sonde_model::{ReadingsSpec, key};

use super::output::Output;
use super::{Column, Cursor, is_within};
use crate::error::{Error, Result, code};
use crate::expression::{Expr, Scope, Variables};
use crate::memory::Reservation;
use crate::stage::reshape::{Node, Tree};
use crate::stage::{Row, Rows, Sort, Sorter, Stage, StageContext, bounds, evaluate};
use crate::value::{FieldPath, FieldSet, Scalar, Signature, SortKey, Value};

const WINDOW_FIELDS: Signature = Signature::STAGE.accepts(&["partitionBy", "sortBy", "output"]);

#[derive(Debug)]
pub struct WindowFields {
    partition: Expr,
    sort: Option<Sort>,
    pub outputs: Vec<Output>,
    /// Where each output goes in a row, as for `$set`.
    tree: Tree,
}

pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let options = WINDOW_FIELDS.check("$setWindowFields", operand)?;
    let order = options.optional("sortBy", "an object", Bson::as_document)?;
    let fields = options.required("output", "an object", Bson::as_document)?;
    let order = order.filter(|order| !order.is_empty());
    let sort = order.map(|order| Sort::parse(&order.clone().into())).transpose()?;
    let partition = Expr::parse(options.get("partitionBy").unwrap_or(&Bson::Null), variables)?;
    let keys = sort.as_ref().map_or(&[][..], |sort| &sort.keys);
    let mut outputs = Vec::new();
    let mut tree = Tree::default();
    for (at, (name, source)) in fields.iter().enumerate() {
        let overlaps = |other: &&String| is_within(name, other) || is_within(other, name);
        if let Some(other) = fields.keys().take(at).find(overlaps) {
            bail!(6307900, "$setWindowFields cannot set both {other:?} and {name:?}");
        }
        outputs.push(Output::parse(name, source, keys, variables)?);
        tree.insert(name, Node::Computed(at)).map_err(|_| Error::internal("outputs overlap"))?;
    }
    Ok(Stage::Window(Arc::new(WindowFields { partition, sort, outputs, tree })))
}

impl WindowFields {
    fn partition_key(&self, row: &Row, host: &dyn StageContext) -> Result<Vec<u8>> {
        let value = evaluate(&self.partition, row, host)?;
        if value.as_array().is_some() {
            bail!(
                code::TYPE_MISMATCH,
                "partitionBy gave an array; partition by a value or an object"
            );
        }
        Ok(key::of(&value))
    }

    /// The bytes by which `sortBy` orders a row, without those that break ties.
    fn sort_key(&self, row: &Row) -> Vec<u8> {
        let mut key = self.sort.as_ref().map_or_else(Vec::new, |sort| sort.rank(row));
        key.truncate(key.len().saturating_sub(row.rank.len()));
        key
    }

    /// Takes the next partition from sorted rows, if there is one.
    fn read<'a>(
        &'a self,
        rows: &mut Peekable<Rows<'a>>,
        host: &dyn StageContext,
    ) -> Result<Option<Partition<'a>>> {
        let prefix = match rows.peek() {
            Some(Ok(first)) => self.partition_key(first, host)?,
            _ => return rows.next().transpose().map(|_| None),
        };
        let belongs = |row: &Result<Row>| !row.as_ref().is_ok_and(|r| !r.rank.starts_with(&prefix));
        let mut reservation = host.budget().reserve("a partition of $setWindowFields");
        // The rows are in order already, but a sorter can keep them on disk.
        let mut held = Sorter::new(None, host.budget());
        let (mut count, mut bytes) = (0, 0);
        let mut inputs = vec![Vec::new(); self.outputs.len()];
        let mut positions = Vec::new();
        let (mut tied, mut last_key) = (Vec::new(), Vec::new());
        let compares = self.outputs.iter().any(Output::compares_rows);
        while let Some(row) = rows.next_if(belongs).transpose()? {
            let check = || host.check();
            let scope = Scope::cancellable(&row.document, &check)?;
            let mut keep = |value: Value, column: &mut Vec<Scalar>| {
                let value = Scalar::from(value);
                bytes += size_of::<Scalar>() + value.heap_bytes();
                column.push(value);
            };
            for (output, column) in self.outputs.iter().zip(&mut inputs) {
                keep(output.input.evaluate(&scope)?, column);
            }
            if let Some(sort) = &self.sort {
                keep(sort.keys[0].path.value(&row.document), &mut positions);
            }
            if compares {
                let key = self.sort_key(&row);
                tied.push(key == last_key);
                last_key = key;
            }
            reservation.grow_to(bytes)?;
            held.push(row)?;
            count += 1;
        }
        let positions = Column::new(positions);
        let mut cursors = Vec::new();
        for (output, input) in self.outputs.iter().zip(inputs) {
            bytes += output.working_bytes(&input, &positions)?;
            reservation.grow_to(bytes)?;
            cursors.push(output.start(Column::new(input), &positions, &tied)?);
        }
        let rows = held.into_rows();
        Ok(Some(Partition { rows, remaining: 0..count, cursors, _reservation: reservation }))
    }
}

struct Partition<'a> {
    rows: Rows<'a>,
    /// The positions of the rows that are left.
    remaining: Range<usize>,
    /// One for each output.
    cursors: Vec<Cursor<'a>>,
    _reservation: Reservation,
}

impl Partition<'_> {
    fn next(&mut self, tree: &Tree, host: &dyn StageContext) -> Result<Option<Row>> {
        let (Some(at), Some(mut row)) = (self.remaining.next(), self.rows.next().transpose()?)
        else {
            return Ok(None);
        };
        host.check()?;
        let results = self.cursors.iter_mut().map(|cursor| cursor(at).map(Some));
        let mut results = results.collect::<Result<Vec<_>>>()?;
        bounds::check(results.iter().flatten())?;
        tree.assign(&mut row.document, &mut |output| results[output].take());
        Ok(Some(row))
    }
}

impl WindowFields {
    pub fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Result<Rows<'a>> {
        let rank = |row: &Row| {
            Ok([&self.partition_key(row, host)?[..], &self.sort_key(row), &row.rank].concat())
        };
        let mut rows = Sorter::new(None, host.budget()).sort(input, rank)?.peekable();
        let mut current: Option<Partition<'a>> = None;
        let mut next = move || {
            if current.as_ref().is_none_or(|partition| partition.remaining.is_empty()) {
                // Gives back its memory before the next asks for any.
                current = None;
                current = self.read(&mut rows, host)?;
            }
            current.as_mut().map_or(Ok(None), |partition| partition.next(&self.tree, host))
        };
        Ok(Box::new(std::iter::from_fn(move || next().transpose())))
    }

    pub fn add_fields_read(&self, needs: &mut FieldSet) {
        self.partition.add_fields_read(needs);
        self.sort.iter().for_each(|sort| sort.add_fields_read(needs));
        for output in &self.outputs {
            output.input.add_fields_read(needs);
            // What a dotted path does depends on whether it passes through arrays.
            if output.path.as_str().contains('.') {
                needs.add(&output.path);
            }
        }
    }

    /// Whether the top-level field comes out as it went in.
    pub fn keeps(&self, name: &str) -> bool {
        self.tree.get(name).is_none()
    }

    /// The value that makes a partition, or each field of it.
    fn partition_parts(&self) -> Vec<&Expr> {
        match &self.partition {
            Expr::Object(_) => self.partition.children(),
            only => vec![only],
        }
    }

    /// Whether the rows of a partition have the same value in each of some fields.
    pub fn is_partitioned_by(&self, fields: &[String]) -> bool {
        fields.iter().all(|field| self.partition_parts().iter().any(|part| part.is_field(field)))
    }

    /// The order of its output, if a partition is a device's readings in order of time, and each
    /// output is a top-level field.
    pub fn stored_order(&self, spec: &ReadingsSpec) -> Option<Vec<SortKey>> {
        let parts = self.partition_parts();
        let is_by_time = |key: &SortKey| !key.descending && key.path.as_str() == spec.time_field;
        // In an object, a missing field differs from a null one, and both are one device.
        let is_by_device = self.is_partitioned_by(&spec.device_fields)
            && parts.len() == spec.device_fields.len()
            && !(spec.is_device_optional && matches!(self.partition, Expr::Object(_)));
        let is_stored = is_by_device
            && self
                .sort
                .as_ref()
                .is_none_or(|sort| matches!(&sort.keys[..], [only] if is_by_time(only)))
            && self.outputs.iter().all(|output| !output.path.as_str().contains('.'));
        let path =
            |part: &Expr| if let Expr::Field(path) = part { Some(path.clone()) } else { None };
        let paths =
            parts.into_iter().filter_map(path).chain([FieldPath::lenient(&spec.time_field)]);
        is_stored
            .then(|| paths.map(|path| SortKey { path, descending: false, whole: false }).collect())
    }
}
