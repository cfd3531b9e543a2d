//! Runs a shard part on the shards of one lane.

use bson::{Document, doc};
use sonde_cluster::{ShardReader, ShardSnapshot};
use sonde_model::ShardId;

use super::{Context, documents, merger};
use crate::error::{Error, Result};
use crate::expression::Scope;
use crate::filter::Filter;
use crate::plan::{Input, Merge, Plan, Step};
use crate::scan::Scan;
use crate::stage::{Groups, PartialGroup, Row, Stage, apply_all};

static NO_FILTER: Filter = Filter::And(Vec::new());

/// What a shard sends to the merger.
#[derive(Debug)]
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

/// Fails if any shard refuses.
pub fn snapshots(lane: &[(ShardId, ShardReader)]) -> Result<Vec<(ShardId, ShardSnapshot<'_>)>> {
    lane.iter().map(|(id, reader)| Ok((*id, reader.snapshot().map_err(Error::of_read)?))).collect()
}

/// Hands the shards' joined outputs to `consume`. They borrow snapshots, so they cannot be returned.
pub fn run<T>(
    plan: &Plan,
    snapshots: &[(ShardId, ShardSnapshot<'_>)],
    context: &Context,
    consume: impl FnOnce(Outputs<'_>) -> Result<T>,
) -> Result<T> {
    let part = &plan.shard_part;
    let scans = snapshots.iter().map(|(_, snapshot)| {
        let (readings, filter) = match &part.input {
            Input::Readings(readings) => (readings, &part.filter),
            // The filter is of the summaries' documents, and not of the readings.
            Input::Digest(readings, _) => (readings, &NO_FILTER),
            Input::Documents(_) => return None,
        };
        Some(Scan::new(snapshot, plan.collection?, readings, filter, context))
    });
    let scans: Vec<_> = scans.collect();
    let shards = snapshots.iter().zip(&scans);
    let outputs = shards.map(|((shard, snapshot), scan)| {
        let named = move |error: Error| error.at(*shard);
        let outputs = outputs(plan, snapshot, scan.as_ref(), context).map_err(named)?;
        Ok(Box::new(outputs.map(move |output| output.map_err(named))) as Outputs<'_>)
    });
    consume(merger::join(plan.merge, outputs.collect::<Result<_>>()?))
}

fn outputs<'a>(
    plan: &'a Plan,
    snapshot: &'a ShardSnapshot<'a>,
    scan: Option<&'a Scan<'a>>,
    context: &'a Context,
) -> Result<Outputs<'a>> {
    let (part, budget) = (&plan.shard_part, &context.budget);
    let mut steps = &part.steps[..];
    let mut rows = match (&part.input, scan) {
        (Input::Documents(ids), _) => documents::rows(snapshot, ids, &part.filter, context)?,
        (_, None) => Box::new(std::iter::empty()),
        (Input::Digest(_, grain), Some(scan)) => {
            let keep = |row: Row| {
                let watch = || context.check();
                let matches = part.filter.matches_in(&Scope::watched(&row.document, &watch)?)?;
                Ok(matches.then_some(row))
            };
            Box::new(scan.digest(*grain)?.filter_map(move |row| row.and_then(keep).transpose()))
        }
        (Input::Readings(_), Some(scan)) => {
            match steps.split_first().map(|(first, rest)| (&first.stage, rest)) {
                Some((Stage::Group(group), rest)) => {
                    let groups = scan.group(group, plan.targets.len())?;
                    if rest.is_empty() && plan.merge == Merge::Groups {
                        return Ok(partials(groups, context));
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
    Ok(match unfinished {
        Some(group) => {
            partials(Groups::watched(group, rows, budget, &|| context.check())?, context)
        }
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
    let count = |output: &Output| context.meter.count_sent(output);
    Box::new(outputs.map(move |output| context.check().and(output).inspect(count)))
}
