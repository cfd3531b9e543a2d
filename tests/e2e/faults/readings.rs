//! The history's keys and versions as the documents that Sonde stores.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use bson::Document;
use rand::Rng;
use serde_json::{Value, json};
use sonde::fleet::START_MILLIS;

use super::history::{Key, Version};

/// A lane is the devices of one writer. They lie all along the shard key.
pub const LANES: u32 = 5;
pub const DEVICES: u32 = 6 * LANES;
/// How many of the latest slots are corrected, and read.
pub const RECENT: u32 = 24;
/// A short run spans several hours.
const SLOT_MILLIS: i64 = 20_000;

pub fn devices(lane: u32) -> Vec<u32> {
    (lane..DEVICES).step_by(LANES as usize).collect()
}

/// Half the time one device, and so one shard; otherwise the whole lane.
pub fn some_devices(lane: u32, rng: &mut impl Rng) -> Vec<u32> {
    let all = devices(lane);
    if rng.random() { vec![all[rng.random_range(0..all.len())]] } else { all }
}

/// A new reading for each device, and one at an earlier slot, which is a correction or comes late.
pub fn keys(devices: &[u32], slot: u32, rng: &mut impl Rng) -> Vec<Key> {
    let earlier = rng.random_range(slot.saturating_sub(RECENT)..slot);
    devices.iter().flat_map(|&device| [slot, earlier].map(|slot| Key { device, slot })).collect()
}

pub fn document(key: Key, version: Version) -> String {
    let (device, time, note) = (key.device, date(key.slot), note(version));
    json!({"deviceId": device, "timestamp": time, "version": version, "note": note}).to_string()
}

pub fn selection(devices: &[u32], slots: &Range<u32>) -> String {
    let time = json!({"$gte": date(slots.start), "$lt": date(slots.end)});
    json!([{"$match": {"deviceId": {"$in": devices}, "timestamp": time}}]).to_string()
}

/// A row whose fields come from different writes gets a version that nobody sent.
pub fn parse(row: &Document) -> (Key, Version) {
    let millis = row.get_datetime("timestamp").unwrap().timestamp_millis();
    let slot = ((millis - START_MILLIS) / SLOT_MILLIS) as u32;
    let version = integer(row, "version") as Version;
    let is_whole = row.get_str("note").unwrap() == note(version);
    let key = Key { device: integer(row, "deviceId") as u32, slot };
    (key, if is_whole { version } else { Version::MAX })
}

pub fn integer(row: &Document, name: &str) -> u64 {
    row.get_i32(name).map(i64::from).or(row.get_i64(name)).unwrap() as u64
}

pub fn date(slot: u32) -> Value {
    json!({"$date": {"$numberLong": (START_MILLIS + i64::from(slot) * SLOT_MILLIS).to_string()}})
}

/// Long enough to bring every entry over the size that `acknowledge-early` acts on.
fn note(version: Version) -> String {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    (0..20).map(|part| format!("{:016x}", hasher.hash_one((version, part)))).collect()
}
