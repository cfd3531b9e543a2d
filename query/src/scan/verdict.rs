//! Filters on summaries.

use super::entry::{Entry, Part};
use crate::filter::{Filter, Predicate};
use crate::value::is_true;

/// Whether the entry's readings match, if its summary shows that they all do or that none does.
#[inline]
pub(super) fn of(filter: &Filter, entry: &Entry<'_>) -> Option<bool> {
    match filter {
        Filter::And(filters) | Filter::Or(filters) => {
            let decisive = matches!(filter, Filter::Or(_));
            let mut verdict = Some(!decisive);
            for filter in filters {
                match of(filter, entry) {
                    Some(answer) if answer == decisive => return Some(decisive),
                    Some(_) => {}
                    None => verdict = None,
                }
            }
            verdict
        }
        Filter::Not(filter) => of(filter, entry).map(|answer| !answer),
        Filter::Expr(expr) => entry.constant(expr).map(|value| is_true(value.as_ref())),
        Filter::Field(path, predicate) => {
            let mut verdict = None;
            let mut agree = |answer| (*verdict.get_or_insert(answer) == answer).then_some(());
            if entry.parts(path, |part| agree(of_part(predicate, &part)?))? > 0 {
                agree(predicate.accepts(None))?;
            }
            verdict
        }
    }
}

fn of_part(predicate: &Predicate, part: &Part<'_>) -> Option<bool> {
    if matches!(predicate, Predicate::Exists) {
        return Some(true);
    }
    match part.constant() {
        Some(value) => Some(predicate.accepts(Some(&value))),
        None => {
            predicate.accepts_range(&part.value(part.summary.min)?, &part.value(part.summary.max)?)
        }
    }
}
