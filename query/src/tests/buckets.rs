//! Summaries as documents: the `.buckets` view, and a job's default rows.

use bson::{Bson, Decimal128, Document, bson, doc};
use sonde_cluster::admin;
use sonde_model::{MILLI_NANOS, ReadingsSpec, TimeRange};

use super::plans::{counts, fleet, minute, reading};
use super::{Store, is_same};
use crate::Request;

pub(super) fn view(store: &Store, pipeline: Bson) -> Request {
    let mut request = store.request(&pipeline);
    request.collection = format!("{}.buckets", store.name).parse().unwrap();
    request
}

pub(super) async fn all(mut cursor: crate::Cursor) -> Bson {
    let mut documents = Vec::new();
    while let Some(batch) = cursor.next_batch().await.unwrap() {
        documents.extend(batch);
    }
    documents.into()
}

pub(super) async fn by_device(store: &Store, from: i64, to: i64) -> Bson {
    let nanos = |at| minute(at).timestamp_millis() * MILLI_NANOS;
    let time = TimeRange { first: nanos(from), last: nanos(to) - 1 };
    all(store.queries.summarise(&store.name, time).await.unwrap()).await
}

pub(super) fn assert_same(actual: Bson, expected: Bson) {
    assert!(is_same(&actual, &expected), "gave {actual}\nnot  {expected}");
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
    assert_same(
        all(store.queries.aggregate(view(&store, bson!([]))).await.unwrap()).await,
        expected,
    );
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_view_reads_only_the_summaries_that_its_filter_names() {
    let store = fleet(4, 40, 60).await;
    let starts = bson!({ "$gt": minute(5), "$lte": minute(21) });
    let request = view(&store, bson!([{ "$match": { "deviceId": 7, "bucketStart": starts } }]));
    let plan = store.queries.explain(request).await.unwrap();
    let keys = ["shards", "summariesRead", "readingsRead", "rowsReturned"];
    assert_eq!(counts(&plan, keys), [1, 3, 0, 3]);

    let total =
        |n, t| bson!([{ "$group": { "_id": null, "n": { "$sum": n }, "t": { "$sum": t } } }]);
    let request = view(&store, total(bson!("$count"), "$t.sum"));
    let raw = store.run(&total(bson!(1), "$t")).await.unwrap();
    assert_same(all(store.queries.aggregate(request).await.unwrap()).await, raw.into());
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
        assert_same(by_device(&store, from, to).await, store.run(&grouped).await.unwrap().into());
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
