//! Divides a pipeline between the shards and the merger.

use bson::bson;
use sonde_model::ReadingsSpec;

use super::rewrite::rows_used;
use super::{Merge, Step};
use crate::stage::{Group, Stage};

/// Returns the shards' steps, how their outputs merge, and the merger's steps.
pub(super) fn split(
    mut steps: Vec<Step>,
    mut spec: Option<&ReadingsSpec>,
    shards: usize,
) -> (Vec<Step>, Merge, Vec<Step>) {
    let (mut merge, mut taken) = (Merge::Concatenate, 0);
    for step in &steps {
        match &step.stage {
            Stage::Match(_) => taken += 1,
            Stage::Group(group) => {
                taken += 1;
                // Later groups see this one's output, which has no device fields.
                let is_pinned = spec.take().is_some_and(|spec| is_pinned(group, spec));
                if shards > 1 && !is_pinned {
                    let merger_part = steps.split_off(taken);
                    return (steps, Merge::Groups, merger_part);
                }
                merge = Merge::ByRank;
            }
            Stage::Sort(_) => {
                (merge, taken) = (Merge::ByRank, taken + 1);
                break;
            }
            Stage::Skip(_) | Stage::Limit(_) | Stage::Transform(_) => break,
        }
    }
    let merger_part = steps.split_off(taken);
    if let Some(limit) = rows_used(&merger_part) {
        let source = vec![bson!({ "$limit": i64::try_from(limit).unwrap_or(i64::MAX) })];
        steps.push(Step { stage: Stage::Limit(limit), source });
    }
    (steps, merge, merger_part)
}

/// Whether each group lies on one shard. Chunks begin at whole devices, so a device does.
fn is_pinned(group: &Group, spec: &ReadingsSpec) -> bool {
    spec.device_fields.iter().all(|field| group.key.iter().any(|expr| expr.is_field(field)))
}
