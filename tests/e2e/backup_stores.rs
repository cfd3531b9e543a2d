//! Stores of several backups: increments, pruning, schedules, S3, and single collections.

use std::fs;
use std::path::Path;
use std::process::Output;

use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::damage::{files, flip};
use crate::process::{Sonde, assert_refused, json_lines, success, until};
use crate::s3::{BUCKET, S3};
use crate::traffic::{NOISE, SCAN, assert_has, await_warning, noise, store};
use crate::web;
use crate::workload::READINGS;

fn bytes(folder: &Path) -> u64 {
    files(folder).iter().map(|file| file.metadata().unwrap().len()).sum()
}

/// A new cluster, from a command that lacks only `--data`.
fn restored(run: impl Fn(&[&str]) -> Output, words: &[&str]) -> Sonde {
    let mut sonde = Sonde::new("127.0.0.1:0", &[]);
    success(run(&[words, &["--data", sonde.data().to_str().unwrap()]].concat()));
    sonde.restart();
    sonde
}

#[test]
fn a_backup_adds_little_after_a_failover_and_each_restores_alone_despite_kills() {
    let mut cluster = Cluster::start(3, &[]);
    let router = cluster.add_router();
    let folder = cluster[router].path("store");
    let scan = |sonde: &Sonde| sonde.json(&["query", NOISE, SCAN]);
    // The replicas flush at different points, and so have different files.
    let (primary, mut answers) = (cluster.primary(0), Vec::new());
    success(cluster[router].import(NOISE, &noise(0..700), &[]));
    let secondary = cluster.others(primary)[0];
    cluster.stop(secondary);
    cluster.restart(secondary);
    success(cluster[router].import(NOISE, &noise(700..2_000), &["--write-concern", "all"]));
    cluster[router].ok(&["backup", "store"]);
    answers.push(scan(&cluster[router]));
    let first = bytes(&folder);

    cluster.kill(primary);
    let sonde = &cluster[router];
    success(sonde.import(NOISE, &noise(2_000..2_020), &[]));
    // Readings that come just too late do not have the older ones written again.
    success(sonde.import(NOISE, &noise(1_999..2_000).replace(",0.", ",1."), &[]));
    sonde.ok(&["backup", "store"]);
    answers.push(scan(sonde));
    assert!(bytes(&folder) - first < first / 20, "{first} grew to {}", bytes(&folder));

    // A change to old readings is found, though it leaves their number and their times.
    sonde.ok(&[
        "update",
        NOISE,
        "--filter",
        r#"{"deviceId": "d07"}"#,
        "--update",
        r#"{"$set": {"x": 0.5}}"#,
    ]);
    let killed = |words: &[&str], point: &str| {
        assert!(
            !sonde
                .command(words)
                .env("FAILPOINTS", format!("{point}=panic"))
                .output()
                .unwrap()
                .status
                .success()
        );
    };
    killed(&["backup", "store"], "backup-before-manifest");
    sonde.ok(&["backup", "store"]);
    answers.push(scan(sonde));
    let listed = sonde.json(&["backups", "store", "--verify"]);
    assert_eq!(listed.len(), 3);
    for (backup, answer) in listed.iter().zip(&answers) {
        let words = ["restore", "store", "--backup", backup["id"].as_str().unwrap()];
        assert_eq!(scan(&restored(|it| sonde.run(it), &words)), *answer);
    }

    killed(&["backups", "store", "--keep", "2"], "prune-before-files");
    assert_eq!(sonde.json(&["backups", "store", "--verify"]), listed[1..]);
    // The killed backup's files go once it has been silent for a day.
    let old = std::time::SystemTime::now() - std::time::Duration::from_secs(25 * 3600);
    files(&folder).iter().for_each(|file| fs::File::open(file).unwrap().set_modified(old).unwrap());
    assert_eq!(sonde.json(&["backups", "store", "--keep", "1", "--verify"]), listed[2..]);
    assert_eq!(json!(bytes(&folder.join("data"))), listed[2]["bytes"]);
    assert_eq!(scan(&restored(|it| sonde.run(it), &["restore", "store"])), answers[2]);
}

#[test]
fn s3_takes_backups_through_refusals_and_lists_them_in_pages() {
    let (s3, sonde) = (S3::start(), Sonde::start(&["--shards", "2"]));
    let run = |words: &[&str]| sonde.command(words).envs(s3.environment()).output().unwrap();
    let place = format!("s3://{BUCKET}/plant/a");
    let backup = || json_lines(&success(run(&["backup", &place, "--format", "json"]))).remove(0);
    store(&sonde, 0..500, "majority");
    s3.refusals.store(3, std::sync::atomic::Ordering::Relaxed);
    let first = backup();
    assert_eq!(s3.refusals.load(std::sync::atomic::Ordering::Relaxed), 0);

    // A listing gives a thousand at a time, and these come before the backups' own files.
    let piece = s3.path(&format!("plant/a/data/{}/0", first["id"].as_str().unwrap()));
    for stray in
        (0..1_100).map(|number| s3.path(&format!("plant/a/data/00000000000000000-0000/{number}")))
    {
        fs::create_dir_all(&stray).unwrap();
        fs::copy(piece.join("xl.meta"), stray.join("xl.meta")).unwrap();
    }
    store(&sonde, 500..501, "majority");
    let second = backup();
    assert!(second["addedBytes"].as_u64() < second["bytes"].as_u64(), "{second}");
    assert_has(
        &restored(run, &["restore", &place, "--backup", first["id"].as_str().unwrap()]),
        "primary",
        500,
    );
    let left = json_lines(&success(run(&[
        "backups", &place, "--keep", "1", "--verify", "--format", "json",
    ])));
    assert_eq!((left.len(), &left[0]["id"]), (1, &second["id"]));
    assert!(files(&s3.path("plant/a/data/00000000000000000-0000")).is_empty());
    assert_has(&restored(run, &["restore", &place]), "primary", 501);

    assert_refused(&run(&["backup", "s3://no-such-bucket/a"]), &["NoSuchBucket"]);
    assert_refused(&run(&["backup", &format!("s3://{BUCKET}/plant")]), &["not empty"]);
    let mut wrong = sonde.command(&["backup", &place]);
    let refused = wrong
        .envs(s3.environment())
        .env("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
        .output()
        .unwrap();
    assert_refused(&refused, &["403", "AWS_SECRET_ACCESS_KEY"]);
    assert!(!String::from_utf8_lossy(&refused.stderr).contains("a-wrong-secret"));
}

#[test]
fn the_cluster_backs_up_on_a_schedule_and_says_how_old_the_last_good_one_is() {
    let sonde = Sonde::start(&["--http", "127.0.0.1:0"]);
    store(&sonde, 0..5, "majority");
    let folder = sonde.path("nightly");
    let place = folder.to_str().unwrap();
    assert_refused(&sonde.run(&["backup", "nightly", "--every", "1s"]), &["whole path"]);
    sonde.ok(&["backup", place, "--every", "1s", "--keep", "2"]);
    until("three backups", || (sonde.log().matches("took the backup").count() >= 3).then_some(()));
    assert!(sonde.status()["backups"]["ageSeconds"].is_u64());
    assert!(
        format!("{:?}", web::get(&sonde.http_address(), "/metrics"))
            .contains("sonde_backup_age_seconds")
    );

    fs::write(folder.join("notes.txt"), "").unwrap();
    await_warning(&sonde, &["scheduled backup failed", "notes.txt"]);
    assert_eq!(sonde.json(&["backups", place, "--verify"]).len(), 2);
    let copy = restored(|it| sonde.run(it), &["restore", place]);
    assert_has(&copy, "primary", 5);
    sonde.ok(&["backup", "--unschedule"]);
    assert_eq!([&sonde.status()["backups"], &copy.status()["backups"]], [&Value::Null; 2]);
}

#[test]
fn one_collection_is_restored_into_a_running_cluster_with_its_summaries() {
    let sonde = Sonde::start(&["--shards", "3"]);
    store(&sonde, 0..4_000, "majority");
    sonde.ok(&["collection", "set", READINGS, "--keep-raw", "30d"]);
    let recent =
        json!({"deviceId": 3, "timestamp": bson::DateTime::now().timestamp_millis(), "n": 7});
    success(sonde.import(READINGS, &recent.to_string(), &[]));
    success(sonde.import(
        "plant.sites",
        "{\"_id\": 1, \"name\": \"Rome\"}\n{\"_id\": 2}",
        &["--plain"],
    ));
    sonde.ok(&["compact"]);
    let totals = json!([{"$group": {"_id": "$deviceId", "count": {"$sum": 1}, "n": {"$sum": "$n"}}}, {"$sort": {"_id": 1}}]);
    let contents =
        |sonde: &Sonde, name: &str| [sonde.query(name, &totals), sonde.query(name, &json!([]))];
    let (readings, sites) = (contents(&sonde, READINGS), contents(&sonde, "plant.sites"));
    sonde.ok(&["backup", "store"]);
    let again = sonde.json(&["backup", "store"]).remove(0);
    assert!(again["addedBytes"].as_u64() < again["bytes"].as_u64());
    assert_eq!(contents(&restored(|it| sonde.run(it), &["restore", "store"]), READINGS), readings);

    assert_refused(
        &sonde.run(&["restore", "store", "--collection", READINGS]),
        &["exists", "--into"],
    );
    assert_refused(
        &sonde.run(&["restore", "store", "--collection", "plant.none"]),
        &["has no plant.none"],
    );
    sonde.ok(&["restore", "store", "--collection", READINGS, "--into", "copy.readings"]);
    assert_eq!(contents(&sonde, "copy.readings"), readings);
    for (name, expected) in [(READINGS, readings), ("plant.sites", sites)] {
        sonde.ok(&["collection", "drop", name, "--yes"]);
        // A later backup lacks it.
        sonde.ok(&["backup", "store"]);
        sonde.ok(&["restore", "store", "--collection", name]);
        sonde.ok(&["compact"]);
        assert_eq!(contents(&sonde, name), expected);
    }

    // A job's windows replace what a restore has put in its output.
    let job = ["job", "create", "hourly", "--from", "plant.fresh", "--into", "plant.hourly"];
    success(sonde.import("plant.fresh", &recent.to_string(), &[]));
    for step in [
        &job[..],
        &["job", "run", "hourly"],
        &["backup", "store"],
        &["job", "drop", "hourly"],
        &["collection", "drop", "plant.hourly", "--yes"],
        &["restore", "store", "--collection", "plant.hourly"],
        &job,
        &["job", "run", "hourly"],
    ] {
        sonde.ok(step);
    }
    let listed =
        sonde.json(&["collection", "list"]).into_iter().find(|it| it["name"] == "plant.hourly");
    assert_eq!(listed.unwrap()["documents"], 1);
}

#[test]
fn a_prune_deletes_no_file_that_a_backup_did_not_write() {
    let sonde = Sonde::start(&[]);
    let notes = sonde.path("home/data/notes.txt");
    fs::create_dir_all(notes.parent().unwrap()).unwrap();
    fs::write(&notes, "mine").unwrap();
    assert_refused(&sonde.run(&["backup", "home", "--keep", "1"]), &["not empty", "notes.txt"]);
    sonde.ok(&["backups", "home", "--keep", "1"]);
    assert!(notes.exists());
    assert_refused(&sonde.run(&["backups", "home", "--verify"]), &["no backups"]);
    assert_refused(&sonde.run(&["backup", "s3:/bucket"]), &["s3://"]);
}

#[test]
fn a_prune_keeps_the_older_backups_if_the_newest_is_damaged() {
    let sonde = Sonde::start(&[]);
    store(&sonde, 0..5, "majority");
    sonde.ok(&["backup", "store"]);
    store(&sonde, 5..10, "majority");
    let second = sonde.json(&["backup", "store"]).remove(0);
    files(&sonde.path("store/data").join(second["id"].as_str().unwrap()))
        .iter()
        .for_each(|it| flip(it));
    assert_refused(&sonde.run(&["backup", "store", "--keep", "1"]), &["damaged", "--full"]);
    assert_eq!(sonde.json(&["backups", "store"]).len(), 3);
    sonde.ok(&["backup", "store", "--full", "--keep", "1"]);
    assert_has(&restored(|it| sonde.run(it), &["restore", "store"]), "primary", 10);
}
