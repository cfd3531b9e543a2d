//! What a `--pipeline` costs a Kafka source, and how an MQTT source compares with a subscriber that only
//! counts. Each reads a backlog, so that no producer shares the cores.
//!
//! `make bench BENCH=sources ARGS=--help` lists the arguments.

#![allow(clippy::disallowed_methods)]

#[path = "../../tests/support/kafka.rs"]
mod kafka;
#[path = "../../tests/support/mosquitto.rs"]
mod mosquitto;
#[path = "../../tests/support/process.rs"]
mod process;
#[path = "../support/report.rs"]
mod report;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use sonde::client::Client;

use kafka::{Kafka, tools};
use mosquitto::Mosquitto;
use process::Sonde;
use report::{Report, rounded};

const COLLECTION: &str = "plant.readings";
const DEVICES: usize = 1_000;
const RUNS: usize = 3;
const PIPELINE: &str = r#"[
    {"$set": {"deviceId": "$id", "timestamp": "$ts", "temperature": {"$divide": ["$temp", 10]}}},
    {"$unset": ["id", "ts", "temp", "rssi"]}]"#;

/// The rates of sources, as medians of three runs
#[derive(Parser)]
#[command(name = "cargo bench --bench sources --")]
struct Arguments {
    #[arg(long, value_name = "N", default_value_t = 4_000_000)]
    kafka_messages: usize,
    #[arg(long, value_name = "N", default_value_t = 300_000)]
    mqtt_messages: usize,
    /// Print one JSON object at the end
    #[arg(long)]
    json: bool,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let Arguments { kafka_messages, mqtt_messages, json, .. } = Arguments::parse();
    let mut report = Report::new(json);
    let kafka = Kafka::start();
    kafka.create_topic("fleet", 4);
    kafka.produce("fleet", (0..kafka_messages).map(|nth| (None, Some(message(nth).into()))));
    let source = ["--brokers", &kafka.brokers(), "--topic", "fleet"];
    let from_kafka =
        |flags: &[&str]| source_rate(&[&source[..], flags].concat(), kafka_messages, || {});
    let plain = || from_kafka(&["--device-field", "id", "--time-field", "ts"]);
    let transformed = || {
        from_kafka(&[
            "--device-field",
            "deviceId",
            "--time-field",
            "timestamp",
            "--pipeline",
            PIPELINE,
        ])
    };
    report.add("Kafka, with a pipeline and with none", compare(transformed, plain)?);
    drop(kafka);

    // Under 3.1.1 only the broker can say how many messages may await their acknowledgement.
    for (version, name, in_flight) in
        [("5", "mqttv5", 20), ("3.1.1", "mqttv311", 20), ("3.1.1", "mqttv311", 5000)]
    {
        let broker = Mosquitto::with(&format!("max_inflight_messages {in_flight}"));
        let publish = || {
            broker.publish(
                (0..mqtt_messages).map(|nth| (format!("fleet/{}", nth % DEVICES), message(nth))),
            )
        };
        let (url, property) = (broker.url(), format!("protocol.version={version}"));
        let flags = [
            "--brokers",
            &url,
            "--topic",
            "fleet/+",
            "-X",
            &property,
            "--device-field",
            "id",
            "--time-field",
            "ts",
        ];
        let stored = || source_rate(&flags, mqtt_messages, publish);
        let counted = || subscriber_rate(&broker, name, mqtt_messages, publish);
        report.add(
            &format!("MQTT {version}, max_inflight_messages {in_flight}: stored and only counted"),
            compare(stored, counted)?,
        );
    }
    report.finish();
    Ok(())
}

fn message(nth: usize) -> String {
    let (device, millis) = (nth % DEVICES, 1_718_452_800_000 + 5_000 * (nth / DEVICES));
    let (temp, humidity, rssi) = (150 + nth * 7 % 173, 30 + nth % 41, 60 + nth % 37);
    format!(
        r#"{{"id":"sensor-{device:05}","ts":{millis},"temp":{temp},"humidity":{humidity}.5,"rssi":-{rssi}}}"#
    )
}

/// The two take turns.
fn compare(
    measured: impl Fn() -> Result<f64>,
    baseline: impl Fn() -> Result<f64>,
) -> Result<Value> {
    let runs = (0..RUNS).map(|_| Ok((measured()?, baseline()?)));
    let (measured, baseline): (Vec<f64>, Vec<f64>) = runs.collect::<Result<_>>()?;
    let [measured, baseline] = [measured, baseline].map(|mut rates| {
        rates.sort_by(f64::total_cmp);
        rates[RUNS / 2]
    });
    Ok(
        json!({"messages/s": measured.round(), "baseline": baseline.round(), "ratio": rounded(measured / baseline)}),
    )
}

/// From when the source is resumed until its collection holds all the messages.
fn source_rate(flags: &[&str], messages: usize, publish: impl Fn()) -> Result<f64> {
    let sonde = Sonde::start(&[]);
    sonde.ok(&[
        &["source", "add", "fleet", "--collection", COLLECTION, "--on-conflict", "keep"],
        flags,
    ]
    .concat());
    sonde.ok(&["source", "pause", "fleet"]);
    publish();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let client = runtime.block_on(Client::connect(&sonde.address))?;
    let stored = || {
        Ok::<_, anyhow::Error>(
            runtime.block_on(client.sources())?.pop().context("the source is gone")?.stored
                as usize,
        )
    };
    let (before, began) = (stored()?, Instant::now());
    sonde.ok(&["source", "resume", "fleet"]);
    while stored()? < messages {
        std::thread::sleep(Duration::from_millis(20));
    }
    let rate = (messages - before) as f64 / began.elapsed().as_secs_f64();
    ensure!(sonde.count(COLLECTION) == messages as u64, "the collection lacks readings");
    sonde.ok(&["source", "remove", "fleet"]);
    Ok(rate)
}

/// Mosquitto's own subscriber, with the same kind of session.
fn subscriber_rate(
    broker: &Mosquitto,
    version: &str,
    messages: usize,
    publish: impl Fn(),
) -> Result<f64> {
    let subscribe = |flags: &[&str]| {
        let mut command = Command::new(tools().join("bin/mosquitto_sub"));
        command.args([
            "-h",
            "127.0.0.1",
            "-p",
            &broker.port.to_string(),
            "-V",
            version,
            "-i",
            "counter",
            "-q",
            "1",
            "-t",
            "fleet/+",
        ]);
        if version == "mqttv5" {
            command.args(["-D", "connect", "receive-maximum", "16384"]);
        }
        let status = command.args(flags).stdout(Stdio::null()).status()?;
        ensure!(status.success(), "mosquitto_sub failed");
        Ok(())
    };
    subscribe(&["-c", "-E"])?;
    publish();
    let began = Instant::now();
    subscribe(&["-c", "-C", &messages.to_string(), "-F", "%m"])?;
    let rate = messages as f64 / began.elapsed().as_secs_f64();
    // A clean session ends the one that was kept.
    subscribe(&["-E"]).map(|()| rate)
}
