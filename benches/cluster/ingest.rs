//! Imports at full speed for a given time.

use std::io::Write;
use std::process::Stdio;
use std::sync::atomic::{AtomicI64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sonde::fleet::{Fleet, START_MILLIS};

use crate::cluster::{Cluster, groups};
use crate::process::{Sonde, success};
use crate::report::rounded;
use crate::usage::{children_cpu_seconds, cpu_seconds};
use crate::{COLLECTION, NODES};

/// The readings of this span are printed once, and then sent again and again with new times, since
/// printing them all would take the servers' CPU. Only the leading digits of a time change.
const SPAN_MILLIS: i64 = 100_000;
const LEADING_DIGITS: usize = 8;
const TIME_FIELD: &str = r#""timestamp":"#;

#[derive(Clone)]
struct Span {
    text: Vec<u8>,
    /// Where each time begins.
    times: Vec<usize>,
}

impl Span {
    fn new() -> Self {
        let usual = Fleet::default();
        let fleet = Fleet { rounds: SPAN_MILLIS as u32 / usual.interval_millis, ..usual };
        let text: String = fleet.readings().map(|reading| format!("{reading}\n")).collect();
        let times = text.match_indices(TIME_FIELD).map(|(at, _)| at + TIME_FIELD.len()).collect();
        Self { text: text.into_bytes(), times }
    }

    fn move_to(&mut self, number: i64) {
        let digits = (START_MILLIS / SPAN_MILLIS + number).to_string();
        for &at in &self.times {
            self.text[at..at + LEADING_DIGITS].copy_from_slice(digits.as_bytes());
        }
    }
}

/// Runs an importer for each node of the full cluster, however many `nodes` there are.
pub fn run(mut cluster: Cluster, nodes: usize, duration: Duration) -> Result<Value> {
    let (span, spans) = (Span::new(), AtomicI64::new(0));
    let terms = |status: Value| groups(&status).filter_map(|it| it["term"].as_u64()).sum::<u64>();
    let servers_cpu = |cluster: &Cluster| -> Result<f64> {
        (0..nodes).map(|node| cpu_seconds(cluster[node].pid())).sum()
    };
    cluster[0].ok(&["collection", "create", COLLECTION]);
    let terms_before = terms(cluster.spread());
    let (servers, clients, start) =
        (servers_cpu(&cluster)?, children_cpu_seconds()?, Instant::now());
    thread::scope(|scope| {
        let importer = |number: usize| {
            let (sonde, span, spans) = (&cluster[number % nodes], span.clone(), &spans);
            scope.spawn(move || import(sonde, span, spans, start + duration))
        };
        let importers: Vec<_> = (0..NODES).map(importer).collect();
        importers.into_iter().try_for_each(|it| it.join().ok().context("an import failed")?)
    })?;
    let (seconds, clients) = (start.elapsed().as_secs_f64(), children_cpu_seconds()? - clients);
    // What secondaries have yet to apply is part of the cost.
    let elections = terms(cluster.converge()) - terms_before;
    let servers = servers_cpu(&cluster)? - servers;

    let (sent, stored) =
        (spans.into_inner() as u64 * span.times.len() as u64, cluster[0].count(COLLECTION));
    ensure!(sent == stored, "{stored} readings are stored, not {sent}");
    Ok(json!({
        "elections": elections,
        "readings": sent,
        "per second": (sent as f64 / seconds) as u64,
        "server CPU µs each": rounded(1e6 * servers / sent as f64),
        "importer CPU µs each": rounded(1e6 * clients / sent as f64),
        "seconds": rounded(seconds),
    }))
}

fn import(sonde: &Sonde, mut span: Span, spans: &AtomicI64, end: Instant) -> Result<()> {
    let mut import = sonde.command(&["import", "-", "--collection", COLLECTION]);
    let import = import.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut import = import.spawn()?;
    let mut stdin = import.stdin.take().context("no pipe")?;
    loop {
        span.move_to(spans.fetch_add(1, Ordering::Relaxed));
        // An import that stops reading says why below.
        if stdin.write_all(&span.text).is_err() || Instant::now() >= end {
            break;
        }
    }
    drop(stdin);
    success(import.wait_with_output()?);
    Ok(())
}
