//! What queries read and send, and the bounds on them.

use bson::{Bson, DateTime, Document, bson, doc};
use sonde_model::{MILLI_NANOS, ReadingsSpec};

use super::{NOON_MILLIS, Store};
use crate::memory::Budget;
use crate::{ErrorKind, Request};

pub(super) fn minute(minute: i64) -> DateTime {
    DateTime::from_millis(NOON_MILLIS + minute * 60_000)
}

/// Devices `0..devices`, each with a reading a minute for an hour. Device 3 has one spike.
pub(super) async fn fleet(shards: u32, devices: i32) -> Store {
    let store = Store::open(shards, Some(ReadingsSpec::default())).await;
    let reading = |device: i32, at: i64| {
        let t =
            if (device, at) == (3, 30) { 9_000.0 } else { f64::from(device) + at as f64 / 64.0 };
        let document = doc! { "deviceId": device, "timestamp": minute(at), "t": t, "site": "A" };
        (minute(at).timestamp_millis() * MILLI_NANOS, document)
    };
    let readings = (0..devices).flat_map(|device| (0..60).map(move |at| reading(device, at)));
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
    let store = fleet(4, 40).await;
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
    router
        .write_documents(&collection, (0..50).map(|id| doc! { "_id": id }).collect())
        .await
        .unwrap();

    let pipeline = bson!([{ "$match": { "_id": { "$in": [7.0, 3, 40], "$lte": 20 } } }]);
    assert_eq!(store.run(&pipeline).await.unwrap(), [doc! { "_id": 3 }, doc! { "_id": 7 }]);
    assert_eq!(counts(&store.explain(&pipeline).await, ["documentsRead"]), [2]);

    let missing = Request::new("no.such".parse().unwrap(), vec![bson!({ "$count": "n" })]);
    assert_eq!(store.queries.aggregate(missing).await.unwrap().next_batch().await.unwrap(), None);
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_fails_rather_than_outgrow_its_memory() {
    let mut store = fleet(2, 100).await;
    store.queries.budget = Budget::new(1 << 20);
    let by_reading = bson!({ "$group": { "_id": ["$deviceId", "$timestamp"] } });
    for stage in [bson!({ "$sort": { "t": 1 } }), by_reading] {
        let error = store.run(&bson!([stage])).await.unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::MemoryLimit, 292));
    }
    store.queries.budget = Budget::new(1 << 20);
    let top = store.run(&bson!([{ "$sort": { "t": -1 } }, { "$limit": 1 }])).await.unwrap();
    assert_eq!(top[0].get_f64("t").unwrap(), 9_000.0);
    assert_eq!(store.run(&bson!([])).await.unwrap().len(), 6_000);
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_long_scan_adds_up_and_a_limit_cuts_it_short() {
    let store = fleet(1, 4_000).await;
    let doubled =
        bson!([{ "$group": { "_id": null, "n": { "$sum": { "$add": ["$deviceId", 1] } } } }]);
    let expected = doc! { "_id": null, "n": 60 * (4_000 * 4_001 / 2) };
    assert_eq!(store.run(&doubled).await.unwrap(), [expected]);
    let [read] = counts(&store.explain(&bson!([{ "$limit": 1 }])).await, ["readingsRead"]);
    assert!(read < 240_000, "{read}");
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_longest_pipeline_fits_a_threads_stack() {
    let store = fleet(2, 4).await;
    let stages = [bson!({ "$skip": 0 }), bson!({ "$match": {} })].into_iter().cycle();
    let pipeline = |len| stages.clone().take(len).collect::<Bson>();
    assert_eq!(store.run(&pipeline(1_000)).await.unwrap().len(), 240);
    assert_eq!(store.run(&pipeline(1_001)).await.unwrap_err().kind(), ErrorKind::Invalid);
    store.close().await;
}
