//! The fleet, the pipelines that ask about it, and their answers worked out with no database.

use std::collections::BTreeMap;
use std::process::{Command, Output};
use std::str::FromStr;

use serde_json::{Value, json};
use sonde::fleet::{Fleet, Reading, START_MILLIS, device_id};

use crate::kafka::{Kafka, tools};
use crate::process::{Sonde, success};

pub const READINGS: &str = "plant.readings";

/// An environment variable that changes a test's scale or seed.
pub fn setting<T: FromStr>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| text.parse().ok().expect("a number"))
}

pub fn lines(fleet: Fleet) -> String {
    fleet.readings().map(|reading| format!("{reading}\n")).collect()
}

pub fn produce(kafka: &Kafka, topic: &str, readings: impl Iterator<Item = Reading>) {
    let message = |it: Reading| (Some(device_id(it.device).into()), Some(it.to_string().into()));
    kafka.produce(topic, readings.map(message));
}

pub fn add_source(sonde: &Sonde, kafka: &Kafka, name: &str, topic: &str, flags: &[&str]) {
    let place = ["--brokers", &kafka.brokers(), "--topic", topic, "--collection", READINGS];
    // A killed server's partitions are free again once its session has run out.
    let session = ["-X", "session.timeout.ms=2000", "-X", "heartbeat.interval.ms=300"];
    sonde.ok(&[&["source", "add", name], &place[..], &session, flags].concat());
}

pub fn grpcurl(sonde: &Sonde, request: &str, words: &[&str]) -> Output {
    let mut command = Command::new(tools().join("bin/grpcurl"));
    command.args(["-plaintext", "-emit-defaults"]);
    if !request.is_empty() {
        command.args(["-d", request]);
    }
    command.arg(&sonde.address).args(words).output().unwrap()
}

/// The messages that a method answers with.
#[track_caller]
pub fn call(sonde: &Sonde, method: &str, request: &Value) -> Vec<Value> {
    let text = success(grpcurl(sonde, &request.to_string(), &[method]));
    serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap).collect()
}

/// The 100 devices with the highest average from 12:00 to 13:00.
pub fn hourly_top() -> Value {
    json!([
        {"$match": {"timestamp": {
            "$gte": {"$date": "2024-06-15T12:00:00Z"},
            "$lt": {"$date": "2024-06-15T13:00:00Z"},
        }}},
        by_device(),
        {"$sort": {"avg": -1, "_id": 1}},
        {"$limit": 100},
    ])
}

fn by_device() -> Value {
    json!({"$group": {
        "_id": "$deviceId",
        "n": {"$sum": 1},
        "sum": {"$sum": "$temperature"},
        "avg": {"$avg": "$temperature"},
        "min": {"$min": "$temperature"},
        "max": {"$max": "$temperature"},
    }})
}

/// Temperatures in whole hundredths, so that the arithmetic here is exact.
#[derive(Debug)]
struct Temperatures {
    n: i64,
    sum: i64,
    min: i64,
    max: i64,
}

impl Temperatures {
    fn by_device(readings: impl Iterator<Item = Reading>) -> BTreeMap<String, Self> {
        let mut devices = BTreeMap::new();
        for reading in readings {
            let t = (reading.temperature * 100.0).round() as i64;
            let empty = Self { n: 0, sum: 0, min: t, max: t };
            let it = devices.entry(device_id(reading.device)).or_insert(empty);
            *it = Self { n: it.n + 1, sum: it.sum + t, min: it.min.min(t), max: it.max.max(t) };
        }
        devices
    }

    fn avg(&self) -> f64 {
        self.sum as f64 / self.n as f64 / 100.0
    }

    #[track_caller]
    fn assert_is(&self, row: &Value) {
        let degrees = |hundredths: i64| hundredths as f64 / 100.0;
        let is_same = row["n"] == self.n
            && row["min"] == degrees(self.min)
            && row["max"] == degrees(self.max)
            && is_close(&row["sum"], degrees(self.sum))
            && is_close(&row["avg"], self.avg());
        assert!(is_same, "{row} is not {self:?}");
    }
}

pub fn is_close(value: &Value, expected: f64) -> bool {
    value.as_f64().is_some_and(|value| (value - expected).abs() <= 1e-9 * expected.abs().max(1.0))
}

#[track_caller]
pub fn assert_hourly_top(rows: &[Value], fleet: Fleet) {
    let in_hour = fleet.readings().filter(|reading| reading.millis < START_MILLIS + 3_600_000);
    let mut devices = Temperatures::by_device(in_hour);
    let mut averages: Vec<_> = devices.values().map(Temperatures::avg).collect();
    averages.sort_by(|a, b| b.total_cmp(a));
    assert_eq!(rows.len(), devices.len().min(100));
    // Rounding may order two equal averages either way, so rank and device are checked apart.
    for (row, average) in rows.iter().zip(averages) {
        assert!(is_close(&row["avg"], average), "{row} is in the place of {average}");
        devices.remove(row["_id"].as_str().unwrap()).expect("each device once").assert_is(row);
    }
}

/// Checks every device's count, sum and extremes, from summaries and from raw readings.
#[track_caller]
pub fn assert_holds(sonde: &Sonde, readings: impl Iterator<Item = Reading>) {
    let devices = Temperatures::by_device(readings);
    // The `$limit` comes before the `$group`, so no summary can answer.
    let raw = json!([{"$limit": i32::MAX}, by_device(), {"$sort": {"_id": 1}}]);
    for pipeline in [json!([by_device(), {"$sort": {"_id": 1}}]), raw] {
        let rows = sonde.query(READINGS, &pipeline);
        assert_eq!(rows.len(), devices.len(), "{pipeline}");
        for (row, (device, expected)) in rows.iter().zip(&devices) {
            assert_eq!(row["_id"], **device);
            expected.assert_is(row);
        }
    }
    let total: i64 = devices.values().map(|device| device.n).sum();
    assert_eq!(shard_readings(sonde).iter().sum::<u64>(), total as u64, "the count in `status`");
}

pub fn shard_readings(sonde: &Sonde) -> Vec<u64> {
    let status = sonde.status();
    status["shards"].as_array().unwrap().iter().map(|it| it["readings"].as_u64().unwrap()).collect()
}

/// Checks that each shard holds from half to twice an even share.
#[track_caller]
pub fn assert_fair(sonde: &Sonde, shards: usize, total: u64) {
    let (readings, even) = (shard_readings(sonde), total / shards as u64);
    assert_eq!((readings.len(), readings.iter().sum()), (shards, total));
    assert!(readings.iter().all(|held| (even / 2..=even * 2).contains(held)), "{readings:?}");
}
