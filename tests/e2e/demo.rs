//! `sonde demo`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::kafka::Kafka;
use crate::process::{binary, signal, success};

#[test]
fn the_demo_needs_no_other_service_and_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = binary();
    let text = success(
        demo.args(["demo", "--devices", "160"]).env("TMPDIR", folder.path()).output().unwrap(),
    );
    for part in [
        "in-process",
        "All 115,200 readings",
        "hottest",
        "one building",
        "time_bucket",
        "firing",
        "Try next",
    ] {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
    assert_eq!(text.lines().filter(|line| line.starts_with("sensor-")).count(), 20, "{text}");
    assert!(!text.contains("readingsRead"), "{text}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_demo_takes_a_real_broker_and_goes_on_serving() {
    let kafka = Kafka::start();
    let mut demo = binary();
    demo.args(["demo", "--devices", "12", "--keep", "--explain", "--listen", "127.0.0.1:0"]);
    let mut demo =
        demo.args(["--brokers", &kafka.brokers()]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines().map(Result::unwrap);
    let has_plan = lines.any(|line| line.contains("readingsRead"));
    let console = lines.find_map(|line| {
        let address = line.strip_prefix("The console is at http://")?.trim_end_matches('/');
        Some(crate::web::get(address, "/"))
    });
    let hint = lines.find(|line| line.starts_with("  sonde status"));
    let status = hint.map(|hint| binary().args(hint.split_whitespace().skip(1)).output().unwrap());
    signal(demo.id(), "INT");
    assert!(demo.wait().unwrap().success());
    assert!(has_plan);
    assert!(console.expect("the console's address").body.contains("<title>Sonde"));
    assert!(success(status.expect("a command to try")).contains("8640"));
}
