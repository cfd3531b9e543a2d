//! Which messages of a topic are the same reading, on Apache Kafka.

use std::time::Duration;

use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::kafka::Kafka;
use crate::process::Sonde;
use crate::workload::{READINGS, add_source};

const T_MILLIS: i64 = 1_718_452_800_000;

#[test]
fn each_reading_of_a_topic_counts_once() {
    Kafka::share_among(&[
        equal_pulses_in_one_millisecond_all_count_and_a_second_reading_adds_none,
        messages_that_the_broker_stamps_all_count,
        rows_that_share_a_device_and_a_time_are_kept_unless_equal,
        line_protocol_merges_unless_it_takes_the_records_time,
    ]);
}

/// Sends each value with the same key and the same record timestamp, to alternate partitions.
fn send<'a>(
    kafka: &Kafka,
    topic: &str,
    partitions: i32,
    values: impl IntoIterator<Item = &'a str>,
) {
    let producer: BaseProducer = kafka.client().set("enable.idempotence", "true").create().unwrap();
    for (value, partition) in values.into_iter().zip((0..partitions).cycle()) {
        let record = BaseRecord::to(topic).key("gauge").payload(value);
        producer.send(record.partition(partition).timestamp(T_MILLIS)).unwrap();
    }
    producer.flush(Duration::from_secs(180)).unwrap();
}

/// How many readings there are, and the sum of their `v`.
fn totals(sonde: &Sonde) -> Value {
    let group = json!([{"$group": {"_id": null, "n": {"$sum": 1}, "sum": {"$sum": "$v"}}}]);
    let row = sonde.query(READINGS, &group).remove(0);
    json!([row["n"], row["sum"]])
}

/// Adds a source, waits for it to read the whole topic, and returns its last status.
fn read_all(sonde: &Sonde, kafka: &Kafka, topic: &str, flags: &[&str]) -> Value {
    add_source(sonde, kafka, "s", topic, flags);
    let status = sonde.caught_up("s");
    sonde.ok(&["source", "remove", "s"]);
    status
}

fn equal_pulses_in_one_millisecond_all_count_and_a_second_reading_adds_none(kafka: &Kafka) {
    kafka.create_topic("pulses", 2);
    send(kafka, "pulses", 2, [r#"{"v": 1}"#; 1000]);
    let mut sonde = Sonde::start(&["--shards", "2"]);
    assert_eq!(read_all(&sonde, kafka, "pulses", &[])["timeFromRecord"], 1000);
    assert_eq!(totals(&sonde), json!([1000, 1000]));

    // The items of one message count too, and so do those that first become dead letters.
    let misnamed = r#"[{"v": 1}, {"sensorId": "gauge", "v": 1}, {"sensorId": "gauge", "v": 1}]"#;
    send(kafka, "pulses", 1, [r#"[{"v": 1}, {"v": 1}]"#, "{\"v\": 1}\n{\"v\": 1}", misnamed]);
    for _ in 0..2 {
        sonde.restart();
        assert_eq!(read_all(&sonde, kafka, "pulses", &[])["rejected"], 2);
        sonde.ok(&["rejected", "replay", READINGS, "--device-field", "sensorId"]);
        assert_eq!(totals(&sonde), json!([1007, 1007]));
    }
    let pulse =
        json!({"v": 1, "deviceId": "gauge", "timestamp": {"$date": "2024-06-15T12:00:00Z"}});
    assert!(sonde.query(READINGS, &json!([])).iter().all(|reading| *reading == pulse));

    // A time that was never set is no time.
    send(kafka, "pulses", 2, [r#"{"deviceId": "a", "timestamp": 0, "v": 1}"#; 1000]);
    read_all(&sonde, kafka, "pulses", &[]);
    assert_eq!(totals(&sonde), json!([2007, 2007]));
}

fn messages_that_the_broker_stamps_all_count(kafka: &Kafka) {
    kafka.create_topic_with("stamped", 1, &[("message.timestamp.type", "LogAppendTime")]);
    send(kafka, "stamped", 1, [r#"{"v": 2}"#; 200]);
    let sonde = Sonde::start(&[]);
    for _ in 0..2 {
        read_all(&sonde, kafka, "stamped", &[]);
        assert_eq!(totals(&sonde), json!([200, 400]));
    }
    let producers_time = json!([{"$match": {"timestamp": {"$date": "2024-06-15T12:00:00Z"}}}]);
    assert_eq!(sonde.query(READINGS, &producers_time), Vec::<Value>::new());
}

fn rows_that_share_a_device_and_a_time_are_kept_unless_equal(kafka: &Kafka) {
    kafka.create_topic("narrow", 1);
    let rows = [
        r#"{"deviceId": "a", "timestamp": 1718452800, "metric": "volts", "v": 230}"#,
        r#"{"v": 230, "metric": "volts", "timestamp": "2024-06-15T12:00:00Z", "deviceId": "a"}"#,
        r#"{"deviceId": "a", "timestamp": 1718452800, "metric": "amps", "v": 4}"#,
    ];
    send(kafka, "narrow", 1, rows);
    let sonde = Sonde::start(&[]);
    read_all(&sonde, kafka, "narrow", &[]);
    assert_eq!(totals(&sonde), json!([2, 234]));

    sonde.ok(&["collection", "drop", READINGS, "--yes"]);
    read_all(&sonde, kafka, "narrow", &["--on-conflict", "merge"]);
    assert_eq!(totals(&sonde), json!([1, 4]));
}

fn line_protocol_merges_unless_it_takes_the_records_time(kafka: &Kafka) {
    kafka.create_topic("lines", 1);
    let lines = ["m,h=a v=1i 1718452700", "m,h=a v=5i 1718452700", "damaged", "m v=1i", "m v=1i"];
    send(kafka, "lines", 1, lines);
    let sonde = Sonde::start(&[]);
    let named = ["--device-field", "deviceId", "--time-field", "timestamp"];
    for (flags, expected) in
        [(&[][..], [3, 7]), (&named, [3, 7]), (&["--on-conflict", "keep"], [4, 8])]
    {
        read_all(&sonde, kafka, "lines", flags);
        assert_eq!(totals(&sonde), json!(expected), "{flags:?}");
        sonde.ok(&["collection", "drop", READINGS, "--yes"]);
    }
    kafka.create_topic("disks", 1);
    let lines = ["disk,host=a,path=/ v=1i 1718452700", "disk,host=a,path=/home v=2i 1718452700"];
    send(kafka, "disks", 1, lines);
    read_all(&sonde, kafka, "disks", &["--device-field", "host"]);
    assert_eq!(totals(&sonde), json!([2, 3]));
}
