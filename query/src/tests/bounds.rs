//! Memory, time and threads.

use std::time::Duration;

use bson::{Bson, bson};

use super::{counts, fleet, is_same};
use crate::ErrorKind;
use crate::memory::Budget;

#[tokio::test(flavor = "multi_thread")]
async fn spilling_changes_no_answer() {
    let mut store = fleet(2, 400, 60).await;
    let group = |id: Bson| {
        bson!({ "$group": {
            "_id": id, "n": { "$sum": 1 }, "avg": { "$avg": "$t" }, "last": { "$last": "$t" },
            "all": { "$push": "$deviceId" },
        } })
    };
    // With the least memory, there are more runs than merge in one pass.
    let (least, little) = (32 << 10, 1 << 20);
    for (memory, pipeline) in [
        (least, bson!([{ "$sort": { "site": 1, "t": -1 } }])),
        (least, bson!([{ "$sort": { "t": 1 } }, { "$skip": 1_000 }, { "$limit": 5 }])),
        (least, bson!([group(bson!(["$deviceId", "$timestamp"])), { "$count": "n" }])),
        (least, bson!([{ "$sort": { "t": -1 } }, group(bson!("$deviceId"))])),
        (little, bson!([group(bson!("$timestamp")), { "$sort": { "avg": -1 } }, { "$limit": 3 }])),
    ] {
        store.queries.budget = Budget::new(1 << 30);
        let in_memory = Bson::from(store.run(&pipeline).await.unwrap());
        store.queries.budget = Budget::new(memory);
        assert!(is_same(&store.run(&pipeline).await.unwrap().into(), &in_memory), "{pipeline}");
        assert_ne!(counts(&store.explain(&pipeline).await, ["bytesSpilled"]), [0], "{pipeline}");
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn one_group_that_outgrows_the_memory_fails_and_gives_it_back() {
    let mut store = fleet(2, 100, 60).await;
    store.queries.budget = Budget::new(1 << 20);
    let gather = |value| bson!([{ "$group": { "_id": null, "all": { "$push": value } } }]);
    let error = store.run(&gather("$$ROOT")).await.unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::MemoryLimit, 292));
    store.queries.shutdown().await;
    store.queries.budget.reserve("a test").grow_to(1 << 20).unwrap();
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadline_ends_a_query_and_its_subqueries() {
    let store = fleet(2, 100, 60).await;
    let differs = bson!({ "$match": { "$expr": { "$ne": ["$t", "$$t"] } } });
    let join = bson!({ "$lookup": {
        "from": "readings", "let": { "t": "$t" }, "pipeline": [differs, { "$sort": { "t": 1 } }], "as": "all",
    } });
    let mut request = store.request(&bson!([join, { "$count": "n" }]));
    request.timeout = Some(Duration::from_millis(50));
    let error = store.queries.explain(request).await.unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::Deadline, 50));
    store.queries.threads.idle().await;
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadline_ends_a_long_expression_in_any_stage() {
    let store = fleet(2, 100, 60).await;
    let long = bson!({ "$reduce": {
        "input": { "$range": [0, 10_000] }, "initialValue": "$t",
        "in": { "$size": { "$range": ["$$this", 10_000] } },
    } });
    let (gathered, count) = (bson!({ "$skip": 0 }), bson!({ "$count": "n" }));
    for stage in [
        bson!({ "$set": { "x": &long } }),
        bson!({ "$match": { "$expr": { "$lt": [&long, 0] } } }),
        bson!({ "$group": { "_id": &long } }),
        bson!({ "$group": { "_id": null, "x": { "$sum": &long } } }),
        bson!({ "$bucketAuto": { "groupBy": &long, "buckets": 2 } }),
        bson!({ "$setWindowFields": { "partitionBy": &long, "output": { "x": { "$count": {} } } } }),
        bson!({ "$lookup": {
            "from": "none", "let": { "x": &long }, "pipeline": [{ "$set": { "x": "$$x" } }], "as": "x",
        } }),
    ] {
        for pipeline in [bson!([&stage, &count]), bson!([&gathered, &stage, &count])] {
            let mut request = store.request(&pipeline);
            request.timeout = Some(Duration::from_millis(50));
            assert_eq!(store.queries.explain(request).await.unwrap_err().code(), 50, "{pipeline}");
            store.queries.threads.idle().await;
        }
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadline_ends_planning_and_a_merges_update() {
    let store = fleet(2, 1, 1).await;
    let long = |start: Bson| {
        bson!({ "$reduce": {
            "input": { "$range": [0, 20_000] }, "initialValue": start,
            "in": { "$size": { "$range": ["$$this", 20_000] } },
        } })
    };
    let merge = |when: Bson| bson!([{ "$set": { "_id": 1 } }, { "$merge": { "into": "kept", "whenMatched": when } }]);
    store.run(&merge(bson!("merge"))).await.unwrap();
    for pipeline in [
        bson!([{ "$match": { "deviceId": "none" } }, { "$set": { "x": long(bson!(0)) } }]),
        merge(bson!([{ "$set": { "x": long(bson!("$t")) } }])),
    ] {
        let mut request = store.request(&pipeline);
        request.timeout = Some(Duration::from_millis(200));
        let code = store.queries.aggregate(request).await.err().map(|error| error.code());
        assert_eq!(code, Some(50), "{pipeline}");
        store.queries.threads.idle().await;
    }
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cursor_that_is_dropped_or_left_unread_frees_its_threads() {
    let mut store = fleet(2, 200, 60).await;
    drop(store.queries.aggregate(store.request(&bson!([]))).await.unwrap());
    store.queries.threads.idle().await;

    store.queries.cursor_timeout = Duration::ZERO;
    let mut cursor = store.queries.aggregate(store.request(&bson!([]))).await.unwrap();
    store.queries.threads.idle().await;
    assert!(cursor.next_batch().await.unwrap().is_some());
    assert_eq!(cursor.next_batch().await.unwrap_err().code(), 43);
    store.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_longest_pipeline_fits_a_threads_stack() {
    let store = fleet(2, 4, 60).await;
    let stages = [bson!({ "$skip": 0 }), bson!({ "$match": {} })].into_iter().cycle();
    let pipeline = |len| stages.clone().take(len).collect::<Bson>();
    assert_eq!(store.run(&pipeline(1_000)).await.unwrap().len(), 240);
    assert_eq!(store.run(&pipeline(1_001)).await.unwrap_err().kind(), ErrorKind::Invalid);
    store.close().await;
}
