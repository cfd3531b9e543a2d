//! A node's peak memory under each kind of overload, and under all at once.
//!
//! `make bench BENCH=overload ARGS=--help` lists the arguments.

#![allow(clippy::disallowed_methods)]

#[path = "../../tests/support/kafka.rs"]
mod kafka;
#[path = "../../tests/support/loads.rs"]
mod loads;
#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/report.rs"]
mod report;
#[path = "../support/usage.rs"]
mod usage;
#[path = "../../tests/support/web.rs"]
mod web;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use sonde::fleet::Fleet;

use kafka::Kafka;
use loads::{Answers, Node, fill_backlog, oversized};
use report::{Report, rounded};

const SHARDS: u32 = 4;
const BACKLOG_MESSAGES: u64 = 2_000_000;
const MAX_PEAK: f64 = 1.25;
const MIN_RATE_UNDER_OVERLOAD: f64 = 0.7;

/// Peak memory under overload. It fails if a peak or the rate of queries misses its target
#[derive(Parser)]
#[command(name = "cargo bench --bench overload --")]
struct Arguments {
    /// The values of --memory to run at, in MiB
    #[arg(long, value_name = "MIB", value_delimiter = ',', default_value = "256,1024")]
    memory: Vec<u64>,
    /// For how long clients send heavy queries
    #[arg(long, value_name = "N", default_value_t = 20)]
    seconds: u64,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

struct Bench {
    report: Report,
    kafka: Kafka,
    fleet: Fleet,
    duration: Duration,
    missed: Vec<String>,
}

fn main() -> Result<()> {
    let Arguments { memory, seconds, json, .. } = Arguments::parse();
    let mut bench = Bench {
        report: Report::new(json),
        kafka: Kafka::start(),
        fleet: Fleet { devices: 1000, rounds: 240, ..Fleet::default() },
        duration: Duration::from_secs(seconds),
        missed: Vec::new(),
    };
    fill_backlog(&bench.kafka, BACKLOG_MESSAGES);
    memory.into_iter().for_each(|memory| bench.run_all(memory));
    bench.report.finish();
    ensure!(bench.missed.is_empty(), "missed: {}", bench.missed.join(", "));
    Ok(())
}

impl Bench {
    fn run_all(&mut self, memory: u64) {
        self.run(
            "inflating",
            memory,
            SHARDS,
            |_, node| json!({"statuses": node.inflating_writes(32)}),
        );
        self.run(
            "arrays",
            memory,
            SHARDS,
            |_, node| json!({"statuses": node.long_arrays(7_000_000)}),
        );
        self.run("limits", memory, SHARDS, |_, node| json!({"statuses": past_limits(node)}));
        self.run("idleShards", memory, 64, |_, _| {
            thread::sleep(Duration::from_secs(5));
            json!({})
        });
        self.run("backlog", memory, SHARDS, |bench, node| {
            let start = Instant::now();
            node.read_backlog(&bench.kafka, BACKLOG_MESSAGES);
            json!({"seconds": rounded(start.elapsed().as_secs_f64())})
        });
        self.run("queries", memory, SHARDS, Self::queries);
        self.run("mix", memory, SHARDS, Self::mix);
    }

    /// Runs a load on a new node, and reports its peak with the figures that the load gives.
    fn run(&mut self, load: &str, memory: u64, shards: u32, run: fn(&Self, &Node) -> Value) {
        let (node, name) = (Node::start(memory, shards), format!("{load}{memory}"));
        let mut figures = run(self, &node);
        let peak = node.peak() as f64 / memory as f64;
        (figures["peakMiB"], figures["peakRatio"]) = (node.peak().into(), rounded(peak).into());
        let rate = figures["rateRatio"].as_f64();
        if peak > MAX_PEAK || rate.is_some_and(|rate| rate < MIN_RATE_UNDER_OVERLOAD) {
            self.missed.push(name.clone());
        }
        self.report.add(&name, figures);
    }

    fn queries(&self, node: &Node) -> Value {
        node.import_fleet(self.fleet);
        let few = node.heavy_queries(self.fleet, 4, self.duration);
        let (many, mut figures) = self.crowd(node);
        let rate = |answers: &Answers| answers.in_time as f64 / self.duration.as_secs_f64();
        figures["perSecondAt4"] = rounded(rate(&few)).into();
        figures["perSecondAt256"] = rounded(rate(&many)).into();
        figures["rateRatio"] = rounded(rate(&many) / rate(&few)).into();
        figures
    }

    /// Has 256 clients ask heavy queries, and times a small query and a write beside them.
    fn crowd(&self, node: &Node) -> (Answers, Value) {
        thread::scope(|scope| {
            let crowd = scope.spawn(|| node.heavy_queries(self.fleet, 256, self.duration));
            let mut millis = Vec::new();
            while !crowd.is_finished() {
                thread::sleep(Duration::from_millis(500));
                let start = Instant::now();
                assert_eq!(node.small_requests().map(|response| response.status), [200, 200]);
                millis.push(start.elapsed().as_millis());
            }
            millis.sort_unstable();
            let answers = crowd.join().expect("every query to end");
            let figures = json!({
                "finished": answers.finished,
                "refused": answers.refused,
                "smallMedianMillis": millis[millis.len() / 2],
                "smallWorstMillis": millis.last(),
            });
            (answers, figures)
        })
    }

    fn mix(&self, node: &Node) -> Value {
        node.import_fleet(self.fleet);
        thread::scope(|scope| {
            scope.spawn(|| node.read_backlog(&self.kafka, BACKLOG_MESSAGES));
            let inflating = scope.spawn(|| node.inflating_writes(32));
            let arrays = scope.spawn(|| node.long_arrays(7_000_000));
            let limits = scope.spawn(|| past_limits(node));
            let mut figures = self.crowd(node).1;
            for (name, load) in [("inflating", inflating), ("arrays", arrays), ("limits", limits)] {
                figures[name] = json!(load.join().expect("every write to end"));
            }
            figures
        })
    }
}

fn past_limits(node: &Node) -> loads::Statuses {
    node.sonde.ok(&["collection", "create", "load.limits"]);
    let mut statuses = loads::Statuses::new();
    for (_, query, body) in oversized() {
        let response = node.write(&format!("load.limits{query}"), body.as_bytes());
        *statuses.entry(response.status).or_default() += 1;
    }
    statuses
}
