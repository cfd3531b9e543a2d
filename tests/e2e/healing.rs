//! Damaged blocks: the procedures of docs/runbook.md.

use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::damage::{flip, flip_at, largest_file};
use crate::process::{Sonde, assert_refused, success, until};
use crate::traffic::{NOISE, SCAN, assert_all_have, assert_has, await_warning, noise, store};

const MINUTES: u64 = 3_000;

fn scan(sonde: &Sonde, read: &str) -> Vec<Value> {
    sonde.json(&["query", NOISE, SCAN, "--read", read])
}

/// Returns the answer of a scan.
fn fill(sonde: &Sonde) -> Vec<Value> {
    store(sonde, 0..10, "majority");
    success(sonde.import(NOISE, &noise(0..MINUTES), &["--write-concern", "all"]));
    sonde.ok(&["compact"]);
    scan(sonde, "primary")
}

fn damage(sonde: &Sonde) {
    flip(&largest_file(&sonde.data().join("shard-0"), ".sst").unwrap());
}

fn await_mended(sonde: &Sonde) {
    until("the warning to go", || {
        (!sonde.status()["warnings"].to_string().contains("cannot read")).then_some(())
    });
}

#[test]
fn the_scrub_finds_a_flipped_bit_and_the_replica_is_mended_from_another() {
    let mut cluster = Cluster::start(3, &[]);
    let right = fill(&cluster[0]);
    // The primary has the block in its cache, and nothing else reads it.
    let primary = cluster.primary(0);
    damage(&cluster[primary]);
    until("the repair", || {
        cluster[primary].log().contains("mended this node's replica").then_some(())
    });
    assert!(!cluster[primary].log().contains("has stopped"));
    assert_all_have(&mut cluster, &[0, 1, 2], 10);

    // Two at once, and a query may come first.
    for node in cluster.others(primary) {
        cluster.stop(node);
        damage(&cluster[node]);
        cluster.restart(node);
    }
    for node in cluster.others(primary) {
        assert_eq!(
            [scan(&cluster[node], "secondary"), scan(&cluster[node], "primary")],
            [&right[..]; 2]
        );
        until("the repair", || {
            cluster[node].log().contains("mended this node's replica").then_some(())
        });
    }
    assert_all_have(&mut cluster, &[0, 1, 2], 11);
    (0..3).for_each(|node| assert_eq!(scan(&cluster[node], "secondary"), right));
}

#[test]
fn a_lone_replica_fails_only_the_queries_that_need_the_block_until_it_is_written_again() {
    let mut sonde = Sonde::start(&[]);
    let right = fill(&sonde);
    sonde.ok(&["backup", "store"]);
    let of_device = |device: &str| json!([{"$match": {"deviceId": device}}]).to_string();
    let mut rounds = 10;
    for remedy in ["restore", "import", "accept-loss"] {
        sonde.ok(&["compact"]);
        sonde.stop("TERM");
        damage(&sonde);
        sonde.restart();
        assert_refused(
            &sonde.run(&["query", NOISE, SCAN]),
            &[NOISE, "the devices from \"d", "2024-06-1", "damaged"],
        );
        await_warning(&sonde, &["cannot read the readings in plant.noise"]);
        assert!(sonde.data().join("damaged/shard-0").exists());
        store(&sonde, rounds..rounds + 1, "majority");
        rounds += 1;
        sonde.restart();
        assert_has(&sonde, "primary", rounds);
        let devices = ["d00", "d25", "d50", "d75", "d99"]
            .map(|it| sonde.run(&["query", NOISE, &of_device(it)]));
        assert!(devices.iter().any(|output| output.status.success()));
        assert_refused(&sonde.run(&["backup", "store"]), &["damaged"]);

        match remedy {
            "restore" => drop(sonde.ok(&["restore", "store", "--collection", NOISE])),
            "import" => {
                // Other fields at the same times do not stand for the lost ones.
                success(sonde.import(NOISE, &noise(0..MINUTES).replacen(",x", ",y", 1), &[]));
                sonde.ok(&["compact"]);
                assert_refused(&sonde.run(&["query", NOISE, SCAN]), &["damaged"]);
                success(sonde.import(NOISE, &noise(0..MINUTES), &[]));
                await_mended(&sonde);
                sonde.ok(&["delete", NOISE, "--filter", r#"{"y": {"$exists": true}}"#]);
            }
            _ => drop(sonde.ok(&["collection", "accept-loss", NOISE, "--yes"])),
        }
        await_mended(&sonde);
        let answer = scan(&sonde, "primary");
        assert_eq!(answer == right, remedy != "accept-loss", "{remedy}: {answer:?}");
        until("the damaged files to go", || {
            (!sonde.data().join("damaged/shard-0").exists()).then_some(())
        });
    }
}

#[test]
fn replicas_that_are_all_damaged_in_different_places_lose_nothing() {
    let mut cluster = Cluster::start(2, &["--replicas", "2"]);
    let right = fill(&cluster[0]);
    (0..2).for_each(|node| cluster.stop(node));
    for (node, share) in [(0, 0.1), (1, 0.8)] {
        flip_at(&largest_file(&cluster[node].data().join("shard-0"), ".sst").unwrap(), share);
    }
    (0..2).for_each(|node| cluster.restart(node));
    let logs = |cluster: &Cluster| cluster[0].log() + &cluster[1].log();
    until("the repair", || logs(&cluster).contains("mended this node's replica").then_some(()));
    await_mended(&cluster[0]);
    (0..2).for_each(|node| assert_eq!(scan(&cluster[node], "secondary"), right));
}
