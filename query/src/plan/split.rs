//! Divides a pipeline between the shards and the merger.

use bson::bson;
use sonde_model::ReadingsSpec;

use super::rewrite::rows_used;
use super::{Merge, Step};
use crate::stage::{Group, Stage, root};

/// Returns the shards' steps, how their outputs merge, and the merger's steps.
pub(super) fn split(
    mut steps: Vec<Step>,
    mut spec: Option<&ReadingsSpec>,
    shards: usize,
) -> (Vec<Step>, Merge, Vec<Step>) {
    let (mut merge, mut taken, mut sampled) = (Merge::Concatenate, 0, None);
    for step in &steps {
        match &step.stage {
            Stage::Match(_) | Stage::Reshape(_) | Stage::Unwind(_) => {}
            Stage::Group(group) => {
                if shards > 1 && !spec.is_some_and(|spec| is_pinned(group, spec)) {
                    let merger_part = steps.split_off(taken + 1);
                    return (steps, Merge::Groups, merger_part);
                }
                merge = Merge::ByRank;
            }
            Stage::Sort(_) => merge = Merge::ByRank,
            Stage::Sample(size) => {
                (merge, taken, sampled) = (Merge::ByRank, taken + 1, Some(*size));
                break;
            }
            _ => break,
        }
        taken += 1;
        spec = spec.filter(|spec| spec.device_fields.iter().all(|f| step.stage.keeps(root(f))));
    }
    let mut merger_part = steps.split_off(taken);
    merger_part.splice(..0, sampled.map(limit));
    steps.extend(rows_used(&merger_part).map(limit));
    (steps, merge, merger_part)
}

fn limit(rows: usize) -> Step {
    let source = vec![bson!({ "$limit": i64::try_from(rows).unwrap_or(i64::MAX) })];
    Step { stage: Stage::Limit(rows), source }
}

/// Whether each group lies on one shard. Chunks begin at whole devices, so a device does.
fn is_pinned(group: &Group, spec: &ReadingsSpec) -> bool {
    spec.device_fields.iter().all(|field| group.key.iter().any(|expr| expr.is_field(field)))
}
