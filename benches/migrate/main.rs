//! Times `sonde migrate` beside `mongodump | mongorestore` between two mongods.
//!
//! `make bench BENCH=migrate ARGS=--help` lists the arguments.

#![allow(clippy::disallowed_methods)]

#[path = "../../tests/support/deployment.rs"]
mod deployment;
#[path = "../../tests/support/kafka.rs"]
mod kafka;
#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/report.rs"]
mod report;

use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bson::oid::ObjectId;
use bson::{DateTime, Document, doc};
use clap::{Parser, value_parser};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use sonde::fleet::device_id;

use deployment::Deployment;
use process::Sonde;
use report::{Report, rounded};

const NAME: &str = "plant.readings";
const DEVICES: u32 = 10_000;

/// How fast a collection is copied from MongoDB
#[derive(Parser)]
#[command(name = "cargo bench --bench migrate --")]
struct Arguments {
    /// How many readings each of 10,000 devices has
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u32).range(1..=100_000))]
    rounds: u32,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Arguments { rounds, json, .. } = Arguments::parse();
    let (source, mut random) = (Deployment::start(&[]), StdRng::seed_from_u64(1));
    for round in 0..rounds {
        source.insert("readings", (0..DEVICES).map(|device| reading(round, device, &mut random)));
    }
    source.admin(doc! { "fsync": 1 });
    let (mut report, documents) = (Report::new(json), rounds * DEVICES);
    let figures = |seconds: f64| {
        let rate = (f64::from(documents) / seconds).round();
        json!({"seconds": rounded(seconds), "documentsPerSecond": rate})
    };
    let ours = migrate(&source, documents)?;
    report.add("migrate", figures(ours));
    let theirs = dump_and_restore(&source, documents)?;
    report.add("dumpAndRestore", figures(theirs));
    report.add("speedUp", json!(rounded(theirs / ours)));
    report.finish();
    Ok(())
}

fn reading(round: u32, device: u32, random: &mut StdRng) -> Document {
    let (second, [_, counter @ ..]) = (1_700_000_000 + 5 * round, device.to_be_bytes());
    doc! {
        "_id": ObjectId::from_parts(second, [7; 5], counter),
        "deviceId": device_id(device),
        "timestamp": DateTime::from_millis(i64::from(second) * 1000),
        "temperature": f64::from(random.random_range(150..300)) / 10.0,
        "humidity": random.random_range(30..70),
        "status": "ok",
    }
}

fn migrate(source: &Deployment, documents: u32) -> Result<f64> {
    let (sonde, start) = (Sonde::start(&[]), Instant::now());
    sonde.ok(&["migrate", &source.uri(), "--from", NAME, "--collection", NAME]);
    let seconds = start.elapsed().as_secs_f64();
    ensure!(sonde.count(NAME) == u64::from(documents), "sonde migrate lost documents");
    Ok(seconds)
}

fn dump_and_restore(source: &Deployment, documents: u32) -> Result<f64> {
    let tool = |name: &str, server: &Deployment| {
        let mut command = Command::new(kafka::tools().join("bin").join(name));
        command.args(["--quiet", "--archive", "--uri", &server.uri()]);
        command
    };
    let (target, start) = (Deployment::start(&[]), Instant::now());
    let dump = tool("mongodump", source).args(["--db", "plant"]).stdout(Stdio::piped()).spawn();
    let mut dump = dump.context("cannot run mongodump; `make bench` installs it")?;
    let archive = dump.stdout.take().context("mongodump has no output")?;
    // As many writers as `sonde migrate` has by default.
    let workers = "--numInsertionWorkersPerCollection=4";
    let restored = tool("mongorestore", &target).arg(workers).stdin(archive).status();
    ensure!(dump.wait()?.success() && restored?.success(), "mongodump or mongorestore failed");
    let seconds = start.elapsed().as_secs_f64();
    let count = target.run(doc! { "count": "readings" }).get_i32("n")?;
    ensure!(i64::from(count) == i64::from(documents), "mongorestore lost documents");
    Ok(seconds)
}
