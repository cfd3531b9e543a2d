//! Runs the real balancer on the statistics of a large, disordered cluster until it rests.
//!
//! `make bench BENCH=balancer ARGS=--help` lists the arguments.

#![allow(clippy::disallowed_methods)]

#[path = "../../storage/cluster/src/control/balancer/model.rs"]
mod model;
#[path = "../support/report.rs"]
mod report;

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use sonde_cluster::balancer::{Balancer, ChunkState, ClusterState, Plan, Pool, ShardState};

use model::ClusterModel;
use report::{Report, rounded};

const MOST_ROUNDS: usize = 5000;

/// How long the balancer takes to plan a round, and how much it moves
#[derive(Parser)]
#[command(name = "cargo bench --bench balancer --")]
struct Arguments {
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(10..))]
    shards: u32,
    #[arg(long, value_name = "N", default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1..))]
    chunks: u32,
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Arguments { shards, chunks, seed, json, .. } = Arguments::parse();
    let (mut report, mut random) = (Report::new(json), StdRng::seed_from_u64(seed));
    let mut cluster =
        ClusterModel::disordered(shards as usize, chunks as usize, || random.random());
    let state = |cluster: &ClusterModel| {
        let [bytes, writes] = cluster.unevenness().map(rounded);
        json!({"misplaced": cluster.misplaced(), "bytesOffMean": bytes, "writesOffMean": writes})
    };
    report.add("before", state(&cluster));
    let necessary = cluster.necessary_bytes();
    ensure!(cluster.settle(MOST_ROUNDS), "it was still at work after {MOST_ROUNDS} rounds");
    report.add("after", state(&cluster));
    let share = rounded(cluster.bytes_moved / necessary);
    report.add("moved", json!({"moves": cluster.moves, "ofNecessaryBytes": share}));
    cluster.rounds.sort();
    let rounds = cluster.rounds.len();
    let seconds = |at: usize| cluster.rounds.get(at).map(|took| rounded(took.as_secs_f64()));
    let (median, worst) = (seconds(rounds / 2), seconds(rounds.saturating_sub(1)));
    report.add("rounds", json!({"count": rounds, "medianSeconds": median, "worstSeconds": worst}));
    report.finish();
    ensure!(cluster.misplaced() == 0, "it left chunks outside their zones");
    Ok(())
}
