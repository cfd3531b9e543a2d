//! Summaries as documents: the `.buckets` view, and a job's default rows.

use bson::{Bson, Decimal128, Document, bson, doc};
use sonde_cluster::admin;
use sonde_model::{MILLI_NANOS, ReadingsSpec, TimeRange};

use super::{Store, all, assert_same, fleet, minute, reading};

pub(super) const VIEW: &str = "plant.readings.buckets";

pub(super) async fn by_device(store: &Store, from: i64, to: i64) -> Vec<Document> {
    let nanos = |at| minute(at).timestamp_millis() * MILLI_NANOS;
    let time = TimeRange { first: nanos(from), last: nanos(to) - 1 };
    all(store.queries.summarise(&store.name, time).await.unwrap()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bucket_joins_its_blocks_and_keeps_types_and_paths() {
    let store = Store::open(1, Some(ReadingsSpec::default())).await;
    let at = |at, fields: Document| reading("a", at, fields);
    store.write(&[at(2, doc! { "t": 7, "in": { "rpm": 5i64 } }), at(3, doc! { "t": "hot" })]).await;
    admin::compact(&store.node.router()).await.unwrap();
    store.write(&[at(0, doc! { "count": 9, "_id": 4 }), at(1, doc! { "t": 1.5 })]).await;

    let only =
        |n: Bson| bson!({ "count": 1, "sum": &n, "min": &n, "max": &n, "first": &n, "last": n });
    let expected = bson!([{
        "deviceId": "a", "bucketStart": minute(0), "count": 4,
        "_id_": only(4.into()),
        "count_": only(9.into()),
        "in": { "rpm": only(5i64.into()) },
        "t": { "count": 2, "sum": 8.5, "min": 1.5, "max": 7, "first": 1.5, "last": 7 },
    }]);
    assert_same(store.run_on(VIEW, &bson!([])).await.unwrap(), expected);
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_view_adds_up_to_the_readings() {
    let store = fleet(4, 40, 60).await;
    let total =
        |n, t| bson!([{ "$group": { "_id": null, "n": { "$sum": n }, "t": { "$sum": t } } }]);
    let summed = store.run_on(VIEW, &total(bson!("$count"), "$t.sum")).await.unwrap();
    assert_same(summed, store.run(&total(bson!(1), "$t")).await.unwrap());
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_summary_by_device_is_the_group_of_its_readings_however_ragged() {
    let store = fleet(4, 12, 200).await;
    let decimal = |text: &str| text.parse::<Decimal128>().unwrap();
    let odd = [(3, 30, "2.50"), (3, 31, "-1.25"), (5, 70, "0.10")];
    admin::compact(&store.node.router()).await.unwrap();
    store.write(&odd.map(|(device, at, t)| reading(device, at, doc! { "t": decimal(t) }))).await;
    for (from, to) in [(0, 60), (7, 193), (31, 33)] {
        let grouped = bson!([
            { "$match": { "timestamp": { "$gte": minute(from), "$lt": minute(to) } } },
            { "$group": {
                "_id": "$deviceId", "n": { "$sum": 1 }, "sum": { "$sum": "$t" },
                "min": { "$min": "$t" }, "max": { "$max": "$t" }, "avg": { "$avg": "$t" },
            } },
            { "$project": {
                "count": "$n",
                "t": { "count": "$n", "sum": "$sum", "min": "$min", "max": "$max", "avg": "$avg" },
            } },
        ]);
        assert_same(by_device(&store, from, to).await, store.run(&grouped).await.unwrap());
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn several_device_fields_make_a_document() {
    let device_fields = vec!["meta.region".into(), "deviceId".into()];
    let store = Store::open(1, Some(ReadingsSpec { device_fields, ..Default::default() })).await;
    store.write(&[reading(512.0, 0, doc! { "meta": { "region": "eu" } })]).await;
    let expected = bson!([{ "_id": { "meta": { "region": "eu" }, "deviceId": 512 }, "count": 1 }]);
    assert_same(by_device(&store, 0, 60).await, expected);
    store.close().await;
}
