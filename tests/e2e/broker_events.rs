//! What happens to a topic under a source, and what producers put in a record, on Apache Kafka.

use std::fs::{self, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, json_lines, until};
use crate::registry::Registry;
use crate::workload::{READINGS, add_source};

const T: i64 = 1_718_452_800;
const PATIENCE: Duration = Duration::from_secs(180);
const LETTERS: &str = "plant.readings.rejected";

#[test]
fn a_source_keeps_every_reading_whatever_the_broker_holds() {
    Kafka::share_among(&[
        partitions_added_while_the_server_is_stopped_are_read,
        a_corrupt_batch_holds_its_partition_until_it_is_skipped_or_repaired,
        a_batch_with_a_damaged_header_holds_its_partition_too,
        the_lag_behind_an_open_transaction_shows_with_its_cause,
        keys_and_schema_headers_are_decoded_and_replayed,
    ]);
}

fn reading(n: i64) -> String {
    json!({"deviceId": "a", "timestamp": T + n, "n": n}).to_string()
}

/// Sends these readings to one partition, as one batch.
fn send_batch(kafka: &Kafka, topic: &str, partition: i32, numbers: Range<i64>) {
    let mut config = kafka.client();
    config.set("linger.ms", "60000").set("batch.num.messages", numbers.clone().count().to_string());
    let producer: BaseProducer = config.create().unwrap();
    for value in numbers.map(reading) {
        producer
            .send(BaseRecord::<(), str>::to(topic).partition(partition).payload(&value))
            .unwrap();
    }
    // A flush would end the wait for a full batch.
    until("the batch to be taken", || {
        producer.poll(Duration::ZERO);
        (producer.in_flight_count() == 0).then_some(())
    });
}

#[track_caller]
fn source(sonde: &Sonde, what: &str, is_reached: impl Fn(&Value) -> bool) -> Value {
    until(what, || sonde.json(&["source", "list"]).pop().filter(&is_reached))
}

fn says(source: &Value, words: &str) -> bool {
    source["error"].as_str().is_some_and(|error| error.contains(words))
}

fn partitions_added_while_the_server_is_stopped_are_read(kafka: &Kafka) {
    kafka.create_topic("growing", 2);
    let mut sonde = Sonde::start(&[]);
    // The old member must outlast the restart, as it does by default.
    add_source(&sonde, kafka, "s", "growing", &["-X", "session.timeout.ms=8000"]);
    send_batch(kafka, "growing", 0, 0..100);
    assert_eq!(sonde.caught_up("s")["stored"], 100);

    sonde.stop("TERM");
    kafka.raise_partitions("growing", 6);
    sonde.restart();
    (0..6).zip(1..).for_each(|(to, n)| send_batch(kafka, "growing", to, n * 100..n * 100 + 100));
    assert_eq!(sonde.caught_up("s")["stored"], 700);

    kafka.raise_partitions("growing", 7);
    send_batch(kafka, "growing", 6, 700..710);
    assert_eq!(sonde.caught_up("s")["stored"], 710);
    assert_eq!(sonde.count(READINGS), 710);
}

/// Flips a bit of reading `n` in the broker's log of partition 0. A second call restores it.
fn flip(kafka: &Kafka, topic: &str, n: i64) {
    let (path, text) = (kafka.first_segment(topic, 0), reading(n));
    let log = fs::read(&path).unwrap();
    let at = log.windows(text.len() - 1).position(|it| *it == text.as_bytes()[1..]).unwrap() - 1;
    let file = OpenOptions::new().write(true).open(path).unwrap();
    file.write_all_at(&[log[at] ^ 1], at as u64).unwrap();
}

fn a_corrupt_batch_holds_its_partition_until_it_is_skipped_or_repaired(kafka: &Kafka) {
    kafka.create_topic("rotten", 2);
    for numbers in [0..10, 10..35, 35..40, 40..50, 50..60] {
        send_batch(kafka, "rotten", 0, numbers);
    }
    [20, 37].into_iter().for_each(|n| flip(kafka, "rotten", n));
    let mut sonde = Sonde::start(&[]);
    add_source(&sonde, kafka, "s", "rotten", &[]);
    let command = "`sonde source skip s rotten/0@10`";
    let status = source(&sonde, "the stall", |it| says(it, command) && it["lag"] == 50);
    assert_eq!((&status["state"], &status["stored"]), (&json!("waiting"), &json!(10)));
    assert!(sonde.ok(&["status"]).contains(command));

    // Its neighbour goes on, and what is deleted stays deleted, through a restart too.
    sonde.ok(&["delete", READINGS, "--filter", r#"{"n": {"$lt": 5}}"#]);
    sonde.restart();
    send_batch(kafka, "rotten", 1, 100..120);
    source(&sonde, "the other partition", |it| says(it, command) && it["stored"] == 30);
    assert_refused(&sonde.run(&["source", "skip", "s", "rotten/0@11"]), &["does not wait"]);
    assert_refused(&sonde.run(&["source", "skip", "s", "10"]), &["sensors/0@1500"]);

    // The next batch is corrupt too, and is not given up with this one.
    let skipped = sonde.json(&["source", "skip", "s", "rotten/0@10"]);
    assert_eq!(skipped, [json!({"skipped": 25, "resumedAt": 35})]);
    source(&sonde, "the second stall", |it| says(it, "rotten/0@35"));
    flip(kafka, "rotten", 37);
    let status = source(&sonde, "the repair", |it| it["lag"] == 0 && it["state"] == "running");
    assert_eq!([&status["stored"], &status["corrupt"], &status["missed"]], [55, 25, 0]);
    let stored = sonde.query(READINGS, &json!([{"$sort": {"n": 1}}]));
    let stored = Vec::from_iter(stored.iter().map(|it| it["n"].as_i64().unwrap()));
    assert_eq!(stored, Vec::from_iter((5..10).chain(35..60).chain(100..120)));
}

/// The checksum covers neither a batch's offset, nor its length, nor its format's version.
fn a_batch_with_a_damaged_header_holds_its_partition_too(kafka: &Kafka) {
    let sonde = Sonde::start(&[]);
    for (topic, byte) in [("offset", 5), ("length", 8), ("version", 16)] {
        kafka.create_topic(topic, 1);
        send_batch(kafka, topic, 0, 0..10);
        let file = OpenOptions::new().read(true).write(true).open(kafka.first_segment(topic, 0));
        let file = file.unwrap();
        let at = file.metadata().unwrap().len() + byte;
        // Large enough for the broker's index to have an entry for the next.
        send_batch(kafka, topic, 0, 10..210);
        send_batch(kafka, topic, 0, 210..211);
        send_batch(kafka, topic, 0, 211..220);
        let mut damaged = [0];
        file.read_exact_at(&mut damaged, at).unwrap();
        file.write_all_at(&[damaged[0] ^ 0x80], at).unwrap();

        add_source(&sonde, kafka, "s", topic, &[]);
        let place = format!("{topic}/0@10");
        source(&sonde, &place, |it| says(it, &place) && it["stored"] == 10);
        // The broker fails in any of several ways on a fetch that starts at an unknown version.
        if topic != "version" {
            sonde.ok(&["source", "skip", "s", &place]);
            let status = sonde.caught_up("s");
            assert_eq!([&status["stored"], &status["corrupt"]], [20, 200], "{topic}");
        }
        sonde.ok(&["source", "remove", "s"]);
    }
    assert_eq!(sonde.count(READINGS), 20);
}

fn the_lag_behind_an_open_transaction_shows_with_its_cause(kafka: &Kafka) {
    kafka.create_topic("held", 1);
    send_batch(kafka, "held", 0, 0..5);
    let producer: BaseProducer = kafka.client().set("transactional.id", "held").create().unwrap();
    producer.init_transactions(PATIENCE).unwrap();
    producer.begin_transaction().unwrap();
    producer.send(BaseRecord::<(), str>::to("held").payload(&reading(5))).unwrap();
    producer.flush(PATIENCE).unwrap();
    send_batch(kafka, "held", 0, 6..1006);

    let sonde = Sonde::start(&[]);
    add_source(&sonde, kafka, "s", "held", &[]);
    let status = source(&sonde, "the cause", |it| says(it, "open transaction, at offset 5"));
    assert_eq!([&status["lag"], &status["stored"]], [1001, 5]);
    producer.abort_transaction(PATIENCE).unwrap();
    let status = sonde.caught_up("s");
    assert_eq!((&status["stored"], &status["error"]), (&json!(1005), &Value::Null));
}

fn keys_and_schema_headers_are_decoded_and_replayed(kafka: &Kafka) {
    let registry = Registry::start("Basic YTpi");
    let fields = json!([{"name": "timestamp", "type": "long"}, {"name": "n", "type": "int"}]);
    let schema = json!({"type": "record", "name": "R", "namespace": "my-plant", "fields": fields});
    let entry = json!({"schema": schema.to_string()});
    registry.put("/schemas/guids/07070707-0707-0707-0707-070707070707", entry.clone());
    registry.put("/schemas/ids/1", json!({"schema": "\"string\""}));
    let guid = [&[1][..], &[7; 16]].concat();
    let (string, late): (&[u8], &[u8]) = (&[0, 0, 0, 0, 1], &[0, 0, 0, 0, 2]);

    kafka.create_topic("keyed", 1);
    let producer: BaseProducer = kafka.client().create().unwrap();
    let send = |key: &[u8], value: &[u8], headers: &[(&str, &[u8])]| {
        let add = |all: OwnedHeaders, &(key, value): &(&str, &[u8])| {
            all.insert(Header { key, value: Some(value) })
        };
        let record = BaseRecord::to("keyed").key(key).payload(value);
        producer.send(record.headers(headers.iter().fold(OwnedHeaders::new(), add))).unwrap();
    };
    let text = |n: u8| json!({"timestamp": n, "n": n}).to_string().into_bytes();
    send(b"\x02a", &[0, 0], &[("__key_schema_id", string), ("__value_schema_id", &guid)]);
    send(b"\"a\"", &text(1), &[]);
    send(&[string, b"\x04ab"].concat(), &text(2), &[]);
    send(&7_i64.to_be_bytes(), &text(3), &[]);
    // Its first five bytes would name the schema 59.
    send(&1_000_000_000_i64.to_be_bytes(), &text(4), &[]);
    send(b"a", &[10, 10], &[("trace", b"\xff"), ("__value_schema_id", late)]);
    send(b"\x01\x02\x03", &text(6), &[]);
    producer.flush(PATIENCE).unwrap();

    let sonde = Sonde::start(&[]);
    let url = format!("http://a:b@{}", registry.address);
    let place = ["--brokers", &kafka.brokers(), "--topic", "keyed", "--collection", READINGS];
    let flags = ["--schema-registry", &url, "--dry-run", "--format", "json"];
    let preview = sonde.run(&[&["source", "add", "s"], &place[..], &flags].concat());
    assert_eq!(json_lines(&String::from_utf8_lossy(&preview.stdout)).len(), 5, "{preview:?}");
    add_source(&sonde, kafka, "s", "keyed", &flags[..2]);
    let status = sonde.caught_up("s");
    assert_eq!([&status["stored"], &status["deviceFromKey"], &status["rejected"]], [5, 5, 2]);
    let letters = sonde.query(LETTERS, &json!([{"$sort": {"offset": 1}}]));
    let binary = |base64: &str| json!({"$binary": {"base64": base64, "subType": "00"}});
    let headers = json!([
        {"key": "trace", "value": binary("/w==")},
        {"key": "__value_schema_id", "value": binary("AAAAAAI=")},
    ]);
    assert_eq!(letters[0]["headers"], headers);
    assert!(letters[1]["reason"].as_str().unwrap().contains("key is binary"), "{letters:?}");

    registry.put("/schemas/ids/2", entry);
    let report = sonde.json(&["rejected", "replay", READINGS]).remove(0);
    assert_eq!([&report["replayed"], &report["kept"]], [1, 1]);
    let stored = sonde.query(READINGS, &json!([{"$sort": {"n": 1}}]));
    let devices = Vec::from_iter(stored.iter().map(|it| &it["deviceId"]));
    assert_eq!(json!(devices), json!(["a", "a", "ab", 7, 1_000_000_000, "a"]));
}
