//! Flushes that overlap, or whose callers leave.

use std::time::Duration;

use bson::doc;
use sonde_cluster::{Node, NodeOptions};
use sonde_cluster::{admin, data};
use sonde_model::{BatchBuilder, Hour, ReadingsSpec};
use tokio::time::timeout;

#[tokio::test(flavor = "multi_thread")]
async fn a_compaction_that_is_given_up_holds_back_no_later_flush() {
    let folder = tempfile::TempDir::new().unwrap();
    let options = NodeOptions::alone(folder.path().into(), 1, 256 << 20);
    let (node, spec) = (Node::open(options).await.unwrap(), ReadingsSpec::default());
    let router = node.router();
    let name = "plant.readings".parse().unwrap();
    let collection = admin::create_collection(&router, &name, Some(spec.clone())).await.unwrap();
    let write = async |hours: std::ops::Range<i32>| {
        let (mut builder, reading) =
            (BatchBuilder::default(), doc! {"deviceId": 1, "timestamp": 0});
        hours.for_each(|hour| builder.push_document(&reading, Hour(hour).start(), &spec).unwrap());
        data::write_readings(&router, &collection, builder.finish(spec.shard_key)).await.unwrap();
    };
    // So many hours make a long flush, which the caller then leaves.
    write(0..10_000).await;
    timeout(Duration::from_millis(20), admin::compact(&router)).await.ok();
    write(10_000..10_001).await;
    timeout(Duration::from_secs(120), admin::compact(&router)).await.unwrap().unwrap();
    assert_eq!(admin::status(&router,).await.shards[0].collections[0].1.readings, 10_001);
    node.shutdown().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_that_flush_together_keep_their_readings_and_changes_over_a_restart() {
    let folder = tempfile::TempDir::new().unwrap();
    let open = async || Node::open(NodeOptions::alone(folder.path().into(), 4, 4 << 30)).await;
    let spec = ReadingsSpec::default();
    let name = "plant.readings".parse().unwrap();
    let node = open().await.unwrap();
    let collection = admin::create_collection(&node.router(), &name, Some(spec.clone())).await;
    let collection = collection.unwrap();
    for hours in [0..50, 40..100] {
        let mut builder = BatchBuilder::default();
        for (hour, device) in hours.flat_map(|hour| (0..8).map(move |device| (hour, device))) {
            let reading = doc! {"deviceId": device, "timestamp": 0};
            builder.push_document(&reading, Hour(hour).start(), &spec).unwrap();
        }
        let batch = builder.finish(spec.shard_key);
        data::write_readings(&node.router(), &collection, batch).await.unwrap();
        admin::compact(&node.router()).await.unwrap();
    }
    node.shutdown().await.unwrap();

    let node = open().await.unwrap();
    for shard in admin::status(&node.router()).await.shards {
        assert_eq!(shard.collections[0].1.readings, 200);
        let changes =
            data::changes(&node.router(), shard.id, collection.id, 0, false).await.unwrap().buckets;
        assert_eq!(changes.len(), 100);
        let later =
            data::changes(&node.router(), shard.id, collection.id, changes[0].1, false).await;
        assert_eq!(later.unwrap().buckets, changes[40..]);
    }
    node.shutdown().await.unwrap();
}
