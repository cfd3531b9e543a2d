//! What the conformance corpus leaves out: variables, and `$merge` on other fields than `_id`.

use serde_json::{Value, json};

use crate::process::{Sonde, assert_refused, success};
use crate::workload::READINGS;

/// Devices `a` and `b`, with `t` of 1 and 10 times the day, on 1 to 3 June.
fn plant() -> Sonde {
    let sonde = Sonde::start(&["--shards", "2"]);
    let line = |device, day: i32, t: i32| {
        format!("{}\n", json!({"deviceId": device, "timestamp": date(day), "t": t}))
    };
    let lines: String =
        (1..=3).flat_map(|day| [line("a", day, day), line("b", day, 10 * day)]).collect();
    success(sonde.import(READINGS, &lines, &[]));
    sonde
}

fn date(day: i32) -> Value {
    json!({"$date": format!("2024-06-0{day}T00:00:00Z")})
}

#[test]
fn variables_are_constants_to_the_planner() {
    let sonde = plant();
    let pipeline = json!([
        {"$match": {"$expr": {"$and": [
            {"$eq": ["$deviceId", "$$device"]},
            {"$gte": ["$timestamp", "$$since"]},
            {"$lt": ["$timestamp", "$$NOW"]},
        ]}}},
        {"$group": {"_id": "$$device", "t": {"$sum": "$t"}}},
    ]);
    let (pipeline, variables) =
        (pipeline.to_string(), json!({"device": "b", "since": date(2)}).to_string());
    let words = ["query", READINGS, &pipeline, "--let", &variables];
    assert_eq!(sonde.json(&words), [json!({"_id": "b", "t": 50})]);
    let plan = sonde.json(&[&words[..], &["--explain"]].concat()).remove(0);
    assert_eq!(
        (plan["shards"].as_array().unwrap().len(), &plan["readingsRead"]),
        (1, &json!(0)),
        "{plan}"
    );

    assert_refused(&sonde.run(&words[..3]), &["device"]);
    assert_refused(&sonde.run(&["query", READINGS, "[]", "--let", "[1]"]), &["let"]);
}

#[test]
fn merge_matches_on_several_fields() {
    let sonde = plant();
    let existing = [
        json!({"_id": 1, "device": "a", "day": 1, "t": 0, "note": "kept"}),
        json!({"_id": 2, "device": "c", "day": 1, "t": 0}),
    ];
    success(sonde.import("plant.days", &json!(existing).to_string(), &["--plain"]));
    let merge = |row: Value| {
        json!([
            {"$match": {"timestamp": {"$lte": date(2)}}},
            {"$project": row},
            {"$merge": {"into": "days", "on": ["device", "day"]}},
        ])
    };
    let rows = json!([{"$sort": {"device": 1, "day": 1}}, {"$unset": "_id"}]);
    for _once_and_again in 0..2 {
        let row = json!({"device": "$deviceId", "day": {"$dayOfMonth": "$timestamp"}, "t": 1});
        assert_eq!(sonde.ok(&["query", READINGS, &merge(row).to_string(), "--format", "json"]), "");
        let expected = json!([
            {"device": "a", "day": 1, "t": 1, "note": "kept"},
            {"device": "a", "day": 2, "t": 2},
            {"device": "b", "day": 1, "t": 10},
            {"device": "b", "day": 2, "t": 20},
            {"device": "c", "day": 1, "t": 0},
        ]);
        assert_eq!(json!(sonde.query("plant.days", &rows)), expected);
    }
    assert_eq!(sonde.query("plant.days", &json!([{"$match": {"_id": 1}}]))[0]["t"], 1);
    let two_days = merge(json!({"device": "$deviceId", "day": [1, 2]})).to_string();
    assert_refused(&sonde.run(&["query", READINGS, &two_days]), &["day"]);
}

#[test]
fn merge_writes_readings_by_device_and_time() {
    let sonde = plant();
    sonde.ok(&["collection", "create", "plant.derived", "--on-conflict", "merge"]);
    let merge = |days: i32, set: Value, options: Value| {
        let mut merge = json!({"into": "derived", "on": ["deviceId", "timestamp"]});
        merge.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        let filter = json!({"timestamp": {"$lte": date(days)}});
        let pipeline = json!([{"$match": filter}, {"$set": set}, {"$merge": merge}]);
        sonde.run(&["query", READINGS, &pipeline.to_string()])
    };
    let totals = || {
        let group =
            json!({"_id": null, "n": {"$sum": 1}, "t": {"$sum": "$t"}, "u": {"$sum": "$u"}});
        let row = sonde.query("plant.derived", &json!([{"$group": group}])).remove(0);
        ["n", "t", "u"].map(|name| row[name].as_i64().unwrap())
    };
    success(merge(1, json!({"u": 1}), json!({})));
    assert_eq!(totals(), [2, 11, 2]);
    success(merge(2, json!({"t": {"$multiply": ["$t", 2]}}), json!({})));
    assert_eq!(totals(), [4, 66, 2]);
    success(merge(3, json!({"t": 100}), json!({"whenMatched": "keepExisting"})));
    assert_eq!(totals(), [6, 266, 2]);

    assert_refused(&merge(3, json!({}), json!({"on": "t"})), &["deviceId", "timestamp"]);
    assert_refused(&merge(3, json!({"timestamp": "$$REMOVE"}), json!({})), &["timestamp"]);
    assert_eq!(totals(), [6, 266, 2]);
}
