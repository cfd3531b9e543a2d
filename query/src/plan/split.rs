//! Divides a pipeline between the shards and the merger.

use bson::{Bson, bson};
use sonde_model::{HOUR_NANOS, MILLI_NANOS, key};

use super::rewrite::rows_used;
use super::{Merge, Step, Straddlers};
use crate::expression::Expr;
use crate::stage::{Group, Stage, root};
use crate::value::whole;

pub(super) struct Split {
    pub shard_steps: Vec<Step>,
    pub seam: Option<Seam>,
    pub merge: Merge,
    pub merger_steps: Vec<Step>,
}

/// A `$group` by device that the shards finish, but for the groups of straddlers. They send those
/// as *fragments*. The merger finishes them and runs the shards' later steps, as one more shard.
#[derive(Clone, Debug)]
pub struct Seam {
    /// The group's place among the shards' steps.
    pub step: usize,
    /// The name of each device field in the group's `_id`. None if `_id` is the device.
    names: Vec<String>,
    straddlers: Straddlers,
}

impl Seam {
    /// Whether the group with this key is a straddler's.
    pub fn cuts(&self, group: &[u8]) -> bool {
        if self.names.is_empty() {
            return self.straddlers.include(group);
        }
        let Some(Bson::Document(id)) = key::value_at(group, 0) else { return true };
        let mut tuple = Vec::new();
        let values = self.names.iter().map(|name| id.get(name).unwrap_or(&Bson::Null));
        values.for_each(|value| key::append(value, &mut tuple));
        self.straddlers.include(&tuple)
    }
}

/// The fields that still say where a row was stored.
#[derive(Default)]
pub(super) struct Origin<'a> {
    pub device_fields: Option<&'a [String]>,
    pub time_field: Option<&'a str>,
    pub straddlers: Option<Straddlers>,
}

pub(super) fn split(mut steps: Vec<Step>, mut origin: Origin<'_>, shards: usize) -> Split {
    let (mut merge, mut taken, mut sampled, mut seam) = (Merge::Concatenate, 0, None, None);
    for step in &steps {
        match &step.stage {
            Stage::Match(_) | Stage::Reshape(_) | Stage::Unwind(_) => {}
            Stage::Group(group) => {
                let names = origin.device_fields.and_then(|fields| device_names(group, fields));
                let is_hourly = |time| group.key.iter().any(|expr| fixes_hour(expr, time));
                let straddlers =
                    origin.straddlers.take().filter(|_| !origin.time_field.is_some_and(is_hourly));
                match (names, straddlers) {
                    _ if shards < 2 => {}
                    (Some(_), None) => {}
                    (Some(names), Some(straddlers)) if !straddlers.are_all => {
                        seam = Some(Seam { step: taken, names, straddlers });
                    }
                    _ => {
                        let merger_steps = steps.split_off(taken + 1);
                        let merge = Merge::Groups;
                        return Split { shard_steps: steps, seam, merge, merger_steps };
                    }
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
        let keeps = |field: &str| step.stage.keeps(root(field));
        origin.device_fields.take_if(|fields| !fields.iter().all(|field| keeps(field)));
        origin.time_field.take_if(|field| !keeps(field));
    }
    let mut merger_steps = steps.split_off(taken);
    merger_steps.splice(..0, sampled.map(limit));
    steps.extend(rows_used(&merger_steps).map(limit));
    Split { shard_steps: steps, seam, merge, merger_steps }
}

fn limit(rows: usize) -> Step {
    let source = vec![bson!({ "$limit": i64::try_from(rows).unwrap_or(i64::MAX) })];
    Step { stage: Stage::Limit(rows), source }
}

/// What [`Seam::names`] would be, if each group is of one device.
fn device_names(group: &Group, fields: &[String]) -> Option<Vec<String>> {
    match fields {
        [only] if group.is_by(only) => Some(Vec::new()),
        _ => fields.iter().map(|field| group.name_of(field).map(String::from)).collect(),
    }
}

/// Whether readings with one value of `expr` are of one hour. No chunk divides a device's hour.
fn fixes_hour(expr: &Expr, time_field: &str) -> bool {
    use Expr::{Call, Constant};
    let Call(operator, arguments) = expr else { return expr.is_field(time_field) };
    let ("$dateTrunc", [date, Constant(Some(unit)), Constant(size), Constant(None), _]) =
        (operator.name, &arguments[..])
    else {
        return false;
    };
    let millis = match unit.as_str() {
        Some("millisecond") => 1,
        Some("second") => 1_000,
        Some("minute") => 60_000,
        Some("hour") => 3_600_000,
        _ => return false,
    };
    let bin = size.as_ref().map_or(Some(1), whole).and_then(|size| size.checked_mul(millis));
    date.is_field(time_field)
        && bin.is_some_and(|bin| bin > 0 && HOUR_NANOS / MILLI_NANOS % bin == 0)
}
