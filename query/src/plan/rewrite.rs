//! Rewrites that keep a pipeline's answer and lessen its work.

use bson::Bson;

use super::{CollectionInfo, MAX_LOOKBACK, Step, pushdown, substitute, viewed};
use crate::error::{Result, bad};
use crate::filter::Filter;
use crate::stage::{SortKey, Stage, misplaced_resample, root};

/// Moves filters and limits earlier, folds into a `$group` the stages that only prepare for it, and
/// gives each sort its limit.
pub(super) fn simplify(steps: impl Iterator<Item = Step>) -> Vec<Step> {
    let mut out: Vec<Step> = Vec::new();
    steps.for_each(|step| push(&mut out, step));
    for at in 0..out.len() {
        let limit = rows_used(&out[at + 1..]);
        if let Stage::Sort(sort) = &mut out[at].stage {
            sort.limit = limit;
        }
    }
    out
}

fn push(out: &mut Vec<Step>, Step { mut stage, mut source }: Step) {
    match stage {
        Stage::Sequence(stages) => {
            for stage in stages {
                push(out, Step { stage, source: std::mem::take(&mut source) });
            }
        }
        Stage::Match(filter) => pushdown::push(out, filter, source),
        Stage::Limit(_) => {
            out.push(Step { stage, source });
            hoist_limit(out);
        }
        Stage::Group(mut group) => {
            let mut has_sorted = false;
            for _ in 0..MAX_LOOKBACK {
                let Some(last) = out.last() else { break };
                let is_used = match &last.stage {
                    Stage::Sort(sort) if !has_sorted => {
                        has_sorted = true;
                        group.order = group.needs_rank().then(|| sort.clone());
                        group.order.is_some()
                    }
                    Stage::Reshape(reshape) => {
                        let Some(direct) = substitute::group(&group, reshape) else { break };
                        group = direct;
                        true
                    }
                    _ => break,
                };
                source
                    .splice(..0, out.pop().filter(|_| is_used).into_iter().flat_map(|s| s.source));
            }
            out.push(Step { stage: Stage::Group(group), source });
        }
        Stage::Facet(ref mut facet) => {
            for (_, stages) in &mut facet.pipelines {
                let steps = stages.drain(..).map(|stage| Step { stage, source: Vec::new() });
                *stages = simplify(steps).into_iter().map(|step| step.stage).collect();
            }
            out.push(Step { stage, source });
        }
        _ => out.push(Step { stage, source }),
    }
}

/// Moves the last `$skip` and `$limit` stages ahead of those that keep the count of rows, and then
/// with the `$sort` that they follow, so that only the rows that are kept get reshaped.
fn hoist_limit(steps: &mut [Step]) {
    let counts = |step: &Step| matches!(step.stage, Stage::Skip(_) | Stage::Limit(_));
    let passed = steps.iter().rev().take_while(|s| counts(s) || s.stage.is_one_to_one()).count();
    let start = steps.len() - passed;
    steps[start..].sort_by_key(|step| !counts(step));

    let end = start + steps[start..].iter().take_while(|step| counts(step)).count();
    let Some((last, earlier)) = steps[..start].split_last() else { return };
    let Some(sort) = last.as_sort() else { return };
    let keeps_keys = |step: &&Step| {
        let mut names = sort.keys.iter().map(|key| root(key.path.as_str()));
        step.stage.is_one_to_one() && names.all(|name| step.stage.keeps(name))
    };
    let passed = earlier.iter().rev().take_while(keeps_keys).count();
    steps[start - 1 - passed..end].rotate_left(passed);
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

/// Tells a `$resample` its collection's fields, and refuses one that does not get the stored readings.
pub(super) fn bind_resample(steps: &mut Vec<Step>, collection: &CollectionInfo) -> Result<()> {
    let Some(mut at) = steps.iter().rposition(|step| step.as_resample().is_some()) else {
        return Ok(());
    };
    let Some(spec) = collection.spec.as_ref().filter(|_| viewed(&collection.name).is_none()) else {
        // A missing collection is empty.
        steps.remove(at);
        return if collection.id.is_none() { Ok(()) } else { Err(misplaced_resample()) };
    };
    // Each device's readings come in order of time, whatever a sort says.
    let is_ordered =
        steps[at].as_resample().is_some_and(|it| it.accumulators.iter().any(|it| it.needs_rank()));
    let is_natural = |key: &SortKey| {
        spec.device_fields.iter().any(|it| it == key.path.as_str())
            || (key.path.as_str() == spec.time_field && !key.descending)
    };
    if is_ordered
        && !steps[..at]
            .iter()
            .filter_map(Step::as_sort)
            .all(|sort| sort.keys.iter().all(is_natural))
    {
        return Err(bad(
            "$resample takes each device's readings in order of time, so a $sort before it has no effect; use $top or $bottom, with a sortBy",
        ));
    }
    at -= steps.extract_if(..at, |step| step.as_sort().is_some()).count();
    let keeps_readings = |step: &Step| {
        matches!(step.stage, Stage::Match(_) | Stage::Reshape(_))
            && spec.identity().all(|it| step.stage.keeps(root(it)))
    };
    match steps.split_at_mut(at) {
        (before, [Step { stage: Stage::Resample(resample), .. }, ..])
            if before.iter().all(keeps_readings) =>
        {
            resample.bind(spec)
        }
        _ => Err(misplaced_resample()),
    }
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
