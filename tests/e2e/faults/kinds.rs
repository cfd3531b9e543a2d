//! The faults. Each strikes a whole cluster, and puts back what it took away.

use std::fs::{self, File};
use std::thread;
use std::time::Duration;

use rand::Rng;
use serde_json::json;

use super::readings::DEVICES;
use super::run::{DATA_NODES, Run, SHARDS};
use crate::damage;
use crate::process::until;
use crate::workload::READINGS;

pub type Fault = fn(&mut Run);

/// A run goes through all of these in a random order, again and again.
pub const FAULTS: &[Fault] = &[
    kill_a_primary,
    kill_the_catalogs_primary,
    kill_every_node,
    stop_a_primary_and_trim_the_logs,
    pause_a_primary,
    isolate_a_primary,
    mute_a_primary,
    deafen_a_primary,
    block_calls_of_a_primary,
    part_two_nodes,
    add_a_shard_and_drain_it,
    damage_a_primary,
    fill_a_primarys_disk,
    back_up,
];

fn kill_a_primary(run: &mut Run) {
    let node = a_primary(run, "kill -9");
    run.cluster.kill(node);
    run.await_writes();
    run.restart(node);
}

fn kill_the_catalogs_primary(run: &mut Run) {
    let node = run.cluster.catalog_primary();
    run.note(format!("kill -9 node {node}, the catalog's primary"));
    run.cluster.kill(node);
    run.await_writes();
    run.restart(node);
}

pub fn kill_every_node(run: &mut Run) {
    run.note("kill -9 every node".into());
    let router = DATA_NODES;
    (0..=router).for_each(|node| run.cluster.kill(node));
    let first = run.rng.random_range(0..DATA_NODES);
    (0..DATA_NODES).for_each(|step| run.restart((first + step) % DATA_NODES));
    run.restart(router);
}

/// So that it may need snapshots when it is back.
fn stop_a_primary_and_trim_the_logs(run: &mut Run) {
    let node = a_primary(run, "stop, and compact without,");
    run.cluster.stop(node);
    run.await_writes();
    run.cluster[(node + 1) % DATA_NODES].ok(&["compact"]);
    run.restart(node);
}

fn pause_a_primary(run: &mut Run) {
    let node = a_primary(run, "pause");
    run.cluster.pause(node);
    endure(run);
    run.cluster.resume(node);
}

fn isolate_a_primary(run: &mut Run) {
    let node = a_primary(run, "isolate");
    run.cluster.isolate(node);
    endure_and_heal(run);
}

fn mute_a_primary(run: &mut Run) {
    let node = a_primary(run, "drop all that comes from");
    run.cluster.others(node).into_iter().for_each(|other| run.cluster.mute(node, other));
    endure_and_heal(run);
}

fn deafen_a_primary(run: &mut Run) {
    let node = a_primary(run, "drop all that goes to");
    run.cluster.others(node).into_iter().for_each(|other| run.cluster.mute(other, node));
    endure_and_heal(run);
}

fn block_calls_of_a_primary(run: &mut Run) {
    let is_outward = run.rng.random();
    let node = a_primary(run, if is_outward { "block calls from" } else { "block calls to" });
    for other in run.cluster.others(node) {
        let (from, to) = if is_outward { (node, other) } else { (other, node) };
        run.cluster.block_calls(from, to);
    }
    endure_and_heal(run);
}

/// The third node still reaches both.
fn part_two_nodes(run: &mut Run) {
    let node = a_primary(run, "part the next node from");
    run.cluster.partition(node, (node + 1) % DATA_NODES);
    endure_and_heal(run);
}

fn add_a_shard_and_drain_it(run: &mut Run) {
    let added = run.cluster[DATA_NODES].json(&["shard", "add"]).remove(0)["id"].to_string();
    run.note(format!("add shard {added}, move a chunk there, and drain it"));
    let (device, router) = (run.rng.random_range(0..DEVICES), &run.cluster[DATA_NODES]);
    let within = json!({"deviceId": device}).to_string();
    router.ok(&["chunk", "move", READINGS, "--containing", &within, "--to", &added]);
    run.await_writes();
    // Moves by hand go first, and would make the drain a long one.
    let _turn = run.movers_turn.lock();
    router.ok(&["shard", "drain", &added]);
}

/// It is stopped meanwhile, so that the file is not one that is about to be deleted.
fn damage_a_primary(run: &mut Run) {
    run.cluster[DATA_NODES].ok(&["compact"]);
    let node = a_primary(run, "flip a bit on");
    run.cluster.stop(node);
    let shard = run.cluster[node].data().join(format!("shard-{}", run.rng.random_range(0..SHARDS)));
    damage::flip(&damage::largest_file(&shard, ".sst").unwrap());
    run.restart(node);
    until("the repair", || {
        run.cluster[node].log().contains("mended this node's replica").then_some(())
    });
}

fn fill_a_primarys_disk(run: &mut Run) {
    const DISK_BYTES: u64 = 1 << 40;
    let node = a_primary(run, "fill the disk of");
    run.cluster.stop(node);
    run.cluster.restart_with(node, &format!("disk-size=return({DISK_BYTES})"));
    run.await_recovery();
    // It has a length, takes no real room, and leaves less than the reserve.
    let (data, filler) = (run.cluster[node].data(), run.cluster[node].data().join("filler"));
    let used: u64 =
        damage::files(&data).iter().map(|it| it.metadata().map_or(0, |it| it.len())).sum();
    File::create(&filler).unwrap().set_len(DISK_BYTES - used - (200 << 20)).unwrap();
    endure(run);
    fs::remove_file(filler).unwrap();
    run.cluster.stop(node);
    run.restart(node);
}

fn back_up(run: &mut Run) {
    run.note("back up".into());
    run.cluster[DATA_NODES].ok(&["backup", "store", "--keep", "2"]);
    run.cluster[DATA_NODES].ok(&["backups", "store", "--verify"]);
}

/// Chooses a shard's primary, and notes what is about to be done to it.
fn a_primary(run: &mut Run, deed: &str) -> usize {
    let shard = run.rng.random_range(0..SHARDS);
    let node = run.cluster.primary(shard);
    run.note(format!("{deed} node {node}, the primary of shard {shard}"));
    node
}

/// Outlasts an election and a Kafka consumer's session. The majority must take writes meanwhile.
fn endure(run: &mut Run) {
    thread::sleep(Duration::from_millis(run.rng.random_range(3_000..4_500)));
    run.await_writes();
}

fn endure_and_heal(run: &mut Run) {
    endure(run);
    run.cluster.heal();
}
