//! The recipes of docs/sharding.md, as they are written there.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::chunks::{MIDNIGHT, column, ok, readings};
use crate::cluster::Cluster;
use crate::process::{Sonde, success, until};
use crate::workload::READINGS;

/// Whether any file below a folder, logs included, has these bytes.
fn holds(path: &Path, text: &str) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| holds(&entry.path(), text)),
        Err(_) => {
            fs::read(path).unwrap_or_default().windows(text.len()).any(|it| it == text.as_bytes())
        }
    }
}

fn wait_for_pins(sonde: &Sonde) {
    until("the chunks to reach their zones", || {
        ok(sonde, "zone list").iter().all(|pin| pin["misplaced"] == 0).then_some(())
    });
}

#[test]
fn a_regions_readings_reach_only_its_own_nodes_disks() {
    let mut cluster = Cluster::start(1, &["--replicas", "2"]);
    let zones = ["", "eu", "eu", "us"];
    for zone in &zones[1..] {
        cluster.add_node(&["--zone", zone]);
    }
    let sonde = &cluster[0];
    ok(sonde, "shard add --zone eu");
    ok(sonde, "shard add --zone us");
    ok(sonde, r#"collection create C --shard-key {"region":1,"deviceId":1,"timestamp":1}"#);
    for zone in ["eu", "us"] {
        let (min, max) =
            (json!({"region": zone}), json!({"region": zone, "deviceId": {"$maxKey": 1}}));
        ok(sonde, &format!("zone assign C {zone} --min {min} --max {max}"));
    }
    ok(sonde, &format!("collection create {READINGS}.rejected --plain"));
    ok(sonde, &format!("zone assign {READINGS}.rejected eu"));
    cluster.until("the zone's shard to have both its nodes", |status| {
        (status["shards"][1]["members"].as_array()?.len() == 2).then_some(())
    });

    // Text that no codec can shorten, so that it shows in the files.
    let mark = |region| if region == "eu" { "Qz7xK2pW9vLm4Tc" } else { "hB5nR8yJ3dFs6Ga" };
    let reading = |n: u64| {
        let region = ["eu", "us"][n as usize % 2];
        let time = MIDNIGHT + n * 600;
        json!({"region": region, "deviceId": n % 10, "timestamp": time, "mark": mark(region)})
    };
    let lines: String = (0..60).map(|n| format!("{}\n", reading(n))).collect();
    for node in [3, 0, 1] {
        success(cluster[node].import(READINGS, &lines, &["--write-concern", "all"]));
    }
    for (node, zone) in zones.into_iter().enumerate() {
        for region in ["eu", "us"] {
            assert_eq!(
                holds(&cluster[node].data(), mark(region)),
                zone == region,
                "{region} on {node}"
            );
        }
    }
    let plan = cluster[0].explain(READINGS, &json!([{"$match": {"region": "us"}}]));
    assert_eq!((&plan["shards"], cluster[0].count(READINGS)), (&json!([2]), 60));

    // Growing and shrinking a zone keeps its data inside it.
    ok(&cluster[0], "shard add --zone eu");
    ok(&cluster[0], "shard drain 1");
    assert_eq!(cluster[3].count(READINGS), 60);
    assert!(!holds(&cluster[0].data(), mark("eu")) && !holds(&cluster[3].data(), mark("eu")));
}

#[test]
fn old_readings_move_to_the_cold_nodes_as_the_boundary_advances() {
    let mut cluster = Cluster::start(1, &["--replicas", "1"]);
    let [hot, cold] = ["hot", "cold"].map(|zone| cluster.add_node(&["--zone", zone]));
    let sonde = &cluster[0];
    ok(sonde, "shard add --zone hot");
    ok(sonde, "shard add --zone cold");
    ok(sonde, r#"collection create C --shard-key {"timestamp":1}"#);
    ok(sonde, "zone assign C hot");
    success(sonde.import(READINGS, &readings(2, 72), &[]));
    for (day, old) in [(16, 96), (17, 192)] {
        let boundary = json!({"timestamp": format!("2024-06-{day}T00:00:00Z")});
        ok(sonde, &format!("zone assign C cold --max {boundary}"));
        wait_for_pins(sonde);
        let status = sonde.status();
        let shards = status["shards"].as_array().unwrap();
        assert_eq!(column(shards, "readings"), [0, 288 - old, old]);
        assert_eq!(shards[1]["members"], json!([cluster.address(hot)]));
        assert_eq!(shards[2]["members"], json!([cluster.address(cold)]));
        assert_eq!((ok(sonde, "zone list").len(), sonde.count(READINGS)), (2, 288));
    }
    let recent = json!([{"$match": {"timestamp": {"$gte": {"$date": "2024-06-17T00:00:00Z"}}}}]);
    assert_eq!(sonde.explain(READINGS, &recent)["shards"], json!([1]));
    let device = json!([{"$match": {"deviceId": "d1"}}]);
    assert_eq!(sonde.explain(READINGS, &device)["shards"], json!([1, 2]));
}

const COPY: &str = "plant.readings2";

fn copy(sonde: &Sonde) {
    success(sonde.import(COPY, &sonde.ok(&["export", READINGS]), &["--replace"]));
}

fn start_copy(lines: &str) -> Sonde {
    let sonde = Sonde::start(&["--shards", "2"]);
    success(sonde.import(READINGS, lines, &[]));
    ok(&sonde, r#"collection create plant.readings2 --shard-key {"deviceId":"hashed"}"#);
    copy(&sonde);
    sonde
}

fn sorted(sonde: &Sonde, name: &str) -> Vec<Value> {
    sonde.query(name, &json!([{"$sort": {"deviceId": 1, "timestamp": 1}}]))
}

#[test]
fn a_second_copy_brings_what_was_written_during_the_first() {
    let sonde = start_copy(&readings(6, 2));
    // New hours, a late device, and other values for readings that have been copied.
    success(sonde.import(READINGS, &readings(7, 3), &["--replace"]));
    copy(&sonde);
    assert_eq!((sorted(&sonde, COPY), sonde.count(COPY)), (sorted(&sonde, READINGS), 42));
    assert!(column(&ok(&sonde, &format!("chunk list {COPY}")), "readings").iter().all(|&n| n < 42));
    ok(&sonde, "collection drop C --yes");
    assert_eq!(sonde.count(COPY), 42);
}

#[test]
fn a_copy_keeps_fine_times_and_a_replay_adds_none() {
    let line = |fraction| {
        format!(
            "{}\n",
            json!({"deviceId": "a", "timestamp": format!("2024-06-15T00:00:00.{fraction}Z")})
        )
    };
    let lines = ["000100", "000200", "005300"].map(line).concat();
    let sonde = start_copy(&lines);
    assert_eq!((sonde.count(READINGS), sonde.count(COPY)), (3, 3));
    success(sonde.import(COPY, &lines, &[]));
    copy(&sonde);
    assert_eq!(sonde.count(COPY), 3);
}
