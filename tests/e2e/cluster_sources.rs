//! One Kafka source, consumed by every node of a cluster.

use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use serde_json::{Value, json};
use sonde::fleet::Fleet;

use crate::cluster::Cluster;
use crate::kafka::Kafka;
use crate::process::{Sonde, until};
use crate::workload::*;

const TOPIC: &str = "sensors";
/// Longer than a test waits, so that partitions move only if their owner gives them up.
const ENDLESS_SESSION: [&str; 2] = ["-X", "session.timeout.ms=1000000"];

/// Waits until exactly `nodes` nodes consume, and have each of the `partitions` once between them.
#[track_caller]
fn shared(sonde: &Sonde, nodes: usize, partitions: i64) -> Vec<Value> {
    until("the partitions to be shared out", || {
        let consumers = sonde.json(&["source", "list"]).pop()?["consumers"].as_array()?.clone();
        let held = consumers.iter().map(|consumer| consumer["partitions"].as_array().unwrap());
        let is_fair = held.clone().all(|own| own.len() >= partitions as usize / nodes);
        let mut held: Vec<_> = held.flatten().filter_map(Value::as_i64).collect();
        held.sort();
        let is_whole = held.into_iter().eq(0..partitions);
        (consumers.len() == nodes && is_fair && is_whole).then_some(consumers)
    })
}

fn damage(kafka: &Kafka, count: u32) {
    let message = |key: u32| (Some(key.to_string().into()), Some("damaged".into()));
    kafka.produce(TOPIC, (0..count).map(message));
}

#[track_caller]
fn assert_counted(sonde: &Sonde, stored: u64, rejected: u64) {
    let source = sonde.caught_up("fleet");
    assert_eq!([&source["stored"], &source["rejected"]], [stored, rejected], "{source}");
}

fn admin(kafka: &Kafka) -> AdminClient<DefaultClientContext> {
    rdkafka::ClientConfig::new().set("bootstrap.servers", kafka.brokers()).create().unwrap()
}

#[test]
fn partitions_spread_over_the_data_nodes_and_move_when_one_is_killed() {
    let fleet = Fleet { devices: 200, rounds: 90, ..Fleet::default() };
    let (kafka, mut readings) = (Kafka::start(), fleet.readings());
    kafka.create_topic(TOPIC, 6);
    let mut cluster = Cluster::start(3, &["--shards", "3"]);
    let router = cluster.add_router();
    add_source(&cluster[router], &kafka, "fleet", TOPIC, &["-X", "group.instance.id=mine"]);
    shared(&cluster[router], 3, 6);
    produce(&kafka, TOPIC, readings.by_ref().take(6000));
    damage(&kafka, 12);
    assert_counted(&cluster[router], 6000, 12);

    // It dies with a write stored and counted, but not committed.
    cluster.restart_with(1, "source-before-commit=pause");
    produce(&kafka, TOPIC, readings.by_ref().take(6000));
    until("its write", || (cluster[router].count(READINGS) > 6000).then_some(()));
    cluster.kill(1);
    produce(&kafka, TOPIC, readings);
    damage(&kafka, 12);
    shared(&cluster[router], 2, 6);
    for node in cluster.others(1) {
        assert_counted(&cluster[node], fleet.total(), 24);
    }
    assert_holds(&cluster[router], fleet.readings());
    assert_eq!(cluster[router].count("plant.readings.rejected"), 24);

    cluster.restart(1);
    shared(&cluster[router], 3, 6);
    until("every node to say the same", || {
        let lists = [0, 1, 2, router].map(|node| cluster[node].json(&["source", "list"]));
        (lists.iter().all(|list| *list == lists[0]) && lists[0][0]["state"] == "running")
            .then_some(())
    });
    assert_counted(&cluster[1], fleet.total(), 24);
}

#[test]
fn a_node_that_stops_or_is_removed_hands_its_partitions_over_and_so_does_a_removed_source() {
    let fleet = Fleet { devices: 50, rounds: 4, ..Fleet::default() };
    let (kafka, mut readings) = (Kafka::start(), fleet.readings());
    kafka.create_topic(TOPIC, 6);
    let mut cluster = Cluster::start(3, &["--shards", "2"]);
    let patient = ["-X", "max.poll.interval.ms=1000000"];
    add_source(&cluster[0], &kafka, "fleet", TOPIC, &[ENDLESS_SESSION, patient].concat());
    shared(&cluster[0], 3, 6);
    cluster.stop(2);
    shared(&cluster[0], 2, 6);
    produce(&kafka, TOPIC, readings.by_ref().take(100));
    assert_counted(&cluster[0], 100, 0);

    cluster.restart(2);
    shared(&cluster[0], 3, 6);
    cluster[0].ok(&["node", "remove", &cluster.address(1)]);
    shared(&cluster[0], 2, 6);
    produce(&kafka, TOPIC, readings);
    assert_counted(&cluster[2], 200, 0);

    // Only an empty group can be deleted.
    let group = cluster[0].caught_up("fleet")["group"].as_str().unwrap().to_owned();
    cluster[2].ok(&["source", "remove", "fleet"]);
    delete_group(&kafka, &group);

    // With no majority left, a node still stops.
    add_source(&cluster[0], &kafka, "fleet", TOPIC, &[]);
    shared(&cluster[0], 2, 6);
    cluster.kill(2);
    produce(&kafka, TOPIC, fleet.readings());
    cluster.stop(0);
}

fn delete_group(kafka: &Kafka, group: &str) {
    let admin = admin(kafka);
    until("the group to be empty", || {
        let deleted = admin.delete_groups(&[group], &AdminOptions::new());
        futures::executor::block_on(deleted).ok()?.remove(0).ok()
    });
}

#[test]
fn a_paused_consumer_does_not_undo_a_correction() {
    let kafka = Kafka::start();
    kafka.create_topic(TOPIC, 1);
    let send = |t: i32| {
        let reading = json!({"deviceId": "a", "timestamp": 1718452800, "t": t});
        kafka.produce(TOPIC, [(None, Some(reading.to_string().into()))]);
    };
    let mut cluster = Cluster::start(3, &["--shards", "1"]);
    // The first node gets the only partition.
    let held = "source-write-in-hand=1*print(a write is in hand);source-before-write=1*sleep(5000)";
    cluster.restart_with(0, held);
    cluster.settle();
    add_source(&cluster[1], &kafka, "fleet", TOPIC, &["--on-conflict", "merge"]);
    until("the first node to own the partition", || {
        (shared(&cluster[1], 3, 1)[0]["partitions"] == json!([0])).then_some(())
    });
    send(1);
    until("its write", || cluster[0].log().contains("a write is in hand").then_some(()));
    cluster.pause(0);
    // So that it writes as soon as it resumes.
    std::thread::sleep(std::time::Duration::from_secs(5));
    send(2);
    assert_counted(&cluster[1], 2, 0);

    cluster.resume(0);
    shared(&cluster[1], 3, 1);
    assert_counted(&cluster[0], 2, 0);
    let stored = cluster[1].query(READINGS, &json!([{"$project": {"_id": 0, "t": 1}}]));
    assert_eq!(stored, [json!({"t": 2})]);
}

#[test]
fn a_source_goes_on_after_its_group_is_deleted_and_after_its_topic_is_made_again() {
    let fleet = Fleet { devices: 50, rounds: 6, ..Fleet::default() };
    let (kafka, mut readings) = (Kafka::start(), fleet.readings());
    kafka.create_topic(TOPIC, 6);
    let mut cluster = Cluster::start(3, &["--shards", "2"]);
    add_source(&cluster[0], &kafka, "fleet", TOPIC, &["-X", "group.id=plant"]);
    // The new group must not reach this one's generation by itself.
    for _ in 0..4 {
        shared(&cluster[0], 3, 6);
        cluster.stop(2);
        shared(&cluster[0], 2, 6);
        cluster.restart(2);
    }
    shared(&cluster[0], 3, 6);
    produce(&kafka, TOPIC, readings.by_ref().take(100));
    assert_counted(&cluster[0], 100, 0);

    (0..3).for_each(|node| cluster.kill(node));
    delete_group(&kafka, "plant");
    produce(&kafka, TOPIC, readings.by_ref().take(100));
    (0..3).for_each(|node| cluster.restart(node));
    assert_counted(&cluster[1], 200, 0);
    assert!((0..3).any(|node| cluster[node].log().contains("fenced")));

    shared(&cluster[0], 3, 6);
    let deleted = admin(&kafka);
    let deleted = deleted.delete_topics(&[TOPIC], &AdminOptions::new());
    futures::executor::block_on(deleted).unwrap().remove(0).unwrap();
    kafka.create_topic(TOPIC, 6);
    produce(&kafka, TOPIC, readings);
    assert_counted(&cluster[2], 300, 0);
    assert_holds(&cluster[0], fleet.readings());
}

#[test]
fn ingest_goes_on_without_the_catalog_which_catches_up_later() {
    let fleet = Fleet { devices: 50, rounds: 4, ..Fleet::default() };
    let (mut kafka, mut readings) = (Kafka::start(), fleet.readings());
    kafka.create_topic(TOPIC, 4);
    let mut cluster = Cluster::start(2, &["--shards", "2", "--replicas", "1"]);
    cluster.spread();
    assert_eq!(cluster.catalog_primary(), 0);
    // A plain collection lies on one shard, and each new one on the next.
    until("a collection on the second node", || {
        cluster[0].ok(&["collection", "create", READINGS, "--plain"]);
        let shards = cluster[0].status()["shards"].as_array()?.clone();
        if shards.iter().any(|it| it["chunks"] == 1 && it["primary"] == cluster.address(1)) {
            return Some(());
        }
        cluster[0].ok(&["collection", "drop", READINGS, "--yes"]);
        None
    });
    add_source(&cluster[0], &kafka, "fleet", TOPIC, &["--plain"]);
    shared(&cluster[0], 2, 4);
    produce(&kafka, TOPIC, readings.by_ref().take(100));
    assert_counted(&cluster[0], 100, 0);

    cluster.kill(0);
    produce(&kafka, TOPIC, readings);
    assert_counted(&cluster[1], 200, 0);
    // Now only the group's commits have the counters.
    cluster.restart(1);
    assert_counted(&cluster[1], 200, 0);
    assert_eq!(cluster[1].count(READINGS), 200);

    cluster.restart(0);
    shared(&cluster[0], 2, 4);
    until("the catalog to have the counters", || {
        kafka.stop();
        cluster.pause(1);
        let stored = cluster[0].json(&["source", "list"])[0]["stored"].clone();
        cluster.resume(1);
        (stored == 200).then_some(()).or_else(|| {
            kafka.restart();
            shared(&cluster[0], 2, 4);
            None
        })
    });
}

#[test]
fn a_node_that_reaches_only_the_broker_gives_its_partitions_up_until_it_is_back() {
    let fleet = Fleet { devices: 50, rounds: 4, ..Fleet::default() };
    let kafka = Kafka::start();
    kafka.create_topic(TOPIC, 6);
    let mut cluster = Cluster::partitionable(3, &["--shards", "3"]);
    cluster.spread();
    add_source(&cluster[0], &kafka, "fleet", TOPIC, &[]);
    shared(&cluster[0], 3, 6);
    cluster.isolate(2);
    produce(&kafka, TOPIC, fleet.readings());
    assert_counted(&cluster[0], 200, 0);
    shared(&cluster[0], 2, 6);

    cluster.heal();
    shared(&cluster[2], 3, 6);
    assert_counted(&cluster[2], 200, 0);
    assert_holds(&cluster[2], fleet.readings());
}
