//! Data that a released Sonde wrote still opens.

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::process::{Sonde, assert_refused, binary, json_lines, success};

fn fixture(format: impl Display) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/{format}"))
}

fn copy(from: &Path, to: &Path) {
    success(Command::new("cp").arg("-R").args([from, to]).output().unwrap());
}

/// A node on a folder that `fill` makes.
fn node_on(fill: impl FnOnce(&Path)) -> Sonde {
    let mut sonde = Sonde::start(&[]);
    sonde.kill();
    fs::remove_dir_all(sonde.data()).unwrap();
    fill(&sonde.data());
    sonde.restart();
    sonde
}

fn restored(fixture: &Path) -> Sonde {
    node_on(|data| {
        let mut restore = binary();
        restore.arg("restore").arg(fixture.join("backup")).arg("--data").arg(data);
        success(restore.output().unwrap());
    })
}

fn assert_recorded_answers(sonde: &Sonde, fixture: &Path) {
    let cases = json_lines(&fs::read_to_string(fixture.join("expected.jsonl")).unwrap());
    assert!(!cases.is_empty());
    for _ in ["as recovered", "compacted"] {
        sonde.ok(&["job", "run", "hourly"]);
        for case in &cases {
            let (collection, pipeline) = (case["collection"].as_str().unwrap(), &case["pipeline"]);
            let rows = sonde.json(&["query", collection, &pipeline.to_string(), "--canonical"]);
            assert_eq!(json!(rows), case["rows"], "{collection} {pipeline}");
        }
        sonde.ok(&["compact"]);
    }
}

fn assert_merges(sonde: &Sonde) {
    let collections = sonde.json(&["collection", "list"]);
    let readings = Vec::from_iter(collections.iter().filter(|it| it["kind"] == "readings"));
    assert!(!readings.is_empty() && readings.iter().all(|it| it["onConflict"] == "merge"));
    let name =
        readings.iter().find(|it| it["keepRaw"].is_null()).unwrap()["name"].as_str().unwrap();
    let (count, pipeline) = (sonde.count(name), json!([{"$match": {"mended": true}}]));
    let mut reading = json_lines(&sonde.ok(&["export", name])).remove(0);
    reading["mended"] = true.into();
    success(sonde.import(name, &reading.to_string(), &[]));
    assert_eq!((sonde.count(name), sonde.query(name, &pipeline).len()), (count, 1));
}

#[test]
fn a_folder_and_a_backup_in_format_2_give_their_recorded_answers() {
    for sonde in [node_on(|data| copy(&fixture(2).join("data"), data)), restored(&fixture(2))] {
        assert_recorded_answers(&sonde, &fixture(2));
        assert!(sonde.ok(&["user", "list"]).contains("grafana"));
        let counted = sonde.json(&["sql", "plant", "SELECT count(*) AS n FROM readings"]);
        assert_eq!(counted, [json!({"n": sonde.count("plant.readings")})]);
        sonde.ok(&["sql", "plant", "SELECT max(t), sum(n) FROM readings"]);
        assert_merges(&sonde);
        let identity = fs::read_to_string(sonde.data().join("node.json")).unwrap();
        assert!(identity.contains("\"format\": 3"));
        let old = "{\"deviceId\": \"a\", \"timestamp\": \"2024-06-15T12:00:00Z\"}\n";
        assert_refused(&sonde.import("plant.expired", old, &[]), &["expired"]);
    }
}

#[test]
fn a_folder_and_a_backup_in_format_3_give_their_recorded_answers() {
    for sonde in [node_on(|data| copy(&fixture(3).join("data"), data)), restored(&fixture(3))] {
        assert_recorded_answers(&sonde, &fixture(3));
        assert!(sonde.ok(&["user", "list"]).contains("grafana"));
        assert!(sonde.ok(&["alert", "list"]).contains("hot"));
        let sql = "SELECT count(*), count(tags.room) AS rooms, max(note) FROM readings";
        assert_eq!(
            sonde.json(&["sql", "plant", sql]),
            [json!({"count": 1958, "rooms": 1958, "max": "ERR"})]
        );
    }
}

#[test]
fn a_device_that_format_2_stored_under_two_orders_of_keys_keeps_all_its_readings() {
    let sonde = restored(&fixture("2-key-orders"));
    let total = json!([
        {"$match": {"rack.row": 1, "rack.slot": 2}},
        {"$group": {"_id": null, "n": {"$sum": 1}, "v": {"$sum": "$v"}}},
    ]);
    for _ in ["as restored", "sent again and compacted"] {
        assert_eq!(sonde.query("plant.racks", &total), [json!({"_id": null, "n": 3, "v": 7})]);
        success(sonde.import("plant.racks", &sonde.ok(&["export", "plant.racks"]), &[]));
        sonde.ok(&["compact"]);
    }
}

#[test]
fn a_folder_in_a_newer_or_an_unreleased_format_is_refused_untouched() {
    // If format 4 opens, it needs a fixture and a test above.
    for (format, remedy) in [(4, "upgrade"), (1, "export")] {
        let folder = tempfile::tempdir().unwrap();
        let [data, before] = ["data", "before"].map(|name| folder.path().join(name));
        copy(&fixture(2).join("data"), &data);
        fs::write(data.join("node.json"), json!({"format": format}).to_string()).unwrap();
        fs::write(data.join("lock"), "").unwrap();
        copy(&data, &before);
        let mut serve = binary();
        serve.args(["serve", "--listen", "127.0.0.1:0", "--data"]).arg(&data);
        assert_refused(&serve.output().unwrap(), &[&format!("format {format}"), remedy]);
        success(Command::new("diff").arg("-r").args([before, data]).output().unwrap());
    }
}
