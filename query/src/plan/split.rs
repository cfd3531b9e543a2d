//! Divides a pipeline between the shards and the merger.

use std::sync::Arc;

use bson::{Bson, bson};
use sonde_model::{HOUR_NANOS, MILLI_NANOS, key};

use super::rewrite::rows_used;
use super::routing::SplitDevices;
use super::{Input, Merge, Plan, Step};
use crate::expression::Expr;
use crate::stage::resample::Stitch;
use crate::stage::{Group, Stage, root};
use crate::value::whole;

/// A `$group` by device that the shards finish, except for the split devices. The shards send those
/// groups unfinished. The merger finishes them and runs the shards' later steps, as one more shard.
pub struct GroupSplit {
    /// The group's index in the shard part.
    pub step: usize,
    /// The name of each device field in the group's `_id`. Empty if `_id` is the device.
    names: Vec<String>,
    devices: SplitDevices,
}

impl GroupSplit {
    /// Whether the group with this key is of a split device.
    pub fn is_split(&self, group: &[u8]) -> bool {
        if self.names.is_empty() {
            return self.devices.contains(group);
        }
        let Some(Bson::Document(id)) = key::value_at(group, 0) else { return true };
        let mut tuple = Vec::new();
        let values = self.names.iter().map(|name| id.get(name).unwrap_or(&Bson::Null));
        values.for_each(|value| key::append(value, &mut tuple));
        self.devices.contains(&tuple)
    }
}

impl Plan {
    /// Moves to the merger part the first step that needs the rows of all shards, and all after it.
    pub(super) fn split(&mut self) {
        let spec =
            if let Input::Readings(readings) = &self.input { Some(&readings.spec) } else { None };
        // These say where a row was stored, until a stage changes them.
        let mut device_fields = spec.map(|it| &it.device_fields).filter(|it| !it.is_empty());
        let mut time_field = spec.map(|it| it.time_field.as_str());
        let mut split_devices = self.routing.split_devices.as_ref();
        let mut kept = 0;
        for step in &self.shard_part {
            match &step.stage {
                Stage::Match(_) | Stage::Reshape(_) | Stage::Unwind(_) => {}
                Stage::Lookup(lookup) if lookup.is_as_of() && spec.is_some() => {}
                Stage::Sort(_) => self.merge = Merge::ByRank,
                Stage::Resample(resample) => {
                    self.merge = Merge::ByRank;
                    if split_devices.is_some() {
                        let stage = Stage::Transform(Arc::new(Stitch(resample.clone())));
                        self.merger_part.push(Step { stage, source: step.source.clone() });
                        kept += 1;
                        break;
                    }
                }
                Stage::Window(window) => {
                    // Each partition must lie whole on one shard.
                    let is_by_device = device_fields.is_some_and(|it| window.is_partitioned_by(it));
                    if !is_by_device || split_devices.is_some() {
                        break;
                    }
                    self.merge = Merge::ByRank;
                }
                Stage::Sample(size) => {
                    self.merge = Merge::ByRank;
                    self.merger_part.push(limit(*size));
                    kept += 1;
                    break;
                }
                Stage::Group(group) => {
                    let names = device_fields.and_then(|fields| device_names(group, fields));
                    let is_hourly = |time| group.key.iter().any(|expr| fixes_hour(expr, time));
                    let split = split_devices.take().filter(|_| !time_field.is_some_and(is_hourly));
                    match (names, split) {
                        _ if self.routing.shard_count < 2 => {}
                        (Some(_), None) => {}
                        (Some(names), Some(devices)) if !devices.are_all => {
                            let devices = devices.clone();
                            self.group_split = Some(GroupSplit { step: kept, names, devices });
                        }
                        _ => {
                            self.merge = Merge::Groups;
                            self.merger_part = self.shard_part.split_off(kept + 1);
                            return;
                        }
                    }
                    self.merge = Merge::ByRank;
                }
                _ => break,
            }
            kept += 1;
            let keeps = |field: &str| step.stage.keeps(root(field));
            device_fields.take_if(|fields| !fields.iter().all(|field| keeps(field)));
            time_field.take_if(|field| !keeps(field));
        }
        self.merger_part.extend(self.shard_part.drain(kept..));
        self.shard_part.extend(rows_used(&self.merger_part).map(limit));
    }
}

fn limit(rows: usize) -> Step {
    let source = vec![bson!({ "$limit": i64::try_from(rows).unwrap_or(i64::MAX) })];
    Step { stage: Stage::Limit(rows), source }
}

/// What [`GroupSplit::names`] would be, if each group is of one device.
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
