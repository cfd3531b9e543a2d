//! What a client sees when nodes die or restart.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use crate::NODES;
use crate::cluster::Cluster;
use crate::probe::{Probe, Sample};
use crate::process::until;
use crate::report::rounded;

/// The time from the kill until a write to every shard, sent after it, is acknowledged, and
/// from the node's next start until no replica lags.
pub fn failover(mut cluster: Cluster, trials: u32) -> Result<Value> {
    let (mut pauses, mut recoveries, mut failed) = (Vec::new(), Vec::new(), 0);
    for trial in 0..trials as usize {
        let shards = cluster.spread()["shards"].as_array().map_or(1, Vec::len);
        let victim = cluster.primary(trial % shards);
        let probe = Probe::connect(&cluster[(victim + 1) % NODES])?;
        let (samples, pause) = probe.during(Probe::write, || {
            // The kill falls anywhere between two heartbeats.
            thread::sleep(Duration::from_millis(rand::random_range(1000..2000)));
            let killed = Instant::now();
            cluster.kill(victim);
            until("writes to resume", || probe.write().inspect_err(|_| failed += 1).ok());
            killed.elapsed()
        });
        failed += failures(&samples).count();
        pauses.push(rounded(pause.as_secs_f64()));
        let start = Instant::now();
        cluster.restart(victim);
        cluster.converge();
        recoveries.push(rounded(start.elapsed().as_secs_f64()));
    }
    pauses.sort_by(f64::total_cmp);
    recoveries.sort_by(f64::total_cmp);
    Ok(json!({
        "median seconds": pauses[pauses.len() / 2],
        "worst seconds": pauses.last(),
        "median recovery seconds": recoveries[recoveries.len() / 2],
        "worst recovery seconds": recoveries.last(),
        "trials": trials,
        "failed writes": failed,
    }))
}

/// The client talks to a router, since a node that stops closes its own clients' connections.
pub fn restart(mut cluster: Cluster, restarts: u32) -> Result<Value> {
    let router = cluster.add_router();
    let probe = Probe::connect(&cluster[router])?;
    let roll = || {
        for node in (0..NODES).cycle().take(restarts as usize) {
            cluster.stop(node);
            cluster.restart(node);
            cluster.spread();
        }
    };
    let (writes, (reads, ())) = probe.during(Probe::write, || probe.during(Probe::read, roll));
    let failures: Vec<_> = failures(&writes).chain(failures(&reads)).collect();
    Ok(json!({
        "restarts": restarts,
        "requests": writes.len() + reads.len(),
        "failed": failures.len(),
        "worst write ms": worst_millis(&writes),
        "worst read ms": worst_millis(&reads),
        "first failure": failures.first(),
    }))
}

fn failures(samples: &[Sample]) -> impl Iterator<Item = &String> {
    samples.iter().filter_map(|sample| sample.failure.as_ref())
}

fn worst_millis(samples: &[Sample]) -> Option<u64> {
    samples.iter().map(|sample| (sample.ended - sample.began).as_millis() as u64).max()
}
