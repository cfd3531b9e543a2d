//! From Apache Kafka to answers.

use bson::doc;
use rdkafka::admin::{AdminClient, AdminOptions};
use serde_json::{Value, json};
use sonde::fleet::{Fleet, START_MILLIS};

use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, until};
use crate::workload::*;

/// `SONDE_TEST_DEVICES=10000 SONDE_TEST_ROUNDS=720` makes this the full workload.
#[test]
fn a_fleet_flows_through_kafka_into_four_shards_and_out_through_grpcurl() {
    let (devices, rounds) = (setting("SONDE_TEST_DEVICES", 400), setting("SONDE_TEST_ROUNDS", 120));
    let fleet = Fleet { devices, rounds, ..Fleet::default() };
    let kafka = Kafka::start();
    kafka.create_topic("sensors", 8);
    produce(&kafka, "sensors", fleet.readings());
    let sonde = Sonde::start(&["--shards", "4"]);
    add_source(&sonde, &kafka, "fleet", "sensors", &[]);

    let source = sonde.caught_up("fleet");
    assert_eq!((&source["stored"], &source["rejected"]), (&json!(fleet.total()), &json!(0)));
    assert_fair(&sonde, 4, fleet.total());
    let request = json!({"collection": READINGS, "pipeline_json": hourly_top().to_string()});
    let messages = call(&sonde, "sonde.v1.Query/Aggregate", &request);
    let rows = messages.iter().flat_map(|message| message["documentsJson"].as_array().unwrap());
    let rows: Vec<Value> = rows.map(|row| row.as_str().unwrap().parse().unwrap()).collect();
    assert_hourly_top(&rows, fleet);
    assert_eq!(sonde.explain(READINGS, &hourly_top())["readingsRead"], 0);
}

#[test]
fn an_unreadable_message_becomes_one_dead_letter_and_stops_nothing() {
    let kafka = Kafka::start();
    kafka.create_topic("mixed", 1);
    let time = bson::DateTime::from_millis(START_MILLIS);
    let values = [
        Some(br#"{"deviceId": "a", "timestamp": 1718452800, "t": 1}"#.to_vec()),
        Some(br#"{"deviceId":"a","timest"#.to_vec()),
        None,
        Some(doc! { "deviceId": "b", "timestamp": time, "t": 2 }.to_vec().unwrap()),
    ];
    kafka.produce("mixed", values.map(|value| (None, value)));
    let sonde = Sonde::start(&[]);

    let brokers = kafka.brokers();
    let place = ["--brokers", &brokers, "--topic", "mixed", "--collection", READINGS];
    let preview = sonde.run(&[&["source", "add", "first", "--dry-run"], &place[..]].concat());
    assert_refused(&preview, &["offset 1"]);
    assert_eq!(String::from_utf8_lossy(&preview.stdout).matches("2024-06-15T12:00:00Z").count(), 2);
    assert_eq!(sonde.status()["collections"], json!([]));

    // The second source reads the same messages again.
    for name in ["first", "second"] {
        add_source(&sonde, &kafka, name, "mixed", &[]);
        let source = sonde.caught_up(name);
        assert_eq!(["stored", "rejected", "skipped"].map(|key| source[key].clone()), [2, 1, 1]);
        let sum = json!([{"$group": {"_id": null, "t": {"$sum": "$t"}}}]);
        assert_eq!(sonde.query(READINGS, &sum), [json!({"_id": null, "t": 3})]);
        let letters = sonde.query("plant.readings.rejected", &json!([]));
        assert_eq!(letters.len(), 1);
        for part in ["mixed", "partition", "offset", "reason"] {
            assert!(letters[0].to_string().contains(part), "{part} is not in {}", letters[0]);
        }
    }
    assert!(sonde.ok(&["status"]).contains("sonde rejected list plant.readings"));
}

#[test]
fn a_source_outlives_restarts_of_the_server_and_of_the_broker_until_it_is_removed() {
    let fleet = Fleet { devices: 20, rounds: 30, ..Fleet::default() };
    let mut readings = fleet.readings();
    let mut kafka = Kafka::start();
    kafka.create_topic("sensors", 2);
    let mut sonde = Sonde::start(&["--shards", "2"]);
    add_source(&sonde, &kafka, "fleet", "sensors", &[]);
    produce(&kafka, "sensors", readings.by_ref().take(200));
    sonde.caught_up("fleet");

    sonde.stop("TERM");
    produce(&kafka, "sensors", readings.by_ref().take(200));
    sonde.restart();
    assert_eq!(sonde.caught_up("fleet")["stored"], 400);

    kafka.stop();
    sonde.stop("TERM");
    sonde.restart();
    until("the source to say why it waits", || {
        sonde.status()["sources"][0]["error"].as_str().map(drop)
    });
    kafka.restart();
    produce(&kafka, "sensors", readings);
    until("the source to resume", || (sonde.count(READINGS) == fleet.total()).then_some(()));

    assert_refused(&sonde.run(&["collection", "drop", READINGS, "--yes"]), &["fleet"]);
    sonde.ok(&["source", "remove", "fleet"]);
    sonde.restart();
    assert_eq!(sonde.status()["sources"], json!([]));
    assert_holds(&sonde, fleet.readings());
}

#[test]
fn a_refused_source_leaves_nothing_behind_and_secrets_are_not_shown() {
    // Something of this test's own that listens, and never answers.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let brokers = silent.local_addr().unwrap().to_string();
    let sonde = Sonde::start(&[]);
    let add = |name, collection, property| {
        let place = ["--brokers", &brokers, "--topic", "t", "--collection", collection];
        sonde.run(&[&["source", "add", name, "-X", property], &place[..]].concat())
    };
    assert_refused(&add("s", "a.b", "no.such.property=1"), &["no.such.property"]);
    assert_refused(&add("s", "a.b", "hunter2"), &["KEY=VALUE"]);
    assert_refused(&add("", "a.b", "client.id=x"), &["name"]);
    assert_refused(&sonde.run(&["source", "remove", "s"]), &["source"]);
    assert_eq!(sonde.status()["collections"], json!([]));

    let added = add("s", "a.b", "sasl.password=hunter2");
    assert!(added.status.success() && String::from_utf8_lossy(&added.stderr).contains("default"));
    assert!(add("first", "a.b", "group.id=g").status.success());
    assert_refused(&add("second", "a.c", "group.id=g"), &["first", "group.id"]);
    assert!(add("second", "a.b", "group.id=h").status.success());
    assert_refused(&add("s", "a.c", "client.id=x"), &["exists"]);
    let status = sonde.status().to_string();
    assert!(status.contains("sasl.password") && !status.contains("a.c"), "{status}");
    assert!(!status.contains("hunter2") && !sonde.log().contains("hunter2"));
}

#[test]
fn fields_are_found_in_a_topic_and_a_topic_made_again_is_read_from_its_start() {
    let kafka = Kafka::start();
    let admin: AdminClient<_> =
        rdkafka::ClientConfig::new().set("bootstrap.servers", kafka.brokers()).create().unwrap();
    let fill = |device: &str, count: i64| {
        kafka.create_topic("sensors", 1);
        let reading = |at| json!({"sensorId": device, "ts": START_MILLIS + at}).to_string();
        let values = std::iter::once("damaged".into()).chain((0..count).map(reading));
        kafka.produce("sensors", values.map(|value| (Some("key".into()), Some(value.into()))));
    };
    fill("0", 10);
    let mut sonde = Sonde::start(&[]);
    let place = ["--brokers", &kafka.brokers(), "--topic", "sensors", "--collection", READINGS];
    let preview = sonde.run(&[&["source", "add", "s", "--dry-run"], &place[..]].concat());
    assert_refused(&preview, &["\"sensorId\"", "\"ts\"", "1 dead letter"]);
    add_source(&sonde, &kafka, "s", "sensors", &[]);
    assert_eq!(sonde.caught_up("s")["stored"], 10);

    // Longer than the last, as long, shorter, and longer while the server is away.
    let mut total = 10;
    for (round, count, is_away) in [(1, 25, false), (2, 25, false), (3, 5, false), (4, 40, true)] {
        if is_away {
            sonde.kill();
        }
        let deleted = admin.delete_topics(&["sensors"], &AdminOptions::new());
        futures::executor::block_on(deleted).unwrap().remove(0).unwrap();
        fill(&round.to_string(), count);
        if is_away {
            sonde.restart();
        }
        total += count;
        let source = sonde.caught_up("s");
        assert_eq!((&source["stored"], &source["rejected"]), (&json!(total), &json!(round + 1)));
        assert_eq!(sonde.count(READINGS), total as u64);
        assert_eq!(sonde.query("plant.readings.rejected", &json!([])).len(), round + 1);
    }
}
