//! `$resample`: a row for each device and interval, with outputs that look across the intervals' edges.
//!
//! A scan cuts each device's readings into [`Piece`]s, none of which crosses an edge, and also finds
//! the nearest piece before the range and after it. A piece has a [`Part`] for each [`Series`]: its
//! first and last value, and totals over what lies between them. The series then adds what lies
//! *between* the pieces, to each interval by its share:
//!
//! ```text
//! counter      100 |       104   110 |      116
//! pieces       [ ] |       [       ] |      [ ]
//! increase       --|-- 4 --    6    -|- 6 --
//! ```
//!
//! A shard does all of this for a device that it holds whole. For one that is split between shards
//! it sends the pieces, and the merger's [`Stitch`] finishes them.

mod grid;
mod parse;
mod piece;
mod series;
mod stitch;

use std::sync::Arc;

use bson::{Bson, DateTime, Document};
use sonde_model::ReadingsSpec;

pub use grid::Grid;
pub use parse::INTERNAL;
pub(super) use parse::parse;
pub use piece::{Part, Piece, Sample};
pub use series::{Input, Method, Series};
pub use stitch::Stitch;

use super::place::{self, root};
use crate::accumulator::{Accumulator, States};
use crate::error::{Result, bad};
use crate::value::{FieldSet, Scalar};

#[derive(Clone, Debug)]
pub struct Resample {
    pub grid: Arc<Grid>,
    /// How long a value holds, in milliseconds.
    pub max_gap: i64,
    /// No value holds past this.
    pub now: i64,
    skips_inactive: bool,
    pub series: Vec<Series>,
    pub accumulators: Vec<Accumulator>,
    /// Each output's name, and its place among the series and then the accumulators.
    pub outputs: Vec<(String, usize)>,
    /// The collection's, once the planner has bound the stage to one.
    spec: ReadingsSpec,
}

impl Resample {
    pub fn bind(&mut self, spec: &ReadingsSpec) -> Result<()> {
        self.spec = spec.clone();
        match self.outputs.iter().find(|it| self.keeps(&it.0)) {
            Some((name, _)) => Err(bad(format!(
                "the rows of $resample have {name:?} already; name that output otherwise"
            ))),
            None => Ok(()),
        }
    }

    /// Whether a top-level field holds the device or the time.
    pub fn keeps(&self, name: &str) -> bool {
        self.spec.identity().any(|field| root(field) == name)
    }

    pub fn add_fields_read(&self, needs: &mut FieldSet) {
        for series in &self.series {
            match &series.input {
                Input::Number(expr) | Input::Value(expr) | Input::Equals(expr, _) => {
                    expr.add_fields_read(needs)
                }
                Input::Matches(filter) => filter.add_fields_read(needs),
            }
        }
        self.accumulators.iter().for_each(|it| it.argument.add_fields_read(needs));
    }

    /// Empty states of each accumulator, for so many rows.
    pub fn states(&self, rows: usize) -> Vec<Box<dyn States>> {
        let mut all = Vec::from_iter(self.accumulators.iter().map(Accumulator::states));
        all.iter_mut().for_each(|states| states.grow_to(rows));
        all
    }

    /// Appends a device's values to the column of each series and then of each accumulator. `pieces`
    /// are in order, and the device's states begin at `first_row`. Returns false, and appends nothing,
    /// if the device has no rows.
    pub fn finish(
        &self,
        pieces: &[Piece],
        states: &[Box<dyn States>],
        first_row: usize,
        columns: &mut [Vec<Scalar>],
    ) -> bool {
        let (Some(first), Some(last)) = (pieces.first(), pieces.last()) else { return false };
        let known = columns.first().map_or(0, Vec::len);
        for (at, (series, column)) in self.series.iter().zip(&mut *columns).enumerate() {
            series.finish(self, pieces, at, column);
        }
        let holds_into_range = || {
            let mut held = self.series.iter().zip(&*columns).filter(|it| it.0.method.holds());
            held.any(|(_, column)| !column[known].is_same(&Scalar::NULL))
        };
        if self.skips_inactive
            && (first.interval >= self.grid.len() as i32
                || (last.interval < 0 && !holds_into_range()))
        {
            columns.iter_mut().for_each(|column| column.truncate(known));
            return false;
        }
        for (states, column) in states.iter().zip(&mut columns[self.series.len()..]) {
            column.extend(
                (first_row..first_row + self.grid.len())
                    .map(|row| Scalar::from(Some(states.finish(row)))),
            );
        }
        true
    }

    /// A row, given its device's fields and the value in each column.
    pub fn row(
        &self,
        mut device: Document,
        millis: i64,
        value: impl Fn(usize) -> Bson,
    ) -> Document {
        place::put(&mut device, &self.spec.time_field, DateTime::from_millis(millis).into());
        device.extend(self.outputs.iter().map(|(name, column)| (name.clone(), value(*column))));
        device
    }
}
