//! Nodes that join, move, die and are replaced, and what writes and reads do meanwhile.

use std::fs;
use std::process::Command;
use std::time::Duration;

use serde_json::json;
use tonic::Code;

use crate::cluster::{Cluster, groups};
use crate::process::{Sonde, assert_refused, success, until};
use crate::traffic::{
    DEVICES, assert_all_have, assert_has, await_warning, rounds, store, under_traffic, write,
};
use crate::workload::READINGS;

#[test]
fn one_node_with_data_grows_to_three_and_restarts_in_turn_with_no_failed_request() {
    let mut cluster = Cluster::start(1, &["--shards", "3"]);
    store(&cluster[0], 0..500, "1");
    cluster[0].ok(&["compact"]);
    let router = cluster.add_router();

    let end = under_traffic(&cluster.address(router), 500, || {
        cluster.add_node(&[]);
        await_warning(&cluster[0], &["under-replicated", "--join"]);
        await_warning(&cluster[0], &["two voters", "--join"]);
        cluster.add_node(&[]);
        let status = cluster.spread();
        // Members that began from a copy have seen few writes, so the first node may look hot.
        let mut warnings = status["warnings"].as_array().unwrap().iter();
        assert!(warnings.all(|it| it.as_str().unwrap().contains("is hot")), "{status}");
        assert!(groups(&status).all(|group| group["members"].as_array().unwrap().len() == 3));
        assert!(cluster[0].log().contains("copying shard 0"), "the log had been trimmed");
        for node in [0, 2, 3] {
            cluster.stop(node);
            assert!(cluster[node].log().contains("before stopping"), "it handed nothing over");
            cluster.restart(node);
            cluster.spread();
        }
    });
    assert_all_have(&mut cluster, &[0, 2, 3], end);
}

#[test]
fn a_member_that_is_far_behind_catches_up_from_a_copy_despite_crashes() {
    let mut cluster = Cluster::start(3, &["--shards", "2"]);
    store(&cluster[0], 0..100, "all");
    cluster.kill(2);
    store(&cluster[0], 100..3000, "majority");
    cluster[0].ok(&["compact"]);
    for point in ["snapshot-before-install", "snapshot-after-install"] {
        cluster.launch(2, &format!("{point}=panic"));
        until("the crash", || cluster[2].ended());
        assert!(cluster[2].log().contains(point));
    }
    cluster.restart(2);
    assert_all_have(&mut cluster, &[2, 0, 1], 3000);
}

#[test]
fn nodes_move_and_are_replaced_and_the_replica_count_changes() {
    let mut cluster = Cluster::start(3, &["--shards", "2"]);
    store(&cluster[0], 0..100, "majority");
    cluster.restart_elsewhere(1);
    cluster.settle();
    cluster.restart_empty(2);
    let ids = |sonde: &Sonde| {
        Vec::from_iter(sonde.json(&["node", "list"]).iter().map(|it| it["id"].clone()))
    };
    until("the old node to go", || (ids(&cluster[0]) == [1, 2, 4]).then_some(()));
    assert_all_have(&mut cluster, &[0, 1, 2], 100);

    cluster.kill(0);
    let (dead, new) = (cluster.address(0), cluster.add_node(&[]));
    await_warning(&cluster[new], &[&format!("sonde node remove {dead}")]);
    await_warning(&cluster[new], &["idle", &cluster.address(new)]);
    assert_refused(&cluster[1].run(&["node", "remove", "nobody:1"]), &["node list"]);
    cluster[1].ok(&["node", "remove", &dead]);
    assert_all_have(&mut cluster, &[1, 2, new], 101);
    cluster.launch(0, "");
    assert!(!until("the removed node to exit", || cluster[0].ended()).success());
    assert!(cluster[0].log().contains("has been removed"));

    let end = under_traffic(&cluster.address(1), 102, || {
        cluster[1].ok(&["replicas", "1"]);
        cluster.settle();
        let folders = || [1, 2, new].map(|node| cluster[node].data().join("shard-0"));
        until("the extra copies to go", || {
            (folders().iter().filter(|it| it.exists()).count() == 1).then_some(())
        });
        cluster[1].ok(&["node", "remove", &cluster.address(2)]);
        assert!(until("the retired node to exit", || cluster[2].ended()).success());
        cluster[1].ok(&["replicas", "2"]);
        cluster.settle();
    });
    assert_all_have(&mut cluster, &[1, new], end);
}

#[test]
fn a_first_node_on_an_empty_disk_takes_no_writes_until_it_joins() {
    let mut cluster = Cluster::start(3, &[]);
    store(&cluster[0], 0..10, "majority");
    cluster.wipe(0);
    cluster.restart(0);
    await_warning(&cluster[0], &["another", "--join"]);
    assert_refused(&cluster[0].import(READINGS, &rounds(10..11), &[]), &["--join"]);
    assert_refused(&cluster[0].run(&["query", READINGS, "[]"]), &["--join"]);
    let router = cluster.add_router();
    assert_has(&cluster[router], "primary", 10);

    let join = ["--join".into(), cluster.address(1)];
    cluster[0].flags.extend(join.clone());
    cluster[0].restart();
    until("the node to be replaced", || {
        (cluster[0].json(&["node", "list"])[0]["id"] == 2).then_some(())
    });
    assert_all_have(&mut cluster, &[0, 1, 2], 10);

    let mut stranger = Sonde::start(&[]);
    store(&stranger, 0..1, "majority");
    stranger.flags.extend(join);
    stranger.launch("");
    assert!(!stranger.comes_up() && stranger.log().contains("belongs to another cluster"));
}

#[test]
fn an_older_copy_of_a_folder_and_a_borrowed_address_are_refused() {
    let mut cluster = Cluster::start(1, &[]);
    store(&cluster[0], 0..10, "majority");
    cluster.stop(0);
    let (data, copy) = (cluster[0].data(), cluster[0].path("copy"));
    success(Command::new("cp").arg("-R").args([&data, &copy]).output().unwrap());
    cluster.restart(0);
    let others = [(); 2].map(|()| cluster.add_node(&[]));
    cluster.settle();
    store(&cluster[0], 10..20, "all");

    cluster.wipe(0);
    fs::rename(copy, data).unwrap();
    for _ in ["when it is called", "from then on"] {
        cluster.launch(0, "");
        assert!(!until("the node to exit", || cluster[0].ended()).success());
        assert!(cluster[0].log().contains("older copy"));
    }
    let (taken, seed) = (cluster.address(others[0]), cluster.address(others[1]));
    let mut borrower = Sonde::new("127.0.0.1:0", &["--advertise", &taken, "--join", &seed]);
    borrower.launch("");
    until("the refusal", || borrower.log().contains("own --advertise").then_some(()));
    assert_has(&cluster[others[1]], "primary", 20);
}

#[test]
fn a_primary_that_is_cut_off_acknowledges_nothing_and_converges_after_healing() {
    let mut cluster = Cluster::partitionable(3, &[]);
    store(&cluster[0], 0..10, "all");
    let old = cluster.primary(0);
    let (address, other) = (cluster[old].address.clone(), cluster.others(old)[0]);
    cluster.isolate(old);
    let patience = Duration::from_secs(5);
    let in_doubt = write(&address, 50..51, 0, patience).unwrap_err();
    assert!(matches!(in_doubt.code(), Code::DeadlineExceeded | Code::Unavailable), "{in_doubt}");
    store(&cluster[other], 10..20, "majority");

    let refused = write(&address, 60..61, 0, patience).unwrap_err();
    assert!(refused.code() == Code::Unavailable && refused.message().contains("not written"));
    let read = cluster[old].run(&["query", READINGS, "[]", "--timeout", "3s"]);
    assert_refused(&read, &["shard 0"]);
    assert_has(&cluster[old], "secondary", 10);
    let partly = write(&cluster[other].address, 20..21, 3, patience).unwrap_err();
    assert!(partly.code() == Code::DeadlineExceeded && partly.message().contains("majority"));

    cluster.heal();
    assert_all_have(&mut cluster, &[0, 1, 2], 21);
}

#[test]
fn reads_and_writes_go_on_with_the_catalogs_majority_down() {
    let mut cluster = Cluster::start(2, &["--shards", "2", "--replicas", "1"]);
    cluster.spread();
    let router = cluster.add_router();
    let catalog = cluster.catalog_primary();
    let elsewhere = (0..2).find(|&shard| cluster.primary(shard) != catalog).unwrap();
    store(&cluster[router], 0..10, "majority");
    let on = |device: &u64| {
        let plan = cluster[router].explain(READINGS, &json!([{"$match": {"deviceId": device}}]));
        plan["shards"] == json!([elsewhere])
    };
    let device = (0..DEVICES).find(on).unwrap();
    let of_device = json!([{"$match": {"deviceId": device}}, {"$count": "n"}]);
    assert_eq!(cluster[1 - catalog].query(READINGS, &of_device), [json!({"n": 10})]);

    cluster.kill(catalog);
    cluster.stop(1 - catalog);
    cluster.restart(1 - catalog);
    for (node, count) in [(router, 11), (1 - catalog, 12)] {
        let reading = json!({"deviceId": device, "timestamp": 1_800_000_000 + count});
        success(cluster[node].import(READINGS, &reading.to_string(), &[]));
        assert_eq!(cluster[node].query(READINGS, &of_device), [json!({"n": count})]);
    }
    let whole = cluster[router].run(&["query", READINGS, "[]", "--timeout", "1s"]);
    assert_refused(&whole, &[&format!("shard {}", 1 - elsewhere)]);
}

#[test]
fn a_replica_whose_folder_is_deleted_is_replaced_and_a_failed_fsync_stops_its_node() {
    let mut cluster = Cluster::start(3, &[]);
    store(&cluster[0], 0..10, "all");
    cluster[0].ok(&["compact"]);
    cluster.kill(2);
    fs::remove_dir_all(cluster[2].data().join("shard-0")).unwrap();
    cluster.restart(2);
    assert_all_have(&mut cluster, &[2, 0, 1], 10);

    cluster.launch(1, "log-sync=return");
    store(&cluster[0], 11..12, "majority");
    assert!(!until("the node to exit", || cluster[1].ended()).success());
    assert!(cluster[1].log().contains("fsync failed"));
    assert_has(&cluster[0], "primary", 12);
}
