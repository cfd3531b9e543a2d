//! Readings at the limits, and streams that use a value as a field's name.

use bson::{Bson, doc};
use serde_json::json;
use sonde::fleet::START_MILLIS;
use sonde_model::MAX_FIELDS;

use crate::process::{Sonde, assert_refused, success};
use crate::session::Session;
use crate::workload::{READINGS, call};

#[test]
fn the_widest_reading_is_the_same_through_every_door() {
    let sonde = Sonde::start(&[]);
    let names = |count| (2..count).map(|n| format!("f{n}")).collect::<Vec<_>>();
    let json = |count| {
        format!(r#"{{"deviceId":"json","timestamp":1,"{}":1}}"#, names(count).join(r#"":1,""#))
    };
    let csv = |count: usize| {
        format!("deviceId,timestamp,{}\ncsv,1{}\n", names(count).join(","), ",1".repeat(count - 2))
    };
    for text in [json(MAX_FIELDS), csv(MAX_FIELDS)] {
        success(sonde.import(READINGS, &text, &[]));
    }
    for text in [json(MAX_FIELDS + 1), csv(MAX_FIELDS + 1)] {
        assert_refused(&sonde.import(READINGS, &text, &[]), &["10000 fields"]);
    }
    let mut widest = doc! { "deviceId": "bson", "timestamp": 1 };
    widest.extend(names(MAX_FIELDS).into_iter().map(|name| (name, Bson::Int32(1))));
    Session::open(&sonde).write_readings(READINGS, &[widest]);
    sonde.ok(&["compact"]);
    let sum = json!([{"$group": {"_id": null, "n": {"$sum": "$f9999"}}}]);
    assert_eq!(sonde.query(READINGS, &sum)[0]["n"], 3);

    let long = json!({"deviceId": "a", "timestamp": 1, "x".repeat(1025): 1});
    let request = json!({"collection": READINGS, "documents_json": long.to_string()});
    let written = call(&sonde, "sonde.v1.Ingest/Write", &request).remove(0);
    assert!(written["rejections"][0]["reason"].as_str().unwrap().contains("1024 bytes"));
}

#[test]
fn ever_new_names_are_stored_and_spoil_nothing() {
    const ROUNDS: i64 = 4000;
    let sonde = Sonde::start(&[]);
    let round = |n: i64| {
        let (time, key) = (START_MILLIS + n * 100, format!("k{n}"));
        [
            json!({"deviceId": "a", "timestamp": time, "t": 1}),
            json!({"deviceId": "keyed", "timestamp": time, &key: 1}),
            json!({"deviceId": "stuck", "timestamp": START_MILLIS, "counts": {&key: 1}, "t": 0}),
            json!({"deviceId": "z", "timestamp": time, "t": 2}),
        ]
    };
    let text: String = (0..ROUNDS).flat_map(round).map(|it| format!("{it}\n")).collect();
    let totals = json!([
        {"$group": {
            "_id": "$deviceId", "n": {"$sum": 1}, "t": {"$sum": "$t"}, "k": {"$sum": "$k3999"},
            "merged": {"$max": {"$size": {"$objectToArray": {"$ifNull": ["$counts", {}]}}}},
        }},
        {"$sort": {"_id": 1}},
        {"$project": {"_id": 0, "row": ["$n", "$t", "$k", "$merged"]}},
    ]);
    for (rule, stuck) in [("keep", [ROUNDS, 0, 0, 1]), ("merge", [1, 0, 0, ROUNDS])] {
        let expected =
            [[ROUNDS, ROUNDS, 0, 0], [ROUNDS, 0, 1, 0], stuck, [ROUNDS, 2 * ROUNDS, 0, 0]];
        let (expected, name) = (expected.map(|row| json!({"row": row})), format!("plant.{rule}"));
        for _ in ["once", "replayed"] {
            success(sonde.import(&name, &text, &["--on-conflict", rule]));
            assert_eq!(sonde.query(&name, &totals), expected);
            sonde.ok(&["compact"]);
            assert_eq!(sonde.query(&name, &totals), expected);
        }
    }
}
