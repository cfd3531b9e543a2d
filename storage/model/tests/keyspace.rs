//! Every shard key's key space: points, the regions between them, and the chunk map over it.

#![allow(clippy::unwrap_used)]

use bson::{Binary, Bson, DateTime, doc, spec::BinarySubtype};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sonde_model::{
    ChunkMap, DeviceSet, HOUR_NANOS, Hour, KeyRange, Point, ReadingsSpec, Region, ShardId,
    ShardKey, TimeRange,
};

const HOURS: std::ops::Range<i32> = -2..3;

fn spec(shard_key: ShardKey) -> ReadingsSpec {
    ReadingsSpec {
        device_fields: vec!["region".into(), "id".into()],
        shard_key,
        ..Default::default()
    }
}

fn devices() -> Vec<[Bson; 2]> {
    let ids = || [Bson::Int32(7), "".into(), "a".into(), "\u{7f}bc".into()];
    ["eu", "us"].into_iter().flat_map(|region| ids().map(|id| [region.into(), id])).collect()
}

/// Points of device-hours, the shorter ones that cuts make, and those that users write.
fn bounds(spec: &ReadingsSpec) -> Vec<Point> {
    let keys = devices().into_iter().map(|device| spec.devices_with(&device).min);
    let points =
        keys.flat_map(|key| HOURS.map(move |h| spec.shard_key.point(key.as_bytes(), Hour(h))));
    let mut points: Vec<_> = points.map(|point| (point, 1)).collect();
    points.sort();
    let cuts =
        (1..10).filter_map(|tenth| spec.shard_key.split_point(&points, f64::from(tenth) / 10.0));
    let written = [
        doc! {"region": "eu"},
        doc! {"region": "eu", "id": Bson::MaxKey},
        doc! {"region": "us", "id": "a", "timestamp": Bson::MaxKey},
        doc! {"timestamp": DateTime::from_millis(0), "region": Bson::MaxKey},
    ];
    let written = written.iter().filter_map(|bound| spec.point(bound).ok());
    let ends = [Point::min(), Point::max()];
    cuts.chain(written).chain(ends).chain(points.iter().map(|it| it.0.clone())).collect()
}

#[test]
fn a_bound_reads_back_as_it_is_shown() {
    for spec in ShardKey::ALL.map(spec) {
        for point in bounds(&spec) {
            let shown = spec.bound(&point);
            assert_eq!(spec.point(&shown).unwrap(), point, "{shown} under {:?}", spec.shard_key);
        }
    }
    let spec = spec(ShardKey::DeviceAndTime);
    for bad in [doc! {}, doc! {"id": 1}, doc! {"x": 1}, doc! {"region": 1, "id": 1, "timestamp": 1}]
    {
        assert!(spec.point(&bad).unwrap_err().to_string().contains("region, id, timestamp"));
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_regions_devices_are_those_whose_points_it_holds(
        key in prop::sample::select(&ShardKey::ALL[..]),
        picks in prop::collection::vec(any::<[prop::sample::Index; 2]>(), 1..4),
        (first, more) in (HOURS, 0..2i32),
    ) {
        let (spec, last) = (spec(key), (first + more).min(HOURS.end - 1));
        let bounds = bounds(&spec);
        let range = |[min, max]: &[prop::sample::Index; 2]| {
            KeyRange { min: min.get(&bounds).clone(), max: max.get(&bounds).clone() }
        };
        let region = Region::new(key, picks.iter().map(range).collect());
        let time = TimeRange { first: Hour(first).start(), last: Hour(last).start() + HOUR_NANOS - 1 };
        for device in devices() {
            let one = spec.devices_with(&device);
            let (device, targets) = (one.min.as_bytes(), spec.ranges(&DeviceSet::new(vec![one.clone()]), time));
            for hour in HOURS.map(Hour) {
                let point = key.point(device, hour);
                let is_held = region.ranges().iter().any(|range| range.contains(&point));
                prop_assert_eq!(region.devices(hour).contains(device), is_held);
                prop_assert!(!is_held || region.devices_ever().contains(device));
                if (first..=last).contains(&hour.0) {
                    prop_assert!(is_held || !region.devices_throughout(time).contains(device));
                    prop_assert!(targets.iter().any(|range| range.contains(&point)));
                    prop_assert!(spec.ranges(&DeviceSet::all(), time).iter().any(|it| it.contains(&point)));
                }
            }
        }
    }
}

#[test]
fn a_cut_falls_between_devices_unless_one_device_outweighs_the_rest() {
    let spec = ReadingsSpec::default();
    let history = |device: i32, weight| {
        let key = spec.devices_with(&[device.into()]).min;
        (0..10).map(move |hour| (ShardKey::DeviceAndTime.point(key.as_bytes(), Hour(hour)), weight))
    };
    let median =
        |points: Vec<_>| spec.shard_key.split_point(&points, 0.5).map(|cut| spec.bound(&cut));
    let even = (0..21).flat_map(|device| history(device, 1)).collect();
    assert_eq!(median(even).unwrap().get("timestamp"), Some(&Bson::MinKey));
    let inside = doc! {"deviceId": 1, "timestamp": DateTime::from_millis(5 * 3_600_000)};
    assert_eq!(median(history(0, 1).chain(history(1, 100)).collect()), Some(inside));
    assert_eq!(median(history(0, 1).take(1).collect()), None);
}

#[test]
fn a_map_targets_whole_chunks_once() {
    let point = |id: i32| ReadingsSpec::default().devices_with(&[id.into()]);
    let between = |from, to| KeyRange { min: point(from).min, max: point(to).min };
    let mut map = ChunkMap::new(&[point(10).min], 1, |_| ShardId(0));
    map.split(&point(20).min, 2);
    map.reassign(&between(10, 20), ShardId(1), 3);
    assert_eq!(map.target(&[point(11), point(12)]), [(ShardId(1), vec![between(10, 20)])]);
    assert_eq!(map.target(&[KeyRange::all()])[0].1.len(), 2);
    assert_eq!(Vec::from_iter(map.chunks().iter().map(|chunk| chunk.stamp)), [1, 3, 2]);
}

#[test]
fn a_range_is_stored_as_binary_bounds() {
    let binary = |bytes: &[u8]| Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() };
    let stored = doc! { "min": binary(&[]), "max": binary(&[0xff]) };
    assert_eq!(bson::serialize_to_vec(&KeyRange::all()).unwrap(), stored.to_vec().unwrap());
    assert!(bson::deserialize_from_slice::<KeyRange>(&stored.to_vec().unwrap()).unwrap().is_all());
    assert!(bson::deserialize_from_document::<KeyRange>(stored).unwrap().is_all());
}
