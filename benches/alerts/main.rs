//! What alerts cost a node that takes a steady load, and how soon their webhook hears.
//!
//! `make bench BENCH=alerts ARGS=--help` lists the arguments.

#![allow(clippy::disallowed_methods)]

#[path = "../support/latency.rs"]
mod latency;
#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/report.rs"]
mod report;
#[path = "../support/usage.rs"]
mod usage;
#[path = "../../tests/support/webhook.rs"]
mod webhook;
#[path = "../support/write.rs"]
mod write;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::DateTime;
use clap::Parser;
use parking_lot::Mutex;
use serde_json::json;
use sonde::client::Client;
use sonde::fleet::{Fleet, Reading, START_MILLIS};

use latency::{Latencies, arrivals, at_rate};
use process::{Sonde, until};
use report::{Report, rounded};
use webhook::Webhook;

const COLLECTION: &str = "plant.readings";
const DEVICES: u32 = 10_000;
const BATCH_READINGS: usize = 1000;
/// That makes 100,000 readings a second.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);
/// One batch in so many has a reading that sets an alert off.
const ALARM_BATCHES: usize = 10;

/// The latency and the CPU of alerts, at 100,000 readings a second
#[derive(Parser)]
#[command(name = "cargo bench --bench alerts --")]
struct Arguments {
    #[arg(long, value_name = "N", default_value_t = 100)]
    alerts: usize,
    #[arg(long, value_name = "N", default_value_t = 20.0)]
    seconds: f64,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { alerts, seconds, json, .. } = Arguments::parse();
    let mut report = Report::new(json);
    let (alone, _) = run(0, seconds).await?;
    let (watched, latencies) = run(alerts, seconds).await?;
    report.add("acknowledgement to webhook, ms", Latencies::of(latencies)?.figures());
    report.add("server CPU seconds", json!({"alone": rounded(alone), "with alerts": rounded(watched), "added": rounded(watched / alone - 1.0)}));
    report.finish();
    Ok(())
}

/// Returns the server's CPU seconds, and the latency of each alarm.
async fn run(alerts: usize, seconds: f64) -> Result<(f64, Vec<Duration>)> {
    let (sonde, webhook) = (Sonde::start(&["--shards", "4"]), Webhook::start());
    sonde.ok(&["collection", "create", COLLECTION]);
    for nth in 0..alerts {
        // Each has a band of its own, so an alarm sets off one.
        let when = json!({"temperature": {"$gte": 200 + nth, "$lt": 201 + nth}}).to_string();
        sonde.ok(&[
            "alert",
            "create",
            &format!("a{nth}"),
            "--from",
            COLLECTION,
            "--when",
            &when,
            "--webhook",
            &webhook.url(),
        ]);
    }
    let shift = DateTime::now().timestamp_millis() - START_MILLIS;
    let fleet =
        Fleet { devices: DEVICES, rounds: u32::MAX, interval_millis: 100, ..Fleet::default() };
    let mut readings = fleet.readings().map(|it| Reading { millis: it.millis + shift, ..it });
    let mut batch = |nth: usize| {
        let mut batch = Vec::from_iter(readings.by_ref().take(BATCH_READINGS));
        let alarm = nth.is_multiple_of(ALARM_BATCHES).then(|| {
            let reading = &mut batch[nth / ALARM_BATCHES % BATCH_READINGS];
            reading.temperature = (200 + nth / ALARM_BATCHES % alerts.max(1)) as f64;
            reading.millis
        });
        (batch.iter().map(|it| format!("{it}\n")).collect::<String>(), alarm)
    };
    let batches = Vec::from_iter((0..arrivals(seconds, BATCH_INTERVAL)).map(&mut batch));
    let (client, acknowledged) =
        (&Client::connect(&sonde.address).await?, &Mutex::new(HashMap::new()));
    let send = |(lines, alarm): (String, Option<i64>)| async move {
        ensure!(
            write::json_lines(client, lines).await? == BATCH_READINGS as u64,
            "a write was cut short"
        );
        acknowledged.lock().extend(alarm.map(|millis| (millis, Instant::now())));
        Ok(())
    };
    let before = usage::cpu_seconds(sonde.pid())?;
    at_rate(BATCH_INTERVAL, batches.into_iter().map(send)).await?;
    let alarms = if alerts == 0 { 0 } else { acknowledged.lock().len() };
    let firing = || {
        Vec::from_iter(
            webhook.received.lock().events.iter().filter(|it| it.1["state"] == "firing").cloned(),
        )
    };
    let events = until("every alarm", || Some(firing()).filter(|events| events.len() >= alarms));
    let cpu = usage::cpu_seconds(sonde.pid())? - before;
    let latency = |(heard, event): (Instant, serde_json::Value)| {
        let since =
            DateTime::parse_rfc3339_str(event["since"].as_str().context("an event has no time")?)?;
        let written = *acknowledged
            .lock()
            .get(&since.timestamp_millis())
            .context("an event is of no alarm")?;
        Ok(heard.saturating_duration_since(written))
    };
    Ok((cpu, events.into_iter().map(latency).collect::<Result<_>>()?))
}
