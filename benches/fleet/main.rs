//! Measures a real `sonde serve` process: ingest, latency, memory and size.
//!
//! `make bench ARGS=--help` lists the arguments. CPU and memory are read from Linux's `/proc`.

mod ingest;
mod latency;
#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/report.rs"]
mod report;
#[path = "../support/usage.rs"]
mod usage;
mod workload;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use serde_json::json;
use sonde::client::Client;

use process::Sonde;
use report::{Report, rounded};
use workload::Shape;

const COLLECTION: &str = "bench.readings";

/// Ingest rate, write and query latency, peak memory and size on disk
#[derive(Parser)]
#[command(name = "cargo bench --bench fleet --")]
struct Arguments {
    /// The workload to generate
    #[arg(long, value_enum, default_value_t = Shape::Fleet)]
    shape: Shape,
    /// Override the shape's number of devices
    #[arg(long, value_name = "N")]
    devices: Option<u32>,
    /// Override the shape's number of readings for each device
    #[arg(long, value_name = "N")]
    rounds: Option<u32>,
    /// Use this JSON Lines file, in place of a generated one
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shape", "devices", "rounds"])]
    input: Option<PathBuf>,
    /// Only write the workload to this file
    #[arg(long, value_name = "FILE", conflicts_with = "input")]
    generate: Option<PathBuf>,
    /// The server's --shards
    #[arg(long, value_name = "N", default_value = "1")]
    shards: String,
    /// The server's --memory
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    memory: String,
    /// Ingest through this Kafka cluster, where a topic is created and then deleted
    #[arg(long, value_name = "LIST")]
    brokers: Option<String>,
    /// How long to measure each latency; 0 measures none
    #[arg(long, value_name = "N", default_value_t = 3.0)]
    seconds: f64,
    /// Print the figures as one JSON object at the end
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
        (arguments.devices, arguments.rounds, arguments.seconds) = (Some(20), Some(20), 0.05);
    }
    let Arguments { shape, devices, rounds, seconds, .. } = arguments;
    if let Some(path) = &arguments.generate {
        return shape.write(devices, rounds, path).map(drop);
    }
    let mut sonde = Sonde::start(&["--shards", &arguments.shards, "--memory", &arguments.memory]);
    let (file, expected) = match &arguments.input {
        Some(path) => (std::path::absolute(path)?, None),
        None => {
            let path = sonde.path("workload.jsonl");
            let readings = shape.write(devices, rounds, &path)?;
            (path, Some(readings))
        }
    };
    let mut report = Report::new(arguments.json);

    let client = Client::connect(&sonde.address).await?;
    let ingest = match &arguments.brokers {
        Some(brokers) => ingest::through_kafka(&sonde, &client, &file, brokers).await?,
        None => ingest::from_file(&sonde, &file)?,
    };
    let readings = sonde.count(COLLECTION);
    ensure!(expected.is_none_or(|it| it == readings), "{readings} are stored, not {expected:?}");
    report.add("readings", json!(readings));
    report.add("ingest", ingest.figures());
    report.add("peak MiB after ingest", json!(usage::peak_memory(sonde.pid())? >> 20));
    if seconds > 0.0 {
        latency::queries(&client, seconds, "", &mut report).await;
    }

    let start = Instant::now();
    sonde.ok(&["compact"]);
    report.add("compact seconds", json!(rounded(start.elapsed().as_secs_f64())));
    if seconds > 0.0 {
        latency::queries(&client, seconds, ", compacted", &mut report).await;
    }
    report.add("peak MiB", json!(usage::peak_memory(sonde.pid())? >> 20));
    drop(client);
    sonde.stop("TERM");
    let bytes = usage::disk_bytes(&sonde.data())?;
    report.add("bytes per reading", json!(rounded(bytes as f64 / readings as f64)));

    let start = Instant::now();
    sonde.restart();
    report.add("restart seconds", json!(rounded(start.elapsed().as_secs_f64())));
    if seconds > 0.0 {
        report.add("fsync ms", latency::fsyncs(&sonde.path("fsync"), seconds).await?);
        latency::writes(&Client::connect(&sonde.address).await?, seconds, &mut report).await?;
    }
    report.finish();
    Ok(())
}
