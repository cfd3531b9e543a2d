//! What moving a chunk costs its writers, and how each shard key spreads writes.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use sonde::fleet::{Fleet, device_id};

use crate::COLLECTION;
use crate::cluster::Cluster;
use crate::latency::Latencies;
use crate::probe::{DEVICES, Probe, Sample};
use crate::process::{Sonde, success};
use crate::report::rounded;

const KEYS: [&str; 4] = [
    r#"{"timestamp": 1}"#,
    r#"{"timestamp": "hashed"}"#,
    r#"{"deviceId": "hashed"}"#,
    r#"{"deviceId": 1, "timestamp": 1}"#,
];

pub fn import(sonde: &Sonde, fleet: Fleet) {
    let text: String = fleet.readings().map(|reading| format!("{reading}\n")).collect();
    success(sonde.import(COLLECTION, &text, &[]));
}

/// Moves one chunk to and fro while every write touches it. A move holds just one of a lone
/// writer's requests, so the slowest of each move is what counts, and not the many before it.
pub fn moves(mut cluster: Cluster, moves: u32, rounds: u32) -> Result<Value> {
    let router = cluster.add_router();
    let (sonde, chunk) = (&cluster[router], json!({"deviceId": device_id(0)}).to_string());
    sonde.ok(&["balancer", "off"]);
    let probe = Probe::connect(sonde)?;
    import(sonde, Fleet { devices: DEVICES, rounds, ..Fleet::default() });
    let first = sonde.json(&["chunk", "list", COLLECTION]).remove(0);
    let from = first["shard"].as_u64().context("no shard")?;
    let shift = |nth: u32| {
        let (to, began) = ((from ^ u64::from(!nth & 1)).to_string(), Instant::now());
        sonde.ok(&["chunk", "move", COLLECTION, "--containing", &chunk, "--to", &to]);
        (began, Instant::now())
    };
    let (writes, spans) = probe.during(Probe::write, || Vec::from_iter((0..moves).map(shift)));
    let length = |write: &Sample| write.ended - write.began;
    let slowest = spans.iter().filter_map(|&(began, ended)| {
        writes.iter().filter(|it| it.began < ended && it.ended > began).map(length).max()
    });
    let lengths = spans.iter().map(|(began, ended)| *ended - *began);
    Ok(json!({
        "moves": moves,
        "readings in the chunk": first["readings"],
        "failed writes": writes.iter().filter(|write| write.failure.is_some()).count(),
        "slowest write of each move, ms": Latencies::of(slowest)?.figures(),
        "all writes, ms": Latencies::of(writes.iter().map(length))?.figures(),
        "a move, ms": Latencies::of(lengths)?.figures(),
    }))
}

/// Each of four shards' percentage of an hour's first readings, with the balancer off.
pub fn keys(rounds: u32) -> Result<Value> {
    let (sonde, mut shares) = (Sonde::start(&["--shards", "4"]), Map::new());
    sonde.ok(&["balancer", "off"]);
    for key in KEYS {
        let fleet = Fleet { rounds, ..Fleet::default() };
        sonde.ok(&["collection", "create", COLLECTION, "--shard-key", key]);
        import(&sonde, fleet);
        let share = |shard: &Value| {
            rounded(100.0 * shard["readings"].as_f64().unwrap_or(0.0) / fleet.total() as f64)
        };
        let status = sonde.status();
        shares.insert(
            key.into(),
            status["shards"].as_array().context("no shards")?.iter().map(share).collect(),
        );
        sonde.ok(&["collection", "drop", COLLECTION, "--yes"]);
    }
    Ok(shares.into())
}
