//! Ways to time requests, and their percentiles in milliseconds.
//!
//! A report's `of` is the number of requests. Under 1,000, p99.9 is just the maximum, so raise
//! `--seconds`.

// Each benchmark uses its own part of this module.
#![allow(dead_code)]

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::channel::mpsc;
use futures::{StreamExt, TryStreamExt, stream};
use hdrhistogram::Histogram;
use serde_json::{Value, json};

use crate::report::rounded;

const FEWEST: usize = 3;

pub struct Latencies(Histogram<u64>);

impl Latencies {
    pub fn of(latencies: impl IntoIterator<Item = Duration>) -> Result<Self> {
        let mut histogram = Histogram::new(3)?;
        for latency in latencies {
            histogram.record(latency.as_micros() as u64)?;
        }
        Ok(Self(histogram))
    }

    pub fn millis(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }

    pub fn figures(&self) -> Value {
        let at = |quantile| rounded(self.millis(quantile));
        json!({"p50": at(0.5), "p99": at(0.99), "p99.9": at(0.999), "max": at(1.0), "of": self.0.len()})
    }
}

/// Runs `step` once to warm up, and then again and again for `seconds`.
pub async fn back_to_back(
    seconds: f64,
    mut step: impl AsyncFnMut() -> Result<()>,
) -> Result<Latencies> {
    step().await?;
    let (mut latencies, begun) = (Vec::new(), Instant::now());
    while latencies.len() < FEWEST || begun.elapsed().as_secs_f64() < seconds {
        let start = Instant::now();
        step().await?;
        latencies.push(start.elapsed());
    }
    Latencies::of(latencies)
}

/// How many requests fill `seconds`.
pub fn arrivals(seconds: f64, interval: Duration) -> usize {
    FEWEST.max((seconds / interval.as_secs_f64()).ceil() as usize)
}

/// Starts each request on schedule whatever became of the others, and times it from when it was
/// due, so that a stall counts against every request that it delays.
pub async fn at_rate(
    interval: Duration,
    requests: impl Iterator<Item = impl Future<Output = Result<()>>>,
) -> Result<Latencies> {
    let (clock, ticks) = mpsc::unbounded();
    // A thread keeps the time, since tokio's timer would add up to a millisecond to each request.
    thread::spawn(move || {
        let mut due = Instant::now();
        while clock.unbounded_send(due).is_ok() {
            due += interval;
            thread::sleep(due.saturating_duration_since(Instant::now()));
        }
    });
    let timed = ticks
        .zip(stream::iter(requests))
        .map(|(due, request)| async move { request.await.map(|()| due.elapsed()) });
    let latencies: Vec<Duration> = timed.buffer_unordered(usize::MAX).try_collect().await?;
    Latencies::of(latencies)
}

/// The disk's own latency for an append of a batch's size: the floor for a durable write.
pub async fn fsyncs(path: &Path, seconds: f64) -> Result<Latencies> {
    let mut file = File::create(path)?;
    let append = async || Ok(file.write_all(&[1; 4096]).and_then(|()| file.sync_data())?);
    back_to_back(seconds, append).await
}

/// The same on a schedule, timed as [`at_rate`] does. One fsync serves all that are due, as in a log.
pub fn fsyncs_at_rate(path: &Path, interval: Duration, seconds: f64) -> Result<Latencies> {
    let (mut file, begun, mut latencies) = (File::create(path)?, Instant::now(), Vec::new());
    let due = |nth: usize| begun + interval * nth as u32;
    while latencies.len() < arrivals(seconds, interval) {
        thread::sleep(due(latencies.len()).saturating_duration_since(Instant::now()));
        let start = Instant::now();
        file.write_all(&[1; 4096]).and_then(|()| file.sync_data())?;
        while due(latencies.len()) <= start {
            latencies.push(due(latencies.len()).elapsed());
        }
    }
    Latencies::of(latencies)
}
