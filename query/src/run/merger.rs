//! Merges the shards' outputs, and runs the merger part on them.

use itertools::Itertools;

use super::channel::Sender;
use super::context::Context;
use super::output::{self, ShardOutput, ShardOutputs};
use super::result::ResultRow;
use super::shard::ShardRunner;
use crate::error::{Error, Result};
use crate::plan::{Input, Plan, Step};
use crate::scan::merge_partial_summaries;
use crate::stage::{GroupTable, Rows, apply_all};

pub fn run(
    plan: &Plan,
    mut streams: Vec<ShardOutputs<'_>>,
    context: &Context,
    results: &Sender<ResultRow>,
) -> Result<()> {
    let borrowed = streams.iter_mut().map(|stream| Box::new(stream) as ShardOutputs<'_>);
    let outputs = output::merge(plan.merge, borrowed.collect());
    let outputs = if plan.passes_readings_on() {
        outputs
    } else {
        let rows = combine(plan, outputs, context)?;
        let rows = apply_all(plan.merger_part.iter().map(|step| &step.stage), rows, context)?;
        Box::new(rows.map_ok(ShardOutput::Row))
    };
    let mut scratch = Vec::new();
    let mut finish = |output| match output {
        ShardOutput::Encoded { bytes, .. } => Ok(ResultRow::Encoded(bytes)),
        ShardOutput::Row(row) if context.options.encodes => {
            Ok(ResultRow::encode(row.document, &mut scratch))
        }
        ShardOutput::Row(row) => Ok(ResultRow::Document(row.document)),
        _ => Err(mismatch()),
    };
    results.send_all(
        outputs.map(|it| context.check().and(it).and_then(&mut finish)),
        ResultRow::footprint,
    )?;

    // Shards with a limit of their own get to reach it, so that counts do not vary by race.
    if context.options.is_explained && plan.shards_have_limit() {
        streams.into_iter().flatten().map_while(Result::ok).for_each(drop);
    }
    Ok(())
}

/// Finishes what the shards left unfinished.
fn combine<'a>(
    plan: &'a Plan,
    outputs: ShardOutputs<'a>,
    context: &'a Context,
) -> Result<Rows<'a>> {
    let table = |(step, group)| (step, GroupTable::new(group, &context.budget));
    let mut split = plan.split_group().map(table);
    // The merger is one more shard, which holds the split devices.
    let finish = |(step, groups)| ShardRunner { plan, context }.finish_groups(step, groups);
    if let Some((_, mut groups)) = plan.partial_group().map(table) {
        let mut next = Some(outputs);
        while let Some(outputs) = next {
            for output in outputs {
                match (output?, &mut split) {
                    (ShardOutput::Group(partial), _) => groups.merge(partial)?,
                    (ShardOutput::SplitGroup(partial), Some((_, split))) => split.merge(partial)?,
                    _ => return Err(mismatch()),
                }
            }
            next = split.take().map(finish).transpose()?;
        }
        groups.into_rows_for(plan.merger_part.first().and_then(Step::as_sort))
    } else if let Some((step, mut groups)) = split {
        let mut outputs = outputs.peekable();
        while let Some(output) = outputs.next_if(|next| !matches!(next, Ok(ShardOutput::Row(_)))) {
            let ShardOutput::SplitGroup(partial) = output? else { return Err(mismatch()) };
            groups.merge(partial)?;
        }
        Ok(rows(output::merge_by_rank(vec![Box::new(outputs), finish((step, groups))?])))
    } else if let (Input::Summaries(readings, _), Some(_)) =
        (&plan.input, &plan.routing.split_devices)
    {
        Ok(merge_partial_summaries(rows(outputs), &readings.spec))
    } else {
        Ok(rows(outputs))
    }
}

fn mismatch() -> Error {
    Error::internal("a shard's output does not fit the plan")
}

fn rows(outputs: ShardOutputs<'_>) -> Rows<'_> {
    Box::new(outputs.map(|output| match output? {
        ShardOutput::Row(row) => Ok(row),
        _ => Err(mismatch()),
    }))
}
