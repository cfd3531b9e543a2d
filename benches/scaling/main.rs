//! Whether a node's routine work grows with its history, its shards or its collections.
//!
//! `make bench BENCH=scaling ARGS=--help` lists the arguments. CPU is read from Linux's `/proc`.

#![allow(clippy::disallowed_methods)]

#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/report.rs"]
mod report;
#[path = "../support/usage.rs"]
mod usage;
#[path = "../../tests/support/web.rs"]
mod web;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use serde_json::json;
use sonde::client::{Answer, Client};
use sonde::fleet::Fleet;
use sonde::v1::{CreateCollectionRequest, DropCollectionRequest};

use process::Sonde;
use report::{Report, rounded};

const COLLECTION: &str = "bench.readings";
const REPORTS_PER_DAY: u32 = 144;
/// How often each request is timed. The median is reported.
const SAMPLES: usize = 101;
/// For the flushes and compactions that follow a start or an import to end.
const WARM_UP: Duration = Duration::from_secs(15);

const MAX_HISTORY_RATIO: f64 = 1.5;
const MAX_CATALOG_RATIO: f64 = 2.0;
const MAX_IDLE_PERCENT: f64 = 3.0;

/// The cost of `status`, `/metrics`, idling and a catalog change as a node grows. It fails if a
/// figure misses its target
#[derive(Parser)]
#[command(name = "cargo bench --bench scaling --")]
struct Arguments {
    /// The shorter history. The longer has ten times as many days
    #[arg(long, value_name = "N", default_value_t = 36)]
    days: u32,
    /// How many devices report, every ten minutes
    #[arg(long, value_name = "N", default_value_t = 50)]
    devices: u32,
    /// For how long idle CPU is measured
    #[arg(long, value_name = "N", default_value_t = 60)]
    idle_seconds: u64,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

struct Node {
    sonde: Sonde,
    client: Client,
}

impl Node {
    async fn start(shards: u32) -> Result<Self> {
        let sonde = Sonde::start(&["--shards", &shards.to_string(), "--http", "127.0.0.1:0"]);
        Ok(Self { client: Client::connect(&sonde.address).await?, sonde })
    }

    async fn with_history(devices: u32, days: u32) -> Result<Self> {
        let node = Self::start(4).await?;
        let rounds = days * REPORTS_PER_DAY;
        let interval_millis = 86_400_000 / REPORTS_PER_DAY;
        let fleet = Fleet { devices, rounds, interval_millis, ..Fleet::default() };
        let path = node.sonde.path("history.jsonl");
        let mut file = BufWriter::new(File::create(&path)?);
        fleet.readings().try_for_each(|reading| writeln!(file, "{reading}"))?;
        file.flush()?;
        node.sonde.ok(&["import", &path.to_string_lossy(), "--collection", COLLECTION]);
        std::fs::remove_file(path)?;
        node.sonde.ok(&["compact"]);
        ensure!(node.sonde.count(COLLECTION) == fleet.total(), "the import lost readings");
        Ok(node)
    }

    async fn with_collections(count: usize) -> Result<Self> {
        let node = Self::start(4).await?;
        for nth in 0..count {
            node.create(&format!("bench.collection{nth}")).await?;
        }
        Ok(node)
    }

    async fn create(&self, collection: &str) -> Result<()> {
        let request =
            CreateCollectionRequest { collection: collection.into(), ..Default::default() };
        self.client.admin().create_collection(request).await.answer()?;
        Ok(())
    }

    async fn time_status(&self) -> Result<Duration> {
        let start = Instant::now();
        self.client.status().await?;
        Ok(start.elapsed())
    }

    async fn time_metrics(&self) -> Result<Duration> {
        let address = self.sonde.http_address();
        let start = Instant::now();
        ensure!(web::get(&address, "/metrics").status == 200, "/metrics failed");
        Ok(start.elapsed())
    }

    /// Drops the new collection again, so that their number stays the same.
    async fn time_create(&self) -> Result<Duration> {
        let start = Instant::now();
        self.create(COLLECTION).await?;
        let elapsed = start.elapsed();
        let request = DropCollectionRequest { collection: COLLECTION.into() };
        self.client.admin().drop_collection(request).await.answer()?;
        Ok(elapsed)
    }
}

/// Each node's median time. The nodes take turns, so that noise falls on both alike.
async fn median_millis(
    nodes: &[Node; 2],
    time: impl AsyncFn(&Node) -> Result<Duration>,
) -> Result<[f64; 2]> {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..SAMPLES {
        for (node, samples) in nodes.iter().zip(&mut samples) {
            samples.push(time(node).await?);
        }
    }
    Ok(samples.map(|mut samples| samples.select_nth_unstable(SAMPLES / 2).1.as_secs_f64() * 1e3))
}

/// Each node's share of a core, in percent, over the same period with no requests.
async fn idle_percent(nodes: &[&Node], duration: Duration) -> Result<Vec<f64>> {
    let cpu_seconds = || -> Result<Vec<f64>> {
        nodes.iter().map(|node| usage::cpu_seconds(node.sonde.pid())).collect()
    };
    let before = cpu_seconds()?;
    tokio::time::sleep(duration).await;
    let used = cpu_seconds()?.into_iter().zip(before).map(|(after, before)| after - before);
    Ok(used.map(|seconds| 100.0 * seconds / duration.as_secs_f64()).collect())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { days, devices, idle_seconds, json, .. } = Arguments::parse();
    let mut report = Report::new(json);
    let mut missed = Vec::new();
    let mut compare = |name: &'static str, [small, large]: [f64; 2], max_ratio: f64| {
        let ratio = rounded(large / small);
        report.add(name, json!({"small": rounded(small), "large": rounded(large), "ratio": ratio}));
        missed.extend((ratio > max_ratio).then_some(name));
    };

    let catalogs = [Node::with_collections(10).await?, Node::with_collections(1000).await?];
    let create = median_millis(&catalogs, Node::time_create).await?;
    compare("createCollectionMillis", create, MAX_CATALOG_RATIO);
    drop(catalogs);

    let histories =
        [Node::with_history(devices, days).await?, Node::with_history(devices, 10 * days).await?];
    let many_shards = Node::start(64).await?;
    tokio::time::sleep(WARM_UP).await;
    let status = median_millis(&histories, Node::time_status).await?;
    compare("statusMillis", status, MAX_HISTORY_RATIO);
    let metrics = median_millis(&histories, Node::time_metrics).await?;
    compare("metricsMillis", metrics, MAX_HISTORY_RATIO);
    let nodes = [&histories[0], &histories[1], &many_shards];
    let idle = idle_percent(&nodes, Duration::from_secs(idle_seconds)).await?;
    compare("idleCpuPercent", [idle[0], idle[1]], MAX_HISTORY_RATIO);

    report.add("idleCpuPercentWith64Shards", rounded(idle[2]).into());
    missed.extend((idle[2] > MAX_IDLE_PERCENT).then_some("idleCpuPercentWith64Shards"));
    report.finish();
    ensure!(missed.is_empty(), "missed: {}", missed.join(", "));
    Ok(())
}
