//! Starting, stopping, and the mistakes that a newcomer makes.

use std::io::Read;
use std::process::Stdio;

use serde_json::json;
use sonde::fleet::Fleet;

use crate::process::{Sonde, assert_refused, success};
use crate::workload::{READINGS, lines};

#[test]
fn a_folder_or_a_port_that_is_in_use_is_refused_and_harms_nothing() {
    let sonde = Sonde::start(&[]);
    let same_folder = sonde.run(&["serve", "--data", "data", "--listen", "127.0.0.1:0"]);
    assert_refused(&same_folder, &["data", "in use"]);
    let same_port = sonde.run(&["serve", "--data", "other", "--listen", &sonde.address]);
    assert_refused(&same_port, &[&sonde.address, "in use", "--listen"]);
    assert!(!sonde.path("other").exists());
    let node = &sonde.status()["nodes"][0];
    assert_eq!((&node["address"], &node["up"]), (&json!(sonde.address), &json!(true)));

    let serve = ["serve", "--data", "other", "--listen", "127.0.0.1:0"];
    assert_refused(&sonde.run(&[&serve[..], &["--memory", "1MiB"]].concat()), &["at least"]);
    assert_refused(&sonde.run(&[&serve[..], &["--shards", "0"]].concat()), &["--shards"]);
}

#[test]
fn status_names_the_advertised_address() {
    let flags = ["--advertise", "127.0.0.1:0", "--http", "127.0.0.1:0", "--mongo", "127.0.0.1:0"];
    let shard = &Sonde::start(&flags).status()["shards"][0];
    assert_eq!((&shard["primary"], &shard["members"]), (&json!(flags[1]), &json!([flags[1]])));
    for key in ["id", "zone", "chunks", "readings", "bytes"] {
        assert!(shard.get(key).is_some(), "{key} is not in {shard}");
    }
}

#[test]
fn a_missing_server_gets_a_remedy() {
    let sonde = Sonde::start(&[]);
    // Bound, so that nobody else takes the port, but not listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = closed.local_addr().unwrap().to_string();
    assert_refused(&sonde.run(&["status", "--server", &address]), &[&address, "sonde serve"]);
    assert_refused(&sonde.run(&["status", "--server", "not an address"]), &["127.0.0.1:7400"]);
}

#[test]
fn a_malformed_pipeline_is_explained() {
    let sonde = Sonde::start(&[]);
    let deep = "[".repeat(50_000);
    for (pipeline, words) in [
        (r#"[{"$count": "n"}"#, "cannot read the pipeline"),
        (r#"{"$count": "n"}"#, "array of stages"),
        (r#"[{"$grup": {}}]"#, "$grup"),
        (r#"[{"$limit": -1}]"#, "limit"),
        (r#"[{"$group": {"n": {"$sum": 1}}}]"#, "_id"),
        (&deep, "cannot read the pipeline"),
        ("@absent.json", "absent.json"),
    ] {
        assert_refused(&sonde.run(&["query", READINGS, pipeline]), &[words]);
    }
    assert_eq!(sonde.count(READINGS), 0);
}

#[test]
fn a_signal_stops_the_server_while_a_client_has_stopped_reading() {
    let fleet = Fleet { devices: 200, rounds: 500, ..Fleet::default() };
    let mut sonde = Sonde::start(&["--shards", "2"]);
    success(sonde.import(READINGS, &lines(fleet), &[]));
    for signal in ["TERM", "INT"] {
        let mut query = sonde.command(&["query", READINGS, "[]", "--format", "json"]);
        let mut query = query.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        query.stdout.as_mut().unwrap().read_exact(&mut [0; 10]).unwrap();
        sonde.stop(signal);
        // A result that was cut short must not pass for a whole one.
        assert_refused(&query.wait_with_output().unwrap(), &["server"]);
        sonde.restart();
        assert_eq!(sonde.count(READINGS), fleet.total());
    }
}
