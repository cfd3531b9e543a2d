//! What the scrub costs imports and queries, and what a backup adds after 1% new readings.
//!
//! `make bench BENCH=upkeep ARGS=--help` lists the arguments.

#![allow(clippy::disallowed_methods)]

#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/report.rs"]
mod report;
#[path = "../support/usage.rs"]
mod usage;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::json;
use sonde::fleet::Fleet;

use process::{Sonde, signal};
use report::{Report, rounded};

const COLLECTION: &str = "plant.readings";
const SCAN: &str =
    r#"[{"$group": {"_id": null, "x": {"$max": {"$multiply": ["$temperature", "$humidity"]}}}}]"#;
const QUERIES_PER_TURN: usize = 5;
const IDLE: Duration = Duration::from_secs(20);

/// The costs of scrubbing and of backups
#[derive(Parser)]
#[command(name = "cargo bench --bench upkeep --")]
struct Arguments {
    /// JSON Lines of a fleet, in order of time [default: an hour of 10,000 sensors]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// How often each of the two nodes is timed
    #[arg(long, value_name = "N", default_value_t = 9)]
    turns: usize,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Arguments { input, turns, json, .. } = Arguments::parse();
    let mut report = Report::new(json);
    let folder = tempfile::tempdir()?;
    let input = input.map_or_else(|| generate(folder.path().join("fleet.jsonl")), Ok)?;
    let backup_share = measure_backups(&input, &mut report)?;
    let scrub_cost = measure_scrub(&input, turns, &mut report)?;
    report.finish();
    ensure!(
        backup_share < 0.1,
        "a backup adds {backup_share:.3} of the first, and the limit is 0.1"
    );
    ensure!(
        scrub_cost < 1.05,
        "the scrub makes work {scrub_cost:.3} times as long, and the limit is 1.05"
    );
    Ok(())
}

fn generate(path: PathBuf) -> Result<PathBuf> {
    let mut file = BufWriter::new(File::create(&path)?);
    let fleet = Fleet { devices: 10_000, rounds: 720, ..Fleet::default() };
    fleet.readings().try_for_each(|reading| writeln!(file, "{reading}"))?;
    Ok(file.flush().map(|()| path)?)
}

/// In seconds.
fn time(sonde: &Sonde, words: &[&str]) -> f64 {
    let start = Instant::now();
    sonde.ok(words);
    start.elapsed().as_secs_f64()
}

fn import(sonde: &Sonde, file: &Path, collection: &str) -> f64 {
    time(sonde, &["import", &file.to_string_lossy(), "--collection", collection])
}

/// Returns what the second backup adds, as a share of the first. A compaction comes between them.
fn measure_backups(input: &Path, report: &mut Report) -> Result<f64> {
    let (sonde, text) = (Sonde::start(&[]), std::fs::read_to_string(input)?);
    let cut = text[..text.len() / 101 * 100].rfind('\n').context("the input is too short")?;
    let mut sizes = Vec::new();
    for (name, part) in [("first backup", &text[..cut]), ("backup after 1% more", &text[cut..])] {
        std::fs::write(sonde.path("part.jsonl"), part)?;
        import(&sonde, &sonde.path("part.jsonl"), COLLECTION);
        sonde.ok(&["compact"]);
        let seconds = time(&sonde, &["backup", "store"]);
        let added = usage::disk_bytes(&sonde.path("store"))? - sizes.iter().sum::<u64>();
        let of_data = rounded(added as f64 / usage::disk_bytes(&sonde.data())? as f64);
        report.add(
            name,
            json!({"seconds": rounded(seconds), "addedBytes": added, "ofDataFolder": of_data}),
        );
        sizes.push(added);
    }
    let seconds = time(&sonde, &["restore", "store", "--data", "restored"]);
    report
        .add("restore", json!({"seconds": rounded(seconds), "readings": sonde.count(COLLECTION)}));
    Ok(sizes[1] as f64 / sizes[0] as f64)
}

/// Returns how many times as long the worse of importing and querying takes with the scrub. Two nodes take
/// turns, and the other is frozen meanwhile.
fn measure_scrub(input: &Path, turns: usize, report: &mut Report) -> Result<f64> {
    let nodes = [Sonde::start(&["--scrub-percent", "0"]), Sonde::start(&[])];
    for sonde in &nodes {
        import(sonde, input, COLLECTION);
        sonde.ok(&["compact"]);
    }
    let cpu =
        || -> Result<Vec<f64>> { nodes.iter().map(|it| usage::cpu_seconds(it.pid())).collect() };
    let before = cpu()?;
    std::thread::sleep(IDLE);
    let idle = cpu()?
        .into_iter()
        .zip(before)
        .map(|(now, then)| rounded(100.0 * (now - then) / IDLE.as_secs_f64()));
    report.add("idle % of a core, without and with the scrub", json!(Vec::from_iter(idle)));

    let (mut imports, mut queries) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
    for turn in 0..2 * turns {
        let at = (turn + turn / 2) % 2;
        signal(nodes[1 - at].pid(), "STOP");
        signal(nodes[at].pid(), "CONT");
        queries[at]
            .extend((0..QUERIES_PER_TURN).map(|_| time(&nodes[at], &["query", COLLECTION, SCAN])));
        imports[at].push(import(&nodes[at], input, &format!("plant.turn{turn}")));
        nodes[at].ok(&["compact"]);
    }
    let mut worst = 0.0;
    for (name, times) in [("import", imports), ("query", queries)] {
        let [without, with] = times.map(|mut all| {
            all.sort_by(f64::total_cmp);
            all[all.len() / 2]
        });
        report.add(name, json!({"ms": rounded(1e3 * without), "msWithScrub": rounded(1e3 * with), "ratio": rounded(with / without)}));
        worst = f64::max(worst, with / without);
    }
    Ok(worst)
}
