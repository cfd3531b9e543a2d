//! Checks that Sonde is not tuned to one workload: other shapes, as ratios to the fleet's figures.
//!
//! `make bench BENCH=shapes ARGS=--help` lists the arguments. The sparse and random shapes are
//! measured against ClickHouse, by `make compare`.

#![allow(clippy::disallowed_methods)]

mod answers;
mod bounds;
#[path = "../../tests/support/cluster.rs"]
mod cluster;
#[path = "../support/ingest.rs"]
mod ingest;
#[path = "../../tests/support/kafka.rs"]
mod kafka;
#[path = "../support/latency.rs"]
mod latency;
mod parts;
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
#[path = "../support/workload.rs"]
mod workload;
#[path = "../support/write.rs"]
mod write;

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};

use bounds::Bounds;
use ingest::Topic;
use parts::Profile;
use workload::Shape;

const COLLECTION: &str = "bench.readings";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// 4 devices at 1 kHz
    Dense,
    /// 10% of readings up to a day late, and 5% sent twice
    Late,
    /// Ten hours of the fleet
    Long,
    /// 16 shards on one node
    Shards,
    /// Ingest from Apache Kafka
    Kafka,
    /// Three replicas
    Replicas,
    /// 50,000 readings a second in batches of 100, with dashboards querying
    Steady,
    /// Peak memory under --memory 512MiB
    Memory,
}

/// Other shapes of work than the fleet's, each beside the bound that it must keep
#[derive(Parser)]
#[command(name = "cargo bench --bench shapes --")]
struct Arguments {
    /// The parts to run [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// How many runs to take the median of
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// The fleet's number of devices, which scales every workload
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=1_000_000))]
    devices: u32,
    /// How long to write at a steady rate
    #[arg(long, value_name = "N", default_value_t = 8.0)]
    seconds: f64,
    /// Print the figures as one JSON object
    #[arg(long)]
    json: bool,
    /// Cargo passes this for `cargo bench`, and not for `cargo test --all-targets`
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut arguments = Arguments::parse();
    if !arguments.bench {
        // Run as a test, it only shows that it works.
        (arguments.runs, arguments.devices, arguments.seconds) = (1, 2, 0.05);
    }
    let Arguments { runs, devices, seconds, .. } = arguments;
    let wants = |part: Part| arguments.parts.is_empty() || arguments.parts.contains(&part);
    let fleet = Shape::Fleet.workload(Some(devices), None)?;
    let topic = wants(Part::Kafka).then(|| Topic::fill(&fleet.path)).transpose()?;
    let mut bounds = Bounds::default();
    for run in 1..=runs {
        eprintln!("run {run} of {runs}");
        if [Part::Dense, Part::Late, Part::Long, Part::Shards, Part::Kafka].into_iter().any(wants) {
            // Each run has its own, since the machine's speed drifts.
            let base = Profile::measure(&fleet, &[]).await?;
            if wants(Part::Dense) {
                parts::dense(devices, &base, &mut bounds)?;
            }
            if wants(Part::Shards) {
                parts::shards(&fleet, &base, &mut bounds).await?;
            }
            if let Some(topic) = &topic {
                parts::kafka(&fleet, topic, &base, &mut bounds).await?;
            }
            if wants(Part::Late) {
                parts::late(devices, &base, &mut bounds)?;
            }
            if wants(Part::Long) {
                parts::long(devices, &base, &mut bounds).await?;
            }
        }
        if wants(Part::Replicas) {
            parts::replicas(&fleet, &mut bounds)?;
        }
        if wants(Part::Steady) {
            parts::steady(&fleet, seconds, &mut bounds).await?;
        }
        if wants(Part::Memory) {
            parts::memory(&fleet, &mut bounds)?;
        }
    }
    if arguments.json {
        println!("{}", bounds.json());
    } else {
        bounds.print();
    }
    Ok(())
}
