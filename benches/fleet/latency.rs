//! Latency over gRPC, as percentiles in milliseconds.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use hdrhistogram::Histogram;
use serde_json::{Value, json};
use sonde::client::{Answer, Client};
use sonde::fleet::{Fleet, device_id};
use sonde::v1::WriteRequest;
use sonde::v1::write_request::Documents;

use crate::{COLLECTION, Report, rounded};

const BATCH_READINGS: usize = 100;
/// With batches of 100, a steady 50,000 readings a second.
const BATCH_INTERVAL: Duration = Duration::from_millis(2);
const DASHBOARD_PAUSE: Duration = Duration::from_millis(10);

struct Latencies(Histogram<u64>);

impl Latencies {
    fn new() -> Result<Self> {
        Ok(Self(Histogram::new(3)?))
    }

    fn record(&mut self, latency: Duration) -> Result<()> {
        Ok(self.0.record(latency.as_micros() as u64)?)
    }

    fn figures(&self) -> Value {
        let at = |quantile| rounded(self.0.value_at_quantile(quantile) as f64 / 1e3);
        json!({"p50": at(0.5), "p90": at(0.9), "p99": at(0.99), "max": at(1.0), "runs": self.0.len()})
    }
}

/// Runs `step` once to warm up, then for `seconds`, and at least three times.
async fn repeat(
    seconds: f64,
    pause: Duration,
    mut step: impl AsyncFnMut() -> Result<()>,
) -> Result<Value> {
    step().await?;
    let (mut latencies, begun) = (Latencies::new()?, Instant::now());
    while latencies.0.len() < 3 || begun.elapsed().as_secs_f64() < seconds {
        let start = Instant::now();
        step().await?;
        latencies.record(start.elapsed())?;
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
    }
    Ok(latencies.figures())
}

fn hour() -> Value {
    json!({"$gte": {"$date": "2024-06-15T12:00:00Z"}, "$lt": {"$date": "2024-06-15T13:00:00Z"}})
}

fn top_100(filter: Value) -> Value {
    json!([
        {"$match": filter},
        {"$group": {
            "_id": "$deviceId",
            "avg": {"$avg": "$temperature"},
            "max": {"$max": "$temperature"},
            "n": {"$sum": 1},
        }},
        {"$sort": {"avg": -1, "_id": 1}},
        {"$limit": 100},
    ])
}

fn building() -> Value {
    let sensors: Vec<_> = (400..450).map(device_id).collect();
    top_100(json!({"deviceId": {"$in": sensors}, "timestamp": hour()}))
}

fn pipelines() -> [(&'static str, Value); 5] {
    let anomalies = json!([
        {"$match": {"timestamp": hour(), "temperature": {"$gt": 60}}},
        {"$sort": {"temperature": -1}},
        {"$limit": 100},
    ]);
    let last = json!([
        {"$sort": {"deviceId": 1, "timestamp": -1}},
        {"$group": {"_id": "$deviceId", "t": {"$first": "$temperature"}}},
    ]);
    let scan = json!([
        {"$match": {"timestamp": hour(), "humidity": {"$gt": 50}}},
        {"$group": {"_id": "$status", "p": {"$avg": {"$multiply": ["$temperature", "$kwh"]}}}},
    ]);
    let global = top_100(json!({"timestamp": hour()}));
    [
        ("global", global),
        ("building", building()),
        ("anomalies", anomalies),
        ("last", last),
        ("scan", scan),
    ]
}

async fn query(client: &Client, pipeline: Value, seconds: f64, pause: Duration) -> Result<Value> {
    let pipeline = pipeline.to_string();
    let run = async || client.aggregate(COLLECTION, &pipeline).await?.all().await.map(drop);
    repeat(seconds, pause, run).await
}

/// A pipeline that the server refuses is reported with its error, and the others still run.
pub async fn queries(client: &Client, seconds: f64, state: &str, report: &mut Report) {
    for (name, pipeline) in pipelines() {
        let figures = query(client, pipeline, seconds, Duration::ZERO).await;
        let figures = figures.unwrap_or_else(|error| json!({"error": error.to_string()}));
        report.add(&format!("{name} ms{state}"), figures);
    }
}

/// The disk's own latency for an append of a batch's size: the floor for a durable write.
pub async fn fsyncs(path: &Path, seconds: f64) -> Result<Value> {
    let mut file = File::create(path)?;
    let append = async || Ok(file.write_all(&[1; 4096]).and_then(|()| file.sync_data())?);
    repeat(seconds, Duration::ZERO, append).await
}

/// Batches of 100 readings: one after another, then at a steady rate with a dashboard querying.
pub async fn writes(client: &Client, seconds: f64, report: &mut Report) -> Result<()> {
    let mut readings = Fleet { rounds: u32::MAX, ..Fleet::default() }.readings();
    let batches = (seconds / BATCH_INTERVAL.as_secs_f64()).ceil() as usize;
    let mut next_requests = || -> Vec<WriteRequest> {
        let request = |_| {
            let lines =
                readings.by_ref().take(BATCH_READINGS).map(|reading| format!("{reading}\n"));
            let documents = Some(Documents::DocumentsJson(lines.collect()));
            WriteRequest { collection: "bench.writes".into(), documents, ..Default::default() }
        };
        (0..batches).map(request).collect()
    };
    let write = async |request| {
        let written = client.ingest().write(request).await.answer()?;
        ensure!(written.stored as usize == BATCH_READINGS, "a write gave {written:?}");
        Ok(())
    };

    let mut alone = Latencies::new()?;
    for (n, request) in next_requests().into_iter().enumerate() {
        let start = Instant::now();
        write(request).await?;
        // The first one creates the collection.
        if n > 0 {
            alone.record(start.elapsed())?;
        }
    }
    report.add("write ms", alone.figures());

    // Each write starts on schedule whatever became of the others, and is timed from when it was
    // due, so that a stall counts against every write that it delays.
    let (requests, begun) = (next_requests(), tokio::time::Instant::now());
    let steady = (0..).zip(requests).map(async |(n, request)| {
        let due = begun + BATCH_INTERVAL * n;
        tokio::time::sleep_until(due).await;
        write(request).await.map(|()| due.elapsed())
    });
    let dashboard = query(client, building(), seconds, DASHBOARD_PAUSE);
    let (steady, dashboard) = tokio::try_join!(try_join_all(steady), dashboard)?;
    let mut latencies = Latencies::new()?;
    steady.into_iter().try_for_each(|latency| latencies.record(latency))?;
    report.add("write ms, steady", latencies.figures());
    report.add("building ms, steady", dashboard);
    Ok(())
}
