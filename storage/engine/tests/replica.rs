//! Single behaviours of a replica, and its decoder on damaged input.

#![allow(clippy::disallowed_methods)]

use std::time::{Duration, Instant};

use bson::{DateTime, Document, bson, doc};
use rand::prelude::*;
use sonde_engine::{
    Accuracy, DataStats, Effort, Now, Replica, Resources, decode_batch, encode_batch,
};
use sonde_model::OnConflict::{Keep, Merge};
use sonde_model::{Batch, BatchBuilder, CollectionId, KeyRange, ReadingsSpec, TimeRange, key};
use sonde_model::{DeviceSet, Expiry, Hour, Region, ShardKey};
use tempfile::TempDir;

const COLLECTION: CollectionId = CollectionId(0);

fn open(folder: &TempDir) -> Replica {
    Replica::open(folder.path(), &Resources::new(1 << 20)).expect("a replica")
}

fn now() -> Now {
    Now { instant: Instant::now(), hour: Hour(1_000_000) }
}

fn flush(replica: &Replica) {
    replica.flush(replica.freeze(), b"state").expect("a flush");
}

fn totals(replica: &Replica) -> DataStats {
    let all = [KeyRange::all()];
    replica.range_stats(COLLECTION, ShardKey::Device, &all, Accuracy::Exact).expect("stats")[0]
        .totals
}

/// Readings of one device at one time.
fn batch(values: &[Document]) -> Batch {
    let (mut builder, spec) = (BatchBuilder::default(), ReadingsSpec::default());
    for values in values {
        let mut reading = doc! {"deviceId": "a", "timestamp": DateTime::from_millis(0)};
        reading.extend(values.clone());
        builder.push_document(&reading, 0, &spec).expect("a reading");
    }
    builder.finish(spec.shard_key)
}

#[test]
fn only_changed_values_count_as_overwrites_wherever_the_copies_are() {
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    let counts = || (totals(&replica).readings, totals(&replica).overwrites);
    replica.write_readings(
        COLLECTION,
        Merge,
        &batch(&[doc! {"t": 10, "_id": 1}, doc! {"t": 10, "_id": 2}]),
    );
    replica.write_readings(COLLECTION, Merge, &batch(&[doc! {"h": 40}]));
    assert_eq!(counts(), (1, 0));
    flush(&replica);
    replica.write_readings(COLLECTION, Merge, &batch(&[doc! {"t": 4}]));
    assert_eq!(counts(), (1, 1));
    flush(&replica);
    assert_eq!(counts(), (1, 1));
    replica.compact(Effort::Full, now(), &|| false).unwrap();
    assert_eq!(counts(), (1, 1));
}

#[test]
fn a_replacement_counts_as_an_overwrite_only_of_the_readings_that_it_lacks() {
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    let counts = || (totals(&replica).readings, totals(&replica).overwrites);
    replica.write_readings(COLLECTION, Keep, &batch(&[doc! {"t": 10}, doc! {"h": 40}]));
    flush(&replica);
    assert_eq!(counts(), (2, 0));
    for part in [doc! {"h": 40}, doc! {"t": 11}] {
        replica.write_readings(COLLECTION, Keep, &batch(&[part]).into_replacing_import(1));
    }
    assert_eq!(counts(), (2, 1));
}

#[test]
fn documents_replace_by_id_and_a_snapshot_keeps_its_own() {
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    let put = |id, text: &str| {
        replica.write_documents(COLLECTION, vec![(key::of(&id), Some(text.into()))])
    };
    let texts = |snapshot: &sonde_engine::Snapshot| -> Vec<u8> {
        snapshot.documents(COLLECTION, &KeyRange::all()).flat_map(Result::unwrap).collect()
    };
    put(bson!(2), "b");
    put(bson!("z"), "z");
    flush(&replica);
    put(bson!(1), "a");
    let before = replica.snapshot();
    put(bson!(2.0), "B");
    put(bson!(1), "A");
    assert_eq!(texts(&before), b"abz");
    assert_eq!(texts(&replica.snapshot()), b"ABz");
    flush(&replica);
    assert_eq!(texts(&before), b"abz");
    assert_eq!(texts(&replica.snapshot()), b"ABz");
}

#[test]
fn a_dropped_collection_leaves_nothing_and_spares_its_neighbour() {
    let (folder, neighbour) = (TempDir::new().unwrap(), CollectionId(1));
    let replica = open(&folder);
    for collection in [COLLECTION, neighbour] {
        replica.write_readings(collection, Merge, &batch(&[doc! {"t": 1}]));
    }
    flush(&replica);
    replica.drop_collection(COLLECTION);
    flush(&replica);
    drop(replica);
    let replica = open(&folder);
    assert_eq!(totals(&replica), DataStats::default());
    assert_eq!(replica.snapshot().periods(neighbour, TimeRange::ALL).unwrap().len(), 1);
}

#[test]
fn the_device_index_grows_across_pages_and_flushes() {
    let (folder, spec) = (TempDir::new().unwrap(), ReadingsSpec::default());
    let replica = open(&folder);
    // Each hour brings devices that fall between the earlier ones.
    for hour in 0..3 {
        let mut builder = BatchBuilder::default();
        for device in (0..15_000).filter(|device| device % 3 == hour || device % 1000 == 0) {
            let reading = doc! {"deviceId": device, "timestamp": null};
            builder.push_document(&reading, Hour(hour).start(), &spec).unwrap();
        }
        replica.write_readings(COLLECTION, Merge, &builder.finish(spec.shard_key));
        flush(&replica);
    }
    let hours = |devices: &DeviceSet| -> Vec<(i32, i32)> {
        let device_index = replica.snapshot().device_index(COLLECTION, devices).unwrap();
        device_index.iter().map(|(_, first, last)| (first.0, last.0)).collect()
    };
    let expected = (0..15_000).map(|n| if n % 1000 == 0 { (0, 2) } else { (n % 3, n % 3) });
    assert_eq!(hours(&DeviceSet::all()), expected.collect::<Vec<_>>());
    let some = [4, 9000, 14_999].map(|device| spec.devices_with(&[bson!(device)]));
    assert_eq!(hours(&DeviceSet::new(some.into())), [(1, 1), (0, 2), (2, 2)]);
}

#[test]
fn a_damaged_batch_is_refused_or_safe_to_store() {
    let readings =
        [doc! {"t": 1.5, "s": "ok"}, doc! {"t": [1], "m": {"x": 2}}, doc! {"t": f64::NAN}];
    let sound = encode_batch(&batch(&readings));
    let (mut rng, mut refused) = (StdRng::seed_from_u64(1), 0);
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    for _ in 0..5000 {
        let mut bytes = sound.clone();
        for _ in 0..rng.random_range(1..4) {
            bytes[rng.random_range(0..sound.len())] =
                rng.random_range(0..12) * rng.random_range(1..23);
        }
        match decode_batch(&bytes).ok().filter(|b| b.validate(&ReadingsSpec::default()).is_ok()) {
            Some(batch) => replica.write_readings(COLLECTION, Merge, &batch),
            None => refused += 1,
        }
    }
    assert!((1..5000).contains(&refused));
    let before = totals(&replica).readings;
    flush(&replica);
    replica.write_readings(COLLECTION, Merge, &batch(&readings));
    assert_eq!(totals(&replica).readings, before);
}

#[test]
fn a_few_bytes_cannot_claim_millions_of_devices() {
    let (count, zeros) = ([0x80, 0x80, 0x80, 0x10], [5, 65, 0, 0x80, 0x80, 0x10]);
    let error = decode_batch(&[&[1, 1][..], &count, &[0], &zeros, &zeros].concat()).unwrap_err();
    assert!(error.to_string().contains("more entries"), "{error}");
}

#[test]
fn a_large_head_leaves_its_memory_and_none_of_its_readings_to_the_next() {
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    let wide = batch(&vec![doc! {"t": 1, "u": 2, "v": 3, "w": 4}; 1000]);
    let fill = |rounds: std::ops::Range<i64>| {
        for round in rounds {
            let time = (0..1000).map(|nth| 1000 * round + nth).collect();
            replica.write_readings(COLLECTION, Merge, &Batch { time, ..wide.clone() });
        }
    };
    fill(0..650);
    let full = replica.head_load().active_bytes;
    flush(&replica);
    assert_eq!(replica.head_load().spare_bytes, full);

    replica.write_readings(COLLECTION, Merge, &batch(&[doc! {"t": 9, "other": 1}]));
    let load = replica.head_load();
    assert_eq!((load.active_rows, load.held_bytes()), (1, full));
    let stats = totals(&replica);
    assert_eq!((stats.readings, stats.overwrites), (650_000, 1));

    fill(650..1300);
    flush(&replica);
    replica.release_spare();
    assert_eq!(replica.head_load().held_bytes(), 0);
    assert_eq!(totals(&replica).readings, 1_300_000);
}

#[test]
fn a_full_compaction_forgets_the_name_of_a_device_that_has_nothing_left() {
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    let readings = batch(&["a", "b", "c"].map(|device| doc! {"deviceId": device}));
    replica.write_readings(COLLECTION, Keep, &readings);
    let erased = KeyRange::with_prefix(key::of(&bson!("b")));
    replica.delete_region(COLLECTION, Region::new(ShardKey::Device, vec![erased]));
    flush(&replica);
    replica.compact(Effort::Full, now(), &|| false).unwrap();
    let device_index = replica.snapshot().device_index(COLLECTION, &DeviceSet::all()).unwrap();
    let named = Vec::from_iter(device_index.iter().map(|entry| entry.0.to_vec()));
    assert_eq!(named, ["a", "c"].map(|device| key::of(&device.into())));
}

#[test]
fn state_pages_count_from_their_flush_and_go_with_their_collection() {
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    let pages = || replica.flushed_state_pages(COLLECTION).unwrap();
    replica.write_state_page(COLLECTION, b"2", Some(b"two".into()));
    replica.write_state_page(COLLECTION, b"1", Some(b"one".into()));
    let frozen = replica.freeze();
    replica.write_state_page(COLLECTION, b"1", None);
    assert!(pages().is_empty());
    replica.flush(frozen, b"state").unwrap();
    assert_eq!(pages(), [b"one", b"two"]);
    flush(&replica);
    assert_eq!(pages(), [b"two"]);
    replica.drop_collection(COLLECTION);
    flush(&replica);
    assert!(pages().is_empty());
}

#[test]
fn a_busy_replica_merges_an_hour_once_it_has_gained_nothing_for_two_minutes() {
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    let start = Instant::now();
    let copies_after_compacting_at = |seconds| {
        replica
            .compact(
                Effort::Busy,
                Now { instant: start + Duration::from_secs(seconds), ..now() },
                &|| false,
            )
            .unwrap();
        let all = [KeyRange::all()];
        let stats = replica.range_stats(COLLECTION, ShardKey::Device, &all, Accuracy::Estimate);
        stats.unwrap()[0].totals.readings
    };
    for (seconds, copies) in [(0, 1), (100, 2), (200, 3)] {
        replica.write_readings(COLLECTION, Keep, &batch(&[doc! {"t": 1}]));
        flush(&replica);
        assert_eq!(copies_after_compacting_at(seconds), copies);
    }
    assert_eq!([320, 321].map(copies_after_compacting_at), [3, 1]);
}

#[test]
fn the_stats_follow_expiry() {
    let folder = TempDir::new().unwrap();
    let replica = open(&folder);
    for hour in 0..3 {
        let time = vec![Hour(hour).start()];
        replica.write_readings(COLLECTION, Keep, &Batch { time, ..batch(&[doc! {"t": 1}]) });
    }
    assert_eq!(totals(&replica).readings, 3);
    // An hour that has only its summaries still counts.
    for (raw, summaries, left) in [(2, 0, 3), (2, 1, 2), (3, 3, 0)] {
        replica.expire(COLLECTION, Expiry { raw: Hour(raw), summaries: Hour(summaries) });
        flush(&replica);
        replica.compact(Effort::Busy, now(), &|| false).unwrap();
        assert_eq!(totals(&replica).readings, left);
    }
}
