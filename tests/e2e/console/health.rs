//! What the console says when something is wrong.

use std::time::Duration;

use rdkafka::mocking::MockCluster;
use serde_json::json;

use super::{Console, IMAGE, NOON, SCRIPT, send};
use crate::browser::Browser;
use crate::cluster::Cluster;
use crate::process::{signal, success, until};

const TILES: [&str; 4] =
    [".tile:nth-child(1)", ".tile:nth-child(2)", ".tile:nth-child(3)", ".tile:nth-child(4)"];

fn add_source(console: &Console, broker: &str, name: &str) {
    let add =
        format!("source add {name} --brokers {broker} --topic {name} --collection plant.{name}");
    console.sonde.ok(&Vec::from_iter(add.split(' ')));
}

#[test]
fn a_failing_job_a_silent_broker_and_a_paused_server_are_not_healthy() {
    let console = Console::start(&[]);
    let broker = MockCluster::new(1).unwrap();
    broker.create_topic("air", 1, 1).unwrap();
    console.import("plant.air", [json!({"deviceId": "a", "timestamp": NOON, "t": IMAGE})]);
    add_source(&console, &broker.bootstrap_servers(), "air");
    console.shows("#overview-page", &["running", "messages waiting"]);
    console.shows("#health", &["Healthy"]);

    let pipeline = json!([{"$project": {"n": {"$toInt": "$t"}}}]).to_string();
    let job = [
        "job",
        "create",
        "bad",
        "--from",
        "plant.air",
        "--into",
        "plant.bad",
        "--pipeline",
        &pipeline,
    ];
    console.sonde.ok(&job);
    console.shows("#overview-page .notice", &[r#"the job "bad" is failing"#]);
    console.shows("#health", &["1 warning"]);
    console.has_only_text();
    console.sonde.ok(&["job", "drop", "bad"]);
    console.shows("#health", &["Healthy"]);

    broker.broker_round_trip_time(1, Duration::from_secs(4)).unwrap();
    console.shows("#overview-page .notice", &["air:", "broker"]);
    console.shows(TILES[1], &["a source has a fault"]);
    console.sonde.ok(&["source", "remove", "air"]);
    console.visit("jobs", &["no jobs"]);

    signal(console.sonde.pid(), "STOP");
    console.shows("#health", &["No answer"]);
    console.shows("#silence", &["has not answered for", "This page's data is from"]);
    signal(console.sonde.pid(), "CONT");
    console.shows("#health", &["Healthy"]);
}

#[test]
fn a_restart_is_a_gap_in_the_rate_and_a_failed_page_can_be_tried_again() {
    let mut console = Console::start(&[]);
    console.sonde.flags = vec!["--http".into(), console.sonde.http_address()];
    console.import(
        "plant.air",
        (0..5000).map(|n| json!({"deviceId": "a", "timestamp": NOON + n, "t": 1})),
    );
    console.shows(TILES[3], &["5,000"]);
    console.sonde.kill();
    console.shows("#health", &["No answer"]);
    console.visit("chart", &["does not answer", "Try again"]);

    console.sonde.restart();
    console.shows("#health", &["Healthy"]);
    // The start replays those readings, and nothing else has been written since.
    let rates = console.evaluate(
        "html",
        "import('./console/status.js').then((it) => it.samples.map((it) => it.rate))",
    );
    let rates = rates.as_array().unwrap();
    let gap = rates.iter().rposition(|rate| rate.is_null()).expect("a gap");
    assert!(rates.len() > gap + 1 && rates[gap + 1..].iter().all(|rate| rate == 0), "{rates:?}");
    console.click("button[name=retry]");
    console.draws(&["5,000"]);
}

#[test]
fn counts_are_unknown_without_a_majority() {
    let mut cluster = Cluster::start(3, &["--http", "127.0.0.1:0"]);
    success(cluster[0].import(
        "plant.air",
        &json!({"deviceId": "a", "timestamp": NOON}).to_string(),
        &[],
    ));
    cluster.converge();
    let browser = Browser::start();
    browser.open(&format!("http://{}/", cluster[0].http_address()));
    browser.shows(TILES[3], &["1", "readings"]);
    cluster.kill(1);
    cluster.kill(2);
    for tile in [TILES[0], TILES[3]] {
        browser.shows(tile, &["Unknown", "has no primary"]);
    }
    browser.shows("#overview-page table", &["plant.air", "unknown"]);
    browser.click("nav a[href='#cluster']");
    browser.shows("#cluster-page .card:last-child", &["unknown", "shard 0 has no primary"]);
    assert!(cluster[0].ok(&["status"]).contains("unknown"));
    assert_eq!(cluster[0].status()["shards"][0]["uncounted"], "shard 0 has no primary");
}

#[test]
fn dead_letters_are_of_the_right_collection_and_stay_current() {
    let console = Console::start(&[]);
    let broker = MockCluster::new(1).unwrap();
    let brokers = broker.bootstrap_servers();
    for (topic, message) in [("air", IMAGE), ("water", SCRIPT)] {
        broker.create_topic(topic, 1, 1).unwrap();
        console.import(&format!("plant.{topic}"), [json!({"deviceId": "a", "timestamp": NOON})]);
        send(&brokers, topic, message);
        add_source(&console, &brokers, topic);
    }
    console.shows(TILES[2], &["2"]);
    console.click(&format!("{} a", TILES[2]));
    console.shows("#letters-page table", &["plant.air.rejected", "plant.water.rejected"]);
    console.click("#letters-page a[href*=water]");
    console.shows("#letters-page", &["1 dead letter in plant.water.rejected", SCRIPT]);
    send(&brokers, "water", "a later one");
    console.shows("#letters-page", &["2 dead letters", "a later one"]);

    console.sonde.ok(&["delete", "plant.water.rejected", "--filter", "{}"]);
    console.shows("#letters-page", &["0 dead letters in plant.water.rejected"]);
    console.visit("overview", &["plant.air"]);
    until("the tile to agree", || {
        (console.evaluate(&format!("{} .value", TILES[2]), "$.innerText") == "1").then_some(())
    });
}
