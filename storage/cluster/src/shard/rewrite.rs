//! Applies corrections: reads their device-hours, erases those, and writes back what is to stay.
//!
//! Every replica holds the same readings at one log index, however they are laid out, so each
//! comes to the same result. Scans need no tombstones, and summaries are made afresh.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use sonde_engine::Blocks;
use sonde_model::{
    Batch, CollectionId, DeviceSet, Hour, KeyRange, Projection, Region, ShardKey, TimeRange,
};

use super::handoff::{Attempt, overtaken};
use super::{Corrections, DeviceHour, Shard};
use crate::error::{Error, Result};
use crate::raft::{Refusal, Reply};

/// What one entry may rewrite, unless a single device-hour is larger.
const REWRITE_BYTES: usize = 16 << 20;

/// Some device-hours as corrections leave them.
struct Rewritten {
    region: Region,
    readings: Vec<Batch>,
    /// The corrections that did not find what they expect, and any others of their devices and times.
    unmet: Vec<u32>,
}

impl Shard {
    /// Makes all of an entry's corrections, or none. The outer error is a fault of this replica.
    pub(super) fn correct(
        &self,
        index: u64,
        collection: CollectionId,
        entry: &[u8],
        payload: &[u8],
    ) -> Result<Reply> {
        let corrections = Corrections::decode(payload)?;
        if let Err(refusal) = self.admit(collection, Some(&corrections.expected), None) {
            return Ok(Err(refusal));
        }
        let Rewritten { region, readings, unmet } = self.rewritten(collection, &corrections)?;
        if !unmet.is_empty() {
            return Ok(Err(Refusal::Unmet(unmet)));
        }
        Ok(self.tapped(collection, entry, || {
            self.replica.rewrite(
                collection,
                self.on_conflict(collection)?,
                region,
                readings,
                vec![],
            );
            // Only now, so that a job which sees the change also sees its result.
            self.state.write().get_mut(collection)?.changes.record(&corrections.expected, index);
            Ok(())
        }))
    }

    /// Repeats in a range that is arriving what its donor has checked and made.
    pub(super) fn copy_corrections(
        &self,
        (collection, attempt): (CollectionId, Attempt),
        payload: &[u8],
    ) -> Result<Reply> {
        let corrections = Corrections::decode(payload)?;
        let admit = || -> Reply {
            let mut state = self.state.write();
            let held = state.get_mut(collection)?;
            if !held.is_receiving(attempt) {
                return overtaken();
            }
            held.check_unexpired(&corrections.expected)?;
            held.incoming.iter_mut().for_each(|it| it.changes.record(&corrections.expected, 0));
            Ok(())
        };
        if let Err(refusal) = admit() {
            return Ok(Err(refusal));
        }
        let Rewritten { region, readings, .. } = self.rewritten(collection, &corrections)?;
        Ok(self
            .on_conflict(collection)
            .map(|rule| self.replica.rewrite(collection, rule, region, readings, vec![])))
    }

    fn rewritten(&self, collection: CollectionId, corrections: &Corrections) -> Result<Rewritten> {
        let (expected, mut readings) = (&corrections.expected, Vec::new());
        let device_hours = Vec::from_iter(corrections.by_device_hour().into_keys());
        let named: HashSet<_> = (0..expected.len()).map(|row| expected.identity(row)).collect();
        let by_digest: HashMap<_, _> = (0..expected.len())
            .map(|row| ((expected.identity(row), corrections.digest(row)), row))
            .collect();
        let mut is_met = vec![false; expected.len()];
        let inserts: HashMap<_, _> =
            corrections.inserts().map(|row| (expected.identity(row), row)).collect();
        inserts.values().for_each(|&row| is_met[row] = true);
        self.visit(collection, &device_hours, |_, _, stored| {
            let mut kept = Vec::new();
            for row in 0..stored.len() {
                let identity = stored.identity(row);
                if let Some(&at) = inserts.get(&identity) {
                    is_met[at] = false;
                }
                let digest = || Corrections::digest_of(&stored.document_with_origin(row));
                match named
                    .contains(&identity)
                    .then(|| by_digest.get(&(identity, digest())))
                    .flatten()
                {
                    Some(&at) => is_met[at] = true,
                    None => kept.push(row as u32),
                }
            }
            readings.push(stored.take(&kept, &Projection::All));
            ControlFlow::<()>::Continue(())
        })?;
        readings.extend(corrections.written.clone());
        let region = region_of(&device_hours);
        // The caller reads a device and time again whole, so none of its corrections may be made.
        let rows = 0..expected.len();
        let stale: HashSet<_> =
            rows.clone().filter(|&row| !is_met[row]).map(|row| expected.identity(row)).collect();
        let unmet = rows.filter(|&row| stale.contains(&expected.identity(row)));
        let unmet = unmet.map(|row| row as u32).collect();
        Ok(Rewritten { region, readings, unmet })
    }

    /// How many of some sorted device-hours, from the first, one entry may rewrite on a node with
    /// that much memory. It is asked beforehand, since sizes differ between replicas.
    pub fn rewritable(
        &self,
        collection: CollectionId,
        device_hours: &[DeviceHour],
        memory: usize,
    ) -> Result<usize> {
        let expiry = self.state.read().get(collection).map(|held| held.expiry).unwrap_or_default();
        if device_hours.first().is_some_and(|first| first.hour < expiry.raw) {
            let message =
                format!("the readings before {} have just expired; try again", expiry.raw);
            return Err(Error::Conflict(message));
        }
        let mut total = 0;
        let stop = self.visit(collection, device_hours, |hour, blocks, stored| {
            let row_bytes = stored.heap_bytes().div_ceil(stored.len().max(1));
            for block in 0..blocks.len() {
                total += row_bytes * blocks.readings(block) as usize;
                let here = (hour, blocks.device(block));
                let place = device_hours.partition_point(|it| (it.hour, &it.device[..]) < here);
                if place > 0 && total > REWRITE_BYTES.min(memory / 16) {
                    return ControlFlow::Break(Ok(place));
                } else if total > memory / 4 {
                    return ControlFlow::Break(Err(too_dense(hour)));
                }
            }
            ControlFlow::Continue(())
        })?;
        stop.unwrap_or(Ok(device_hours.len()))
    }

    /// Decodes sorted device-hours a segment at a time, until `each` stops it with a value.
    fn visit<T>(
        &self,
        collection: CollectionId,
        device_hours: &[DeviceHour],
        mut each: impl FnMut(Hour, &Blocks<'_>, Batch) -> ControlFlow<T>,
    ) -> Result<Option<T>> {
        let snapshot = self.replica.snapshot();
        for same in device_hours.chunk_by(|a, b| a.hour == b.hour) {
            let range = |it: &DeviceHour| KeyRange::with_prefix(it.device.to_vec());
            let (hour, devices) = (same[0].hour, DeviceSet::new(same.iter().map(range).collect()));
            for blocks in
                snapshot.scan(collection, hour, &devices, TimeRange::ALL, &Projection::All)?
            {
                let blocks = blocks?;
                if let ControlFlow::Break(value) = each(hour, &blocks, blocks.extract()?) {
                    return Ok(Some(value));
                }
            }
        }
        Ok(None)
    }
}

/// Exactly those device-hours. Under the time key each is a point of its own, whatever the
/// collection's key is.
pub(super) fn region_of<'a>(device_hours: impl IntoIterator<Item = &'a DeviceHour>) -> Region {
    let range = |it: &DeviceHour| {
        KeyRange::with_prefix(ShardKey::Time.point(&it.device, it.hour).as_bytes().to_vec())
    };
    Region::new(ShardKey::Time, device_hours.into_iter().map(range).collect())
}

fn too_dense(hour: Hour) -> Error {
    Error::Conflict(format!(
        "a correction rewrites a device's whole hour, and one device's readings in the hour from \
         {hour} take over a quarter of the server's memory; raise --memory"
    ))
}
