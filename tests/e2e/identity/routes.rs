//! Readings with ties, repeats and reordered keys, sent by every route in a random order, between
//! flushes, kills and moves. `SONDE_TEST_SEED` picks other readings and steps.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Bson, DateTime, Document, doc};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::deployment::Deployment;
use crate::differential::mongod::Connection;
use crate::kafka::Kafka;
use crate::process::{Sonde, success, until};
use crate::session::Session;
use crate::web::post;
use crate::workload::{READINGS, add_source, setting};

const START_MILLIS: i64 = 1_718_452_800_000;
const HOSTS: i64 = 4;

/// What counts of a reading. Each part has few values, so most readings tie with or repeat another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Reading {
    host: i64,
    minute: i64,
    value: i64,
    channel: i64,
}

impl Reading {
    fn random(rng: &mut StdRng) -> Self {
        Self {
            host: rng.random_range(0..HOSTS),
            minute: rng.random_range(0..40) * 3,
            value: rng.random_range(0..4),
            channel: rng.random_range(0..2),
        }
    }

    /// One of its spellings: keys in any order, and the value as any type of number.
    fn spelled(self, rng: &mut StdRng) -> Document {
        let value = match rng.random_range(0..3) {
            0 => Bson::Int32(self.value as i32),
            1 => Bson::Int64(self.value),
            _ => Bson::Double(self.value as f64),
        };
        let device = shuffled(doc! { "host": self.host as i32, "site": "north" }, rng);
        let about = shuffled(doc! { "channel": self.channel as i32, "unit": "V" }, rng);
        let time = DateTime::from_millis(START_MILLIS + self.minute * 60_000);
        shuffled(
            doc! { "deviceId": device, "timestamp": time, "value": value, "about": about },
            rng,
        )
    }
}

fn shuffled(document: Document, rng: &mut StdRng) -> Document {
    let mut fields = Vec::from_iter(document);
    fields.shuffle(rng);
    fields.into_iter().collect()
}

fn line(document: &Document) -> String {
    Bson::from(document).into_relaxed_extjson().to_string() + "\n"
}

#[derive(Clone, Copy, Debug)]
enum Step {
    File,
    Grpc,
    Http,
    Driver,
    Kafka,
    Letters,
    Merge,
    Migrate,
    Flush,
    Kill,
    Move,
}

const STEPS: [Step; 11] = {
    use Step::*;
    [File, Grpc, Http, Driver, Kafka, Letters, Merge, Migrate, Flush, Kill, Move]
};

struct Run {
    sonde: Sonde,
    kafka: Kafka,
    mongo: Deployment,
    rng: StdRng,
    reference: BTreeSet<Reading>,
    /// Names the collections that `$merge` and `migrate` read.
    batches: usize,
}

impl Run {
    fn start(seed: u64) -> Self {
        let ports = ["--mongo", "127.0.0.1:0", "--http", "127.0.0.1:0"];
        let sonde = Sonde::start(&[&ports[..], &["--shards", "3"]].concat());
        let kafka = Kafka::start();
        kafka.create_topic("readings", 2);
        sonde.ok(&["balancer", "off"]);
        sonde.ok(&["collection", "create", READINGS]);
        sonde.ok(&["job", "create", "hourly", "--from", READINGS, "--into", "plant.hourly"]);
        add_source(&sonde, &kafka, "stream", "readings", &[]);
        let (mongo, rng) = (Deployment::start(&[]), StdRng::seed_from_u64(seed));
        let mut run = Self { sonde, kafka, mongo, rng, reference: BTreeSet::new(), batches: 0 };
        run.take(Step::File);
        run
    }

    fn batch(&mut self) -> Vec<Document> {
        self.batches += 1;
        let readings = Vec::from_iter((0..60).map(|_| Reading::random(&mut self.rng)));
        self.reference.extend(&readings);
        readings.into_iter().map(|reading| reading.spelled(&mut self.rng)).collect()
    }

    fn lines(&mut self) -> String {
        self.batch().iter().map(line).collect()
    }

    fn produce(&self, documents: &[Document]) {
        self.kafka.produce("readings", documents.iter().map(|it| (None, Some(line(it).into()))));
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::File => {
                let lines = self.lines();
                success(self.sonde.import(READINGS, &lines, &[]));
            }
            Step::Grpc => Session::open(&self.sonde).write_readings(READINGS, &self.batch()),
            Step::Http => {
                let path = format!("/v1/write/{READINGS}");
                assert_eq!(post(&self.sonde.http_address(), &path, self.lines()).status, 200);
            }
            Step::Driver => {
                let mut batch = self.batch();
                for document in &mut batch {
                    document.insert("_id", self.rng.random::<i64>());
                }
                Connection::open(&self.sonde.mongo_address()).insert("readings", &batch);
            }
            Step::Kafka => {
                let batch = self.batch();
                self.produce(&batch);
                self.await_count(READINGS, self.reference.len());
            }
            Step::Letters => {
                let mut batch = self.batch();
                for document in &mut batch {
                    let device = document.remove("deviceId").unwrap();
                    document.insert("sender", device);
                }
                self.produce(&batch);
                self.await_count("plant.readings.rejected", batch.len());
                // Until the offsets are committed, a kill would bring the letters back.
                self.sonde.caught_up("stream");
                self.sonde.ok(&["rejected", "replay", READINGS, "--device-field", "sender"]);
            }
            Step::Merge => {
                let (batch, name) = (self.batch(), format!("plant.staged{}", self.batches));
                Session::open(&self.sonde).write_plain(&name, &batch);
                self.sonde.query(&name, &json!([{"$merge": "readings"}]));
            }
            Step::Migrate => {
                let (batch, name) = (self.batch(), format!("old{}", self.batches));
                self.mongo.insert(&name, batch);
                let (uri, from) = (self.mongo.uri(), format!("plant.{name}"));
                self.sonde.ok(&["migrate", &uri, "--from", &from, "--collection", READINGS]);
            }
            Step::Flush => drop(self.sonde.ok(&["compact"])),
            Step::Kill => self.sonde.restart(),
            Step::Move => {
                let host = self.rng.random_range(0..HOSTS);
                let key = json!({"deviceId": {"site": "north", "host": host}}).to_string();
                // Each is refused where there is nothing to do.
                self.sonde.run(&["chunk", "split", READINGS, "--at", &key]);
                let is_moved = |to: &&str| {
                    let words = ["chunk", "move", READINGS, "--containing", &key, "--to", to];
                    self.sonde.run(&words).status.success()
                };
                let mut shards = ["0", "1", "2"];
                shards.shuffle(&mut self.rng);
                assert!(shards.into_iter().filter(is_moved).count() >= 2);
            }
        }
    }

    fn await_count(&self, collection: &str, count: usize) {
        until("the source", || (self.sonde.count(collection) >= count as u64).then_some(()));
    }

    /// Rows of whole numbers, in order.
    fn table(&self, collection: &str, columns: Value) -> Vec<Vec<i64>> {
        let rows = self.sonde.query(collection, &json!([{"$project": {"row": columns}}]));
        let numbers = |row: &Value| {
            Vec::from_iter(
                row["row"].as_array().unwrap().iter().map(|it| it.as_f64().unwrap() as i64),
            )
        };
        let mut rows = Vec::from_iter(rows.iter().map(numbers));
        rows.sort();
        rows
    }

    /// Each host's count, sum and greatest value in each span of so many minutes.
    fn summaries(&self, minutes: i64) -> Vec<Vec<i64>> {
        let mut spans = BTreeMap::<_, Vec<i64>>::new();
        for it in &self.reference {
            spans.entry((it.host, it.minute / minutes * minutes)).or_default().push(it.value);
        }
        let row = |((host, minute), values): ((i64, i64), Vec<i64>)| {
            vec![
                host,
                minute,
                values.len() as i64,
                values.iter().sum(),
                *values.iter().max().unwrap(),
            ]
        };
        spans.into_iter().map(row).collect()
    }

    fn check(&self) {
        let minute =
            |time| json!({"$divide": [{"$subtract": [{"$toLong": time}, START_MILLIS]}, 60_000]});
        let columns = json!(["$deviceId.host", minute("$timestamp"), "$value", "$about.channel"]);
        let expected =
            self.reference.iter().map(|it| vec![it.host, it.minute, it.value, it.channel]);
        assert_eq!(self.table(READINGS, columns), Vec::from_iter(expected));

        let summary =
            |host, time| json!([host, minute(time), "$count", "$value.sum", "$value.max"]);
        let buckets =
            self.table("plant.readings.buckets", summary("$deviceId.host", "$bucketStart"));
        assert_eq!(buckets, self.summaries(5));
        self.sonde.ok(&["job", "run", "hourly"]);
        let hours = self.table("plant.hourly", summary("$_id.key.host", "$_id.window"));
        assert_eq!(hours, self.summaries(60));
    }
}

#[test]
fn the_stored_set_its_summaries_and_a_job_equal_the_set_that_was_sent() {
    let seed = setting("SONDE_TEST_SEED", 1);
    let mut run = Run::start(seed);
    let mut steps = STEPS.repeat(setting("SONDE_TEST_CASES", 3));
    steps.shuffle(&mut run.rng);
    for step in steps {
        println!("seed {seed}: {step:?}");
        run.take(step);
        run.check();
    }
}
