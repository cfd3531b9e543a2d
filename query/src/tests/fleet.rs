//! Many devices in one hour, where summaries are added in bulk, screened for a top k and shared by
//! threads.

use bson::{Bson, DateTime, Document, bson, doc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_cluster::admin;
use sonde_model::{MILLI_NANOS, ReadingsSpec};

use super::{NOON_MILLIS, Store, counts, fleet, is_same, minute, row_wise};

#[tokio::test(flavor = "multi_thread")]
async fn a_fleets_top_k_is_the_row_wise_one() {
    let (mut rng, mut readings) = (StdRng::seed_from_u64(1), Vec::new());
    // Long notes keep the segments short, so that there are many.
    let note = |rng: &mut StdRng| format!("{:01000}", rng.random::<u32>());
    for (round, device) in (0..5).flat_map(|round| (0..3000).map(move |device| (round, device))) {
        let millis = NOON_MILLIS + 600_000 * round;
        let t =
            if device % 997 == 5 { f64::NAN } else { f64::from(rng.random_range(-40..40)) / 4.0 };
        let reading = doc! {
            "deviceId": device, "timestamp": DateTime::from_millis(millis), "t": t,
            "n": rng.random_range(0..9), "note": note(&mut rng),
        };
        readings.push((millis * MILLI_NANOS, reading));
    }
    let store = Store::open(1, Some(ReadingsSpec::default())).await;
    store.write(&readings).await;
    let some =
        bson!([{ "$match": { "deviceId": { "$in": [7, 2999.0, 3000] } } }, { "$count": "n" }]);
    assert_eq!(store.run(&some).await.unwrap(), [doc! { "n": 10 }]);
    admin::compact(&store.node.router()).await.unwrap();

    readings.iter_mut().for_each(|(_, reading)| drop(reading.remove("note")));
    let rows = Vec::from_iter(readings.into_iter().map(|(_, reading)| reading));
    let mut pipelines = Vec::new();
    for (of, order) in [("$avg", -1), ("$avg", 1), ("$max", -1), ("$min", 1), ("$last", -1)] {
        for field in ["$t", "$n"] {
            let group = bson!({ "_id": "$deviceId", "x": { of: field }, "count": { "$sum": 1 } });
            pipelines.push(bson!([{ "$group": group }, { "$sort": { "x": order, "_id": -1 } }, { "$limit": 30 }]));
        }
    }
    pipelines
        .push(bson!([{ "$group": { "_id": null, "n": { "$sum": "$n" }, "t": { "$max": "$t" } } }]));
    for comparison in ["$gt", "$lte"] {
        pipelines.push(bson!([
            { "$match": { "t": { comparison: -9.5 } } }, { "$sort": { "n": -1 } }, { "$limit": 50 },
            { "$project": { "note": 0 } },
        ]));
    }
    for pipeline in pipelines {
        let expected = Bson::from(row_wise(&rows, pipeline.as_array().unwrap()).unwrap());
        let actual = Bson::from(store.run(&pipeline).await.unwrap());
        assert!(is_same(&actual, &expected), "{pipeline}\ngave {actual}\nnot  {expected}");
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_scan_adds_up_and_a_limit_cuts_it_short() {
    let store = fleet(1, 4_000, 60).await;
    let doubled =
        bson!([{ "$group": { "_id": null, "n": { "$sum": { "$add": ["$deviceId", 1] } } } }]);
    let expected = doc! { "_id": null, "n": 60 * (4_000 * 4_001 / 2) };
    assert_eq!(store.run(&doubled).await.unwrap(), [expected]);
    let [read] = counts(&store.explain(&bson!([{ "$limit": 1 }])).await, ["readingsRead"]);
    assert!(read < 240_000, "{read}");
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_thousand_sensors_on_sixteen_shards_send_only_their_best() {
    let (device_fields, time_field) = (vec!["sensorId".into()], "ts".into());
    let spec = ReadingsSpec { device_fields, time_field, ..Default::default() };
    let store = Store::open(16, Some(spec)).await;
    let name = |sensor: i32| format!("sensor-{sensor:05}");
    let one = |sensor: i32, at: i64| {
        let temperature = f64::from(sensor * 7_919 % 10_000) + at as f64;
        let document =
            doc! { "sensorId": name(sensor), "ts": minute(at), "temperature": temperature };
        (minute(at).timestamp_millis() * MILLI_NANOS, document)
    };
    let readings = (0..10_000).flat_map(|sensor| [0, 40, 60].map(|at| one(sensor, at)));
    store.write(&readings.collect::<Vec<_>>()).await;
    let hottest = |mut filter: Document| {
        filter.insert("ts", doc! { "$gte": minute(0), "$lt": minute(60) });
        bson!([
            { "$match": filter },
            { "$group": {
                "_id": "$sensorId", "avgTemp": { "$avg": "$temperature" },
                "maxTemp": { "$max": "$temperature" }, "count": { "$sum": 1 },
            } },
            { "$sort": { "avgTemp": -1 } },
            { "$limit": 100 },
        ])
    };
    let keys = ["shards", "readingsRead", "rowsToMerger"];
    assert_eq!(counts(&store.explain(&hottest(doc! {})).await, keys), [16, 0, 1_600]);
    let rows = store.run(&hottest(doc! {})).await.unwrap();
    let averages = rows.iter().map(|row| row.get_f64("avgTemp").unwrap());
    assert!(averages.eq((9_920..10_020).rev().map(f64::from)));
    let building = doc! { "sensorId": { "$in": Vec::from_iter((400..450).map(name)) } };
    assert_eq!(counts(&store.explain(&hottest(building)).await, keys), [1, 0, 50]);
    store.close().await;
}
