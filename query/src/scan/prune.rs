//! Evaluates a filter on summaries, to skip readings or accept them all without decoding them.

use sonde_model::Kind;

use super::summaries::Candidate;
use super::summary_view::{BlockSummaries, Part, SummaryView};
use crate::filter::{Comparison, Filter, Predicate};
use crate::value::is_true;

/// Drops the candidates of which no reading matches, and marks those of which all do.
pub(super) fn retain_matches(
    filter: &Filter,
    entries: &BlockSummaries<'_>,
    candidates: &mut Vec<Candidate>,
) {
    if candidates.iter().all(|(_, slice)| slice.passes_filter) {
        return;
    }
    by_thresholds(filter, entries, candidates);
    candidates.retain_mut(|(at, slice)| {
        let matches =
            if slice.passes_filter { Some(true) } else { evaluate(filter, &entries.get(*at)) };
        slice.passes_filter = matches == Some(true);
        matches != Some(false)
    });
}

/// Drops, a column at a time, the entries that a numeric threshold rules out. It is a faster way to
/// part of what [`evaluate`] would find.
fn by_thresholds(filter: &Filter, entries: &BlockSummaries<'_>, left: &mut Vec<Candidate>) {
    match filter {
        Filter::And(filters) => {
            filters.iter().for_each(|filter| by_thresholds(filter, entries, left))
        }
        Filter::Field(path, predicate) => {
            let Some((column, (comparison, bound))) =
                entries.uniform(path).zip(predicate.threshold())
            else {
                return;
            };
            let number = match column.field.kind {
                Kind::Double => |cell| f64::from_bits(cell as u64),
                Kind::Int32 => |cell| cell as f64,
                _ => return,
            };
            // A NaN hides the least value, and fails every one of these.
            left.retain(|&(at, _)| !match comparison {
                Comparison::Gt => number(column.max[at]) <= bound,
                Comparison::Gte => number(column.max[at]) < bound,
                Comparison::Lt => number(column.min[at]) >= bound,
                Comparison::Lte => number(column.min[at]) > bound,
                Comparison::Eq => number(column.max[at]) < bound || number(column.min[at]) > bound,
            });
        }
        _ => {}
    }
}

/// Whether the entry's readings match, if its summary shows that they all do or that none does.
#[inline]
pub(super) fn evaluate(filter: &Filter, entry: &SummaryView<'_>) -> Option<bool> {
    match filter {
        Filter::And(filters) | Filter::Or(filters) => {
            let decisive = matches!(filter, Filter::Or(_));
            let mut outcome = Some(!decisive);
            for filter in filters {
                match evaluate(filter, entry) {
                    Some(answer) if answer == decisive => return Some(decisive),
                    Some(_) => {}
                    None => outcome = None,
                }
            }
            outcome
        }
        Filter::Not(filter) => evaluate(filter, entry).map(|answer| !answer),
        Filter::Expr(expr) => entry.constant(expr).map(|value| is_true(value.as_ref())),
        Filter::Field(path, predicate) => {
            let mut outcome = None;
            let mut agree = |answer| (*outcome.get_or_insert(answer) == answer).then_some(());
            if entry.parts(path, |part| agree(evaluate_part(predicate, &part)?))? > 0 {
                agree(predicate.accepts(None))?;
            }
            outcome
        }
    }
}

fn evaluate_part(predicate: &Predicate, part: &Part<'_>) -> Option<bool> {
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
