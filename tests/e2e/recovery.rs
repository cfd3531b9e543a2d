//! Lost majorities, old copies of a folder, and racks: the procedures of docs/runbook.md.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::{Cluster, groups};
use crate::damage::files;
use crate::process::{Sonde, assert_refused, binary, signal, success, until};
use crate::traffic::{DEVICES, assert_all_have, assert_has, await_warning, store};
use crate::workload::READINGS;

fn recover(sonde: &Sonde, flags: &[&str]) -> Command {
    let mut recover = binary();
    recover.arg("recover").arg("--data").arg(sonde.data()).args(flags);
    recover
}

fn assert_exits(cluster: &mut Cluster, node: usize, cause: &str) {
    cluster.launch(node, "");
    assert!(!until("the node to exit", || cluster[node].ended()).success());
    assert!(cluster[node].log().contains(cause), "{}", cluster[node].log());
}

#[test]
fn one_node_of_three_becomes_a_cluster_that_the_old_nodes_cannot_join() {
    let mut cluster = Cluster::start(3, &["--shards", "2"]);
    store(&cluster[0], 0..10, "majority");
    cluster[0].ok(&["job", "create", "hourly", "--from", READINGS, "--into", "plant.hourly"]);
    cluster[0].ok(&["compact"]);
    store(&cluster[0], 10..20, "all");
    assert_refused(&recover(&cluster[0], &[]).output().unwrap(), &["running node"]);
    (0..3).for_each(|node| cluster.kill(node));

    let announced = recover(&cluster[0], &["--dry-run"]).output().unwrap();
    assert!(String::from_utf8_lossy(&announced.stderr).contains("Writes may be missing"));
    let cut_short =
        recover(&cluster[0], &[]).env("FAILPOINTS", "recover-after-plan=panic").output();
    assert!(!cut_short.unwrap().status.success());
    assert_exits(&mut cluster, 0, "partly recovered");
    success(recover(&cluster[0], &[]).output().unwrap());
    cluster.restart(0);
    assert_has(&cluster[0], "primary", 20);
    store(&cluster[0], 20..21, "majority");
    cluster[0].ok(&["job", "run", "hourly"]);
    let total = json!([{"$group": {"_id": null, "n": {"$sum": "$count"}}}]);
    assert_eq!(cluster[0].query("plant.hourly", &total)[0]["n"], 21 * DEVICES);

    for node in [1, 2] {
        assert_exits(&mut cluster, node, "`sonde recover` has replaced");
        cluster.restart_empty(node);
    }
    assert_all_have(&mut cluster, &[0, 1, 2], 21);
}

#[test]
fn a_shard_that_is_wholly_lost_is_named_and_never_read_as_empty() {
    let mut cluster = Cluster::start(2, &["--shards", "2", "--replicas", "1"]);
    cluster.spread();
    store(&cluster[0], 0..10, "majority");
    cluster[0].ok(&["backup", "store"]);
    let lost = (0..2).find(|&shard| cluster.primary(shard) == 1).unwrap();
    (0..2).for_each(|node| cluster.kill(node));
    let report = success(recover(&cluster[0], &["--format", "json"]).output().unwrap());
    let report: Value = serde_json::from_str(&report).unwrap();
    assert_eq!(
        [&report["lostShards"], &report["incomplete"]],
        [&json!([lost]), &json!([READINGS])]
    );

    cluster.restart(0);
    let (sonde, shard) = (&cluster[0], format!("shard {lost}"));
    await_warning(sonde, &[READINGS, &shard]);
    store(sonde, 10..11, "majority");
    assert_refused(
        &sonde.run(&["query", READINGS, r#"[{"$count": "n"}]"#]),
        &[&shard, "accept-loss"],
    );
    let answers = |device| {
        sonde
            .run(&["query", READINGS, &json!([{"$match": {"deviceId": device}}]).to_string()])
            .status
            .success()
    };
    assert_ne!(answers(0), answers(DEVICES - 1));
    sonde.ok(&["restore", "store", "--collection", READINGS]);
    sonde.ok(&["collection", "accept-loss", READINGS, "--yes"]);
    assert_has(sonde, "primary", 11);
}

#[test]
fn a_copy_of_a_running_nodes_folder_never_votes_and_a_current_one_is_accepted() {
    let mut cluster = Cluster::start(3, &[]);
    store(&cluster[0], 0..10, "all");
    let (data, copy) = (cluster[1].data(), cluster[1].path("copy"));
    let copy_to = |to| success(Command::new("cp").arg("-a").args([&data, to]).output().unwrap());
    signal(cluster[1].pid(), "STOP");
    copy_to(&copy);
    signal(cluster[1].pid(), "CONT");
    // Only nodes 0 and 1 have these, so the copy and node 2 would be a majority without them.
    cluster.kill(2);
    store(&cluster[0], 10..20, "majority");
    (0..2).for_each(|node| cluster.kill(node));
    let current = cluster[1].path("current");
    copy_to(&current);
    // As `rsync -a --inplace --delete` would: the lock is not touched, and no file is made anew.
    for gone in
        files(&data).iter().filter(|it| !copy.join(it.strip_prefix(&data).unwrap()).exists())
    {
        fs::remove_file(gone).unwrap();
    }
    fs::remove_file(copy.join("lock")).unwrap();
    success(Command::new("cp").arg("-a").args([&copy.join("."), &data]).output().unwrap());
    [1, 2].into_iter().for_each(|node| cluster.restart(node));
    await_warning(&cluster[2], &["runs on a copy of its folder", &cluster.address(0)]);
    for read in ["primary", "secondary"] {
        let refused = cluster[1].run(&["query", READINGS, "[]", "--timeout", "3s", "--read", read]);
        assert_refused(&refused, &["shard 0"]);
    }
    cluster.restart(0);
    assert!(!until("the copy to exit", || cluster[1].ended()).success());
    assert!(cluster[1].log().contains("older copy"));
    assert_has(&cluster[2], "primary", 20);

    cluster.wipe(1);
    fs::rename(&current, &data).unwrap();
    cluster.restart(1);
    assert_all_have(&mut cluster, &[0, 1, 2], 20);
}

#[test]
fn replicas_move_into_different_racks() {
    let mut cluster = Cluster::start(1, &["--shards", "2"]);
    cluster.stop(0);
    cluster[0].server_environment.push(("SONDE_RACK", "a".into()));
    cluster.restart(0);
    for rack in ["a", "b"] {
        cluster.add_node(&["--rack", rack]);
    }
    store(&cluster[0], 0..10, "majority");
    await_warning(&cluster[0], &["one rack would stop writes"]);
    cluster.add_node(&["--rack", "c"]);
    let (second, third) = (cluster.address(2), cluster.address(3));
    let status = cluster.until("a replica in each rack", |status| {
        let is_spread = |group: &Value| {
            group["members"].as_array().is_some_and(|it| {
                it.len() == 3 && it.contains(&json!(second)) && it.contains(&json!(third))
            })
        };
        groups(status).all(is_spread).then(|| status.clone())
    });
    assert_eq!(status["nodes"][3]["rack"], "c");
    cluster.converge();
    (0..2).for_each(|node| cluster.kill(node));
    assert_has(&cluster[2], "primary", 10);
}

#[test]
fn a_restore_keeps_what_was_written_to_a_lost_shard_since() {
    let mut cluster = Cluster::start(2, &["--shards", "2", "--replicas", "1"]);
    cluster.spread();
    let import = |sonde: &Sonde, minutes: &[u32], value: u32| {
        let rows = (0..20).flat_map(|device| {
            minutes.iter().map(move |it| format!("d{device},2024-06-15T12:0{it}:00Z,{value}\n"))
        });
        let file = String::from("deviceId,timestamp,x\n") + &String::from_iter(rows);
        success(sonde.import(READINGS, &file, &["--on-conflict", "merge"]));
    };
    import(&cluster[0], &[0, 1], 1);
    cluster[0].ok(&["backup", "store"]);
    (0..2).for_each(|node| cluster.kill(node));
    success(recover(&cluster[0], &[]).output().unwrap());
    cluster.restart(0);
    import(&cluster[0], &[1], 100);
    cluster[0].ok(&["restore", "store", "--collection", READINGS]);
    cluster[0].ok(&["collection", "accept-loss", READINGS, "--yes"]);
    let total = json!([{"$group": {"_id": null, "x": {"$sum": "$x"}}}]);
    assert_eq!(cluster[0].query(READINGS, &total)[0]["x"], 20 * 101);
}
