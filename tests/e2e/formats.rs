//! Data that a released Sonde wrote still opens.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::process::{Sonde, assert_refused, binary, json_lines, success};

#[test]
fn a_folder_in_format_1_gives_its_recorded_answers() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/1");
    let mut sonde = Sonde::start(&[]);
    sonde.kill();
    fs::remove_dir_all(sonde.data()).unwrap();
    success(
        Command::new("cp").arg("-R").arg(fixture.join("data")).arg(sonde.data()).output().unwrap(),
    );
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
fn a_folder_in_a_newer_format_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("node.json"), r#"{"format": 2}"#).unwrap();
    let mut serve = binary();
    serve.args(["serve", "--listen", "127.0.0.1:0", "--data"]).arg(folder.path());
    assert_refused(&serve.output().unwrap(), &["format 2", "upgrade"]);
    assert!(!folder.path().join("log").exists());
}
