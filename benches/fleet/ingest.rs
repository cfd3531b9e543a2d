//! The time that a workload takes to become durable.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::{Value, json};
use sonde::client::Client;

use crate::process::Sonde;
use crate::usage::{children_cpu_seconds, cpu_seconds};
use crate::{COLLECTION, rounded};

const PARTITIONS: i32 = 8;
/// Messages that the producer may hold, which is within librdkafka's default queue.
const IN_FLIGHT: i32 = 50_000;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Ingest {
    sent: u64,
    seconds: f64,
    server_cpu: f64,
    client_cpu: f64,
}

impl Ingest {
    pub fn figures(&self) -> Value {
        let per = |seconds: f64| (self.sent as f64 / seconds) as u64;
        json!({
            "per second": per(self.seconds),
            "per CPU second": per(self.server_cpu + self.client_cpu),
            "seconds": rounded(self.seconds),
            "server CPU": rounded(self.server_cpu),
            "client CPU": rounded(self.client_cpu),
        })
    }
}

/// The importer's CPU counts too, since it is the one that parses.
pub fn from_file(sonde: &Sonde, file: &Path) -> Result<Ingest> {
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

/// The topic is filled first, so that the producer takes no CPU from the server.
pub async fn through_kafka(
    sonde: &Sonde,
    client: &Client,
    file: &Path,
    brokers: &str,
) -> Result<Ingest> {
    let mut config = ClientConfig::new();
    let admin: AdminClient<_> = config.set("bootstrap.servers", brokers).create()?;
    let topic = format!("sonde-bench-{:08x}", rand::random::<u32>());
    let new = NewTopic::new(&topic, PARTITIONS, TopicReplication::Fixed(-1));
    for created in admin.create_topics([&new], &AdminOptions::new()).await? {
        created.map_err(|(_, code)| anyhow!("cannot create {topic}: {code}"))?;
    }
    let ingest = async {
        let sent = fill(config, &topic, file)?;
        consume(sonde, client, brokers, &topic, sent).await
    };
    let ingest = ingest.await;
    admin.delete_topics(&[&topic], &AdminOptions::new()).await?;
    ingest
}

fn fill(mut config: ClientConfig, topic: &str, file: &Path) -> Result<u64> {
    config.set("enable.idempotence", "true").set("compression.type", "lz4").set("linger.ms", "20");
    let producer: BaseProducer = config.create()?;
    let mut sent = 0;
    for line in BufReader::new(File::open(file)?).lines() {
        let line = line?;
        // The first value of a line is its device.
        let key = line.split('"').nth(3).unwrap_or_default();
        producer.send(BaseRecord::to(topic).key(key).payload(&line)).map_err(|(error, _)| error)?;
        sent += 1;
        while producer.in_flight_count() > IN_FLIGHT {
            producer.poll(Duration::from_millis(1));
        }
    }
    producer.flush(PATIENCE)?;
    Ok(sent)
}

async fn consume(
    sonde: &Sonde,
    client: &Client,
    brokers: &str,
    topic: &str,
    sent: u64,
) -> Result<Ingest> {
    let (server, start) = (cpu_seconds(sonde.pid())?, Instant::now());
    sonde.ok(&[
        "source",
        "add",
        "bench",
        "--brokers",
        brokers,
        "--topic",
        topic,
        "--collection",
        COLLECTION,
    ]);
    let (mut done, mut advanced) = (0, start);
    while done < sent {
        tokio::time::sleep(Duration::from_millis(50)).await;
        let source = client.sources().await?.pop().context("the source is gone")?;
        if source.stored + source.rejected + source.skipped > done {
            (done, advanced) = (source.stored + source.rejected + source.skipped, Instant::now());
        }
        ensure!(advanced.elapsed() < PATIENCE, "the source has stalled: {source:?}");
    }
    let (seconds, server_cpu) = (start.elapsed().as_secs_f64(), cpu_seconds(sonde.pid())? - server);
    sonde.ok(&["source", "remove", "bench"]);
    Ok(Ingest { sent, seconds, server_cpu, client_cpu: 0.0 })
}
