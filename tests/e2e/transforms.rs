//! `--pipeline`, on imports and on a Kafka source.

use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};

use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, json_lines, success};

const READINGS: &str = "plant.readings";
const PATIENCE: Duration = Duration::from_secs(600);

fn values(sonde: &Sonde) -> Vec<Value> {
    sonde.query(READINGS, &json!([{"$sort": {"timestamp": 1}}, {"$unset": "timestamp"}]))
}

#[test]
fn files_with_other_names_join_a_collection_and_count_once() {
    let sonde = Sonde::start(&[]);
    let clean = "deviceId,timestamp,t\n007,2024-06-13T12:00:00Z,21.5\n89445001234567890123,2024-06-13T13:00:00Z,3.0\n";
    success(sonde.import(READINGS, clean, &[]));
    let before = sonde.query(READINGS, &json!([]));
    let rename = r#"[{"$match": {"raw": {"$gte": 0}}},
        {"$project": {"deviceId": "$probe", "timestamp": "$when", "t": {"$divide": ["$raw", 10]}}}]"#;
    let nested = r#"[{"$unwind": "$all"}, {"$replaceWith": {"$mergeObjects": [{"deviceId": "$id"}, "$all"]}}]"#;
    for (pipeline, file, skipped) in [
        (rename, "probe;when;raw\n007;13.06.2024 12:00;215\n007;13.06.2024 12:10;-1\n", 1),
        (rename, r#"{"probe": 89445001234567890123, "when": "13/06/2024 13:00", "raw": 30}"#, 0),
        (nested, r#"{"id": "007", "all": [{"timestamp": 1718280000, "t": 21.5}]}"#, 0),
    ] {
        let report = json_lines(&success(sonde.import(
            READINGS,
            file,
            &["--pipeline", pipeline, "--format", "json"],
        )));
        assert_eq!([&report[0]["stored"], &report[0]["skipped"]], [1, skipped], "{file}");
        assert_eq!(sonde.query(READINGS, &json!([])), before, "{file}");
    }

    let fine = r#"{"deviceId": "a", "timestamp": 1718452800.123456789, "t": 2}"#;
    for flags in [&[][..], &["--pipeline", r#"[{"$set": {"t": "$t"}}]"#]] {
        success(sonde.import("plant.fine", fine, flags));
        assert_eq!(sonde.query("plant.fine", &json!([])).len(), 1);
    }
    let unwind = ["--plain", "--pipeline", r#"[{"$unwind": "$all"}]"#];
    success(sonde.import("plant.items", r#"{"_id": 1, "all": [1, 2, 3]}"#, &unwind));
    assert_eq!(sonde.query("plant.items", &json!([])).len(), 3);

    let dry = sonde.import(
        READINGS,
        r#"{"probe": "a", "when": 1718280000, "raw": 30}"#,
        &["--pipeline", rename, "--dry-run"],
    );
    let notes = String::from_utf8_lossy(&dry.stderr);
    assert!(
        notes.contains(r#"before: {"probe":"a""#) && notes.contains(r#"after:  {"deviceId":"a""#),
        "{notes}"
    );
    for (pipeline, cause) in [
        (r#"[{"$set": {"timestamp": "$$NOW"}}]"#, "$$NOW would give another result"),
        (
            r#"[{"$match": {"$expr": {"$lt": [{"$rand": {}}, 0.5]}}}]"#,
            "$rand would give another result",
        ),
        (r#"[{"$group": {"_id": null}}]"#, "$group is not a stage for one message"),
        (r#"{"$unset": "t"}"#, "not an array"),
        (r#"[{"$set": {"deviceId": "$mistyped"}}]"#, "device"),
        (
            r#"[{"$set": {"t": {"$divide": [1, {"$subtract": ["$t", 3]}]}}}]"#,
            "line 3: the pipeline failed",
        ),
    ] {
        assert_refused(&sonde.import("plant.other", clean, &["--pipeline", pipeline]), &[cause]);
    }
}

#[test]
fn a_source_reads_its_envelope_and_changes_its_pipeline_in_place() {
    let (kafka, sonde) = (Kafka::start(), Sonde::start(&[]));
    kafka.create_topic("site.a", 1);
    let producer: BaseProducer = kafka.client().create().unwrap();
    let send = |second: i64, raw: Value| {
        let headers = OwnedHeaders::new().insert(Header { key: "unit", value: Some("C") });
        let value = json!({"at": 1_718_452_800 + second, "raw": raw}).to_string();
        producer.send(BaseRecord::to("site.a").key("k1").payload(&value).headers(headers)).unwrap();
        producer.flush(PATIENCE).unwrap();
    };
    let pipeline = |t: Value| {
        json!([{"$match": {"raw": {"$ne": null}}}, {"$project": {"deviceId": {"$concat": ["$$topic", "/", "$$key"]},
            "timestamp": "$at", "t": t, "unit": "$$headers.unit"}}]).to_string()
    };
    let reading = |t: f64| json!({"deviceId": "site.a/k1", "t": t, "unit": "C"});
    let (brokers, tenths) = (kafka.brokers(), pipeline(json!({"$divide": ["$raw", 10]})));
    let add = [
        "source",
        "add",
        "site",
        "--brokers",
        &brokers,
        "--topic",
        "site.a",
        "--collection",
        READINGS,
        "--pipeline",
        &tenths,
    ];
    send(0, json!(215));
    send(1, json!(null));

    let dry = sonde.run(&[&add[..], &["--dry-run"]].concat());
    let notes = String::from_utf8_lossy(&dry.stderr).into_owned();
    assert!(notes.contains(r#""raw":215}"#) && notes.contains("after:  nothing"), "{notes}");
    assert!(success(dry).contains("21.5"));
    // A broker makes this topic when it is first asked about any group.
    let topics =
        kafka.client().create::<BaseConsumer>().unwrap().fetch_metadata(None, PATIENCE).unwrap();
    assert!(topics.topics().iter().all(|topic| topic.name() != "__consumer_offsets"));

    send(2, json!("300"));
    sonde.ok(&add);
    let source = sonde.caught_up("site");
    assert_eq!([&source["stored"], &source["skipped"], &source["rejected"]], [1, 1, 1]);
    let letter = sonde.query("plant.readings.rejected", &json!([])).remove(0);
    assert_eq!(letter["preview"], r#"{"at":1718452802,"raw":"300"}"#);

    assert_refused(
        &sonde.run(&["source", "set", "site", "--pipeline", r#"[{"$limit": 1}]"#]),
        &["$limit"],
    );
    sonde.ok(&[
        "source",
        "set",
        "site",
        "--pipeline",
        &pipeline(json!({"$divide": [{"$toInt": "$raw"}, 100]})),
    ]);
    send(3, json!(400));
    assert_eq!(sonde.caught_up("site")["stored"], 2);
    sonde.ok(&["rejected", "replay", READINGS]);
    assert_eq!(values(&sonde), [21.5, 3.0, 4.0].map(reading));
}
