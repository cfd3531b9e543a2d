//! A chunk's donor, its recipient or the catalog crashes at each step of its move.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use serde_json::json;

use crate::cluster::Cluster;
use crate::process::{success, until};
use crate::traffic::{DEVICES, assert_has, store, under_traffic};
use crate::workload::READINGS;

const STEPS: [&str; 7] = [
    "after-offer",
    "during-copy",
    "after-copy",
    "after-freeze",
    "after-seal",
    "after-release",
    "after-own",
];
/// The chunk's first round has this much that cannot be compressed, so that a copy of it shows.
const BALLAST_BYTES: u64 = 200_000;

/// Three nodes with one replica each, so that the three roles are three processes.
struct Scene {
    cluster: Cluster,
    router: usize,
    catalog: usize,
    /// The shard that has the chunk and the shard that does not, each with its node.
    sides: [(usize, usize); 2],
}

impl Scene {
    fn start() -> Self {
        Self::with(Cluster::start)
    }

    fn with(start: fn(usize, &[&str]) -> Cluster) -> Self {
        let mut cluster = start(3, &["--shards", "3", "--replicas", "1"]);
        cluster.until("a shard on each node", |status| {
            status["nodes"].as_array()?.iter().all(|node| node["replicas"] == 1).then_some(())
        });
        cluster.settle();
        let (router, catalog) = (cluster.add_router(), cluster.catalog_primary());
        let shards = (0..3).map(|shard| (shard, cluster.primary(shard)));
        let sides: Vec<_> = shards.filter(|side| side.1 != catalog).collect();
        let scene = Self { cluster, router, catalog, sides: sides.try_into().unwrap() };
        let sonde = &scene.cluster[router];
        sonde.ok(&["balancer", "off"]);
        sonde.ok(&["collection", "create", READINGS, "--on-conflict", "merge"]);
        sonde.ok(&["chunk", "split", READINGS, "--at", r#"{"deviceId": 10}"#]);
        success(scene.order(scene.sides[0].0).wait_with_output().unwrap());
        store(sonde, 0..1, "majority");
        let ballast = |device: u64| {
            let noise = (0..BALLAST_BYTES / 80).map(|at| ((at * DEVICES + device) as f64).sin());
            json!({"deviceId": device, "timestamp": 1_718_452_800, "noise": Vec::from_iter(noise)})
        };
        let lines = Vec::from_iter((0..10).map(|device| ballast(device).to_string()));
        success(sonde.import(READINGS, &lines.join("\n"), &[]));
        scene
    }

    fn order(&self, to: usize) -> std::process::Child {
        let (chunk, to) = (r#"{"deviceId": 0}"#, to.to_string());
        let mut order = self.cluster[self.router].command(&["chunk", "move", READINGS]);
        let order = order.args(["--containing", chunk, "--to", &to]);
        order.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Orders the move, and kills a node when it has got to `step`.
    fn crash_at(&mut self, step: &str, victim: usize) -> std::process::Child {
        let order = self.order_until(step);
        self.cluster.kill(victim);
        order
    }

    fn order_until(&mut self, step: &str) -> std::process::Child {
        let ([(_, donor), (to, _)], fail_point) = (self.sides, format!("migration=return({step})"));
        self.cluster.restart_with(donor, &fail_point);
        let order = self.order(to);
        until(step, || self.cluster[donor].log().contains("lingers").then_some(()));
        order
    }

    /// Waits for the move to end, and checks that one shard has the chunk and the other no trace.
    fn assert_only_on(&self, side: usize) {
        let sonde = &self.cluster[self.router];
        until("the move to end", || {
            (sonde.json(&["balancer", "status"])[0]["underWay"] == json!([])).then_some(())
        });
        assert_eq!(sonde.json(&["chunk", "list", READINGS])[0]["shard"], self.sides[side].0);
        let stored = |(shard, node): (usize, usize)| {
            self.cluster[node].ok(&["compact"]);
            table_bytes(&self.cluster[node].data().join(format!("shard-{shard}")))
        };
        until("the other copy to go", || {
            (stored(self.sides[1 - side]) < BALLAST_BYTES / 4).then_some(())
        });
        assert!(stored(self.sides[side]) > BALLAST_BYTES / 2);
    }
}

fn table_bytes(folder: &Path) -> u64 {
    let size = |path: &Path| match path.extension() {
        Some(extension) if extension == "sst" => path.metadata().map_or(0, |file| file.len()),
        _ if path.is_dir() => table_bytes(path),
        _ => 0,
    };
    fs::read_dir(folder).unwrap().map(|entry| size(&entry.unwrap().path())).sum()
}

fn survives_crashes_of(victim: fn(&Scene) -> usize) {
    let mut scene = Scene::start();
    let end = under_traffic(&scene.cluster.address(scene.router), 1, || {
        for step in STEPS {
            let victim = victim(&scene);
            let order = scene.crash_at(step, victim);
            scene.cluster.restart(victim);
            success(order.wait_with_output().unwrap());
            scene.assert_only_on(1);
            scene.sides.reverse();
        }
    });
    assert_has(&scene.cluster[scene.router], "primary", end);
}

#[test]
fn a_move_resumes_after_a_crash_of_the_donor_at_each_step() {
    survives_crashes_of(|scene| scene.sides[0].1);
}

#[test]
fn a_move_resumes_after_a_crash_of_the_recipient_at_each_step() {
    survives_crashes_of(|scene| scene.sides[1].1);
}

#[test]
fn a_move_resumes_after_a_crash_of_the_catalog_at_each_step() {
    survives_crashes_of(|scene| scene.catalog);
}

#[test]
fn a_third_node_finishes_a_move_whose_donor_is_cut_off_from_the_recipient() {
    let mut scene = Scene::with(Cluster::partitionable);
    let order = scene.order_until("after-release");
    scene.cluster.partition(scene.sides[0].1, scene.sides[1].1);
    success(order.wait_with_output().unwrap());
    store(&scene.cluster[scene.router], 1..2, "majority");
    scene.cluster.heal();
    scene.assert_only_on(1);
}

#[test]
fn a_move_whose_recipient_stays_down_is_rolled_back() {
    let mut scene = Scene::start();
    let recipient = scene.sides[1].1;
    let order = scene.crash_at("after-freeze", recipient);
    let first = json!({"deviceId": 0, "timestamp": 1_718_452_800, "late": true});
    success(scene.cluster[scene.router].import(READINGS, &first.to_string(), &[]));
    crate::process::assert_refused(&order.wait_with_output().unwrap(), &["rolled back"]);
    scene.cluster.restart(recipient);
    scene.assert_only_on(0);
    assert_has(&scene.cluster[scene.router], "primary", 1);
}
