//! A steady 50,000 readings a second in batches of 100, while dashboards query the same collection.

use std::time::Duration;

use anyhow::{Result, ensure};
use sonde::client::Client;
use sonde::fleet::{Fleet, Reading};

use crate::latency::{Latencies, arrivals, at_rate};
use crate::{COLLECTION, queries, write};

const BATCH_READINGS: usize = 100;
pub const BATCH_INTERVAL: Duration = Duration::from_millis(2);
/// No multiple of the batches' interval, so that queries meet writes at every phase.
const DASHBOARD_INTERVAL: Duration = Duration::from_micros(10_100);
/// Past the end of the workloads, so that every reading is new.
const LATER_MILLIS: i64 = 86_400_000;

pub struct Steady {
    pub writes: Latencies,
    pub building: Latencies,
}

pub fn batches(seconds: f64) -> Vec<String> {
    let readings = Fleet { rounds: u32::MAX, ..Fleet::default() }.readings();
    let mut lines =
        readings.map(|it| format!("{}\n", Reading { millis: it.millis + LATER_MILLIS, ..it }));
    (0..arrivals(seconds, BATCH_INTERVAL))
        .map(|_| lines.by_ref().take(BATCH_READINGS).collect())
        .collect()
}

pub async fn run(client: &Client, batches: Vec<String>, seconds: f64) -> Result<Steady> {
    let writes = at_rate(BATCH_INTERVAL, batches.into_iter().map(|batch| send(client, batch)));
    let (writes, building) = tokio::try_join!(writes, dashboards(client, seconds))?;
    Ok(Steady { writes, building })
}

/// `building`, about 100 times a second.
pub async fn dashboards(client: &Client, seconds: f64) -> Result<Latencies> {
    let pipeline = queries::building().to_string();
    let requests = (0..arrivals(seconds, DASHBOARD_INTERVAL))
        .map(|_| queries::run(client, COLLECTION, &pipeline));
    at_rate(DASHBOARD_INTERVAL, requests).await
}

async fn send(client: &Client, batch: String) -> Result<()> {
    let stored = write::json_lines(client, batch).await?;
    ensure!(stored == BATCH_READINGS as u64, "a write stored {stored} readings");
    Ok(())
}
