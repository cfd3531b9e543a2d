//! Pipeline stages, each a function from a stream of rows to a stream of rows.

mod group;
mod groups;
mod parse;
mod sort;
mod sorter;
mod window;

use std::sync::Arc;

use bson::{Bson, Document};
use serde::{Deserialize, Serialize};

pub use group::Group;
pub use groups::{Groups, PartialGroup};
pub use parse::parse_pipeline;
pub use sort::{Sort, SortKey};
pub use sorter::Sorter;

use crate::error::Result;
use crate::expression::Variables;
use crate::filter::Filter;
use crate::memory::Budget;
use crate::value::{Needs, document_footprint};

#[derive(Clone, Debug, Serialize, Deserialize)]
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

/// A stream, which its reader abandons at the first error.
pub type Rows<'a> = Box<dyn Iterator<Item = Result<Row>> + 'a>;

#[derive(Clone, Debug)]
pub enum Stage {
    Match(Filter),
    /// Also `$count`.
    Group(Group),
    Sort(Sort),
    Skip(usize),
    Limit(usize),
    Transform(Arc<dyn Transform>),
}

/// A stage that the planner need not see inside.
pub trait Transform: std::fmt::Debug + Send + Sync {
    /// Output ranks are distinct, and ascend if the input's do or the stage sorts.
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn Host) -> Result<Rows<'a>>;

    /// Adds the fields that the stage reads. Returns whether later stages see its input's fields.
    fn add_needs(&self, needs: &mut Needs) -> bool;
}

/// What stages need from the query that runs them.
pub trait Host: Sync {
    fn budget(&self) -> &Budget;

    /// Fails once the query is cancelled. A stage that works long between rows asks now and then.
    fn check(&self) -> Result<()>;

    /// Runs a pipeline on another collection of the query's database.
    fn subquery(
        &self,
        collection: &str,
        pipeline: &[Bson],
        variables: &Variables,
    ) -> Result<Documents>;
}

pub type Documents = Box<dyn Iterator<Item = Result<Document>>>;

impl Stage {
    /// A stage that must see all its input reads it before this returns.
    pub fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn Host) -> Result<Rows<'a>> {
        let budget = host.budget();
        Ok(match self {
            Self::Match(filter) => Box::new(input.filter_map(|row| {
                let keep = |row: Row| Ok(filter.matches(&row.document)?.then_some(row));
                row.and_then(keep).transpose()
            })),
            Self::Group(group) => Groups::of(group, input, budget)?.into_rows(),
            Self::Sort(sort) => sort.apply(input, budget)?,
            Self::Skip(count) => {
                let kept = input.enumerate().filter(|(at, row)| *at >= *count || row.is_err());
                Box::new(kept.map(|(_, row)| row))
            }
            Self::Limit(count) => Box::new(input.take(*count)),
            Self::Transform(transform) => transform.apply(input, host)?,
        })
    }

    /// Adds the fields that the stage reads. Returns whether later stages see its input's fields.
    pub fn add_needs(&self, needs: &mut Needs) -> bool {
        match self {
            Self::Match(filter) => filter.add_needs(needs),
            Self::Group(group) => group.add_needs(needs),
            Self::Sort(sort) => sort.add_needs(needs),
            Self::Skip(_) | Self::Limit(_) => {}
            Self::Transform(transform) => return transform.add_needs(needs),
        }
        !matches!(self, Self::Group(_))
    }
}

pub fn apply_all<'a>(
    stages: impl IntoIterator<Item = &'a Stage>,
    input: Rows<'a>,
    host: &'a dyn Host,
) -> Result<Rows<'a>> {
    stages.into_iter().try_fold(input, |rows, stage| stage.apply(rows, host))
}
