//! Applies writes, corrections and deletes of readings.
//!
//! A correction reads its device-hours, deletes those as a range, and writes back what is to stay.
//! So scans need no tombstones for single readings, and summaries are computed afresh. Every replica
//! holds the same readings at one log index, however they are laid out, so all get the same result.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::atomic::Ordering;

use sonde_engine::{Blocks, SummarySegment};
use sonde_model::{
    Batch, CollectionId, DeviceSet, Hour, KeyRange, MILLI_NANOS, Period, Projection, Region,
    ShardKey, Summaries, TimeRange, Width,
};

use super::corrections::{Buckets, Corrections, DeviceHour};
use super::fence::Fence;
use super::{Applied, Phase, Shard, refuse};
use crate::clock::Instant;
use crate::error::{Error, Result};
use crate::raft::Refusal;

/// What one entry may rewrite, unless a single device-hour is larger.
const REWRITE_BYTES: usize = 16 << 20;

/// One readings collection on one shard.
pub(crate) struct Readings<'a> {
    pub shard: &'a Shard,
    pub collection: CollectionId,
}

impl Readings<'_> {
    pub(super) fn write(&self, index: u64, payload: &[u8], fence: Option<Fence>) -> Applied {
        let Self { shard, collection } = *self;
        let batch = decode_batch(payload)?;
        shard.check_writable(collection, Some(&batch), fence)?;
        self.store(&batch)?;
        let is_new = index >= shard.backlog.load(Ordering::Relaxed);
        if let Some(key) = shard.shard_key(collection).filter(|_| is_new) {
            shard.load.lock().entry(collection).or_default().record(key, &batch, Instant::now());
        }
        // Only now, so that a job which sees the change also sees the readings.
        let mut state = shard.collection_mut(collection)?;
        state.changes.record(&batch, index);
        let mut recent = shard.recent.lock();
        recent.retain(|_, writes| writes.is_wanted());
        recent.get_mut(&collection).into_iter().for_each(|writes| writes.push(index, payload));
        state.has_fine_times |= batch.time.iter().any(|time| time % MILLI_NANOS != 0);
        Ok(())
    }

    /// A migration does not repeat this write, so it is refused while one is under way.
    pub(super) fn write_summaries(&self, index: u64, payload: &[u8]) -> Applied {
        let segments = SummarySegment::decode_all(payload).or_else(|error| refuse(error.into()))?;
        let mut state = self.shard.collection_mut(self.collection)?;
        let (owned, key) =
            (DeviceSet::new(state.ownership.ranges.clone()), state.ownership.shard_key);
        let is_owned = |segment: &SummarySegment| {
            let owns = |device| {
                key.is_some_and(|key| owned.contains(key.point(device, segment.hour()).as_bytes()))
            };
            segment.devices().all(owns)
        };
        let is_moving = matches!(
            state.outgoing.as_ref().map(|it| it.phase),
            Some(Phase::Copying | Phase::Frozen)
        );
        if is_moving || !segments.iter().all(is_owned) {
            return refuse(self.shard.stale());
        }
        segments.iter().for_each(|segment| state.changes.record_hour(segment.hour(), index));
        state.fields.mark_incomplete();
        self.shard.replica.write_summary_segments(self.collection, segments);
        Ok(())
    }

    pub(super) fn store(&self, batch: &Batch) -> Applied {
        let rule = self.shard.collection(self.collection)?.ownership.on_conflict;
        self.shard.collection_mut(self.collection)?.fields.add_batch(batch);
        self.shard.replica.write_readings(self.collection, rule, batch);
        Ok(())
    }

    /// Makes all of an entry's corrections, or none.
    pub(super) fn correct(&self, index: u64, payload: &[u8]) -> Applied {
        let corrections = Corrections::decode(payload)?;
        self.shard.check_writable(self.collection, Some(&corrections.expected), None)?;
        self.rewrite(&corrections, true)?;
        let mut state = self.shard.collection_mut(self.collection)?;
        state.changes.record(&corrections.expected, index);
        state.removed_at = index;
        Ok(())
    }

    /// If it `checks`, it changes nothing unless every correction finds what it expects.
    pub(super) fn rewrite(&self, corrections: &Corrections, checks: bool) -> Applied {
        let expected = &corrections.expected;
        let rows = 0..expected.len();
        let device_hours = Vec::from_iter(corrections.by_device_hour().into_keys());
        let named: HashSet<_> = rows.clone().map(|row| expected.identity(row)).collect();
        let by_digest: HashMap<_, _> = rows
            .clone()
            .map(|row| ((expected.identity(row), corrections.digest(row)), row))
            .collect();
        let inserts: HashMap<_, _> =
            corrections.inserts().map(|row| (expected.identity(row), row)).collect();
        let mut is_met = vec![false; expected.len()];
        inserts.values().for_each(|&row| is_met[row] = true);
        let mut readings = Vec::new();
        self.visit(&device_hours, |_, blocks| {
            let stored = blocks.extract()?;
            let mut kept = Vec::new();
            for row in 0..stored.len() {
                let identity = stored.identity(row);
                if let Some(&at) = inserts.get(&identity) {
                    is_met[at] = false;
                }
                let digest = || Corrections::digest_of(&stored.document_with_origin(row));
                let found = named.contains(&identity).then(|| by_digest.get(&(identity, digest())));
                match found.flatten() {
                    Some(&at) => is_met[at] = true,
                    None => kept.push(row as u32),
                }
            }
            readings.push(stored.take(&kept, &Projection::All));
            Ok(ControlFlow::Continue(()))
        })?;
        // The caller reads a device and time again whole, so none of its corrections may be made.
        let stale: HashSet<_> =
            rows.clone().filter(|&row| !is_met[row]).map(|row| expected.identity(row)).collect();
        if checks && !stale.is_empty() {
            let unmet = rows.filter(|&row| stale.contains(&expected.identity(row)));
            return Err(Refusal::Unmet(unmet.map(|row| row as u32).collect()).into());
        }
        if let Some(written) = &corrections.written {
            self.shard.collection_mut(self.collection)?.fields.add_batch(written);
        }
        readings.extend(corrections.written.clone());
        let rule = self.shard.collection(self.collection)?.ownership.on_conflict;
        self.shard.replica.rewrite(self.collection, rule, region(&device_hours), readings, vec![]);
        Ok(())
    }

    /// Deletes all of the sorted `buckets`, or none. It needs no compare and set: their hours have
    /// expired and take no writes, and deleting a bucket again changes nothing.
    pub(super) fn delete_buckets(&self, index: u64, buckets: &[Buckets]) -> Applied {
        let state = self.shard.collection(self.collection);
        let (writable, key) =
            state.map(|it| (DeviceSet::new(it.writable()), it.ownership.shard_key))?;
        let is_writable = |Buckets { of, .. }: &Buckets| {
            key.is_some_and(|key| writable.contains(key.point(&of.device, of.hour).as_bytes()))
        };
        if !buckets.iter().all(is_writable) {
            return refuse(self.shard.stale());
        }
        self.rewrite_without(buckets)?;
        let mut state = self.shard.collection_mut(self.collection)?;
        buckets.iter().for_each(|it| state.changes.record_hour(it.of.hour, index));
        state.removed_at = index;
        Ok(())
    }

    pub(super) fn rewrite_without(&self, buckets: &[Buckets]) -> Applied {
        let state = self.shard.collection(self.collection);
        let (expiry, rule) = state.map(|it| (it.expiry, it.ownership.on_conflict))?;
        let mut device_hours = Vec::from_iter(buckets.iter().map(|it| it.of.clone()));
        let region = region(&device_hours);
        device_hours.retain(|it| it.hour >= expiry.summaries);
        let deleted: HashMap<_, _> =
            buckets.iter().map(|it| ((it.of.hour, &it.of.device[..]), it.bits)).collect();
        let mut readings = Vec::new();
        let mut summaries = Vec::new();
        let is_kept = |device: &[u8], time: i64| {
            deleted.get(&(Hour::of(time), device)).is_none_or(|bits| bits & Buckets::bit(time) == 0)
        };
        self.visit(&device_hours, |_, blocks| {
            // Readings that are not gone yet stay readings, and the next expiry comes to them.
            if blocks.are_expired() {
                summaries.extend(blocks.summary_segment_where(is_kept)?);
            } else {
                readings.push(blocks.extract_where(is_kept)?);
            }
            Ok(ControlFlow::Continue(()))
        })?;

        self.shard.replica.rewrite(self.collection, rule, region, readings, summaries);
        Ok(())
    }

    /// How many of some sorted device-hours, from the first, one entry may rewrite on a node with
    /// that much memory. It is asked beforehand, since sizes differ between replicas.
    pub fn rewritable(&self, device_hours: &[DeviceHour], memory: usize) -> Result<usize> {
        let expiry = self.shard.collection(self.collection).map(|it| it.expiry).unwrap_or_default();
        if device_hours.first().is_some_and(|first| first.hour < expiry.raw) {
            let message =
                format!("the readings before {} have just expired; try again", expiry.raw);
            return Err(Error::Conflict(message));
        }
        let limit = REWRITE_BYTES.min(memory / 16);
        let mut sizes = vec![0; device_hours.len()];
        let (mut total, mut current) = (0, None);
        self.visit(device_hours, |period, blocks| {
            // A wide period comes in order of device, so only all of it tells its first hours' sizes.
            let is_known = current.replace(period) != Some(period) || period.width() == Width::Hour;
            if is_known && total > limit && (total > sizes[0] || total > memory / 4) {
                return Ok(ControlFlow::Break(()));
            }
            let stored = blocks.extract()?;
            let row_bytes = stored.heap_bytes().div_ceil(stored.len().max(1));
            for rows in Summaries::entries(&stored, Width::Hour) {
                let (device, time) = stored.identity(rows.start);
                let here = (Hour::of(time), device);
                let place = device_hours.partition_point(|it| (it.hour, &it.device[..]) < here);
                sizes[place] += row_bytes * rows.len();
                total += row_bytes * rows.len();
            }
            Ok(ControlFlow::Continue(()))
        })?;
        if sizes.first().is_some_and(|&first| first > memory / 4) {
            return Err(too_dense(device_hours[0].hour));
        }
        let totals = sizes.iter().scan(0, |total, size| {
            *total += size;
            Some(*total)
        });
        Ok(totals.take_while(|&total| total <= limit).count().max(1).min(device_hours.len()))
    }

    /// Scans exactly some sorted device-hours, a segment at a time, until `each` breaks.
    fn visit(
        &self,
        device_hours: &[DeviceHour],
        mut each: impl FnMut(Period, &Blocks<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let snapshot = self.shard.replica.snapshot().within(region(device_hours));
        let span = |it: &DeviceHour| Period::containing(it.hour, Width::Span);
        for same in device_hours.chunk_by(|a, b| span(a) == span(b)) {
            let time = TimeRange::of_hours((same[0].hour, same[same.len() - 1].hour));
            for period in snapshot.periods(self.collection, time)? {
                let rest = &same[same.partition_point(|it| it.hour < period.first())..];
                let within = rest.iter().take_while(|it| it.hour <= period.last());
                let ranges = within.map(|it| KeyRange::with_prefix(it.device.to_vec()));
                let devices = DeviceSet::new(ranges.collect());
                for blocks in
                    snapshot.scan(self.collection, period, &devices, time, &Projection::All)?
                {
                    if each(period, &blocks?)?.is_break() {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }
}

pub(super) fn decode_batch(payload: &[u8]) -> Applied<Batch> {
    match sonde_engine::decode_batch(payload) {
        // The log is checksummed, so the sender built it wrong and every replica agrees.
        Err(error @ sonde_engine::Error::Corrupt(_)) => refuse(error.into()),
        outcome => Ok(outcome?),
    }
}

/// Exactly those device-hours. Under the time key each is a point of its own, whatever the
/// collection's key is.
fn region(device_hours: &[DeviceHour]) -> Region {
    let range = |it: &DeviceHour| {
        KeyRange::with_prefix(ShardKey::Time.point(&it.device, it.hour).as_bytes().to_vec())
    };
    Region::new(ShardKey::Time, device_hours.iter().map(range).collect())
}

fn too_dense(hour: Hour) -> Error {
    Error::Conflict(format!(
        "a correction rewrites a device's whole hour, and one device's readings in the hour from \
         {hour} take over a quarter of the server's memory; raise --memory"
    ))
}
