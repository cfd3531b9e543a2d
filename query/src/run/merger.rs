//! Joins the shards' outputs, and runs the merger part on them.

use super::Context;
use super::shard::{Output, Outputs};
use crate::error::{Error, Result};
use crate::plan::{Merge, Plan, Step};
use crate::stage::{Groups, Rows, apply_all};

pub fn run<'a>(
    plan: &'a Plan,
    shards: &'a mut [Outputs<'_>],
    context: &'a Context,
) -> Result<Rows<'a>> {
    let merged = if let Some(group) = plan.unfinished_group() {
        let mut groups = Groups::new(group, &context.budget);
        for output in shards.iter_mut().flatten() {
            let Output::Group(partial) = output? else { return Err(mismatch()) };
            groups.merge(partial)?;
        }
        groups.into_rows_for(plan.merger_part.first().and_then(Step::as_sort))?
    } else {
        rows(join(
            plan.merge,
            shards.iter_mut().map(|lane| Box::new(lane) as Outputs<'_>).collect(),
        ))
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
        Output::Group(_) => Err(mismatch()),
    }))
}

/// Merges sorted streams as a balanced tree of pairs. An error goes first.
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
