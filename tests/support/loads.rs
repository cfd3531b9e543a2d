//! Loads that would take a node far past its `--memory`, if it did not make them wait.

// The tests and the benchmark each use their own part of this module.
#![allow(dead_code)]

use std::collections::BTreeMap;
use std::io::Write;
use std::thread;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::GzEncoder;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use serde_json::json;
use sonde::fleet::{Fleet, START_MILLIS};

use crate::kafka::Kafka;
use crate::process::{Sonde, success};
use crate::web::{Response, post};

const FLEET: &str = "load.fleet";
/// A group for each reading, which no summary can answer and no memory holds.
const HEAVY: &str = r#"[
    {"$group": {"_id": {"d": "$deviceId", "t": "$timestamp"}, "t": {"$avg": "$temperature"}}},
    {"$group": {"_id": null, "n": {"$sum": 1}}}]"#;

/// How many requests got each HTTP status.
pub type Statuses = BTreeMap<u16, usize>;

pub struct Node {
    pub sonde: Sonde,
    http: String,
}

/// What some clients that ask heavy queries were told.
#[derive(Debug, Default)]
pub struct Answers {
    /// Within the time for which new ones were sent.
    pub in_time: usize,
    pub finished: usize,
    pub refused: usize,
}

impl Node {
    pub fn start(mebibytes: u64, shards: u32) -> Self {
        let (memory, shards) = (format!("{mebibytes}MiB"), shards.to_string());
        let sonde =
            Sonde::start(&["--http", "127.0.0.1:0", "--memory", &memory, "--shards", &shards]);
        Self { http: sonde.http_address(), sonde }
    }

    /// The highest resident set so far, in MiB.
    pub fn peak(&self) -> u64 {
        crate::usage::peak_memory(self.sonde.pid()).expect("the server's memory") >> 20
    }

    pub fn write(&self, collection: &str, body: &[u8]) -> Response {
        post(&self.http, &format!("/v1/write/{collection}"), body)
    }

    fn write_at_once(&self, collection: &str, bodies: &[Vec<u8>]) -> Statuses {
        self.sonde.run(&["collection", "create", collection]);
        let mut statuses = Statuses::new();
        thread::scope(|scope| {
            let writers = bodies.iter().map(|body| scope.spawn(|| self.write(collection, body)));
            for writer in Vec::from_iter(writers) {
                *statuses.entry(writer.join().expect("an answer").status).or_default() += 1;
            }
        });
        statuses
    }

    /// Small bodies of zstd, each of which is a reading of 8 MB.
    pub fn inflating_writes(&self, count: usize) -> Statuses {
        let body = |device| {
            let reading = reading(device, &format!("\"{}\"", "a".repeat(8_000_000)));
            zstd::encode_all(reading.as_bytes(), 3).expect("zstd")
        };
        self.write_at_once("load.large", &Vec::from_iter((0..count).map(body)))
    }

    /// 16 bodies of gzip, each a reading with an array of so many zeros.
    pub fn long_arrays(&self, zeros: usize) -> Statuses {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(reading(0, &array("0", zeros)).as_bytes()).expect("gzip");
        self.write_at_once("load.arrays", &vec![gzip.finish().expect("gzip"); 16])
    }

    pub fn import_fleet(&self, fleet: Fleet) {
        let lines: String = fleet.readings().map(|reading| format!("{reading}\n")).collect();
        success(self.sonde.import(FLEET, &lines, &[]));
    }

    /// Each client asks one query, and then more until `duration` has passed.
    pub fn heavy_queries(&self, fleet: Fleet, clients: usize, duration: Duration) -> Answers {
        let (end, answers) = (Instant::now() + duration, std::sync::Mutex::new(Answers::default()));
        let ask = || {
            let response = post(&self.http, &format!("/v1/query/{FLEET}"), HEAVY);
            let mut answers = answers.lock().expect("no panic");
            if response.status == 200 {
                assert_eq!(response.json()[0]["n"], fleet.total());
                answers.finished += 1;
                answers.in_time += usize::from(Instant::now() <= end);
            } else {
                assert_eq!((response.status, &response.json()["retryable"]), (503, &json!(true)));
                answers.refused += 1;
            }
        };
        thread::scope(|scope| {
            for _ in 0..clients {
                scope.spawn(|| {
                    ask();
                    while Instant::now() < end {
                        ask();
                    }
                });
            }
        });
        answers.into_inner().expect("no panic")
    }

    /// Asks for one device's average, and writes one reading.
    pub fn small_requests(&self) -> [Response; 2] {
        let pipeline = json!([
            {"$match": {"deviceId": sonde::fleet::device_id(1)}},
            {"$group": {"_id": null, "t": {"$avg": "$temperature"}}},
        ]);
        let query = post(&self.http, &format!("/v1/query/{FLEET}"), pipeline.to_string());
        [query, self.write("load.small", reading(0, "1").as_bytes())]
    }

    /// Reads a topic from [`fill_backlog`] to its end.
    pub fn read_backlog(&self, kafka: &Kafka, messages: u64) {
        let place =
            ["--brokers", &kafka.brokers(), "--topic", "backlog", "--collection", "load.backlog"];
        self.sonde.ok(&[&["source", "add", "backlog"], &place[..]].concat());
        self.sonde.caught_up("backlog");
        assert_eq!(self.sonde.count("load.backlog"), messages);
    }
}

/// Messages of a kilobyte that differ in a few bytes, in large batches of zstd.
pub fn fill_backlog(kafka: &Kafka, messages: u64) {
    kafka.create_topic("backlog", 4);
    let mut config = kafka.client();
    config.set("compression.type", "zstd").set("linger.ms", "100");
    let producer: BaseProducer = config.create().expect("a producer");
    let status = "all is well. ".repeat(76);
    for n in 0..messages {
        let (device, time) = (n % 4, START_MILLIS + n as i64);
        let message = format!(r#"{{"deviceId":{device},"timestamp":{time},"status":"{status}"}}"#);
        let mut record =
            BaseRecord::<(), _>::to("backlog").partition(device as i32).payload(&message);
        while let Err((_, unsent)) = producer.send(record) {
            producer.poll(Duration::from_millis(10));
            record = unsent;
        }
    }
    producer.flush(Duration::from_secs(600)).expect("the broker to take all");
}

fn reading(device: usize, value: &str) -> String {
    format!(r#"{{"deviceId":{device},"timestamp":{START_MILLIS},"v":{value}}}"#)
}

fn array(item: &str, count: usize) -> String {
    format!("[{item}{}]", format!(",{item}").repeat(count - 1))
}

/// For each limit of docs/limits.md, the query of a write and a body of about 40 MiB that passes it.
pub fn oversized() -> impl Iterator<Item = (&'static str, &'static str, String)> {
    fn names(count: usize, spell: fn(usize) -> String) -> String {
        Vec::from_iter((0..count).map(spell)).join(",")
    }
    type Body = fn() -> String;
    let bodies: [(&str, &str, Body); 9] = [
        ("size", "", || reading(0, &format!("\"{}\"", "a".repeat(40 << 20)))),
        ("items", "", || reading(0, &array("0", 20_000_000))),
        ("documents", "", || reading(0, &array(r#"{"a":0}"#, 5_000_000))),
        ("nesting", "", || reading(0, &"[".repeat(40 << 20))),
        ("fields", "", || {
            reading(0, &format!("{{{}}}", names(3_000_000, |n| format!("\"{n}\":0"))))
        }),
        ("rejections", "", || array("{}", 1_000_000)),
        ("unwound", "?unwind=v", || reading(0, &array("{}", 13_000_000))),
        ("cells", "", || {
            format!("deviceId,timestamp\n1,{START_MILLIS}{}\n", ",1".repeat(20_000_000))
        }),
        ("line", "", || format!("m {} 1\n", names(3_000_000, |n| format!("f{n}=0")))),
    ];
    bodies.into_iter().map(|(name, query, body)| (name, query, body()))
}
