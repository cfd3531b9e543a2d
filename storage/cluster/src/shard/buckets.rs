//! Deletes whole five-minute buckets of hours whose raw readings have expired.
//!
//! As a correction does, it erases their device-hours and writes back what is to stay. It needs no
//! compare and set: those hours take no writes, and deleting a bucket again changes nothing.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use sonde_model::{
    BUCKET_NANOS, CollectionId, DeviceSet, HOUR_NANOS, KeyRange, Projection, TimeRange,
};

use super::changes::Changes;
use super::handoff::{Attempt, overtaken};
use super::rewrite::region_of;
use super::{DeviceHour, Shard};
use crate::error::Result;
use crate::raft::Reply;

/// Some of the buckets of one device's hour.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Buckets {
    pub of: DeviceHour,
    /// The [`Self::bit`] of each.
    pub bits: u16,
}

impl Buckets {
    /// Stands for the bucket that holds a time.
    pub fn bit(time: i64) -> u16 {
        1 << (time.rem_euclid(HOUR_NANOS) / BUCKET_NANOS)
    }

    fn record(all: &[Self], changes: &mut Changes, index: u64) {
        all.iter().for_each(|buckets| changes.record_hour(buckets.of.hour, index));
    }
}

impl Shard {
    /// Deletes all of the sorted `buckets`, or none. The outer error is a fault of this replica.
    pub(super) fn delete_buckets(
        &self,
        index: u64,
        collection: CollectionId,
        entry: &[u8],
        buckets: &[Buckets],
    ) -> Result<Reply> {
        let admit = || -> Reply {
            let state = self.state.read();
            let held = state.get(collection)?;
            let writable = DeviceSet::new(held.writable());
            let is_writable = |Buckets { of, .. }: &Buckets| {
                let point = held.holding.shard_key.map(|key| key.point(&of.device, of.hour));
                point.is_some_and(|point| writable.contains(point.as_bytes()))
            };
            if buckets.iter().all(is_writable) { Ok(()) } else { Err(self.stale().into()) }
        };
        if let Err(refusal) = admit() {
            return Ok(Err(refusal));
        }
        // A migration that begins between these two steps deletes them again, which is harmless.
        let deleted = self.rewrite_without(collection, buckets)?;
        Ok(self.tapped(collection, entry, || {
            deleted?;
            Buckets::record(buckets, &mut self.state.write().get_mut(collection)?.changes, index);
            Ok(())
        }))
    }

    /// Repeats in a range that is arriving what its donor has deleted.
    pub(super) fn copy_deletion(
        &self,
        (collection, attempt): (CollectionId, Attempt),
        buckets: &[Buckets],
    ) -> Result<Reply> {
        match self.state.write().get_mut(collection) {
            Ok(held) if held.is_receiving(attempt) => {
                held.incoming
                    .iter_mut()
                    .for_each(|it| Buckets::record(buckets, &mut it.changes, 0));
            }
            _ => return Ok(overtaken()),
        }
        self.rewrite_without(collection, buckets)
    }

    fn rewrite_without(&self, collection: CollectionId, buckets: &[Buckets]) -> Result<Reply> {
        let held = self.state.read().get(collection).map(|it| (it.expiry, it.holding.on_conflict));
        let (expiry, rule) = match held {
            Ok(held) => held,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let (snapshot, mut readings, mut remnants) = (self.replica.snapshot(), vec![], vec![]);
        let hours = buckets.chunk_by(|a, b| a.of.hour == b.of.hour);
        for same in hours.filter(|same| same[0].of.hour >= expiry.summaries) {
            let hour = same[0].of.hour;
            let deleted: HashMap<_, _> =
                same.iter().map(|it| (&it.of.device[..], it.bits)).collect();
            let is_kept = |device: &[u8], time: i64| {
                deleted.get(device).is_none_or(|bits| bits & Buckets::bit(time) == 0)
            };
            let ranges = deleted.keys().map(|device| KeyRange::with_prefix(device.to_vec()));
            let devices = DeviceSet::new(ranges.collect());
            for blocks in
                snapshot.scan(collection, hour, &devices, TimeRange::ALL, &Projection::All)?
            {
                let blocks = blocks?;
                // This shard's watermarks may be behind the catalog's. An hour that still takes
                // writes here must stay raw, since nothing can be merged with a remnant.
                if hour < expiry.raw || blocks.are_remnants() {
                    remnants.extend(blocks.remnant_where(is_kept)?);
                } else {
                    readings.push(blocks.extract_where(is_kept)?);
                }
            }
        }
        let region = region_of(buckets.iter().map(|buckets| &buckets.of));
        self.replica.rewrite(collection, rule, region, readings, remnants);
        Ok(Ok(()))
    }
}
