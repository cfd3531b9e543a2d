//! The shards that a query reads, and the devices that are split between them.
//!
//! A device is *split* when its readings within the query's time may lie on several shards. For a
//! `$group` by device, each shard finishes its other groups, runs the `$match`, `$sort` and
//! `$limit` that follow, and sends the split devices' groups unfinished. So a top 100 on two
//! shards with one split device sends 202 rows, however many devices there are.

use serde::{Deserialize, Serialize};
use sonde_cluster::Collection;
use sonde_model::{DeviceSet, KeyRange, Region, ShardId, ShardKey, TimeRange};

use super::input::{Grain, Input, ScanSpec};

#[derive(Serialize, Deserialize)]
pub struct Routing {
    /// The shards to read, each with its ranges. Another node is told only of those that it serves.
    pub targets: Vec<(ShardId, Vec<KeyRange>)>,
    /// How many shards the query reads on all nodes together.
    pub shard_count: usize,
    /// `None` if no device is split, or the input makes no use of that.
    pub split_devices: Option<SplitDevices>,
}

impl Routing {
    pub fn new(collection: Option<&Collection>, input: &Input) -> Self {
        let targets = collection.map_or_else(Vec::new, |it| match input.readings() {
            Some(readings) => it.target(&readings.devices, readings.time),
            None => it.target(&DeviceSet::all(), TimeRange::ALL),
        });
        let split_devices = match input {
            Input::Readings(readings) | Input::Summaries(readings, Grain::Whole)
                if targets.len() > 1 =>
            {
                SplitDevices::new(readings, &targets)
            }
            _ => None,
        };
        Self { shard_count: targets.len(), targets, split_devices }
    }

    /// The share of the node that serves `shards`. It does not grow with other nodes' chunks.
    pub fn share(&self, shards: &[ShardId]) -> Self {
        let served = self.targets.iter().filter(|it| shards.contains(&it.0));
        let targets: Vec<_> = served.cloned().collect();
        let split_devices = self.split_devices.as_ref().map(|split| {
            let ranges = targets.iter().flat_map(|(_, ranges)| ranges.clone()).collect();
            let held = Region::new(split.key, ranges).devices_ever();
            SplitDevices { devices: split.devices.intersection(&held), ..*split }
        });
        Self { targets, shard_count: self.shard_count, split_devices }
    }
}

/// The devices whose readings, within a query's time, may lie on more than one shard.
#[derive(Clone, Serialize, Deserialize)]
pub struct SplitDevices {
    key: ShardKey,
    devices: DeviceSet,
    /// No selected device is sure to be whole on a shard. Then `devices` does not list them.
    pub(super) are_all: bool,
}

impl SplitDevices {
    fn new(readings: &ScanSpec, targets: &[(ShardId, Vec<KeyRange>)]) -> Option<Self> {
        let key = readings.spec.shard_key;
        let whole = targets.iter().flat_map(|(_, ranges)| {
            Region::new(key, ranges.clone()).devices_throughout(readings.time).ranges().to_vec()
        });
        let devices = readings.devices.without(&DeviceSet::new(whole.collect()));
        let are_all = devices == readings.devices;
        let devices = Some(devices).filter(|it| !it.is_empty())?;
        Some(Self {
            key,
            devices: if are_all { DeviceSet::new(Vec::new()) } else { devices },
            are_all,
        })
    }

    /// `tuple` is the keys of a device's values.
    pub fn contains(&self, tuple: &[u8]) -> bool {
        match self.key.is_hashed() {
            _ if self.are_all => true,
            true => self.devices.contains(&self.key.device_key(tuple)),
            false => self.devices.contains(tuple),
        }
    }
}
