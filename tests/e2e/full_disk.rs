//! Nodes whose disks fill up. A fail point gives each data folder a small disk of its own.

use std::fs::File;

use rand::distr::{Alphanumeric, SampleString};
use rand::prelude::{SeedableRng, StdRng};
use serde_json::{Value, json};
use sonde::fleet::Fleet;

use crate::cluster::Cluster;
use crate::kafka::Kafka;
use crate::process::{Sonde, assert_refused, success, until};
use crate::traffic::{NOISE, assert_all_have, assert_has, noise, rounds, store};
use crate::web;
use crate::workload::{READINGS, add_source, assert_holds, produce};

const DISK_BYTES: u64 = 16 << 20;
const RESERVE: [&str; 2] = ["--disk-reserve", "2MiB"];

fn small_disk() -> String {
    format!("disk-size=return({DISK_BYTES})")
}

/// Puts a file in the data folder that has a length, and takes no real room.
fn crowd(sonde: &Sonde, bytes: u64) {
    File::create(sonde.data().join("filler")).unwrap().set_len(bytes).unwrap();
}

#[track_caller]
fn until_full(sonde: &Sonde, is_full: bool) -> Value {
    until("`status` to show the disk", || {
        let warnings = sonde.status()["warnings"].take();
        (warnings.to_string().contains("is full") == is_full).then_some(warnings)
    })
}

#[test]
fn a_full_disk_that_leaves_no_majority_stops_writes_and_sources_but_not_reads() {
    let fleet = Fleet { devices: 20, rounds: 10, ..Fleet::default() };
    let (kafka, mut readings) = (Kafka::start(), fleet.readings());
    kafka.create_topic("sensors", 2);
    let mut cluster = Cluster::start(1, &RESERVE);
    let full = cluster.prepare(&[]);
    cluster.restart_with(full, &small_disk());
    cluster.settle();
    until("the first node leads", || (cluster.primary(0) == 0).then_some(()));
    let (sonde, address) = (&cluster[0], cluster.address(full));
    add_source(sonde, &kafka, "fleet", "sensors", &[]);
    produce(&kafka, "sensors", readings.by_ref().take(100));
    sonde.caught_up("fleet");

    crowd(&cluster[full], DISK_BYTES - (2 << 20));
    assert!(until_full(sonde, true).to_string().contains(&address));
    assert_refused(&sonde.import(READINGS, &rounds(0..1), &[]), &["is full", &address]);
    produce(&kafka, "sensors", readings);
    until("the source to say why it waits", || {
        let source = sonde.status()["sources"][0].take();
        (source["state"] == "waiting" && source["error"].as_str()?.contains("is full"))
            .then_some(())
    });
    assert_eq!([sonde.count(READINGS), cluster[full].count(READINGS)], [100, 100]);

    crowd(&cluster[full], 0);
    let source = sonde.caught_up("fleet");
    assert_eq!([&source["stored"], &source["rejected"]], [fleet.total(), 0]);
    assert_holds(sonde, fleet.readings());
    until("the source to run", || {
        (sonde.status()["sources"][0]["state"] == "running").then_some(())
    });
}

#[test]
fn a_majority_with_room_goes_on_and_the_full_node_catches_up_later() {
    let mut cluster = Cluster::start(3, &RESERVE);
    cluster.stop(0);
    cluster.restart_with(0, &small_disk());
    success(cluster[1].import(NOISE, &noise(0..4_000), &["--write-concern", "all"]));
    store(&cluster[1], 0..10, "all");
    cluster[1].ok(&["compact"]);
    until("the first node leads", || (cluster.primary(0) == 0).then_some(()));

    // It leaves a little less than the reserve.
    let size = |file: &std::path::PathBuf| file.metadata().map_or(0, |it| it.len());
    let used: u64 = crate::damage::files(&cluster[0].data()).iter().map(size).sum();
    crowd(&cluster[0], DISK_BYTES - used - (1_800 << 10));
    until_full(&cluster[1], true);
    store(&cluster[0], 10..20, "majority");
    assert_ne!(cluster.primary(0), 0);
    assert_has(&cluster[0], "secondary", 20);

    // It cannot read the drop in its shard's log, but frees the room all the same.
    cluster[1].ok(&["collection", "drop", NOISE, "--yes"]);
    until_full(&cluster[1], false);
    assert_all_have(&mut cluster, &[0, 1, 2], 20);
}

#[test]
fn dropping_a_collection_frees_a_full_disk_and_one_with_no_room_at_all_still_answers() {
    let mut sonde = Sonde::new("127.0.0.1:0", &[&RESERVE[..], &["--http", "127.0.0.1:0"]].concat());
    sonde.launch(&small_disk());
    assert!(sonde.comes_up());
    store(&sonde, 0..2, "majority");
    // About 2 MiB once compressed.
    let noise = |device: u64| {
        let noise = Alphanumeric.sample_string(&mut StdRng::seed_from_u64(device), 280_000);
        json!({"deviceId": device, "timestamp": 1_718_452_800, "noise": noise})
    };
    let lines = Vec::from_iter((0..10).map(|device| noise(device).to_string()));
    success(sonde.import("a.noise", &lines.join("\n"), &[]));
    sonde.ok(&["compact"]);

    crowd(&sonde, DISK_BYTES);
    until_full(&sonde, true);
    let drop = ["collection", "drop", "a.noise", "--yes"];
    assert_refused(&sonde.run(&drop), &["is full", "reserve too"]);
    assert_has(&sonde, "primary", 2);

    // The refusal says how much is free, and so how far to shrink the filler.
    let mut filler = DISK_BYTES;
    until("1.5 MiB to be free", || {
        filler -= 256 << 10;
        crowd(&sonde, filler);
        let warnings = sonde.status()["warnings"].to_string();
        let free =
            warnings.split_once(" MiB is free")?.0.rsplit(' ').next()?.parse::<f64>().ok()?;
        (free >= 1.4).then_some(())
    });
    let refused = web::post(&sonde.http_address(), "/v1/write/plant.readings", rounds(2..3));
    assert_eq!((refused.status, &refused.json()["retryable"]), (507, &json!(true)), "{refused:?}");
    sonde.ok(&["backup", "backup"]);
    assert_eq!(sonde.json(&["backups", "backup"]).len(), 1);
    sonde.ok(&drop);
    until_full(&sonde, false);
    store(&sonde, 2..3, "majority");
    assert_has(&sonde, "primary", 3);
}
