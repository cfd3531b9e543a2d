//! What makes two readings, or two devices, the same.

mod routes;

use bson::{Bson, DateTime, Document, doc};
use serde_json::{Value, json};

use crate::answers::{difference, documents, parse};
use crate::differential::mongod::{Connection, Mongod};
use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, success};
use crate::workload::{READINGS, add_source};

const METRICS: &str = "deviceId,timestamp,metric,value\n\
    a,2024-06-15T12:00:00Z,volts,230\na,2024-06-15T12:00:00Z,amps,4\n\
    a,2024-06-15T12:01:00Z,volts,231\na,2024-06-15T12:01:00Z,amps,5\n";

fn values(sonde: &Sonde, collection: &str) -> Value {
    let all = json!([{"$sort": {"value": 1}}, {"$group": {"_id": 0, "all": {"$push": "$value"}}}]);
    sonde.query(collection, &all).remove(0)["all"].take()
}

#[test]
fn a_replacing_import_takes_the_place_of_all_readings_with_its_devices_and_times() {
    let mut sonde = Sonde::start(&[]);
    let mended = "deviceId,timestamp,metric,value\n\
        a,2024-06-15T12:00:00Z,volts,220\na,2024-06-15T12:00:00Z,watts,900\n";
    success(sonde.import(READINGS, METRICS, &[]));
    assert_eq!(values(&sonde, READINGS), json!([4, 5, 230, 231]));
    sonde.ok(&["compact"]);
    for _ in 0..2 {
        success(sonde.import(READINGS, mended, &["--replace"]));
        assert_eq!(values(&sonde, READINGS), json!([5, 220, 231, 900]));
        sonde.restart();
        sonde.ok(&["compact"]);
        assert_eq!(values(&sonde, READINGS), json!([5, 220, 231, 900]));
    }
    success(sonde.import(READINGS, METRICS, &[]));
    assert_eq!(values(&sonde, READINGS), json!([4, 5, 220, 230, 231, 900]));
}

#[test]
fn a_collection_keeps_the_rule_that_it_was_made_with() {
    let sonde = Sonde::start(&[]);
    success(sonde.import("a.merged", METRICS, &["--on-conflict", "merge"]));
    success(sonde.import("a.merged", METRICS, &[]));
    assert_eq!(values(&sonde, "a.merged"), json!([4, 5]));
    assert_refused(&sonde.import("a.merged", METRICS, &["--on-conflict", "keep"]), &["merge"]);

    success(sonde.import("a.lines", "m,host=a value=1 10\nm,host=a value=2 10\n", &[]));
    assert_eq!(values(&sonde, "a.lines"), json!([2.0]));
}

#[test]
fn an_update_or_a_delete_changes_only_the_readings_of_a_tie_that_it_matches() {
    let sonde = Sonde::start(&[]);
    success(sonde.import(READINGS, METRICS, &[]));
    let update = |filter: &str, update: &str| {
        sonde.json(&["update", READINGS, "--filter", filter, "--update", update]).remove(0)
    };
    assert_eq!(update(r#"{"metric": "amps"}"#, r#"{"$mul": {"value": 10}}"#)["modified"], 2);
    assert_eq!(values(&sonde, READINGS), json!([40, 50, 230, 231]));
    sonde.ok(&["delete", READINGS, "--filter", r#"{"value": 230}"#]);
    assert_eq!(values(&sonde, READINGS), json!([40, 50, 231]));
    update("{}", r#"{"$inc": {"value": 1}}"#);
    sonde.ok(&["compact"]);
    assert_eq!(values(&sonde, READINGS), json!([41, 51, 232]));
}

#[test]
fn equal_pulses_stay_apart_through_an_update_an_export_and_a_merge() {
    let (sonde, kafka) = (Sonde::start(&[]), Kafka::start());
    kafka.create_topic("pulses", 1);
    let pulse = || (None, Some(br#"{"deviceId": "meter", "wh": 1}"#.to_vec()));
    kafka.produce("pulses", (0..300).map(|_| pulse()));
    add_source(&sonde, &kafka, "pulses", "pulses", &[]);
    sonde.caught_up("pulses");
    sonde.ok(&["update", READINGS, "--filter", "{}", "--update", r#"{"$inc": {"wh": 1}}"#]);
    for _ in 0..2 {
        success(sonde.import("plant.copy", &sonde.ok(&["export", READINGS]), &[]));
    }
    sonde.ok(&["collection", "create", "plant.merged"]);
    for into in ["merged", "merged", "readings"] {
        sonde.query(READINGS, &json!([{"$match": {"wh": 2}}, {"$merge": into}]));
    }
    let total = json!([{"$group": {"_id": null, "wh": {"$sum": "$wh"}}}]);
    for collection in [READINGS, "plant.copy", "plant.merged"] {
        assert_eq!(sonde.query(collection, &total), [json!({"_id": null, "wh": 600})]);
    }
}

const QUESTIONS: [&str; 7] = [
    r#"[{"$sort": {"n": 1}}, {"$project": {"_id": 0, "n": 1, "ts": 1, "tags": 1}}]"#,
    r#"[{"$group": {"_id": "$tags", "n": {"$sum": 1}, "sum": {"$sum": "$n"}}}, {"$sort": {"sum": 1}}]"#,
    r#"[{"$group": {"_id": {"tags": "$tags"}, "at": {"$max": "$ts"}}}, {"$sortByCount": "$at"},
        {"$sort": {"_id": 1}}]"#,
    r#"[{"$match": {"tags": null}}, {"$count": "n"}]"#,
    r#"[{"$match": {"tags": {"$exists": false}}}, {"$count": "n"}]"#,
    r#"[{"$match": {"tags.host": "a"}}, {"$count": "n"}]"#,
    r#"[{"$match": {"tags": {"host": "a", "rack": {"row": 1, "slot": 2}}}}, {"$count": "n"}]"#,
];

#[test]
fn time_series_collections_hold_what_mongodbs_do() {
    let (sonde, mongod) =
        (Sonde::start(&["--mongo", "127.0.0.1:0", "--shards", "2"]), Mongod::start());
    let driver = Connection::open(&sonde.mongo_address());
    let tags = [
        Some(Bson::from(doc! { "host": "a", "rack": { "row": 1, "slot": 2 } })),
        Some(doc! { "rack": { "slot": 2, "row": 1 }, "host": "a" }.into()),
        Some("b".into()),
        Some(Bson::Null),
        None,
    ];
    // Ten samples to the millisecond, as from a 10 kHz sensor.
    let sample = |n: usize| {
        let time = DateTime::from_millis(1_718_452_800_000 + n as i64 / 10);
        let mut sample = doc! { "ts": time, "n": n as i32 };
        sample.extend(tags[n % tags.len()].clone().map(|tags| ("tags".into(), tags)));
        sample
    };
    let samples: Vec<Document> = (0..100).map(sample).collect();
    let layouts = [
        ("tagged", doc! { "timeField": "ts", "metaField": "tags" }),
        ("bare", doc! { "timeField": "ts" }),
    ];
    for (name, layout) in layouts {
        for server in [&driver, &mongod] {
            server.run(doc! { "create": name, "timeseries": &layout }).unwrap();
            server.insert(name, &samples);
        }
        for _from_the_head_then_from_segments in 0..2 {
            for question in QUESTIONS {
                let pipeline = documents(&parse(question));
                let [expected, actual] = [&mongod, &driver].map(|it| it.aggregate(name, &pipeline));
                assert_eq!(difference(&expected, &actual, true), None, "{name}: {question}");
            }
            sonde.ok(&["compact"]);
        }
    }
}
