//! Moves each condition of a `$match` ahead of the stages that cannot change its outcome.

use std::collections::BTreeMap;

use bson::{Bson, Document, bson, doc};
use sonde_model::Projection;

use super::{MAX_LOOKBACK, Step};
use crate::filter::Filter;
use crate::stage::{Stage, root};
use crate::value::FieldSet;

/// Adds a `$match` to the steps so far.
pub(super) fn push(steps: &mut Vec<Step>, filter: Filter, source: Vec<Bson>) {
    let written = source.first().and_then(|stage| stage.as_document()?.get_document("$match").ok());
    let mut conditions = Vec::new();
    split(filter, written.cloned().unwrap_or_default(), &mut conditions);

    let mut places = BTreeMap::<usize, (Vec<Filter>, Vec<Document>)>::new();
    let mut latest = 0;
    for (filter, written) in conditions {
        let mut at = earliest(steps, &filter);
        // The conditions before it may be there to keep from it the rows that it fails on.
        if may_fail(&filter) {
            at = at.max(latest);
        }
        latest = latest.max(at);
        let place = places.entry(at).or_default();
        place.0.push(filter);
        place.1.push(written);
    }
    let is_whole = places.len() == 1;
    for (at, (filters, written)) in places.into_iter().rev() {
        let source = match &written[..] {
            _ if is_whole => source.clone(),
            [only] => vec![bson!({ "$match": only })],
            _ => vec![bson!({ "$match": { "$and": written } })],
        };
        match steps[..at].last_mut() {
            Some(Step { stage: Stage::Match(Filter::And(earlier)), source: sources }) => {
                earlier.extend(filters);
                sources.extend(source);
            }
            _ => steps.insert(at, Step { stage: Stage::Match(Filter::And(filters)), source }),
        }
    }
}

/// The filters that must all hold, each with its text for `explain`.
fn split(filter: Filter, written: Document, conditions: &mut Vec<(Filter, Document)>) {
    let Filter::And(filters) = filter else { return conditions.push((filter, written)) };
    let parts: Vec<Document> = match written.get_array("$and") {
        Ok(branches) if written.len() == 1 && branches.len() == filters.len() => {
            branches.iter().filter_map(Bson::as_document).cloned().collect()
        }
        _ => written.iter().map(|(name, operand)| doc! { name: operand }).collect(),
    };
    if filters.is_empty() || (parts.len() != filters.len() && !written.is_empty()) {
        return conditions.push((Filter::And(filters), written));
    }
    let parts = parts.into_iter().chain(std::iter::repeat_with(Document::new));
    filters.into_iter().zip(parts).for_each(|(filter, part)| split(filter, part, conditions));
}

/// The first place among the steps where the filter may stand, after the filters already there.
fn earliest(steps: &[Step], filter: &Filter) -> usize {
    let may_fail = may_fail(filter);
    let mut fields = FieldSet::default();
    filter.add_fields_read(&mut fields);
    let passes = |step: &&Step| {
        let keeps_fields = reads_only_kept(&fields, |name| step.stage.keeps(name));
        match step.stage {
            Stage::Sort(_) => true,
            Stage::Match(_) => !may_fail,
            Stage::Reshape(_) | Stage::Lookup(_) => keeps_fields && !fields.paths().is_empty(),
            Stage::Unwind(_) => keeps_fields && !fields.paths().is_empty() && !may_fail,
            _ => false,
        }
    };
    let at = steps.len() - steps.iter().rev().take(MAX_LOOKBACK).take_while(passes).count();
    at + steps[at..].iter().take_while(|step| matches!(step.stage, Stage::Match(_))).count()
}

/// Whether all that is read lies in top-level fields that `keeps` accepts.
pub(super) fn reads_only_kept(fields: &FieldSet, keeps: impl Fn(&str) -> bool) -> bool {
    let mut names = fields.paths().iter().map(|path| root(path.as_str()));
    !matches!(fields.projection(), Projection::All) && names.all(keeps)
}

fn may_fail(filter: &Filter) -> bool {
    match filter {
        Filter::And(filters) | Filter::Or(filters) => filters.iter().any(may_fail),
        Filter::Not(filter) => may_fail(filter),
        Filter::Field(..) => false,
        Filter::Expr(expr) => expr.computes(),
    }
}
