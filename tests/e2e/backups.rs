//! Backups of running clusters, and the clusters that are restored from them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Output, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::{Value, json};
use sonde::fleet::{Fleet, device_id};

use crate::cluster::{Cluster, groups};
use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, success, until};
use crate::traffic::{assert_has, store};
use crate::workload::{READINGS, add_source, assert_holds, produce};

const TOPIC: &str = "sensors";
const HOURLY: &str = "plant.hourly";

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn spawn(sonde: &Sonde, words: &[&str]) -> Child {
    sonde.command(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn restore(sonde: &Sonde, backup: &Path) -> Output {
    sonde.run(&["restore", text(backup), "--data", text(&sonde.data())])
}

fn move_words<'a>(chunk: &'a str, to: &'a str) -> [&'a str; 7] {
    ["chunk", "move", READINGS, "--containing", chunk, "--to", to]
}

#[track_caller]
fn assert_ends_exact(sonde: &Sonde, fleet: Fleet, rejected: u64) -> Value {
    let source = sonde.caught_up("fleet");
    let counters = [&source["stored"], &source["rejected"], &source["missed"]];
    assert_eq!(counters, [fleet.total(), rejected, 0], "{source}");
    assert_holds(sonde, fleet.readings());
    assert_eq!(sonde.count("plant.readings.rejected"), rejected);
    sonde.ok(&["job", "run", "hourly"]);
    let total = sonde.query(HOURLY, &json!([{"$group": {"_id": 0, "n": {"$sum": "$count"}}}]));
    assert_eq!(total[0]["n"], fleet.total());
    source
}

#[test]
fn a_backup_during_ingest_and_moves_restores_beside_the_original_and_both_end_exact() {
    let fleet = Fleet { devices: 40, rounds: 200, ..Fleet::default() };
    let (kafka, mut readings) = (Kafka::start(), fleet.readings());
    let damage = |key: &str| kafka.produce(TOPIC, [(Some(key.into()), Some("damaged".into()))]);
    kafka.create_topic(TOPIC, 4);
    let mut cluster = Cluster::start(2, &["--shards", "3"]);
    let router = cluster.prepare(&["--router-only"]);
    cluster.restart_with(router, "backup-stagger=return(300)");
    let original = &cluster[router];
    original.ok(&["balancer", "off"]);
    add_source(original, &kafka, "fleet", TOPIC, &["-X", "group.id=plant"]);
    original.ok(&["job", "create", "hourly", "--from", READINGS, "--into", HOURLY]);
    produce(&kafka, TOPIC, readings.by_ref().take(2000));
    damage("early");
    original.caught_up("fleet");
    original.ok(&["job", "run", "hourly"]);

    let (backup, is_done) = (original.path("backup"), AtomicBool::new(false));
    let moves = || original.json(&["balancer", "status"])[0]["moves"].as_u64().unwrap();
    let taken = thread::scope(|scope| {
        scope.spawn(|| {
            let chunk = json!({"deviceId": device_id(0)}).to_string();
            let shards = ["0", "1", "2"].into_iter().cycle().take(1000);
            for to in shards.take_while(|_| !is_done.load(Ordering::Relaxed)) {
                original.ok(&move_words(&chunk, to));
            }
        });
        scope.spawn(|| {
            for _ in (0..100).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                produce(&kafka, TOPIC, readings.by_ref().take(40));
            }
        });
        until("the moves to begin", || (moves() > 0).then_some(()));
        let taken = original.run(&["backup", text(&backup)]);
        is_done.store(true, Ordering::Relaxed);
        taken
    });
    success(taken);
    assert!((0..2).any(|node| cluster[node].log().contains("move waits for a backup")));
    // The original's group moves on, and the restored cluster must not follow it.
    produce(&kafka, TOPIC, readings.by_ref().take(1000));
    damage("late");
    original.caught_up("fleet");

    let mut restored = Sonde::new("127.0.0.1:0", &[]);
    success(restore(&restored, &backup));
    restored.restart();
    let joined = Sonde::start(&["--join", &restored.address]);
    let status = until("the new cluster to replicate", || {
        let status = joined.status();
        let is_pair = |group: &Value| group["members"].as_array().is_some_and(|it| it.len() == 2);
        let is_replicated = groups(&status).all(is_pair);
        is_replicated.then_some(status)
    });
    assert_ne!(status["clusterId"], original.status()["clusterId"]);
    produce(&kafka, TOPIC, readings);
    assert_eq!(assert_ends_exact(original, fleet, 2)["group"], "plant");
    let group = format!("plant-{}", status["clusterId"].as_str().unwrap());
    assert_eq!(assert_ends_exact(&joined, fleet, 2)["group"], group);
}

#[test]
fn a_source_that_took_over_a_group_is_restored_at_that_groups_offsets() {
    let fleet = Fleet { devices: 10, rounds: 3, ..Fleet::default() };
    let (kafka, mut readings) = (Kafka::start(), fleet.readings());
    kafka.create_topic(TOPIC, 1);
    let original = Sonde::start(&[]);
    let add = || add_source(&original, &kafka, "fleet", TOPIC, &["-X", "group.id=plant"]);
    add();
    produce(&kafka, TOPIC, readings.by_ref().take(20));
    original.caught_up("fleet");
    original.ok(&["source", "remove", "fleet"]);
    original.ok(&["collection", "drop", READINGS, "--yes"]);
    add();
    let (mut restored, mut attempt) = (Sonde::new("127.0.0.1:0", &[]), 0);
    let backup = until("a backup with the offsets", || {
        attempt += 1;
        let backup = original.path(&format!("backup-{attempt}"));
        original.ok(&["backup", text(&backup)]);
        let first = crate::damage::files(&backup).into_iter().find(|file| file.ends_with("0"))?;
        let catalog = zstd::decode_all(&fs::read(first).unwrap()[..]).unwrap();
        String::from_utf8_lossy(&catalog).contains("sensors/0").then_some(backup)
    });
    success(restore(&restored, &backup));
    restored.restart();
    produce(&kafka, TOPIC, readings);
    restored.caught_up("fleet");
    assert_eq!(restored.count(READINGS), 10);
}

#[test]
fn what_is_created_or_dropped_during_a_backup_is_consistent_and_a_dead_backup_holds_nothing() {
    let mut cluster = Cluster::start(1, &["--shards", "2"]);
    let router = cluster.prepare(&["--router-only"]);
    cluster.restart_with(router, "backup-stagger=2*return(500)->return(600000)");
    let lingering = |sonde: &Sonde, times: usize| {
        until("the backup", || (sonde.log().matches("lingers").count() >= times).then_some(()));
    };
    success(cluster[0].import("a.gone", r#"{"_id": 1}"#, &["--plain"]));
    let backup = cluster[0].path("backup");
    let taking = spawn(&cluster[router], &["backup", text(&backup)]);
    lingering(&cluster[router], 2);
    store(&cluster[0], 0..2, "majority");
    cluster[0].ok(&["collection", "drop", "a.gone", "--yes"]);
    success(taking.wait_with_output().unwrap());

    let mut restored = Sonde::new("127.0.0.1:0", &[]);
    success(restore(&restored, &backup));
    restored.restart();
    for name in ["a.gone", "a.new"] {
        success(restored.import(name, r#"{"_id": 1}"#, &["--plain"]));
        assert_eq!(restored.count(name), 1);
    }
    store(&restored, 0..3, "majority");
    restored.restart();
    assert_has(&restored, "primary", 3);

    let unfinished = cluster[0].path("unfinished");
    let taking = spawn(&cluster[router], &["backup", text(&unfinished)]);
    lingering(&cluster[router], 4);
    cluster.kill(router);
    for to in ["0", "1"] {
        cluster[0].ok(&move_words(r#"{"deviceId": 0}"#, to));
    }
    assert_refused(&taking.wait_with_output().unwrap(), &["did not complete"]);
    assert_eq!(crate::damage::files(&unfinished), [""; 0].map(PathBuf::from));
}

#[test]
fn a_damaged_incomplete_or_newer_backup_is_refused_and_so_is_a_folder_in_use() {
    let original = Sonde::start(&["--shards", "2"]);
    store(&original, 0..5, "majority");
    let backup = original.path("backup");
    original.ok(&["backup", text(&backup)]);
    let released = || original.data().join("checkpoints").read_dir().unwrap().next().is_none();
    until("the checkpoints to go", || released().then_some(()));
    assert_refused(&original.run(&["backup", text(&original.data())]), &["not empty"]);
    assert_refused(&restore(&original, &backup), &["not empty"]);

    let mut restored = Sonde::new("127.0.0.1:0", &[]);
    let refuses = |file: &Path, change: &dyn Fn(Vec<u8>) -> Option<Vec<u8>>, words: &[&str]| {
        let sound = fs::read(file).unwrap();
        change(sound.clone())
            .map_or_else(|| fs::remove_file(file), |it| fs::write(file, it))
            .unwrap();
        assert_refused(&restore(&restored, &backup), words);
        assert!(!restored.data().exists());
        let verified = restored.run(&["backups", text(&backup), "--verify"]);
        assert!(!verified.status.success());
        fs::write(file, sound).unwrap();
    };
    let flip = |mut bytes: Vec<u8>| {
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        Some(bytes)
    };
    let replace = |from: &'static str, to: &'static str| {
        move |bytes| Some(String::from_utf8(bytes).unwrap().replacen(from, to, 1).into_bytes())
    };
    let [id] = &original.json(&["backups", text(&backup)])[..] else { panic!() };
    let id = id["id"].as_str().unwrap();
    let [catalog, table] = [0, 2].map(|number| backup.join(format!("data/{id}/{number}")));
    let manifest = backup.join(format!("backups/{id}.json"));
    for file in [&table, &catalog, &manifest] {
        refuses(file, &flip, &["damaged"]);
        refuses(file, &|bytes| Some(bytes[..9].to_vec()), &["damaged"]);
    }
    refuses(&table, &|_| None, &["damaged", "missing"]);
    refuses(&manifest, &|_| None, &["incomplete"]);
    refuses(&manifest, &replace("\"format\": ", "\"format\": 99"), &["newer Sonde"]);
    refuses(&manifest, &replace("/1", "/2"), &["damaged", "checksum"]);
    assert_refused(&restore(&restored, &original.path("nowhere")), &["cannot read"]);

    success(restore(&restored, &backup));
    restored.restart();
    assert_has(&restored, "primary", 5);
    assert_has(&original, "primary", 5);
}
