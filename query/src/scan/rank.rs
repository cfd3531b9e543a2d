//! Makes readings' ranks from their devices and times alone.

use bson::Bson;
use sonde_model::{ReadingsSpec, is_same, key};

use super::devices::device_document;
use super::layout::{Role, is_within_device};
use crate::plan::ScanSpec;
use crate::stage::SortKey;
use crate::value::date;

/// Writes the rank that a reading has after sorts by its device's values and its time.
pub(super) struct Ranker<'a> {
    readings: &'a ScanSpec,
    /// The keys of the last sort, and then of those before it.
    keys: Vec<SortKey>,
    hash_len: usize,
    /// The last device that was ranked, and its bytes for each key. The time has none.
    device: Option<Vec<u8>>,
    key_bytes: Vec<Option<Vec<u8>>>,
    rank: Vec<u8>,
}

/// Whether a reading's device and time decide a sort key.
pub(super) fn can_rank_by(key: &SortKey, spec: &ReadingsSpec) -> bool {
    Role::of(&key.path, spec) == Role::Time || is_within_device(&key.path, spec)
}

impl<'a> Ranker<'a> {
    /// [`can_rank_by`] must hold for each key.
    pub fn new(readings: &'a ScanSpec, keys: Vec<SortKey>) -> Self {
        let tuple = key::of(&Bson::Null);
        let hash_len = readings.spec.shard_key.device_key(&tuple).len() - tuple.len();
        let is_of_device = |key: &SortKey| key.path.as_str() != readings.spec.time_field;
        let key_bytes = keys.iter().map(|key| is_of_device(key).then(Vec::new)).collect();
        Self { readings, keys, hash_len, device: None, key_bytes, rank: Vec::new() }
    }

    /// The keys of a device's values, without what a hashed shard key puts before them.
    #[inline]
    pub fn tuple<'d>(&self, device: &'d [u8]) -> &'d [u8] {
        device.get(self.hash_len..).unwrap_or_default()
    }

    /// The rank of one reading. `place` orders those that share a device and time.
    #[inline]
    pub fn of_reading(&mut self, device: &[u8], time: i64, place: u32) -> &[u8] {
        self.of_time(device, time);
        self.rank.extend(if self.readings.newest_first { !place } else { place }.to_be_bytes());
        &self.rank
    }

    /// The start of the ranks of a device's readings at one time.
    pub fn of_time(&mut self, device: &[u8], time: i64) -> &[u8] {
        self.encode_device(device);
        self.rank.clear();
        for (key, bytes) in self.keys.iter().zip(&self.key_bytes) {
            match bytes {
                Some(bytes) => self.rank.extend_from_slice(bytes),
                None => key.append(Some(&date(time).into()), &mut self.rank),
            }
        }
        let time = if self.readings.newest_first { !time } else { time };
        self.rank.extend((time ^ i64::MIN).to_be_bytes());
        self.rank.extend_from_slice(&device[self.hash_len.min(device.len())..]);
        &self.rank
    }

    /// The start of every rank of a device, if no key is the time.
    pub fn of_device(&mut self, device: &[u8]) -> Vec<u8> {
        self.encode_device(device);
        self.key_bytes.iter().flatten().flatten().copied().collect()
    }

    fn encode_device(&mut self, device: &[u8]) {
        if self.keys.is_empty() || self.device.as_deref().is_some_and(|it| is_same(it, device)) {
            return;
        }
        device.clone_into(self.device.get_or_insert_default());
        let (spec, tuple) = (&self.readings.spec, self.tuple(device));
        let mut document = None;
        for (key, bytes) in self.keys.iter().zip(&mut self.key_bytes) {
            let Some(bytes) = bytes else { continue };
            bytes.clear();
            if matches!(&spec.device_fields[..], [only] if only == key.path.as_str()) {
                key.append_key(tuple, bytes);
            } else {
                let decode = || device_document(spec, key::values(tuple).unwrap_or_default());
                key.append_from(document.get_or_insert_with(decode), bytes);
            }
        }
    }
}
