//! The time and the CPU that a workload takes to become durable, by each way in.

// Each benchmark uses its own part of this module.
#![allow(dead_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{iter, process};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use sonde::client::Client;

use crate::kafka::Kafka;
use crate::process::Sonde;
use crate::report::rounded;
use crate::usage::{children_cpu_seconds, cpu_seconds};
use crate::workload::Workload;
use crate::{COLLECTION, write};

const REQUEST_BYTES: u64 = 1 << 20;
const REQUESTS_IN_FLIGHT: usize = 4;
const TOPIC: &str = "readings";
const PARTITIONS: i32 = 8;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub struct Ingest {
    pub sent: u64,
    pub seconds: f64,
    pub server_cpu: f64,
    pub client_cpu: f64,
}

impl Ingest {
    pub fn per_second(&self) -> f64 {
        self.sent as f64 / self.seconds
    }

    /// The client's CPU counts too, since an importer is the one that parses.
    pub fn per_cpu_second(&self) -> f64 {
        self.sent as f64 / (self.server_cpu + self.client_cpu)
    }

    pub fn figures(&self) -> Value {
        json!({
            "per second": self.per_second() as u64,
            "per CPU second": self.per_cpu_second() as u64,
            "seconds": rounded(self.seconds),
            "server CPU": rounded(self.server_cpu),
            "client CPU": rounded(self.client_cpu),
        })
    }
}

/// Counts a collection's readings, and fails if they are not the workload's.
pub fn check_count(sonde: &Sonde, collection: &str, workload: &Workload) -> Result<u64> {
    let stored = sonde.count(collection);
    let expected = workload.readings.unwrap_or(stored);
    ensure!(stored == expected, "{stored} readings are stored, not {expected}");
    Ok(stored)
}

/// The time from starting a server that was killed until it has counted every reading.
pub fn recovery_seconds(sonde: &mut Sonde, collection: &str, workload: &Workload) -> Result<f64> {
    sonde.kill();
    let start = Instant::now();
    sonde.restart();
    check_count(sonde, collection, workload)?;
    Ok(start.elapsed().as_secs_f64())
}

/// Brings a file into the page cache, so that the first reader is no slower than the next.
fn warm(file: &Path) -> Result<()> {
    let file = File::open(file).with_context(|| format!("cannot read {}", file.display()))?;
    io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut io::sink())?;
    Ok(())
}

pub fn from_file(sonde: &Sonde, file: &Path) -> Result<Ingest> {
    warm(file)?;
    let file = file.to_str().context("the file's name is not UTF-8")?;
    let (server, client, start) =
        (cpu_seconds(sonde.pid())?, children_cpu_seconds()?, Instant::now());
    let report = sonde.json(&["import", file, "--collection", COLLECTION]);
    Ok(Ingest {
        seconds: start.elapsed().as_secs_f64(),
        server_cpu: cpu_seconds(sonde.pid())? - server,
        client_cpu: children_cpu_seconds()? - client,
        sent: report[0]["stored"].as_u64().context("the import gave no count")?,
    })
}

/// Sends the lines as they are to `Write`, so the server parses them.
pub async fn over_grpc(sonde: &Sonde, file: &Path) -> Result<Ingest> {
    warm(file)?;
    let (client, mut file) =
        (Client::connect(&sonde.address).await?, BufReader::new(File::open(file)?));
    let (server, own, start) =
        (cpu_seconds(sonde.pid())?, cpu_seconds(process::id())?, Instant::now());
    let batches = iter::from_fn(|| next_lines(&mut file).transpose());
    let writes = stream::iter(batches).map(|lines| send(&client, lines));
    let stored: Vec<u64> = writes.buffer_unordered(REQUESTS_IN_FLIGHT).try_collect().await?;
    Ok(Ingest {
        seconds: start.elapsed().as_secs_f64(),
        server_cpu: cpu_seconds(sonde.pid())? - server,
        client_cpu: cpu_seconds(process::id())? - own,
        sent: stored.iter().sum(),
    })
}

fn next_lines(file: &mut BufReader<File>) -> Result<Option<String>> {
    let mut bytes = Vec::with_capacity(2 * REQUEST_BYTES as usize);
    file.by_ref().take(REQUEST_BYTES).read_to_end(&mut bytes)?;
    file.read_until(b'\n', &mut bytes)?;
    Ok(Some(String::from_utf8(bytes)?).filter(|lines| !lines.is_empty()))
}

async fn send(client: &Client, lines: Result<String>) -> Result<u64> {
    write::json_lines(client, lines?).await
}

/// A broker that already holds a file's lines, so that no producer takes CPU from the server.
pub struct Topic {
    kafka: Kafka,
    messages: u64,
}

impl Topic {
    pub fn fill(file: &Path) -> Result<Self> {
        let (kafka, mut messages, mut failure) = (Kafka::start(), 0, None);
        kafka.create_topic(TOPIC, PARTITIONS);
        let lines = BufReader::new(File::open(file)?).lines();
        let lines = lines.map_while(|line| line.map_err(|error| failure = Some(error)).ok());
        let message = |line: String| {
            messages += 1;
            // The first value of a line is its device.
            let key = line.split('"').nth(3).map(|device| device.as_bytes().to_vec());
            (key, Some(line.into_bytes()))
        };
        kafka.produce(TOPIC, lines.map(message));
        match failure {
            Some(error) => Err(error.into()),
            None => Ok(Self { kafka, messages }),
        }
    }

    /// The broker's CPU does not count, though it shares the cores.
    pub async fn consume(&self, sonde: &Sonde) -> Result<Ingest> {
        let client = Client::connect(&sonde.address).await?;
        let brokers = self.kafka.brokers();
        let (server, start) = (cpu_seconds(sonde.pid())?, Instant::now());
        let add = ["source", "add", "bench", "--collection", COLLECTION];
        sonde.ok(&[&add[..], &["--brokers", &brokers, "--topic", TOPIC][..]].concat());
        let (mut done, mut advanced) = (0, start);
        while done < self.messages {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let source = client.sources().await?.pop().context("the source is gone")?;
            let taken = source.stored + source.rejected + source.skipped;
            if taken > done {
                (done, advanced) = (taken, Instant::now());
            }
            ensure!(advanced.elapsed() < PATIENCE, "the source has stalled: {source:?}");
        }
        let (seconds, server_cpu) =
            (start.elapsed().as_secs_f64(), cpu_seconds(sonde.pid())? - server);
        sonde.ok(&["source", "remove", "bench"]);
        Ok(Ingest { sent: self.messages, seconds, server_cpu, client_cpu: 0.0 })
    }
}
