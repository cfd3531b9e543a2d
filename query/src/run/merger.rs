//! Joins the shards' outputs, and runs the merger part on them.

use super::Context;
use super::shard::{self, Output, Outputs};
use crate::error::{Error, Result};
use crate::plan::{Input, Merge, Plan, Step};
use crate::scan::join_fragments;
use crate::stage::{GroupTable, Rows, apply_all};

pub fn run<'a>(
    plan: &'a Plan,
    shards: &'a mut [Outputs<'_>],
    context: &'a Context,
) -> Result<Rows<'a>> {
    let shards = shards.iter_mut().map(|lane| Box::new(lane) as Outputs<'_>);
    let mut outputs = join(plan.merge, shards.collect());
    let mut seamed = (plan.shard_part.seamed_group())
        .map(|(seam, group)| (seam.step, GroupTable::new(group, &context.budget)));
    let finish = |(step, groups)| shard::after_whole_groups(plan, step, groups, context);
    let merged = if let Some(group) = plan.unfinished_group() {
        let mut groups = GroupTable::new(group, &context.budget);
        loop {
            for output in outputs {
                match (output?, &mut seamed) {
                    (Output::Group(partial), _) => groups.merge(partial)?,
                    (Output::Fragment(partial), Some((_, cut))) => cut.merge(partial)?,
                    _ => return Err(mismatch()),
                }
            }
            let Some(cut) = seamed.take() else { break };
            outputs = finish(cut)?;
        }
        groups.into_rows_for(plan.merger_part.first().and_then(Step::as_sort))?
    } else if let Some((step, mut cut)) = seamed {
        let mut outputs = outputs.peekable();
        while let Some(output) = outputs.next_if(|next| !matches!(next, Ok(Output::Row(_)))) {
            let Output::Fragment(partial) = output? else { return Err(mismatch()) };
            cut.merge(partial)?;
        }
        rows(by_rank(vec![Box::new(outputs), finish((step, cut))?]))
    } else if let Input::Digest(readings, _, Some(_)) = &plan.shard_part.input {
        join_fragments(rows(outputs), &readings.spec)
    } else {
        rows(outputs)
    };
    apply_all(plan.merger_part.iter().map(|step| &step.stage), merged, context)
}

/// Makes one stream of several shards' outputs, such as one shard might have sent.
pub fn join(merge: Merge, streams: Vec<Outputs<'_>>) -> Outputs<'_> {
    match merge {
        Merge::ByRank => by_rank(streams),
        Merge::Concatenate | Merge::Groups => Box::new(streams.into_iter().flatten()),
    }
}

fn mismatch() -> Error {
    Error::internal("a shard's output does not fit the plan")
}

fn rows(outputs: Outputs<'_>) -> Rows<'_> {
    Box::new(outputs.map(|output| match output? {
        Output::Row(row) => Ok(row),
        Output::Group(_) | Output::Fragment(_) => Err(mismatch()),
    }))
}

/// Merges sorted streams as a balanced tree of pairs. Errors and fragments go first.
fn by_rank(mut streams: Vec<Outputs<'_>>) -> Outputs<'_> {
    if streams.len() <= 1 {
        return streams.pop().unwrap_or_else(|| Box::new(std::iter::empty()));
    }
    let mut right = by_rank(streams.split_off(streams.len() / 2)).peekable();
    let mut left = by_rank(streams).peekable();
    fn rank(output: &Result<Output>) -> Option<&[u8]> {
        if let Ok(Output::Row(row)) = output { Some(&row.rank) } else { None }
    }
    Box::new(std::iter::from_fn(move || match (left.peek(), right.peek()) {
        (Some(a), Some(b)) if rank(a) <= rank(b) => left.next(),
        (_, None) => left.next(),
        _ => right.next(),
    }))
}
