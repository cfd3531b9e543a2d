//! Pipeline stages, each a function from a stream of rows to a stream of rows.
//!
//! [`parse_pipeline`] turns BSON into [`Stage`]s, and [`apply_all`] chains them as iterators:
//!
//! ```text
//! [{$match: {t: {$gt: 20}}}, {$sort: {t: -1}}]  ->  Sort(Match(input))
//! ```
//!
//! Every [`Row`] has a *rank*, the bytes that give its position in the stream. A stage that reorders
//! rows gives them new ranks, so the streams of several shards merge by comparing ranks alone.
//!
//! Stages reach the query that runs them only through [`StageContext`]. Those that hold a sub-pipeline call
//! [`parse_pipeline`] in turn. To add a stage, implement [`Transform`] and list it in `parse`.

mod auto_bucket;
mod bindings;
mod bounds;
mod bucket;
mod facet;
mod granularity;
mod group;
mod groups;
mod keys;
mod lookup;
mod parse;
mod place;
pub mod resample;
mod reshape;
mod sort;
mod subquery;
mod top_k;
mod unwind;
mod update;
mod window;

use std::sync::Arc;

use bson::{Bson, Document};

pub use bounds::check_built_bytes;
pub use group::Group;
pub use groups::{GroupTable, PartialGroup, is_plain};
pub use place::root;
pub use reshape::{OutputField, Reshape};
pub use sort::{Sort, Sorter};
pub use top_k::TopKThreshold;
pub use update::Update;
pub use window::WindowFields;

pub use crate::value::SortKey;

use crate::error::{Error, Result, bad};
use crate::expression::{Expr, Scope, Variables};
use crate::filter::Filter;
use crate::memory::{Budget, Reservation};
use crate::value::{FieldSet, document_footprint};
use facet::Facet;
pub use lookup::Lookup;
use resample::Resample;
pub use unwind::Unwind;

#[derive(Clone, Debug)]
pub struct Row {
    /// The row's place in its stream. No rank is another's prefix.
    pub rank: Vec<u8>,
    pub document: Document,
}

impl Row {
    pub fn footprint(&self) -> usize {
        size_of::<Self>() + self.rank.len() + document_footprint(&self.document)
    }
}

/// Parses the operand of one kind of stage.
type Parser = fn(&Bson, &Variables) -> Result<Stage>;

/// A stream, which its reader abandons at the first error.
pub type Rows<'a> = Box<dyn Iterator<Item = Result<Row>> + 'a>;

#[derive(Clone, Debug)]
pub enum Stage {
    Match(Filter),
    /// Also `$count` and `$bucket`.
    Group(Group),
    Sort(Sort),
    Skip(usize),
    Limit(usize),
    Sample(usize),
    Reshape(Reshape),
    Unwind(Unwind),
    Lookup(Box<Lookup>),
    Facet(Facet),
    Window(Arc<WindowFields>),
    /// Only a scan can run it.
    Resample(Box<Resample>),
    /// A stage that is shorthand for several, as `$sortByCount` is.
    Sequence(Vec<Stage>),
    Transform(Arc<dyn Transform>),
}

/// A stage that the planner need not see inside.
pub trait Transform: std::fmt::Debug + Send + Sync {
    /// Output ranks are distinct, and ascend if the input's do or the stage sorts.
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Result<Rows<'a>>;

    /// Adds the fields that the stage reads. Returns whether later stages see its input's fields.
    fn add_fields_read(&self, needs: &mut FieldSet) -> bool;
}

/// What stages need from the query that runs them.
pub trait StageContext: Sync {
    fn budget(&self) -> &Budget;

    /// Fails once the query is cancelled. A stage that works long between rows asks now and then.
    fn check(&self) -> Result<()>;

    /// Runs `own` on this thread and each of `others` on a new one, and waits for them all. Returns
    /// the first error. A task whose thread cannot start is dropped.
    fn fork_join(&self, others: Vec<Task<'_>>, own: &mut dyn FnMut() -> Result<()>) -> Result<()>;

    /// Runs a pipeline on another collection of the query's database.
    fn subquery(
        &self,
        collection: &str,
        pipeline: &[Bson],
        variables: &Variables,
    ) -> Result<Documents>;
}

pub type Task<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;
pub type Documents = Box<dyn Iterator<Item = Result<Document>>>;

impl Stage {
    /// A stage that must see all its input reads it before this returns.
    pub fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Result<Rows<'a>> {
        let budget = host.budget();
        Ok(match self {
            Self::Match(filter) => Box::new(input.filter_map(|row| {
                let keep = |row: Row| {
                    let matches =
                        filter.matches_in(&Scope::cancellable(&row.document, &|| host.check())?)?;
                    Ok(matches.then_some(row))
                };
                row.and_then(keep).transpose()
            })),
            Self::Group(group) => {
                GroupTable::of(group, input, budget, &|| host.check())?.into_rows()
            }
            Self::Sort(sort) => sort.apply(input, budget)?,
            Self::Skip(count) => {
                let kept = input.enumerate().filter(|(at, row)| *at >= *count || row.is_err());
                Box::new(kept.map(|(_, row)| row))
            }
            Self::Limit(count) => Box::new(input.take(*count)),
            Self::Sample(size) => sort::sample(*size, input, host)?,
            Self::Reshape(reshape) => Box::new(input.map(|row| {
                let row = row?;
                Ok(Row { document: reshape.apply(row.document, &|| host.check())?, ..row })
            })),
            Self::Unwind(unwind) => unwind.apply(input, host),
            Self::Lookup(lookup) => lookup.apply(input, host),
            Self::Facet(facet) => facet.apply(input, host)?,
            Self::Window(window) => window.apply(input, host)?,
            Self::Resample(_) => return Err(misplaced_resample()),
            Self::Sequence(stages) => apply_all(stages, input, host)?,
            Self::Transform(transform) => transform.apply(input, host)?,
        })
    }

    /// Adds the fields that the stage reads. Returns whether later stages see its input's fields.
    pub fn add_fields_read(&self, needs: &mut FieldSet) -> bool {
        match self {
            Self::Match(filter) => filter.add_fields_read(needs),
            Self::Group(group) => group.add_fields_read(needs),
            Self::Sort(sort) => sort.add_fields_read(needs),
            Self::Skip(_) | Self::Limit(_) | Self::Sample(_) => {}
            Self::Reshape(reshape) => return reshape.add_fields_read(needs),
            Self::Unwind(unwind) => unwind.add_fields_read(needs),
            Self::Lookup(lookup) => lookup.add_fields_read(needs),
            Self::Facet(facet) => facet.add_fields_read(needs),
            Self::Window(window) => window.add_fields_read(needs),
            Self::Resample(resample) => resample.add_fields_read(needs),
            Self::Sequence(stages) => {
                return stages.iter().all(|stage| stage.add_fields_read(needs));
            }
            Self::Transform(transform) => return transform.add_fields_read(needs),
        }
        !matches!(self, Self::Group(_) | Self::Facet(_) | Self::Resample(_))
    }

    /// Whether each output row comes from one input row, and has its top-level field as it was.
    pub fn keeps(&self, name: &str) -> bool {
        match self {
            Self::Match(_) | Self::Sort(_) | Self::Skip(_) | Self::Limit(_) | Self::Sample(_) => {
                true
            }
            Self::Reshape(reshape) => reshape.keeps(name),
            Self::Unwind(unwind) => unwind.keeps(name),
            Self::Lookup(lookup) => lookup.keeps(name),
            Self::Window(window) => window.keeps(name),
            // Its rows are new, but each still has one device and a time.
            Self::Resample(resample) => resample.keeps(name),
            Self::Group(_) | Self::Facet(_) | Self::Sequence(_) | Self::Transform(_) => false,
        }
    }

    /// Whether it gives one row for each that it takes, of the same rank.
    pub fn is_one_to_one(&self) -> bool {
        matches!(self, Self::Reshape(_) | Self::Lookup(_))
    }
}

pub fn misplaced_resample() -> Error {
    bad(
        "$resample reads a readings collection, and may follow only $match, $sort, and stages such as $set that keep the device and the time; move the others after it",
    )
}

pub fn parse_pipeline(pipeline: &[Bson], variables: &Variables) -> Result<Vec<Stage>> {
    bounds::check_pipeline(pipeline)?;
    let parse = |(at, stage)| Stage::parse(stage, variables).map_err(|why| why.in_stage(at));
    pipeline.iter().enumerate().map(parse).collect()
}

pub fn apply_all<'a>(
    stages: impl IntoIterator<Item = &'a Stage>,
    input: Rows<'a>,
    host: &'a dyn StageContext,
) -> Result<Rows<'a>> {
    stages.into_iter().try_fold(input, |rows, stage| stage.apply(rows, host))
}

/// The next rows, until there are `most` or they take `bytes`.
fn take_batch(
    input: &mut impl Iterator<Item = Result<Row>>,
    most: usize,
    bytes: usize,
) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    let mut taken = 0;
    while rows.len() < most && taken < bytes {
        let Some(row) = input.next().transpose()? else { break };
        taken += row.footprint();
        rows.push(row);
    }
    Ok(rows)
}

/// Reads all rows into memory that the reservation covers.
fn collect(input: Rows<'_>, reservation: &mut Reservation) -> Result<Vec<Row>> {
    let mut bytes = 0;
    let mut reserve = |row: Row| {
        bytes += row.footprint();
        reservation.grow_to(bytes).map(|()| row)
    };
    input.map(|row| row.and_then(&mut reserve)).collect()
}

/// Makes rows of documents, ranked in the order that they come.
fn ranked<'a>(documents: impl Iterator<Item = Result<Document>> + 'a) -> Rows<'a> {
    let row = |(at, document): (u64, Result<_>)| {
        Ok(Row { rank: at.to_be_bytes().into(), document: document? })
    };
    Box::new((0..).zip(documents).map(row))
}

/// Evaluates an expression on a row, with missing as null.
fn evaluate(expr: &Expr, row: &Row, host: &dyn StageContext) -> Result<Bson> {
    Ok(expr.evaluate(&Scope::cancellable(&row.document, &|| host.check())?)?.unwrap_or(Bson::Null))
}
