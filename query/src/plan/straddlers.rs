//! The devices whose readings, within a query's time, may lie on more than one shard.

use sonde_model::{DeviceSet, KeyRange, Region, ShardId, ShardKey};

use super::Readings;

#[derive(Clone, Debug)]
pub struct Straddlers {
    key: ShardKey,
    devices: DeviceSet,
    /// No selected device is sure to be whole on a shard.
    pub(super) are_all: bool,
}

impl Straddlers {
    /// `None` if there are none.
    pub(super) fn of(readings: &Readings, targets: &[(ShardId, Vec<KeyRange>)]) -> Option<Self> {
        if targets.len() < 2 {
            return None;
        }
        let key = readings.spec.shard_key;
        let whole = targets.iter().flat_map(|(_, ranges)| {
            Region::new(key, ranges.clone()).devices_throughout(readings.time).ranges().to_vec()
        });
        let devices = readings.devices.without(&DeviceSet::new(whole.collect()));
        let are_all = devices == readings.devices;
        (!devices.is_empty()).then_some(Self { key, devices, are_all })
    }

    /// `tuple` is the keys of a device's values.
    pub fn include(&self, tuple: &[u8]) -> bool {
        match self.key.is_hashed() {
            true => self.are_all || self.devices.contains(&self.key.device_key(tuple)),
            false => self.devices.contains(tuple),
        }
    }
}
