//! A replica against a simple model, under duplicates, corrections, late data, deletes, flushes,
//! compactions and restarts in seeded random order. The seed also picks the shard key and the
//! conflict rule.

#![allow(clippy::disallowed_methods)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use bson::{Bson, DateTime, Document, bson, doc};
use rand::prelude::*;
use sonde_engine::{Accuracy, Effort, Now, Replica, Resources, decode_batch, encode_batch};
use sonde_model::{
    BatchBuilder, CollectionId, DeviceSet, HOUR_NANOS, Hour, Kind, MILLI_NANOS, Path,
};
use sonde_model::{KeyRange, OnConflict, Point, Region, ShardKey};
use sonde_model::{Projection, ReadingsSpec, Sum, TimeRange, Width, key, order};
use tempfile::TempDir;

const COLLECTION: CollectionId = CollectionId(7);
const START: i64 = 1_718_452_800_000 * MILLI_NANOS;

/// A device's key and a time.
type Identity = (Vec<u8>, i64);
type Model = BTreeMap<Identity, Vec<Document>>;

/// Documents merge field by field, at every level; anything else is replaced.
fn merge(older: &mut Document, newer: &Document) {
    for (name, value) in newer {
        match (older.get_mut(name), value) {
            (Some(Bson::Document(old)), Bson::Document(new)) if !new.is_empty() => merge(old, new),
            _ => drop(older.insert(name, value.clone())),
        }
    }
}

/// What readings that are equal under `keep` have in common.
fn essence(reading: &Document) -> Vec<u8> {
    let mut reading = reading.clone();
    reading.remove("_id");
    let mut reading = Bson::from(reading);
    sonde_model::value::sort_keys(&mut reading);
    key::of(&reading)
}

fn add(stored: &mut Vec<Document>, mut reading: Document, rule: OnConflict) {
    if let (OnConflict::Merge, Some(older)) = (rule, stored.first_mut()) {
        reading.remove("_id");
        merge(older, &reading);
    } else if stored.iter().all(|older| essence(older) != essence(&reading)) {
        stored.push(reading);
    }
}

/// Each reading with its device and time.
fn readings(model: &Model) -> impl Iterator<Item = (&Identity, &Document)> {
    model.iter().flat_map(|(identity, all)| all.iter().map(move |reading| (identity, reading)))
}

/// How a run's data is spread.
struct Workload {
    devices: i32,
    /// How many different times there are, and how far apart.
    times: i64,
    step: i64,
    batch: usize,
    /// A batch covers all times, halved fewer than this many times.
    narrowing: u32,
    /// The chance that a reading is not like the others.
    odd: f64,
    /// A constant this long makes segments short, so that devices span several.
    padding: usize,
}

fn odd_value(rng: &mut StdRng) -> Bson {
    let values = [
        bson!(25),
        bson!(i64::MAX),
        bson!(i64::MIN),
        bson!(f64::NAN),
        bson!(-0.0),
        bson!(f64::INFINITY),
        bson!(rng.random::<f64>()),
        bson!("broken"),
        bson!(null),
        bson!(true),
        bson!([1, "a"]),
        bson!({}),
        bson!({"x": rng.random_range(0..3)}),
        bson!({"y": {"z": 1.5}, "a.b": 2}),
        DateTime::from_millis(5).into(),
    ];
    values[rng.random_range(0..values.len())].clone()
}

fn reading(rng: &mut StdRng, workload: &Workload) -> (i64, Document) {
    reading_within(rng, workload, 0..workload.times)
}

fn reading_within(rng: &mut StdRng, workload: &Workload, times: Range<i64>) -> (i64, Document) {
    let device = rng.random_range(0..workload.devices);
    let time = START + (rng.random_range(times) - 3) * workload.step;
    let mut reading = doc! {
        "deviceId": if device % 3 == 0 { bson!(device) } else { bson!(format!("sensor-{device}")) },
        "timestamp": DateTime::from_millis(time.div_euclid(MILLI_NANOS)),
        "t": f64::from(rng.random_range(-500..4000)) / 100.0,
        "n": rng.random_range(0..1000),
        "building": format!("b{}", device / 2),
    };
    if workload.padding > 0 {
        reading.insert("padding", format!("{}{time}", "x".repeat(workload.padding)));
    }
    while rng.random_bool(workload.odd) {
        match rng.random_range(0..6) {
            0 => drop(reading.remove("t")),
            1 => drop(reading.insert("extra", odd_value(rng))),
            2 => drop(reading.insert("_id", rng.random_range(0..3))),
            3 if device % 3 == 0 => drop(reading.insert("deviceId", f64::from(device))),
            _ => drop(reading.insert("t", odd_value(rng))),
        }
    }
    (time, reading)
}

fn identity(key: ShardKey, time: i64, reading: &Document) -> Identity {
    (key.device_key(&key::of(reading.get("deviceId").expect("a device"))), time)
}

/// Some of the pieces of a line that is cut at random, in order. They may touch.
fn ranges(rng: &mut StdRng, key: ShardKey, workload: &Workload) -> Vec<KeyRange> {
    let mut cuts = vec![Point::min(), Point::max()];
    for _ in 0..rng.random_range(0..5) {
        let (time, reading) = reading(rng, workload);
        let (device, hour) = (identity(key, time, &reading).0, Hour::of(time));
        cuts.push(match (key, rng.random_bool(0.3)) {
            (ShardKey::DeviceAndTime, true) => Point::from_bytes(&device),
            (ShardKey::Time, true) => key.point(&[], hour),
            _ => key.point(&device, hour),
        });
    }
    cuts.sort();
    cuts.dedup();
    let pieces =
        cuts.windows(2).map(|ends| KeyRange { min: ends[0].clone(), max: ends[1].clone() });
    pieces.filter(|_| rng.random_bool(0.6)).collect()
}

fn lies_in(ranges: &[KeyRange], key: ShardKey, (device, time): &Identity) -> bool {
    let point = key.point(device, Hour::of(*time));
    ranges.iter().any(|range| range.contains(&point))
}

/// Per device and division of time: the readings, then `t`'s numbers as a count, least, greatest and sum.
#[derive(Debug, Default)]
struct Stats {
    readings: u32,
    count: u32,
    extremes: Vec<Bson>,
    whole: i128,
    real: f64,
}

impl Stats {
    fn add(&mut self, count: u32, min: Bson, max: Bson, sum: Sum) {
        self.count += count;
        self.extremes.extend([min, max]);
        self.extremes.sort_by(order::compare);
        self.extremes.drain(1..self.extremes.len() - 1);
        match sum {
            Sum::Whole(sum) => self.whole += sum,
            Sum::Real(sum) => self.real += sum,
            Sum::NotNumeric => panic!("a number has no sum"),
        }
    }

    fn matches(&self, other: &Self) -> bool {
        let is_close = order::compare_doubles(self.real, other.real).is_eq()
            || (self.real - other.real).abs() < 1e-6;
        (self.readings, self.count, self.whole) == (other.readings, other.count, other.whole)
            && order::compare(&bson!(&self.extremes), &bson!(&other.extremes)).is_eq()
            && is_close
    }
}

fn model_stats(model: &Model, width: Width) -> BTreeMap<Identity, Stats> {
    let mut all = BTreeMap::<_, Stats>::new();
    for ((device, time), reading) in readings(model) {
        let stats = all.entry((device.clone(), width.start(*time))).or_default();
        stats.readings += 1;
        let (value, sum) = match reading.get("t") {
            Some(value @ Bson::Double(number)) => (value, Sum::Real(*number)),
            Some(value @ Bson::Int32(number)) => (value, Sum::Whole((*number).into())),
            Some(value @ Bson::Int64(number)) => (value, Sum::Whole((*number).into())),
            _ => continue,
        };
        stats.add(1, value.clone(), value.clone(), sum);
    }
    all
}

/// Once there have been deletes, or within a region, the device index may say too much.
fn check(
    replica: &Replica,
    model: &Model,
    (devices, region): (&DeviceSet, Option<Region>),
    has_erased: bool,
) -> sonde_engine::Result<()> {
    let mut model = model.clone();
    model.retain(|id, _| {
        devices.contains(&id.0) && region.iter().all(|it| lies_in(it.ranges(), it.key(), id))
    });
    let is_index_exact = !has_erased && region.is_none();
    let snapshot = region.into_iter().fold(replica.snapshot(), |all, region| all.within(region));
    let only_t = Projection::Only(vec![Path::dotted("t")]);
    let periods = snapshot.periods(COLLECTION, TimeRange::ALL)?;
    let scan =
        |period, projection| snapshot.scan(COLLECTION, period, devices, TimeRange::ALL, projection);
    let mut spans = BTreeMap::new();
    for (device, hour) in model.keys().map(|(device, time)| (&device[..], Hour::of(*time))) {
        spans.entry(device).or_insert((device, hour, hour)).2 = hour;
    }
    let index = snapshot.device_index(COLLECTION, devices)?;
    for &(device, first, last) in spans.values() {
        assert!(index.iter().any(|entry| entry.0 == device && entry.1 <= first && last <= entry.2));
    }
    assert!(!is_index_exact || index.iter().eq(spans.into_values()));

    let mut raw = Model::new();
    for &period in &periods {
        for blocks in scan(period, &Projection::All)? {
            let blocks = blocks?;
            let batch = blocks.read(&Vec::from_iter(0..blocks.len() as u32), &Projection::All)?;
            for row in 0..batch.len() {
                let (device, time) = batch.identity(row);
                raw.entry((device.to_vec(), time)).or_default().push(batch.document(row));
            }
        }
    }
    assert!(raw.keys().eq(model.keys()));
    for (got, expected) in raw.values().zip(model.values()) {
        // Bytes show types and the order of fields, and have NaN equal to itself.
        let bytes = |all: &[Document]| {
            let mut bytes = Vec::from_iter(all.iter().map(|it| it.to_vec().ok()));
            bytes.sort();
            bytes
        };
        assert!(bytes(got) == bytes(expected), "{got:?} is not {expected:?}");
    }

    for width in [Width::Span, Width::Day, Width::Hour, Width::Bucket] {
        let mut stats = BTreeMap::<Identity, Stats>::new();
        for blocks in periods.iter().flat_map(|&period| scan(period, &only_t).expect("a scan")) {
            let blocks = blocks?;
            let summaries = blocks.summaries(width, &only_t)?;
            for entry in 0..summaries.len() {
                let device = blocks.device(summaries.device[entry] as usize).to_vec();
                let stats =
                    stats.entry((device, width.start(summaries.first_time[entry]))).or_default();
                stats.readings += summaries.readings[entry];
                for column in summaries.columns.iter().filter(|c| c.field.path.joined() == "t") {
                    let kind: Kind = column.field.kind;
                    let value = |cell| kind.value(cell, &column.dictionary).expect("a number");
                    if let Some(s) = column.get(entry).filter(|_| kind.is_number()) {
                        stats.add(s.count, value(s.min), value(s.max), s.sum);
                    }
                }
            }
        }
        let expected = model_stats(&model, width);
        assert!(stats.keys().eq(expected.keys()));
        for (got, expected) in stats.values().zip(expected.values()) {
            assert!(got.matches(expected), "{width:?}: {got:?} is not {expected:?}");
        }
    }
    Ok(())
}

fn check_stats(
    replica: &Replica,
    model: &Model,
    key: ShardKey,
    ranges: &[KeyRange],
) -> sonde_engine::Result<()> {
    let count = |range| readings(model).filter(|it| lies_in(range, key, it.0)).count() as u64;
    let expected: Vec<u64> = ranges.chunks(1).map(count).collect();
    let estimates = replica.range_stats(COLLECTION, key, ranges, Accuracy::Estimate)?;
    let exact = replica.range_stats(COLLECTION, key, ranges, Accuracy::Exact)?;
    assert_eq!(Vec::from_iter(exact.iter().map(|stats| stats.totals.readings)), expected);
    for (stats, readings) in estimates.iter().zip(expected) {
        assert!(readings <= stats.totals.readings && stats.steady_bytes.min(1) == readings.min(1));
        assert_eq!(stats.totals.readings == 0, readings == 0);
        assert!(readings > 0 || stats.totals.bytes == 0);
    }
    Ok(())
}

/// What a Raft log would hold.
enum Entry {
    Write(Vec<u8>),
    Erase(Region),
}

impl Entry {
    fn apply(&self, replica: &Replica, rule: OnConflict) -> sonde_engine::Result<()> {
        match self {
            Self::Write(batch) => replica.write_readings(COLLECTION, rule, &decode_batch(batch)?),
            Self::Erase(region) => replica.delete_region(COLLECTION, region.clone()),
        }
        Ok(())
    }
}

fn run(seed: u64, workload: &Workload, steps: usize) -> sonde_engine::Result<()> {
    println!("seed {seed}");
    let mut rng = StdRng::seed_from_u64(seed);
    let (folder, resources) = (TempDir::new().expect("a folder"), Resources::new(8 << 20));
    let mut replica = Replica::open(folder.path(), &resources)?;
    let key = ShardKey::ALL[seed as usize % ShardKey::ALL.len()];
    let (spec, mut model) = (ReadingsSpec { shard_key: key, ..Default::default() }, Model::new());
    let rule = if seed.is_multiple_of(2) { OnConflict::Keep } else { OnConflict::Merge };
    // A frozen head goes with how much of the log it has.
    let (mut log, mut frozen) = (Vec::<Entry>::new(), None);
    // These seldom change, so that what the cache of stats keeps is put to use.
    let (mut counted, mut has_erased) = (ranges(&mut rng, key, workload), false);
    for _ in 0..steps {
        match rng.random_range(0..15) {
            0..6 => {
                let (mut builder, replaces) = (BatchBuilder::default(), rng.random_bool(0.1));
                // Batches of a short time make narrow runs, and the others wide ones.
                let length = (workload.times >> rng.random_range(0..workload.narrowing)).max(1);
                let first = rng.random_range(0..=workload.times - length);
                for _ in 0..rng.random_range(1..=workload.batch) {
                    let (time, mut reading) =
                        reading_within(&mut rng, workload, first..first + length);
                    let stored = model.entry(identity(key, time, &reading)).or_default();
                    if let Some(older) = stored.choose(&mut rng).filter(|_| rng.random_bool(0.3)) {
                        let mut fields = Vec::from_iter(older.clone());
                        fields.reverse();
                        reading = fields.into_iter().collect();
                    }
                    builder.push_document(&reading, time, &spec).expect("a reading");
                    if replaces {
                        stored.clear();
                    }
                    add(stored, reading, rule);
                }
                let batch = builder.finish(spec.shard_key);
                let bytes = encode_batch(&if replaces { batch.into_replacements() } else { batch });
                decode_batch(&bytes)?.validate(&spec).expect("a valid batch");
                log.push(Entry::Write(bytes));
                log[log.len() - 1].apply(&replica, rule)?;
            }
            6 => frozen = Some((replica.freeze(), log.len())),
            7 | 8 => {
                let (head, index) = frozen.take().unwrap_or_else(|| (replica.freeze(), log.len()));
                replica.flush(head, &index.to_le_bytes())?;
            }
            9 => {
                let effort = [Effort::Busy, Effort::Idle, Effort::Idle, Effort::Full]
                    [rng.random_range(0..4)];
                // The wall clock may be anywhere among the readings, so that some periods are not over.
                let hour =
                    Hour::of(START + rng.random_range(0..3 * workload.times) * workload.step);
                replica.compact(effort, Now { instant: Instant::now(), hour }, &|| false)?;
            }
            10 => {
                drop(replica);
                (replica, frozen) = (Replica::open(folder.path(), &resources)?, None);
                let state =
                    replica.flushed_state()?.map(|state| state.try_into().expect("an index"));
                for entry in &log[state.map_or(0, usize::from_le_bytes)..] {
                    entry.apply(&replica, rule)?;
                }
            }
            11 => {
                let erased = ranges(&mut rng, key, workload);
                model.retain(|id, _| !lies_in(&erased, key, id));
                log.push(Entry::Erase(Region::new(key, erased)));
                log[log.len() - 1].apply(&replica, rule)?;
                has_erased = true;
            }
            12 => {
                let kept = counted.iter().filter(|_| rng.random()).cloned().collect::<Vec<_>>();
                counted = KeyRange::without(&ranges(&mut rng, key, workload), &kept);
                counted.extend(kept);
                counted.sort();
            }
            _ => {
                let some = [bson!(0), bson!("sensor-1"), bson!("sensor-5")];
                let some = some.map(|id| spec.devices_with(&[id]));
                for devices in [DeviceSet::new(some.into()), DeviceSet::all()] {
                    let region = Region::new(key, ranges(&mut rng, key, workload));
                    check(&replica, &model, (&devices, Some(region)), has_erased)?;
                    check(&replica, &model, (&devices, None), has_erased)?;
                }
            }
        }
        // Asking for other ranges makes the cache count anew, and not asking lets changes pile up.
        match rng.random_range(0..10) {
            0..2 => check_stats(&replica, &model, key, &[KeyRange::all()])?,
            2..5 => continue,
            _ => {}
        }
        check_stats(&replica, &model, key, &counted)?;
    }
    check(&replica, &model, (&DeviceSet::all(), None), has_erased)
}

const MINUTE: i64 = HOUR_NANOS / 60;

#[test]
fn sparse_readings_that_collide_and_change_type() {
    let workload = Workload {
        devices: 7,
        times: 12,
        step: 13 * MINUTE,
        batch: 40,
        narrowing: 1,
        odd: 0.6,
        padding: 0,
    };
    (0..20).try_for_each(|seed| run(seed, &workload, 70)).unwrap();
}

#[test]
fn readings_dense_enough_for_stored_summaries() {
    for (seed, odd) in [(100, 0.0), (101, 0.001), (102, 0.3)] {
        let workload = Workload {
            devices: 4,
            times: 1500,
            step: MINUTE / 60,
            batch: 2000,
            narrowing: 1,
            odd,
            padding: 0,
        };
        run(seed, &workload, 30).unwrap();
    }
}

#[test]
fn devices_that_span_several_segments() {
    let step = MINUTE / 7 + 1;
    let workload = Workload {
        devices: 3,
        times: 400,
        step,
        batch: 120,
        narrowing: 1,
        odd: 0.1,
        padding: 80_000,
    };
    (200..203).try_for_each(|seed| run(seed, &workload, 24)).unwrap();
}

#[test]
fn hours_days_and_spans_that_lie_over_each_other() {
    let workload = Workload {
        devices: 4,
        times: 500,
        step: 170 * MINUTE,
        batch: 60,
        narrowing: 9,
        odd: 0.2,
        padding: 0,
    };
    (300..330).try_for_each(|seed| run(seed, &workload, 70)).unwrap();
}

#[test]
fn wide_blocks_with_stored_summaries_of_their_days_and_hours() {
    for (seed, step, narrowing) in
        [(400, MINUTE, 1), (401, 8 * MINUTE, 3), (402, MINUTE / 20, 4), (403, MINUTE / 4, 8)]
    {
        let workload = Workload {
            devices: 2,
            times: 6000,
            step,
            batch: 3000,
            narrowing,
            odd: 0.01,
            padding: 0,
        };
        run(seed, &workload, 26).unwrap();
    }
}
