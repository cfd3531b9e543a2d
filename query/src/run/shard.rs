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
use crate::stage::{GroupTable, PartialGroup, Row, Rows, Stage, apply_all};

static NO_FILTER: Filter = Filter::And(Vec::new());

/// What a shard sends to the merger.
#[derive(Debug)]
pub enum Output {
    Row(Row),
    /// Of the `$group` that is the shard part's last step.
    Group(PartialGroup),
    /// Of the `$group` at the shard part's seam.
    Fragment(PartialGroup),
}

pub type Outputs<'a> = Box<dyn Iterator<Item = Result<Output>> + 'a>;

impl Output {
    /// Its size as BSON, with any rank.
    pub fn encoded_len(&self) -> usize {
        let len = |document: &Document| document.to_vec().map_or(0, |bytes| bytes.len());
        match self {
            Self::Row(row) => row.rank.len() + len(&row.document),
            Self::Group(group) | Self::Fragment(group) => {
                len(&doc! { "_id": &group.id, "states": &group.states })
            }
        }
    }

    pub fn footprint(&self) -> usize {
        match self {
            Self::Row(row) => row.footprint(),
            Self::Group(group) | Self::Fragment(group) => {
                group.states.iter().chain([&group.id]).map(crate::value::footprint).sum()
            }
        }
    }
}

/// Fails if any shard refuses.
pub fn snapshots<'a>(
    plan: &Plan,
    lane: &'a [(ShardId, ShardReader)],
) -> Result<Vec<(ShardId, ShardSnapshot<'a>)>> {
    let take = |(id, reader): &'a (ShardId, ShardReader)| {
        let snapshot = reader.snapshot().map_err(Error::of_read)?;
        if let Some(readings) = plan.shard_part.input.readings() {
            readings.check_watermarks(snapshot.expiry())?;
        }
        Ok((*id, snapshot))
    };
    lane.iter().map(take).collect()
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
            Input::Digest(readings, ..) => (readings, &NO_FILTER),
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
    let (part, mut done) = (&plan.shard_part, 0);
    let rows = match (&part.input, scan) {
        (Input::Documents(ids), _) => documents::rows(snapshot, ids, &part.filter, context)?,
        (_, None) => Box::new(std::iter::empty()),
        (Input::Digest(_, grain, straddlers), Some(scan)) => {
            let keep = |row: Row| {
                let watch = || context.check();
                let matches =
                    part.filter.matches_in(&Scope::cancellable(&row.document, &watch)?)?;
                Ok(matches.then_some(row))
            };
            let rows = scan.digest(*grain, straddlers.as_ref())?;
            Box::new(rows.filter_map(move |row| row.and_then(keep).transpose()))
        }
        (Input::Readings(_), Some(scan)) => match part.steps.first().map(|step| &step.stage) {
            Some(Stage::Group(group)) => {
                let next =
                    part.steps.get(1).and_then(Step::as_sort).filter(|_| part.seam.is_none());
                let groups = scan.group(group, next, plan.targets.len())?;
                return Ok(sent(after_group(plan, 0, groups, context)?, context));
            }
            Some(Stage::Sort(sort)) if sort.limit.is_some() => {
                done = 1;
                scan.top(sort, plan.targets.len())?
            }
            _ => scan.rows()?,
        },
    };
    Ok(sent(from_step(plan, done, rows, context)?, context))
}

/// Runs the shard part's steps from `first` on.
fn from_step<'a>(
    plan: &'a Plan,
    first: usize,
    rows: Rows<'a>,
    context: &'a Context,
) -> Result<Outputs<'a>> {
    let part = &plan.shard_part;
    let seamed = part.seamed_group().map(|(seam, group)| (seam.step, group));
    let last = plan.unfinished_group().map(|group| (part.steps.len() - 1, group));
    let shared = seamed.filter(|(step, _)| *step >= first).or(last);
    let own = &part.steps[first..shared.map_or(part.steps.len(), |(step, _)| step)];
    let rows = apply_all(own.iter().map(|step| &step.stage), rows, context)?;
    let Some((step, group)) = shared else {
        return Ok(Box::new(rows.map(|row| row.map(Output::Row))));
    };
    let groups = GroupTable::of(group, rows, &context.budget, &|| context.check())?;
    after_group(plan, step, groups, context)
}

/// Goes on from the groups that `step` has gathered on one shard.
fn after_group<'a>(
    plan: &'a Plan,
    step: usize,
    mut groups: GroupTable<'a>,
    context: &'a Context,
) -> Result<Outputs<'a>> {
    if plan.merge == Merge::Groups && step + 1 == plan.shard_part.steps.len() {
        return Ok(Box::new(groups.into_partials().map(|partial| partial.map(Output::Group))));
    }
    let seam = plan.shard_part.seam.as_ref().filter(|seam| seam.step == step);
    let cut = seam.map(|seam| groups.split_off(|key| seam.cuts(key))).transpose()?;
    let fragments = cut.into_iter().flat_map(GroupTable::into_partials);
    let fragments = fragments.map(|partial| partial.map(Output::Fragment));
    Ok(Box::new(fragments.chain(after_whole_groups(plan, step, groups, context)?)))
}

/// Finishes groups of `step` that have all their rows, and runs the steps after it.
pub fn after_whole_groups<'a>(
    plan: &'a Plan,
    step: usize,
    groups: GroupTable<'a>,
    context: &'a Context,
) -> Result<Outputs<'a>> {
    let rows = groups.into_rows_for(plan.shard_part.steps.get(step + 1).and_then(Step::as_sort))?;
    from_step(plan, step + 1, rows, context)
}

fn sent<'a>(
    outputs: impl Iterator<Item = Result<Output>> + 'a,
    context: &'a Context,
) -> Outputs<'a> {
    let count = |output: &Output| context.meter.count_sent(output);
    Box::new(outputs.map(move |output| context.check().and(output).inspect(count)))
}
