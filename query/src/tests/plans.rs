//! What queries read and send.

use bson::{Bson, DateTime, Document, bson, doc};
use sonde_cluster::{admin, data};
use sonde_model::{MILLI_NANOS, ReadingsSpec};

use super::{NOON_MILLIS, Store};
use crate::Job;
use crate::Request;

pub(super) fn minute(minute: i64) -> DateTime {
    DateTime::from_millis(NOON_MILLIS + minute * 60_000)
}

pub(super) fn reading(device: impl Into<Bson>, at: i64, fields: Document) -> (i64, Document) {
    let mut document = doc! { "deviceId": device.into(), "timestamp": minute(at) };
    document.extend(fields);
    (minute(at).timestamp_millis() * MILLI_NANOS, document)
}

/// Devices `0..devices`, each with a reading a minute. Device 3 has one spike.
pub(super) async fn fleet(shards: u32, devices: i32, minutes: i64) -> Store {
    let store = Store::open(shards, Some(ReadingsSpec::default())).await;
    let one = |device: i32, at: i64| {
        let t =
            if (device, at) == (3, 30) { 9_000.0 } else { f64::from(device) + at as f64 / 64.0 };
        reading(device, at, doc! { "t": t, "site": "A" })
    };
    let readings = (0..devices).flat_map(|device| (0..minutes).map(move |at| one(device, at)));
    store.write(&readings.collect::<Vec<_>>()).await;
    store
}

pub(super) fn counts<const N: usize>(plan: &Document, keys: [&str; N]) -> [i64; N] {
    keys.map(|key| {
        plan.get_array(key).map_or_else(|_| plan.get_i64(key).unwrap(), |a| a.len() as i64)
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn queries_read_only_what_they_must() {
    let store = fleet(4, 40, 60).await;
    let top = |filter: Bson| {
        bson!([
            { "$match": filter },
            { "$group": { "_id": "$deviceId", "avg": { "$avg": "$t" }, "n": { "$sum": 1 } } },
            { "$sort": { "avg": -1 } },
            { "$limit": 2 },
        ])
    };
    let between = |from, to| bson!({ "timestamp": { "$gte": minute(from), "$lt": minute(to) } });
    let quarter =
        bson!({ "$dateTrunc": { "date": "$timestamp", "unit": "minute", "binSize": 15 } });
    let latest = bson!([
        { "$sort": { "deviceId": 1, "timestamp": -1 } },
        { "$group": { "_id": "$deviceId", "t": { "$first": "$t" } } },
    ]);
    // Shards contacted, summaries read, readings read, rows sent.
    for (pipeline, expected) in [
        (top(between(0, 60)), [4, 40, 0, 8]),
        (top(between(0, 10)), [4, 40 * 3, 0, 8]),
        (top(between(0, 12)), [4, 40 * 4, 40 * 2, 8]),
        (top(bson!({ "deviceId": 5, "site": "A" })), [1, 1, 0, 1]),
        (top(bson!({ "deviceId": { "$in": [1, 2, 39] } })), [2, 3, 0, 3]),
        (top(bson!({ "$or": [{ "deviceId": { "$lte": 4 } }, { "deviceId": 11 }] })), [2, 6, 0, 3]),
        (bson!([{ "$group": { "_id": quarter, "t": { "$max": "$t" } } }]), [4, 40 * 13, 0, 16]),
        (bson!([{ "$match": { "t": { "$gt": 100 } } }]), [4, 40, 60, 1]),
        (bson!([{ "$count": "n" }]), [4, 40, 0, 4]),
        (latest, [4, 40, 0, 40]),
    ] {
        let plan = store.explain(&pipeline).await;
        let keys = ["shards", "summariesRead", "readingsRead", "rowsToMerger"];
        assert_eq!(counts(&plan, keys), expected, "{pipeline}");
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plain_collection_is_read_by_id() {
    let store = Store::open(2, None).await;
    let router = store.node.router();
    let collection = router.catalog().collection(&store.name).unwrap().clone();
    data::write_documents(&router, &collection, (0..50).map(|id| doc! { "_id": id }))
        .await
        .unwrap();

    let open = bson!([{ "$match": { "_id": { "$gt": 5, "$lt": 9 } } }]);
    assert_eq!(counts(&store.explain(&open).await, ["documentsRead", "rowsReturned"]), [3, 3]);
    let pipeline = bson!([{ "$match": { "_id": { "$in": [7.0, 3, 40], "$lte": 20 } } }]);
    assert_eq!(store.run(&pipeline).await.unwrap(), [doc! { "_id": 3 }, doc! { "_id": 7 }]);
    assert_eq!(counts(&store.explain(&pipeline).await, ["documentsRead"]), [2]);

    let missing = Request::new("no.such".parse().unwrap(), vec![bson!({ "$count": "n" })]);
    assert_eq!(store.queries.aggregate(missing).await.unwrap().next_batch().await.unwrap(), None);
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

#[tokio::test(flavor = "multi_thread")]
async fn the_ends_of_a_long_history_are_found_without_reading_it() {
    let store = fleet(1, 3, 600).await;
    store.write(&[reading("gone", 130, doc! { "t": 1 }), reading("gone", 70, doc! {})]).await;
    let by_device = |filter: Bson, direction: i32, pick: Bson| {
        let group = bson!({ "$group": { "_id": "$deviceId", "x": pick } });
        vec![bson!({ "$match": filter }), bson!({ "$sort": { "timestamp": direction } }), group]
    };
    let bottom =
        bson!({ "$bottom": { "sortBy": { "timestamp": 1 }, "output": ["$t", "$timestamp"] } });
    let before = bson!({ "timestamp": { "$lt": minute(302) } });
    let apart =
        bson!([{ "timestamp": { "$lt": minute(60) } }, { "timestamp": { "$gte": minute(540) } }]);
    let newest = [bson!({ "$sort": { "timestamp": -1 } }), bson!({ "$limit": 2 })];
    // Hours visited, summaries read, readings read.
    for (stages, expected) in [
        (by_device(bson!({}), -1, bson!({ "$first": "$t" })), [2, 4, 0]),
        (by_device(bson!({}), 1, bson!({ "$last": "$$ROOT" })), [2, 4, 4]),
        (by_device(bson!({}), 1, bson!({ "$first": "$t" })), [2, 4, 0]),
        (by_device(bson!({}), 1, bson!({ "$max": "$timestamp" })), [2, 4, 0]),
        (by_device(before, 1, bson!({ "$last": "$t" })), [2, 7, 6]),
        (by_device(bson!({ "deviceId": { "$ne": 1 } }), 1, bson!({ "$last": "$t" })), [2, 3, 0]),
        (by_device(bson!({ "deviceId": "gone" }), 1, bson!({ "$sum": 1 })), [2, 2, 0]),
        (by_device(bson!({ "$or": apart }), 1, bson!({ "$sum": 1 })), [2, 6, 0]),
        (vec![bson!({ "$group": { "_id": "$deviceId", "x": bottom } })], [2, 4, 0]),
        (newest.into(), [1, 3, 180]),
    ] {
        let pipeline = Bson::from(stages.clone());
        let keys = ["hoursVisited", "summariesRead", "readingsRead"];
        assert_eq!(counts(&store.explain(&pipeline).await, keys), expected, "{pipeline}");
        // A stage that the planner cannot see past makes it read everything.
        let plain = Bson::from([&[bson!({ "$skip": 0 })], &stages[..]].concat());
        if stages.len() != 2 {
            assert_eq!(store.run(&pipeline).await.unwrap(), store.run(&plain).await.unwrap());
        }
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn summaries_serve_whatever_is_constant_over_a_bucket() {
    let store = fleet(2, 6, 150).await;
    let local = bson!({ "date": "$timestamp", "timezone": "Asia/Kathmandu" });
    let (long, epoch) = (bson!({ "$toLong": "$timestamp" }), DateTime::from_millis(0));
    let since = bson!({ "$subtract": ["$timestamp", epoch] });
    let early = bson!({ "$lt": ["$timestamp", minute(35)] });
    let keys = bson!([
        { "$hour": &local },
        { "$in": [{ "$dayOfWeek": &local }, [1, 7]] },
        { "$dateToString": { "date": "$timestamp", "format": "%Y-%m-%d %H", "timezone": "+05:30" } },
        { "$toDate": { "$subtract": [&long, { "$mod": [&long, 600_000] }] } },
        { "$subtract": ["$timestamp", { "$mod": [since, 900_000] }] },
        { "$floor": { "$divide": [&long, 1_200_000] } },
        { "$hour": { "$add": ["$timestamp", 1_800_000] } },
        { "$cond": [&early, "$site", { "$mod": ["$deviceId", 2] }] },
        { "$switch": { "branches": [{ "case": { "$and": [&early, true] }, "then": 1 }], "default": 2 } },
    ]);
    for key in keys.as_array().unwrap() {
        let group = bson!({ "$group": { "_id": key, "n": { "$sum": 1 }, "t": { "$max": "$t" } } });
        let (pipeline, plain) = (bson!([&group]), bson!([{ "$skip": 0 }, group]));
        assert_eq!(counts(&store.explain(&pipeline).await, ["readingsRead"]), [0], "{key}");
        assert_eq!(store.run(&pipeline).await.unwrap(), store.run(&plain).await.unwrap(), "{key}");
    }

    let bound =
        bson!({ "$and": [{ "$eq": ["$$id", "$deviceId"] }, { "$gte": ["$timestamp", "$$from"] }] });
    let mut request = store.request(&bson!([{ "$match": { "$expr": bound } }, { "$count": "n" }]));
    request.variables = doc! { "id": 4, "from": minute(122) };
    let plan = store.queries.explain(request).await.unwrap();
    assert_eq!(counts(&plan, ["shards", "hoursVisited", "readingsRead"]), [1, 1, 3]);
    let ragged = "the time range starts or ends inside a 5-minute bucket";
    assert_eq!(plan.get("whyNotSummaries"), Some(&bson!([ragged])));
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_jobs_rows_are_read_by_window_and_key() {
    let store = Store::open(1, None).await;
    let (router, from) = (store.node.router(), "plant.raw".parse().unwrap());
    admin::create_collection(&router, &from, Some(ReadingsSpec::default())).await.unwrap();
    Job::create(&router, "hourly", &from, &store.name, Default::default()).await.unwrap();
    let row = |hour: i64, key: i32| doc! { "_id": { "window": minute(60 * hour), "key": key } };
    let rows: Vec<_> = (0..5).flat_map(|hour| (0..10).map(move |key| row(hour, key))).collect();
    let collection = router.catalog().collection(&store.name).unwrap().clone();
    let mut staging = sonde_cluster::Staging::new(&router, &collection).unwrap();
    staging.extend(rows).await.unwrap();
    staging.publish(sonde_model::KeyRange::all(), None).await.unwrap();
    for (filter, count) in [
        (bson!({ "_id.window": { "$gte": minute(60), "$lt": minute(180) } }), 20),
        (bson!({ "_id.window": { "$in": [minute(0), minute(240)] } }), 20),
        (bson!({ "_id.key": 7.0 }), 5),
        (bson!({ "_id.key": { "$in": [1, 9] }, "_id.window": { "$gt": minute(120) } }), 4),
        (bson!({ "_id": row(2, 3).get("_id") }), 1),
    ] {
        let plan = store.explain(&bson!([{ "$match": &filter }])).await;
        assert_eq!(counts(&plan, ["documentsRead", "rowsReturned"]), [count; 2], "{filter}");
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_jobs_rows_are_read_by_the_first_field_of_their_key() {
    let store = Store::open(1, None).await;
    let (router, from) = (store.node.router(), "plant.raw".parse().unwrap());
    admin::create_collection(&router, &from, Some(ReadingsSpec::default())).await.unwrap();
    Job::create(&router, "hourly", &from, &store.name, Default::default()).await.unwrap();
    let row = |hour: i64, key: Bson| doc! { "_id": { "window": minute(60 * hour), "key": key } };
    let devices = [bson!(1), bson!(2.5), bson!("a"), bson!("b"), Bson::Null];
    let keys = devices.iter().flat_map(|d| (0..3).map(move |n| bson!({ "d": d, "n": n })));
    let mut rows: Vec<_> = keys.flat_map(|key| [row(0, key.clone()), row(1, key)]).collect();
    let odd =
        bson!([{ "d": "a" }, { "d": ["a", 1] }, { "n": 0, "d": "a" }, { "e": "a" }, [{ "d": 1 }]]);
    rows.extend(odd.as_array().unwrap().iter().map(|key| row(2, key.clone())));
    let collection = router.catalog().collection(&store.name).unwrap().clone();
    let mut staging = sonde_cluster::Staging::new(&router, &collection).unwrap();
    staging.extend(rows).await.unwrap();
    staging.publish(sonde_model::KeyRange::all(), None).await.unwrap();
    for (condition, count) in [
        (bson!("a"), 6),
        (Bson::Null, 6),
        (bson!({ "$in": [1.0, "b"] }), 12),
        (bson!({ "$gte": 2 }), 6),
    ] {
        let filter = bson!({ "$match": { "_id.key.d": condition } });
        let unplanned = store.run(&bson!([{ "$skip": 0 }, &filter])).await.unwrap();
        assert_eq!(store.run(&bson!([&filter])).await.unwrap(), unplanned, "{filter}");
        let regular = bson!({ "$match": { "_id.window": { "$lt": minute(120) } } });
        let plan = store.explain(&bson!([regular, &filter])).await;
        assert_eq!(counts(&plan, ["documentsRead", "rowsReturned"]), [count; 2], "{filter}");
    }
    store.close().await;
}
