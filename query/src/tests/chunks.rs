//! Chunks that begin inside a device's history, and that move.

use bson::{Bson, Document, bson, doc};
use rand::SeedableRng;
use rand::rngs::StdRng;
use sonde_cluster::admin;
use sonde_model::{KeyRange, Point, ReadingsSpec, ShardId, ShardKey};

use super::buckets::{VIEW, by_device};
use super::{Store, assert_same, counts, fleet, minute, reading};
use crate::memory::Budget;
use crate::output::Replacement;
use crate::plan::{Plan, Routing};
use crate::{JobSettings, Jobs};

fn between(from: i64, to: i64) -> Bson {
    bson!({ "$match": { "timestamp": { "$gte": minute(from), "$lt": minute(to) } } })
}

/// Forty devices with three hours each, all on one of two shards unless the key is hashed.
pub(super) async fn three_hours(shard_key: ShardKey) -> (Store, Vec<(i64, Document)>) {
    let store = Store::open(2, Some(ReadingsSpec { shard_key, ..Default::default() })).await;
    let one =
        |device: i32, at: i64| reading(device, at, doc! { "t": i64::from(device) * 7 % 40 + at });
    let readings: Vec<_> =
        (0..18).flat_map(|step| (0..40).map(move |device| one(device, step * 10))).collect();
    store.write(&readings[..1]).await;
    store.write(&readings[1..]).await;
    (store, readings)
}

#[tokio::test(flavor = "multi_thread")]
async fn another_node_is_sent_only_its_share_and_makes_the_same_plan() {
    let (store, readings) = three_hours(ShardKey::DeviceAndTime).await;
    store.scatter(&mut StdRng::seed_from_u64(1), &readings, 8).await;
    let plan = store.plan(vec![bson!({ "$group": { "_id": "$deviceId" } })]);
    for target in &plan.routing.targets {
        let sent = bson::serialize_to_vec(&plan.routing.share(&[target.0])).unwrap();
        let share: Routing = bson::deserialize_from_slice(&sent).unwrap();
        assert_eq!(share.targets, std::slice::from_ref(target));
        let part = Plan::new(plan.query.clone(), plan.collection.clone(), |_| share).unwrap();
        assert_eq!((part.merge, part.split_group().unwrap().0), (plan.merge, 0));
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn groups_that_have_spilled_set_split_devices_apart_too() {
    let mut store = fleet(2, 100, 120).await;
    let pipeline = bson!([{ "$group": {
        "_id": { "d": "$deviceId", "m": { "$minute": "$timestamp" } }, "all": { "$push": "$t" },
    } }]);
    let expected = store.run(&pipeline).await.unwrap();
    store.cut_at(&reading(17, 60, doc! {}), 1).await;
    store.queries.budget = Budget::new(32 << 10);
    assert_same(store.run(&pipeline).await.unwrap(), expected);
    assert_ne!(counts(&store.explain(&pipeline).await, ["bytesSpilled"]), [0]);
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn devices_of_two_fields_have_the_same_summaries_under_every_key() {
    let decimal: bson::Decimal128 = "2.50".parse().unwrap();
    let one = |device: i32, at: i64| {
        let t = [bson!(at as f64 / 4.0), bson!(i32::MAX), bson!(at), bson!(decimal), bson!("hot")];
        let t = &t[(at / 50 * i64::from(device)) as usize % t.len()];
        let region = ["eu", "us"][device as usize % 2];
        reading(device / 2, at, doc! { "meta": { "region": region }, "t": t, "count": { "x": at } })
    };
    let readings: Vec<_> =
        (0..8).flat_map(|device| (0..40).map(move |step| one(device, step * 7))).collect();
    let id = bson!({ "d": "$deviceId", "r": "$meta.region" });
    let latest = bson!({ "$group": { "_id": &id, "t": { "$last": "$t" } } });
    let pipelines = [
        bson!([&latest]),
        bson!([{ "$match": { "meta.region": "us" } }, &latest]),
        bson!([{ "$match": { "meta.region": "us", "deviceId": 1 } }, between(0, 130), &latest]),
        bson!([{ "$sort": { "timestamp": -1 } }, { "$limit": 11 }]),
        bson!([
            between(30, 200),
            { "$group": { "_id": id, "avg": { "$avg": "$t" }, "n": { "$sum": 1 } } },
            { "$sort": { "avg": -1 } },
            { "$limit": 2 },
        ]),
    ];
    let mut expected = None;
    let layouts = ShardKey::ALL.map(|key| (3, key));
    for (seed, (shards, shard_key)) in (0..).zip([(1, ShardKey::Device)].into_iter().chain(layouts))
    {
        let device_fields = vec!["meta.region".into(), "deviceId".into()];
        let spec = ReadingsSpec { device_fields, shard_key, ..Default::default() };
        let store = Store::open(shards, Some(spec)).await;
        store.write(&readings).await;
        store.scatter(&mut StdRng::seed_from_u64(seed), &readings, 5).await;
        let buckets = bson!([{ "$sort": { "bucketStart": 1 } }]);
        let mut answers = vec![store.run_on(VIEW, &buckets).await.unwrap()];
        for (from, to) in [(0, 300), (60, 120), (33, 187)] {
            answers.push(by_device(&store, from, to).await);
        }
        for pipeline in &pipelines {
            answers.push(store.run(pipeline).await.unwrap());
        }
        assert_same(answers.clone(), expected.get_or_insert(answers).clone());
        store.close().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_reading_counts_once_while_chunks_move() {
    let (store, readings) = three_hours(ShardKey::DeviceAndTime).await;
    let by_count =
        bson!([{ "$group": { "_id": "$deviceId", "n": { "$sum": 1 } } }, { "$sortByCount": "$n" }]);
    let count = async {
        loop {
            assert_eq!(store.run(&by_count).await.unwrap(), [doc! { "_id": 18, "count": 40 }]);
        }
    };
    let rng = &mut StdRng::seed_from_u64(1);
    tokio::select! { () = store.scatter(rng, &readings, 12) => {}, () = count => {} }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_sees_late_data_on_either_side_of_a_move() {
    let (store, _) = three_hours(ShardKey::DeviceAndTime).await;
    let (jobs, into) = (Jobs::start(store.queries.clone()), "plant.daily".parse().unwrap());
    let day = std::time::Duration::from_secs(86_400);
    let settings = JobSettings { window: day, refresh: day, ..Default::default() };
    jobs.create("daily", &store.name, &into, settings).await.unwrap();
    let count = async || {
        jobs.run("daily", false).await.unwrap();
        let stages =
            bson!([{ "$match": { "_id.key": 17 } }, { "$project": { "_id": 0, "count": 1 } }]);
        Bson::from(store.run_on("plant.daily", &stages).await.unwrap())
    };
    assert_eq!(count().await, bson!([{ "count": 18 }]));
    store.write(&[reading(17, 61, doc! {})]).await;
    store.cut_at(&reading(17, 60, doc! {}), 1).await;
    assert_eq!(count().await, bson!([{ "count": 19 }]));
    store.write(&[reading(17, 62, doc! {})]).await;
    assert_eq!(count().await, bson!([{ "count": 20 }]));
    jobs.shutdown().await;
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn output_that_moves_while_it_is_written_is_written_again() {
    let store = fleet(2, 25, 60).await;
    let (router, name) = (store.node.router(), "plant.copy".parse().unwrap());
    let collection = admin::ensure_collection(&router, &name, None).await.unwrap();
    let other = ShardId(1 - collection.chunks.as_ref().unwrap().chunks()[0].shard.0);
    let mut passes = 0;
    let stored = |row: Document, at| {
        // The first batch is staged by now.
        if at == 1_400 {
            passes += 1;
            let (start, runtime) = (Point::min(), tokio::runtime::Handle::current());
            let moved = || runtime.block_on(admin::move_chunk(&router, &name, &start, other));
            tokio::task::block_in_place(moved).unwrap();
        }
        Ok(row)
    };
    let mut results = store.queries.aggregate(store.request(&bson!([]))).await.unwrap();
    let first = results.next_batch().await.unwrap();
    let replacement = Replacement { collection: &collection, ids: KeyRange::all(), epoch: None };
    replacement.write(first, &mut results, stored).await.unwrap();

    let count = store.run_on("plant.copy", &bson!([{ "$count": "n" }])).await.unwrap();
    assert_eq!((count, passes), (vec![doc! { "n": 1_500 }], 2));
    store.close().await;
}
