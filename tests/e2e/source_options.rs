//! Topic patterns, starts, pauses and schema registries, against Apache Kafka.

use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions};
use rdkafka::client::DefaultClientContext;
use rdkafka::{Offset, TopicPartitionList};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, json_lines, success, until};
use crate::registry::Registry;
use crate::workload::{READINGS, add_source};

const T: i64 = 1_718_452_800;
const QUICK: [&str; 2] = ["-X", "topic.metadata.refresh.interval.ms=300"];

#[test]
fn sources_do_as_their_options_say() {
    Kafka::share_among(&[
        a_pattern_is_shared_out_and_paused_on_every_node,
        a_start_is_fixed_when_the_source_is_added,
        what_ages_out_is_counted_once_and_a_lost_group_loses_nothing,
        readings_are_stored_while_their_checkpoint_waits_for_the_broker,
        a_failing_registry_holds_messages_and_an_unknown_id_does_not,
        messages_are_unwound_and_their_times_read_as_told,
    ]);
}

/// One reading of the device named as the topic at each of these seconds.
fn send(kafka: &Kafka, topic: &str, seconds: std::ops::Range<i64>) {
    let reading = |at: i64| json!({"deviceId": topic, "timestamp": T + at}).to_string();
    kafka.produce(topic, seconds.map(|at| (Some(at.to_string().into()), Some(reading(at).into()))));
}

#[track_caller]
fn source(sonde: &Sonde, what: &str, is_reached: impl Fn(&Value) -> bool) -> Value {
    until(what, || sonde.json(&["source", "list"]).pop().filter(&is_reached))
}

#[track_caller]
fn waiting(sonde: &Sonde, words: &str) -> Value {
    let says = |it: &Value| it["error"].as_str().is_some_and(|error| error.contains(words));
    source(sonde, words, |it| it["state"] == "waiting" && says(it))
}

fn admin(kafka: &Kafka) -> AdminClient<DefaultClientContext> {
    rdkafka::ClientConfig::new().set("bootstrap.servers", kafka.brokers()).create().unwrap()
}

fn try_add(sonde: &Sonde, kafka: &Kafka, topic: &str, flags: &[&str]) -> std::process::Output {
    let place = ["--brokers", &kafka.brokers(), "--topic", topic, "--collection", READINGS];
    sonde.run(&[&["source", "add", "s"], &place[..], flags].concat())
}

fn a_pattern_is_shared_out_and_paused_on_every_node(kafka: &Kafka) {
    let mut cluster = Cluster::start(2, &["--shards", "1"]);
    assert_refused(&try_add(&cluster[0], kafka, "site.*", &[]), &["^"]);
    assert_refused(&try_add(&cluster[0], kafka, "^site(", &[]), &["pattern"]);
    add_source(&cluster[0], kafka, "s", r"^site\.\d", &QUICK);
    waiting(&cluster[1], "no topic matches");

    for (topic, count) in [("site.1", 10), ("site.2", 20), ("site.x", 5)] {
        kafka.create_topic(topic, 1);
        send(kafka, topic, 0..count);
    }
    kafka.produce("site.2", [(None, Some("damaged".into()))]);
    let column = |source: &Value, key: &str| {
        json!(Vec::from_iter(source["partitions"].as_array().unwrap().iter().map(|it| &it[key])))
    };
    let status = source(&cluster[0], "a topic on each node", |it| {
        let nodes = column(it, "node");
        it["lag"] == 0 && nodes[0].is_string() && nodes[1].is_string() && nodes[0] != nodes[1]
    });
    assert_eq!(column(&status, "topic"), json!(["site.1", "site.2"]));
    assert_eq!(column(&status, "stored"), json!([10, 20]));
    let letters = cluster[0].query("plant.readings.rejected", &json!([]));
    assert_eq!((letters.len(), &letters[0]["topic"]), (1, &json!("site.2")));

    assert_refused(&cluster[1].run(&["source", "pause", "t"]), &["no source"]);
    cluster[1].ok(&["source", "pause", "s"]);
    send(kafka, "site.1", 10..13);
    send(kafka, "site.2", 20..24);
    cluster.restart(0);
    kafka.create_topic("site.3", 2);
    send(kafka, "site.3", 0..7);
    std::thread::sleep(Duration::from_secs(1));
    for node in [0, 1] {
        let status = source(&cluster[node], "the lag", |it| it["lag"] == 14);
        assert_eq!((&status["state"], &status["consumers"]), (&json!("paused"), &json!([])));
    }
    assert!(cluster[0].ok(&["status"]).contains("sonde source resume s"));
    assert_eq!(cluster[0].count(READINGS), 30);
    cluster[0].ok(&["source", "resume", "s"]);
    assert_eq!(cluster[1].caught_up("s")["stored"], 44);

    // One topic goes, one is made again and one appears, while the source runs.
    let deleted = admin(kafka);
    let deleted = deleted.delete_topics(&["site.1", "site.2"], &AdminOptions::new());
    assert!(futures::executor::block_on(deleted).unwrap().iter().all(Result::is_ok));
    for topic in ["site.2", "site.4"] {
        kafka.create_topic(topic, 1);
        send(kafka, topic, 100..130);
    }
    source(&cluster[0], "the new topics", |it| {
        it["lag"] == 0 && it["stored"] == 104 && it["state"] == "running"
    });
    assert_eq!(cluster[1].count(READINGS), 104);
}

fn a_start_is_fixed_when_the_source_is_added(kafka: &Kafka) {
    kafka.create_topic("late", 3);
    send(kafka, "late", 0..10);
    std::thread::sleep(Duration::from_millis(5));
    let between = bson::DateTime::now().try_to_rfc3339_string().unwrap();
    send(kafka, "late", 10..12);

    let mut sonde = Sonde::start(&[]);
    for (start, word) in [("soon", "latest"), ("42", "latest"), ("2200-01-01", "future")] {
        assert_refused(&try_add(&sonde, kafka, "late", &["--start", start]), &["--start", word]);
    }
    assert_eq!(sonde.status()["collections"], json!([]));
    let flags = ["--start", &between, "--dry-run", "--format", "json"];
    assert_eq!(json_lines(&success(try_add(&sonde, kafka, "late", &flags))).len(), 2);
    add_source(&sonde, kafka, "s", "late", &["--start", &between, "-X", "group.id=late"]);
    assert_eq!(sonde.caught_up("s")["stored"], 2);
    sonde.ok(&["source", "remove", "s"]);
    let flags = ["--start", "earliest", "-X", "group.id=late"];
    assert_refused(&try_add(&sonde, kafka, "late", &flags), &["has offsets", "--start"]);

    // It dies before it has joined its group, and more is sent while it is away.
    sonde.kill();
    sonde.launch("source-before-join=pause");
    assert!(sonde.comes_up());
    add_source(&sonde, kafka, "s", "late", &["--start", "latest"]);
    send(kafka, "late", 12..20);
    source(&sonde, "the lag from the start", |it| it["lag"] == 8);
    sonde.restart();
    let status = sonde.caught_up("s");
    assert_eq!([&status["stored"], &status["missed"]], [8, 0]);
    assert_eq!(sonde.count(READINGS), 10);
}

fn what_ages_out_is_counted_once_and_a_lost_group_loses_nothing(kafka: &Kafka) {
    kafka.create_topic("brief", 1);
    let (mut sonde, admin) = (Sonde::start(&[]), admin(kafka));
    add_source(&sonde, kafka, "s", "brief", &["-X", "auto.offset.reset=latest"]);
    send(kafka, "brief", 0..10);
    let group = sonde.caught_up("s")["group"].as_str().unwrap().to_owned();

    // Some of what waits ages out, then all of it, then some together with the group.
    for (sent, earliest, stored, missed) in [(20, 13, 17, 3), (30, 30, 17, 13), (40, 35, 22, 18)] {
        sonde.ok(&["source", "pause", "s"]);
        send(kafka, "brief", sent - 10..sent);
        let mut before = TopicPartitionList::new();
        before.add_partition_offset("brief", 0, Offset::Offset(earliest)).unwrap();
        futures::executor::block_on(admin.delete_records(&before, &AdminOptions::new())).unwrap();
        if sent == 40 {
            until("the group to be empty", || {
                let deleted = admin.delete_groups(&[&group], &AdminOptions::new());
                futures::executor::block_on(deleted).ok()?.remove(0).ok()
            });
        }
        sonde.ok(&["source", "resume", "s"]);
        source(&sonde, "the count", |it| it["stored"] == stored && it["missed"] == missed);
    }
    assert!(sonde.log().contains("missed 3 messages"));
    sonde.restart();
    send(kafka, "brief", 40..41);
    let status = sonde.caught_up("s");
    assert_eq!([&status["stored"], &status["missed"]], [23, 18]);
    assert!(sonde.ok(&["status"]).contains("18 messages aged out"));
}

fn readings_are_stored_while_their_checkpoint_waits_for_the_broker(kafka: &Kafka) {
    kafka.create_topic("unchecked", 1);
    let mut sonde = Sonde::start(&[]);
    sonde.launch("source-before-topic-check=pause");
    assert!(sonde.comes_up());
    add_source(&sonde, kafka, "s", "unchecked", &[]);
    for sent in [10, 20] {
        send(kafka, "unchecked", sent - 10..sent);
        until("the next write", || (sonde.count(READINGS) == sent as u64).then_some(()));
    }
    assert_eq!(source(&sonde, "no commit", |it| it["lag"] == 20)["stored"], 0);

    sonde.restart();
    assert_eq!(sonde.caught_up("s")["stored"], 20);
    assert_eq!(sonde.count(READINGS), 20);
}

/// A reading of the device `a` whose `place.floor` is 2, in Avro, at a small number of seconds.
fn avro(id: u32, second: u8) -> (Option<Vec<u8>>, Option<Vec<u8>>) {
    (None, Some([&[0], &id.to_be_bytes()[..], &[2, b'a', 2 * second, 4]].concat()))
}

fn a_failing_registry_holds_messages_and_an_unknown_id_does_not(kafka: &Kafka) {
    // The user `me`, with the password `hunter2/@!`.
    let registry = Registry::start("Basic bWU6aHVudGVyMi9AIQ==");
    let url = format!("http://me:hunter2/@%21@{}/", registry.address);
    let record = |name: &str, fields: &[(&str, &str)]| {
        let fields = Vec::from_iter(fields.iter().map(|it| json!({"name": it.0, "type": it.1})));
        json!({"type": "record", "name": name, "fields": fields}).to_string()
    };
    let entry = json!({
        "schema": record("Reading", &[("sensorId", "string"), ("ts", "long"), ("place", "Place")]),
        "references": [{"name": "Place", "subject": "a/b place", "version": 3}],
    });
    let place = json!({"schema": record("Place", &[("floor", "int")])});
    registry.put("/subjects/a%2Fb%20place/versions/3", place);
    (1..=2).for_each(|id| registry.put(&format!("/schemas/ids/{id}"), entry.clone()));
    kafka.create_topic("avro", 1);
    kafka.produce("avro", (0..20).map(|second| avro(1, second)));

    let sonde = Sonde::start(&[]);
    let preview = |url: &str| {
        try_add(&sonde, kafka, "avro", &["--schema-registry", url, "--dry-run", "--format", "json"])
    };
    assert_eq!(json_lines(&success(preview(&url)))[0]["place"], json!({"floor": 2}));
    assert_eq!(registry.requests(), 2);
    let secure = url.replace("http", "https");
    for (wrong, word) in [
        (url.replace("me:", "you:"), "401"),
        (url.replace("http", "ftp"), "URL"),
        (secure.clone(), "--schema-registry-ca"),
    ] {
        let refused = preview(&wrong);
        assert_refused(&refused, &[word]);
        assert!(!String::from_utf8_lossy(&refused.stderr).contains("hunter2"));
    }
    let authority = sonde.path("ca.pem");
    std::fs::copy(registry.authority.path("ca.pem"), &authority).unwrap();
    let flags = ["--schema-registry", &secure, "--schema-registry-ca", authority.to_str().unwrap()];
    add_source(&sonde, kafka, "s", "avro", &flags);
    std::fs::remove_file(authority).unwrap();
    assert_eq!(sonde.caught_up("s")["stored"], 20);

    registry.fail(Some(0));
    kafka.produce("avro", [avro(1, 20), avro(2, 21), avro(1, 22), avro(3, 23)]);
    waiting(&sonde, "schema registry");
    for status in [503, 404] {
        registry.fail(Some(status));
        waiting(&sonde, &status.to_string());
    }
    let status = source(&sonde, "what came before", |it| it["lag"] == 3);
    assert_eq!([&status["stored"], &status["rejected"]], [21, 0]);
    assert!(!sonde.status().to_string().contains("hunter2") && !sonde.log().contains("hunter2"));
    // It still takes orders.
    sonde.ok(&["source", "pause", "s"]);
    sonde.ok(&["source", "resume", "s"]);
    waiting(&sonde, "404");

    registry.fail(None);
    let status = source(&sonde, "the rest", |it| it["lag"] == 0 && it["state"] == "running");
    assert_eq!([&status["stored"], &status["rejected"]], [23, 1]);
    let letters = sonde.query("plant.readings.rejected", &json!([]));
    assert!(letters[0]["reason"].as_str().unwrap().contains("no schema 3"), "{letters:?}");

    registry.put("/schemas/ids/3", entry);
    kafka.produce("avro", [avro(3, 24)]);
    assert_eq!(sonde.caught_up("s")["stored"], 24);
    let on_floor = json!([{"$match": {"sensorId": "a", "place.floor": 2}}, {"$count": "n"}]);
    assert_eq!(sonde.query(READINGS, &on_floor), [json!({"n": 24})]);
}

fn messages_are_unwound_and_their_times_read_as_told(kafka: &Kafka) {
    kafka.create_topic("packed", 1);
    let message = json!({"sensorId": "a", "data": [{"ts": 1500}, {"ts": "2024-06-15 14:00:00"}]});
    kafka.produce("packed", [(None, Some(message.to_string().into()))]);
    let sonde = Sonde::start(&[]);
    assert_refused(&try_add(&sonde, kafka, "packed", &["--timezone", "Mars"]), &["time zone"]);
    let flags = ["--unwind", "data", "--time-unit", "ms", "--timezone", "Europe/Brussels"];
    add_source(&sonde, kafka, "s", "packed", &flags);
    assert_eq!(sonde.caught_up("s")["stored"], 2);
    let times = json!([{"$sort": {"ts": 1}}, {"$project": {"_id": 0, "ms": {"$toLong": "$ts"}}}]);
    assert_eq!(sonde.query(READINGS, &times), [json!({"ms": 1500}), json!({"ms": T * 1000})]);
}
