//! Alerts, from the command line to a webhook. The first test is the recipe of docs/alerts.md.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::DateTime;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::process::{Sonde, assert_refused, success, until};
use crate::webhook::Webhook;

const FREEZERS: &str = "shop.freezers";
const WARM: &str = r#"{"temperature": {"$gt": -15}}"#;

/// Sends each device's temperature of so many seconds ago.
fn send(sonde: &Sonde, readings: &[(&str, i64, i64)]) {
    let now = DateTime::now().timestamp_millis();
    let line = |&(device, ago, degrees): &(&str, i64, i64)| {
        format!(
            "{}\n",
            json!({"deviceId": device, "timestamp": now - ago * 1000, "temperature": degrees})
        )
    };
    success(sonde.import(FREEZERS, &readings.iter().map(line).collect::<String>(), &[]));
}

fn start() -> Sonde {
    let sonde = Sonde::start(&["--shards", "2"]);
    sonde.ok(&["collection", "create", FREEZERS]);
    sonde
}

fn create<'a>(name: &'a str, flags: &[&'a str]) -> Vec<&'a str> {
    [&["alert", "create", name, "--from", FREEZERS], flags].concat()
}

#[track_caller]
fn await_events(webhook: &Webhook, count: usize) -> Vec<Value> {
    until("the webhook's events", || Some(webhook.events()).filter(|events| events.len() >= count))
}

#[test]
fn a_freezer_that_is_warm_for_ten_minutes_or_silent_pages_once() {
    let (mut sonde, webhook) = (start(), Webhook::start());
    let device = "aisle \"4\"\n<b>";
    sonde.ok(&create("warm", &["--when", WARM, "--for", "10m", "--webhook", &webhook.url()]));
    sonde.ok(&create("silent", &["--silent", "15m", "--webhook", &webhook.url()]));
    send(
        &sonde,
        &[
            (device, 800, -18),
            (device, 700, -9),
            (device, 60, -8),
            ("brief", 90, -9),
            ("brief", 30, -9),
        ],
    );
    let firing = await_events(&webhook, 1).remove(0);
    assert_eq!(
        [&firing["alert"], &firing["device"], &firing["state"], &firing["until"]],
        [&json!("warm"), &json!(device), &json!("firing"), &Value::Null]
    );
    assert_eq!(
        sonde.json(&create("trial", &["--when", WARM, "--for", "1m", "--dry-run"])).len(),
        2
    );

    send(&sonde, &[("gone", 1000, -18)]);
    let silent = await_events(&webhook, 2).remove(1);
    assert_eq!([&silent["alert"], &silent["device"]], ["silent", "gone"]);
    let listed = until("both to be listed as firing", || {
        Some(sonde.json(&["alert", "list"])).filter(|all| all.iter().all(|it| it["firing"] == 1))
    });
    assert_eq!([&listed[0]["silent"], &listed[1]["for"]], ["15m", "10m"]);
    assert_refused(&sonde.run(&["collection", "drop", FREEZERS, "--yes"]), &["sonde alert drop"]);

    sonde.restart();
    let await_state =
        |state: &str| until(state, || webhook.events().into_iter().find(|it| it["state"] == state));
    send(&sonde, &[(device, 0, -18)]);
    assert_eq!(await_state("resolved")["id"], firing["id"]);
    send(&sonde, &[(device, 400, -18)]);
    assert_eq!(await_state("retracted")["id"], firing["id"]);
    let episodes = sonde.query("shop.freezers.alerts", &json!([{"$match": {"alert": "warm"}}]));
    assert_eq!(
        (episodes.len(), &episodes[0]["id"], &episodes[0]["state"]),
        (1, &firing["id"], &json!("retracted"))
    );
    ["warm", "silent"].into_iter().for_each(|name| _ = sonde.ok(&["alert", "drop", name]));
    sonde.ok(&["collection", "drop", FREEZERS, "--yes"]);
}

#[test]
fn a_webhook_that_is_down_gets_a_whole_fleet_later_and_its_secret_never_shows() {
    let (mut sonde, webhook) = (start(), Webhook::start());
    webhook.received.lock().refusal = Some(307);
    let url = format!("http://user:s3cret@{}/s3cret?key=s3cret", webhook.address);
    sonde.ok(&create("warm", &["--when", WARM, "--webhook", &url]));
    let devices = Vec::from_iter((0..10_000).map(|nth| format!("f{nth}")));
    send(&sonde, &Vec::from_iter(devices.iter().map(|device| (device.as_str(), 5, 0))));
    until("a warning", || sonde.ok(&["status"]).contains("no redirect is followed").then_some(()));
    for shown in [sonde.ok(&["status"]), sonde.ok(&["alert", "list"]), sonde.log()] {
        assert!(!shown.contains("s3cret"), "{shown}");
    }
    until("every episode", || (sonde.count("shop.freezers.alerts") == 10_000).then_some(()));
    sonde.kill();
    let refused = std::mem::take(&mut *webhook.received.lock()).heads;
    assert!(
        refused.iter().all(|head| head.starts_with("POST /s3cret?key=s3cret ")
            && head.contains("Basic dXNlcjpzM2NyZXQ=")),
        "{refused:?}"
    );
    sonde.restart();
    let ids =
        BTreeSet::from_iter(await_events(&webhook, 10_000).iter().map(|it| it["id"].to_string()));
    assert_eq!((ids.len(), webhook.received.lock().heads.len()), (10_000, 2));
}

#[test]
fn a_stop_that_is_longer_than_the_silence_pages_nobody() {
    let (mut sonde, webhook) = (start(), Webhook::start());
    sonde.ok(&create("silent", &["--silent", "8s", "--webhook", &webhook.url()]));
    send(&sonde, &[("a", 0, -18), ("b", 0, -18)]);
    sonde.kill();
    std::thread::sleep(Duration::from_secs(9));
    sonde.restart();
    let events = until("the silent device", || {
        send(&sonde, &[("a", 0, -18)]);
        Some(webhook.events()).filter(|events| !events.is_empty())
    });
    assert_eq!(Vec::from_iter(events.iter().map(|it| &it["device"])), ["b"]);
}

#[test]
fn an_episode_keeps_its_id_when_its_evaluator_dies() {
    let (mut cluster, webhook) = (Cluster::start(3, &["--shards", "2"]), Webhook::start());
    cluster[0].ok(&["collection", "create", FREEZERS]);
    cluster[0].ok(&create("warm", &["--when", WARM, "--webhook", &webhook.url()]));
    send(&cluster[0], &[("a", 10, 0)]);
    let firing = await_events(&webhook, 1).remove(0);
    let listed = cluster[0].json(&["alert", "list"]).remove(0);
    let evaluator = (0..3).find(|&node| listed["node"] == cluster.address(node)).unwrap();
    cluster[evaluator].kill();
    send(&cluster[(evaluator + 1) % 3], &[("a", 0, -18)]);
    until("its end", || webhook.events().into_iter().find(|it| it["state"] == "resolved"));
    assert!(webhook.events().iter().all(|it| it["id"] == firing["id"]));
}

#[test]
fn a_bad_rule_is_refused_with_its_cause() {
    let sonde = start();
    let cases: [(&[&str], &str); 8] = [
        (&["--when", r#"{"t": {"$gtt": 1}}"#], "$gtt"),
        (&["--when", "{}"], "reads no field"),
        (&["--when", "[1]"], "not a JSON object"),
        (&["--when", r#"{"$expr": {"$lt": ["$timestamp", "$$NOW"]}}"#], "$$NOW"),
        (&["--silent", "10ms"], "at least 1s"),
        (&["--silent", "1m", "--for", "1m"], "--for"),
        (&["--silent", "1m", "--webhook", "file:///tmp/x"], "HTTP or HTTPS"),
        (&[], "--when"),
    ];
    for (flags, cause) in cases {
        assert_refused(&sonde.run(&create("bad", flags)), &[cause]);
    }
    assert_refused(
        &sonde.run(&["alert", "create", "bad", "--from", "shop.none", "--silent", "1m"]),
        &["shop.none"],
    );
    assert_eq!(sonde.json(&["collection", "list"]).len(), 1);
}
