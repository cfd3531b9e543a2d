//! Data that a released Sonde wrote still opens.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::process::{Sonde, assert_refused, binary, json_lines, success};

fn fixture(format: u32) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/formats/{format}"))
}

fn copy(from: &Path, to: &Path) {
    success(Command::new("cp").arg("-R").args([from, to]).output().unwrap());
}

#[test]
fn a_folder_in_format_1_gives_its_recorded_answers() {
    let fixture = fixture(1);
    let mut sonde = Sonde::start(&[]);
    sonde.kill();
    fs::remove_dir_all(sonde.data()).unwrap();
    copy(&fixture.join("data"), &sonde.data());
    sonde.restart();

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

#[test]
fn a_folder_in_a_newer_format_is_refused_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let [data, before] = ["data", "before"].map(|name| folder.path().join(name));
    copy(&fixture(1).join("data"), &data);
    // If this opens, there is a format 2, which needs a fixture and a test above.
    fs::write(data.join("node.json"), r#"{"format": 2}"#).unwrap();
    fs::write(data.join("lock"), "").unwrap();
    copy(&data, &before);
    let mut serve = binary();
    serve.args(["serve", "--listen", "127.0.0.1:0", "--data"]).arg(&data);
    assert_refused(&serve.output().unwrap(), &["format 2", "upgrade"]);
    success(Command::new("diff").arg("-r").args([before, data]).output().unwrap());
}
