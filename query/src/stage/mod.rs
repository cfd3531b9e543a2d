//! Pipeline stages, each a function from a stream of rows to a stream of rows.

mod group;
mod groups;
mod parse;
mod sort;
mod sorter;

use bson::Document;
use serde::{Deserialize, Serialize};

pub use group::Group;
pub use groups::{Groups, PartialGroup};
pub use parse::parse_pipeline;
pub use sort::{Sort, SortKey};
pub use sorter::Sorter;

use crate::error::Result;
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
}

impl Stage {
    /// A stage that must see all its input reads it before this returns.
    pub fn apply<'a>(&'a self, input: Rows<'a>, budget: &Budget) -> Result<Rows<'a>> {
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
        })
    }

    /// Adds the fields that the stage reads. Returns whether later stages see its input's fields.
    pub fn add_needs(&self, needs: &mut Needs) -> bool {
        match self {
            Self::Match(filter) => filter.add_needs(needs),
            Self::Group(group) => group.add_needs(needs),
            Self::Sort(sort) => sort.add_needs(needs),
            Self::Skip(_) | Self::Limit(_) => {}
        }
        !matches!(self, Self::Group(_))
    }
}

pub fn apply_all<'a>(
    stages: impl IntoIterator<Item = &'a Stage>,
    input: Rows<'a>,
    budget: &Budget,
) -> Result<Rows<'a>> {
    stages.into_iter().try_fold(input, |rows, stage| stage.apply(rows, budget))
}
