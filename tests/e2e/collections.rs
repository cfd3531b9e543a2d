//! `sonde collection`, and plain collections.

use serde_json::json;

use crate::process::{Sonde, assert_refused, success};

#[test]
fn collections_are_created_listed_and_dropped() {
    let mut sonde = Sonde::start(&["--shards", "2"]);
    let key = r#"{"site": 1, "meta.sensor": 1, "ts": 1}"#;
    let create = ["collection", "create", "a.b", "--time-field", "ts"];
    sonde.ok(&[&create[..], &["--shard-key", key, "--precision", "s", "--on-conflict", "merge"]]
        .concat());
    assert_refused(&sonde.run(&create), &["a.b", "exists"]);
    assert_refused(&sonde.run(&["collection", "create", "nodot"]), &["plant.readings"]);
    assert_refused(
        &sonde.run(&["collection", "create", "a.c", "--shard-key", "{"]),
        &["shard key"],
    );

    // At a precision of seconds, these are one reading.
    let text = r#"{"site": 1, "meta": {"sensor": "s"}, "ts": 1718452800123, "t": 1}
                  {"site": 1, "meta": {"sensor": "s"}, "ts": 1718452800456, "h": 2}"#;
    success(sonde.import("a.b", text, &[]));
    let list = sonde.json(&["collection", "list"]);
    assert_eq!((list.len(), &list[0]["deviceFields"]), (1, &json!(["site", "meta.sensor"])));
    assert_eq!(list[0]["readings"], 1);

    assert_refused(&sonde.run(&["collection", "drop", "a.b"]), &["--yes"]);
    sonde.ok(&["collection", "drop", "a.b", "--yes"]);
    assert_refused(&sonde.run(&["collection", "drop", "a.b", "--yes"]), &["a.b"]);
    let missing = sonde.run(&["query", "a.b", "[]"]);
    assert!(String::from_utf8_lossy(&missing.stderr).contains("no collection a.b"));
    assert_eq!(success(missing), "");
    sonde.ok(&create);
    sonde.restart();
    assert_eq!(sonde.count("a.b"), 0);
}

#[test]
fn a_plain_collection_replaces_by_id_and_survives_a_kill() {
    let mut sonde = Sonde::start(&["--shards", "2"]);
    let text = r#"{"_id": 2, "room": "lab", "floor": 1}
                  {"_id": 1, "room": "hall"}
                  {"room": "roof"}"#;
    success(sonde.import("plant.rooms", text, &["--plain"]));
    sonde.ok(&["compact"]);
    success(sonde.import("plant.rooms", r#"{"_id": 2, "room": "attic"}"#, &[]));
    sonde.restart();
    let rows = sonde.query("plant.rooms", &json!([{"$sort": {"_id": 1}}]));
    assert_eq!(rows[..2], [json!({"_id": 1, "room": "hall"}), json!({"_id": 2, "room": "attic"})]);
    assert!(rows.len() == 3 && rows[2]["_id"]["$oid"].is_string(), "{rows:?}");
}
