//! Runs a shard part on one shard.

use bson::{Document, doc};
use serde::{Deserialize, Serialize};
use sonde_cluster::ShardSnapshot;
use sonde_model::{CollectionId, KeyRange, key, value};

use super::Context;
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::plan::{Input, Merge, Plan, Step};
use crate::scan::Scan;
use crate::stage::{Groups, PartialGroup, Row, Rows, Stage, apply_all};

/// What a shard sends to the merger.
#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    Row(Row),
    Group(PartialGroup),
}

pub type Outputs<'a> = Box<dyn Iterator<Item = Result<Output>> + 'a>;

impl Output {
    /// Its size as BSON, with any rank.
    pub fn encoded_len(&self) -> usize {
        let len = |document: &Document| document.to_vec().map_or(0, |bytes| bytes.len());
        match self {
            Self::Row(row) => row.rank.len() + len(&row.document),
            Self::Group(group) => len(&doc! { "_id": &group.id, "states": &group.states }),
        }
    }

    pub fn footprint(&self) -> usize {
        match self {
            Self::Row(row) => row.footprint(),
            Self::Group(group) => {
                group.states.iter().chain([&group.id]).map(crate::value::footprint).sum()
            }
        }
    }
}

/// Hands the shard's outputs to `consume`. They borrow from the snapshot, so they cannot be returned.
pub fn run<T>(
    plan: &Plan,
    collection: CollectionId,
    snapshot: &ShardSnapshot<'_>,
    context: &Context,
    consume: impl FnOnce(Outputs<'_>) -> Result<T>,
) -> Result<T> {
    let (part, budget) = (&plan.shard_part, &context.budget);
    let scan;
    let mut steps = &part.steps[..];
    let mut rows = match &part.input {
        Input::Documents(ids) => documents(snapshot, ids, &part.filter, context),
        Input::Readings(readings) => {
            scan = Scan::new(snapshot, collection, readings, &part.filter, context);
            match steps.split_first().map(|(first, rest)| (&first.stage, rest)) {
                Some((Stage::Group(group), rest)) => {
                    let groups = scan.group(group, plan.targets.len())?;
                    if rest.is_empty() && plan.merge == Merge::Groups {
                        return consume(partials(groups, context));
                    }
                    steps = rest;
                    groups.into_rows_for(rest.first().and_then(Step::as_sort))?
                }
                Some((Stage::Sort(sort), rest)) if sort.limit.is_some() => {
                    steps = rest;
                    scan.top(sort)?
                }
                _ => scan.rows()?,
            }
        }
    };
    let unfinished = plan.unfinished_group();
    let finished = &steps[..steps.len() - usize::from(unfinished.is_some())];
    rows = apply_all(finished.iter().map(|step| &step.stage), rows, context)?;
    consume(match unfinished {
        Some(group) => partials(Groups::of(group, rows, budget)?, context),
        None => sent(rows.map(|row| row.map(Output::Row)), context),
    })
}

fn partials<'a>(groups: Groups<'a>, context: &'a Context) -> Outputs<'a> {
    sent(groups.into_partials().map(|partial| partial.map(Output::Group)), context)
}

fn sent<'a>(
    outputs: impl Iterator<Item = Result<Output>> + 'a,
    context: &'a Context,
) -> Outputs<'a> {
    Box::new(outputs.map(|output| context.check().and(output).inspect(|o| context.count_sent(o))))
}

/// A plain collection's matching documents, ranked by `_id`.
fn documents<'a>(
    snapshot: &'a ShardSnapshot<'a>,
    ids: &'a [KeyRange],
    filter: &'a Filter,
    context: &'a Context,
) -> Rows<'a> {
    let row = move |stored: Result<Vec<u8>, sonde_engine::Error>| {
        context.check()?;
        context.documents_read.add(1);
        let document = value::parse_document(&stored?)
            .map_err(|why| Error::internal(format!("a stored document is damaged: {why}")))?;
        let rank = |document: &Document| document.get("_id").map(key::of).unwrap_or_default();
        Ok(filter.matches(&document)?.then(|| Row { rank: rank(&document), document }))
    };
    let stored = ids.iter().flat_map(move |range| snapshot.documents(range));
    Box::new(stored.filter_map(move |stored| row(stored).transpose()))
}
