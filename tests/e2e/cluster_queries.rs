//! Queries and jobs whose shards are on several nodes.

use std::process::Stdio;

use serde_json::{Value, json};
use sonde::fleet::START_MILLIS;

use crate::cluster::Cluster;
use crate::process::{Sonde, assert_refused, json_lines, success, until};
use crate::workload::READINGS;

const DEVICES: i64 = 40;
const HOUR_MILLIS: i64 = 3_600_000;

/// A reading for each device and ten minutes of one hour.
fn send(sonde: &Sonde, hour: i64) {
    let line = |n: i64| {
        let time = START_MILLIS + hour * HOUR_MILLIS + n / DEVICES * 600_000;
        format!("{}\n", json!({"deviceId": n % DEVICES, "timestamp": time, "t": n}))
    };
    success(sonde.import(READINGS, &(0..6 * DEVICES).map(line).collect::<String>(), &[]));
}

#[test]
fn answers_counts_and_errors_are_the_same_through_any_node_as_on_one() {
    let mut cluster = Cluster::start(3, &["--shards", "4"]);
    let router = cluster.add_router();
    cluster.spread();
    let alone = Sonde::start(&["--shards", "4"]);
    send(&alone, 0);
    send(&cluster[router], 0);
    let same_device = json!({"$match": {"$expr": {"$eq": ["$deviceId", "$$d"]}}});
    let pipelines = [
        json!([{"$group": {"_id": null, "n": {"$sum": 1}, "last": {"$last": "$t"}}}]),
        json!([{"$match": {"t": {"$gte": 100}}}, {"$set": {"l": {"$toLong": "$t"}}}, {"$sort": {"t": -1}}]),
        json!([{"$group": {"_id": "$deviceId"}}, {"$lookup": {
            "from": "readings.buckets", "let": {"d": "$_id"}, "pipeline": [same_device], "as": "all",
        }}]),
    ];
    let failing = r#"[{"$set": {"t": {"$divide": [1, "$t"]}}}, {"$sort": {"t": 1}}]"#;
    for node in [0, router] {
        for pipeline in &pipelines {
            assert_eq!(cluster[node].query(READINGS, pipeline), alone.query(READINGS, pipeline));
            let [across, on_one] =
                [&cluster[node], &alone].map(|it| it.explain(READINGS, pipeline));
            for count in
                ["hoursVisited", "readingsRead", "rowsToMerger", "subqueries", "whyNotSummaries"]
            {
                assert_eq!(across[count], on_one[count], "{count} of {pipeline}");
            }
        }
        assert_refused(&cluster[node].run(&["query", READINGS, failing]), &["zero", "code 2"]);
    }
}

#[test]
fn a_query_waits_out_an_election_and_names_a_shard_that_stays_down() {
    let mut cluster = Cluster::start(3, &["--shards", "4"]);
    let router = cluster.add_router();
    cluster.spread();
    send(&cluster[router], 0);
    let first = cluster.primary(0);
    cluster.pause(first);
    assert_eq!(cluster[router].count(READINGS), 240);

    cluster.kill((first + 1) % 3);
    let count = ["query", READINGS, r#"[{"$count": "n"}]"#, "--timeout", "3s"];
    let output = cluster[router].run(&count);
    assert_refused(&output, &["shard ", "sonde status"]);
    assert!(output.stdout.is_empty());
    let secondary = cluster[router].json(&[&count[..], &["--read", "secondary"]].concat());
    assert_eq!(secondary, [json!({"n": 240})]);
}

#[test]
fn nodes_that_slept_through_a_move_or_a_drain_count_each_reading_once() {
    let mut cluster = Cluster::start(3, &["--shards", "2"]);
    let router = cluster.add_router();
    cluster[router].ok(&["balancer", "off"]);
    (0..2).for_each(|hour| send(&cluster[router], hour));
    let at = r#"{"deviceId": 7, "timestamp": {"$date": "2024-06-15T13:00:00Z"}}"#;
    cluster[router].ok(&["chunk", "split", READINGS, "--at", at]);
    let counts = r#"[{"$group": {"_id": "$deviceId", "n": {"$sum": 1}}}, {"$sortByCount": "$n"}]"#;
    let changes: [&[&str]; 2] =
        [&["chunk", "move", READINGS, "--containing", at, "--to", "1"], &["shard", "drain", "1"]];
    for change in changes {
        cluster.converge();
        let awake = cluster.catalog_primary();
        let sleepers = [(awake + 1) % 3, router];
        sleepers.iter().for_each(|&node| cluster.pause(node));
        cluster[awake].ok(change);
        // The questions race the news.
        let mut queries = Vec::new();
        for (node, from) in sleepers.iter().flat_map(|&it| [(it, "primary"), (it, "secondary")]) {
            let mut query = cluster[node].command(&["query", READINGS, counts, "--read", from]);
            query.args(["--format", "json"]).stdout(Stdio::piped()).stderr(Stdio::piped());
            queries.push(query.spawn().unwrap());
        }
        sleepers.iter().for_each(|&node| cluster.resume(node));
        for query in queries {
            let rows = json_lines(&success(query.wait_with_output().unwrap()));
            assert_eq!(rows, [json!({"_id": 12, "count": DEVICES})], "after {change:?}");
        }
    }
}

/// Whether a node has a query thread that is at work.
#[cfg(target_os = "linux")]
fn is_querying(sonde: &Sonde) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{}/task", sonde.pid())).unwrap();
    let mut states =
        threads.filter_map(|it| std::fs::read_to_string(it.ok()?.path().join("stat")).ok());
    states.any(|state| state.contains("(query) R"))
}

#[cfg(target_os = "linux")]
#[test]
fn a_caller_that_leaves_stops_the_work_on_the_other_node() {
    let mut cluster = Cluster::start(2, &["--shards", "4"]);
    cluster.spread();
    send(&cluster[0], 0);
    let long = json!({"$reduce": {
        "input": {"$range": [0, 20_000]}, "initialValue": "$t",
        "in": {"$size": {"$range": ["$$this", 20_000]}},
    }});
    let pipeline = json!([{"$set": {"t": long}}, {"$sort": {"t": 1}}]).to_string();
    let mut command = cluster[0].command(&["query", READINGS, &pipeline]);
    let mut caller = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    let stays = |is_busy: bool| {
        let look = |_| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            is_querying(&cluster[1]) == is_busy
        };
        (0..10).all(look).then_some(())
    };
    until("the other node to work", || stays(true));
    caller.kill().unwrap();
    caller.wait().unwrap();
    until("the other node to stop", || stays(false));
}

#[test]
fn jobs_spread_over_the_nodes() {
    let cluster = Cluster::start(3, &[]);
    send(&cluster[0], 0);
    for name in ["a", "b", "c", "d", "e", "f", "g", "h"] {
        let into = format!("plant.{name}");
        cluster[0].ok(&["job", "create", name, "--from", READINGS, "--into", &into]);
        cluster[1].ok(&["job", "run", name]);
        assert!(cluster[2].count(&into) > 0);
    }
    let jobs = cluster[2].json(&["job", "list"]);
    assert_eq!(jobs.len(), 8);
    assert!(jobs.iter().any(|job| job["node"] != jobs[0]["node"]), "{jobs:?}");
}

#[test]
fn a_job_moves_when_its_node_dies() {
    let mut cluster = Cluster::start(3, &["--shards", "4"]);
    let router = cluster.add_router();
    send(&cluster[router], 0);
    let create = ["job", "create", "it", "--from", READINGS, "--into", "plant.hourly"];
    cluster[router].ok(&[&create[..], &["--refresh", "200ms"]].concat());
    cluster[router].ok(&["job", "run", "it"]);
    let host = |cluster: &Cluster| {
        let job = cluster[router].json(&["job", "list"]).remove(0);
        cluster.node_at(job["node"].as_str().unwrap()).unwrap()
    };
    let counted = |cluster: &Cluster| -> Value {
        let total = json!([{"$group": {"_id": null, "n": {"$sum": "$count"}}}]);
        cluster[router].query("plant.hourly", &total).remove(0)["n"].take()
    };
    assert_eq!(counted(&cluster), 240);

    let first = host(&cluster);
    cluster.kill(first);
    send(&cluster[router], 1);
    until("the job to go on by itself", || (counted(&cluster) == 480).then_some(()));
    let second = host(&cluster);
    assert_ne!(second, first);

    cluster.restart(first);
    cluster.converge();
    until("the job to return to its node", || (host(&cluster) == first).then_some(()));
    cluster.pause(first);
    assert_eq!(cluster[router].json(&["job", "run", "it", "--all"])[0]["windows"], 2);
    cluster.resume(first);
    assert_eq!(counted(&cluster), 480);
    cluster[first].ok(&["job", "drop", "it"]);
    assert!(cluster[second].json(&["job", "list"]).is_empty());
}
