//! `/metrics`, the health routes and the logs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Command;

use bson::{Document, doc};
use serde_json::{Value, json};
use sonde::fleet::Fleet;

use crate::cluster::Cluster;
use crate::kafka::{Kafka, tools};
use crate::process::{Sonde, assert_refused, json_lines, success, until};
use crate::web::{get, post};
use crate::workload::{READINGS, add_source, call, lines};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const GOOD: &str = r#"{"deviceId": "a", "timestamp": 1718452800, "t": 1}"#;
const PORTS: [&str; 4] = ["--http", "127.0.0.1:0", "--mongo", "127.0.0.1:0"];

struct Scrape {
    text: String,
    series: BTreeMap<String, f64>,
}

impl Scrape {
    fn of(sonde: &Sonde) -> Self {
        let response = get(&sonde.http_address(), "/metrics");
        assert!(response.status == 200 && response.head.contains("0.0.4"), "{response:?}");
        let mut series = BTreeMap::new();
        for line in response.body.lines().filter(|line| !line.starts_with('#')) {
            let (name, value) = line.rsplit_once(' ').unwrap();
            assert!(series.insert(name.into(), value.parse().unwrap()).is_none(), "twice: {line}");
        }
        Self { text: response.body, series }
    }

    fn when(sonde: &Sonde, name: &str, label: &str, sum: f64) -> Self {
        until(name, || Some(Self::of(sonde)).filter(|it| it.sum(name, label) == Some(sum)))
    }

    /// Of the metric's series that have this text in their labels.
    fn sum(&self, name: &str, label: &str) -> Option<f64> {
        let is_meant = |key: &str| key.split('{').next() == Some(name) && key.contains(label);
        self.series.iter().filter(|it| is_meant(it.0)).map(|it| *it.1).reduce(|a, b| a + b)
    }

    #[track_caller]
    fn assert(&self, expected: &[(&str, &str, f64)]) {
        for &(name, label, sum) in expected {
            assert_eq!(self.sum(name, label), Some(sum), "{name} {label} in\n{}", self.text);
        }
    }

    #[track_caller]
    fn check_with_promtool(&self, sonde: &Sonde) {
        fs::write(sonde.path("metrics"), &self.text).unwrap();
        let page = File::open(sonde.path("metrics")).unwrap();
        success(promtool().args(["check", "metrics"]).stdin(page).output().unwrap());
    }
}

fn promtool() -> Command {
    Command::new(tools().join("bin/promtool"))
}

fn mongo(sonde: &Sonde, command: Document) -> mongodb::error::Result<Document> {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let uri = format!("mongodb://{}", sonde.mongo_address());
        mongodb::Client::with_uri_str(uri).await?.database("plant").run_command(command).await
    })
}

#[test]
fn metrics_count_each_door_and_outlast_the_broker() {
    let mut kafka = Kafka::start();
    let sonde = Sonde::start(&PORTS);
    Scrape::of(&sonde).check_with_promtool(&sonde);

    kafka.create_topic("mixed", 1);
    kafka.produce("mixed", [GOOD, "{"].map(|text| (None, Some(text.into()))));
    add_source(&sonde, &kafka, "fleet", "mixed", &[]);
    sonde.caught_up("fleet");
    let body = format!("{GOOD}\n{GOOD}\n{{}}\n");
    assert_eq!(post(&sonde.http_address(), "/v1/write/plant.readings", &body).status, 400);
    assert_eq!(post(&sonde.http_address(), "/v1/write/plant.none", "x,y\n1,2\n").status, 400);
    success(sonde.import(r#"plant.a"b\n{é}"#, GOOD, &[]));
    let write = json!({"collection": READINGS, "documents_json": body});
    call(&sonde, "sonde.v1.Ingest/Write", &write);
    let rooms = [1, 2, 3, 4, 4].map(|id| doc! { "_id": id }).to_vec();
    mongo(&sonde, doc! { "insert": "rooms", "documents": rooms }).unwrap();
    mongo(&sonde, doc! { "find": "rooms" }).unwrap();
    let asked = post(&sonde.http_address(), "/v1/query/plant.rooms", r#"{"pipeline": []}"#);
    assert_eq!(asked.status, 200, "{asked:?}");
    assert_refused(&sonde.run(&["query", READINGS, r#"[{"$grup": {}}]"#]), &["$grup"]);
    assert_eq!(sonde.count(READINGS), 1);
    sonde.ok(&["job", "create", "hourly", "--from", READINGS, "--into", "plant.hourly"]);
    sonde.ok(&["job", "run", "hourly"]);
    sonde.ok(&["alert", "create", "hot", "--from", READINGS, "--when", r#"{"t": 999}"#]);

    let scrape = Scrape::when(&sonde, "sonde_job_pending_windows", "hourly", 0.0);
    scrape.check_with_promtool(&sonde);
    scrape.assert(&[
        ("sonde_written_readings_total", "kafka", 1.0),
        ("sonde_written_readings_total", "http", 2.0),
        ("sonde_written_readings_total", "grpc", 3.0),
        ("sonde_written_readings_total", "mongo", 4.0),
        ("sonde_rejected_readings_total", "", 4.0),
        ("sonde_written_bytes_total", "kafka", GOOD.len() as f64 + 1.0),
        ("sonde_written_bytes_total", "http", body.len() as f64),
        ("sonde_write_errors_total", "http", 1.0),
        ("sonde_write_duration_seconds_count", "http", 2.0),
        ("sonde_query_duration_seconds_count", "grpc", 2.0),
        ("sonde_query_duration_seconds_count", "mongo", 1.0),
        ("sonde_query_duration_seconds_count", "http", 1.0),
        ("sonde_query_errors_total", "", 1.0),
        ("sonde_queries_running", "", 0.0),
        ("sonde_disk_full", "", 0.0),
        ("sonde_slow_queries_total", "", 0.0),
        ("sonde_stored_readings", r#"collection="plant.a\"b\\n{é}""#, 1.0),
        ("sonde_stored_documents", "plant.rooms", 4.0),
        ("sonde_source_state", "running", 1.0),
        ("sonde_source_lag_messages", "fleet", 0.0),
        ("sonde_source_rejected_total", "fleet", 1.0),
        ("sonde_build_info", VERSION, 1.0),
        ("sonde_scrape_answered", "", 4.0),
    ]);
    assert!(scrape.sum("sonde_write_duration_seconds", r#"http",quantile="0.99""#) > Some(0.0));
    for name in ["sonde_data_bytes", "sonde_disk_available_bytes", "process_resident_memory_bytes"]
    {
        assert!(scrape.sum(name, "") > Some(0.0), "{name}");
    }
    sonde.ok(&["backup", sonde.path("nightly").to_str().unwrap(), "--every", "1d"]);
    until("a backup", || sonde.status()["backups"]["ageSeconds"].as_u64());
    assert_documented(&Scrape::when(&sonde, "sonde_backup_failing", "", 0.0));

    kafka.stop();
    let scrape = Scrape::when(&sonde, "sonde_source_state", "waiting", 1.0);
    scrape.assert(&[("sonde_source_stored_total", "fleet", 1.0), ("sonde_ready", "", 1.0)]);
    assert_eq!(scrape.sum("sonde_source_lag_messages", ""), None);
}

/// The manual names every metric, and neither it nor an alert names one that does not exist.
fn assert_documented(scrape: &Scrape) {
    let manual = include_str!("../../docs/monitoring.md");
    for name in scrape.text.lines().filter_map(|it| it.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "{name} is not in the manual");
    }
    let both = [manual, include_str!("../../packaging/alerts.yml")].concat();
    let words = both.split(|c: char| !c.is_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("sonde_")) {
        assert!(scrape.sum(name, "").is_some(), "{name} does not exist");
    }
    let rules = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/alerts.yml");
    success(promtool().args(["check", "rules", rules]).output().unwrap());
}

#[test]
fn a_node_without_a_majority_is_alive_and_says_why_it_is_not_ready() {
    let flags = [&PORTS[..], &["--shards", "2", "--slow-query", "1ms"]].concat();
    let mut cluster = Cluster::start(2, &flags);
    // A shard has no primary for a moment as it is handed over.
    cluster.spread();
    let router = cluster.add_router();
    let readiness = |sonde: &Sonde, status| {
        let ask = || Some(get(&sonde.http_address(), "/readyz")).filter(|it| it.status == status);
        until("readiness to change", ask).json()
    };
    assert_eq!(readiness(&cluster[router], 200), json!({"ready": true, "reasons": []}));
    let fleet = Fleet { devices: 20, rounds: 50, ..Fleet::default() };
    success(cluster[0].import(READINGS, &lines(fleet), &[]));
    cluster[0].ok(&["job", "create", "hourly", "--from", READINGS, "--into", "plant.hourly"]);
    Scrape::when(&cluster[router], "sonde_stored_readings", READINGS, 1000.0).assert(&[
        ("sonde_node_info", VERSION, 2.0),
        ("sonde_replica_role", "primary", 3.0),
        ("sonde_shard_working_replicas", "", 6.0),
    ]);
    // A router reads nothing itself, so the count is the other nodes'.
    assert_eq!(cluster[router].query(READINGS, &json!([])).len(), 1000);
    assert!(cluster[router].log().contains(r#""readingsRead":1000,"#));
    mongo(&cluster[router], doc! { "find": "readings", "batchSize": 2000 }).unwrap();
    assert!(cluster[router].log().contains(r#"door="mongo""#));

    cluster.kill(1);
    let scrape = Scrape::when(&cluster[0], "sonde_shard_has_primary", "", 0.0);
    scrape.check_with_promtool(&cluster[0]);
    scrape.assert(&[
        ("sonde_ready", "", 0.0),
        ("sonde_node_up", "", 1.0),
        ("sonde_replica_role", "down", 3.0),
        ("sonde_stored_readings", READINGS, 1000.0),
        ("sonde_scrape_answered", "jobs", 0.0),
    ]);
    for node in [0, router] {
        assert!(readiness(&cluster[node], 503)["reasons"].to_string().contains("has no primary"));
        assert_eq!(get(&cluster[node].http_address(), "/healthz").status, 200);
    }
    let versions = |nodes: &[Value]| Vec::from_iter(nodes.iter().map(|it| it["version"].clone()));
    assert_eq!(versions(&cluster[0].json(&["node", "list"])), [json!(VERSION), Value::Null]);

    cluster.restart(1);
    readiness(&cluster[0], 200);
    let status = cluster.settle();
    assert_eq!(versions(status["nodes"].as_array().unwrap()), [VERSION; 2]);
}

#[test]
fn a_node_with_a_full_disk_says_so_and_stays_ready() {
    let sonde = Sonde::start(&["--http", "127.0.0.1:0", "--disk-reserve", "1000000TiB"]);
    Scrape::when(&sonde, "sonde_disk_full", "", 1.0).assert(&[("sonde_ready", "", 1.0)]);
}

#[test]
fn slow_queries_and_failures_are_logged_as_json() {
    let mut sonde = Sonde::new("127.0.0.1:0", &["--log-format", "json", "--slow-query", "1ms"]);
    sonde.launch("");
    let events = |sonde: &Sonde| json_lines(sonde.log().rsplit_once('\n').unwrap_or_default().0);
    let logged = |sonde: &Sonde, key: &str, words: &str| {
        let has = |event: &Value| event[key].as_str().is_some_and(|text| text.contains(words));
        until(words, || events(sonde).into_iter().find(has))
    };
    let serving = logged(&sonde, "message", "serving gRPC on ");
    sonde.address = serving["message"].as_str().unwrap().rsplit(' ').next().unwrap().into();
    let fleet = Fleet { devices: 20, rounds: 100, ..Fleet::default() };
    success(sonde.import(READINGS, &lines(fleet), &[]));
    let nested = |text: &Value| text.as_str().unwrap().parse::<Value>().unwrap();

    let pipeline = json!([{"$set": {"note": "two\nlines \"$$a\""}}, {"$sort": {"temperature": 1}}]);
    sonde.ok(&["query", READINGS, &pipeline.to_string(), "--let", r#"{"a": 1}"#]);
    let event = logged(&sonde, "pipeline", "lines");
    assert_eq!(
        ["target", "door", "collection"].map(|it| &event[it]),
        ["slow_query", "grpc", READINGS]
    );
    assert_eq!((nested(&event["pipeline"]), &event["returned"]), (pipeline.clone(), &json!(2000)));
    assert_eq!(nested(&event["variables"]), json!({"a": 1}));
    let (plan, explained) = (nested(&event["plan"]), sonde.explain(READINGS, &pipeline));
    for key in ["readingsRead", "summariesRead", "shards", "shardsPart", "mergeType"] {
        assert_eq!(plan[key], explained[key], "{key}");
    }

    // One that runs out of time has its plan too, and a long pipeline is cut.
    let sum = json!({"$sum": {"$range": [0, {"$add": [50_000, {"$second": "$timestamp"}]}]}});
    let endless = json!([{"$set": {"sum": sum, "long": "é".repeat(20_000)}}]).to_string();
    let late = sonde.run(&["query", READINGS, &endless, "--timeout", "500ms"]);
    assert_refused(&late, &["time limit"]);
    let event = logged(&sonde, "error", "time limit");
    assert!(event["millis"].as_u64() >= Some(400) && event["plan"].is_string(), "{event}");
    assert!(event["pipeline"].as_str().unwrap().ends_with("é…"));

    let second = ["serve", "--data", "data", "--listen", "127.0.0.1:0", "--log-format", "json"];
    let last = json_lines(&String::from_utf8(sonde.run(&second).stderr).unwrap()).pop().unwrap();
    assert!(last["level"] == "ERROR" && last["message"].to_string().contains("in use"), "{last}");
}
