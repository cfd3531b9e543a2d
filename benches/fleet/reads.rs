//! Query latency over gRPC at a fixed arrival rate, alone and during an import.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sonde::client::Client;

use crate::latency::{Latencies, arrivals, at_rate, back_to_back};
use crate::process::{Sonde, success};
use crate::report::{Report, rounded};
use crate::{COLLECTION, queries};

/// The collection that is filled while it is queried.
pub const FILLING: &str = "bench.filling";

/// An interval that keeps the server busy for a third of the time at most. It is a power of two of
/// milliseconds, so that most runs choose the same.
async fn interval(client: &Client, pipeline: &str, seconds: f64) -> Result<Duration> {
    let run = async || queries::run(client, COLLECTION, pipeline).await;
    let median = back_to_back(seconds / 10.0, run).await?.millis(0.5);
    Ok(Duration::from_millis(((3.0 * median).ceil() as u64).next_power_of_two()))
}

fn figures(latencies: &Latencies, interval: Duration) -> Value {
    let mut figures = latencies.figures();
    figures["per second"] = json!(rounded(1.0 / interval.as_secs_f64()));
    figures
}

pub async fn alone(client: &Client, seconds: f64, state: &str, report: &mut Report) -> Result<()> {
    for (name, pipeline) in queries::all() {
        let pipeline = pipeline.to_string();
        let interval = interval(client, &pipeline, seconds).await?;
        let requests =
            (0..arrivals(seconds, interval)).map(|_| queries::run(client, COLLECTION, &pipeline));
        let latencies = at_rate(interval, requests).await?;
        report.add(&format!("{name} ms, {state}"), figures(&latencies, interval));
    }
    Ok(())
}

/// `global` and `building` on a collection that an import is filling at full speed.
pub async fn during_import(
    sonde: &Sonde,
    file: &Path,
    seconds: f64,
    report: &mut Report,
) -> Result<()> {
    let client = Client::connect(&sonde.address).await?;
    let (global, building) = (queries::global().to_string(), queries::building().to_string());
    // The import takes every core, so queries come at a quarter of their rate alone.
    let slow = 4 * interval(&client, &global, seconds).await?;
    let fast = 4 * interval(&client, &building, seconds).await?;
    sonde.ok(&["collection", "create", FILLING]);
    let (mut import, start) = (sonde.command(&["import", "--collection", FILLING]), Instant::now());
    import.arg(file);
    let import = thread::spawn(move || (import.output(), start.elapsed()));
    let going = || (0..).take_while(|&n: &u64| n == 0 || !import.is_finished());
    let (globals, buildings) = tokio::try_join!(
        at_rate(slow, going().map(|_| queries::run(&client, FILLING, &global))),
        at_rate(fast, going().map(|_| queries::run(&client, FILLING, &building))),
    )?;
    let (output, length) = import.join().ok().context("the import's thread panicked")?;
    success(output?);
    report.add("import seconds, with queries", json!(rounded(length.as_secs_f64())));
    report.add("global ms, during import", figures(&globals, slow));
    report.add("building ms, during import", figures(&buildings, fast));
    Ok(())
}
