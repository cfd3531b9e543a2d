//! The language of `$match`. [`Filter::matches`] defines what every filter means.
//!
//! A filter is a tree of `And`, `Or` and `Not` over tests of single fields:
//!
//! ```text
//! {t: {$gt: 20, $ne: 25}}  ->  And[Field(t, > 20), Not(Field(t, = 25))]
//! ```

mod parse;
mod predicate;

use bson::{Bson, Document};

pub use predicate::{Comparison, Predicate};

use crate::error::Result;
use crate::expression::{Expr, Scope};
use crate::value::{FieldPath, FieldSet, is_true};

#[derive(Clone, Debug)]
pub enum Filter {
    And(Vec<Filter>),
    Or(Vec<Filter>),
    Not(Box<Filter>),
    /// Holds if any value that the path reaches passes. So `$ne` is the `Not` of `$eq`.
    Field(FieldPath, Predicate),
    Expr(Expr),
}

impl Filter {
    pub fn matches(&self, document: &Document) -> Result<bool> {
        self.matches_in(&Scope::of(document))
    }

    pub fn matches_in(&self, scope: &Scope<'_>) -> Result<bool> {
        Ok(match self {
            Self::And(filters) | Self::Or(filters) => {
                let decisive = matches!(self, Self::Or(_));
                for filter in filters {
                    if filter.matches_in(scope)? == decisive {
                        return Ok(decisive);
                    }
                }
                !decisive
            }
            Self::Not(filter) => !filter.matches_in(scope)?,
            Self::Field(path, predicate) => predicate.accepts_at(path, scope.root()),
            Self::Expr(expr) => is_true(expr.evaluate(scope)?.as_ref()),
        })
    }

    /// Applies the predicates to an array's element itself, as `$elemMatch: {$gt: 1}` does.
    fn matches_element(&self, element: &Bson) -> bool {
        match self {
            Self::And(filters) => filters.iter().all(|filter| filter.matches_element(element)),
            Self::Or(filters) => filters.iter().any(|filter| filter.matches_element(element)),
            Self::Not(filter) => !filter.matches_element(element),
            Self::Field(_, predicate) => predicate.accepts_whole(element),
            Self::Expr(_) => false,
        }
    }

    /// The filters that must all hold, with no `And` among them.
    pub fn into_conjuncts(self) -> Vec<Self> {
        match self {
            Self::And(filters) => filters.into_iter().flat_map(Self::into_conjuncts).collect(),
            other => vec![other],
        }
    }

    pub fn accepts_everything(&self) -> bool {
        matches!(self, Self::And(filters) if filters.is_empty())
    }

    pub fn add_fields_read(&self, needs: &mut FieldSet) {
        match self {
            Self::And(filters) | Self::Or(filters) => {
                filters.iter().for_each(|filter| filter.add_fields_read(needs));
            }
            Self::Not(filter) => filter.add_fields_read(needs),
            Self::Field(path, _) => needs.add(path),
            Self::Expr(expr) => expr.add_fields_read(needs),
        }
    }

    fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }
}
