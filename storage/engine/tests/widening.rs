//! How runs widen with age, and what that leaves to late readings and to expiry.

#![allow(clippy::disallowed_methods)]

use std::cell::Cell;
use std::ops::Range;
use std::time::Instant;

use bson::doc;
use sonde_engine::{Accuracy, Effort, Now, Replica, Resources};
use sonde_model::{
    BatchBuilder, CollectionId, DeviceSet, Expiry, HOUR_NANOS, Hour, KeyRange, OnConflict,
    Projection, ReadingsSpec, ShardKey, TimeRange, Width,
};
use tempfile::TempDir;

const COLLECTION: CollectionId = CollectionId(0);
const DAY: i32 = 24;
const SPAN: i32 = 32 * DAY;

struct Meters {
    replica: Replica,
    _folder: TempDir,
}

impl Meters {
    fn new() -> Self {
        let folder = TempDir::new().expect("a folder");
        let replica = Replica::open(folder.path(), &Resources::new(8 << 20)).expect("a replica");
        Self { replica, _folder: folder }
    }

    /// Flushes some hours of two devices, each with so many readings an hour.
    fn flush(&self, hours: Range<i32>, per_hour: i64) {
        let (spec, mut builder) = (ReadingsSpec::default(), BatchBuilder::default());
        let times = Hour(hours.start).start()..Hour(hours.end).start();
        for time in times.step_by((HOUR_NANOS / per_hour) as usize) {
            for device in ["a", "b"] {
                let reading = doc! { "deviceId": device, "timestamp": null, "t": time % 997 };
                builder.push_document(&reading, time, &spec).expect("a reading");
            }
        }
        self.replica.write_readings(COLLECTION, OnConflict::Keep, &builder.finish(spec.shard_key));
        self.replica.flush(self.replica.freeze(), b"state").expect("a flush");
    }

    fn compact_at(&self, hour: i32) {
        let now = Now { instant: Instant::now(), hour: Hour(hour) };
        assert!(!self.replica.compact(Effort::Idle, now, &|| false).expect("a compaction"));
    }

    fn expire(&self, raw: i32, summaries: i32) {
        self.replica.expire(COLLECTION, Expiry { raw: Hour(raw), summaries: Hour(summaries) });
        self.flush(0..0, 1);
        self.compact_at(10 * SPAN);
    }

    fn widths(&self) -> Vec<Width> {
        let periods = self.replica.snapshot().periods(COLLECTION, TimeRange::ALL).expect("periods");
        periods.iter().map(|period| period.width()).collect()
    }

    /// How many readings the stored segments have that are raw, and how many that have expired.
    fn stored(&self) -> (u32, u32) {
        let (snapshot, all) = (self.replica.snapshot(), DeviceSet::all());
        let mut counts = [0, 0];
        for period in snapshot.periods(COLLECTION, TimeRange::ALL).expect("periods") {
            let scan = snapshot.scan(COLLECTION, period, &all, TimeRange::ALL, &Projection::NONE);
            for blocks in scan.expect("a scan").map(|it| it.expect("blocks")) {
                let readings: u32 = (0..blocks.len()).map(|at| blocks.readings(at)).sum();
                counts[usize::from(blocks.are_expired())] += readings;
            }
        }
        counts.into()
    }

    /// An estimate counts a reading once for each run that has it.
    fn count(&self, accuracy: Accuracy) -> u64 {
        let stats =
            self.replica.range_stats(COLLECTION, ShardKey::Device, &[KeyRange::all()], accuracy);
        stats.expect("stats")[0].totals.readings
    }
}

#[test]
fn sparse_hours_become_a_day_and_days_a_span_once_those_are_over() {
    let meters = Meters::new();
    (0..DAY + 2).for_each(|hour| meters.flush(hour..hour + 1, 6));
    meters.compact_at(DAY - 1);
    assert_eq!(meters.widths(), [Width::Hour; DAY as usize + 2]);
    meters.compact_at(DAY + 2);
    assert_eq!(meters.widths(), [Width::Day, Width::Hour, Width::Hour]);
    meters.compact_at(SPAN);
    assert_eq!(meters.widths(), [Width::Span]);
    assert_eq!(meters.count(Accuracy::Exact), 2 * 6 * (DAY as u64 + 2));
}

#[test]
fn widening_stops_where_blocks_are_large() {
    for (per_hour, expected) in [(60, vec![Width::Day; 2]), (600, vec![Width::Hour; 48])] {
        let meters = Meters::new();
        (0..2 * DAY).for_each(|hour| meters.flush(hour..hour + 1, per_hour));
        meters.compact_at(SPAN);
        assert_eq!(meters.widths(), expected);
    }
}

#[test]
fn a_late_reading_does_not_rewrite_its_span_until_many_have_come() {
    let meters = Meters::new();
    meters.flush(0..SPAN, 6);
    assert_eq!(meters.widths(), [Width::Span]);
    let all = meters.count(Accuracy::Exact);
    for hour in [5, 300, 700] {
        meters.flush(hour..hour + 1, 1);
        meters.compact_at(SPAN);
    }
    assert_eq!([Accuracy::Estimate, Accuracy::Exact].map(|it| meters.count(it)), [all + 6, all]);
    meters.flush(0..2 * DAY, 6);
    meters.compact_at(SPAN);
    assert_eq!(meters.count(Accuracy::Estimate), all);
}

#[test]
fn a_small_wide_run_over_dense_hours_is_split_and_merged_into_them() {
    let meters = Meters::new();
    (0..3).for_each(|hour| meters.flush(hour..hour + 1, 1200));
    meters.flush(0..4, 60);
    assert_eq!(meters.widths(), [Width::Day]);
    meters.compact_at(SPAN);
    assert_eq!(meters.widths(), [Width::Hour; 4]);
    assert_eq!(meters.count(Accuracy::Estimate), 2 * (3 * 1200 + 60));
}

#[test]
fn expiry_counts_by_the_hour_and_rewrites_a_span_only_now_and_then() {
    let meters = Meters::new();
    meters.flush(0..SPAN, 6);
    let hours = |count: i32| 12 * count as u32;
    for (first_kept, first_stored) in [(10, 0), (11, 0), (200, 200), (201, 200), (SPAN, SPAN)] {
        meters.expire(first_kept + 50, first_kept);
        assert_eq!(meters.count(Accuracy::Exact), u64::from(hours(SPAN - first_kept)));
        assert_eq!(meters.stored(), (hours(SPAN - first_stored), 0));
    }
}

#[test]
fn a_day_that_outweighs_its_summaries_expires_by_the_hour() {
    let meters = Meters::new();
    meters.flush(0..DAY, 360);
    assert_eq!(meters.widths(), [Width::Day]);
    for raw in [5, 6] {
        meters.expire(raw, 0);
        assert_eq!(meters.stored(), (720 * (DAY - raw) as u32, 720 * raw as u32));
    }
}

#[test]
fn a_wide_run_that_is_flushed_during_expiry_keeps_its_later_readings() {
    let meters = Meters::new();
    (0..4).for_each(|hour| meters.flush(hour..hour + 1, 1200));
    meters.replica.expire(COLLECTION, Expiry { raw: Hour(4), summaries: Hour(0) });
    meters.flush(0..0, 1);
    let is_flushed = Cell::new(false);
    let flush_once = || {
        if !is_flushed.replace(true) {
            meters.flush(6..12, 360);
        }
        false
    };
    let now = Now { instant: Instant::now(), hour: Hour(12) };
    meters.replica.compact(Effort::Idle, now, &flush_once).expect("a compaction");
    assert_eq!(meters.stored(), (2 * 6 * 360, 2 * 4 * 1200));
}
