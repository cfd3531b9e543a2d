//! The Kafka producer. A message counts as acknowledged once Sonde has committed its offset.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use rand::rngs::StdRng;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::history::{Door, Outcome, Write};
use super::journal::Journal;
use super::readings::{self, LANES};
use crate::kafka::Kafka;
use crate::process::{Sonde, until};
use crate::workload::add_source;

pub const LANE: u32 = LANES - 1;
const TOPIC: &str = "readings";
const GROUP: &str = "faults";
const PACE: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Feed {
    producer: BaseProducer,
    /// It never joins the group, and only asks for its offsets.
    observer: BaseConsumer,
    /// One for each device.
    partitions: Vec<Partition>,
}

#[derive(Default)]
struct Partition {
    committed: i64,
    /// The places in the history of the messages from that offset on.
    pending: VecDeque<usize>,
}

impl Feed {
    pub fn start(kafka: &Kafka, sonde: &Sonde) -> Self {
        let partitions: Vec<_> =
            readings::devices(LANE).iter().map(|_| Partition::default()).collect();
        kafka.create_topic(TOPIC, partitions.len() as i32);
        let flags = ["-X", &format!("group.id={GROUP}"), "-X", "auto.commit.interval.ms=200"];
        add_source(sonde, kafka, "feed", TOPIC, &flags);
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", kafka.brokers());
        Self {
            producer: config.clone().set("enable.idempotence", "true").create().unwrap(),
            observer: config.set("group.id", GROUP).create().unwrap(),
            partitions,
        }
    }

    /// Returns once the journal is closed and every message has been acknowledged.
    pub fn run(mut self, journal: &Journal, mut rng: StdRng) {
        while journal.is_open() {
            self.produce(journal, &mut rng);
            self.observe(journal);
            thread::sleep(PACE);
        }
        until("every offset to be committed", || {
            self.observe(journal);
            self.partitions.iter().all(|it| it.pending.is_empty()).then_some(())
        });
    }

    fn produce(&mut self, journal: &Journal, rng: &mut StdRng) {
        let version = journal.advance(LANE);
        for key in readings::keys(&readings::some_devices(LANE, rng), version, rng) {
            let (partition, text) = (key.device / LANES, readings::document(key, version));
            let (began, mut history) = (journal.now(), journal.history());
            self.partitions[partition as usize].pending.push_back(history.writes.len());
            let (door, keys, outcome) = (Door::Kafka, vec![key], Outcome::Unknown);
            history.writes.push(Write { began, ended: began, door, keys, version, outcome });
            let record = BaseRecord::<(), _>::to(TOPIC).partition(partition as i32).payload(&text);
            self.producer.send(record).map_err(|(error, _)| error).unwrap();
        }
        self.producer.flush(PATIENCE).unwrap();
    }

    fn observe(&mut self, journal: &Journal) {
        let mut asked = TopicPartitionList::new();
        asked.add_partition_range(TOPIC, 0, self.partitions.len() as i32 - 1);
        // The group's coordinator may not be ready yet.
        let Ok(offsets) = self.observer.committed_offsets(asked, PATIENCE) else { return };
        let (now, mut history) = (journal.now(), journal.history());
        for element in offsets.elements() {
            let Offset::Offset(offset) = element.offset() else { continue };
            let partition = &mut self.partitions[element.partition() as usize];
            for _ in partition.committed..offset {
                let write = &mut history.writes[partition.pending.pop_front().unwrap()];
                (write.ended, write.outcome) = (now, Outcome::Acknowledged);
                partition.committed += 1;
            }
        }
    }
}
