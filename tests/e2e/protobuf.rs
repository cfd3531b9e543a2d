//! Protobuf from Confluent's own serializer, with a registry and with a descriptor file.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::kafka::{Kafka, tools};
use crate::process::{Sonde, assert_refused, success};
use crate::registry::Registry;

const PLACE: &str = r#"syntax = "proto3"; package common; message Place { int32 floor = 1; }"#;
const READING: &str = r#"
    syntax = "proto3";
    package plant;
    import "place.proto";
    import "google/protobuf/timestamp.proto";
    message Reading {
      enum State { OFF = 0; ON = 1; }
      string device_id = 1;
      google.protobuf.Timestamp time = 2;
      float t = 3;
      double flow = 4;
      optional double pressure = 5;
      State state = 6;
      common.Place place = 7;
      uint64 total = 8;
      map<string, string> labels = 9;
    }
    message Gateway {
      message Status { string device_id = 1; google.protobuf.Timestamp time = 2; bool up = 3; }
    }"#;

#[test]
fn a_registry_and_a_descriptor_give_the_same_readings() {
    let (kafka, sonde) = (Kafka::start(), Sonde::start(&[]));
    let [place, proto, descriptors] =
        ["place.proto", "reading.proto", "reading.pb"].map(|it| sonde.path(it));
    fs::write(place, PLACE).unwrap();
    fs::write(&proto, READING).unwrap();
    fs::write(&descriptors, sonde_ingest::descriptor_set(&proto).unwrap()).unwrap();
    ["framed", "bare"].iter().for_each(|topic| kafka.create_topic(topic, 1));
    let mut python = Command::new(tools().join("senders/bin/python"));
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/drivers/with_protobuf.py"));
    let ids = success(python.arg(kafka.brokers()).arg(&descriptors).output().unwrap());

    let registry = Registry::start("Basic YTpi");
    registry.put(
        "/subjects/place.proto/versions/1",
        json!({"schemaType": "PROTOBUF", "schema": PLACE}),
    );
    for id in ids.split_whitespace() {
        let references = json!([{"name": "place.proto", "subject": "place.proto", "version": 1}]);
        registry.put(
            &format!("/schemas/ids/{id}"),
            json!({"schemaType": "PROTOBUF", "schema": READING, "references": references}),
        );
    }
    let add = |name: &str, topic: &str, flags: &[&str]| {
        let words = [
            "source",
            "add",
            name,
            "--brokers",
            &kafka.brokers(),
            "--topic",
            topic,
            "--collection",
            &format!("plant.{name}"),
        ];
        sonde.run(&[&words[..], flags].concat())
    };
    let [proto, descriptors] = [proto, descriptors].map(|path| path.display().to_string());
    success(add(
        "registered",
        "framed",
        &["--schema-registry", &format!("http://a:b@{}", registry.address)],
    ));
    success(add(
        "compiled",
        "bare",
        &["--proto", &descriptors, "--proto-message", "plant.Reading"],
    ));
    success(add("text", "bare", &["--proto", &proto, "--proto-message", "Reading"]));
    assert_refused(
        &add("vague", "bare", &["--proto", &proto]),
        &["--proto-message", "plant.Gateway"],
    );

    let reading = json!({"device_id": "a", "time": {"$date": "2024-06-15T12:00:00Z"}, "t": 21.3, "flow": 0.0, "state": "ON",
        "place": {"floor": 2}, "total": {"$numberDecimal": "18446744073709551615"}, "labels": {"a": "1", "b": "2"}});
    let status = json!({"device_id": "g", "time": {"$date": "2024-06-15T13:00:00Z"}, "up": false});
    assert_eq!(sonde.caught_up("registered")["rejected"], 1);
    assert_eq!(sonde.query("plant.registered", &json!([])), [reading.clone(), status]);
    let letter = sonde.query("plant.registered.rejected", &json!([])).remove(0);
    assert!(letter["reason"].as_str().unwrap().starts_with("invalid Protobuf"), "{letter}");
    for name in ["compiled", "text"] {
        sonde.caught_up(name);
        assert_eq!(
            sonde.query(&format!("plant.{name}"), &json!([])),
            std::slice::from_ref(&reading)
        );
    }
    assert!(sonde.ok(&["export", "plant.text"]).contains("12:00:00.000000005Z"));
}
