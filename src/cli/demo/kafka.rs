//! The demo's topic, and the fleet that reports to it.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use sonde_cluster::clock::{self, Instant};

use crate::fleet::{Fleet, device_id};

const PARTITIONS: u32 = 8;
/// The in-process broker keeps 5 MiB a partition, or some 35,000 readings, and drops older ones.
/// The fleet stays far enough within that for partitions that are consumed unevenly.
const UNREAD_PER_PARTITION: u64 = 10_000;
const BROKER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Topic {
    pub brokers: String,
    pub name: String,
    broker: Broker,
}

enum Broker {
    InProcess { _running: MockCluster<'static, DefaultProducerContext> },
    Real(AdminClient<DefaultClientContext>),
}

impl Topic {
    /// Creates a topic at `brokers`, or else at a broker inside this process.
    pub async fn create(brokers: Option<&str>) -> Result<Self> {
        let Some(brokers) = brokers else {
            let cluster = MockCluster::new(1)?;
            let name = "sensors".to_owned();
            cluster.create_topic(&name, PARTITIONS as i32, 1)?;
            let brokers = cluster.bootstrap_servers();
            return Ok(Self { brokers, name, broker: Broker::InProcess { _running: cluster } });
        };
        let name = format!("sonde-demo-{:08x}", clock::random::<u32>());
        let admin: AdminClient<_> =
            ClientConfig::new().set("bootstrap.servers", brokers).create()?;
        // -1 is the broker's own default.
        let topic = NewTopic::new(&name, PARTITIONS as i32, TopicReplication::Fixed(-1));
        let failed = |cause: String| {
            anyhow!(
                "cannot create a topic at {brokers}: {cause}; check --brokers, or leave it out \
                 to use the in-process broker"
            )
        };
        let created = admin.create_topics([&topic], &admin_options()).await;
        for topic in created.map_err(|error| failed(error.to_string()))? {
            topic.map_err(|(_, code)| failed(code.to_string()))?;
        }
        Ok(Self { brokers: brokers.into(), name, broker: Broker::Real(admin) })
    }

    pub async fn delete(self) {
        if let Broker::Real(admin) = &self.broker {
            let deleted = admin.delete_topics(&[&self.name], &admin_options()).await;
            if !deleted.is_ok_and(|topics| topics.iter().all(Result::is_ok)) {
                tracing::warn!("could not delete the topic {}", self.name);
            }
        }
    }
}

fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(BROKER_TIMEOUT))
}

/// Shared between the fleet and the one who watches the store.
#[derive(Default)]
pub struct Progress {
    pub sent: AtomicU64,
    pub stored: AtomicU64,
    pub is_cancelled: AtomicBool,
}

/// Sends every reading, a message each, taking at least `duration`. It blocks.
pub fn report(
    fleet: Fleet,
    brokers: &str,
    topic: &str,
    duration: Duration,
    progress: &Progress,
) -> Result<()> {
    let producer: BaseProducer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("queue.buffering.max.messages", "0")
        .set("delivery.report.only.error", "true")
        .create()?;
    let most_unread = UNREAD_PER_PARTITION * u64::from(fleet.devices.min(PARTITIONS));
    let start = Instant::now();
    let mut line = String::new();
    for (sent, reading) in (0..).zip(fleet.readings()) {
        if sent % 256 == 0 {
            let due = start + duration.mul_f64(sent as f64 / fleet.total() as f64);
            loop {
                producer.poll(Duration::ZERO);
                if progress.is_cancelled.load(Relaxed) {
                    return Ok(());
                } else if Instant::now() >= due
                    && sent < progress.stored.load(Relaxed) + most_unread
                {
                    break;
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        line.clear();
        write!(line, "{reading}")?;
        let key = device_id(reading.device);
        let record = BaseRecord::to(topic).key(&key).payload(&line);
        let record = record.partition((reading.device % PARTITIONS) as i32);
        producer.send(record).map_err(|(error, _)| error).context("cannot send to Kafka")?;
        progress.sent.store(sent + 1, Relaxed);
    }
    producer.flush(BROKER_TIMEOUT).context("Kafka did not take the last readings")
}
