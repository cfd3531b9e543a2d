//! Rewrites that keep a pipeline's answer and lessen its work.

use bson::Bson;

use super::Step;
use crate::filter::Filter;
use crate::stage::Stage;

/// Filters before sorting, folds a sort into the group after it, and tells sorts their limits.
pub(super) fn simplify(steps: impl Iterator<Item = Step>) -> Vec<Step> {
    let mut out: Vec<Step> = Vec::new();
    for mut step in steps {
        let mut at = out.len();
        match &mut step.stage {
            Stage::Match(_) => at -= out.iter().rev().map_while(Step::as_sort).count(),
            Stage::Group(group) => {
                if let Some(sort) = out.pop_if(|last| last.as_sort().is_some()) {
                    at -= 1;
                    if group.needs_rank() {
                        group.order = sort.as_sort().cloned();
                        step.source.splice(..0, sort.source);
                    }
                }
            }
            _ => {}
        }
        out.insert(at, step);
    }
    for at in 0..out.len() {
        let limit = rows_used(&out[at + 1..]);
        if let Stage::Sort(sort) = &mut out[at].stage {
            sort.limit = limit;
        }
    }
    out
}

/// How many rows the steps can take from their input, if they start by limiting that.
pub(super) fn rows_used(steps: &[Step]) -> Option<usize> {
    let mut skipped = 0usize;
    for step in steps {
        match step.stage {
            Stage::Skip(count) => skipped = skipped.checked_add(count)?,
            Stage::Limit(count) => return skipped.checked_add(count),
            _ => break,
        }
    }
    None
}

/// Removes the leading `$match` stages. Returns them as one flat `And`, and as they were written.
pub(super) fn take_filter(steps: &mut Vec<Step>) -> (Filter, Vec<Bson>) {
    let leading = steps.iter().take_while(|step| matches!(step.stage, Stage::Match(_))).count();
    let (mut conjuncts, mut source) = (Vec::new(), Vec::new());
    for step in steps.drain(..leading) {
        if let Stage::Match(filter) = step.stage {
            conjuncts.extend(filter.into_conjuncts());
        }
        source.extend(step.source);
    }
    (Filter::And(conjuncts), source)
}
