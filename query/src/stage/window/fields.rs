//! `$setWindowFields`: sorts, cuts the rows into partitions, and adds each function's result.

use std::iter::Peekable;
use std::sync::Arc;

use bson::{Bson, Document};
use sonde_model::key;

use super::options::Options;
use super::output::Output;
use super::{Column, Cursor, assign, is_within};
use crate::error::{Error, Result, code};
use crate::expression::{Expr, Scope, Variables};
use crate::memory::Reservation;
use crate::stage::{Host, Row, Rows, Sort, Sorter, Stage, Transform};
use crate::value::{Needs, Scalar};

/// How many rows pass between checks for cancellation.
const CHECK_EVERY: usize = 1024;

#[derive(Debug)]
struct WindowFields {
    partition: Expr,
    sort: Option<Sort>,
    outputs: Vec<Output>,
}

pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let options =
        Options::of_stage("$setWindowFields", operand, &["partitionBy", "sortBy", "output"])?;
    let order = options.optional("sortBy", "an object", Bson::as_document)?;
    let fields = options.required("output", "an object", Bson::as_document)?;
    let order = order.filter(|order| !order.is_empty());
    let sort = order.map(|order| Sort::parse(&order.clone().into())).transpose()?;
    let partition = Expr::parse(options.get("partitionBy").unwrap_or(&Bson::Null), variables)?;
    let keys = sort.as_ref().map_or(&[][..], |sort| &sort.keys);
    let mut outputs = Vec::<Output>::new();
    for (name, source) in fields {
        let mut earlier = outputs.iter().map(|output| output.path.as_str());
        if let Some(other) = earlier.find(|other| is_within(name, other) || is_within(other, name))
        {
            let message = format!("$setWindowFields cannot set both {other:?} and {name:?}");
            return Err(Error::invalid(6307900, message));
        }
        outputs.push(Output::parse(name, source, keys, variables)?);
    }
    Ok(Stage::Transform(Arc::new(WindowFields { partition, sort, outputs })))
}

impl WindowFields {
    fn partition_key(&self, document: &Document) -> Result<Vec<u8>> {
        match self.partition.evaluate(&Scope::of(document))? {
            Some(Bson::Array(_)) => {
                let message = "partitionBy gave an array; partition by a value or an object";
                Err(Error::invalid(code::TYPE_MISMATCH, message))
            }
            value => Ok(key::of(&value.unwrap_or(Bson::Null))),
        }
    }

    /// The bytes by which `sortBy` orders a row, without those that break ties.
    fn sort_key(&self, row: &Row) -> Vec<u8> {
        let mut key = self.sort.as_ref().map_or_else(Vec::new, |sort| sort.rank(row));
        key.truncate(key.len().saturating_sub(row.rank.len()));
        key
    }

    /// Takes the next partition from sorted rows. It is empty after the last.
    fn read<'a>(&'a self, rows: &mut Peekable<Rows<'a>>, host: &dyn Host) -> Result<Partition<'a>> {
        let mut reservation = host.budget().reserve("a partition of $setWindowFields");
        let (mut held, mut positions, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut inputs = vec![Vec::new(); self.outputs.len()];
        let (mut tied, mut last_key) = (Vec::new(), Vec::new());
        let compares = self.outputs.iter().any(Output::compares_rows);
        let prefix = match rows.peek() {
            Some(Ok(first)) => self.partition_key(&first.document)?,
            _ => Vec::new(),
        };
        let belongs = |row: &Result<Row>| !row.as_ref().is_ok_and(|r| !r.rank.starts_with(&prefix));
        while let Some(row) = rows.next_if(belongs).transpose()? {
            if held.len() % CHECK_EVERY == 0 {
                host.check()?;
            }
            for (output, column) in self.outputs.iter().zip(&mut inputs) {
                let input = Scalar::from(output.input.evaluate(&Scope::of(&row.document))?);
                bytes += output.footprint(&input);
                column.push(input);
            }
            if let Some(sort) = &self.sort {
                let position = Scalar::from(sort.keys[0].path.value(&row.document));
                bytes += size_of::<Scalar>() + position.heap_bytes();
                positions.push(position);
            }
            if compares {
                let key = self.sort_key(&row);
                tied.push(key == last_key);
                last_key = key;
            }
            let row = Encoded::new(row)?;
            bytes += size_of::<Encoded>() + row.rank.len() + row.document.len();
            held.push(row);
            reservation.cover(bytes)?;
        }
        let positions = Column::from(positions);
        let cursors = self.outputs.iter().zip(inputs);
        let cursors = cursors.map(|(output, input)| output.start(input.into(), &positions, &tied));
        let cursors = cursors.collect::<Result<_>>()?;
        Ok(Partition { rows: held.into_iter().enumerate(), cursors, _reservation: reservation })
    }
}

/// A row as BSON bytes, which take about a tenth of the memory of its document.
struct Encoded {
    rank: Vec<u8>,
    document: Box<[u8]>,
}

fn damaged(error: impl std::fmt::Display) -> Error {
    Error::internal(format!("$setWindowFields could not hold a document: {error}"))
}

impl Encoded {
    fn new(row: Row) -> Result<Self> {
        Ok(Self { rank: row.rank, document: row.document.to_vec().map_err(damaged)?.into() })
    }
}

struct Partition<'a> {
    rows: std::iter::Enumerate<std::vec::IntoIter<Encoded>>,
    /// One for each output.
    cursors: Vec<Cursor<'a>>,
    _reservation: Reservation,
}

impl Partition<'_> {
    fn next(&mut self, outputs: &[Output], host: &dyn Host) -> Result<Option<Row>> {
        let Some((at, row)) = self.rows.next() else { return Ok(None) };
        host.check()?;
        let mut document = Document::from_reader(&row.document[..]).map_err(damaged)?;
        for (output, cursor) in outputs.iter().zip(&mut self.cursors) {
            assign(&mut document, output.path.as_str(), cursor(at)?);
        }
        Ok(Some(Row { rank: row.rank, document }))
    }
}

impl Transform for WindowFields {
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn Host) -> Result<Rows<'a>> {
        let mut sorter = Sorter::new(None, host.budget());
        for row in input {
            let row = row?;
            let rank = [self.partition_key(&row.document)?, self.sort_key(&row), row.rank].concat();
            sorter.push(Row { rank, document: row.document })?;
        }
        let mut rows = sorter.into_rows().peekable();
        let mut current: Option<Partition<'a>> = None;
        let mut next = move || {
            if current.as_ref().is_none_or(|partition| partition.rows.len() == 0) {
                // Gives back its memory before the next asks for any.
                current = None;
                current = Some(self.read(&mut rows, host)?);
            }
            current.as_mut().map_or(Ok(None), |partition| partition.next(&self.outputs, host))
        };
        Ok(Box::new(std::iter::from_fn(move || next().transpose())))
    }

    fn add_needs(&self, needs: &mut Needs) -> bool {
        self.partition.add_needs(needs);
        self.sort.iter().for_each(|sort| sort.add_needs(needs));
        for output in &self.outputs {
            output.input.add_needs(needs);
            // What a dotted path does depends on whether it passes through arrays.
            if output.path.as_str().contains('.') {
                needs.add(&output.path);
            }
        }
        true
    }
}
