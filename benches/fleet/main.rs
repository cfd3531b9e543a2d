//! Measures a real `sonde serve` process: ingest, latency, memory, size and recovery.
//!
//! `make bench ARGS=--help` lists the arguments. CPU and memory are read from Linux's `/proc`.

#![allow(clippy::disallowed_methods)]

#[path = "../support/ingest.rs"]
mod ingest;
#[path = "../../tests/support/kafka.rs"]
mod kafka;
#[path = "../support/latency.rs"]
mod latency;
#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/queries.rs"]
mod queries;
mod reads;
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

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use serde_json::json;
use sonde::client::Client;

use ingest::{Topic, check_count};
use process::Sonde;
use report::{Report, rounded};
use workload::{Shape, Workload};

const COLLECTION: &str = "bench.readings";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Ingest from a file, and then size, latency and recovery
    File,
    /// Ingest over gRPC
    Grpc,
    /// Ingest from Apache Kafka
    Kafka,
}

/// Ingest rate, write and query latency, peak memory, size on disk and recovery time
#[derive(Parser)]
#[command(name = "cargo bench --bench fleet --")]
struct Arguments {
    /// The parts to run [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,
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
    /// Only generate the workload, and print its file's path
    #[arg(long, conflicts_with = "input")]
    generate: bool,
    /// The server's --shards; the parts are run for each
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1,4,16")]
    shards: Vec<u32>,
    /// The server's --memory
    #[arg(long, value_name = "SIZE", default_value = "1GiB")]
    memory: String,
    /// How long to measure each latency; 0 measures none
    #[arg(long, value_name = "N", default_value_t = 3.0)]
    seconds: f64,
    /// Print one JSON object for each number of shards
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
    let workload = match &arguments.input {
        Some(path) => Workload { path: std::path::absolute(path)?, readings: None },
        None => arguments.shape.workload(arguments.devices, arguments.rounds)?,
    };
    if arguments.generate {
        println!("{}", workload.path.display());
        return Ok(());
    }
    let wants = |part| arguments.parts.is_empty() || arguments.parts.contains(&part);
    let topic = wants(Part::Kafka).then(|| Topic::fill(&workload.path)).transpose()?;
    for shards in &arguments.shards {
        let mut report = Report::new(arguments.json);
        report.add("shards", json!(shards));
        let start =
            || Sonde::start(&["--shards", &shards.to_string(), "--memory", &arguments.memory]);
        if wants(Part::File) {
            from_file(start(), &workload, arguments.seconds, &mut report).await?;
        }
        if wants(Part::Grpc) {
            let sonde = start();
            let ingest = ingest::over_grpc(&sonde, &workload.path).await?;
            check_count(&sonde, COLLECTION, &workload)?;
            report.add("ingest over gRPC", ingest.figures());
        }
        if let Some(topic) = &topic {
            let sonde = start();
            let ingest = topic.consume(&sonde).await?;
            check_count(&sonde, COLLECTION, &workload)?;
            report.add("ingest from Kafka", ingest.figures());
        }
        report.finish();
    }
    Ok(())
}

async fn from_file(
    mut sonde: Sonde,
    workload: &Workload,
    seconds: f64,
    report: &mut Report,
) -> Result<()> {
    let ingest = ingest::from_file(&sonde, &workload.path)?;
    let readings = check_count(&sonde, COLLECTION, workload)?;
    report.add("readings", json!(readings));
    report.add("ingest from the file", ingest.figures());
    report.add("peak MiB after ingest", json!(usage::peak_memory(sonde.pid())? >> 20));
    let client = Client::connect(&sonde.address).await?;
    if seconds > 0.0 {
        reads::alone(&client, seconds, "fresh", report).await?;
    }

    let start = Instant::now();
    sonde.ok(&["compact"]);
    report.add("compact seconds", json!(rounded(start.elapsed().as_secs_f64())));
    if seconds > 0.0 {
        reads::alone(&client, seconds, "compacted", report).await?;
    }
    report.add("peak MiB", json!(usage::peak_memory(sonde.pid())? >> 20));
    drop(client);
    sonde.stop("TERM");
    let bytes = usage::disk_bytes(&sonde.data())?;
    report.add("bytes per reading", json!(rounded(bytes as f64 / readings as f64)));

    let start = Instant::now();
    sonde.restart();
    report.add("clean restart seconds", json!(rounded(start.elapsed().as_secs_f64())));
    if seconds > 0.0 {
        report.add("fsync ms", latency::fsyncs(&sonde.path("fsync"), seconds).await?.figures());
        let steady =
            steady::run(&Client::connect(&sonde.address).await?, steady::batches(seconds), seconds)
                .await?;
        report.add("write ms, steady", steady.writes.figures());
        report.add("building ms, steady", steady.building.figures());

        reads::during_import(&sonde, &workload.path, seconds, report).await?;
        // Just after an import, the log has the most to replay.
        let imported = Workload { path: workload.path.clone(), readings: Some(readings) };
        let recovery = ingest::recovery_seconds(&mut sonde, reads::FILLING, &imported)?;
        report.add("recovery seconds after kill -9", json!(rounded(recovery)));
    }
    Ok(())
}
