//! Measures three real `sonde serve` processes: failover, rolling restarts, ingest, latency,
//! idling and moving chunks.
//!
//! `make bench BENCH=cluster ARGS=--help` lists the arguments. CPU is read from Linux's `/proc`.

#![allow(clippy::disallowed_methods)]

mod chunks;
#[path = "../../tests/support/cluster.rs"]
mod cluster;
mod ingest;
#[path = "../support/latency.rs"]
mod latency;
mod outages;
mod probe;
#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/queries.rs"]
mod queries;
#[path = "../support/report.rs"]
mod report;
#[path = "../support/steady.rs"]
mod steady;
#[path = "../support/usage.rs"]
mod usage;
#[path = "../support/write.rs"]
mod write;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};
use serde_json::{Value, json};
use sonde::client::Client;
use sonde::fleet::Fleet;

use cluster::Cluster;
use probe::Probe;
use report::{Report, rounded};

const COLLECTION: &str = "bench.readings";
const NODES: usize = 3;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The pause in writes after kill -9 of a primary, and that node's recovery
    Failover,
    /// Failed requests and the worst latency in a rolling restart
    Restart,
    /// Elections, rate and CPU in full-speed ingest, against one node
    Ingest,
    /// Write and query latency at a steady rate, against one node
    Latency,
    /// Each node's CPU with no requests
    Idle,
    /// How long writes to a moving chunk are held
    Moves,
    /// Each shard's share of the writes under each shard key
    Keys,
}

/// What replication costs, and what the loss of a node does
#[derive(Parser)]
#[command(name = "cargo bench --bench cluster --")]
struct Arguments {
    /// The parts to run [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// How many primaries to kill, and how many nodes to restart
    #[arg(long, value_name = "N", default_value_t = 9, value_parser = value_parser!(u32).range(1..))]
    trials: u32,
    /// How many times to move a chunk
    #[arg(long, value_name = "N", default_value_t = 200)]
    moves: u32,
    /// How long to ingest into three nodes
    #[arg(long, value_name = "N", default_value_t = 10.0)]
    minutes: f64,
    /// How long to ingest into one node [default: --minutes, up to 2]
    #[arg(long, value_name = "N")]
    baseline_minutes: Option<f64>,
    /// How long to write at a steady rate
    #[arg(long, value_name = "N", default_value_t = 20.0)]
    steady_seconds: f64,
    /// How long to measure the idle cluster
    #[arg(long, value_name = "N", default_value_t = 30.0)]
    idle_seconds: f64,
    /// The servers' --shards
    #[arg(long, value_name = "N", default_value = "16")]
    shards: String,
    /// Each server's --memory
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    memory: String,
    /// Print the figures as one JSON object at the end
    #[arg(long)]
    json: bool,
    /// Cargo passes this for `cargo bench`, and not for `cargo test --all-targets`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let mut arguments = Arguments::parse();
    if !arguments.bench {
        // Run as a test, it only shows that it works.
        (arguments.trials, arguments.minutes, arguments.idle_seconds) = (1, 0.01, 1.0);
        (arguments.moves, arguments.steady_seconds) = (2, 0.05);
    }
    let Arguments { parts, trials, minutes, shards, memory, .. } = &arguments;
    let start = |nodes: usize| {
        let flags = ["--shards", shards, "--memory", memory, "--replicas", &nodes.to_string()];
        let mut cluster = Cluster::start(nodes, &flags);
        cluster.spread();
        cluster
    };
    let seconds = Duration::try_from_secs_f64;
    let mut report = Report::new(arguments.json);
    for part in if parts.is_empty() { Part::value_variants() } else { parts } {
        match part {
            Part::Failover => report.add("failover", outages::failover(start(NODES), *trials)?),
            Part::Restart => {
                report.add("rolling restart", outages::restart(start(NODES), *trials)?)
            }
            Part::Ingest => {
                let baseline = arguments.baseline_minutes.unwrap_or(minutes.min(2.0));
                let figures = ingest::run(start(NODES), NODES, seconds(minutes * 60.0)?)?;
                report.add("ingest, three replicas", figures);
                let figures = ingest::run(start(1), 1, seconds(baseline * 60.0)?)?;
                report.add("ingest, one replica", figures);
            }
            Part::Latency => {
                let rounds = if arguments.bench { 60 } else { 1 };
                for (nodes, name) in [(NODES, "three replicas"), (1, "one replica")] {
                    let cluster = start(nodes);
                    chunks::import(&cluster[0], Fleet { rounds, ..Fleet::default() });
                    let steady = write_steadily(&cluster, arguments.steady_seconds)?;
                    report.add(&format!("write ms, {name}"), steady.writes.figures());
                    report.add(&format!("building ms, {name}"), steady.building.figures());
                }
            }
            Part::Moves => {
                let rounds = if arguments.bench { 20_000 } else { 10 };
                report.add("moving a chunk", chunks::moves(start(NODES), arguments.moves, rounds)?);
            }
            Part::Keys => {
                report.add("% of writes", chunks::keys(if arguments.bench { 60 } else { 1 })?)
            }
            Part::Idle => {
                report
                    .add("idle % of a core", idle(start(NODES), seconds(arguments.idle_seconds)?)?);
            }
        }
    }
    report.finish();
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn write_steadily(cluster: &Cluster, seconds: f64) -> Result<steady::Steady> {
    steady::run(&Client::connect(&cluster[0].address).await?, steady::batches(seconds), seconds)
        .await
}

fn idle(mut cluster: Cluster, span: Duration) -> Result<Value> {
    // So that every shard has data.
    Probe::connect(&cluster[0])?;
    cluster.converge();
    let cpu = || (0..NODES).map(|node| usage::cpu_seconds(cluster[node].pid())).collect();
    let (before, start): (Result<Vec<_>>, _) = (cpu(), Instant::now());
    thread::sleep(span);
    let share = |(after, before): (f64, f64)| {
        rounded(100.0 * (after - before) / start.elapsed().as_secs_f64())
    };
    Ok(json!(cpu()?.into_iter().zip(before?).map(share).collect::<Vec<_>>()))
}
